//! A volume's files. These routes take the volume's token in the place of a key.

use std::io::{self, ErrorKind};
use std::sync::Arc;

use axum::Router;
use axum::body::Body;
use axum::extract::{FromRequestParts, Request, State};
use axum::http::request::Parts;
use axum::http::{StatusCode, header};
use axum::middleware::{self, Next};
use axum::response::{IntoResponse, Response};
use axum::routing::get;
use futures_util::stream;
use serde::Deserialize;
use serde_json::{Value, json};
use thawbox_api::config::Size;

use super::{Answer, Name, key_in};
use crate::error::ApiError;
use crate::http::body::{Fields, Query};
use crate::json::Json;
use crate::limits::{Access, Reservation};
use crate::state::{Server, Shared};
use crate::time::rfc3339;
use crate::volumes::Volume;
use crate::volumes::files::{CHUNK, Entry, FOLDER_MODE, Files, Kind, split};

/// In a sandbox, a volume's files belong to the default user.
const OWNER: u64 = 1000;
const MAX_PATH: usize = 4095;
const MAX_ENTRIES: usize = 100_000;
/// What a line of a listing takes in memory, without its path and its target.
const ENTRY_BYTES: usize = 1024;
/// The most of an upload that is held on its way to S3.
const UPLOAD_BYTES: u64 = 32 << 20;

pub fn router(server: &Arc<Server>) -> Router<Arc<Server>> {
    Router::new()
        .route("/volumecontent/{id}/file", get(read).put(write))
        .route("/volumecontent/{id}/dir", get(list).post(create_folder))
        .route("/volumecontent/{id}/path", get(describe).patch(change).delete(remove))
        .route_layer(middleware::from_fn_with_state(server.clone(), authenticate))
        .route_layer(middleware::map_response(with_named_code))
}

/// Runs before any of the body is read. A volume that does not exist is refused as a wrong token is.
async fn authenticate(State(server): Shared, Name(id): Name, mut request: Request, next: Next) -> Answer {
    let token = key_in(request.headers()).unwrap_or_default();
    let volume = server
        .volumes
        .with_id(&id)
        .filter(|volume| server.tenants.is_volume_token(&volume.tenant, &id, token));
    let volume = volume
        .ok_or_else(|| ApiError::unauthorized("there is no such volume, or the token is not valid for it"))?;
    request.extensions_mut().insert(volume.clone());
    Ok(server.within_limits(&volume.tenant, Access::Api, request, |request| next.run(request)).await)
}

/// Here an error's `code` is a word.
async fn with_named_code(response: Response) -> Response {
    if response.status().is_success() {
        return response;
    }
    let (mut head, body) = response.into_parts();
    let body = axum::body::to_bytes(body, usize::MAX).await.unwrap_or_default();
    let message = serde_json::from_slice::<Value>(&body).unwrap_or_default()["message"].take();
    let code = head.status.canonical_reason().unwrap_or_default().to_lowercase().replace(' ', "_");
    head.headers.remove(header::CONTENT_LENGTH);
    (head, Json(json!({ "code": code, "message": message }))).into_response()
}

/// The path in a volume that a request is about.
struct Target {
    server: Arc<Server>,
    volume: Volume,
    quota: u64,
    /// As [`Files`] takes it.
    path: String,
    /// The other parameters.
    query: Query,
}

impl FromRequestParts<Arc<Server>> for Target {
    type Rejection = ApiError;

    async fn from_request_parts(parts: &mut Parts, server: &Arc<Server>) -> Result<Self, ApiError> {
        let volume: Volume = parts.extensions.remove().ok_or_else(ApiError::failed)?;
        let mut query = Query::of(parts.uri.query());
        let path = query.take("path").ok_or_else(|| ApiError::invalid("the parameter path is missing"))?;
        let names = Vec::from_iter(path.split('/').filter(|name| !["", "."].contains(name)));
        if names.contains(&"..") || path.contains('\0') || path.len() > MAX_PATH {
            return Err(ApiError::invalid(format!(
                "a path is up to {MAX_PATH} bytes, with no `..` and no NUL"
            )));
        }
        let quota = server.tenants.ceiling(&volume.tenant).volume_size();
        Ok(Self { server: server.clone(), volume, quota, path: names.join("/"), query })
    }
}

