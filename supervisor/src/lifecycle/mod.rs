//! The state machine of a running sandbox. It alone saves, pauses and ends the sandbox, and it owns the folder.
//!
//! ```text
//!            +-> Saving ---+
//! Running ---+-> Pausing --+--> Running, if the operation fails (or is a save)
//!            +-> Removing -+--> Ended(reason), to which a crash leads from any phase
//! ```
//!
//! Operations take turns in the order in which they were asked for. A client's removal with nothing to upload cuts
//! short those before it, wherever they wait for the guest. What follows the end is in `thawbox_state::LockedSandboxDir`.

mod guest;
mod operations;
#[cfg(test)]
mod tests;

use std::sync::Mutex;
use std::time::Duration;

pub use guest::{Guest, PauseRequest};
use operations::Abort;
use thawbox_api::config::OnExpiry;
use thawbox_api::error::ended_error;
use thawbox_api::{Cause, EndReason, Error};
use thawbox_protocol::lock;
use thawbox_state::{LockedSandboxDir, SnapshotMeta, SnapshotRecord};
use thawbox_vmm_client::SaveKind;
use tokio::sync::watch;

use crate::Node;

/// How soon a supervisor that has been told to end tries again, when it could neither pause nor remove its sandbox.
const RETRY_DELAY: Duration = Duration::from_secs(10);

#[derive(Clone, Debug, PartialEq)]
pub enum Phase {
    Running,
    Saving,
    Pausing,
    Removing,
    Ended(EndReason),
}

pub struct Lifecycle<G> {
    pub guest: G,
    id: String,
    node: Node,
    phase: watch::Sender<Phase>,
    /// `None` exactly when the phase is `Ended`.
    dir: Mutex<Option<LockedSandboxDir>>,
    /// Held for the length of an operation. It is granted in the order of asking.
    op_lock: tokio::sync::Mutex<()>,
    /// How many removals wait for that lock, and want its holder to give up.
    preemptors: watch::Sender<usize>,
    /// Whether the user has asked not to wait for uploads, so that a pause keeps the files instead.
    are_uploads_interrupted: watch::Sender<bool>,
}

/// Runs a closure when it is dropped.
struct OnDrop<F: FnMut()>(F);

impl<F: FnMut()> Drop for OnDrop<F> {
    fn drop(&mut self) {
        self.0();
    }
}

#[derive(Clone, Copy)]
enum Operation {
    Save(SaveKind),
    Checkpoint(Option<Duration>),
    Pause(Cause),
    PauseDisk,
    Remove(Cause),
}

impl<G: Guest> Lifecycle<G> {
    pub fn new(guest: G, node: Node, dir: LockedSandboxDir) -> Self {
        Self {
            guest,
            id: dir.dir.id.clone(),
            node,
            phase: watch::Sender::new(Phase::Running),
            dir: Mutex::new(Some(dir)),
            op_lock: tokio::sync::Mutex::default(),
            preemptors: watch::Sender::default(),
            are_uploads_interrupted: watch::Sender::default(),
        }
    }

    /// Saves the sandbox, which carries on. Its files are kept until it ends or is saved again.
    pub async fn save(&self, kind: SaveKind) -> Result<SnapshotRecord, Error> {
        Ok(self.run(Operation::Save(kind), &|| true).await?.expect("a save that succeeds has a record"))
    }

    /// Saves the sandbox as its last pause, with the time that it has `left`. It carries on.
    pub async fn checkpoint(&self, left: Option<Duration>) -> Result<(), Error> {
        self.run(Operation::Checkpoint(left), &|| true).await.map(drop)
    }

    /// Stores the sandbox and ends it. If that fails, it carries on.
    pub async fn pause(&self, cause: Cause) -> Result<(), Error> {
        self.run(Operation::Pause(cause), &|| true).await.map(drop)
    }

    /// As [`Self::pause`] at a client's request, without the memory.
    pub async fn pause_disk(&self) -> Result<(), Error> {
        self.run(Operation::PauseDisk, &|| true).await.map(drop)
    }

