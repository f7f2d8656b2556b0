//! The cluster's snapshots and images. Every home folder has the record of each, and gets its files when it needs them.
//!
//! A change to a home folder goes to the cluster, whether the server or the command line has made it. Of two changes
//! to one name, the later wins.

use std::collections::HashMap;
use std::convert::Infallible;
use std::os::unix::fs::MetadataExt;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use futures_util::future::join_all;
use futures_util::{StreamExt, stream};
use serde_bytes::ByteBuf;
use thawbox_client::snapshots;
use thawbox_cluster::objects::{FORMAT, TemplateKind, TemplateSpec};
use thawbox_cluster::{Error, Stored, Uploaded};
use thawbox_snapshot::{Manifest, VmSize};
use thawbox_state::{ImageRecord, SnapshotRecord};
use thawbox_store::{AtomicFile, Digest};
use thawbox_supervisor::{Node, images};
use thawbox_vmm_client::spawn_blocking;
use tokio::task::block_in_place;

use super::context::Context;
use super::peers::Call;
use crate::optional_file;

const KINDS: [TemplateKind; 2] = [TemplateKind::Snapshot, TemplateKind::Image];
/// How often the home folder is searched for what the command line has changed.
const INTERVAL: Duration = Duration::from_secs(2);
/// How long a change waits for a server to take it in. One that is slower gets it from its watch.
const PEER_TIMEOUT: Duration = Duration::from_secs(10);
const PARALLEL_DOWNLOADS: usize = 16;

type Name = (TemplateKind, String);

pub struct Catalog {
    context: Arc<Context>,
    synced: tokio::sync::Mutex<HashMap<Name, Synced>>,
}

/// What the home folder and the cluster last agreed on.
struct Synced {
    /// The object in S3.
    record: String,
    /// That of the file.
    digest: Digest,
    /// The file's inode and change time when it last had that digest.
    version: Option<(u64, i64, i64)>,
}

pub fn local_names(node: &Node, kind: TemplateKind) -> Result<Vec<String>, thawbox_api::Error> {
    if kind == TemplateKind::Image { node.images().names() } else { node.snapshots().names() }
}

pub fn path_of(node: &Node, kind: TemplateKind, name: &str) -> Result<PathBuf, thawbox_api::Error> {
    if kind == TemplateKind::Image { node.images().path(name) } else { node.snapshots().path(name) }
}

/// What the record of a template is about.
pub fn subject_of(kind: TemplateKind, name: &str) -> String {
    format!("the {} {name}", serde_json::json!(kind).as_str().unwrap_or_default())
}

pub fn object_name(context: &Context, kind: TemplateKind, name: &str) -> String {
    context.key.object_name("template", &[&subject_of(kind, name)])
}

/// The object for a template that this server has `uploaded`.
pub fn spec_of(context: &Context, kind: TemplateKind, name: &str, uploaded: &Uploaded) -> TemplateSpec {
    TemplateSpec {
        kind,
        name: name.into(),
        format: FORMAT,
        cpu: context.own.cpu.clone(),
        monitor: context.own.monitor.clone(),
        record: uploaded.name.to_string(),
        objects: uploaded.objects.clone(),
    }
}

impl Catalog {
    pub fn new(context: &Arc<Context>) -> Self {
        Self { context: context.clone(), synced: Default::default() }
    }

    pub fn object(&self, kind: TemplateKind, name: &str) -> Option<Arc<Stored<TemplateSpec>>> {
        self.context.templates.get(&object_name(&self.context, kind, name))
    }

    /// Gives the cluster the snapshots with these `names` as they are here, and waits until the other servers have them.
    pub async fn publish(&self, names: &[String]) -> Result<(), Error> {
        for name in names {
            self.push(&(TemplateKind::Snapshot, crate::tenants::untagged(name).into())).await?;
        }
        let context = &self.context;
        let tell = async |peer| {
            context
                .peers
                .call::<()>(peer, Call::Templates(context.templates.recent_changes()), PEER_TIMEOUT)
                .await
        };
        for error in join_all(context.others().iter().map(tell)).await.into_iter().filter_map(Result::err) {
            tracing::warn!(error, "failure");
        }
        Ok(())
    }

    pub async fn keep_in_step(self: Arc<Self>) -> Infallible {
        let pushing = async {
            let mut rounds = Rounds::default();
            loop {
                rounds.end(self.push_all().await).await;
            }
        };
        let pulling = async {
            let mut rounds = Rounds::default();
            loop {
                rounds.end(self.pull().await).await;
            }
        };
        tokio::select! {
            never = pushing => never,
            never = pulling => never,
        }
    }

    async fn push_all(&self) -> Result<(), Error> {
        let mut outcome = Ok(());
        for name in self.changed_here().await? {
            outcome = outcome.and(self.push(&name).await);
        }
        outcome
    }

    async fn changed_here(&self) -> Result<Vec<Name>, Error> {
        let mut synced = self.synced.lock().await;
        block_in_place(|| {
            let mut names: std::collections::HashSet<_> = synced.keys().cloned().collect();
            for kind in KINDS {
                names.extend(local_names(&self.context.node, kind)?.into_iter().map(|name| (kind, name)));
            }
            let mut changed = Vec::new();
            for name in names {
                if self.has_changed_here(&name, synced.get_mut(&name))? {
                    changed.push(name);
                }
            }
            Ok(changed)
        })
    }

