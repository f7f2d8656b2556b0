//! The first step of a start: finds what to restore, settles the settings, and takes the sandbox's folder.

use thawbox_api::config::{is_snapshot_url, s3};
use thawbox_api::{Error, SandboxSpec, Secrets};
use thawbox_state::{
    GcGuard, Labels, LockedSandboxDir, RemoteSnapshot, SandboxMeta, ServerNetwork, SnapshotMeta,
    SnapshotRecord,
};
use thawbox_vmm_client::spawn_blocking;

use super::StartSource;
use crate::Node;

pub struct StartPlan {
    pub spec: SandboxSpec,
    /// The name of its image.
    pub image: String,
    /// `None` for a start from an image.
    pub saved: Option<Saved>,
    pub dir: StartingDir,
}

/// A saved snapshot, a fork's save or a pause.
pub struct Saved {
    pub record: SnapshotRecord,
    /// Where its files are, unless they are in the home folder.
    pub remote: Option<RemoteSnapshot>,
    _guard: GcGuard,
}

/// The folder of a start that may still fail. Dropping it removes a new sandbox, and leaves a paused one as it was.
pub struct StartingDir(Option<LockedSandboxDir>);

impl StartPlan {
    pub async fn new(
        node: &Node,
        id: &str,
        source: StartSource,
        secrets: &Secrets,
        server_record: Option<&[u8]>,
    ) -> Result<Self, Error> {
        let mut paused_dir = None;
        let (spec, saved) = match source {
            StartSource::New(spec) => match spec.config().from.clone() {
                Some(from) => from_snapshot(node, *spec, &from, secrets)
                    .await
                    .map(|(spec, saved)| (spec, Some(saved)))?,
                None => (*spec, None),
            },
            StartSource::Fork(record) => {
                let mut config = record.meta.config.clone();
                config.name = None;
                config.console = None;
                config.network.ports.clear();
                let spec = SandboxSpec::from_stored(config, record.manifest.size)?;
                (spec, Some(Saved { record: *record, remote: None, _guard: node.gc().guard().await? }))
            }
            StartSource::Resume(spec) => {
                let guard = node.gc().guard().await?;
                let dir = &paused_dir.insert(node.sandboxes().lock_paused(id)?).dir;
                let record = dir.paused_record()?.ok_or_else(|| Error::NotPaused(id.into()))?;
                let config = match spec {
                    Some(spec) => check_keeps_unsent(id, &record.meta, &spec)
                        .map(|()| record.meta.revised(spec.config().clone()))?,
                    None => ServerNetwork::load(dir)?
                        .map_or_else(|| record.meta.config.clone(), |network| network.apply(&record.meta)),
                };
                (
                    SandboxSpec::from_stored(config, record.manifest.size)?,
                    Some(Saved { record, remote: None, _guard: guard }),
                )
            }
        };
        let image = saved.as_ref().map_or(&spec.machine.image, |saved| &saved.record.meta.image).clone();
        let dir = match paused_dir {
            Some(dir) => dir,
            None => node.sandboxes().create(id, &describe(&spec, &image), server_record)?,
        };
        Ok(Self { spec, image, saved, dir: StartingDir(Some(dir)) })
    }
}

async fn from_snapshot(
    node: &Node,
    spec: SandboxSpec,
    from: &str,
    secrets: &Secrets,
) -> Result<(SandboxSpec, Saved), Error> {
    let guard = node.gc().guard().await?;
    let (record, remote) = if is_snapshot_url(from) {
        let remote = RemoteSnapshot::new(
            from,
            &spec.config().s3,
            secrets.s3().await?,
            &node.home,
            &node.cache,
            node.progress.clone(),
        )?;
        spawn_blocking(move || remote.record().map(|record| (record, Some(remote)))).await?
    } else {
        (node.snapshots().load(from)?, None)
    };
    if !record.meta.may_be_started_by(spec.config()) {
        return Err(Error::OtherUser(from.into()));
    }
    let spec = spec.inherit(&record.meta.config, record.manifest.size, &record.meta.image)?;
    Ok((spec, Saved { record, remote, _guard: guard }))
}

/// Fails if resuming a sandbox with `spec` would take away a mount on which it has unsent writes.
fn check_keeps_unsent(id: &str, paused: &SnapshotMeta, spec: &SandboxSpec) -> Result<(), Error> {
    let new = s3::for_guest(&spec.config().s3);
    let keeps_mounts =
        s3::for_guest(&paused.config.s3).iter().all(|mount| !mount.writable || new.contains(mount));
    if keeps_mounts || paused.has_unsent != Some(true) {
        return Ok(());
    }
    Err(Error::Invalid(format!(
        "sandbox {id} has files that have not reached S3, and its mounts have changed since it was paused: \
         `thawbox rm {id}` uploads them to the old ones"
    )))
}

fn describe(spec: &SandboxSpec, image: &str) -> SandboxMeta {
    let size = spec.machine.size;
    SandboxMeta {
        name: spec.config().name.clone(),
        tenant: spec.config().tenant.clone(),
        image: image.into(),
        cpus: size.cpus,
        memory: size.memory,
        disk: size.disk,
        created: thawbox_state::now(),
        labels: Labels::of(spec.config()),
    }
}

impl StartingDir {
    pub fn get(&self) -> &LockedSandboxDir {
        self.0.as_ref().expect("only `keep` takes it")
    }

    /// For a start that has succeeded.
    pub fn keep(mut self) -> LockedSandboxDir {
        self.0.take().expect("only `keep` takes it")
    }
}

impl Drop for StartingDir {
    fn drop(&mut self) {
        match self.0.take() {
            Some(dir) if dir.dir.is_paused() || dir.dir.has_last_pause() => dir.release(),
            Some(dir) => dir.remove("it could not be started").unwrap_or_else(|error| tracing::warn!(%error)),
            None => {}
        }
    }
}
