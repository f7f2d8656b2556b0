//! Forks.

use thawbox_api::{Config, Error};
use thawbox_state::{GcGuard, SnapshotMeta, SnapshotRecord, Status};
use thawbox_supervisor::{Node, StartSource};

use crate::Client;

/// A save or a pause of a sandbox, from which forks can start until it is dropped.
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
        Ok(Self::of_record(guard, sandbox.save_for_fork().await?, settings))
    }

    /// The pause of the sandbox `id`, or `None` if that is not paused now. It changes nothing of the sandbox and does
    /// not lock it, so it can be resumed or removed meanwhile.
    pub async fn of_pause(
        node: &Node,
        id: &str,
        settings: impl FnOnce(&SnapshotMeta) -> Config,
    ) -> Result<Option<Self>, Error> {
        // The guard comes first, so the files of the record that is read next are still there.
        let guard = node.gc().guard().await?;
        let Some(mut record) = read_pause(node, id)? else { return Ok(None) };
        record.meta = SnapshotMeta { remove_after: None, has_unsent: None, pause: None, ..record.meta };
        Ok(Some(Self::of_record(guard, record, settings)))
    }

    fn of_record(
        guard: GcGuard,
        mut record: SnapshotRecord,
        settings: impl FnOnce(&SnapshotMeta) -> Config,
    ) -> Self {
        record.meta.config = settings(&record.meta);
        Self { record, _guard: guard }
    }

    /// What a fork starts from.
    pub fn source(&self) -> StartSource {
        StartSource::Fork(self.record.clone().into())
    }
}

/// Fails if the sandbox is paused in a state in which a running one could not be forked either.
fn read_pause(node: &Node, id: &str) -> Result<Option<SnapshotRecord>, Error> {
    let dir = node.sandboxes().dir(id);
    let Some(record) = dir.paused_record()? else { return Ok(None) };
    // Only the pause of a guest that hangs keeps the one before it.
    let has_hung = dir.has_last_pause() || record.meta.pause.is_some_and(|pause| pause.is_unfrozen);
    let is_paused = matches!(node.sandboxes().get(id)?, Some((_, Status::Paused)));
    let rollback = dir.rollback();
    // A resume or a removal may have changed the folder between those looks.
    if !is_paused || dir.paused_record()?.as_ref() != Some(&record) {
        return Ok(None);
    }
    if let Some(rollback) = rollback {
        return Err(Error::RolledBack(id.into(), rollback));
    }
    if has_hung {
        return Err(Error::Invalid(format!(
            "sandbox {id} cannot be forked, because its guest had hung when it was paused: resume it first"
        )));
    }
    if record.meta.may_have_unsent() {
        return Err(Error::NotFlushed(format!(
            "sandbox {id} was paused before they could be uploaded, so it cannot be forked until it is resumed"
        )));
    }
    Ok(Some(record))
}
