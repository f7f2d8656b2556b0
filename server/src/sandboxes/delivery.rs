//! Keeps each running sandbox's supervisor supplied with the latest values of its client's secrets.

use std::convert::Infallible;
use std::time::Duration;

use futures_util::future::join_all;
use thawbox_api::Error;
use tokio::time::{sleep, timeout};

use super::managed::ManagedSandbox;
use super::running::RunningSandbox;
use super::tracker::Tracker;
use crate::error::ApiError;
use crate::secrets::Vault;

const TIMEOUT: Duration = Duration::from_secs(5);
const RETRY_DELAY: Duration = Duration::from_secs(5);

/// Does nothing if the supervisor has them already.
pub async fn deliver(vault: &Vault, sandbox: &ManagedSandbox, running: &RunningSandbox) -> Result<(), Error> {
    let mut delivered = running.secrets.lock().await;
    let Some(sealed) = sandbox.record().credentials.clone() else { return Ok(()) };
    let latest = vault.resolve(&sandbox.tenant, &vault.open_credentials(&sandbox.tenant, Some(&sealed)));
    // A call that fails may have had its effect.
    if delivered.take().as_ref() != Some(&latest) {
        let sent = timeout(TIMEOUT, running.client.set_client_secrets(latest.clone())).await;
        match sent.unwrap_or_else(|_| Err(Error::Unresponsive(sandbox.id.clone()))) {
            // Its next start brings them.
            Err(error) if crate::error::NotRunning::of(&error).is_some() => return Ok(()),
            sent => sent?,
        }
    }
    *delivered = Some(latest);
    Ok(())
}

/// For a sandbox that has begun to run, whoever has started it.
pub async fn keep_delivering(
    vault: &Vault,
    sandbox: &ManagedSandbox,
    running: &RunningSandbox,
) -> Infallible {
    let mut changes = vault.changes();
    loop {
        if let Err(error) = deliver(vault, sandbox, running).await {
            sandbox.log_failure(Err(error));
            sleep(RETRY_DELAY).await;
        } else {
            changes.changed().await.expect("the vault holds the sender");
        }
    }
}

/// Waits until all running sandboxes of `tenant` have the changes so far.
pub async fn deliver_all(tracker: &Tracker, tenant: &str) -> Result<(), ApiError> {
    tokio::try_join!(deliver_here(tracker, tenant), tracker.coordinator.deliver_secrets(tenant)).map(drop)
}

/// The same for those on this server.
pub async fn deliver_here(tracker: &Tracker, tenant: &str) -> Result<(), ApiError> {
    let sandboxes = tracker.registry.all();
    let deliveries = sandboxes.iter().filter(|sandbox| sandbox.tenant == tenant).map(async |sandbox| {
        match sandbox.running() {
            Some(running) => deliver(&tracker.vault, sandbox, &running).await.map_err(|_| sandbox.id.clone()),
            None => Ok(()),
        }
    });
    join_all(deliveries).await.into_iter().collect::<Result<(), _>>().map_err(|id| {
        let message =
            format!("the change is stored, but sandbox {id} does not answer, and gets it once it does");
        ApiError::new(axum::http::StatusCode::GATEWAY_TIMEOUT, message)
    })
}
