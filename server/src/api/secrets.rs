//! A tenant's stored secrets. No answer has a value.

use std::collections::BTreeMap;

use axum::extract::State;
use axum::http::StatusCode;
use axum::response::IntoResponse;
use serde::Deserialize;
use serde_json::{Value, json};

use super::listings::Page;
use super::requests::UnknownFields;
use super::{Answer, Name, Tenant};
use crate::error::ApiError;
use crate::http::body::{Fields, Query};
use crate::json::Json;
use crate::sandboxes::delivery::deliver_all;
use crate::secrets::{Secret, SecretUpdate};
use crate::state::Shared;
use crate::time::rfc3339;

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct NewSecret {
    name: String,
    randomized_placeholder: Option<bool>,
    #[serde(flatten)]
    first: NextVersion,
}

#[derive(Deserialize)]
pub struct NextVersion {
    value: String,
    metadata: Option<BTreeMap<String, String>>,
    #[serde(flatten)]
    unknown: UnknownFields,
}

impl NextVersion {
    fn into_update(self) -> Result<SecretUpdate, ApiError> {
        let Self { value, metadata, unknown } = self;
        unknown.refuse("").map(|()| SecretUpdate { value, metadata })
    }
}

pub async fn create(State(server): Shared, Tenant(tenant): Tenant, Fields(new): Fields<NewSecret>) -> Answer {
    let most = server.tenants.ceiling(&tenant).secrets();
    let is_randomized = new.randomized_placeholder == Some(true);
    let secret =
        server.vault.create(&tenant, &new.name, new.first.into_update()?, is_randomized, most).await?;
    // A sandbox may refer to an earlier secret of this name.
    deliver_all(&server.sandboxes.tracker, &tenant).await?;
    Ok((StatusCode::CREATED, Json(view(&secret, true))).into_response())
}

pub async fn update(
    State(server): Shared,
    Tenant(tenant): Tenant,
    Name(id): Name,
    Fields(next): Fields<NextVersion>,
) -> Answer {
    let secret = server.vault.update(&tenant, &id, next.into_update()?).await?;
    deliver_all(&server.sandboxes.tracker, &tenant).await?;
    Ok(Json(view(&secret, false)).into_response())
}

pub async fn remove(State(server): Shared, Tenant(tenant): Tenant, Name(id): Name) -> Answer {
    server.vault.remove(&tenant, &id).await?;
    deliver_all(&server.sandboxes.tracker, &tenant).await?;
    Ok(StatusCode::NO_CONTENT.into_response())
}

pub async fn describe(
    State(server): Shared,
    Tenant(tenant): Tenant,
    Name(id): Name,
    mut query: Query,
) -> Answer {
    let has_placeholder = query.flag("includePlaceholder")?.unwrap_or(true);
    query.finish()?;
    Ok(Json(view(&server.vault.get(&tenant, &id)?, has_placeholder)).into_response())
}

pub async fn list(State(server): Shared, Tenant(tenant): Tenant, mut query: Query) -> Answer {
    let page = Page::of(&mut query)?;
    query.finish()?;
    let mut secrets = tokio::task::block_in_place(|| server.vault.list(&tenant));
    secrets.retain(|secret| page.after.as_ref().is_none_or(|after| secret.name > *after));
    secrets.sort_by(|left, right| left.name.cmp(&right.name));
    let items = secrets.iter().take(page.limit + 1).map(|secret| (secret.name.clone(), view(secret, true)));
    Ok(page.respond(items.collect()))
}

fn view(secret: &Secret, has_placeholder: bool) -> Value {
    let mut view = json!({
        "secretID": secret.id,
        "name": secret.name,
        "currentVersion": secret.version,
        "metadata": secret.metadata,
        "createdAt": rfc3339(secret.created),
        "updatedAt": rfc3339(secret.updated),
        "randomizedPlaceholder": secret.is_randomized(),
    });
    if has_placeholder {
        view["placeholder"] = json!(secret.placeholder());
    }
    view
}
