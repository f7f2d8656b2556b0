//! A tenant's templates. Each is the snapshots that share a name, one for each tag, and its builds.

use std::collections::{BTreeMap, BTreeSet};

use axum::extract::State;
use axum::http::StatusCode;
use axum::response::IntoResponse;
use serde::Deserialize;
use serde_json::{Value, json};
use thawbox_api::config::vm_size;
use thawbox_client::snapshots::{self, HeldSnapshot, Visibility};
use thawbox_state::DEFAULT_TAG;

use super::builds::name_and_tags;
use super::listings::Page;
use super::views::AGENT_VERSION;
use super::{Answer, Name, Tenant};
use crate::builds::job::Status;
use crate::error::ApiError;
use crate::http::body::{Fields, Query};
use crate::json::Json;
use crate::state::{Server, Shared};
use crate::tenants::{SavedSnapshot, Source, split_tag};
use crate::time::rfc3339;

/// A build that is remembered, or a snapshot.
struct Version {
    id: String,
    status: Status,
    created: String,
    updated: String,
    size: (u32, u64, u64),
    /// Those that it has now.
    tags: Vec<String>,
    is_published: bool,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Tags {
    #[serde(alias = "target")]
    name: String,
    tags: Vec<String>,
}

/// The templates that the tenant has or can use, each with its versions, newest first.
fn catalogue(server: &Server, tenant: &str) -> Result<BTreeMap<String, Vec<Version>>, ApiError> {
    let templates = server.tenants.templates(tenant);
    let mut all = BTreeMap::<String, Vec<Version>>::new();
    for job in server.builds.of_tenant(tenant) {
        let size = vm_size(&job.config);
        let progress = job.progress();
        all.entry(job.template.clone()).or_default().push(Version {
            id: job.id.clone(),
            status: progress.status,
            created: rfc3339(job.created),
            updated: rfc3339(progress.updated),
            size: (size.cpus.into(), size.memory, size.disk),
            tags: Vec::new(),
            is_published: false,
        });
    }
    let own = templates.all_own()?;
    let own_names = BTreeSet::from_iter(own.iter().map(|(name, _)| split_tag(name).0.to_owned()));
    let published =
        templates.published()?.into_iter().filter(|saved| !own_names.contains(split_tag(&saved.name).0));
    for (name, saved) in published.map(|saved| (saved.name.clone(), saved)).chain(own) {
        let (template, tag) = split_tag(&name);
        let SavedSnapshot { build, created, size, is_published, .. } = saved;
        let versions = all.entry(template.into()).or_default();
        let index = versions.iter().position(|version| version.id == build).unwrap_or_else(|| {
            let updated = created.clone();
            versions.push(Version {
                id: build,
                status: Status::Ready,
                created,
                updated,
                size,
                tags: Vec::new(),
                is_published,
            });
            versions.len() - 1
        });
        versions[index].tags.push(tag.into());
        versions[index].is_published |= is_published;
    }
    for versions in all.values_mut() {
        versions.sort_by(|left, right| right.created.cmp(&left.created));
    }
    Ok(all)
}

/// Its name as it is stored, and its versions.
fn find(server: &Server, tenant: &str, name: &str) -> Result<(String, Vec<Version>), ApiError> {
    let mut all = catalogue(server, tenant)?;
    let template = split_tag(name.rsplit('/').next().unwrap_or(name)).0;
    let found = all.remove_entry(template).or_else(|| all.remove_entry(&template.to_lowercase()));
    found.ok_or_else(|| ApiError::missing("template", name))
}

impl Version {
    fn view(&self) -> Value {
        json!({
            "buildID": self.id,
            "status": self.status,
            "createdAt": self.created,
            "updatedAt": self.updated,
            "cpuCount": self.size.0,
            "memoryMB": self.size.1 >> 20,
            "diskSizeMB": self.size.2 >> 20,
            "envdVersion": AGENT_VERSION,
            "tags": self.tags,
        })
    }
}

fn view(name: &str, versions: &[Version]) -> Value {
    let default = versions.iter().find(|version| version.tags.iter().any(|tag| tag == DEFAULT_TAG));
    let (Some(newest), Some(oldest)) = (versions.first(), versions.last()) else { return Value::Null };
    let shown = default.unwrap_or(newest);
    let mut view = json!({
        "templateID": name,
        "names": [name],
        "aliases": [name],
        "public": shown.is_published,
        "buildID": shown.id,
        "buildStatus": newest.status,
        "buildCount": versions.len(),
        "cpuCount": shown.size.0,
        "memoryMB": shown.size.1 >> 20,
        "diskSizeMB": shown.size.2 >> 20,
        "envdVersion": AGENT_VERSION,
        "createdAt": oldest.created,
        "updatedAt": newest.updated,
        "isDefault": false,
        // Clients need these fields. Starts are not counted.
        "createdBy": null,
        "lastSpawnedAt": null,
        "spawnCount": 0,
    });
    if let Some(default) = default {
        view["defaultBuild"] = default.view();
    }
    view
}

pub async fn list(State(server): Shared, Tenant(tenant): Tenant, mut query: Query) -> Answer {
    let page = Page::of(&mut query)?;
    query.take("teamID");
    query.finish()?;
    let all = catalogue(&server, &tenant)?.into_iter().filter(|(name, _)| Some(name) > page.after.as_ref());
    Ok(page.respond(all.map(|(name, versions)| (name.clone(), view(&name, &versions))).collect()))
}

pub async fn describe(State(server): Shared, Tenant(tenant): Tenant, Name(name): Name) -> Answer {
    let (name, versions) = find(&server, &tenant, &name)?;
    Ok(Json(view(&name, &versions)).into_response())
}

/// Whether a sandbox could start from it.
pub async fn alias(State(server): Shared, Tenant(tenant): Tenant, Name(name): Name) -> Answer {
    let templates = server.tenants.templates(&tenant);
    let is_public = match templates.find(&name) {
        Ok(Source::Snapshot(stored)) => {
            SavedSnapshot::load(&server.node, &stored).is_some_and(|saved| saved.is_published)
        }
        Ok(_) => true,
        Err(_) if thawbox_builder::BuiltIn::named(&name).is_some() => true,
        Err(error) if name.contains(':') || templates.tags_of(&name)?.is_empty() => return Err(error),
        Err(_) => false,
    };
    Ok(Json(json!({ "templateID": split_tag(&name).0, "public": is_public })).into_response())
}

pub async fn builds(
    State(server): Shared,
    Tenant(tenant): Tenant,
    Name(name): Name,
    mut query: Query,
) -> Answer {
    let page = Page::of(&mut query)?;
    let [statuses, tags] = ["statuses", "tags"].map(|key| query.take(key));
    query.finish()?;
    let has = |wanted: &Option<String>, is_match: &dyn Fn(&str) -> bool| {
        wanted.as_ref().is_none_or(|list| list.split(',').any(is_match))
    };
    let mut versions = find(&server, &tenant, &name)?.1;
    versions.retain(|version| {
        has(&statuses, &|status| json!(version.status) == status)
            && has(&tags, &|tag| version.tags.iter().any(|own| own == tag))
    });
    let first = versions
        .iter()
        .position(|version| Some(&version.id) == page.after.as_ref())
        .map_or(0, |last| last + 1);
    Ok(page.respond(versions[first..].iter().map(|version| (version.id.clone(), version.view())).collect()))
}

pub async fn tags(State(server): Shared, Tenant(tenant): Tenant, Name(name): Name) -> Answer {
    let mut all = Vec::new();
    for Version { id, updated, tags, .. } in find(&server, &tenant, &name)?.1 {
        all.extend(tags.iter().map(|tag| json!({ "tag": tag, "buildID": id, "createdAt": updated })));
    }
    Ok(Json(all).into_response())
}

pub async fn assign_tags(
    State(server): Shared,
    Tenant(tenant): Tenant,
    Fields(wanted): Fields<Tags>,
) -> Answer {
    let target = wanted.name.rsplit('/').next().unwrap_or_default();
    let templates = server.tenants.templates(&tenant);
    let saved = templates.own(target).ok_or_else(|| ApiError::missing("template", target))?;
    let template = split_tag(&saved.name).0.strip_prefix(&templates.stored("")).unwrap_or_default();
    let (_, tags) = name_and_tags(template, &wanted.tags)?;
    let reserved =
        tags.iter().map(|tag| server.sandboxes.reserve_name(&tenant, &format!("{template}:{tag}")));
    let (names, _permits): (Vec<_>, Vec<_>) = reserved.collect::<Result<_, _>>()?;
    let mut snapshot = HeldSnapshot::load(&server.node, &saved.name).await?;
    // Only the operator publishes.
    snapshot.record.meta.is_published = false;
    snapshot.store(&server.node, &names, true, Visibility::Private).await?;
    server.sandboxes.tracker.coordinator.publish(&names).await?;
    Ok((StatusCode::CREATED, Json(json!({ "buildID": saved.build, "tags": tags }))).into_response())
}

pub async fn remove_tags(
    State(server): Shared,
    Tenant(tenant): Tenant,
    Fields(wanted): Fields<Tags>,
) -> Result<StatusCode, ApiError> {
    let (_, tags) = name_and_tags(&wanted.name, &wanted.tags)?;
    let template = split_tag(wanted.name.rsplit('/').next().unwrap_or_default()).0;
    let mut own = server.tenants.templates(&tenant).tags_of(template)?;
    own.retain(|(_, saved)| is_spelled(&server, &tenant, saved, template));
    if own.is_empty() {
        return Err(ApiError::missing("template", template));
    }
    remove_all(&server, own.iter().filter(|(tag, _)| tags.contains(tag)).map(|(_, saved)| saved).collect())
        .await?;
    Ok(StatusCode::NO_CONTENT)
}

async fn remove_all(server: &Server, saved: Vec<&SavedSnapshot>) -> Result<(), ApiError> {
    let names = Vec::from_iter(saved.into_iter().map(|saved| saved.name.clone()));
    for name in &names {
        snapshots::remove(&server.node, name).await?;
    }
    server.sandboxes.tracker.coordinator.publish(&names).await
}

/// A removal never takes `work` for `Work`, since both can exist.
fn is_spelled(server: &Server, tenant: &str, saved: &SavedSnapshot, name: &str) -> bool {
    split_tag(&saved.name).0 == server.tenants.templates(tenant).stored(split_tag(name).0)
}

/// Removes a snapshot that is named with its tag, or else a whole template.
pub async fn remove(
    State(server): Shared,
    Tenant(tenant): Tenant,
    Name(name): Name,
) -> Result<StatusCode, ApiError> {
    let templates = server.tenants.templates(&tenant);
    let has_tag = name.contains(':');
    let mut own = if has_tag {
        Vec::from_iter(templates.own(&name))
    } else {
        templates.tags_of(&name)?.into_iter().map(|(_, saved)| saved).collect()
    };
    own.retain(|saved| is_spelled(&server, &tenant, saved, &name));
    remove_all(&server, own.iter().collect()).await?;
    let had_builds = !has_tag && server.builds.forget(&tenant, &name);
    if own.is_empty() && !had_builds {
        return Err(ApiError::missing("snapshot", &name));
    }
    Ok(StatusCode::NO_CONTENT)
}
