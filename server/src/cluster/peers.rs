//! Requests to the other servers, over mutual TLS: those of clients, and the servers' own calls.

use std::net::SocketAddr;
use std::time::Duration;

use axum::body::Body;
use axum::extract::Request;
use axum::http::{HeaderValue, Uri};
use axum::response::Response;
use http_body_util::BodyExt;
use hyper::body::Incoming;
use hyper_rustls::{FixedServerNameResolver, HttpsConnector, HttpsConnectorBuilder};
use hyper_util::client::legacy::connect::HttpConnector;
use hyper_util::client::legacy::{self, Client};
use hyper_util::rt::{TokioExecutor, TokioTimer};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use thawbox_cluster::objects::{RecordSpec, TemplateSpec};
use thawbox_cluster::{Change, tls};
use tokio_rustls::rustls::ClientConfig;

use super::context::Peer;
use crate::error::Reroute;
use crate::http::{Caller, PublicCaller, SkipDrain};

/// On a client's request, that client's address. A request without it is a [`Call`].
const CLIENT: &str = "thawbox-client";
/// On the response to a client's request, its [`Notes`]. It replaces any that a guest's server has sent.
const NOTES: &str = "thawbox-notes";
const CONNECT_TIMEOUT: Duration = Duration::from_secs(2);
/// With three probes, a stream from a node that is lost ends after 20 s.
const KEEPALIVE: Duration = Duration::from_secs(5);
const IDLE_TIMEOUT: Duration = Duration::from_secs(60);
const MAX_IDLE_CONNECTIONS: usize = 16;

/// What one server asks of another, as JSON. Servers of two releases meet during an upgrade, so it only grows.
#[derive(Serialize, Deserialize)]
pub enum Call {
    /// Gets [`super::context::RecentChanges`].
    RecentChanges,
    /// Gets the names of the objects in S3 that it has used since it was last asked.
    FilesInUse,
    /// It is answered once the home folder has these changes.
    Templates(Vec<Change<TemplateSpec>>),
    /// Takes over and resumes a sandbox that is moving. Gets whether another server should be asked.
    Resume(String),
    /// With a tenant, it is answered once that one's running sandboxes have the secrets with these changes.
    Records(Vec<Change<RecordSpec>>, Option<String>),
}

/// The extensions of a response, on their way between servers.
#[derive(Default, Serialize, Deserialize)]
#[serde(default)]
struct Notes {
    reroute: Option<Reroute>,
    tenant: Option<String>,
    is_public: bool,
    skips_drain: bool,
}

pub struct Peers(Client<HttpsConnector<HttpConnector>, Body>);

impl Peers {
    pub fn new(config: ClientConfig) -> Self {
        let mut tcp = HttpConnector::new();
        tcp.enforce_http(false);
        tcp.set_nodelay(true);
        tcp.set_connect_timeout(Some(CONNECT_TIMEOUT));
        tcp.set_keepalive(Some(KEEPALIVE));
        tcp.set_keepalive_interval(Some(KEEPALIVE));
        tcp.set_keepalive_retries(Some(3));
        let name = FixedServerNameResolver::new(tls::SERVER_NAME.try_into().expect("it is a host name"));
        let connector = HttpsConnectorBuilder::new().with_tls_config(config).https_only();
        let connector = connector.with_server_name_resolver(name).enable_http1().wrap_connector(tcp);
        let mut builder = Client::builder(TokioExecutor::new());
        builder
            .pool_timer(TokioTimer::new())
            .pool_idle_timeout(IDLE_TIMEOUT)
            .pool_max_idle_per_host(MAX_IDLE_CONNECTIONS);
        Self(builder.build(connector))
    }

    /// The error is for the log.
    pub async fn call<T: DeserializeOwned>(
        &self,
        peer: &Peer,
        call: Call,
        limit: Duration,
    ) -> Result<T, String> {
        let exchange = async {
            let request = Request::post(uri(peer, "/")).body(serde_json::to_vec(&call)?.into())?;
            let (head, body) = self.0.request(request).await?.into_parts();
            let body = body.collect().await?.to_bytes();
            if !head.status.is_success() {
                return Err(String::from_utf8_lossy(&body).into());
            }
            Ok::<_, Box<dyn std::error::Error + Send + Sync>>(serde_json::from_slice(&body)?)
        };
        let answer = tokio::time::timeout(limit, exchange).await.unwrap_or_else(|late| Err(late.into()));
        answer.map_err(|cause| format!("a call to the pod {} has failed: {cause}", peer.spec.pod))
    }

    /// Sends a request of this `client`, which has been readied for the next hop.
    pub async fn forward(
        &self,
        peer: &Peer,
        mut request: Request,
        client: SocketAddr,
    ) -> Result<Response<Incoming>, legacy::Error> {
        *request.uri_mut() = uri(peer, request.uri().path_and_query().map_or("/", |path| path.as_str()));
        request.headers_mut().insert(CLIENT, header(client.to_string()));
        let mut response = self.0.request(request).await?;
        let notes = response
            .headers_mut()
            .remove(NOTES)
            .and_then(|notes| serde_json::from_slice(notes.as_bytes()).ok());
        let Notes { reroute, tenant, is_public, skips_drain } = notes.unwrap_or_default();
        let extensions = response.extensions_mut();
        if let Some(reroute) = reroute {
            extensions.insert(reroute);
        }
        if let Some(tenant) = tenant {
            extensions.insert(Caller(tenant));
        }
        if is_public {
            extensions.insert(PublicCaller);
        }
        if skips_drain {
            extensions.insert(SkipDrain);
        }
        Ok(response)
    }
}

/// The client whose request another server has forwarded, if it is one.
pub fn take_client(request: &mut Request) -> Option<SocketAddr> {
    request.headers_mut().remove(CLIENT)?.to_str().ok()?.parse().ok()
}

/// Readies the response to such a request.
pub fn add_notes(response: &mut Response) {
    let extensions = response.extensions();
    let notes = Notes {
        reroute: extensions.get().copied(),
        tenant: extensions.get::<Caller>().map(|caller| caller.0.clone()),
        is_public: extensions.get::<PublicCaller>().is_some(),
        skips_drain: extensions.get::<SkipDrain>().is_some(),
    };
    response.headers_mut().insert(NOTES, header(serde_json::json!(notes).to_string()));
}

/// An address that is none fails as a connection does.
fn uri(peer: &Peer, path: &str) -> Uri {
    Uri::builder()
        .scheme("https")
        .authority(&*peer.spec.address)
        .path_and_query(path)
        .build()
        .unwrap_or_default()
}

fn header(text: String) -> HeaderValue {
    text.try_into().expect("addresses and the names of tenants are plain ASCII")
}
