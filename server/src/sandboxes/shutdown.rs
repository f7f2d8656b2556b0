//! The server's end. All sandboxes are stopped at once, so that none waits for another.

use std::sync::Arc;
use std::time::Duration;

use futures_util::future::join_all;
use thawbox_api::Cause;
use thawbox_client::Client;
use thawbox_state::{SandboxDir, Status};
use thawbox_supervisor::Node;
use tokio::time::timeout;

use super::managed::{ManagedSandbox, SandboxState};
use super::manager::SandboxManager;
use crate::error::Error;
use crate::settings::OnShutdown;

/// How long a sandbox may take to stop. After that, its supervisor carries on with the pause or the removal alone.
const TIMEOUT: Duration = Duration::from_secs(120);

/// Ends the starts and the pools, and does to every sandbox what `action` says.
pub async fn run(manager: &SandboxManager, action: OnShutdown) -> Result<(), Error> {
    manager.launcher.closing.cancel();
    let sandboxes = if action == OnShutdown::Keep { Vec::new() } else { manager.tracker.registry.all() };
    let stops = sandboxes.iter().map(|sandbox| in_time(&sandbox.id, stop(manager, sandbox, action)));
    let (stopped, emptied) = tokio::join!(join_all(stops), timeout(TIMEOUT, manager.launcher.pools.empty()));
    if emptied.is_err() {
        tracing::warn!(error = "a pooled guest has not stopped yet", "failure");
    }
    summarize(&stopped)
}

async fn stop(
    manager: &SandboxManager,
    sandbox: &Arc<ManagedSandbox>,
    action: OnShutdown,
) -> Result<(), thawbox_api::Error> {
    let SandboxState::Running(running) = manager.tracker.settled(sandbox).await? else { return Ok(()) };
    let stopped = if action == OnShutdown::Remove {
        unless_stopped(running.client.remove_running(Cause::ServerShutdown).await)
    } else {
        pause(&running.client, &sandbox.dir).await
    };
    manager.tracker.reconcile(sandbox);
    stopped
}

/// Pauses the sandboxes that a server has left running, as its shutdown would have.
pub async fn pause_left_running(node: &Node) -> Result<(), Error> {
    let mut dirs = node.sandboxes().list()?;
    dirs.retain(|(dir, status)| *status == Status::Supervised && dir.server_record().is_some());
    let pauses = dirs.iter().map(|(dir, _)| {
        in_time(&dir.id, async {
            match Client::open(node, &dir.id).await {
                Ok(client) => pause(&client, dir).await,
                Err(error) => unless_stopped(Err(error)),
            }
        })
    });
    summarize(&join_all(pauses).await)
}

/// If it fails, the sandbox runs on, or is paused with its unsent writes.
pub async fn pause(client: &Client, dir: &SandboxDir) -> Result<(), thawbox_api::Error> {
    unless_stopped(client.pause(Cause::ServerShutdown).await)?;
    if dir.has_unsent() {
        return Err(thawbox_api::Error::NotFlushed("they are kept in the paused sandbox".into()));
    }
    Ok(())
}

/// It is no failure if the sandbox's lease or a client has come first.
fn unless_stopped(result: Result<(), thawbox_api::Error>) -> Result<(), thawbox_api::Error> {
    use thawbox_api::Error::{NotFound, Paused, Stopped};

    match result {
        Err(Paused(_) | Stopped(..) | NotFound(..)) => Ok(()),
        result => result,
    }
}

/// Logs a failure, and says whether there was none.
async fn in_time(id: &str, stop: impl Future<Output = Result<(), thawbox_api::Error>>) -> bool {
    let error = match timeout(TIMEOUT, stop).await {
        Ok(Ok(())) => return true,
        Ok(Err(error)) => error.to_string(),
        Err(_) => format!("it has not stopped within {} s, and is left to its supervisor", TIMEOUT.as_secs()),
    };
    tracing::error!(sandbox = id, error, "failure");
    false
}

fn summarize(are_clean: &[bool]) -> Result<(), Error> {
    match are_clean.iter().filter(|is_clean| !**is_clean).count() {
        0 => Ok(()),
        failures => Err(Error::Unclean(failures)),
    }
}
