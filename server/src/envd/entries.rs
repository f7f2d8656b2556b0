//! Looking at files and folders, and moving them about.

use axum::response::Response;
use serde::Deserialize;
use serde_json::{Value, json};
use thawbox_client::files::{Info, Kind};

use super::Guest;
use super::rpc::{Answer, Failure, Unary};
use crate::error::ApiError;
use crate::http::body;
use crate::json::{Json, json_list};
use crate::time::{rfc3339, unix_millis};

#[derive(Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub(super) struct PathRequest {
    path: String,
}

#[derive(Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub(super) struct List {
    path: String,
    depth: u32,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub(super) struct Move {
    source: String,
    destination: String,
}

pub(super) async fn stat(guest: Guest, Unary(PathRequest { path }): Unary<PathRequest>) -> Answer {
    Ok(Json(json!({ "entry": view(&guest.files().stat(path).await?) })))
}

/// The guest chooses how large a listing is, so each sandbox has one at a time in memory.
pub(super) async fn list(
    guest: Guest,
    Unary(List { path, depth }): Unary<List>,
) -> Result<Response, Failure> {
    let lock = guest.running.listing.clone().lock_owned().await;
    let entries = guest.files().list_within(path, depth.max(1), |bytes| guest.memory.grow(bytes)).await?;
    Ok(body::holding(json_list("entries", entries.into_iter().map(|info| view(&info))), lock))
}

pub(super) async fn create_folder(guest: Guest, Unary(PathRequest { path }): Unary<PathRequest>) -> Answer {
    Ok(Json(json!({ "entry": view(&guest.files().create_dir(path).await?) })))
}

pub(super) async fn rename(guest: Guest, Unary(Move { source, destination }): Unary<Move>) -> Answer {
    Ok(Json(json!({ "entry": view(&guest.files().rename(source, destination).await?) })))
}

pub(super) async fn remove(guest: Guest, Unary(PathRequest { path }): Unary<PathRequest>) -> Answer {
    if path.is_empty() {
        return Err(ApiError::invalid("no path was given").into());
    }
    guest.files().remove(path).await?;
    Ok(Json(json!({})))
}

pub(super) fn view(info: &Info) -> Value {
    let (kind, letter) = match info.kind {
        Kind::Folder => ("FILE_TYPE_DIRECTORY", 'd'),
        Kind::Link => ("FILE_TYPE_SYMLINK", 'L'),
        _ => ("FILE_TYPE_FILE", '-'),
    };
    let bits = "rwxrwxrwx"
        .char_indices()
        .map(|(index, letter)| if info.mode & 0o400 >> index == 0 { '-' } else { letter });
    let mut view = json!({
        "name": info.name,
        "type": kind,
        "path": info.path.to_string_lossy(),
        // The codec has 64-bit numbers as text.
        "size": info.size.min(i64::MAX as u64).to_string(),
        "mode": info.mode & 0o777,
        "permissions": String::from_iter([if info.is_link { 'L' } else { letter }].into_iter().chain(bits)),
        "owner": info.owner,
        "group": info.group,
        "modifiedTime": rfc3339(unix_millis(info.modified)),
        "metadata": info.labels,
    });
    if let Some(target) = &info.link_target {
        view["symlinkTarget"] = json!(target.to_string_lossy());
    }
    view
}