    fn has_changed_here(&self, (kind, name): &Name, synced: Option<&mut Synced>) -> Result<bool, Error> {
        let path = path_of(&self.context.node, *kind, name)?;
        let version = path.metadata().ok().map(|file| (file.ino(), file.ctime(), file.ctime_nsec()));
        let Some(synced) = synced else { return Ok(version.is_some()) };
        if version.is_none() || synced.version != version {
            if optional_file::read(&path)?.is_none_or(|bytes| Digest::of(&bytes) != synced.digest) {
                return Ok(true);
            }
            synced.version = version;
        }
        Ok(false)
    }

    /// Returns once the cluster has the template as it has been here at some time since the call.
    async fn push(&self, key @ (kind, name): &Name) -> Result<(), Error> {
        let Context { node, templates: objects, .. } = &*self.context;
        let path = path_of(node, *kind, name)?;
        loop {
            let guard = node.gc().guard().await?;
            if !self.has_changed_here(key, self.synced.lock().await.get_mut(key))? {
                return Ok(());
            }
            let bytes = optional_file::read(&path)?;
            let digest = bytes.as_deref().map(Digest::of);
            // It can take long, and must not hold up the other templates.
            let uploaded = match bytes {
                Some(bytes) => {
                    let context = self.context.clone();
                    let (kind, name) = key.clone();
                    Some(spawn_blocking(move || upload(&context, kind, &name, bytes, guard)).await?)
                }
                None => None,
            };
            let mut synced = self.synced.lock().await;
            if optional_file::read(&path)?.as_deref().map(Digest::of) != digest {
                continue;
            }
            let object_name = object_name(&self.context, *kind, name);
            let Some((uploaded, digest)) = uploaded.zip(digest) else {
                let is_synced = |object: &Arc<Stored<TemplateSpec>>| {
                    synced.get(key).is_some_and(|known| known.record == object.spec.record)
                };
                while let Some(object) = objects.get(&object_name).filter(is_synced) {
                    objects.delete(&object).await?;
                }
                synced.remove(key);
                return Ok(());
            };
            let spec = spec_of(&self.context, *kind, name, &uploaded);
            while objects.overwrite(&object_name, spec.clone()).await?.is_none()
                && objects.create(&object_name, spec.clone()).await?.is_none()
            {}
            synced.insert(key.clone(), Synced { record: spec.record, digest, version: None });
            return Ok(());
        }
    }

    /// Brings the home folder up to date with the cluster, except for what has changed here.
    pub async fn pull(&self) -> Result<(), Error> {
        let context = &self.context;
        let mut synced = self.synced.lock().await;
        let objects = context.templates.filter(|object| KINDS.contains(&object.spec.kind));
        let objects = HashMap::<Name, _>::from_iter(
            objects.into_iter().map(|object| ((object.spec.kind, object.spec.name.clone()), object)),
        );
        for key in Vec::from_iter(synced.keys().filter(|key| !objects.contains_key(key)).cloned()) {
            if !self.has_changed_here(&key, synced.get_mut(&key))? {
                match &key {
                    (TemplateKind::Image, name) => images::remove(&context.node, name).await?,
                    (_, name) => snapshots::remove(&context.node, name).await?,
                }
                synced.remove(&key);
            }
        }
        let is_new = |(key, object): &(Name, Arc<Stored<TemplateSpec>>)| {
            object.spec.format <= FORMAT
                && synced.get(key).is_none_or(|known| known.record != object.spec.record)
        };
        let download = |(key, object): (Name, Arc<Stored<TemplateSpec>>)| {
            let context = context.clone();
            spawn_blocking(move || {
                let downloaded =
                    context.files.download::<ByteBuf>(&object.spec.record, &subject_of(key.0, &key.1));
                (key, object.spec.record.clone(), downloaded)
            })
        };
        let new = Vec::from_iter(objects.into_iter().filter(is_new));
        let mut downloads = stream::iter(new).map(download).buffer_unordered(PARALLEL_DOWNLOADS);
        while let Some((key, record, downloaded)) = downloads.next().await {
            let (bytes, _pins) = match downloaded {
                // It must not keep a server from starting, or from getting the others.
                Err(error @ Error::Damaged(_)) => {
                    tracing::debug!(%error, "cannot download a template's record");
                    continue;
                }
                downloaded => downloaded?,
            };
            if !self.has_changed_here(&key, synced.get_mut(&key))? {
                let path = path_of(&context.node, key.0, &key.1)?;
                block_in_place(|| AtomicFile::write_whole(&path, &bytes))?;
                context.node.home.mark_garbage();
                synced.insert(key, Synced { record, digest: Digest::of(&bytes), version: None });
            }
        }
        Ok(())
    }
}

fn upload(
    context: &Context,
    kind: TemplateKind,
    name: &str,
    record: Vec<u8>,
    guard: thawbox_state::GcGuard,
) -> Result<Uploaded, Error> {
    let subject = subject_of(kind, name);
    let manifest = match kind {
        TemplateKind::Image => Manifest::of_image(
            VmSize { cpus: 0, memory: 0, disk: 0 },
            ImageRecord::decode(&record, &subject)?.digest,
            0,
        ),
        _ => SnapshotRecord::decode(&record, &subject)?.manifest,
    };
    let pins = context.files.pin(&[manifest], &[context.node.home.blobs()])?;
    drop(guard);
    context.files.upload(&subject, &ByteBuf::from(record), pins)
}

/// The rounds of some work that is done again and again.
#[derive(Default)]
pub struct Rounds {
    has_failed: bool,
}

impl Rounds {
    /// Logs the first of each run of failures, and waits for the next round.
    pub async fn end(&mut self, outcome: Result<(), Error>) {
        if let Some(error) = outcome.as_ref().err().filter(|_| !self.has_failed) {
            tracing::error!(%error, "templates_not_synced");
        }
        self.has_failed = outcome.is_err();
        tokio::time::sleep(INTERVAL).await;
    }
}
