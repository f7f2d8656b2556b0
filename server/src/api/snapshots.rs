//! A tenant's snapshots. The id of one is its name, and serves as a template.

use axum::Json;
use axum::extract::State;
use axum::http::StatusCode;
use axum::response::IntoResponse;
use serde::Deserialize;
use serde_json::{Value, json};
use thawbox_sandbox::serving::random_hex;

use super::listings::Page;
use super::requests::{Others, refuse_disk_only};
use super::{Answer, Name, Own, Tenant};
use crate::Shared;
use crate::error::Refusal;
use crate::http::body::{Fields, Query};
use crate::tenants::untagged;

#[derive(Deserialize)]
pub struct Save {
    name: Option<String>,
    memory: Option<bool>,
    #[serde(flatten)]
    others: Others,
}

pub async fn save(State(fleet): Shared, Own(member): Own, Fields(wanted): Fields<Save>) -> Answer {
    wanted.others.refuse("").and(refuse_disk_only("memory", wanted.memory))?;
    let name = wanted.name.map_or_else(|| random_hex(10), |name| Ok(untagged(&name).into()))?;
    fleet.save(&member, &name).await?;
    Ok((StatusCode::CREATED, Json(view(&name))).into_response())
}

pub async fn list(State(fleet): Shared, Tenant(tenant): Tenant, mut query: Query) -> Answer {
    let (page, sandbox, wanted) = (Page::of(&mut query)?, query.take("sandboxID"), query.take("name"));
    query.finish()?;
    let mut snapshots = fleet.tenants.templates(&tenant).all_own()?;
    snapshots.retain(|(name, saved)| {
        (sandbox.is_none() || saved.sandbox == sandbox)
            && wanted.as_deref().is_none_or(|wanted| untagged(wanted) == name)
            && Some(name) > page.after.as_ref()
    });
    Ok(page.respond(snapshots.into_iter().map(|(name, _)| (name.clone(), view(&name))).collect()))
}

pub async fn remove(
    State(fleet): Shared,
    Tenant(tenant): Tenant,
    Name(name): Name,
) -> Result<StatusCode, Refusal> {
    let saved =
        fleet.tenants.templates(&tenant).own(&name).ok_or_else(|| Refusal::missing("snapshot", &name))?;
    fleet.host.remove_snapshot(&saved.name).await?;
    Ok(StatusCode::NO_CONTENT)
}

fn view(name: &str) -> Value {
    json!({ "snapshotID": name, "names": [name] })
}
