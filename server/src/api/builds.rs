//! Building a template, in E2B's terms: a build is created, gets its files, is started, and is then polled.

use std::sync::Arc;

use axum::Extension;
use axum::extract::{Path, Request, State};
use axum::http::{HeaderMap, StatusCode, header};
use axum::response::IntoResponse;
use serde::Deserialize;
use serde_json::json;
use thawbox_api::config::vm_size;
use thawbox_builder::e2b::ApiStep;
use thawbox_rootfs::Login;
use thawbox_state::{CachedFile, DEFAULT_TAG};

use super::requests::UnknownFields;
use super::{Answer, Name, Tenant};
use crate::builds::job::Job;
use crate::builds::{Foundation, Order};
use crate::error::ApiError;
use crate::http::PublicOrigin;
use crate::http::body::{Fields, Query};
use crate::json::Json;
use crate::limits::Access;
use crate::state::{Server, Shared};
use crate::time;

const MAX_TAGS: usize = 32;
const MAX_HASH: usize = 128;
const MAX_ENTRIES: u64 = 1000;

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct NewBuild {
    #[serde(alias = "alias")]
    name: String,
    tags: Option<Vec<String>>,
    cpu_count: Option<u32>,
    #[serde(rename = "memoryMB")]
    memory: Option<u32>,
    min_free_disk_mb: Option<u32>,
    #[serde(flatten)]
    unknown: UnknownFields,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Start {
    from_image: Option<String>,
    from_template: Option<String>,
    from_image_registry: Option<Credentials>,
    force: Option<bool>,
    steps: Option<Vec<Step>>,
    start_cmd: Option<String>,
    ready_cmd: Option<String>,
    #[serde(flatten)]
    unknown: UnknownFields,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct Step {
    #[serde(rename = "type")]
    kind: String,
    args: Option<Vec<String>>,
    force: Option<bool>,
    files_hash: Option<String>,
    force_upload: Option<bool>,
}

#[derive(Deserialize)]
#[serde(tag = "type", rename_all = "lowercase", rename_all_fields = "camelCase")]
enum Credentials {
    Registry { username: String, password: String },
    Gcp { service_account_json: String },
    Aws {},
}

/// A template's name and tags in lower case, without a team in front. The tags may also follow the name.
pub fn name_and_tags(text: &str, tags: &[String]) -> Result<(String, Vec<String>), ApiError> {
    let text = text.rsplit('/').next().unwrap_or(text).to_lowercase();
    let (name, own) = text.split_once(':').map_or((&*text, None), |(name, tag)| (name, Some(tag.to_owned())));
    let mut tags = Vec::from_iter(own.into_iter().chain(tags.iter().map(|tag| tag.to_lowercase())));
    tags.sort();
    tags.dedup();
    if tags.len() > MAX_TAGS {
        return Err(ApiError::invalid(format!("a request can have at most {MAX_TAGS} tags")));
    }
    Ok((name.into(), tags))
}

pub async fn create(
    State(server): Shared,
    Tenant(tenant): Tenant,
    Fields(wanted): Fields<NewBuild>,
) -> Answer {
    wanted.unknown.refuse("")?;
    let (name, mut tags) = name_and_tags(&wanted.name, &wanted.tags.unwrap_or_default())?;
    if tags.is_empty() {
        tags.push(DEFAULT_TAG.into());
    }
    let memory = wanted.memory.map(|mebibytes| u64::from(mebibytes) << 20);
    let config = server.tenants.build_config(&tenant, wanted.cpu_count, memory)?;
    let disk = vm_size(&config).disk >> 20;
    if wanted.min_free_disk_mb.is_some_and(|wanted| u64::from(wanted) > disk) {
        return Err(ApiError::forbidden(format!("the server's settings give a template {disk} MiB of disk")));
    }
    let job = server.builds.create(&tenant, &name, tags, config)?;
    let view = json!({
        "templateID": name, "buildID": job.id, "public": false, "names": [name], "aliases": [name], "tags": job.tags,
    });
    Ok((StatusCode::ACCEPTED, Json(view)).into_response())
}

pub async fn offer_upload(
    State(server): Shared,
    Tenant(tenant): Tenant,
    Extension(origin): Extension<PublicOrigin>,
    Path((_, hash)): Path<(String, String)>,
    headers: HeaderMap,
) -> Answer {
    if hash.len() > MAX_HASH {
        return Err(ApiError::invalid(format!("a hash can have at most {MAX_HASH} characters")));
    }
    let text = |name| headers.get(name).and_then(|value| value.to_str().ok());
    let host = text(header::HOST.as_str()).ok_or_else(|| ApiError::invalid("the request has no Host"))?;
    let scheme = if text("x-forwarded-proto") == Some("https") { "https" } else { origin.scheme };
    let url = format!("{scheme}://{host}{}", server.builds.uploads.path_for(&tenant, &hash));
    let present = server.builds.cache(&tenant).open(CachedFile::Upload, &hash).is_some();
    Ok((StatusCode::CREATED, Json(json!({ "present": present, "url": url }))).into_response())
}

/// It needs no key.
pub async fn upload(State(server): Shared, Name(token): Name, request: Request) -> Answer {
    let (tenant, hash) = server.builds.uploads.check(&token)?;
    let ceiling = server.tenants.ceiling(&tenant);
    if ceiling.builds() == 0 || !server.tenants.names().contains(&tenant) {
        return Err(ApiError::forbidden("the server's settings allow you no builds"));
    }
    let cache = server.builds.cache(&tenant);
    let receive = |request: Request| {
        server.builds.uploads.receive(&cache, (&tenant, &hash), request.into_body(), ceiling.build_cache())
    };
    Ok(server.within_limits(&tenant, Access::Api, request, receive).await)
}

pub async fn start(
    State(server): Shared,
    Tenant(tenant): Tenant,
    Path(path): Path<(String, String)>,
    Fields(wanted): Fields<Start>,
) -> Result<StatusCode, ApiError> {
    wanted.unknown.refuse("")?;
    let job = find(&server, &tenant, path)?;
    let login = match wanted.from_image_registry {
        None => Login::Anonymous,
        Some(Credentials::Registry { username, password }) => Login::Password(username, password),
        Some(Credentials::Gcp { service_account_json }) => {
            Login::Password("_json_key".into(), service_account_json)
        }
        Some(Credentials::Aws {}) => {
            return Err(ApiError::unsupported(
                "AWS keys for a registry: send the user AWS, and what `aws ecr get-login-password` prints",
            ));
        }
    };
    let given = |text: Option<String>| text.filter(|text| !text.is_empty());
    let from = match (given(wanted.from_image), given(wanted.from_template)) {
        (Some(image), None) => Foundation::Image(image, login),
        (None, Some(template)) => Foundation::Template(template),
        _ => return Err(ApiError::invalid("a build needs either fromImage or fromTemplate")),
    };
    let step = |Step { kind, args, force, files_hash, force_upload }| ApiStep {
        kind,
        arguments: args.unwrap_or_default(),
        is_forced: force == Some(true) || force_upload == Some(true),
        files: files_hash,
    };
    let order = Order {
        from,
        steps: wanted.steps.into_iter().flatten().map(step).collect(),
        start: given(wanted.start_cmd),
        ready: given(wanted.ready_cmd),
        is_forced: wanted.force == Some(true),
    };
    server.builds.start(job, order).await.map(|()| StatusCode::ACCEPTED)
}

pub async fn status(
    State(server): Shared,
    Tenant(tenant): Tenant,
    Path((template, build)): Path<(String, String)>,
    mut query: Query,
) -> Answer {
    let offset = query.number("logsOffset")?.unwrap_or(0) as usize;
    let limit = query.number("limit")?.unwrap_or(MAX_ENTRIES).min(MAX_ENTRIES) as usize;
    query.take("level");
    query.finish()?;
    let mut view =
        json!({ "templateID": template, "buildID": build, "status": "ready", "logs": [], "logEntries": [] });
    // One that is no longer remembered has still left its snapshot.
    let is_stored = || server.tenants.templates(&tenant).own(&format!("{template}:{build}")).is_some();
    match find(&server, &tenant, (template.clone(), build.clone())) {
        Ok(job) => {
            let progress = job.progress();
            view["status"] = json!(progress.status);
            view["logEntries"] = json!(progress.entries(offset, limit));
            if let Some((step, message)) = &progress.reason {
                view["reason"] = json!({ "message": message, "step": step });
            }
        }
        Err(error) if !is_stored() => return Err(error),
        Err(_) => {}
    }
    Ok(Json(view).into_response())
}

pub async fn logs(
    State(server): Shared,
    Tenant(tenant): Tenant,
    Path(path): Path<(String, String)>,
    mut query: Query,
) -> Answer {
    let cursor = query.number("cursor")?;
    let limit = query.number("limit")?.unwrap_or(MAX_ENTRIES).min(MAX_ENTRIES) as usize;
    let is_backward = query.take("direction").as_deref() == Some("backward");
    let _ignored = ["level", "source"].map(|key| query.take(key));
    query.finish()?;
    let job = find(&server, &tenant, path)?;
    let progress = job.progress();
    let entries: Vec<_> = if is_backward {
        progress
            .kept()
            .rev()
            .filter(|entry| cursor.is_none() || time::parse(&entry.timestamp) <= cursor)
            .take(limit)
            .collect()
    } else {
        progress.kept().filter(|entry| time::parse(&entry.timestamp) >= cursor).take(limit).collect()
    };
    Ok(Json(json!({ "logs": entries })).into_response())
}

fn find(server: &Server, tenant: &str, (template, build): (String, String)) -> Result<Arc<Job>, ApiError> {
    let own =
        server.builds.of_tenant(tenant).into_iter().find(|job| job.id == build && job.template == template);
    own.ok_or_else(|| ApiError::missing("build", &build))
}
