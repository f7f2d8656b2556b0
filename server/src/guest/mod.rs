//! The routes into one sandbox. At E2B a daemon in the guest serves them; here the guest sees none of it.

mod commands;
mod entries;
mod feeds;
mod ports;
mod rpc;
mod signature;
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
pub use commands::Commands;
pub use feeds::Feeds;
pub use ports::forward;
use thawbox_sandbox::files::Files;
pub use watches::Watchers;

use crate::error::Refusal;
use crate::fleet::{Fleet, Live, Member, Resume};
use crate::http::{Caller, body};
use crate::is_same_secret;

pub const FILES: &str = "/files";
const ACCESS_TOKEN: &str = "x-access-token";

/// The running sandbox that a request is for, and whom it acts as there.
#[derive(Clone)]
struct Guest {
    member: Arc<Member>,
    live: Arc<Live>,
    user: Option<String>,
}

pub fn router() -> Router {
    let unknown = async |method: Method, uri: Uri| {
        Refusal::new(
            StatusCode::NOT_IMPLEMENTED,
            format!("thawbox does not support {method} {} in a sandbox", uri.path()),
        )
    };
    Router::new()
        .route(FILES, get(transfers::download).post(transfers::upload))
        .route("/process.Process/Start", post(commands::start))
        .route("/process.Process/Connect", post(commands::connect))
        .route("/process.Process/List", post(commands::list))
        .route("/process.Process/SendSignal", post(commands::signal))
        .route("/process.Process/Update", post(commands::update))
        .route("/process.Process/SendInput", post(feeds::send))
        .route("/process.Process/StreamInput", post(feeds::stream))
        .route("/process.Process/CloseStdin", post(feeds::close))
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
    fleet: &Arc<Fleet>,
    id: Option<String>,
    request: Request,
    route: impl FnOnce(Request) -> F,
) -> Result<Response, Refusal> {
    let member = match id.map(|id| fleet.get(&id).ok_or_else(gone)).transpose()? {
        Some(member) if has_token(request.headers(), ACCESS_TOKEN, &member.record().access_token) => member,
        named => signature::signer(request.method(), request.uri(), || {
            named.map_or_else(|| fleet.all(), |member| vec![member])
        })?,
    };
    let mut response = admitted(fleet, &member, request, route).await.into_response();
    response.extensions_mut().insert(Caller(member.record().tenant.clone()));
    Ok(response)
}

async fn admitted<F: Future<Output = Response>>(
    fleet: &Arc<Fleet>,
    member: &Arc<Member>,
    mut request: Request,
    route: impl FnOnce(Request) -> F,
) -> Result<Response, Refusal> {
    if request.uri().path() == "/health" {
        let is_forced = member.record().rest.is_some_and(|rest| rest.is_forced);
        return (is_forced || fleet.end_of(member).await.is_some())
            .then(|| StatusCode::NO_CONTENT.into_response())
            .ok_or_else(gone);
    }
    let (user, live) = (user_in(request.headers())?, running(fleet, member).await?);
    let seat = live
        .calls
        .clone()
        .try_acquire_owned()
        .map_err(|_| Refusal::full("the sandbox has too many requests under way"))?;
    request.extensions_mut().insert(Guest { member: member.clone(), live: live.clone(), user });
    match route(request).await {
        failed if !failed.status().is_success() && live.sandbox.has_ended() => Err(gone()),
        response => Ok(body::holding(response, seat)),
    }
}

async fn running(fleet: &Arc<Fleet>, member: &Arc<Member>) -> Result<Arc<Live>, Refusal> {
    // A client that leaves ends its request, but must not end a resume halfway.
    let (fleet, member) = (fleet.clone(), member.clone());
    let waking = tokio::spawn(async move { fleet.wake(&member, Resume::IfItWakesOnUse).await });
    match waking.await.map_err(|_| Refusal::failed())? {
        Err(refusal) if refusal.status != StatusCode::NOT_FOUND => Err(refusal),
        woken => woken.ok().flatten().ok_or_else(gone),
    }
}

/// Clients look for these words.
fn gone() -> Refusal {
    Refusal::new(StatusCode::BAD_GATEWAY, "The sandbox was not found")
}

fn has_token(headers: &HeaderMap, name: &str, token: &str) -> bool {
    headers.get(name).is_some_and(|given| is_same_secret(given.as_bytes(), token.as_bytes()))
}

/// It comes as the name of Basic authentication, with no password.
fn user_in(headers: &HeaderMap) -> Result<Option<String>, Refusal> {
    let Some(encoded) =
        headers.get(header::AUTHORIZATION).and_then(|value| value.as_bytes().strip_prefix(b"Basic "))
    else {
        return Ok(None);
    };
    let text = BASE64_STANDARD.decode(encoded).ok().and_then(|bytes| String::from_utf8(bytes).ok());
    let text = text.ok_or_else(|| Refusal::invalid("the header Authorization names no user"))?;
    Ok(text.split(':').next().filter(|name| !name.is_empty()).map(Into::into))
}

impl Guest {
    /// As at E2B, what is created is the user's, but the user's permissions stop nothing.
    fn files(&self) -> Files {
        self.user.iter().fold(self.live.sandbox.files().privileged(), Files::user)
    }
}

impl<S: Sync> FromRequestParts<S> for Guest {
    type Rejection = Refusal;

    async fn from_request_parts(parts: &mut Parts, _: &S) -> Result<Self, Refusal> {
        parts.extensions.remove().ok_or_else(gone)
    }
}
