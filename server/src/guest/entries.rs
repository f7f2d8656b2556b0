//! Looking at files and folders, and moving them about.

use std::convert::Infallible;

use axum::Json;
use axum::body::Body;
use axum::http::header;
use axum::response::{IntoResponse, Response};
use futures_util::{StreamExt, stream};
use serde::Deserialize;
use serde_json::{Value, json};
use thawbox_sandbox::files::{Info, Kind};

use super::Guest;
use super::rpc::{Answer, Failure, Unary};
use crate::error::Refusal;
use crate::fleet::record::{moment, written};
use crate::http::body;

#[derive(Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub(super) struct At {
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

pub(super) async fn stat(guest: Guest, Unary(At { path }): Unary<At>) -> Answer {
    Ok(Json(json!({ "entry": view(&guest.files().stat(path).await?) })))
}

/// The guest chooses how large a listing is, so each sandbox has one at a time in memory.
pub(super) async fn list(
    guest: Guest,
    Unary(List { path, depth }): Unary<List>,
) -> Result<Response, Failure> {
    let turn = guest.live.listing.clone().lock_owned().await;
    let entries = guest.files().list(path, depth.max(1)).await?.into_iter().enumerate();
    let pieces = entries.map(|(index, info)| format!("{}{}", if index > 0 { "," } else { "" }, view(&info)));
    let pieces = [r#"{"entries":["#.into()].into_iter().chain(pieces).chain(["]}".into()]);
    let json = Body::from_stream(
        stream::iter(pieces).ready_chunks(256).map(|pieces| Ok::<_, Infallible>(pieces.concat())),
    );
    Ok(body::holding(([(header::CONTENT_TYPE, "application/json")], json).into_response(), turn))
}

pub(super) async fn create_folder(guest: Guest, Unary(At { path }): Unary<At>) -> Answer {
    Ok(Json(json!({ "entry": view(&guest.files().create_dir(path).await?) })))
}

pub(super) async fn rename(guest: Guest, Unary(Move { source, destination }): Unary<Move>) -> Answer {
    Ok(Json(json!({ "entry": view(&guest.files().rename(source, destination).await?) })))
}

pub(super) async fn remove(guest: Guest, Unary(At { path }): Unary<At>) -> Answer {
    if path.is_empty() {
        return Err(Refusal::invalid("no path was given").into());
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
        "modifiedTime": written(moment(info.modified)),
        "metadata": info.labels,
    });
    info.link_target.iter().for_each(|target| view["symlinkTarget"] = json!(target.to_string_lossy()));
    view
}
