//! Watching folders: as a stream, or by asking now and then.

use std::collections::BTreeMap;
use std::sync::{Arc, Mutex};

use axum::response::Response;
use axum::{Extension, Json};
use serde::Deserialize;
use serde_json::{Value, json};
use thawbox_sandbox::files::{Change, ChangeKind, Watch, Watcher};
use thawbox_sandbox::serving::random_hex;

use super::rpc::{Answer, Call, Unary};
use super::{Guest, entries};
use crate::error::Refusal;
use crate::http::Endless;
use crate::lock;

const MAX_WATCHERS: usize = 32;

/// Those that clients ask, by id.
pub type Watchers = Mutex<BTreeMap<String, Arc<tokio::sync::Mutex<Watcher>>>>;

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

async fn watch(guest: &Guest, wanted: Wanted) -> Result<Watcher, Refusal> {
    let Wanted { path, recursive, include_entry: with_info, allow_network_mounts: allow_remote } = wanted;
    Ok(guest.files().watch(path, Watch { recursive, with_info, allow_remote }).await?)
}

pub(super) async fn stream(
    guest: Guest,
    Call(wanted, outlet): Call<Wanted>,
) -> (Extension<Endless>, Response) {
    let answer = outlet.answer(guest, json!({ "keepalive": {} }), async move |guest, sink| {
        let mut watcher = watch(&guest, wanted).await?;
        sink.send(&json!({ "start": {} })).await;
        loop {
            for change in watcher.changes(true).await? {
                sink.send(&json!({ "filesystem": view(&change) })).await;
            }
        }
    });
    (Extension(Endless), answer)
}

pub(super) async fn create(guest: Guest, Unary(wanted): Unary<Wanted>) -> Answer {
    let (id, watcher) = (random_hex(8)?, watch(&guest, wanted).await?);
    let mut watchers = lock(&guest.live.watchers);
    if watchers.len() >= MAX_WATCHERS {
        return Err(Refusal::full(format!(
            "a sandbox can have at most {MAX_WATCHERS} watchers: stop one first"
        ))
        .into());
    }
    watchers.insert(id.clone(), Arc::new(watcher.into()));
    Ok(Json(json!({ "watcherId": id })))
}

pub(super) async fn poll(guest: Guest, Unary(Named { watcher_id: id }): Unary<Named>) -> Answer {
    let watcher =
        lock(&guest.live.watchers).get(&id).cloned().ok_or_else(|| Refusal::missing("watcher", &id))?;
    let changes = watcher.lock().await.changes(false).await?;
    Ok(Json(json!({ "events": changes.iter().map(view).collect::<Vec<_>>() })))
}

pub(super) async fn remove(guest: Guest, Unary(Named { watcher_id: id }): Unary<Named>) -> Answer {
    lock(&guest.live.watchers).remove(&id).ok_or_else(|| Refusal::missing("watcher", &id))?;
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
    change.info.iter().for_each(|info| view["entry"] = entries::view(info));
    view
}
