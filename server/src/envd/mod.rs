//! The routes into one sandbox. At E2B the daemon `envd` in the guest serves them; here the guest sees none of it.

mod commands;
mod entries;
mod ports;
mod rpc;
mod signature;
mod stdin;
mod transfers;
mod watches;

use std::sync::Arc;

use axum::Router;
use axum::extract::{FromRequestParts, Request};
use axum::http::request::Parts;
use axum::http::{HeaderMap, Method, StatusCode, Uri, header};
use axum::response::{IntoResponse, Response};
use axum::routing::{get, post};
use base64::prelude::{BASE64_STANDARD, Engine};
pub use ports::forward;
pub use signature::signer;
use thawbox_client::files::Files;

use crate::error::{ApiError, NotRunning};
use crate::http::{body, is_same_secret};
use crate::limits::{Access, Reservation};
use crate::sandboxes::{ManagedSandbox, Resume, RunningSandbox, SandboxState};
use crate::state::Server;

pub const FILES: &str = "/files";
const START: &str = "/process.Process/Start";
pub const ACCESS_TOKEN: &str = "x-access-token";

/// The running sandbox that a request is for, and whom it acts as there.
#[derive(Clone)]
struct Guest {
    sandbox: Arc<ManagedSandbox>,
    running: Arc<RunningSandbox>,
    user: Option<String>,
    /// The request's.
    memory: Reservation,
}

/// Whether a request that names no sandbox is for one all the same: a signed URL, or a browser's preflight.
pub fn is_own_path(path: &str) -> bool {
    path == FILES
        || ["/process.Process/", "/filesystem.Filesystem/"].iter().any(|start| path.starts_with(start))
}

pub fn router() -> Router {
    let unknown = async |method: Method, uri: Uri| {
        ApiError::new(
            StatusCode::NOT_IMPLEMENTED,
            format!("thawbox does not support {method} {} in a sandbox", uri.path()),
        )
    };
    Router::new()
        .route(FILES, get(transfers::download).post(transfers::upload))
        .route(START, post(commands::start))
        .route("/process.Process/Connect", post(commands::connect))
        .route("/process.Process/List", post(commands::list))
        .route("/process.Process/SendSignal", post(commands::signal))
        .route("/process.Process/Update", post(commands::update))
        .route("/process.Process/SendInput", post(stdin::send))
        .route("/process.Process/StreamInput", post(stdin::stream))
        .route("/process.Process/CloseStdin", post(stdin::close))
        .route("/filesystem.Filesystem/Stat", post(entries::stat))
        .route("/filesystem.Filesystem/ListDir", post(entries::list))
        .route("/filesystem.Filesystem/MakeDir", post(entries::create_folder))
        .route("/filesystem.Filesystem/Move", post(entries::rename))
        .route("/filesystem.Filesystem/Remove", post(entries::remove))
        .route("/filesystem.Filesystem/WatchDir", post(watches::stream))
        .route("/filesystem.Filesystem/CreateWatcher", post(watches::create))
        .route("/filesystem.Filesystem/GetWatcherEvents", post(watches::poll))
        .route("/filesystem.Filesystem/RemoveWatcher", post(watches::remove))
        .fallback(unknown)
        .method_not_allowed_fallback(unknown)
}

/// Checks a request's token or signature, and has `route` answer it. Only a signed URL can do without an `id`.
pub async fn enter<F: Future<Output = Response>>(
    server: &Arc<Server>,
    id: Option<String>,
    request: Request,
    route: impl FnOnce(Request) -> F,
) -> Result<Response, ApiError> {
    let tracker = &server.sandboxes.tracker;
    let sandbox = match id.map(|id| tracker.get(&id).ok_or_else(gone)).transpose()? {
        Some(sandbox) if has_token(request.headers(), ACCESS_TOKEN, &sandbox.record().access_token) => {
            sandbox
        }
        named => {
            let candidates = || named.map_or_else(|| tracker.registry.all(), |sandbox| vec![sandbox]);
            signer(request.method(), request.uri(), candidates, |sandbox| {
                sandbox.record().access_token.clone()
            })?
        }
    };
    let handle = async |request| for_envd(admitted(server, &sandbox, request, route).await.into_response());
    Ok(server.within_limits(&sandbox.tenant, Access::Sandbox(&sandbox.request_memory), request, handle).await)
}

