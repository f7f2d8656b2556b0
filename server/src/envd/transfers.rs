//! Reading and writing files. Neither is ever held whole.

use std::collections::BTreeMap;
use std::io;
use std::path::Path;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};

use async_compression::tokio::bufread::GzipDecoder;
use axum::body::{Body, Bytes};
use axum::http::{HeaderMap, StatusCode, header};
use axum::response::{IntoResponse, Response};
use futures_util::stream;
use futures_util::{Stream, StreamExt, TryStreamExt};
use percent_encoding::{NON_ALPHANUMERIC, utf8_percent_encode};
use serde_json::{Value, json};
use thawbox_client::files::Files;
use tokio_util::io::{ReaderStream, StreamReader};

use super::Guest;
use crate::error::ApiError;
use crate::http::body::Query;
use crate::http::upload::{broken, paced};
use crate::json::Json;

const LABEL: &str = "x-metadata-";
const CHUNK: usize = 64 << 10;
/// How much of a form may arrive before any of it can be passed on.
const MAX_UNPARSED: usize = 8 << 20;
const MAX_PARTS: usize = 10_000;
/// What the answer for one file of a form takes in memory, besides the text of its path and its labels.
const ANSWER_BYTES: usize = 2 << 10;
/// The same for each of its labels.
const LABEL_BYTES: usize = 128;

/// The files as the user whom the query names, and the path in it.
fn locate(mut guest: Guest, mut query: Query) -> Result<(Files, Option<String>), ApiError> {
    // The header is not signed, so it counts for nothing here.
    guest.user = query.take("username");
    let path = query.take("path");
    let _signed = ["signature", "signature_expiration"].map(|key| query.take(key));
    query.finish().map(|()| (guest.files(), path))
}

fn no_path() -> ApiError {
    ApiError::invalid("no path was given")
}

pub(super) async fn download(guest: Guest, query: Query) -> Result<Response, ApiError> {
    let (files, path) = locate(guest, query)?;
    let reader = files.open(path.ok_or_else(no_path)?).await?;
    if reader.info().mode & 0o444 == 0 {
        return Err(ApiError::invalid(format!(
            "cannot read {:?}: permission denied to everybody",
            reader.info().path
        )));
    }
    let name = utf8_percent_encode(&reader.info().name, NON_ALPHANUMERIC).to_string();
    let kind = mime_guess::from_path(&reader.info().name).first_or_octet_stream();
    let size = reader.info().size;
    let headers = [
        (header::CONTENT_TYPE, kind.to_string()),
        (header::X_CONTENT_TYPE_OPTIONS, "nosniff".into()),
        // A guest's page runs no script, and gets no access to the server's origin.
        (header::CONTENT_SECURITY_POLICY, "sandbox".into()),
        (header::CONTENT_DISPOSITION, format!("inline; filename*=UTF-8''{name}")),
    ];
    // The kernel's own files state no true size. Any other is sent as long as it was when it was opened.
    let is_sized = size > 0
        && !["/proc/", "/sys/"].iter().any(|folder| Path::new(&reader.info().path).starts_with(folder));
    let length = is_sized.then_some([(header::CONTENT_LENGTH, size)]);
    let chunks = stream::try_unfold(
        (reader, if is_sized { size } else { u64::MAX }),
        |(mut reader, left)| async move {
            let Some(mut chunk) = (if left > 0 { reader.next().await? } else { None }) else {
                return Ok(None);
            };
            chunk.truncate(left.try_into().unwrap_or(usize::MAX));
            let left = left - chunk.len() as u64;
            Ok::<_, thawbox_api::Error>(Some((chunk, (reader, left))))
        },
    );
    Ok((headers, length, Body::from_stream(chunks)).into_response())
}

