//! The routes that are not into a sandbox: E2B's control plane, sessions, and those for orchestrators.

mod builds;
mod listings;
mod logs;
mod requests;
mod sandboxes;
mod secrets;
mod sessions;
mod snapshots;
mod templates;
pub mod views;
mod volume_content;
mod volumes;

use std::sync::Arc;

use axum::Router;
use axum::extract::{FromRequestParts, Path, Request, State};
use axum::http::request::Parts;
use axum::http::{HeaderMap, Method, StatusCode, Uri, header};
use axum::middleware::{self, Next};
use axum::response::{IntoResponse, Response};
use axum::routing::{delete, get, post, put};
use serde_json::json;

use crate::error::ApiError;
use crate::http::Caller;
use crate::http::body::Query;
use crate::json::Json;
use crate::limits::Access;
use crate::sandboxes::ManagedSandbox;
use crate::state::{Server, Shared};
use crate::{console, metrics};

/// They need no key, say nothing about anybody, and are not logged.
pub const PROBES: [&str; 3] = ["/healthz", "/health", "/readyz"];
const DESCRIPTION: &str = include_str!("../../openapi.json");

type Answer = Result<Response, ApiError>;

pub fn router(server: Arc<Server>) -> Router {
    let [healthz, health, readyz] = PROBES;
    let alive = get(async || Json(json!({ "status": "alive" })));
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
        .route("/sandboxes/{id}/logs", get(logs::older_logs))
        .route("/sandboxes/{id}/refreshes", post(sandboxes::refresh))
        .route("/sandboxes/metrics", get(sandboxes::latest_metrics))
        .route("/v3/templates", post(builds::create))
        .route("/templates/{id}/files/{hash}", get(builds::offer_upload))
        .route("/v2/templates/{id}/builds/{build}", post(builds::start))
        .route("/templates/{id}/builds/{build}/status", get(builds::status))
        .route("/templates/{id}/builds/{build}/logs", get(builds::logs))
        .route("/templates", get(templates::list))
        .route("/v2/templates", get(templates::list))
        .route("/v2/templates/{id}", get(templates::describe))
        .route("/templates/{id}", delete(templates::remove))
        .route("/templates/{id}/builds", get(templates::builds))
        .route("/templates/{id}/tags", get(templates::tags))
        .route("/templates/aliases/{id}", get(templates::alias))
        .route("/templates/tags", post(templates::assign_tags).delete(templates::remove_tags))
        .route("/secrets", post(secrets::create).get(secrets::list))
        .route("/secrets/{id}", get(secrets::describe).post(secrets::update).delete(secrets::remove))
        .route("/volumes", post(volumes::create).get(volumes::list))
        .route("/volumes/{id}", get(volumes::describe).delete(volumes::remove))
        .route(
            "/v1/pools",
            get(async |State(server): Shared, Tenant(tenant): Tenant| {
                Json(json!({ "pools": server.sandboxes.launcher.pools.views(&tenant) }))
            }),
        )
        .route("/v1/sessions", get(sessions::list))
        .route("/v1/sessions/{key}", put(sessions::put).get(sessions::get).delete(sessions::delete))
        .route(
            "/metrics",
            get(async |State(server): Shared, Tenant(tenant): Tenant| {
                ([(header::CONTENT_TYPE, metrics::CONTENT_TYPE)], server.render_metrics(&tenant))
            }),
        )
        .fallback(unknown)
        .method_not_allowed_fallback(unknown)
        .layer(middleware::from_fn_with_state(server.clone(), authenticate))
        .merge(volume_content::router(&server))
        .merge(console::router())
        .route("/uploads/{token}", put(builds::upload))
        .route(healthz, alive.clone())
        .route(health, alive)
        .route(readyz, get(ready))
        .route("/openapi.json", get(async || ([(header::CONTENT_TYPE, "application/json")], DESCRIPTION)))
        .with_state(server)
}

/// Runs before any of the body is read.
async fn authenticate(State(server): Shared, request: Request, next: Next) -> Answer {
    let key = key_in(request.headers())
        .ok_or_else(|| ApiError::unauthorized("send a key in the header X-API-Key"))?;
    let tenant = server.tenants.of_key(key).ok_or_else(|| ApiError::unauthorized("the key is not valid"))?;
    Ok(server.within_limits(&tenant, Access::Api, request, |request| next.run(request)).await)
}

pub fn key_in(headers: &HeaderMap) -> Option<&[u8]> {
    let bearer = || headers.get(header::AUTHORIZATION)?.as_bytes().strip_prefix(b"Bearer ");
    headers.get("x-api-key").map(|key| key.as_bytes()).or_else(bearer)
}

async fn ready(State(server): Shared, mut query: Query) -> Answer {
    let store =
        || server.store.not_ready_reason().filter(|_| query.take("exclude").as_deref() != Some("store"));
    match server.not_ready_reason().or_else(store) {
        Some(reason) => Err(ApiError::new(StatusCode::SERVICE_UNAVAILABLE, reason)),
        None => Ok(Json(json!({ "status": "ready" })).into_response()),
    }
}

async fn unknown(method: Method, uri: Uri) -> ApiError {
    let route = format!("{method} {}", uri.path());
    let status = match uri.path().split('/').find(|part| !["", "v2", "v3", "unstable"].contains(part)) {
        Some("sandboxes" | "snapshots" | "templates" | "secrets" | "volumes" | "events" | "teams") => {
            StatusCode::NOT_IMPLEMENTED
        }
        _ => StatusCode::NOT_FOUND,
    };
    ApiError::new(status, format!("thawbox does not support {route}"))
}

/// The tenant of the request's key.
struct Tenant(String);

/// The one variable part of the request's path.
struct Name(String);

/// The sandbox that the path names, which is the tenant's.
struct OwnedSandbox(Arc<ManagedSandbox>);

impl<S: Sync> FromRequestParts<S> for Tenant {
    type Rejection = ApiError;

    async fn from_request_parts(parts: &mut Parts, _: &S) -> Result<Self, ApiError> {
        let caller =
            parts.extensions.get::<Caller>().ok_or_else(|| ApiError::unauthorized("a key is needed"))?;
        Ok(Self(caller.0.clone()))
    }
}

impl<S: Send + Sync> FromRequestParts<S> for Name {
    type Rejection = ApiError;

    async fn from_request_parts(parts: &mut Parts, state: &S) -> Result<Self, ApiError> {
        let name = Path::from_request_parts(parts, state).await;
        name.map(|Path(name)| Self(name)).map_err(|_| ApiError::invalid("the path is not UTF-8"))
    }
}

impl FromRequestParts<Arc<Server>> for OwnedSandbox {
    type Rejection = ApiError;

    async fn from_request_parts(parts: &mut Parts, server: &Arc<Server>) -> Result<Self, ApiError> {
        let Tenant(tenant) = Tenant::from_request_parts(parts, server).await?;
        let Name(id) = Name::from_request_parts(parts, server).await?;
        let sandbox = server.sandboxes.tracker.get(&id).filter(|sandbox| sandbox.tenant == tenant);
        sandbox.map(Self).ok_or_else(|| ApiError::missing("sandbox", &id))
    }
}
