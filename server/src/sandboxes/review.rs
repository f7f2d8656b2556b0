//! What the server does each second. It costs the same however many sandboxes are paused.

use std::convert::Infallible;
use std::fs::File;
use std::io::{self, ErrorKind};
use std::path::PathBuf;
use std::sync::Arc;
use std::time::{Duration, SystemTime};

use thawbox_api::{Cause, Error};
use thawbox_state::Home;

use super::managed::{ManagedSandbox, SandboxState};
use super::manager::SandboxManager;
use crate::time::{self, UnixMillis};

const INTERVAL: Duration = Duration::from_secs(1);
/// How many paused sandboxes are looked at each time, in case the command line has resumed or removed them.
const FOLDERS_PER_REVIEW: usize = 32;

/// An empty file whose time says when a server last ran.
pub struct Heartbeat(PathBuf);

impl Heartbeat {
    pub fn new(home: &Home) -> Self {
        Self(home.path().join("server.heartbeat"))
    }

    /// It is 0 if no server has left one.
    pub fn last(&self) -> io::Result<UnixMillis> {
        match self.0.metadata() {
            Err(error) if error.kind() == ErrorKind::NotFound => Ok(0),
            file => Ok(time::unix_millis(file?.modified()?)),
        }
    }

    pub fn beat(&self) -> io::Result<()> {
        File::options().append(true).create(true).open(&self.0)?.set_modified(SystemTime::now())
    }
}

pub async fn run(manager: &Arc<SandboxManager>) -> Infallible {
    let tracker = &manager.tracker;
    let heartbeat = Heartbeat::new(&tracker.node.home);
    let mut last_id = String::new();
    loop {
        tokio::time::sleep(INTERVAL).await;
        if let Err(error) = heartbeat.beat() {
            tracing::warn!(%error, "no_heartbeat");
        }
        let batch = tracker.registry.paused_after(&last_id, FOLDERS_PER_REVIEW);
        last_id = batch.get(FOLDERS_PER_REVIEW - 1).map(|last| last.id.clone()).unwrap_or_default();
        for sandbox in &batch {
            tracker.reconcile(sandbox);
        }
        for sandbox in tracker.registry.expired(time::now()) {
            let is_slow = sandbox.dir.has_unsent();
            let removal = remove_if_expired(manager.clone(), sandbox);
            if is_slow {
                tokio::spawn(removal);
            } else {
                removal.await;
                tokio::task::yield_now().await;
            }
        }
    }
}

async fn remove_if_expired(manager: Arc<SandboxManager>, sandbox: Arc<ManagedSandbox>) {
    // Whoever holds it is resuming or removing the sandbox.
    let Ok(_lock) = sandbox.op_lock.try_lock() else { return };
    let tracker = &manager.tracker;
    let SandboxState::Paused(pause) = tracker.reconcile(&sandbox) else { return };
    if sandbox.expiry().is_none_or(|expiry| expiry > time::now()) {
        return;
    }
    let removed = manager.remove_paused(&sandbox, &pause, Cause::ExpiredWhilePaused).await;
    let state = tracker.reconcile(&sandbox);
    match removed {
        Ok(Ok(()) | Err(Error::NotPaused(_) | Error::NotFound(..))) => return,
        Ok(failed) => sandbox.log_failure(failed),
        Err(error) => sandbox.log_failure(Err(error)),
    }
    if let SandboxState::Paused(current) = state {
        sandbox.log_failure(tracker.set_timer(&sandbox, &current, pause.timer.next_retry(time::now())));
    }
}
