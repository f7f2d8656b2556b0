//! The routes that are not into a sandbox: E2B's control plane, sessions, and those for orchestrators.

mod listings;
mod logs;
mod requests;
mod sandboxes;
mod sessions;
mod snapshots;
mod views;

use std::sync::Arc;

use axum::extract::{FromRequestParts, Path, Request, State};
use axum::http::request::Parts;
use axum::http::{HeaderMap, Method, StatusCode, Uri, header};
use axum::middleware::{self, Next};
use axum::response::{IntoResponse, Response};
use axum::routing::{delete, get, post, put};
use axum::{Json, Router};
use serde_json::json;

use crate::error::Refusal;
use crate::fleet::{Fleet, Member};
use crate::http::Caller;
use crate::{Shared, metrics};

/// They need no key, say nothing about anybody, and are not logged.
pub const PROBES: [&str; 3] = ["/healthz", "/health", "/readyz"];
const DESCRIPTION: &str = include_str!("../../openapi.json");

type Answer = Result<Response, Refusal>;

pub fn router(fleet: Arc<Fleet>) -> Router {
    let ([healthz, health, readyz], alive) = (PROBES, get(async || Json(json!({ "status": "alive" }))));
    Router::new()
        .route("/sandboxes", post(sandboxes::create).get(listings::running))
        .route("/v2/sandboxes", post(sandboxes::create).get(listings::sandboxes))
        .route("/sandboxes/{id}", get(sandboxes::describe).delete(sandboxes::kill))
        .route("/sandboxes/{id}/connect", post(sandboxes::connect))
        .route("/v2/sandboxes/{id}/connect", post(sandboxes::connect))
        .route("/sandboxes/{id}/resume", post(sandboxes::resume))
        .route("/sandboxes/{id}/pause", post(sandboxes::pause))
        .route("/sandboxes/{id}/timeout", post(sandboxes::set_timeout))
        .route("/sandboxes/{id}/paused-retention", put(sandboxes::set_retention))
        .route("/sandboxes/{id}/network", put(sandboxes::set_network))
        .route("/sandboxes/{id}/fork", post(sandboxes::fork))
        .route("/sandboxes/{id}/metrics", get(sandboxes::metrics))
        .route("/v2/sandboxes/{id}/logs", get(logs::logs))
        .route("/sandboxes/{id}/snapshots", post(snapshots::save))
        .route("/snapshots", get(snapshots::list))
        .route("/templates/{id}", delete(snapshots::remove))
        .route("/v1/sessions/{key}", put(sessions::put).get(sessions::get).delete(sessions::delete))
        .route(
            "/metrics",
            get(async |State(fleet): Shared| {
                ([(header::CONTENT_TYPE, metrics::CONTENT_TYPE)], fleet.render_metrics())
            }),
        )
        .fallback(unknown)
        .method_not_allowed_fallback(unknown)
        .layer(middleware::from_fn_with_state(fleet.clone(), authenticate))
        .route(healthz, alive.clone())
        .route(health, alive)
        .route(readyz, get(ready))
        .route("/openapi.json", get(async || ([(header::CONTENT_TYPE, "application/json")], DESCRIPTION)))
        .with_state(fleet)
}

/// It comes before any of the body is read.
async fn authenticate(State(fleet): Shared, mut request: Request, next: Next) -> Answer {
    let key = key_in(request.headers())
        .ok_or_else(|| Refusal::unauthorized("send a key in the header X-API-Key"))?;
    let caller =
        Caller(fleet.tenants.of_key(key).ok_or_else(|| Refusal::unauthorized("the key is not valid"))?);
    request.extensions_mut().insert(caller.clone());
    let mut response = next.run(request).await;
    response.extensions_mut().insert(caller);
    Ok(response)
}

fn key_in(headers: &HeaderMap) -> Option<&[u8]> {
    let bearer = || headers.get(header::AUTHORIZATION)?.as_bytes().strip_prefix(b"Bearer ");
    headers.get("x-api-key").map(|key| key.as_bytes()).or_else(bearer)
}

async fn ready(State(fleet): Shared) -> Answer {
    let hindrance = fleet.hindrance().map(|cause| Refusal::new(StatusCode::SERVICE_UNAVAILABLE, cause));
    hindrance.map_or_else(|| Ok(Json(json!({ "status": "ready" })).into_response()), Err)
}

async fn unknown(method: Method, uri: Uri) -> Refusal {
    let route = format!("{method} {}", uri.path());
    let (status, cure) = match uri.path().split('/').find(|part| !["", "v2", "v3", "unstable"].contains(part))
    {
        Some("templates") => {
            (StatusCode::NOT_IMPLEMENTED, ": its templates are imported images, and snapshots")
        }
        Some("volumes") => (StatusCode::NOT_IMPLEMENTED, ": volumes are in the server's settings"),
        Some("secrets") => (StatusCode::NOT_IMPLEMENTED, ": secrets are in the server's settings"),
        Some("sandboxes" | "snapshots" | "events" | "teams") => (StatusCode::NOT_IMPLEMENTED, ""),
        _ => (StatusCode::NOT_FOUND, ""),
    };
    Refusal::new(status, format!("thawbox does not support {route}{cure}"))
}

/// The tenant of the request's key.
struct Tenant(String);

/// The one variable part of the request's path.
struct Name(String);

/// The sandbox that the path names, which is the tenant's.
struct Own(Arc<Member>);

impl<S: Sync> FromRequestParts<S> for Tenant {
    type Rejection = Refusal;

    async fn from_request_parts(parts: &mut Parts, _: &S) -> Result<Self, Refusal> {
        let caller =
            parts.extensions.get::<Caller>().ok_or_else(|| Refusal::unauthorized("a key is needed"))?;
        Ok(Self(caller.0.clone()))
    }
}

impl<S: Send + Sync> FromRequestParts<S> for Name {
    type Rejection = Refusal;

    async fn from_request_parts(parts: &mut Parts, state: &S) -> Result<Self, Refusal> {
        let name = Path::from_request_parts(parts, state).await;
        name.map(|Path(name)| Self(name)).map_err(|_| Refusal::invalid("the path is not UTF-8"))
    }
}

impl FromRequestParts<Arc<Fleet>> for Own {
    type Rejection = Refusal;

    async fn from_request_parts(parts: &mut Parts, fleet: &Arc<Fleet>) -> Result<Self, Refusal> {
        let Tenant(tenant) = Tenant::from_request_parts(parts, fleet).await?;
        fleet.find(&tenant, &Name::from_request_parts(parts, fleet).await?.0).map(Self)
    }
}
