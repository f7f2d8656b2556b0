//! Accepts connections, with or without TLS.

mod authority;
mod connection;
mod tls;

use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use connection::TimedConnection;
use thawbox_egress::transport::Socket;
use thawbox_state::Home;
use tls::Identity;
use tokio::net::TcpListener;
use tokio_rustls::TlsAcceptor;
use tokio_util::task::TaskTracker;

use crate::cluster::{Entrance, Gateway, PeerListener};
use crate::error::Error;
use crate::http::PublicOrigin;
use crate::limits::AnonymousConnections;
use crate::router::Router;
use crate::settings::Settings;
use crate::state::Server;

/// How long to wait for a descriptor to become free.
const ACCEPT_RETRY_DELAY: Duration = Duration::from_millis(100);
/// How many connections from other servers may be open, beside those that count for a tenant.
const MAX_PEER_CONNECTIONS: usize = 8192;

pub struct Listener {
    socket: TcpListener,
    address: SocketAddr,
    domain: String,
    identity: Arc<Identity>,
    requests: TaskTracker,
}

impl Listener {
    pub async fn bind(settings: &Settings, home: &Home) -> Result<Self, Error> {
        let wanted = settings.listen();
        let failed = |cause| Error::Listen(wanted, cause);
        let socket = TcpListener::bind(wanted).await.map_err(failed)?;
        let address = socket.local_addr().map_err(failed)?;
        // Clients refuse a wildcard right below a top-level name.
        let host = if settings.generate_certificate { "thawbox.localhost" } else { "localhost" };
        let domain = settings.domain.clone().unwrap_or_else(|| format!("{host}:{}", address.port()));
        let mut files = settings.tls.clone();
        if settings.generate_certificate {
            let (own, bundle) = authority::issue(home, domain.split(':').next().unwrap_or(&domain))?;
            tracing::info!(domain, bundle = %bundle.display(), "certificate");
            files = Some(own);
        }
        let identity = Arc::new(Identity::load(files)?);
        Ok(Self { socket, address, domain, identity, requests: TaskTracker::new() })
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

    /// Answers clients, and in a cluster also the other servers.
    pub async fn run(self, server: Arc<Server>, cluster: Option<(Arc<Gateway>, PeerListener)>) {
        let origin = PublicOrigin { domain: self.domain.as_str().into(), scheme: self.scheme() };
        let router = |entrance| Router::new(server.clone(), origin.clone(), self.requests.clone(), entrance);
        let for_clients = router(cluster.as_ref().map(|(gateway, _)| Entrance::Clients(gateway.clone())));
        let clients =
            accept(&self.socket, for_clients, &server.limits.anonymous, || self.identity.acceptor());
        let peers = async {
            if let Some((gateway, PeerListener { socket, tls })) = cluster {
                // A flood of clients must not evict the connections between servers.
                let anonymous =
                    AnonymousConnections::new(MAX_PEER_CONNECTIONS, Default::default(), Default::default());
                accept(&socket, router(Some(Entrance::Peers(gateway))), &anonymous, || Some(tls.clone()))
                    .await;
            }
        };
        tokio::join!(clients, peers);
    }
}

async fn accept(
    listener: &TcpListener,
    router: Router,
    anonymous: &Arc<AnonymousConnections>,
    acceptor: impl Fn() -> Option<TlsAcceptor>,
) {
    let router = Arc::new(router);
    loop {
        let (stream, peer) = match listener.accept().await {
            Ok(accepted) => accepted,
            Err(error) => {
                tracing::warn!(%error, "not_accepted");
                tokio::time::sleep(ACCEPT_RETRY_DELAY).await;
                continue;
            }
        };
        let router = router.clone();
        let acceptor = acceptor();
        let permit = anonymous.add(peer.ip()).await;
        tokio::spawn(permit.evicted.clone().run_until_cancelled_owned(async move {
            let socket = Socket::new(stream);
            match acceptor {
                None => {
                    TimedConnection::new(socket.clone(), permit).serve(&router, peer, socket, false).await
                }
                Some(acceptor) => {
                    if let Ok(Ok(stream)) =
                        tokio::time::timeout(connection::HEAD_TIMEOUT, acceptor.accept(socket.clone())).await
                    {
                        let is_http2 = stream.get_ref().1.alpn_protocol() == Some(tls::HTTP2);
                        TimedConnection::new(stream, permit).serve(&router, peer, socket, is_http2).await;
                    }
                }
            }
        }));
    }
}
