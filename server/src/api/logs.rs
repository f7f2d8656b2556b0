//! A sandbox's audit log, in the shape of E2B's logs.

use axum::Json;
use axum::extract::State;
use axum::response::IntoResponse;
use serde_json::{Map, Value, json};
use thawbox_sandbox::{AuditReader, Error};

use super::{Answer, Own};
use crate::Shared;
use crate::error::Refusal;
use crate::fleet::record::moment;
use crate::http::body::Query;

const MAX_ENTRIES: u64 = 1000;
const MAX_BYTES: usize = 8 << 20;
/// These can name the host's paths and endpoints.
const OPERATORS: [&str; 5] = ["settings", "host_path", "message", "error", "reason"];

pub async fn logs(State(fleet): Shared, Own(member): Own, mut query: Query) -> Answer {
    let (since, limit) =
        (query.number("cursor")?.unwrap_or(0), query.number("limit")?.unwrap_or(MAX_ENTRIES));
    if query.take("direction").is_some_and(|direction| direction != "forward") {
        return Err(Refusal::unsupported("any `direction` but forward"));
    }
    query.finish()?;
    let reader = fleet.host.audit(&member.id)?;
    let entries = tokio::task::block_in_place(|| read(reader, since, limit.min(MAX_ENTRIES) as usize))?;
    Ok(Json(json!({ "logs": entries })).into_response())
}

fn read(mut reader: AuditReader, since: u64, limit: usize) -> Result<Vec<Value>, Error> {
    let (mut entries, mut bytes) = (Vec::new(), 0);
    while let Some(line) = reader.next_line()?.filter(|_| entries.len() < limit && bytes < MAX_BYTES) {
        let Ok(mut fields) = serde_json::from_str::<Map<String, Value>>(&line) else { continue };
        let (time, event) =
            (fields.remove("time").unwrap_or_default(), fields.remove("event").unwrap_or_default());
        if humantime::parse_rfc3339(time.as_str().unwrap_or_default()).is_ok_and(|time| moment(time) >= since)
        {
            let text = |value: Value| value.as_str().map_or_else(|| value.to_string(), str::to_owned);
            let shown = fields.into_iter().filter(|(key, _)| !OPERATORS.contains(&key.as_str()));
            let fields: Map<_, _> = shown.map(|(key, value)| (key, text(value).into())).collect();
            let level = if event == "alert" { "warn" } else { "info" };
            entries.push(json!({ "timestamp": time, "message": event, "level": level, "fields": fields }));
            bytes += line.len();
        }
    }
    Ok(entries)
}
