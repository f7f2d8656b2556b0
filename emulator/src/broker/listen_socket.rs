//! A listening socket that removes its file when it closes, and still serves the clients in its backlog.

use std::io;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use rustix::net::{RecvFlags, Shutdown, SocketFlags, accept_with, recv, shutdown};
use thawbox_relay::ClientQueue;
use thawbox_store::IoContext;
use tokio::io::Interest;
use tokio::net::{UnixListener, UnixStream};
use tokio::sync::watch;
use tokio::time::sleep;

use super::grants::Grants;
use crate::Error;
use crate::broker_dir::remove_file;

pub(super) struct ListenSocket {
    listener: UnixListener,
    /// `None` once it is closed, after which the name may belong to another broker.
    path: Option<PathBuf>,
}

impl ListenSocket {
    pub(super) fn open(path: PathBuf) -> Result<Self, Error> {
        Ok(Self { listener: UnixListener::bind(&path).io_context("listen on", &path)?, path: Some(path) })
    }

    pub(super) async fn accept(&self) -> io::Result<UnixStream> {
        Ok(self.listener.accept().await?.0)
    }

    /// Passes clients to `client_queue` until there have been none for `idle_timeout`. With `grants`, each first says
    /// which files it needs.
    pub(super) async fn serve_until_idle(
        mut self,
        client_queue: &Arc<ClientQueue>,
        grants: Option<Arc<Grants>>,
        idle_timeout: Duration,
    ) -> Result<(), Error> {
        // Each connection holds a receiver.
        let clients = watch::Sender::new(());
        let admit = |mut client: UnixStream| {
            let client_queue = client_queue.clone();
            let grants = grants.clone();
            let client_count = clients.subscribe();
            let hand_over = async move {
                let guard = match grants {
                    Some(grants) => Some(grants.accept(&mut client).await?),
                    None => None,
                };
                // Clients speak first. Waiting for that wakes the emulated host once instead of twice.
                let peek = || Ok(recv(&client, &mut [0], RecvFlags::PEEK)?.0);
                client.async_io(Interest::READABLE, peek).await?;
                client_queue.push(client.into_std()?, Box::new((client_count, guard)));
                io::Result::Ok(())
            };
            tokio::spawn(async {
                if let Err(error) = hand_over.await {
                    tracing::debug!(%error, "a client did not reach the emulated host");
                }
            });
        };
        loop {
            let idle = async {
                clients.closed().await;
                sleep(idle_timeout).await;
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
            remove_file(&path);
        }
        if let Err(error) = shutdown(&self.listener, Shutdown::Read) {
            tracing::warn!(%error, "cannot stop accepting clients");
        }
    }
}

impl Drop for ListenSocket {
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
    use crate::broker_dir::means_absent;

    #[tokio::test]
    async fn a_client_that_races_the_idle_stop_is_either_served_or_refused() {
        let (near, far) = UnixStream::pair().unwrap();
        let disk = crate::qemu::link_disk().unwrap();
        let mut parent = Relay::new(Side::Parent, near.into(), disk.try_clone().unwrap()).unwrap();
        let client_queue = parent.client_queue();
        thread::spawn(move || parent.run(drop));
        let greet = |socket| assert_eq!(rustix::io::write(socket, b"served"), Ok(6));
        thread::spawn(move || Relay::new(Side::Child, far.into(), disk).unwrap().run(greet));

        let folder = tempfile::tempdir().unwrap();
        let path = folder.path().join("socket");
        for round in 0..200 {
            let socket = ListenSocket::open(path.clone()).unwrap();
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
            socket.serve_until_idle(&client_queue, None, Duration::ZERO).await.unwrap();
            assert!(!path.exists());
            match outcome.recv().unwrap() {
                Ok(text) => assert_eq!(text, "served"),
                Err(error) => assert!(means_absent(&error), "{error}"),
            }
        }
    }
}
