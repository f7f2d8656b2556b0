//! A blocking HTTP client that trusts this machine's certificates, uses its proxy, and times out on idle
//! connections.

mod forward;
mod idle;
mod proxy;
mod retry;

use std::io::ErrorKind;
use std::net::IpAddr;
use std::path::Path;
use std::time::Duration;

use forward::ForwardProxy;
use idle::IdleTimeout;
pub use proxy::NoProxy;
use proxy::ProxyVariables;
pub use retry::{Backoff, retry_after};
use ureq::config::Config;
use ureq::http::Uri;
use ureq::tls::{Certificate, RootCerts, TlsConfig};
use ureq::unversioned::resolver::DefaultResolver;
use ureq::unversioned::transport::{Connector, DefaultConnector};
use ureq::{Agent, Error, Proxy, ProxyProtocol};

const IDLE_CONNECTIONS: usize = 16;

/// Connection pools: one direct, and one through each proxy. They follow no redirect, and treat no status as an error.
pub struct HttpClient {
    direct: Agent,
    /// For `http` and for `https`. An error is the name of a variable that holds no proxy's URL.
    proxied: [Option<Result<Agent, &'static str>>; 2],
    no_proxy: NoProxy,
}

impl HttpClient {
    /// `timeout` is the longest that a look-up, a connection, a read or a write may wait.
    pub fn new(timeout: Duration) -> Self {
        Self::with_roots(timeout, None)
    }

    /// Trusts only the certificates in the PEM file `roots`, if there is one.
    pub fn with_roots(timeout: Duration, roots: Option<&Path>) -> Self {
        Self::build(timeout, roots, ProxyVariables::read(|name| std::env::var(name).ok()))
    }

    fn build(timeout: Duration, roots: Option<&Path>, variables: ProxyVariables) -> Self {
        let found = match roots {
            Some(_) => rustls_native_certs::load_certs_from_paths(roots, None),
            None => rustls_native_certs::load_native_certs(),
        };
        for error in &found.errors {
            tracing::debug!(%error, "cannot load some root certificates");
        }
        let roots = RootCerts::from(found.certs.iter().map(|root| Certificate::from_der(root).to_owned()));
        let tls = TlsConfig::builder().root_certs(roots).build();
        let agent = |proxy| {
            let connector = DefaultConnector::new().chain(IdleTimeout(timeout));
            Agent::with_parts(config(timeout, &tls, proxy), connector, DefaultResolver::default())
        };
        let for_plain_http = |proxy: Proxy| match proxy.protocol() {
            ProxyProtocol::Http | ProxyProtocol::Https => {
                let forward = ForwardProxy(proxy);
                Agent::with_parts(
                    config(timeout, &tls, None),
                    forward.clone().chain(IdleTimeout(timeout)),
                    forward,
                )
            }
            _ => agent(Some(proxy)),
        };
        let ProxyVariables { http, https, no_proxy } = variables;
        let proxied = [
            http.map(|proxy| proxy.map(for_plain_http)),
            https.map(|proxy| proxy.map(|proxy| agent(Some(proxy)))),
        ];
        Self { direct: agent(None), proxied, no_proxy }
    }

    /// Loopback is never reached through a proxy.
    pub fn agent_for(&self, uri: &Uri) -> Result<&Agent, Error> {
        let is_direct = is_loopback(uri) || self.no_proxy.matches(uri.host().unwrap_or_default());
        match self.proxied[usize::from(uri.scheme_str() == Some("https"))].as_ref().filter(|_| !is_direct) {
            None => Ok(&self.direct),
            Some(Ok(agent)) => Ok(agent),
            Some(Err(variable)) => {
                Err(Error::Other(format!("{variable} does not hold a proxy's URL").into()))
            }
        }
    }

    /// For a host that means nothing from anywhere else.
    pub fn without_proxy(&self) -> &Agent {
        &self.direct
    }
}

fn config(timeout: Duration, tls: &TlsConfig, proxy: Option<Proxy>) -> Config {
    Agent::config_builder()
        .user_agent(concat!("thawbox/", env!("CARGO_PKG_VERSION")))
        .http_status_as_error(false)
        .max_redirects(0)
        .max_idle_connections(IDLE_CONNECTIONS)
        .max_idle_connections_per_host(IDLE_CONNECTIONS)
        .timeout_resolve(Some(timeout))
        .timeout_connect(Some(timeout))
        .tls_config(tls.clone())
        .proxy(proxy)
        .build()
}

/// Whether `uri` names this machine.
pub fn is_loopback(uri: &Uri) -> bool {
    let host = uri.host().unwrap_or_default().trim_matches(['[', ']']);
    host == "localhost" || host.parse().is_ok_and(|address: IpAddr| address.is_loopback())
}

/// Whether another attempt could go better. It could not after a bad certificate or a bad setting.
pub fn is_transient(error: &Error) -> bool {
    match error {
        // That is how rustls reports what it refuses.
        Error::Io(cause) => cause.kind() != ErrorKind::InvalidData,
        Error::Timeout(_) | Error::HostNotFound | Error::ConnectionFailed | Error::Protocol(_) => true,
        Error::ConnectProxyFailed(answer) => !answer.contains(" 40"),
        _ => false,
    }
}
