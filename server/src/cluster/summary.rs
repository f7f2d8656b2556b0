//! A sandbox's line of a listing, which its object carries encrypted so that any server can list it.

use std::collections::BTreeMap;
use std::sync::Arc;

use futures_util::{StreamExt, TryStreamExt, stream};
use serde_json::{Value, json};
use thawbox_cluster::objects::{SandboxSpec, State};
use thawbox_cluster::{Error, Pins, Stored, Uploaded};
use thawbox_vmm_client::spawn_blocking;

use super::context::Context;
use crate::api::views;
use crate::sandboxes::{Listing, ManagedSandbox, SandboxState};
use crate::time;

/// Longer metadata goes to S3, since every server holds every object in memory.
const MAX_INLINE_METADATA: usize = 2048;
/// How far the end in an object may be behind. Each use moves the end of a lease, and must not cost a write.
const LEASE_TOLERANCE_MILLIS: u64 = 60_000;
const TIMEOUT_TOLERANCE_MILLIS: u64 = 5000;
const PARALLEL_DOWNLOADS: usize = 8;

/// What a sandbox's object should say of it now.
pub struct Summary {
    view: Value,
    tolerance: u64,
}

impl Summary {
    pub async fn of(sandbox: &ManagedSandbox) -> Self {
        let mut view = views::summary(sandbox).await;
        let timeout = sandbox.record().timeout;
        if let (SandboxState::Starting, Some(seconds)) = (sandbox.state(), timeout) {
            view["endAt"] = json!(time::rfc3339(time::now().saturating_add(seconds.saturating_mul(1000))));
        }
        Self {
            view,
            tolerance: if timeout.is_some() { TIMEOUT_TOLERANCE_MILLIS } else { LEASE_TOLERANCE_MILLIS },
        }
    }

    /// Puts it in the object of the sandbox `id`, unless that is near enough.
    pub fn write_to(&self, context: &Context, id: &str, spec: &mut SandboxSpec) -> Result<(), Error> {
        let mut view = self.view.clone();
        if spec.metadata.is_some() {
            view["metadata"].take();
        }
        let is_near = |mut old: Value| {
            let end = |view: &Value| view["endAt"].as_str().and_then(time::parse).unwrap_or_default();
            let is_near = end(&old).abs_diff(end(&view)) < self.tolerance;
            old["endAt"] = view["endAt"].clone();
            is_near && old == view
        };
        if !read(context, id, spec).is_some_and(is_near) {
            spec.summary = context.key.seal(id, view.to_string().as_bytes())?;
        }
        Ok(())
    }
}

/// Uploads the metadata of a new sandbox, if it is long.
pub async fn upload_metadata(
    context: &Arc<Context>,
    sandbox: &ManagedSandbox,
) -> Result<Option<Uploaded>, Error> {
    let metadata = sandbox.record().metadata.clone();
    if json!(metadata).to_string().len() <= MAX_INLINE_METADATA {
        return Ok(None);
    }
    let context = context.clone();
    let subject = subject_of(&sandbox.id);
    spawn_blocking(move || context.files.upload(&subject, &metadata, Pins::default())).await.map(Some)
}

/// The first items of a `listing` among these `objects`, each with its place.
pub async fn list(
    context: &Arc<Context>,
    objects: Vec<Arc<Stored<SandboxSpec>>>,
    listing: &Listing,
) -> Result<Vec<(String, Value)>, Error> {
    let mut placed = Vec::from_iter(objects.into_iter().filter_map(|object| {
        let SandboxSpec { template, started, state, .. } = &object.spec;
        let place = listing.place(&object.name, template, *started);
        Some((place.filter(|_| listing.wants_state(*state == State::Paused))?, object))
    }));
    listing.sort(&mut placed);
    let item = |(place, object): (String, Arc<Stored<SandboxSpec>>)| {
        let context = context.clone();
        async move { Ok::<_, Error>(view_of(context, &object).await?.map(|view| (place, view))) }
    };
    let mut items = stream::iter(placed).map(item).buffered(PARALLEL_DOWNLOADS);
    let mut listed = Vec::new();
    while listed.len() < listing.count
        && let Some(item) = items.try_next().await?
    {
        let metadata = |view: &Value| serde_json::from_value(view["metadata"].clone()).unwrap_or_default();
        listed.extend(item.filter(|(_, view)| listing.wants(view["session"].is_string(), &metadata(view))));
    }
    Ok(listed)
}

async fn view_of(
    context: Arc<Context>,
    Stored { name: id, spec, .. }: &Stored<SandboxSpec>,
) -> Result<Option<Value>, Error> {
    let Some(mut view) = read(&context, id, spec) else { return Ok(None) };
    // To its client, a sandbox that is moving runs. So does one whose pause is not in S3 yet.
    if let Some(fields) = view.as_object_mut().filter(|_| spec.state != State::Paused) {
        fields.insert("state".into(), "running".into());
        fields.remove("pauseMode");
    }
    if let Some(name) = spec.metadata.clone() {
        let subject = subject_of(id);
        let download = move || context.files.download::<BTreeMap<String, String>>(&name, &subject);
        view["metadata"] = json!(spawn_blocking(download).await?.0);
    }
    Ok(Some(view))
}

fn read(context: &Context, id: &str, spec: &SandboxSpec) -> Option<Value> {
    serde_json::from_slice(&context.key.open(id, &spec.summary)?).ok()
}

fn subject_of(id: &str) -> String {
    format!("the metadata of sandbox {id}")
}
