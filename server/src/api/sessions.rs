//! One sandbox for each conversation, by a key that the application chooses.

use std::collections::BTreeMap;

use axum::extract::State;
use axum::http::StatusCode;
use axum::response::IntoResponse;
use serde::Deserialize;
use serde_json::{Value, json};

use super::requests::{fingerprint, has_public_ports};
use super::{Answer, Name, Tenant, views};
use crate::error::ApiError;
use crate::http::body::Fields;
use crate::json::Json;
use crate::sandboxes::record::{Key, KeyBinding};
use crate::sandboxes::{Progress, ServerRecord};
use crate::state::Shared;
use crate::tenants::{SandboxRequest, untagged};
use crate::time::rfc3339;

const MAX_KEY: usize = 256;

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Session {
    user: Option<String>,
    org: Option<String>,
    template: Option<String>,
    mounts: Option<Vec<String>>,
    wait: Option<bool>,
}

pub async fn put(
    State(server): Shared,
    Tenant(tenant): Tenant,
    Name(key): Name,
    Fields(session): Fields<Session>,
) -> Answer {
    if key.len() > MAX_KEY || key.contains(char::is_control) {
        return Err(ApiError::invalid(format!(
            "a session's key is up to {MAX_KEY} bytes, with no control character"
        )));
    }
    let Session { user, org, template, mounts, wait } = session;
    let template = template.as_deref().map(untagged).filter(|name| *name != "base").unwrap_or("default");
    let binding = KeyBinding {
        key: Key::Session(key.clone()),
        request: fingerprint(&(&user, &org, template, &mounts)),
    };
    let describe = || {
        let labels = [("user", user.clone()), ("org", org.clone()), ("session", Some(key.clone()))];
        let source = server.tenants.templates(&tenant).find(template)?;
        Ok(ServerRecord {
            tenant: tenant.clone(),
            template: template.into(),
            request: SandboxRequest { source, user, org, mounts, ..SandboxRequest::default() },
            metadata: BTreeMap::from_iter(
                labels.into_iter().filter_map(|(key, value)| Some((key.into(), value?))),
            ),
            has_public_ports: has_public_ports(&server, None)?,
            resumes_itself: true,
            ..ServerRecord::default()
        })
    };
    let progress = server.bindings.acquire(&tenant, binding, describe)?;
    if wait == Some(false) {
        let known = progress.borrow().clone();
        return Ok((StatusCode::ACCEPTED, Json(quick_view(&key, known))).into_response());
    }
    let sandbox = Progress::outcome(progress).await?;
    Ok(Json(view(&key, Progress::Done(sandbox)).await).into_response())
}

pub async fn get(State(server): Shared, Tenant(tenant): Tenant, Name(key): Name) -> Answer {
    if let Some(progress) = server.bindings.progress_of(&tenant, &Key::Session(key.clone())) {
        return Ok(Json(view(&key, progress).await).into_response());
    }
    let lost = server.bindings.loss_of(&tenant, &key)?.ok_or_else(|| ApiError::missing("session", &key))?;
    let message =
        format!("session {key:?} has lost its sandbox {} at {}: {}", lost.sandbox_id, lost.time, lost.reason);
    Ok((StatusCode::NOT_FOUND, Json(json!({ "code": 404, "message": message, "lost": lost })))
        .into_response())
}

pub async fn delete(
    State(server): Shared,
    Tenant(tenant): Tenant,
    Name(key): Name,
) -> Result<StatusCode, ApiError> {
    let was_known = server.bindings.release(&tenant, &key).await?;
    was_known.then_some(StatusCode::NO_CONTENT).ok_or_else(|| ApiError::missing("session", &key))
}

/// What can be said without asking the sandbox.
fn quick_view(key: &str, progress: Progress) -> Value {
    let (state, sandbox, error) = match progress {
        Progress::Starting(Some(sandbox)) if sandbox.running().is_some() => ("running", Some(sandbox), None),
        Progress::Starting(sandbox) => ("starting", sandbox, None),
        Progress::Done(sandbox) if sandbox.pause().is_some() => ("paused", Some(sandbox), None),
        Progress::Done(sandbox) => ("running", Some(sandbox), None),
        Progress::Failed(error) => ("failed", None, Some(error.message)),
    };
    let sandbox = sandbox.as_deref();
    json!({
        "key": key,
        "state": state,
        "sandbox_id": sandbox.map(|sandbox| &sandbox.id),
        "expires_at": null,
        "error": error,
        "rollback": sandbox.map(views::rollback),
        "replaced": sandbox.and_then(|sandbox| sandbox.record().replaced.clone()),
    })
}

async fn view(key: &str, progress: Progress) -> Value {
    let Progress::Done(sandbox) = &progress else { return quick_view(key, progress) };
    let end = views::end(sandbox).await.or_else(|| sandbox.expiry());
    let mut view = quick_view(key, progress);
    view["expires_at"] = json!(end.map(rfc3339));
    view
}
