//! Forks.

use thawbox_api::{Config, Error};
use thawbox_state::{GcGuard, SnapshotMeta, SnapshotRecord};
use thawbox_supervisor::StartSource;

use crate::Client;

/// A save of a sandbox, from which forks can start until it is dropped.
pub struct ForkPoint {
    record: SnapshotRecord,
    _guard: GcGuard,
}

impl ForkPoint {
    /// Saves `sandbox`, which carries on. `settings` gives those of the forks.
    pub async fn new(
        sandbox: &Client,
        settings: impl FnOnce(&SnapshotMeta) -> Config,
    ) -> Result<Self, Error> {
        let guard = sandbox.node().gc().guard().await?;
        let mut record = sandbox.save_for_fork().await?;
        record.meta.config = settings(&record.meta);
        Ok(Self { record, _guard: guard })
    }

    /// What a fork starts from.
    pub fn source(&self) -> StartSource {
        StartSource::Fork(self.record.clone().into())
    }
}
