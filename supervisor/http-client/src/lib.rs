//! A blocking HTTP client that trusts this machine's certificates, uses its proxy, and times out on idle
//! connections.

mod idle;

use std::net::IpAddr;
use std::time::Duration;

use idle::IdleTimeout;
use ureq::http::Uri;
use ureq::tls::{Certificate, RootCerts, TlsConfig};
use ureq::unversioned::resolver::DefaultResolver;
use ureq::unversioned::transport::{Connector, DefaultConnector};
use ureq::{Agent, Proxy};

const IDLE_CONNECTIONS: usize = 16;

/// Two connection pools: one direct, and one through the proxy. They follow no redirect, and treat no status as an
/// error.
pub struct HttpClient {
    direct: Agent,
    proxied: Agent,
}

impl HttpClient {
    /// `timeout` is the longest that a look-up, a connection, a read or a write may wait.
    pub fn new(timeout: Duration) -> Self {
        let native = rustls_native_certs::load_native_certs();
        for error in &native.errors {
            tracing::debug!(%error, "cannot load some of this machine's root certificates");
        }
        let roots = RootCerts::from(native.certs.iter().map(|root| Certificate::from_der(root).to_owned()));
        let tls = TlsConfig::builder().root_certs(roots).build();
        let agent = |proxy| {
            let config = Agent::config_builder()
                .user_agent(concat!("thawbox/", env!("CARGO_PKG_VERSION")))
                .http_status_as_error(false)
                .max_redirects(0)
                .max_idle_connections(IDLE_CONNECTIONS)
                .max_idle_connections_per_host(IDLE_CONNECTIONS)
                .timeout_resolve(Some(timeout))
                .timeout_connect(Some(timeout))
                .tls_config(tls.clone())
                .proxy(proxy);
            let connector = DefaultConnector::new().chain(IdleTimeout(timeout));
            Agent::with_parts(config.build(), connector, DefaultResolver::default())
        };
        Self { direct: agent(None), proxied: agent(Proxy::try_from_env()) }
    }

    /// Loopback is never reached through a proxy.
    pub fn agent_for(&self, uri: &Uri) -> &Agent {
        if is_loopback(uri) { &self.direct } else { &self.proxied }
    }
}

/// Whether `uri` names this machine.
pub fn is_loopback(uri: &Uri) -> bool {
    let host = uri.host().unwrap_or_default().trim_matches(['[', ']']);
    host == "localhost" || host.parse().is_ok_and(|address: IpAddr| address.is_loopback())
}
