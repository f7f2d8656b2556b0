//! Watching folders: as a stream, or by asking now and then.

use std::sync::Arc;

use axum::Extension;
use axum::response::Response;
use serde::Deserialize;
use serde_json::{Value, json};
use thawbox_api::id::random_hex;
use thawbox_client::files::{Change, ChangeKind, Watch, Watcher};

use super::rpc::{Answer, Call, Failure, Unary};
use super::{Guest, entries};
use crate::error::ApiError;
use crate::http::{SkipDrain, body};
use crate::json::{Json, json_list};
use crate::limits::GUEST_CONNECTION;
use crate::sandboxes::running::PolledWatcher;
use thawbox_protocol::lock;

const MAX_WATCHERS: usize = 32;

#[derive(Default, Deserialize)]
#[serde(default, deny_unknown_fields, rename_all = "camelCase")]
pub(super) struct Wanted {
    path: String,
    recursive: bool,
    #[serde(alias = "include_entry")]
    include_entry: bool,
    #[serde(alias = "allow_network_mounts")]
    allow_network_mounts: bool,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields, rename_all = "camelCase")]
pub(super) struct Named {
    #[serde(alias = "watcher_id")]
    watcher_id: String,
}

async fn watch(guest: &Guest, wanted: Wanted) -> Result<Watcher, ApiError> {
    let Wanted { path, recursive, include_entry: with_info, allow_network_mounts: allow_remote } = wanted;
    Ok(guest.files().watch(path, Watch { recursive, with_info, allow_remote }).await?)
}

pub(super) async fn stream(
    guest: Guest,
    Call(wanted, responder): Call<Wanted>,
) -> (Extension<SkipDrain>, Response) {
    let answer = responder.answer(guest, json!({ "keepalive": {} }), async move |guest, sink| {
        let mut watcher = watch(&guest, wanted).await?;
        sink.send(&json!({ "start": {} })).await;
        loop {
            let memory = guest.memory.sibling();
            for change in watcher.changes_within(true, |bytes| memory.grow(bytes)).await? {
                sink.send(&json!({ "filesystem": view(&change) })).await;
            }
        }
    });
    (Extension(SkipDrain), answer)
}

pub(super) async fn create(guest: Guest, Unary(wanted): Unary<Wanted>) -> Answer {
    let connection = guest.memory.sibling();
    connection.grow(GUEST_CONNECTION)?;
    let id = random_hex(8)?;
    let watcher = watch(&guest, wanted).await?;
    let watcher = PolledWatcher { watcher, _connection: connection, fetched: guest.memory.sibling() };
    let mut watchers = lock(&guest.running.watchers);
    if watchers.len() >= MAX_WATCHERS {
        return Err(ApiError::full(format!(
            "a sandbox can have at most {MAX_WATCHERS} watchers: stop one first"
        ))
        .into());
    }
    watchers.insert(id.clone(), Arc::new(watcher.into()));
    Ok(Json(json!({ "watcherId": id })))
}

pub(super) async fn poll(
    guest: Guest,
    Unary(Named { watcher_id: id }): Unary<Named>,
) -> Result<Response, Failure> {
    let watcher =
        lock(&guest.running.watchers).get(&id).cloned().ok_or_else(|| ApiError::missing("watcher", &id))?;
    let PolledWatcher { watcher, fetched, .. } = &mut *watcher.lock().await;
    let changes = watcher.changes_within(false, |bytes| fetched.grow(bytes)).await?;
    let memory = std::mem::replace(fetched, guest.memory.sibling());
    Ok(body::holding(json_list("events", changes.into_iter().map(|change| view(&change))), memory))
}

pub(super) async fn remove(guest: Guest, Unary(Named { watcher_id: id }): Unary<Named>) -> Answer {
    lock(&guest.running.watchers).remove(&id).ok_or_else(|| ApiError::missing("watcher", &id))?;
    Ok(Json(json!({})))
}

fn view(change: &Change) -> Value {
    let kind = match change.kind {
        ChangeKind::Create => "EVENT_TYPE_CREATE",
        ChangeKind::Write => "EVENT_TYPE_WRITE",
        ChangeKind::Remove => "EVENT_TYPE_REMOVE",
        ChangeKind::Rename => "EVENT_TYPE_RENAME",
        ChangeKind::Chmod => "EVENT_TYPE_CHMOD",
    };
    let mut view = json!({ "name": change.name.to_string_lossy(), "type": kind });
    if let Some(info) = &change.info {
        view["entry"] = entries::view(info);
    }
    view
}
