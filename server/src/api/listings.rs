//! Lists of sandboxes, in pages.

use axum::extract::State;
use axum::http::HeaderValue;
use axum::response::{IntoResponse, Response};
use futures_util::future::join_all;
use percent_encoding::percent_decode_str;
use serde_json::Value;

use super::{Answer, Tenant, views};
use crate::error::ApiError;
use crate::http::body::Query;
use crate::json::Json;
use crate::limits::Reservation;
use crate::sandboxes::{Listing, SandboxState};
use crate::state::{Server, Shared};
use crate::time::unix_millis;

const MAX_PAGE: u64 = 100;
/// What a line of a listing takes in memory without its metadata, and what each key of that adds to its text.
const ITEM_BYTES: usize = 4 << 10;
const KEY_BYTES: usize = 128;

/// Items are in the order of a text that each has, and a page starts after the last one of the page before.
pub struct Page {
    pub limit: usize,
    pub after: Option<String>,
}

impl Page {
    pub fn of(query: &mut Query) -> Result<Self, ApiError> {
        let limit =
            Some(query.number("limit")?.unwrap_or(MAX_PAGE)).filter(|limit| (1..=MAX_PAGE).contains(limit));
        let limit = limit.ok_or_else(|| ApiError::invalid(format!("limit must be from 1 to {MAX_PAGE}")))?;
        Ok(Self { limit: limit as usize, after: query.take("nextToken") })
    }

    /// `items` are all that follow the page before, or at least one more than fit.
    pub fn respond(&self, items: Vec<(String, Value)>) -> Response {
        let next = items
            .get(self.limit)
            .and(items.get(self.limit - 1))
            .and_then(|(last, _)| HeaderValue::from_str(last).ok());
        let mut response =
            Json(Vec::from_iter(items.into_iter().take(self.limit).map(|(_, item)| item))).into_response();
        if let Some(token) = next {
            response.headers_mut().insert("x-next-token", token);
        }
        response
    }
}

pub async fn sandboxes(
    State(server): Shared,
    Tenant(tenant): Tenant,
    memory: Reservation,
    mut query: Query,
) -> Answer {
    let page = Page::of(&mut query)?;
    let states = query.take("state");
    let listing = read_listing(query, &page, states.as_deref())?;
    Ok(page.respond(summaries(&server, &tenant, &memory, &listing).await?))
}

/// The older route has no pages.
pub async fn running(
    State(server): Shared,
    Tenant(tenant): Tenant,
    memory: Reservation,
    query: Query,
) -> Answer {
    let page = Page { limit: usize::MAX, after: None };
    let listing = read_listing(query, &page, Some("running"))?;
    Ok(page.respond(summaries(&server, &tenant, &memory, &listing).await?))
}

/// Fails if the `query` has a parameter that is no filter.
pub fn read_listing(mut query: Query, page: &Page, states: Option<&str>) -> Result<Listing, ApiError> {
    let states = states.unwrap_or("running,paused");
    let states: Vec<_> = states.split(',').collect();
    if let Some(other) = states.iter().find(|state| !["running", "paused"].contains(state)) {
        return Err(ApiError::invalid(format!("a state is running or paused, not {other:?}")));
    }
    let is_ascending = match query.take("order").as_deref() {
        Some("asc") => true,
        Some("desc") | None => false,
        Some(other) => return Err(ApiError::invalid(format!("order is asc or desc, not {other:?}"))),
    };
    let listing = Listing {
        has_running: states.contains(&"running"),
        has_paused: states.contains(&"paused"),
        only_sessions: false,
        metadata: metadata_in(&mut query),
        template: query.take("template"),
        started_after: query.take("startedAfter").map(|text| parse_time(&text)).transpose()?,
        is_ascending,
        after: page.after.clone(),
        count: page.limit.saturating_add(1),
    };
    query.finish().map(|()| listing)
}

/// The first items of a `listing`, each with its place.
pub async fn summaries(
    server: &Server,
    tenant: &str,
    memory: &Reservation,
    listing: &Listing,
) -> Result<Vec<(String, Value)>, ApiError> {
    let tracker = &server.sandboxes.tracker;
    let mut items = tracker.coordinator.list_others(tenant, listing).await?;
    memory.grow(items.iter().map(|(_, item)| ITEM_BYTES + 2 * item["metadata"].to_string().len()).sum())?;
    let mut sandboxes = Vec::from_iter(tracker.registry.all().into_iter().filter_map(|sandbox| {
        let record = sandbox.record();
        let is_wanted =
            sandbox.tenant == tenant && listing.wants(record.session().is_some(), &record.metadata);
        Some((
            is_wanted.then(|| listing.place(&sandbox.id, &record.template, record.started))??,
            sandbox.clone(),
        ))
    }));
    listing.sort(&mut sandboxes);
    let listed = sandboxes.into_iter().filter(|(_, sandbox)| match tracker.reconcile(sandbox) {
        SandboxState::Connecting | SandboxState::Running(_) => listing.has_running,
        SandboxState::Paused(_) => listing.has_paused,
        SandboxState::Starting | SandboxState::Gone => false,
    });
    let mut summaries = Vec::new();
    for (place, sandbox) in listed.take(listing.count) {
        let metadata: usize =
            sandbox.record().metadata.iter().map(|(key, value)| KEY_BYTES + key.len() + value.len()).sum();
        memory.grow(ITEM_BYTES + metadata)?;
        // It may have arrived here just now.
        items.retain(|(_, item)| item["sandboxID"] != sandbox.id);
        summaries.push(async move { (place, views::summary(&sandbox).await) });
    }
    items.extend(join_all(summaries).await);
    listing.sort(&mut items);
    Ok(items)
}

fn metadata_in(query: &mut Query) -> Vec<(String, String)> {
    // Clients escape each key and value once more than a query needs.
    let unescape = |text: &str| percent_decode_str(text).decode_utf8_lossy().into_owned();
    let metadata = query.take("metadata").unwrap_or_default();
    form_urlencoded::parse(metadata.as_bytes())
        .map(|(key, value)| (unescape(&key), unescape(&value)))
        .collect()
}

fn parse_time(text: &str) -> Result<u64, ApiError> {
    let parse = || {
        let (local, zone) =
            text.split_at_checked(text.rfind(['+', '-']).filter(|at| *at > 10).unwrap_or(text.len()))?;
        let (hours, minutes) = if zone.is_empty() { ("0", "0") } else { zone.split_once(':')? };
        let minutes = i64::from(minutes.parse::<u8>().ok()?) * if zone.starts_with('-') { -1 } else { 1 };
        let offset = (i64::from(hours.parse::<i8>().ok()?) * 60 + minutes) * 60_000;
        Some(unix_millis(humantime::parse_rfc3339_weak(local).ok()?).saturating_add_signed(-offset))
    };
    parse().ok_or_else(|| ApiError::invalid("startedAfter is not a time as RFC 3339 writes it"))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_time_means_the_same_in_any_zone() {
        for text in ["2001-09-09T01:46:40Z", "2001-09-09T03:46:40.000+02:00", "2001-09-08T22:16:40-03:30"] {
            assert_eq!(parse_time(text).unwrap(), 1_000_000_000_000, "{text}");
        }
        assert!(parse_time("yesterday").is_err() && parse_time("2001-09-09T01:46:40+").is_err());
    }
}
