//! The ends that no client asks for at the time: a lease that runs out, and a command that a sandbox was for.

use std::convert::Infallible;
use std::sync::Arc;
use std::time::Duration;

use thawbox_protocol::agent::{Failure, FailureKind, Op, Reply};
use thawbox_protocol::message::asynchronous::receive;

use super::Supervisor;
use crate::control::Term;
use crate::{Error, OnExpiry};

/// How soon a lease that should have ended is looked at again: because a command runs, or a pause has failed.
const RECHECK: Duration = Duration::from_secs(1);
const RETRY_PAUSE: Duration = Duration::from_secs(60);
/// A guest may be too busy to answer for a while, but not for ever.
const MAX_SILENCES: u32 = 5;

impl Supervisor {
    pub(super) async fn enforce_lease(&self) -> Infallible {
        let mut silences = 0;
        loop {
            self.lease.due().await;
            silences = if self.lease.is_fixed() || self.review_commands().await { 0 } else { silences + 1 };
            if (1..MAX_SILENCES).contains(&silences) {
                self.lease.postpone(RECHECK);
            }
            if !self.lease.expire() {
                continue;
            }
            match self.config.on_expiry.unwrap_or(OnExpiry::Remove) {
                OnExpiry::Remove => {
                    // A pause that began in time goes through.
                    let _turn = self.saving.lock().await;
                    let _ = self.close("its lease ran out").await;
                }
                // A sandbox that was to be kept is not given up because the disk is full for now.
                OnExpiry::Pause => drop(self.pause().await),
            }
            self.lease.reprieve(RETRY_PAUSE);
        }
    }

    /// Says what is left of it.
    pub(super) async fn change_lease(&self, term: Term) -> Result<Option<Duration>, Error> {
        tokio::select! {
            () = self.lease.change(term) => {}
            _ = self.ended() => {}
        }
        self.check_running().map(|()| self.lease.remaining())
    }

    /// Counts the clients' commands as uses, up to their ends. Any others that the guest lists do not count.
    /// Returns whether it answered, if it had to.
    async fn review_commands(&self) -> bool {
        let open = self.commands().clone();
        if open.is_empty() {
            return true;
        }
        let Ok(Reply::Processes(listed)) = self.machine.ask(Op::List).await else { return false };
        for pid in open {
            match listed.iter().find(|command| command.pid == pid).map(|command| command.ended) {
                Some(None) => {
                    self.lease.note_use(Duration::ZERO);
                    self.lease.postpone(RECHECK);
                }
                ended => {
                    self.lease.note_use(ended.flatten().map_or(Duration::ZERO, |(_, ago)| ago));
                    self.commands().remove(&pid);
                }
            }
        }
        true
    }

    /// Ends the sandbox once the command `pid` has ended and no client is left.
    pub(super) fn remove_after(self: &Arc<Self>, pid: u32) {
        let supervisor = Arc::clone(self);
        self.purpose.get_or_init(|| pid);
        tokio::spawn(async move {
            if supervisor.wait_for(pid).await {
                supervisor.await_trail(pid).await;
                supervisor.lease.idle().await;
                let _ = supervisor.close("its command has ended").await;
            }
        });
    }

    /// `false` means that the command's end cannot be known, which leaves the sandbox to its lease.
    async fn wait_for(&self, pid: u32) -> bool {
        let without_output = Op::Observe { pid, offsets: [0; 2], limit: 0 };
        let Ok(mut guest) = self.machine.request(without_output).await else { return false };
        loop {
            match receive(&mut guest).await {
                Ok(Reply::Exited(_) | Reply::Failed(Failure { kind: FailureKind::NoSuchProcess, .. })) => {
                    return true;
                }
                Ok(Reply::Failed(_)) | Err(_) => return false,
                Ok(_) => {}
            }
        }
    }
}
