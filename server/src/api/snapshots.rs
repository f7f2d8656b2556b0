//! A tenant's snapshots. The id of one is its name, and serves as a template.

use axum::extract::State;
use axum::http::{HeaderMap, StatusCode};
use axum::response::IntoResponse;
use serde::Deserialize;
use serde_json::{Value, json};
use thawbox_api::id::random_hex;

use super::listings::Page;
use super::requests::{UnknownFields, contents, fingerprint};
use super::{Answer, OwnedSandbox, Tenant};
use crate::http::body::{Fields, Query};
use crate::json::Json;
use crate::state::Shared;
use crate::tenants::untagged;

#[derive(Deserialize)]
pub struct Save {
    name: Option<String>,
    memory: Option<bool>,
    #[serde(flatten)]
    unknown: UnknownFields,
}

pub async fn save(
    State(server): Shared,
    OwnedSandbox(sandbox): OwnedSandbox,
    headers: HeaderMap,
    Fields(wanted): Fields<Save>,
) -> Answer {
    wanted.unknown.refuse("")?;
    let request = fingerprint(&("save", &sandbox.id, &wanted.name, wanted.memory));
    let work = async {
        let name = wanted.name.map_or_else(|| random_hex(10), |name| Ok(untagged(&name).into()))?;
        server.sandboxes.save(&sandbox, &name, contents(wanted.memory)).await.map(|()| view(&name))
    };
    Ok((StatusCode::CREATED, Json(server.replays.once(&sandbox.tenant, &headers, request, work).await?))
        .into_response())
}

pub async fn list(State(server): Shared, Tenant(tenant): Tenant, mut query: Query) -> Answer {
    let page = Page::of(&mut query)?;
    let sandbox = query.take("sandboxID");
    let wanted = query.take("name");
    query.finish()?;
    let mut snapshots = server.tenants.templates(&tenant).all_own()?;
    snapshots.retain(|(name, saved)| {
        (sandbox.is_none() || saved.sandbox == sandbox)
            && wanted.as_deref().is_none_or(|wanted| untagged(wanted) == name)
            && Some(name) > page.after.as_ref()
    });
    Ok(page.respond(snapshots.into_iter().map(|(name, _)| (name.clone(), view(&name))).collect()))
}

fn view(name: &str) -> Value {
    json!({ "snapshotID": name, "names": [name] })
}
