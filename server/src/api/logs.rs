//! A sandbox's audit log, in the shape of E2B's logs.

use std::time::{Duration, SystemTime};

use axum::extract::State;
use axum::response::IntoResponse;
use serde_json::{Map, Value, json};
use thawbox_sandbox::{AuditReader, Host};

use super::{Answer, OwnedSandbox};
use crate::error::ApiError;
use crate::http::body::Query;
use crate::json::Json;
use crate::limits::Reservation;
use crate::state::Shared;

const MAX_ENTRIES: u64 = 1000;
const MAX_BYTES: usize = 8 << 20;
/// What it takes to read and parse the longest record.
const READER_BYTES: usize = 4 << 20;
/// What an entry takes in memory besides its text.
const ENTRY_BYTES: usize = 2 << 10;
/// These can name the host's paths and endpoints.
const OPERATORS: [&str; 5] = ["settings", "host_path", "message", "error", "reason"];

#[derive(Clone, Copy)]
enum Direction {
    /// The oldest records from the cursor on.
    Forward,
    /// The newest records up to the cursor, newest first.
    Backward,
}

pub async fn logs(
    State(server): Shared,
    OwnedSandbox(sandbox): OwnedSandbox,
    memory: Reservation,
    mut query: Query,
) -> Answer {
    let cursor = query.number("cursor")?.map(|millis| SystemTime::UNIX_EPOCH + Duration::from_millis(millis));
    let limit = query.number("limit")?.unwrap_or(MAX_ENTRIES).min(MAX_ENTRIES) as usize;
    let direction = match query.take("direction").as_deref() {
        None | Some("forward") => Direction::Forward,
        Some("backward") => Direction::Backward,
        Some(_) => return Err(ApiError::invalid("direction must be forward or backward")),
    };
    query.finish()?;
    memory.grow(READER_BYTES)?;
    let reader = Host::from(server.node.clone()).audit(&sandbox.id)?;
    let entries = tokio::task::block_in_place(|| read(reader, cursor, direction, limit, &memory))?;
    Ok(Json(json!({ "logs": entries })).into_response())
}

/// What older clients call. It has the same entries, and a line of text for each.
pub async fn older_logs(
    State(server): Shared,
    OwnedSandbox(sandbox): OwnedSandbox,
    memory: Reservation,
    mut query: Query,
) -> Answer {
    let start = query.number("start")?.map(|millis| SystemTime::UNIX_EPOCH + Duration::from_millis(millis));
    let limit = query.number("limit")?.unwrap_or(MAX_ENTRIES).min(MAX_ENTRIES) as usize;
    query.finish()?;
    memory.grow(READER_BYTES)?;
    let reader = Host::from(server.node.clone()).audit(&sandbox.id)?;
    let entries = tokio::task::block_in_place(|| read(reader, start, Direction::Forward, limit, &memory))?;
    let lines =
        entries.iter().map(|entry| json!({ "timestamp": entry["timestamp"], "line": entry.to_string() }));
    Ok(Json(json!({ "logs": Vec::from_iter(lines), "logEntries": entries })).into_response())
}

fn read(
    mut reader: AuditReader,
    cursor: Option<SystemTime>,
    direction: Direction,
    limit: usize,
    memory: &Reservation,
) -> Result<Vec<Value>, ApiError> {
    match (cursor, direction) {
        (None, Direction::Forward) => {}
        (None, Direction::Backward) => reader.seek_to_last(0)?,
        (Some(time), Direction::Forward) => reader.seek_to_time(time)?,
        // Records' times are in whole milliseconds, so this includes those at the cursor.
        (Some(time), Direction::Backward) => reader.seek_to_time(time + Duration::from_millis(1))?,
    }
    let next_line = match direction {
        Direction::Forward => AuditReader::next_line,
        Direction::Backward => AuditReader::previous_line,
    };
    let mut entries = Vec::new();
    let mut bytes = 0;
    while entries.len() < limit
        && bytes < MAX_BYTES
        && let Some(line) = next_line(&mut reader)?
    {
        let Ok(mut fields) = serde_json::from_str::<Map<String, Value>>(&line) else { continue };
        let (Some(time), Some(event)) = (fields.remove("time"), fields.remove("event")) else { continue };
        memory.grow(ENTRY_BYTES + 2 * line.len())?;
        let text = |value: Value| value.as_str().map_or_else(|| value.to_string(), str::to_owned);
        let shown = fields.into_iter().filter(|(key, _)| !OPERATORS.contains(&key.as_str()));
        let fields: Map<_, _> = shown.map(|(key, value)| (key, text(value).into())).collect();
        let level = if event == "alert" { "warn" } else { "info" };
        entries.push(json!({ "timestamp": time, "message": event, "level": level, "fields": fields }));
        bytes += line.len();
    }
    Ok(entries)
}
