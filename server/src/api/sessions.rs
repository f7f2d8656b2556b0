//! One sandbox for each conversation, by a key that the application chooses.

use std::collections::BTreeMap;
use std::sync::Arc;

use axum::Json;
use axum::extract::State;
use axum::http::StatusCode;
use axum::response::IntoResponse;
use serde::Deserialize;
use serde_json::{Value, json};

use super::requests::{fingerprint, has_public_ports};
use super::{Answer, Name, Tenant};
use crate::Shared;
use crate::error::Refusal;
use crate::fleet::record::{Claim, Key, Moment, written};
use crate::fleet::{Fleet, Progress, Record};
use crate::http::body::Fields;
use crate::tenants::{Wish, untagged};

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
    State(fleet): Shared,
    Tenant(tenant): Tenant,
    Name(key): Name,
    Fields(session): Fields<Session>,
) -> Answer {
    if key.len() > MAX_KEY || key.contains(char::is_control) {
        return Err(Refusal::invalid(format!(
            "a session's key is up to {MAX_KEY} bytes, with no control character"
        )));
    }
    let Session { user, org, template, mounts, wait } = session;
    let template = template.as_deref().map(untagged).filter(|name| *name != "base").unwrap_or("default");
    let claim =
        Claim { key: Key::Session(key.clone()), request: fingerprint(&(&user, &org, template, &mounts)) };
    let describe = || {
        let labels = [("user", user.clone()), ("org", org.clone()), ("session", Some(key.clone()))];
        let source = fleet.tenants.templates(&tenant).find(template)?;
        Ok(Record {
            tenant: tenant.clone(),
            template: template.into(),
            wish: Wish { source, user, org, mounts, ..Wish::default() },
            metadata: BTreeMap::from_iter(
                labels.into_iter().filter_map(|(key, value)| Some((key.into(), value?))),
            ),
            has_public_ports: has_public_ports(&fleet, None)?,
            resumes_itself: true,
            ..Record::default()
        })
    };
    let progress = fleet.claim(&tenant, claim, describe)?;
    if wait == Some(false) {
        let known = progress.borrow().clone();
        return Ok((StatusCode::ACCEPTED, Json(glance(&key, known))).into_response());
    }
    let member = Progress::outcome(progress).await?;
    Ok(Json(view(&fleet, &key, Progress::Done(member)).await?).into_response())
}

pub async fn get(State(fleet): Shared, Tenant(tenant): Tenant, Name(key): Name) -> Answer {
    let progress = fleet.progress_of(&tenant, &Key::Session(key.clone()));
    Ok(Json(view(&fleet, &key, progress.ok_or_else(|| Refusal::missing("session", &key))?).await?)
        .into_response())
}

pub async fn delete(
    State(fleet): Shared,
    Tenant(tenant): Tenant,
    Name(key): Name,
) -> Result<StatusCode, Refusal> {
    let was_known = fleet.release(&tenant, &Key::Session(key.clone())).await?;
    was_known.then_some(StatusCode::NO_CONTENT).ok_or_else(|| Refusal::missing("session", &key))
}

/// What can be said without asking the sandbox.
fn glance(key: &str, progress: Progress) -> Value {
    let (state, member, error) = match progress {
        Progress::Starting(Some(member)) | Progress::Done(member) if member.live().is_some() => {
            ("running", Some(member), None)
        }
        Progress::Starting(member) => ("starting", member, None),
        Progress::Done(member) => ("paused", Some(member), None),
        Progress::Failed(refusal) => ("failed", None, Some(refusal.message)),
    };
    json!({ "key": key, "state": state, "sandbox_id": member.as_ref().map(|member| &member.id), "expires_at": null, "error": error })
}

async fn view(fleet: &Arc<Fleet>, key: &str, progress: Progress) -> Result<Value, Refusal> {
    let Progress::Done(member) = &progress else { return Ok(glance(key, progress)) };
    let end = fleet.end_of(member).await.or_else(|| member.record().expiry());
    fleet.get(&member.id).ok_or_else(|| Refusal::missing("session", key))?;
    let mut view = glance(key, progress);
    view["expires_at"] = json!(end.filter(|end| *end != Moment::MAX).map(written));
    Ok(view)
}
