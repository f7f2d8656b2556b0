//! The host's ports that lead into the guest.

use std::future::poll_fn;
use std::sync::Arc;
use std::task::Poll;
use std::time::Duration;

use serde_json::json;
use thawbox_api::Error;
use thawbox_api::config::Port;
use thawbox_egress::EgressProxy;
use thawbox_egress::transport::{Framing, Socket};
use thawbox_guest_protocol::agent::{Failure, FailureKind, Op, Reply};
use thawbox_protocol::message::asynchronous::receive;
use thawbox_protocol::mux::Channel;
use tokio::net::{TcpListener, TcpStream};
use tokio::sync::{OwnedSemaphorePermit, Semaphore};

use crate::agent::{Agent, LONG_SILENCE};
use crate::audit::AuditSink;

/// How long to wait for a descriptor to become free.
pub const ACCEPT_RETRY: Duration = Duration::from_millis(100);
/// More wait in the listeners' backlogs.
const MAX_INBOUND: usize = 128;

pub struct Ports {
    listeners: Vec<(TcpListener, u16)>,
    permits: Arc<Semaphore>,
}

/// A connection, and the guest's port that it is for.
pub struct InboundConnection {
    stream: TcpStream,
    port: u16,
    _permit: OwnedSemaphorePermit,
}

impl Default for Ports {
    fn default() -> Self {
        Self { listeners: Vec::new(), permits: Arc::new(Semaphore::new(MAX_INBOUND)) }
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

    pub async fn accept(&mut self) -> InboundConnection {
        let permit = self.permits.clone().acquire_owned().await.expect("it is never closed");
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
                Ok((stream, port)) => return InboundConnection { stream, port, _permit: permit },
                Err(error) => {
                    tracing::debug!(%error, "cannot accept a connection to a port");
                    tokio::time::sleep(ACCEPT_RETRY).await;
                }
            }
        }
    }
}

impl InboundConnection {
    /// If nothing listens in the guest, the connection is reset.
    pub async fn forward(self, agent: Arc<Agent>, proxy: Arc<EgressProxy>, audit: Arc<AuditSink>) {
        let Self { stream, port, _permit } = self;
        let details = json!({ "from": stream.peer_addr().ok(), "port": port });
        let socket = Socket::new(stream);
        socket.reset_on_close();
        if audit.record_inbound(details).is_ok()
            && let Ok(Some((guest, framing))) =
                agent.unless_silent(LONG_SILENCE, connect_port(&agent, port)).await
        {
            proxy.transport.join(guest, framing, socket).relay().await;
        }
    }
}

async fn connect_port(agent: &Agent, port: u16) -> Option<(Channel, Framing)> {
    for (op, framing) in [(Op::ConnectFramed(port), Framing::Framed), (Op::Connect(port), Framing::Raw)] {
        let mut guest = agent.vm.request(op).await.ok()?;
        match receive(&mut guest).await.ok()? {
            Reply::Done => return Some((guest, framing)),
            Reply::Failed(Failure { kind: FailureKind::Unsupported, .. }) => {}
            _ => break,
        }
    }
    None
}
