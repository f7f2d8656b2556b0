//! What a save, a pause and a removal do once it is their turn.

use std::time::Duration;

use thawbox_api::error::unsent_error;
use thawbox_api::{Cause, EndReason, Error};
use thawbox_state::{PauseMeta, SnapshotRecord};
use thawbox_vmm_client::SaveKind;
use tokio::sync::oneshot;

use super::{Guest, Lifecycle, PauseRequest};

/// Why an operation has not finished.
pub(super) enum Abort {
    Failed(Error),
    Preempted,
}

impl From<Error> for Abort {
    fn from(error: Error) -> Self {
        Self::Failed(error)
    }
}

impl<G: Guest> Lifecycle<G> {
    pub(super) async fn do_save(&self, kind: SaveKind) -> Result<SnapshotRecord, Abort> {
        self.unless_preempted(self.guest.prepare_save()).await??;
        let (captured, may_thaw) = oneshot::channel();
        let saved = async {
            // No command may run in a copy before that has been given its own identity.
            self.unless_preempted(self.guest.freeze()).await??;
            // No client has asked for a checkpoint, so it must not put a half-written file in S3.
            if kind != SaveKind::Checkpoint {
                self.flush().await?.map_err(Error::NotFlushed)?;
            }
            let _guard = self.node.gc().guard().await?;
            let record = self.guest.save(kind, captured).await?;
            self.with_dir(|dir| dir.set_base(&record))?;
            Ok::<_, Abort>(record)
        };
        let thawed = async {
            // It is dropped, and never sent. A save that fails earlier drops it too.
            let _ = may_thaw.await;
            self.thaw().await
        };
        let (saved, thawed) = tokio::join!(saved, thawed);
        let record = saved?;
        thawed?;
        Ok(record)
    }

    pub(super) async fn do_checkpoint(&self, left: Option<Duration>) -> Result<(), Abort> {
        let mut record = self.do_save(SaveKind::Checkpoint).await?;
        // Otherwise, removing a sandbox that has gone back to it would resume the guest, and upload half-written files.
        record.meta.has_unsent = Some(false);
        record.meta.pause = Some(PauseMeta {
            cause: Cause::Requested,
            lease_left_ms: left.map(|left| left.as_millis() as u64),
            replaces_removal: false,
            is_unfrozen: false,
            is_checkpoint: true,
        });
        let _guard = self.node.gc().guard().await?;
        self.with_dir(|dir| dir.set_checkpoint(&record))?;
        self.node.home.mark_garbage();
        Ok(())
    }

    pub(super) async fn do_pause(&self, cause: Cause, is_disk_only: bool) -> Result<(), Abort> {
        // It can be slow, so it comes before the commands are stopped.
        self.unless_preempted(self.guest.prepare_save()).await??;
        let unsent = self.freeze_and_flush().await?.err();
        let pause = PauseRequest { cause, unsent, replaces_removal: false, is_disk_only };
        self.store(pause, EndReason::Paused(cause)).await
    }

    pub(super) async fn do_remove(&self, cause: Cause) -> Result<(), Abort> {
        let must_upload = cause != Cause::Discarded && self.guest.may_have_unsent();
        let flushed = if must_upload { self.freeze_and_flush().await? } else { Ok(()) };
        let Err(files) = flushed else {
            self.guest.halt().await;
            // A VM that has been halted cannot carry on.
            return Ok(self.remove_now(cause).inspect_err(|error| self.crash(&error.to_string()))?);
        };
        if self.end_reason().is_some() {
            return Err(Error::NotFlushed(files).into());
        }
        let pause =
            PauseRequest { cause, unsent: Some(files.clone()), replaces_removal: true, is_disk_only: false };
        let pause_error = match self.store(pause, EndReason::Unsent(files.clone())).await {
            Ok(()) => None,
            Err(Abort::Failed(_)) if self.end_reason().is_some() => {
                return Err(Error::NotFlushed(files).into());
            }
            Err(Abort::Failed(error)) => Some(error.to_string()),
            Err(Abort::Preempted) => return Err(Abort::Preempted),
        };
        Err(unsent_error(&self.id, files, pause_error).into())
    }

    /// The rest of a pause, once the commands are frozen. If it fails, they run again.
    async fn store(&self, pause: PauseRequest, reason: EndReason) -> Result<(), Abort> {
        let stored = async {
            if pause.replaces_removal {
                self.unless_preempted(self.guest.prepare_save()).await??;
            }
            let guard = self.node.gc().guard().await?;
            let is_hung = self.guest.is_hung();
            let record = self.guest.save_for_pause(pause).await?;
            let ended = self.end(move |dir| {
                if is_hung {
                    dir.amend_last_pause(|meta| self.guest.update_last_pause(meta))?;
                }
                dir.set_base(&record).and_then(|()| dir.set_paused(&record, is_hung))?;
                drop(guard);
                Ok(reason)
            });
            if ended.is_err() {
                self.guest.resume().await;
            }
            Ok(ended?)
        };
        let stored = stored.await;
        if stored.is_err()
            && let Err(error) = self.thaw().await
        {
            tracing::warn!(%error, "cannot thaw the commands after a failed pause");
        }
        stored
    }

    /// Stops the commands, so that they write no more, and uploads what they have written. The inner error lists
    /// the files that could not be uploaded.
    async fn freeze_and_flush(&self) -> Result<Result<(), String>, Abort> {
        tokio::select! {
            biased;
            frozen = self.unless_preempted(self.guest.freeze()) => if let Err(error) = frozen? {
                // A guest cannot refuse to be paused or removed.
                tracing::warn!(%error, "going on without freezing the commands");
            },
            () = self.uploads_interrupted() => {}
        }
        let flushed = self.flush().await?;
        if flushed.is_ok() {
            self.unless_preempted(self.guest.report_lost_writes()).await?;
        }
        Ok(flushed)
    }

    async fn flush(&self) -> Result<Result<(), String>, Abort> {
        if !self.guest.may_have_unsent() {
            return Ok(Ok(()));
        }
        tokio::select! {
            flushed = self.unless_preempted(self.guest.flush()) => flushed,
            () = self.uploads_interrupted() => Ok(Err("their upload was interrupted".into())),
        }
    }

    /// A guest that is about to be removed stays frozen.
    async fn thaw(&self) -> Result<(), Error> {
        self.unless_preempted(self.guest.thaw()).await.unwrap_or(Ok(()))
    }

    async fn unless_preempted<T>(&self, work: impl Future<Output = T>) -> Result<T, Abort> {
        let mut preemptors = self.preemptors.subscribe();
        tokio::select! {
            biased;
            _ = async { preemptors.wait_for(|count| *count > 0).await.is_ok() } => Err(Abort::Preempted),
            done = work => Ok(done),
        }
    }
}
