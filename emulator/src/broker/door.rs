//! A listening socket that leaves no file behind and strands no client.

use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;
use std::{fs, io};

use rustix::net::{Shutdown, SocketFlags, accept_with, shutdown};
use thawbox_relay::Entrance;
use thawbox_store::IoContext;
use tokio::net::{UnixListener, UnixStream};
use tokio::sync::watch;
use tokio::time::sleep;

use crate::Error;

pub(super) struct Door {
    listener: UnixListener,
    /// `None` once it is closed, after which the name may belong to another broker.
    path: Option<PathBuf>,
}

impl Door {
    pub(super) fn open(path: PathBuf) -> Result<Self, Error> {
        Ok(Self { listener: UnixListener::bind(&path).doing("listen on", &path)?, path: Some(path) })
    }

    pub(super) async fn accept(&self) -> io::Result<UnixStream> {
        Ok(self.listener.accept().await?.0)
    }

    /// Passes clients to `entrance` until there have been none for `limit`.
    pub(super) async fn admit_until_idle(
        mut self,
        entrance: &Arc<Entrance>,
        limit: Duration,
    ) -> Result<(), Error> {
        // Each connection holds a receiver.
        let clients = watch::Sender::new(());
        let admit = |client: UnixStream| {
            let (entrance, guard) = (entrance.clone(), Box::new(clients.subscribe()));
            // Clients speak first. Waiting for that wakes the emulated host once instead of twice.
            tokio::spawn(async move {
                if let Ok(client) = client.readable().await.and_then(|()| client.into_std()) {
                    entrance.admit(client, guard);
                }
            });
        };
        loop {
            let idle = async {
                clients.closed().await;
                sleep(limit).await;
            };
            tokio::select! {
                client = self.accept() => match client {
                    Ok(client) => admit(client),
                    // Out of descriptors: the client waits in the backlog for another to leave.
                    Err(_) if !clients.is_closed() => sleep(Duration::from_millis(100)).await,
                    Err(error) => return Err(Error::system("accept a connection")(error)),
                },
                () = idle => break,
            }
        }
        self.close();
        // Further clients are refused, and will start another broker. These got in just before.
        while let Ok(client) = accept_with(&self.listener, SocketFlags::CLOEXEC | SocketFlags::NONBLOCK) {
            admit(UnixStream::from_std(client.into()).map_err(Error::system("accept a connection"))?);
        }
        clients.closed().await;
        Ok(())
    }

    fn close(&mut self) {
        if let Some(path) = self.path.take() {
            let _ = fs::remove_file(path);
        }
        let _ = shutdown(&self.listener, Shutdown::Read);
    }
}

impl Drop for Door {
    fn drop(&mut self) {
        self.close();
    }
}

#[cfg(test)]
mod tests {
    use std::io::Read;
    use std::os::unix::net::UnixStream;
    use std::{sync::mpsc, thread};

    use thawbox_relay::{Relay, Side};

    use super::*;
    use crate::rendezvous::means_absent;

    #[tokio::test]
    async fn a_client_that_races_the_idle_stop_is_either_served_or_refused() {
        let (near, far) = UnixStream::pair().unwrap();
        let mut parent = Relay::new(Side::Parent, near.into()).unwrap();
        let entrance = parent.entrance();
        thread::spawn(move || parent.run(drop));
        let greet = |socket| assert_eq!(rustix::io::write(socket, b"served"), Ok(6));
        thread::spawn(move || Relay::new(Side::Child, far.into()).unwrap().run(greet));

        let folder = tempfile::tempdir().unwrap();
        let path = folder.path().join("door");
        for round in 0..200 {
            let door = Door::open(path.clone()).unwrap();
            let (report, outcome) = mpsc::channel();
            let target = path.clone();
            thread::spawn(move || {
                thread::sleep(Duration::from_micros(round * 10));
                report.send(UnixStream::connect(target).and_then(|mut client| {
                    client.shutdown(std::net::Shutdown::Write)?;
                    let mut text = String::new();
                    client.read_to_string(&mut text).map(|_| text)
                }))
            });
            door.admit_until_idle(&entrance, Duration::ZERO).await.unwrap();
            assert!(!path.exists());
            match outcome.recv().unwrap() {
                Ok(text) => assert_eq!(text, "served"),
                Err(error) => assert!(means_absent(&error), "{error}"),
            }
        }
    }
}
