//! The host's ports that lead into the guest.

use std::future::poll_fn;
use std::sync::{Arc, Mutex};
use std::task::Poll;
use std::time::Duration;

use serde_json::json;
use thawbox_api::Error;
use thawbox_api::config::Port;
use thawbox_egress::EgressProxy;
use thawbox_egress::transport::{Framing, Socket};
use thawbox_guest_protocol::agent::{Failure, FailureKind, Op, Reply};
use thawbox_protocol::lock;
use thawbox_protocol::message::asynchronous::receive;
use thawbox_protocol::mux::Channel;
use tokio::net::{TcpListener, TcpStream};
use tokio::sync::{Notify, OwnedSemaphorePermit, Semaphore};

use crate::agent::{Agent, LONG_SILENCE};
use crate::audit::AuditSink;

/// How long to wait for a descriptor to become free.
pub const ACCEPT_RETRY: Duration = Duration::from_millis(100);
/// More wait in the listeners' backlogs.
const MAX_INBOUND: usize = 128;

pub struct Ports {
    listeners: Mutex<Vec<(TcpListener, Port)>>,
    opened: Notify,
    permits: Arc<Semaphore>,
}

/// A connection, and the guest's port that it is for.
pub struct InboundConnection {
    stream: TcpStream,
    port: u16,
    _permit: OwnedSemaphorePermit,
}

/// Dropping it closes all the ports.
pub struct PortsGuard<'a>(&'a Ports);

impl Drop for PortsGuard<'_> {
    fn drop(&mut self) {
        lock(&self.0.listeners).clear();
    }
}

impl Default for Ports {
    fn default() -> Self {
        Self {
            listeners: Mutex::default(),
            opened: Notify::new(),
            permits: Arc::new(Semaphore::new(MAX_INBOUND)),
        }
    }
}

impl Ports {
    /// Returns `port` with any that the system has chosen.
    pub fn open(&self, mut port: Port) -> Result<Port, Error> {
        let mut listen = || {
            let listener = std::net::TcpListener::bind(port.host)?;
            listener.set_nonblocking(true)?;
            port.host = listener.local_addr()?;
            TcpListener::from_std(listener)
        };
        let listener = listen().map_err(|cause| Error::Listen(port.host, cause))?;
        lock(&self.listeners).push((listener, port));
        self.opened.notify_one();
        Ok(port)
    }

    pub fn close(&self, number: u16) {
        lock(&self.listeners).retain(|(_, port)| port.host.port() != number);
    }

    /// The sandbox's next supervisor needs the ports, and this process may outlive the sandbox.
    pub fn close_on_drop(&self) -> PortsGuard<'_> {
        PortsGuard(self)
    }

    pub async fn accept(&self) -> InboundConnection {
        let permit = self.permits.clone().acquire_owned().await.expect("it is never closed");
        loop {
            let next = poll_fn(|context| {
                let mut listeners = lock(&self.listeners);
                // No port goes short because an earlier one is busy.
                let first = listeners.len().min(1);
                listeners.rotate_left(first);
                let mut polled = listeners.iter().map(|(listener, port)| {
                    listener.poll_accept(context).map_ok(|(stream, _)| (stream, port.guest))
                });
                polled.find(Poll::is_ready).unwrap_or(Poll::Pending)
            });
            let accepted = tokio::select! {
                accepted = next => accepted,
                () = self.opened.notified() => continue,
            };
            match accepted {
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
