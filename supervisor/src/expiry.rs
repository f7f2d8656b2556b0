//! The ends that no client asks for at the time: a lease that runs out, and a command that a sandbox was for.

use std::convert::Infallible;
use std::sync::Arc;
use std::time::Duration;

use thawbox_api::Cause;
use thawbox_guest_protocol::agent::{Failure, FailureKind, Op, Reply};
use thawbox_protocol::message::asynchronous::receive;

use crate::instance::Instance;
use crate::lifecycle::{Guest, Lifecycle};

/// How soon a lease that should have ended is looked at again while a command runs.
const RECHECK: Duration = Duration::from_secs(1);
/// How soon a pause or a removal that has failed is tried again.
const RETRY_DELAY: Duration = Duration::from_secs(60);
/// After this many status checks in a row that the guest has missed, its commands stop extending the lease.
const MAX_MISSED_CHECKS: u32 = 5;

pub async fn enforce_lease(lifecycle: &Lifecycle<Instance>) -> Infallible {
    let Instance { agent, lease, spec, .. } = &lifecycle.guest;
    let mut missed = 0;
    loop {
        lease.due().await;
        // While its server is cut off, its client may have no way to extend it.
        if agent.vm.monitor.holds.fence.is_held() {
            lease.retry_after(RETRY_DELAY);
            continue;
        }
        missed = if lease.is_fixed() || review_commands(&lifecycle.guest).await { 0 } else { missed + 1 };
        if (1..MAX_MISSED_CHECKS).contains(&missed) {
            lease.postpone(RECHECK);
        }
        if !lease.is_due() {
            continue;
        }
        let expired = lifecycle.expire(spec.lease.on_expiry, &|| lease.is_due()).await;
        if lifecycle.end_reason().is_some() {
            return std::future::pending().await;
        }
        // A sandbox that was to be kept is not given up because the disk is full for now.
        if let Err(error) = expired {
            lifecycle.guest.alert(&error);
            lease.retry_after(RETRY_DELAY);
        }
    }
}

/// Counts the clients' commands as uses, up to their ends. Any others that the guest lists do not count.
/// Returns whether the guest answered, if it had to.
async fn review_commands(Instance { agent, commands, lease, .. }: &Instance) -> bool {
    let running = commands.running();
    if running.is_empty() {
        return true;
    }
    let Ok(Reply::Processes(listed)) = agent.vm.ask(Op::List).await else { return false };
    for pid in running {
        match listed.iter().find(|command| command.pid == pid).map(|command| command.ended) {
            Some(None) => {
                lease.note_use(Duration::ZERO);
                lease.postpone(RECHECK);
            }
            ended => {
                lease.note_use(ended.flatten().map_or(Duration::ZERO, |(_, ago)| ago));
                commands.note_ended(pid);
            }
        }
    }
    true
}

/// Removes the sandbox once the command `pid` has ended and no client is left.
pub fn remove_after(lifecycle: &Arc<Lifecycle<Instance>>, pid: u32) {
    let lifecycle = Arc::clone(lifecycle);
    lifecycle.guest.main_pid.get_or_init(|| pid);
    tokio::spawn(async move {
        let instance = &lifecycle.guest;
        if wait_for_exit(instance, pid).await {
            instance.commands.wait_for_record(pid).await;
            instance.lease.idle().await;
            if let Err(error) = lifecycle.remove(Cause::CommandEnded).await {
                tracing::warn!(%error, "the sandbox is not removed, though its command has ended");
            }
        }
    });
}

/// `false` means that the command's end cannot be known, which leaves the sandbox to its lease.
async fn wait_for_exit(instance: &Instance, pid: u32) -> bool {
    let without_output = Op::Observe { pid, offsets: [0; 2], limit: 0 };
    let Ok(mut guest) = instance.agent.vm.request(without_output).await else { return false };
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