/// Puts the failure of a request whose sandbox does not run in the terms that E2B's clients expect from a sandbox.
fn for_envd(response: Response) -> Response {
    match response.extensions().get::<NotRunning>() {
        Some(cause) => cause.bad_gateway().into_response(),
        None => response,
    }
}

async fn admitted<F: Future<Output = Response>>(
    server: &Arc<Server>,
    sandbox: &Arc<ManagedSandbox>,
    mut request: Request,
    route: impl FnOnce(Request) -> F,
) -> Result<Response, ApiError> {
    if request.uri().path() == "/health" {
        return match sandbox.state() {
            SandboxState::Paused(pause) if !pause.timer.is_forced => Err(sandbox.not_running()),
            _ => Ok(StatusCode::NO_CONTENT.into_response()),
        };
    }
    let memory = Reservation::of(request.extensions())?;
    let user = user_in(request.headers())?;
    // A command's start is a use by itself. Only a sandbox that would resume has to wait out a pause first.
    let needs_no_waking = request.uri().path() == START && !sandbox.record().resumes_itself;
    let running = match sandbox.running().filter(|_| needs_no_waking) {
        Some(running) => running,
        None => wake(server, sandbox, &memory).await?,
    };
    let permit = running.calls.clone().try_acquire_owned();
    let permit = permit.map_err(|_| ApiError::full("the sandbox has too many requests under way"))?;
    request.extensions_mut().insert(Guest { sandbox: sandbox.clone(), running, user, memory });
    Ok(body::holding(route(request).await, permit))
}

async fn wake(
    server: &Server,
    sandbox: &Arc<ManagedSandbox>,
    memory: &Reservation,
) -> Result<Arc<RunningSandbox>, ApiError> {
    let manager = server.sandboxes.clone();
    let sandbox = sandbox.clone();
    let memory = memory.clone();
    // A client that leaves ends its request, but must not end a resume halfway.
    let waking = tokio::spawn(async move {
        let _memory = memory;
        manager.wake(&sandbox, Resume::OnUse).await
    });
    waking.await.map_err(|panic| ApiError::logged(&panic))?
}

fn gone() -> ApiError {
    NotRunning::Gone.bad_gateway()
}

pub fn has_token(headers: &HeaderMap, name: &str, token: &str) -> bool {
    headers.get(name).is_some_and(|given| is_same_secret(given.as_bytes(), token.as_bytes()))
}

/// It comes as the name of Basic authentication, with no password.
fn user_in(headers: &HeaderMap) -> Result<Option<String>, ApiError> {
    let Some(encoded) =
        headers.get(header::AUTHORIZATION).and_then(|value| value.as_bytes().strip_prefix(b"Basic "))
    else {
        return Ok(None);
    };
    let text = BASE64_STANDARD.decode(encoded).ok().and_then(|bytes| String::from_utf8(bytes).ok());
    let text = text.ok_or_else(|| ApiError::invalid("the header Authorization names no user"))?;
    Ok(text.split(':').next().filter(|name| !name.is_empty()).map(Into::into))
}

impl Guest {
    /// As at E2B, what is created is the user's, but the user's permissions stop nothing.
    fn files(&self) -> Files {
        let files = self.running.client.files().privileged();
        match &self.user {
            Some(user) => files.user(user),
            None => files,
        }
    }
}

impl<S: Sync> FromRequestParts<S> for Guest {
    type Rejection = ApiError;

    async fn from_request_parts(parts: &mut Parts, _: &S) -> Result<Self, ApiError> {
        parts.extensions.remove().ok_or_else(gone)
    }
}
