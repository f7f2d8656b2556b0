//! The life of one sandbox, in E2B's terms.

use std::num::NonZeroU64;
use std::sync::Arc;

use axum::Extension;
use axum::extract::State;
use axum::http::{HeaderMap, StatusCode};
use axum::response::IntoResponse;
use serde::Deserialize;
use serde_json::{Map, Value, json};
use thawbox_api::{Cause, Sample};
use thawbox_client::snapshots::Contents;

use super::requests::{NewSandbox, Rules, UnknownFields, check_credentials, contents, fingerprint};
use super::{Answer, OwnedSandbox, Tenant, views};
use crate::error::ApiError;
use crate::http::body::{Fields, Query};
use crate::http::{PublicOrigin, replay};
use crate::json::Json;
use crate::sandboxes::record::{Key, KeyBinding};
use crate::sandboxes::{ManagedSandbox, Progress, Resume};
use crate::state::Shared;
use crate::time::{rfc3339, unix_millis};

const MAX_FORKS: usize = 100;
const MAX_MEASURED: usize = 100;
/// How long a refresh makes a sandbox last if it does not say.
const REFRESH_SECONDS: u64 = 15;

pub async fn create(
    State(server): Shared,
    Tenant(tenant): Tenant,
    Extension(origin): Extension<PublicOrigin>,
    headers: HeaderMap,
    Fields(wanted): Fields<NewSandbox>,
) -> Answer {
    let launcher = &server.sandboxes.launcher;
    server.builds.provide_built_in(&tenant, &wanted.template).await?;
    let sandbox = match replay::key_in(&headers)? {
        None => launcher.create(launcher.plan(wanted.into_record(&server, &tenant)?)?).await?,
        Some(key) => {
            let binding =
                KeyBinding { key: Key::Idempotency(key.into()), request: wanted.fingerprint(&server.vault) };
            let describe = || wanted.into_record(&server, &tenant);
            Progress::outcome(server.bindings.acquire(&tenant, binding, describe)?).await?
        }
    };
    Ok((StatusCode::CREATED, Json(views::access(&sandbox, &origin))).into_response())
}

pub async fn describe(
    OwnedSandbox(sandbox): OwnedSandbox,
    Extension(origin): Extension<PublicOrigin>,
) -> Answer {
    Ok(Json(views::detail(&sandbox, &origin).await).into_response())
}

pub async fn kill(
    State(server): Shared,
    OwnedSandbox(sandbox): OwnedSandbox,
    mut query: Query,
) -> Result<StatusCode, ApiError> {
    let cause = if query.flag("discard")? == Some(true) { Cause::Discarded } else { Cause::Requested };
    server.sandboxes.remove(&sandbox, cause).await?;
    Ok(StatusCode::NO_CONTENT)
}

#[derive(Deserialize)]
pub struct Connect {
    timeout: Option<u64>,
    memory: Option<bool>,
    #[serde(flatten)]
    unknown: UnknownFields,
}

pub async fn connect(
    State(server): Shared,
    OwnedSandbox(sandbox): OwnedSandbox,
    Extension(origin): Extension<PublicOrigin>,
    Fields(Connect { timeout, memory, unknown }): Fields<Connect>,
) -> Answer {
    unknown.refuse("")?;
    if memory == Some(false)
        && sandbox.pause().is_some_and(|pause| !pause.is_disk_only && !pause.timer.is_forced)
    {
        // The memory can hold writes that the disk lacks.
        server.sandboxes.connect(&sandbox, timeout).await?;
        server.sandboxes.pause(&sandbox, Contents::Disk).await?;
    }
    let status =
        if server.sandboxes.connect(&sandbox, timeout).await? { StatusCode::CREATED } else { StatusCode::OK };
    Ok((status, Json(views::access(&sandbox, &origin))).into_response())
}

/// The route that older SDKs call in the place of [`connect`].
pub async fn resume(
    server: Shared,
    own: OwnedSandbox,
    origin: Extension<PublicOrigin>,
    fields: Fields<Connect>,
) -> Answer {
    match own.0.running() {
        Some(_) => Err(ApiError::conflict("the sandbox is running already")),
        None => connect(server, own, origin, fields).await,
    }
}

#[derive(Deserialize)]
pub struct Pause {
    memory: Option<bool>,
    #[serde(flatten)]
    unknown: UnknownFields,
}

