//! Decides whether a request is for the API, for a sandbox's commands and files or for one of its ports.

use std::net::SocketAddr;
use std::sync::{Arc, Mutex};
use std::time::Instant;

use axum::extract::Request;
use axum::http::{StatusCode, header};
use axum::response::{IntoResponse, Response};
use futures_util::FutureExt;
use thawbox_egress::transport::Socket;
use thawbox_protocol::lock;
use tokio_util::task::TaskTracker;
use tower_service::Service;

use crate::builds::uploads::UPLOADS;
use crate::cluster::Entrance;
use crate::error::ApiError;
use crate::http::target::{AGENT_PORT, SANDBOX_HEADER, target};
use crate::http::{Caller, PublicCaller, PublicOrigin, SkipDrain, body, cors};
use crate::limits::TokenBucket;
use crate::state::Server;
use crate::{api, console, envd, log};

const MAX_LOGGED_PATH: usize = 256;
/// How many requests are logged each second of those that showed no key or token, or got 429.
const UNTRUSTED_LINES_PER_SECOND: u32 = 100;
const MAX_LOGGED_METHOD: usize = 32;

pub struct Router {
    server: Arc<Server>,
    origin: PublicOrigin,
    api: axum::Router,
    envd: axum::Router,
    requests: TaskTracker,
    /// In a cluster, it finds the server that a request is for.
    entrance: Option<Entrance>,
    untrusted_lines: Mutex<TokenBucket>,
}

impl Router {
    pub fn new(
        server: Arc<Server>,
        origin: PublicOrigin,
        requests: TaskTracker,
        entrance: Option<Entrance>,
    ) -> Self {
        let api = api::router(server.clone());
        Self {
            server,
            origin,
            api,
            envd: envd::router(),
            requests,
            entrance,
            untrusted_lines: Mutex::default(),
        }
    }

    /// Whether its clients are the other servers of a cluster.
    pub fn is_for_peers(&self) -> bool {
        matches!(self.entrance, Some(Entrance::Peers(_)))
    }

    pub async fn answer(self: Arc<Self>, mut request: Request, peer: SocketAddr, socket: Socket) -> Response {
        request.extensions_mut().insert(self.origin.clone());
        // HTTP/2 has the host in the address.
        if let Some(host) = request.uri().authority().and_then(|host| host.as_str().parse().ok()) {
            request.headers_mut().entry(header::HOST).or_insert(host);
        }
        let here = |request, client| self.answer_here(request, client, socket.clone()).boxed();
        let token = self.requests.token();
        let response = match &self.entrance {
            Some(entrance) => entrance.answer(request, peer, &socket, &here).await,
            None => here(request, peer).await,
        };
        if response.extensions().get::<SkipDrain>().is_some() {
            response
        } else {
            body::holding(response, token)
        }
    }

    async fn answer_here(&self, request: Request, peer: SocketAddr, socket: Socket) -> Response {
        let began = Instant::now();
        let method = request.method().clone();
        // The rest of an upload's path is its authority.
        let path = if request.uri().path().starts_with(UPLOADS) { UPLOADS } else { request.uri().path() };
        let path: String = path.chars().take(MAX_LOGGED_PATH).collect();
        let (plane, sandbox, answer) = match target(&request) {
            Err(error) => ("port", None, Err(error)),
            Ok(Some((id, port))) if port != AGENT_PORT => {
                let is_on_own_origin = request.headers().contains_key(SANDBOX_HEADER);
                let answer = envd::forward(&self.server, &id, port, request, socket).await;
                let answer = if is_on_own_origin { answer.map(console::keep_off_origin) } else { answer };
                ("port", Some(id), answer)
            }
            Ok(None) if !envd::is_own_path(&path) => {
                let answer = self.to_the_end(call(self.api.clone(), request)).await;
                ("api", None, answer)
            }
            Ok(target) => {
                let id = target.map(|(id, _)| id);
                let route = |request| call(self.envd.clone(), request);
                let answer = match cors::preflight(&request) {
                    Some(response) => Ok(response),
                    None => envd::enter(&self.server, id.clone(), request, route).await,
                };
                ("sandbox", id, answer)
            }
        };
        let mut response = answer.into_response();
        if plane == "sandbox" {
            cors::allow(&mut response);
        }
        let status = response.status().as_u16();
        self.server.metrics.note_request(plane, status);
        if (plane != "api" || !api::PROBES.contains(&path.as_str())) && self.may_log(&response) {
            tracing::info!(
                method = String::from_iter(method.as_str().chars().take(MAX_LOGGED_METHOD)),
                // The paths of a guest's own servers are private to their users.
                path = (plane != "port").then_some(path),
                status,
                ms = began.elapsed().as_millis() as u64,
                %peer,
                tenant = response.extensions().get::<Caller>().map(|caller| &caller.0),
                sandbox,
                "request"
            );
        }
        if plane == "port" {
            response.extensions_mut().insert(SkipDrain);
        }
        response
    }

    /// A flood of refused or public requests must not fill the operator's disk, or crowd out other lines.
    fn may_log(&self, response: &Response) -> bool {
        let is_trusted = response.extensions().get::<Caller>().is_some()
            && response.extensions().get::<PublicCaller>().is_none()
            && response.status() != StatusCode::TOO_MANY_REQUESTS;
        let may_log =
            is_trusted || lock(&self.untrusted_lines).take(UNTRUSTED_LINES_PER_SECOND, Instant::now());
        if !may_log {
            log::skip();
        }
        may_log
    }

    /// A client that leaves does not cancel `work` halfway.
    async fn to_the_end(
        &self,
        work: impl Future<Output = Response> + Send + 'static,
    ) -> Result<Response, ApiError> {
        self.requests.spawn(work).await.map_err(|_| ApiError::failed())
    }
}

async fn call(mut router: axum::Router, request: Request) -> Response {
    let Ok(response) = router.call(request).await;
    response
}
