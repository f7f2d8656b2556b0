//! Decides whether a request is for the API, for a sandbox's commands and files or for one of its ports.

use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Instant;

use axum::Router;
use axum::extract::Request;
use axum::http::header;
use axum::response::{IntoResponse, Response};
use serde_json::json;
use tokio_util::task::TaskTracker;
use tower_service::Service;

use super::body;
use crate::error::Refusal;
use crate::fleet::Fleet;
use crate::{api, guest, log};

/// The port on which E2B's clients expect a sandbox's commands and files.
const AGENT_PORT: u16 = 49983;
const MAX_LOGGED_PATH: usize = 256;

/// How clients reach the server.
#[derive(Clone)]
pub struct Site {
    pub domain: Arc<str>,
    pub scheme: &'static str,
}

/// Marks a request, and its response, as coming from somebody who has shown that they act for this tenant.
#[derive(Clone)]
pub struct Caller(pub String);

/// Marks a response for whose end a shutdown does not wait.
#[derive(Clone, Copy)]
pub struct Endless;

pub struct Dispatcher {
    fleet: Arc<Fleet>,
    site: Site,
    api: Router,
    guest: Router,
    requests: TaskTracker,
}

impl Dispatcher {
    pub fn new(fleet: Arc<Fleet>, site: Site, requests: TaskTracker) -> Self {
        Self { api: api::router(fleet.clone()), guest: guest::router(), fleet, site, requests }
    }

    pub async fn answer(self: Arc<Self>, mut request: Request, peer: SocketAddr) -> Response {
        let (began, method) = (Instant::now(), request.method().clone());
        let path: String = request.uri().path().chars().take(MAX_LOGGED_PATH).collect();
        request.extensions_mut().insert(self.site.clone());
        let (plane, sandbox, answer) = match target(&request) {
            Err(refusal) => ("port", None, Err(refusal)),
            Ok(Some((id, port))) if port != AGENT_PORT => {
                let answer = guest::forward(&self.fleet, &id, port, request).await;
                ("port", Some(id), answer)
            }
            Ok(None) if path != guest::FILES => {
                let answer = self.to_the_end(call(self.api.clone(), request)).await;
                ("api", None, answer)
            }
            Ok(target) => {
                let (id, route) = (target.map(|(id, _)| id), |request| call(self.guest.clone(), request));
                let answer =
                    self.requests.track_future(guest::enter(&self.fleet, id.clone(), request, route)).await;
                ("sandbox", id, answer)
            }
        };
        let response = answer.into_response();
        let status = response.status().as_u16();
        self.fleet.metrics.note_request(plane, status);
        if plane != "api" || !api::PROBES.contains(&path.as_str()) {
            let details = json!({
                "method": method.as_str(),
                // What a guest's servers are asked is their users' business.
                "path": (plane != "port").then_some(path),
                "status": status,
                "ms": began.elapsed().as_millis() as u64,
                "peer": peer,
                "tenant": response.extensions().get::<Caller>().map(|caller| &caller.0),
                "sandbox": sandbox,
            });
            log::info("request", details);
        }
        match plane == "port" || response.extensions().get::<Endless>().is_some() {
            true => response,
            false => body::holding(response, self.requests.token()),
        }
    }

    /// A client that leaves does not cancel `work` halfway.
    async fn to_the_end(
        &self,
        work: impl Future<Output = Response> + Send + 'static,
    ) -> Result<Response, Refusal> {
        self.requests.spawn(work).await.map_err(|_| Refusal::failed())
    }
}

async fn call(mut router: Router, request: Request) -> Response {
    let Ok(response) = router.call(request).await;
    response
}

/// The sandbox and the port that a request names: in its host, or else in E2B's two headers.
fn target(request: &Request) -> Result<Option<(String, u16)>, Refusal> {
    let text = |name: &str| request.headers().get(name).map(|value| value.to_str().unwrap_or_default());
    let is_id = |id: &&str| id.len() == 12 && id.bytes().all(|byte| byte.is_ascii_hexdigit());
    let in_host = text(header::HOST.as_str()).and_then(|host| host.split_once('.')?.0.split_once('-'));
    if let Some((port, id)) = in_host.filter(|(_, id)| is_id(id))
        && let Ok(port) = port.parse()
    {
        return Ok(Some((id.to_ascii_lowercase(), port)));
    }
    let Some(id) = text("e2b-sandbox-id") else { return Ok(None) };
    let port = text("e2b-sandbox-port").map_or(Ok(AGENT_PORT), str::parse);
    let port = port.map_err(|_| Refusal::invalid("E2b-Sandbox-Port is not a port"))?;
    Ok(Some((id.chars().take(64).collect(), port)))
}
