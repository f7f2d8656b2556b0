//! Reading and writing files. Neither is ever held whole.

use std::collections::BTreeMap;
use std::io;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::time::Duration;

use async_compression::tokio::bufread::GzipDecoder;
use axum::Json;
use axum::body::{Body, Bytes};
use axum::http::{HeaderMap, StatusCode, header};
use axum::response::{IntoResponse, Response};
use futures_util::stream::{self, BoxStream};
use futures_util::{Stream, StreamExt, TryStreamExt};
use percent_encoding::{NON_ALPHANUMERIC, utf8_percent_encode};
use serde_json::{Value, json};
use thawbox_sandbox::files::Files;
use tokio::time::{Instant, timeout};
use tokio_util::io::{ReaderStream, StreamReader};

use super::Guest;
use crate::error::Refusal;
use crate::http::body::{Query, too_slow};

const LABEL: &str = "x-metadata-";
const CHUNK: usize = 64 << 10;
/// How long a client may keep the server waiting for each `LEAST_BYTES` of an upload.
const PATIENCE: Duration = Duration::from_secs(30);
const LEAST_BYTES: usize = 1024;
/// How much of a form may arrive before any of it can be passed on.
const MAX_UNPARSED: usize = 8 << 20;
const MAX_PARTS: usize = 10_000;

type Chunks = BoxStream<'static, io::Result<Bytes>>;

/// The files as the user whom the query names, and the path in it.
fn locate(mut guest: Guest, mut query: Query) -> Result<(Files, Option<String>), Refusal> {
    // The header is not signed, so it counts for nothing here.
    guest.user = query.take("username");
    let (path, _signed) =
        (query.take("path"), ["signature", "signature_expiration"].map(|key| query.take(key)));
    query.finish().map(|()| (guest.files(), path))
}

fn no_path() -> Refusal {
    Refusal::invalid("no path was given")
}

pub(super) async fn download(guest: Guest, query: Query) -> Result<Response, Refusal> {
    let (files, path) = locate(guest, query)?;
    let reader = files.open(path.ok_or_else(no_path)?).await?;
    if reader.info().mode & 0o444 == 0 {
        return Err(Refusal::invalid(format!(
            "cannot read {:?}: permission denied to everybody",
            reader.info().path
        )));
    }
    let name = utf8_percent_encode(&reader.info().name, NON_ALPHANUMERIC).to_string();
    let headers = [
        (header::CONTENT_TYPE, "application/octet-stream".into()),
        (header::X_CONTENT_TYPE_OPTIONS, "nosniff".into()),
        (header::CONTENT_DISPOSITION, format!("attachment; filename*=UTF-8''{name}")),
    ];
    let chunks = stream::try_unfold(reader, |mut reader| async move {
        reader.next().await.map(|chunk| chunk.map(|chunk| (chunk, reader)))
    });
    Ok((headers, Body::from_stream(chunks)).into_response())
}

pub(super) async fn upload(
    guest: Guest,
    query: Query,
    headers: HeaderMap,
    body: Body,
) -> Result<Json<Vec<Value>>, Refusal> {
    let ((files, path), labels) = (locate(guest, query)?, labels(&headers)?);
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
            return Err(Refusal::new(StatusCode::UNSUPPORTED_MEDIA_TYPE, message));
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
    let chunks = chunks.and_then(move |chunk| {
        let is_lost = counter.fetch_add(chunk.len(), Ordering::Relaxed) > MAX_UNPARSED;
        async move {
            tokio::task::yield_now().await;
            if is_lost {
                Err(io::Error::other("the form has no boundary where one is due"))
            } else {
                Ok(chunk)
            }
        }
    });
    // It also overlooks a first boundary that comes in the same poll as the end.
    let chunks = chunks.chain(stream::once(tokio::task::yield_now()).filter_map(async |()| None));
    let mut form = multer::Multipart::new(chunks, multer::parse_boundary(kind).map_err(malformed)?);
    let mut written = Vec::new();
    while let Some(part) = form.next_field().await.map_err(malformed)? {
        unparsed.store(0, Ordering::Relaxed);
        if part.name() != Some("file") || written.len() >= if path.is_some() { 1 } else { MAX_PARTS } {
            return Err(Refusal::invalid(format!(
                "a form has only parts named \"file\": one if a path is given, and otherwise up to {MAX_PARTS}"
            )));
        }
        let path = path
            .as_deref()
            .or(part.file_name())
            .filter(|path| !path.is_empty())
            .ok_or_else(no_path)?
            .to_owned();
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
    mut chunks: impl Stream<Item = Result<Bytes, Refusal>> + Unpin,
) -> Result<Value, Refusal> {
    let mut writer = files.create(path, labels).await?;
    while let Some(chunk) = chunks.try_next().await? {
        writer.write(&chunk).await?;
    }
    let info = writer.finish().await?;
    Ok(
        json!({ "name": info.name, "type": "file", "path": info.path.to_string_lossy(), "metadata": info.labels }),
    )
}

fn labels(headers: &HeaderMap) -> Result<BTreeMap<String, String>, Refusal> {
    let labels = headers
        .iter()
        .filter_map(|(name, value)| Some((name.as_str().strip_prefix(LABEL)?, value.to_str().ok())));
    let check = |(key, value): (&str, Option<&str>)| match value.filter(|_| !key.is_empty()) {
        Some(value) => Ok((key.into(), value.into())),
        None => {
            Err(Refusal::invalid(format!("the metadata {key:?} needs a key, and a value of printable ASCII")))
        }
    };
    labels.map(check).collect()
}

/// Fails once the client is too slow. The time that the guest takes does not count.
fn paced(body: Body) -> Chunks {
    let next = |(mut body, patience, bytes): (axum::body::BodyDataStream, Duration, usize)| async move {
        let began = Instant::now();
        let Some(chunk) = timeout(patience, body.try_next()).await?.map_err(io::Error::other)? else {
            return Ok(None);
        };
        let (patience, bytes) = match bytes + chunk.len() {
            LEAST_BYTES.. => (PATIENCE, 0),
            bytes => (patience.saturating_sub(began.elapsed()), bytes),
        };
        Ok(Some((chunk, (body, patience, bytes))))
    };
    stream::try_unfold((body.into_data_stream(), PATIENCE, 0), next).boxed()
}

fn broken(cause: io::Error) -> Refusal {
    match cause.kind() {
        io::ErrorKind::TimedOut => too_slow(),
        _ => Refusal::invalid(format!("the upload cannot be read: {cause}")),
    }
}

fn malformed(cause: multer::Error) -> Refusal {
    match cause {
        multer::Error::StreamReadFailed(cause) => {
            broken(cause.downcast().map_or_else(io::Error::other, |cause| *cause))
        }
        cause => Refusal::invalid(format!("the form is not valid: {cause}")),
    }
}
