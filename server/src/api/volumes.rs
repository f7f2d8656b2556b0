//! Creating, finding and deleting a tenant's volumes.

use axum::Extension;
use axum::extract::State;
use axum::http::{HeaderMap, StatusCode};
use axum::response::IntoResponse;
use serde::Deserialize;
use serde_json::{Value, json};

use super::requests::UnknownFields;
use super::{Answer, Name, Tenant, key_in};
use crate::error::ApiError;
use crate::http::PublicOrigin;
use crate::http::body::Fields;
use crate::json::Json;
use crate::state::{Server, Shared};
use crate::volumes::Volume;

#[derive(Deserialize)]
pub struct NewVolume {
    name: String,
    #[serde(flatten)]
    unknown: UnknownFields,
}

pub async fn create(
    State(server): Shared,
    Tenant(tenant): Tenant,
    Extension(origin): Extension<PublicOrigin>,
    headers: HeaderMap,
    Fields(NewVolume { name, unknown }): Fields<NewVolume>,
) -> Answer {
    unknown.refuse("")?;
    let volume = server.volumes.create(&tenant, &name, server.tenants.ceiling(&tenant).volumes()).await?;
    Ok((StatusCode::CREATED, Json(access(&server, &volume, &origin, &headers))).into_response())
}

pub async fn describe(
    State(server): Shared,
    Tenant(tenant): Tenant,
    Name(id): Name,
    Extension(origin): Extension<PublicOrigin>,
    headers: HeaderMap,
) -> Answer {
    Ok(Json(access(&server, &own(&server, &tenant, &id)?, &origin, &headers)).into_response())
}

pub async fn list(State(server): Shared, Tenant(tenant): Tenant) -> Answer {
    let mut volumes = server.volumes.list(&tenant);
    volumes.sort_by(|left, right| left.name.cmp(&right.name));
    Ok(Json(Vec::from_iter(volumes.iter().map(summary))).into_response())
}

pub async fn remove(State(server): Shared, Tenant(tenant): Tenant, Name(id): Name) -> Answer {
    let volume = own(&server, &tenant, &id)?;
    let check_unused = || async {
        match server.sandboxes.user_of_volume(&tenant, &volume.name).await? {
            Some(id) => {
                Err(ApiError::conflict(format!("the volume is mounted in sandbox {id}: kill that first")))
            }
            None => Ok(()),
        }
    };
    server.volumes.remove(&volume, check_unused).await?;
    Ok(StatusCode::NO_CONTENT.into_response())
}

fn own(server: &Server, tenant: &str, id: &str) -> Result<Volume, ApiError> {
    server
        .volumes
        .with_id(id)
        .filter(|volume| volume.tenant == tenant)
        .ok_or_else(|| ApiError::missing("volume", id))
}

fn summary(volume: &Volume) -> Value {
    json!({ "volumeID": volume.id, "name": volume.name })
}

/// Without a domain, the SDKs would send the token and the files to E2B's cloud.
fn access(server: &Server, volume: &Volume, origin: &PublicOrigin, headers: &HeaderMap) -> Value {
    let mut view = summary(volume);
    view["token"] = json!(server.tenants.volume_token(key_in(headers).unwrap_or_default(), &volume.id));
    view["domain"] = json!(*origin.domain);
    view
}