pub(super) async fn upload(
    guest: Guest,
    query: Query,
    headers: HeaderMap,
    body: Body,
) -> Result<Json<Vec<Value>>, ApiError> {
    let memory = guest.memory.clone();
    let (files, path) = locate(guest, query)?;
    let labels = labels(&headers)?;
    let text = |name| headers.get(name).map(|value| value.to_str().unwrap_or_default());
    let chunks = match text(header::CONTENT_ENCODING).unwrap_or("identity") {
        "identity" => paced(body),
        "gzip" => {
            let mut decoder = GzipDecoder::new(StreamReader::new(paced(body)));
            decoder.multiple_members(true);
            ReaderStream::with_capacity(decoder, CHUNK).boxed()
        }
        other => {
            let message = format!("thawbox does not support the encoding {other:?}");
            return Err(ApiError::new(StatusCode::UNSUPPORTED_MEDIA_TYPE, message));
        }
    };
    let Some(kind) = text(header::CONTENT_TYPE).filter(|kind| kind.starts_with("multipart/")) else {
        return Ok(Json(vec![
            write(&files, &path.ok_or_else(no_path)?, &labels, chunks.map_err(broken)).await?,
        ]));
    };

    // The parser keeps all that it cannot place yet, and takes in all that is ready.
    let unparsed = Arc::new(AtomicUsize::new(0));
    let counter = unparsed.clone();
    let buffer_memory = memory.clone();
    let mut reserved = 0;
    let mut make_room = move |length: usize| {
        let held = counter.fetch_add(length, Ordering::Relaxed);
        if held > MAX_UNPARSED {
            return Err(io::Error::other("the form has no boundary where one is due"));
        }
        if held + length > reserved {
            // Its buffer grows by doubling.
            buffer_memory.grow(2 * (held + length - reserved)).map_err(io::Error::other)?;
            reserved = held + length;
        }
        Ok(())
    };
    let chunks = chunks.and_then(move |chunk| {
        let room = make_room(chunk.len());
        async move {
            tokio::task::yield_now().await;
            room.map(|()| chunk)
        }
    });
    // It also overlooks a first boundary that comes in the same poll as the end.
    let chunks = chunks.chain(stream::once(tokio::task::yield_now()).filter_map(async |()| None));
    let mut form = multer::Multipart::new(chunks, multer::parse_boundary(kind).map_err(malformed)?);
    let mut written = Vec::new();
    let label_bytes: usize = labels.iter().map(|(key, value)| LABEL_BYTES + key.len() + value.len()).sum();
    while let Some(part) = form.next_field().await.map_err(malformed)? {
        unparsed.store(0, Ordering::Relaxed);
        if part.name() != Some("file") || written.len() >= if path.is_some() { 1 } else { MAX_PARTS } {
            return Err(ApiError::invalid(format!(
                "a form has only parts named \"file\": one if a path is given, and otherwise up to {MAX_PARTS}"
            )));
        }
        let path = path
            .as_deref()
            .or(part.file_name())
            .filter(|path| !path.is_empty())
            .ok_or_else(no_path)?
            .to_owned();
        memory.grow(ANSWER_BYTES + 2 * (path.len() + label_bytes))?;
        let chunks = part.inspect(|_| unparsed.store(0, Ordering::Relaxed)).map_err(malformed);
        written.push(write(&files, &path, &labels, chunks).await?);
    }
    Ok(Json(written))
}

/// If the chunks fail, the file stays as it was.
async fn write(
    files: &Files,
    path: &str,
    labels: &BTreeMap<String, String>,
    mut chunks: impl Stream<Item = Result<Bytes, ApiError>> + Unpin,
) -> Result<Value, ApiError> {
    let mut writer = files.create(path, labels).await?;
    while let Some(chunk) = chunks.try_next().await? {
        writer.write(&chunk).await?;
    }
    let info = writer.finish().await?;
    Ok(
        json!({ "name": info.name, "type": "file", "path": info.path.to_string_lossy(), "metadata": info.labels }),
    )
}

fn labels(headers: &HeaderMap) -> Result<BTreeMap<String, String>, ApiError> {
    let labels = headers
        .iter()
        .filter_map(|(name, value)| Some((name.as_str().strip_prefix(LABEL)?, value.to_str().ok())));
    let check = |(key, value): (&str, Option<&str>)| match value.filter(|_| !key.is_empty()) {
        Some(value) => Ok((key.into(), value.into())),
        None => Err(ApiError::invalid(format!(
            "the metadata {key:?} needs a key, and a value of printable ASCII"
        ))),
    };
    labels.map(check).collect()
}

fn malformed(cause: multer::Error) -> ApiError {
    match cause {
        multer::Error::StreamReadFailed(cause) => {
            broken(cause.downcast().map_or_else(io::Error::other, |cause| *cause))
        }
        cause => ApiError::invalid(format!("the form is not valid: {cause}")),
    }
}
