//! Saved snapshots.

use serde::Serialize;
use thawbox_api::Error;
use thawbox_api::config::S3;
use thawbox_api::control::ControlRequest;
use thawbox_s3::CredentialSource;
use thawbox_state::{GcGuard, Moved, RemoteSnapshot, SnapshotRecord};
use thawbox_supervisor::Node;
use thawbox_vmm_client::{Snapshot, spawn_blocking};

use crate::Client;

/// A line of the listing of snapshots.
#[derive(Clone, Debug, Default, Serialize)]
#[non_exhaustive]
pub struct SnapshotInfo {
    /// Its name.
    pub name: String,
    /// The tenant of the sandbox that was saved.
    pub tenant: Option<String>,
    /// When it was saved, as RFC 3339 writes it.
    pub created: String,
    /// The name that its image had.
    pub image: String,
    /// Its number of vCPUs.
    pub cpus: u8,
    /// Its bytes of memory.
    pub memory: u64,
    /// Its bytes of disk.
    pub disk: u64,
    /// The bytes that saving it added to what its parent had stored.
    pub size: u64,
    /// What is known to be wrong with it.
    pub damage: Option<String>,
}

/// Who may start from a snapshot.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Visibility {
    /// Only the tenant, the S3 user and the organization of the sandbox that was saved.
    Private,
    /// Anybody.
    Published,
}

/// What a snapshot or a pause holds.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Contents {
    /// The memory, the processes and the disk.
    Whole,
    /// Only the disk, from which a start boots.
    Disk,
}

/// A snapshot that may have no name yet. Its files are kept while this is held.
pub struct HeldSnapshot {
    /// What will be stored.
    pub record: SnapshotRecord,
    _guard: GcGuard,
}

impl HeldSnapshot {
    /// Saves a sandbox, which carries on.
    pub async fn save(sandbox: &Client, contents: Contents) -> Result<Self, Error> {
        let guard = sandbox.node().gc().guard().await?;
        let mut record = match contents {
            Contents::Whole => sandbox.save(ControlRequest::Save).await?,
            Contents::Disk => sandbox.save(ControlRequest::SaveDisk).await?,
        };
        record.meta = record.meta.for_snapshot();
        Ok(Self { record, _guard: guard })
    }

    /// The saved snapshot with this name.
    pub async fn load(node: &Node, name: &str) -> Result<Self, Error> {
        let guard = node.gc().guard().await?;
        Ok(Self { record: node.snapshots().load(name)?, _guard: guard })
    }

    /// Stores it under each of `names`.
    pub async fn store(
        self,
        node: &Node,
        names: &[String],
        replace: bool,
        visibility: Visibility,
    ) -> Result<(), Error> {
        let Self { mut record, _guard: guard } = self;
        if visibility == Visibility::Published {
            record.meta = record.meta.published();
        }
        let store = node.snapshots();
        let names = names.to_vec();
        let replaced = spawn_blocking(move || {
            let _guard = guard;
            names.iter().map(|name| store.store(name, &record, replace)).collect::<Result<Vec<_>, _>>()
        });
        for replaced in replaced.await? {
            release(node, replaced).await;
        }
        Ok(())
    }
}

/// Saves a sandbox under `name`. The sandbox carries on.
pub async fn save(
    sandbox: &Client,
    name: &str,
    replace: bool,
    visibility: Visibility,
    contents: Contents,
) -> Result<(), Error> {
    let node = sandbox.node();
    node.snapshots().check_name_free(name, replace)?;
    HeldSnapshot::save(sandbox, contents).await?.store(node, &[name.into()], replace, visibility).await
}

/// Removes a snapshot. Its children and its running sandboxes stay whole.
pub async fn remove(node: &Node, name: &str) -> Result<(), Error> {
    let record = node.snapshots().load(name);
    node.snapshots().remove(name)?;
    if let Ok(record) = record {
        node.evict(&record.manifest).await;
    }
    node.collect_garbage_soon();
    Ok(())
}

/// Frees what only a snapshot that has been replaced was using.
async fn release(node: &Node, replaced: Option<SnapshotRecord>) {
    if let Some(SnapshotRecord { manifest, .. }) = replaced {
        node.evict(&manifest).await;
        node.collect_garbage_soon();
    }
}

/// All saved snapshots, oldest first.
pub async fn list(node: &Node) -> Result<Vec<SnapshotInfo>, Error> {
    // Listing the sandboxes cleans up after dead supervisors, whose files then become garbage.
    node.sandboxes().list()?;
    node.collect_garbage_soon();
    let _guard = node.gc().guard().await?;
    let describe = |name: String| match node.snapshots().load(&name) {
        Err(Error::NotFound(..)) => None,
        Err(error) => Some(SnapshotInfo { name, damage: Some(error.to_string()), ..SnapshotInfo::default() }),
        Ok(SnapshotRecord { manifest, meta }) => Some(SnapshotInfo {
            name,
            tenant: meta.tenant,
            created: meta.created,
            image: meta.image,
            cpus: manifest.size.cpus,
            memory: manifest.size.memory,
            disk: manifest.size.disk,
            size: meta.size,
            // A cluster's files need not be here.
            damage: Snapshot::open(manifest, &node.home.blobs())
                .err()
                .filter(|_| node.cluster_store().is_none())
                .map(|error| error.to_string()),
        }),
    };
    let mut snapshots: Vec<_> = node.snapshots().names()?.into_iter().filter_map(describe).collect();
    snapshots.sort_by(|left, right| left.created.cmp(&right.created));
    Ok(snapshots)
}

/// Uploads the snapshot `name` to `url`.
pub async fn push(node: &Node, name: &str, url: &str, store: &S3) -> Result<Moved, Error> {
    RemoteSnapshot::check_unmountable(url, store)?;
    let remote = remote(node, url, store)?;
    let guard = node.gc().guard().await?;
    let record = node.snapshots().load(name)?;
    spawn_blocking(move || {
        let _guard = guard;
        remote.push(&record)
    })
    .await
}

/// Saves the snapshot at `url` under `name`.
pub async fn pull(node: &Node, url: &str, name: &str, store: &S3, replace: bool) -> Result<Moved, Error> {
    let remote = remote(node, url, store)?;
    let snapshots = node.snapshots();
    snapshots.check_name_free(name, replace)?;
    let guard = node.gc().guard().await?;
    let name = name.to_owned();
    let pulled = spawn_blocking(move || {
        let _guard = guard;
        let record = remote.record()?;
        let moved = remote.pull(&record.manifest)?;
        snapshots.store(&name, &record, replace).map(|replaced| (moved, replaced))
    });
    let (moved, replaced) = pulled.await?;
    release(node, replaced).await;
    Ok(moved)
}

fn remote(node: &Node, url: &str, store: &S3) -> Result<RemoteSnapshot, Error> {
    RemoteSnapshot::new(
        url,
        store,
        CredentialSource::from_env(),
        &node.home,
        &node.cache,
        node.progress.clone(),
    )
}
