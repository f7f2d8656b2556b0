//! The host's ports that lead into the guest.

use std::future::poll_fn;
use std::sync::Arc;
use std::task::Poll;

use serde_json::json;
use thawbox_protocol::agent::{Op, Reply};
use thawbox_protocol::message::asynchronous::receive;
use tokio::net::{TcpListener, TcpStream};
use tokio::sync::{OwnedSemaphorePermit, Semaphore};

use crate::supervisor::{ACCEPT_PAUSE, Supervisor};
use crate::{Error, Port};

/// More wait in the listeners' backlogs.
const MAX_VISITORS: usize = 128;

pub struct Ports {
    listeners: Vec<(TcpListener, u16)>,
    seats: Arc<Semaphore>,
}

/// A connection, and the guest's port that it is for.
pub struct Visitor(TcpStream, u16, OwnedSemaphorePermit);

impl Default for Ports {
    fn default() -> Self {
        Self { listeners: Vec::new(), seats: Arc::new(Semaphore::new(MAX_VISITORS)) }
    }
}

impl Ports {
    /// Fills in the ports that the system chooses.
    pub fn bind(ports: &mut [Port]) -> Result<Self, Error> {
        let bind = |port: &mut Port| {
            let mut listen = || {
                let listener = std::net::TcpListener::bind(port.host)?;
                listener.set_nonblocking(true)?;
                port.host = listener.local_addr()?;
                TcpListener::from_std(listener)
            };
            listen().map(|listener| (listener, port.guest)).map_err(|cause| Error::Listen(port.host, cause))
        };
        Ok(Self { listeners: ports.iter_mut().map(bind).collect::<Result<_, _>>()?, ..Self::default() })
    }

    pub async fn accept(&mut self) -> Visitor {
        let seat = self.seats.clone().acquire_owned().await.expect("it is never closed");
        // No port goes short because an earlier one is busy.
        let first = self.listeners.len().min(1);
        self.listeners.rotate_left(first);
        loop {
            let next = poll_fn(|context| {
                let mut polled = self.listeners.iter().map(|(listener, port)| {
                    listener.poll_accept(context).map_ok(|(stream, _)| (stream, *port))
                });
                polled.find(Poll::is_ready).unwrap_or(Poll::Pending)
            });
            match next.await {
                Ok((stream, port)) => return Visitor(stream, port, seat),
                Err(_) => tokio::time::sleep(ACCEPT_PAUSE).await,
            }
        }
    }
}

impl Supervisor {
    /// If nothing listens in the guest, the connection is closed.
    pub(super) async fn let_in(self: Arc<Self>, Visitor(mut stream, port, _seat): Visitor) {
        if self.journal.announce("visitor", json!({ "from": stream.peer_addr().ok(), "port": port })).is_err()
        {
            return;
        }
        let Ok(mut guest) = self.machine.request(Op::Connect(port)).await else { return };
        if let Ok(Reply::Done) = receive(&mut guest).await
            && stream.set_nodelay(true).is_ok()
            && tokio::io::copy_bidirectional_with_sizes(&mut stream, &mut guest, 64 << 10, 64 << 10)
                .await
                .is_ok()
        {
            guest.close().await;
        }
    }
}
