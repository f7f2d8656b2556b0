//! Connections, and what all requests have in common.

pub mod body;
mod connection;
mod dispatch;
mod tls;

use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use connection::Patient;
use dispatch::Dispatcher;
pub use dispatch::{Caller, Endless, Site};
use rustix::net::sockopt;
use tls::Identity;
use tokio::net::{TcpListener, TcpStream};
use tokio::sync::Semaphore;
use tokio_util::task::TaskTracker;

use crate::fleet::Fleet;
use crate::{Error, Settings};

/// More wait in the listener's backlog.
const MAX_CONNECTIONS: usize = 4096;
/// How long to wait for a descriptor to become free.
const ACCEPT_PAUSE: Duration = Duration::from_millis(100);
/// After this long a silence, the system makes sure that the peer is still there.
const KEEPALIVE: Duration = Duration::from_secs(60);

pub struct Listener {
    socket: TcpListener,
    address: SocketAddr,
    identity: Arc<Identity>,
    requests: TaskTracker,
}

impl Listener {
    pub async fn bind(settings: &Settings) -> Result<Self, Error> {
        let (identity, wanted) = (Arc::new(Identity::load(settings.tls.clone())?), settings.listen());
        let failed = |cause| Error::Listen(wanted, cause);
        let socket = TcpListener::bind(wanted).await.map_err(failed)?;
        Ok(Self {
            address: socket.local_addr().map_err(failed)?,
            socket,
            identity,
            requests: TaskTracker::new(),
        })
    }

    pub fn url(&self) -> String {
        format!("{}://{}", self.scheme(), self.address)
    }

    fn scheme(&self) -> &'static str {
        if self.identity.acceptor().is_some() { "https" } else { "http" }
    }

    /// Those that are under way, and will end by themselves.
    pub fn requests(&self) -> TaskTracker {
        self.requests.clone()
    }

    pub fn tls(&self) -> Arc<Identity> {
        self.identity.clone()
    }

    pub async fn run(self, fleet: Arc<Fleet>, settings: Settings) {
        let domain = settings.domain.unwrap_or_else(|| format!("localhost:{}", self.address.port()));
        let site = Site { domain: domain.into(), scheme: self.scheme() };
        let dispatcher = Arc::new(Dispatcher::new(fleet, site, self.requests));
        let seats = Arc::new(Semaphore::new(MAX_CONNECTIONS));
        while let Ok(seat) = seats.clone().acquire_owned().await {
            let Ok((stream, peer)) = self.socket.accept().await else {
                tokio::time::sleep(ACCEPT_PAUSE).await;
                continue;
            };
            let (dispatcher, acceptor) = (dispatcher.clone(), self.identity.acceptor());
            tokio::spawn(async move {
                // A connection works without these, and one that is broken shows it at the first read.
                let _ = tune(&stream);
                match acceptor {
                    None => Patient::new(stream, seat).serve(&dispatcher, peer).await,
                    Some(acceptor) => {
                        if let Ok(Ok(stream)) =
                            tokio::time::timeout(connection::HEAD, acceptor.accept(stream)).await
                        {
                            Patient::new(stream, seat).serve(&dispatcher, peer).await;
                        }
                    }
                }
            });
        }
    }
}

fn tune(stream: &TcpStream) -> std::io::Result<()> {
    stream.set_nodelay(true)?;
    sockopt::set_socket_keepalive(stream, true)?;
    Ok(sockopt::set_tcp_keepidle(stream, KEEPALIVE)?)
}