impl Target {
    async fn run<T: Send + 'static>(
        &self,
        work: impl FnOnce(&(dyn Files + 'static), &str) -> io::Result<T> + Send + 'static,
    ) -> Result<T, ApiError> {
        let volumes = &self.server.volumes;
        let files = volumes.files(&self.volume, self.quota)?;
        let path = self.path.clone();
        volumes
            .run(&self.volume.tenant, move || work(&*files, &path))
            .await
            .map_err(|error| self.failed(error))
    }

    /// Does `work`, and answers with what is then at the path.
    async fn answer(
        &self,
        status: StatusCode,
        work: impl FnOnce(&(dyn Files + 'static), &str) -> io::Result<()> + Send + 'static,
    ) -> Answer {
        let entry = self.run(|files, path| work(files, path).and_then(|()| files.stat(path))).await?;
        Ok((status, Json(view(&self.path, &entry))).into_response())
    }

    /// The mode and the flag `force` of something that is to be created.
    fn take_options(&mut self) -> Result<(Option<u32>, Option<bool>), ApiError> {
        let query = &mut self.query;
        let mode =
            Metadata { uid: query.number("uid")?, gid: query.number("gid")?, mode: query.number("mode")? }
                .mode()?;
        let force = query.flag("force")?;
        query.finish().map(|()| (mode, force))
    }

    fn failed(&self, error: io::Error) -> ApiError {
        let error = match error.downcast::<ApiError>() {
            Ok(refusal) => return refusal,
            Err(error) => error,
        };
        let path = format!("/{}", self.path);
        let status = match error.kind() {
            ErrorKind::NotFound => StatusCode::NOT_FOUND,
            ErrorKind::AlreadyExists | ErrorKind::IsADirectory | ErrorKind::NotADirectory => {
                StatusCode::CONFLICT
            }
            ErrorKind::StaleNetworkFileHandle | ErrorKind::WouldBlock => {
                return ApiError::conflict(format!(
                    "{path:?} was changed by somebody else meanwhile; try again"
                ));
            }
            ErrorKind::PermissionDenied => StatusCode::FORBIDDEN,
            ErrorKind::InvalidInput | ErrorKind::InvalidFilename => StatusCode::BAD_REQUEST,
            _ if error.raw_os_error() == Some(rustix::io::Errno::LOOP.raw_os_error()) => {
                StatusCode::BAD_REQUEST
            }
            ErrorKind::QuotaExceeded => {
                // A sandbox may have freed room that the next attempt can use.
                self.server.volumes.forget_usage(&self.volume);
                let message = format!("{path:?} does not fit in the volume's quota of {}", Size(self.quota));
                return ApiError::new(StatusCode::INSUFFICIENT_STORAGE, message);
            }
            _ => return ApiError::logged(&error),
        };
        ApiError::new(status, format!("{path:?}: {error}"))
    }
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct Metadata {
    uid: Option<u64>,
    gid: Option<u64>,
    mode: Option<u64>,
}

impl Metadata {
    /// Fails if it asks for what a volume cannot keep.
    fn mode(self) -> Result<Option<u32>, ApiError> {
        if [self.uid, self.gid].into_iter().flatten().any(|id| id != OWNER) {
            return Err(ApiError::invalid(format!(
                "a volume keeps no owners, so uid and gid can only be {OWNER}; chown in a sandbox holds for that sandbox"
            )));
        }
        match self.mode {
            Some(0o1000..) => Err(ApiError::invalid("a mode is a number of at most 0o777")),
            mode => Ok(mode.map(|mode| mode as u32)),
        }
    }
}

async fn describe(target: Target) -> Answer {
    target.query.finish()?;
    target.answer(StatusCode::OK, |_, _| Ok(())).await
}

async fn list(mut target: Target, memory: Reservation) -> Answer {
    let depth = target.query.number("depth")?.unwrap_or(1);
    target.query.finish()?;
    if depth == 0 {
        return Err(ApiError::invalid("depth must be at least 1"));
    }
    let walk = move |files: &(dyn Files + 'static), path: &str| {
        let mut entries = Vec::new();
        files.walk(path, depth, &mut |path, entry| {
            if entries.len() == MAX_ENTRIES {
                let message = format!("a listing can have at most {MAX_ENTRIES} entries");
                return Err(io::Error::other(ApiError::new(StatusCode::PAYLOAD_TOO_LARGE, message)));
            }
            let text = 2 * path.len() + entry.target.as_ref().map_or(0, String::len);
            memory.grow(ENTRY_BYTES + text).map_err(io::Error::other)?;
            entries.push(view(path, entry));
            Ok(())
        })?;
        entries.sort_by(|left, right| left["path"].as_str().cmp(&right["path"].as_str()));
        Ok(Json(entries).into_response())
    };
    target.run(walk).await
}

async fn read(target: Target, memory: Reservation) -> Answer {
    target.query.finish()?;
    let content = Arc::new(target.run(|files, path| files.open(path)).await?);
    let size = content.size;
    memory.grow(size.min(2 * CHUNK) as usize)?;
    let Target { server, volume, .. } = target;
    let chunks = stream::try_unfold(0, move |offset| {
        let server = server.clone();
        let tenant = volume.tenant.clone();
        let content = content.clone();
        async move {
            let length = CHUNK.min(size - offset);
            if length == 0 {
                return Ok::<_, io::Error>(None);
            }
            let bytes = server.volumes.run(&tenant, move || (content.read)(offset, length)).await?;
            Ok(Some((bytes, offset + length)))
        }
    });
    let headers = [
        (header::CONTENT_TYPE, "application/octet-stream".into()),
        (header::X_CONTENT_TYPE_OPTIONS, "nosniff".into()),
        (header::CONTENT_LENGTH, size.to_string()),
    ];
    Ok((headers, Body::from_stream(chunks)).into_response())
}

/// Only `force=false` keeps a file that exists, since the SDKs say that a write replaces it.
async fn write(mut target: Target, memory: Reservation, body: Body) -> Answer {
    let (mode, force) = target.take_options()?;
    if target.path.is_empty() {
        return Err(ApiError::invalid("the path must name a file"));
    }
    let (content, _permit) =
        target.server.volumes.spool.receive(&target.volume.tenant, body, target.quota).await?;
    memory.grow(content.file().metadata().map_or(0, |file| file.len()).min(UPLOAD_BYTES) as usize)?;
    let store = move |files: &(dyn Files + 'static), path: &str| {
        files.create_parents(path)?;
        files.write(path, content, mode, force != Some(false))
    };
    target.answer(StatusCode::CREATED, store).await
}

async fn create_folder(mut target: Target) -> Answer {
    let (mode, force) = target.take_options()?;
    let mode = mode.unwrap_or(FOLDER_MODE);
    let create = move |files: &(dyn Files + 'static), path: &str| {
        check_folder_mode(mode)?;
        let is_forced = force == Some(true);
        match files.stat(path) {
            Ok(Entry { kind: Kind::Folder, .. }) if is_forced => return Ok(()),
            Ok(_) => return Err(rustix::io::Errno::EXIST.into()),
            Err(_) if is_forced => files.create_parents(path)?,
            Err(_) => {}
        }
        files.create_folder(path, mode)
    };
    target.answer(StatusCode::CREATED, create).await
}

async fn change(target: Target, Fields(metadata): Fields<Metadata>) -> Answer {
    target.query.finish()?;
    let mode = metadata.mode()?;
    let change = move |files: &(dyn Files + 'static), path: &str| {
        let Some(mode) = mode else { return Ok(()) };
        if files.stat(path)?.kind == Kind::Folder {
            check_folder_mode(mode)?;
        }
        files.set_mode(path, mode)
    };
    target.answer(StatusCode::OK, change).await
}

/// A volume cannot be measured for its quota unless every folder can be listed.
fn check_folder_mode(mode: u32) -> std::io::Result<()> {
    if mode & 0o500 == 0o500 {
        return Ok(());
    }
    Err(std::io::Error::new(
        std::io::ErrorKind::InvalidInput,
        "a folder's mode must let its owner read and enter it",
    ))
}

async fn remove(target: Target) -> Answer {
    target.query.finish()?;
    if target.path.is_empty() {
        return Err(ApiError::invalid("the root of a volume cannot be removed"));
    }
    target.run(|files, path| files.remove(path)).await?;
    target.server.volumes.forget_usage(&target.volume);
    Ok(StatusCode::NO_CONTENT.into_response())
}

fn view(path: &str, Entry { kind, size, mode, times, target }: &Entry) -> Value {
    let [atime, mtime, ctime] = times.map(rfc3339);
    let kind = match kind {
        Kind::File => "file",
        Kind::Folder => "directory",
        Kind::Link => "symlink",
        Kind::Other => "unknown",
    };
    let mut view = json!({
        "name": split(path).1, "type": kind, "path": format!("/{path}"), "size": size, "mode": mode,
        "uid": OWNER, "gid": OWNER, "atime": atime, "mtime": mtime, "ctime": ctime,
    });
    if let Some(target) = target {
        view["target"] = json!(target);
    }
    view
}