    /// Uploads the unsent writes and removes the sandbox. If they cannot be uploaded, it is paused instead, and if
    /// that fails too, it carries on. A sandbox that is gone already is no error, but one that is paused is.
    pub async fn remove(&self, cause: Cause) -> Result<(), Error> {
        match self.run(Operation::Remove(cause), &|| true).await {
            Ok(_) | Err(Error::Stopped(..)) => Ok(()),
            Err(error) => Err(error),
        }
    }

    /// Pauses or removes the sandbox, if its lease `is_due` still when its turn comes.
    pub async fn expire(&self, action: OnExpiry, is_due: &(dyn Fn() -> bool + Sync)) -> Result<(), Error> {
        let cause = Cause::Expired;
        let operation =
            if action == OnExpiry::Pause { Operation::Pause(cause) } else { Operation::Remove(cause) };
        self.run(operation, is_due).await.map(drop)
    }

    /// For a supervisor that is about to go: tries until the sandbox has been paused or removed, by whomever.
    /// It fails only if files have not reached S3.
    pub async fn shut_down(&self, action: OnExpiry, cause: Cause) -> Result<(), Error> {
        loop {
            let result =
                if action == OnExpiry::Pause { self.pause(cause).await } else { self.remove(cause).await };
            let error = match (result, self.end_reason()) {
                (Err(error), None) => error,
                (Err(error @ (Error::Unsent(_) | Error::NotFlushed(_))), _) => return Err(error),
                _ => return Ok(()),
            };
            // The uploads were given up for a pause. That has failed, so they are the only way to keep the files.
            if self.are_uploads_interrupted.send_replace(false) {
                continue;
            }
            self.guest.alert(&error);
            tokio::select! {
                () = tokio::time::sleep(RETRY_DELAY) => {}
                () = self.uploads_interrupted() => {}
                _ = self.ended() => {}
            }
        }
    }

    /// Gives up the uploads that the sandbox's end waits for, which then pauses it. Returns whether writes may be unsent.
    pub fn interrupt_uploads(&self) -> bool {
        self.are_uploads_interrupted.send_replace(true);
        self.guest.may_have_unsent()
    }

    /// Ends the sandbox at once, because its VM has failed. It goes back to its last pause if it has one.
    pub fn crash(&self, reason: &str) {
        // An error says that it had ended before.
        let _ = self.end(|dir| {
            tracing::error!(reason, "the sandbox has crashed");
            if let Err(error) = dir.amend_last_pause(|meta| self.guest.update_last_pause(meta)) {
                tracing::error!(%error, "cannot bring the last pause up to date");
            }
            let rollback =
                dir.roll_back(reason).inspect_err(|error| tracing::error!(%error, "cannot roll back"));
            // The next process to look at the folder tries again.
            let rollback = rollback.unwrap_or_else(|_| Some(dir.dir.describe_rollback(reason)));
            Ok(rollback.map_or_else(|| EndReason::Crashed(reason.into()), EndReason::RolledBack))
        });
    }

    /// Removes the sandbox at once, without telling the guest.
    pub fn remove_now(&self, cause: Cause) -> Result<(), Error> {
        self.end(|dir| dir.forget_pauses().map(|()| EndReason::Removed(cause)))
    }

    /// Waits for the operations that have been asked for, and then changes the last pause, if there is one.
    pub async fn amend_last_pause(&self, change: impl FnOnce(&mut SnapshotMeta)) -> Result<(), Error> {
        let _lock = self.op_lock.lock().await;
        self.with_dir(|dir| dir.amend_last_pause(change))
    }

    /// Waits for the outcome of a pause or a removal that is under way. Unless that ends the sandbox, it calls
    /// `action` before another can begin.
    pub async fn when_staying<T>(&self, action: impl FnOnce() -> T) -> Result<T, Error> {
        let mut phases = self.phase.subscribe();
        match phases.wait_for(|phase| !matches!(phase, Phase::Pausing | Phase::Removing)).await.as_deref() {
            Ok(Phase::Ended(reason)) => Err(ended_error(&self.id, reason)),
            _ => Ok(action()),
        }
    }

    /// Keeps saves and pauses away while the result is held.
    pub async fn exclusive(&self) -> impl Send {
        self.op_lock.lock().await
    }

    pub fn end_reason(&self) -> Option<EndReason> {
        if let Phase::Ended(reason) = &*self.phase.borrow() { Some(reason.clone()) } else { None }
    }

