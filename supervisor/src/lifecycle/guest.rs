//! The steps of which saves, pauses and removals are made.

use thawbox_api::{Cause, EndReason, Error};
use thawbox_state::{SnapshotMeta, SnapshotRecord};
use thawbox_vmm_client::SaveKind;
use tokio::sync::oneshot;

/// Why a sandbox is to be paused, which is stored with its VM.
pub struct PauseRequest {
    pub cause: Cause,
    /// The files that could not be uploaded to S3.
    pub unsent: Option<String>,
    /// Whether the sandbox was to be removed, and is kept for those files.
    pub replaces_removal: bool,
    /// Whether a client has asked that the memory is left out.
    pub is_disk_only: bool,
}

/// A running VM, as the lifecycle sees it. Tests stand in for one. No step waits for a hung guest for ever.
pub trait Guest: Send + Sync {
    /// Does what a save needs and the guest need not wait for. It can be cancelled.
    fn prepare_save(&self) -> impl Future<Output = Result<(), Error>> + Send;

    /// Stops the commands. It can be cancelled.
    fn freeze(&self) -> impl Future<Output = Result<(), Error>> + Send;

    /// Lets them run again. It can be cancelled.
    fn thaw(&self) -> impl Future<Output = Result<(), Error>> + Send;

    /// Whether it has stopped answering.
    fn is_hung(&self) -> bool;

    /// Whether it may hold writes that have not reached S3.
    fn may_have_unsent(&self) -> bool;

    /// Uploads those, or else lists the files that it could not. It can be cancelled.
    fn flush(&self) -> impl Future<Output = Result<(), String>> + Send;

    /// Raises an alert for each write that has lost to another writer's, and that no command has been told of.
    fn report_lost_writes(&self) -> impl Future<Output = ()> + Send;

    /// Stores the VM's layers. It drops `captured` once the commands may run again, which can be long before its end.
    fn save(
        &self,
        kind: SaveKind,
        captured: oneshot::Sender<()>,
    ) -> impl Future<Output = Result<SnapshotRecord, Error>> + Send;

    /// The same for a pause. If that succeeds, the VM stays stopped until [`Self::resume`].
    fn save_for_pause(
        &self,
        pause: PauseRequest,
    ) -> impl Future<Output = Result<SnapshotRecord, Error>> + Send;

    fn resume(&self) -> impl Future<Output = ()> + Send;

    /// Stops the VM ahead of its removal, so that nothing it does is missing from the audit log.
    fn halt(&self) -> impl Future<Output = ()> + Send;

    /// Kills the monitor and closes the audit log, without waiting.
    fn stop(&self, reason: &EndReason);

    /// Carries over to a last pause what going back to it must not undo.
    fn update_last_pause(&self, meta: &mut SnapshotMeta);

    /// Tells the operator that the sandbox could not be paused or removed.
    fn alert(&self, error: &Error);
}