pub async fn pause(
    State(server): Shared,
    OwnedSandbox(sandbox): OwnedSandbox,
    Fields(wanted): Fields<Pause>,
) -> Result<StatusCode, ApiError> {
    wanted.unknown.refuse("")?;
    server.sandboxes.pause(&sandbox, contents(wanted.memory)).await.map(|()| StatusCode::NO_CONTENT)
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Timeout {
    timeout: u64,
}

pub async fn set_timeout(
    State(server): Shared,
    OwnedSandbox(sandbox): OwnedSandbox,
    Fields(wanted): Fields<Timeout>,
) -> Result<StatusCode, ApiError> {
    server.sandboxes.set_timeout(&sandbox, wanted.timeout).await.map(|()| StatusCode::NO_CONTENT)
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Refresh {
    duration: Option<u64>,
}

/// As [`connect`], for a sandbox that runs.
pub async fn refresh(
    State(server): Shared,
    OwnedSandbox(sandbox): OwnedSandbox,
    Fields(wanted): Fields<Refresh>,
) -> Result<StatusCode, ApiError> {
    server.sandboxes.wake(&sandbox, Resume::OnUse).await?;
    server.sandboxes.connect(&sandbox, wanted.duration.max(Some(REFRESH_SECONDS))).await?;
    Ok(StatusCode::NO_CONTENT)
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields, rename_all = "camelCase")]
pub struct Retention {
    paused_retention_seconds: Option<NonZeroU64>,
}

pub async fn set_retention(
    State(server): Shared,
    OwnedSandbox(sandbox): OwnedSandbox,
    Fields(wanted): Fields<Retention>,
) -> Result<StatusCode, ApiError> {
    server.sandboxes.set_retention(&sandbox, wanted.paused_retention_seconds.map(NonZeroU64::get)).await?;
    Ok(StatusCode::NO_CONTENT)
}

pub async fn set_network(
    State(server): Shared,
    OwnedSandbox(sandbox): OwnedSandbox,
    Fields(rules): Fields<Rules>,
) -> Result<StatusCode, ApiError> {
    let wanted = rules.headers.credentials();
    check_credentials(&server, &sandbox.tenant, &wanted)?;
    server.sandboxes.set_network(&sandbox, rules.into_network()?).await?;
    server.sandboxes.change_credentials(&sandbox, |credentials| credentials.headers = wanted.headers).await?;
    Ok(StatusCode::NO_CONTENT)
}

#[derive(Deserialize)]
pub struct Fork {
    timeout: Option<u64>,
    count: Option<usize>,
    #[serde(flatten)]
    unknown: UnknownFields,
}

pub async fn fork(
    State(server): Shared,
    OwnedSandbox(sandbox): OwnedSandbox,
    Extension(origin): Extension<PublicOrigin>,
    headers: HeaderMap,
    Fields(Fork { timeout, count, unknown }): Fields<Fork>,
) -> Answer {
    unknown.refuse("")?;
    let count = Some(count.unwrap_or(1)).filter(|count| (1..=MAX_FORKS).contains(count));
    let count = count.ok_or_else(|| ApiError::invalid(format!("count must be from 1 to {MAX_FORKS}")))?;
    let view = |fork: Result<Arc<_>, _>| match fork {
        Ok(fork) => json!({ "sandbox": views::access(&fork, &origin) }),
        Err(ApiError { status, message, .. }) => {
            json!({ "error": { "code": status.as_u16(), "message": message } })
        }
    };
    let work =
        async { Ok(server.sandboxes.fork(&sandbox, count, timeout).await?.into_iter().map(view).collect()) };
    let request = fingerprint(&("fork", &sandbox.id, count, timeout));
    Ok((StatusCode::CREATED, Json(server.replays.once(&sandbox.tenant, &headers, request, work).await?))
        .into_response())
}

pub async fn metrics(OwnedSandbox(sandbox): OwnedSandbox, mut query: Query) -> Answer {
    let range = query.number("start")?.unwrap_or(0)..=query.number("end")?.unwrap_or(u64::MAX);
    query.finish()?;
    let mut samples = samples(&sandbox).await?;
    samples.retain(|sample| sample["timestampUnix"].as_u64().is_some_and(|time| range.contains(&time)));
    Ok(Json(samples).into_response())
}

/// The latest measurement of each of these sandboxes that is the tenant's, and runs.
pub async fn latest_metrics(State(server): Shared, Tenant(tenant): Tenant, mut query: Query) -> Answer {
    let ids = query.take("sandbox_ids").unwrap_or_default();
    query.finish()?;
    if ids.split(',').count() > MAX_MEASURED {
        return Err(ApiError::invalid(format!("sandbox_ids can name at most {MAX_MEASURED} sandboxes")));
    }
    let mut latest = Map::new();
    for id in ids.split(',') {
        if let Some(sandbox) = server.sandboxes.tracker.get(id).filter(|sandbox| sandbox.tenant == tenant) {
            latest
                .extend(samples(&sandbox).await.unwrap_or_default().pop().map(|sample| (id.into(), sample)));
        }
    }
    Ok(Json(json!({ "sandboxes": latest })).into_response())
}

async fn samples(sandbox: &ManagedSandbox) -> Result<Vec<Value>, ApiError> {
    let samples = match sandbox.running() {
        Some(running) => running.client.samples().await?,
        None => Vec::new(),
    };
    let (cpus, memory_limit, disk_limit) = sandbox.record().size;
    let describe = |Sample { time, cpu_percent, memory, disk }| {
        json!({
            "timestamp": rfc3339(unix_millis(time)),
            "timestampUnix": unix_millis(time) / 1000,
            "cpuCount": cpus,
            "cpuUsedPct": cpu_percent,
            "memUsed": memory,
            "memTotal": memory_limit,
            // Clients need the field. From outside, a guest's cache is memory like any other.
            "memCache": 0,
            "diskUsed": disk,
            "diskTotal": disk_limit,
        })
    };
    Ok(samples.into_iter().map(describe).collect())
}