    pub fn check_running(&self) -> Result<(), Error> {
        let Some(reason) = self.end_reason() else { return Ok(()) };
        Err(ended_error(&self.id, &reason))
    }

    pub async fn ended(&self) -> EndReason {
        let mut phases = self.phase.subscribe();
        loop {
            match self.end_reason() {
                Some(reason) => return reason,
                None => phases.changed().await.expect("the sender is this value's own"),
            }
        }
    }

    /// Waits for its turn, and then does `operation` if it `is_wanted`. It must not be cancelled.
    async fn run(
        &self,
        operation: Operation,
        is_wanted: &(dyn Fn() -> bool + Sync),
    ) -> Result<Option<SnapshotRecord>, Error> {
        let phase = match operation {
            Operation::Save(_) | Operation::Checkpoint(_) => Phase::Saving,
            Operation::Pause(_) | Operation::PauseDisk => Phase::Pausing,
            Operation::Remove(_) => Phase::Removing,
        };
        loop {
            let preempts = match operation {
                Operation::Remove(Cause::Discarded) => true,
                Operation::Remove(Cause::Requested) => !self.guest.may_have_unsent(),
                // What no client has asked for waits, so that a pause or a save that began in time goes through.
                _ => false,
            };
            let preempting = preempts.then(|| {
                self.preemptors.send_modify(|count| *count += 1);
                OnDrop(|| self.preemptors.send_modify(|count| *count -= 1))
            });
            let _lock = self.op_lock.lock().await;
            drop(preempting);
            if !self.change_phase(&Phase::Running, &phase, is_wanted) {
                return self.check_running().map(|()| None);
            }
            let _back = OnDrop(|| _ = self.change_phase(&phase, &Phase::Running, &|| true));
            let outcome = match operation {
                Operation::Save(kind) => self.do_save(kind).await.map(Some),
                Operation::Checkpoint(left) => self.do_checkpoint(left).await.map(|()| None),
                Operation::Pause(cause) => self.do_pause(cause, false).await.map(|()| None),
                Operation::PauseDisk => self.do_pause(Cause::Requested, true).await.map(|()| None),
                Operation::Remove(cause) => self.do_remove(cause).await.map(|()| None),
            };
            match outcome {
                Ok(record) => return Ok(record),
                // The lock is next granted after the removal has had it.
                Err(Abort::Preempted) => {}
                Err(Abort::Failed(error @ (Error::Unsent(_) | Error::NotFlushed(_)))) => return Err(error),
                Err(Abort::Failed(error)) => return self.check_running().and(Err(error)),
            }
        }
    }

    fn change_phase(&self, from: &Phase, to: &Phase, is_wanted: &(dyn Fn() -> bool + Sync)) -> bool {
        self.phase.send_if_modified(|phase| {
            let changes = phase == from && is_wanted();
            if changes {
                tracing::debug!(?from, ?to, "phase");
                *phase = to.clone();
            }
            changes
        })
    }

    async fn uploads_interrupted(&self) {
        // The sender is this value's own.
        let _ = self.are_uploads_interrupted.subscribe().wait_for(|are_interrupted| *are_interrupted).await;
    }

    fn with_dir(&self, change: impl FnOnce(&LockedSandboxDir) -> Result<(), Error>) -> Result<(), Error> {
        lock(&self.dir).as_ref().map_or_else(|| self.check_running(), change)
    }

    /// The only way to `Ended`. If `commit` succeeds with the folder, the VM is stopped and the folder is given up.
    fn end(&self, commit: impl FnOnce(&LockedSandboxDir) -> Result<EndReason, Error>) -> Result<(), Error> {
        let mut slot = lock(&self.dir);
        let Some(dir) = slot.take() else { return self.check_running() };
        let reason = match commit(&dir) {
            Ok(reason) => reason,
            Err(error) => {
                *slot = Some(dir);
                return Err(error);
            }
        };
        self.guest.stop(&reason);
        if reason.is_paused() {
            dir.release();
        } else if let Err(error) = dir.remove(&reason.to_string()) {
            tracing::error!(%error, "cannot remove the sandbox's folder");
        }
        self.node.collect_garbage_soon();
        self.phase.send_replace(Phase::Ended(reason));
        Ok(())
    }
}
