//! The life of one sandbox, in E2B's terms.

use std::num::NonZeroU64;

use axum::extract::State;
use axum::http::{HeaderMap, StatusCode};
use axum::response::IntoResponse;
use axum::{Extension, Json};
use serde::Deserialize;
use serde_json::json;
use thawbox_sandbox::serving::Sample;

use super::requests::{NewSandbox, Others, Rules, fingerprint, refuse_disk_only};
use super::{Answer, Own, Tenant, views};
use crate::Shared;
use crate::error::Refusal;
use crate::fleet::Progress;
use crate::fleet::record::{Claim, Key, moment, written};
use crate::http::Site;
use crate::http::body::{Fields, Query};

const MAX_IDEMPOTENCY_KEY: usize = 255;
const MAX_FORKS: usize = 100;

pub async fn create(
    State(fleet): Shared,
    Tenant(tenant): Tenant,
    Extension(site): Extension<Site>,
    headers: HeaderMap,
    Fields(wanted): Fields<NewSandbox>,
) -> Answer {
    let member = match headers.get("idempotency-key") {
        None => fleet.create(fleet.plan(wanted.into_record(&fleet, &tenant)?)?).await?,
        Some(key) => {
            let key = key.to_str().ok().filter(|key| (1..=MAX_IDEMPOTENCY_KEY).contains(&key.len()));
            let key =
                key.ok_or_else(|| Refusal::invalid("an Idempotency-Key is 1 to 255 characters of ASCII"))?;
            let claim = Claim { key: Key::Idempotency(key.into()), request: fingerprint(&wanted) };
            Progress::outcome(fleet.claim(&tenant, claim, || wanted.into_record(&fleet, &tenant))?).await?
        }
    };
    Ok((StatusCode::CREATED, Json(views::access(&member, &site))).into_response())
}

pub async fn describe(State(fleet): Shared, Own(member): Own, Extension(site): Extension<Site>) -> Answer {
    let view = views::detail(&fleet, &member, &site).await;
    Ok(Json(view.ok_or_else(|| Refusal::missing("sandbox", &member.id))?).into_response())
}

pub async fn kill(State(fleet): Shared, Own(member): Own) -> Result<StatusCode, Refusal> {
    fleet.remove(&member).await.map(|()| StatusCode::NO_CONTENT)
}

#[derive(Deserialize)]
pub struct Connect {
    timeout: Option<u64>,
    memory: Option<bool>,
    #[serde(flatten)]
    others: Others,
}

pub async fn connect(
    State(fleet): Shared,
    Own(member): Own,
    Extension(site): Extension<Site>,
    Fields(Connect { timeout, memory, others }): Fields<Connect>,
) -> Answer {
    others.refuse("").and(refuse_disk_only("memory", memory))?;
    let status = if fleet.connect(&member, timeout).await? { StatusCode::CREATED } else { StatusCode::OK };
    Ok((status, Json(views::access(&member, &site))).into_response())
}

/// What older clients call, before they had [`connect`].
pub async fn resume(fleet: Shared, own: Own, site: Extension<Site>, fields: Fields<Connect>) -> Answer {
    match own.0.live() {
        Some(_) => Err(Refusal::conflict("the sandbox is running already")),
        None => connect(fleet, own, site, fields).await,
    }
}

#[derive(Deserialize)]
pub struct Pause {
    memory: Option<bool>,
    #[serde(flatten)]
    others: Others,
}

pub async fn pause(
    State(fleet): Shared,
    Own(member): Own,
    Fields(wanted): Fields<Pause>,
) -> Result<StatusCode, Refusal> {
    wanted.others.refuse("").and(refuse_disk_only("memory", wanted.memory))?;
    fleet.pause(&member).await.map(|()| StatusCode::NO_CONTENT)
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Timeout {
    timeout: u64,
}

pub async fn set_timeout(
    State(fleet): Shared,
    Own(member): Own,
    Fields(wanted): Fields<Timeout>,
) -> Result<StatusCode, Refusal> {
    fleet.set_timeout(&member, wanted.timeout).await.map(|()| StatusCode::NO_CONTENT)
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields, rename_all = "camelCase")]
pub struct Retention {
    paused_retention_seconds: Option<NonZeroU64>,
}

pub async fn set_retention(
    State(fleet): Shared,
    Own(member): Own,
    Fields(wanted): Fields<Retention>,
) -> Result<StatusCode, Refusal> {
    member.update(&fleet.host, |record| {
        record.retention = wanted.paused_retention_seconds.map(NonZeroU64::get)
    })?;
    Ok(StatusCode::NO_CONTENT)
}

pub async fn set_network(
    State(fleet): Shared,
    Own(member): Own,
    Fields(rules): Fields<Rules>,
) -> Result<StatusCode, Refusal> {
    fleet.set_reach(&member, rules.into_reach()?).await.map(|()| StatusCode::NO_CONTENT)
}

#[derive(Deserialize)]
pub struct Fork {
    timeout: Option<u64>,
    count: Option<usize>,
    #[serde(flatten)]
    others: Others,
}

pub async fn fork(
    State(fleet): Shared,
    Own(member): Own,
    Extension(site): Extension<Site>,
    Fields(Fork { timeout, count, others }): Fields<Fork>,
) -> Answer {
    others.refuse("")?;
    let count = Some(count.unwrap_or(1)).filter(|count| (1..=MAX_FORKS).contains(count));
    let count = count.ok_or_else(|| Refusal::invalid(format!("count must be from 1 to {MAX_FORKS}")))?;
    let forks = fleet.fork(&member, count, timeout).await?.into_iter().map(|fork| match fork {
        Ok(fork) => json!({ "sandbox": views::access(&fork, &site) }),
        Err(Refusal { status, message }) => {
            json!({ "error": { "code": status.as_u16(), "message": message } })
        }
    });
    Ok((StatusCode::CREATED, Json(forks.collect::<Vec<_>>())).into_response())
}

pub async fn metrics(Own(member): Own, mut query: Query) -> Answer {
    let range = query.number("start")?.unwrap_or(0)..=query.number("end")?.unwrap_or(u64::MAX);
    query.finish()?;
    let samples = match member.live() {
        Some(live) => live.sandbox.samples().await?,
        None => Vec::new(),
    };
    let (cpus, memory_limit, disk_limit) = member.record().size;
    let describe = |Sample { time, cpu_percent, memory, disk }| {
        range.contains(&(moment(time) / 1000)).then(|| {
            json!({
                "timestamp": written(moment(time)),
                "timestampUnix": moment(time) / 1000,
                "cpuCount": cpus,
                "cpuUsedPct": cpu_percent,
                "memUsed": memory,
                "memTotal": memory_limit,
                // Clients need the field. From outside, a guest's cache is memory like any other.
                "memCache": 0,
                "diskUsed": disk,
                "diskTotal": disk_limit,
            })
        })
    };
    Ok(Json(samples.into_iter().filter_map(describe).collect::<Vec<_>>()).into_response())
}
