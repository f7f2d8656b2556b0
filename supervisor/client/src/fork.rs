//! Forks.

use thawbox_api::config::Accel;
use thawbox_api::{Config, Error};
use thawbox_state::{GcGuard, SnapshotMeta, SnapshotRecord};
use thawbox_supervisor::{Node, StartSource};
use thawbox_vmm_client::Snapshot;

use crate::Client;

/// A save of a sandbox, from which forks can start until [`Self::finish`].
pub struct ForkPoint {
    node: Node,
    record: SnapshotRecord,
    _guard: GcGuard,
}

impl ForkPoint {
    /// Saves `sandbox`, which carries on. `settings` gives those of the forks.
    pub async fn new(
        sandbox: &Client,
        settings: impl FnOnce(&SnapshotMeta) -> Config,
    ) -> Result<Self, Error> {
        let node = sandbox.node().clone();
        let guard = node.gc().guard().await?;
        let mut record = sandbox.save().await?;
        record.meta.config = settings(&record.meta);
        let Config { accel, memory_backend, .. } = record.meta.config;
        let snapshot = Snapshot::open(record.manifest.clone(), &node.home.blobs())?;
        // Once for all forks, which would otherwise each do it at the same time.
        snapshot.stage(&node.launcher(accel.unwrap_or(Accel::Kvm))?, memory_backend).await?;
        Ok(Self { node, record, _guard: guard })
    }

    /// What a fork starts from.
    pub fn source(&self) -> StartSource {
        StartSource::Fork(self.record.clone().into())
    }

    /// For when the forks have started.
    pub async fn finish(self) {
        self.node.unstage(&self.record.manifest).await;
    }
}
