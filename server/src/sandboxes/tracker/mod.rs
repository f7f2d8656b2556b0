//! Follows the state of each sandbox, whoever changes it: a request, its lease, a crash or the command line.
//!
//! A running sandbox's supervisor reports its end. A paused one has no process, so its folder is read at each lookup.

#[cfg(test)]
mod tests;

use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::time::Duration;

use thawbox_api::{EndReason, Error};
use thawbox_client::Client;
use thawbox_protocol::lock;
use thawbox_state::Status;
use thawbox_supervisor::Node;
use tokio::time::{sleep, timeout};
use tracing::{error, info, warn};

use super::capacity::{Capacity, Full, Permit};
use super::coordinator::Coordinator;
use super::delivery::keep_delivering;
use super::managed::{ManagedSandbox, Permits, SandboxState};
use super::pause::{PauseInfo, PauseTimer};
use super::record::Key;
use super::registry::Registry;
use super::running::{RunningSandbox, SUPERVISOR_TIMEOUT};
use crate::error::ApiError;
use crate::metrics::Metrics;
use crate::secrets::Vault;

/// How soon a supervisor that could not be reached is tried again.
const RETRY_DELAY: Duration = Duration::from_secs(5);

pub struct Tracker {
    pub node: Node,
    pub registry: Registry,
    pub metrics: Arc<Metrics>,
    pub coordinator: Arc<dyn Coordinator>,
    pub vault: Arc<Vault>,
    pub running: Capacity,
    paused: Capacity,
}

impl Tracker {
    pub fn new(
        node: &Node,
        metrics: &Arc<Metrics>,
        coordinator: Arc<dyn Coordinator>,
        vault: Arc<Vault>,
        running: Capacity,
    ) -> Arc<Self> {
        Arc::new(Self {
            node: node.clone(),
            registry: Registry::default(),
            metrics: metrics.clone(),
            coordinator,
            vault,
            running,
            paused: Capacity::unlimited(),
        })
    }

    /// Does not check ownership: the caller must.
    pub fn get(self: &Arc<Self>, id: &str) -> Option<Arc<ManagedSandbox>> {
        let sandbox = self.registry.get(id)?;
        (!matches!(self.reconcile(&sandbox), SandboxState::Starting | SandboxState::Gone)).then_some(sandbox)
    }

    pub fn get_by_key(self: &Arc<Self>, tenant: &str, key: &Key) -> Option<Arc<ManagedSandbox>> {
        self.get(&self.registry.id_of_key(tenant, key)?)
    }

    /// Catches up with whatever has happened to a sandbox, and returns its state.
    pub fn reconcile(self: &Arc<Self>, sandbox: &Arc<ManagedSandbox>) -> SandboxState {
        let mut permits = lock(&sandbox.permits);
        match sandbox.state() {
            SandboxState::Paused(_) => self.read_folder(sandbox, &mut permits),
            SandboxState::Running(running) => {
                if let Some(reason) = running.client.end_reason() {
                    self.report_stop(sandbox, &reason);
                    self.read_folder(sandbox, &mut permits);
                }
            }
            // A start or an adoption is under way, and will set the state.
            SandboxState::Starting | SandboxState::Connecting | SandboxState::Gone => {}
        }
        sandbox.state()
    }

    /// Waits until a sandbox is running, paused or gone.
    pub async fn settled(self: &Arc<Self>, sandbox: &Arc<ManagedSandbox>) -> Result<SandboxState, Error> {
        let mut changes = sandbox.state.subscribe();
        let wait = async {
            loop {
                match self.reconcile(sandbox) {
                    SandboxState::Starting | SandboxState::Connecting => {
                        changes.changed().await.expect("the sandbox holds the sender");
                    }
                    state => return state,
                }
            }
        };
        timeout(SUPERVISOR_TIMEOUT, wait).await.map_err(|_| Error::Unresponsive(sandbox.id.clone()))
    }

    /// Ends a start or an adoption that has found no supervisor. The folder says what is left of the sandbox.
    pub fn set_from_folder(self: &Arc<Self>, sandbox: &Arc<ManagedSandbox>) {
        self.read_folder(sandbox, &mut lock(&sandbox.permits));
    }

    /// Begins an adoption. The caller must end it with [`Self::set_running`] or [`Self::set_from_folder`].
    pub fn set_connecting(&self, sandbox: &Arc<ManagedSandbox>) {
        self.set_state(sandbox, &mut lock(&sandbox.permits), SandboxState::Connecting);
    }

    /// As [`Self::set_connecting`], for a resume. Returns false if the sandbox has left this `pause` meanwhile.
    pub fn begin_resume(&self, sandbox: &Arc<ManagedSandbox>, pause: &PauseInfo, permit: Permit) -> bool {
        let mut permits = lock(&sandbox.permits);
        let is_paused = sandbox.pause().as_ref() == Some(pause);
        if is_paused {
            permits.running = Some(permit);
            self.set_state(sandbox, &mut permits, SandboxState::Connecting);
        }
        is_paused
    }

    /// Ends a start or an adoption, and watches the supervisor from now on.
    pub fn set_running(
        self: &Arc<Self>,
        sandbox: &Arc<ManagedSandbox>,
        client: Client,
    ) -> Arc<RunningSandbox> {
        let running = Arc::new(RunningSandbox::new(client.clone(), sandbox.dir.rollback()));
        self.set_state(sandbox, &mut lock(&sandbox.permits), SandboxState::Running(running.clone()));
        let metrics = self.metrics.clone();
        let counted = client.clone();
        tokio::spawn(async move { metrics.guests.follow(&counted).await });
        let tracker = self.clone();
        let sandbox = sandbox.clone();
        let watched = running.clone();
        tokio::spawn(async move {
            tokio::select! {
                _ = client.ended() => {}
                never = keep_delivering(&tracker.vault, &sandbox, &watched) => match never {},
            }
            tracker.reconcile(&sandbox);
        });
        running
    }

    /// Connects to the supervisor of a sandbox that is being adopted, however long that takes. If it has none any more,
    /// the adoption is over.
    pub async fn reach(self: &Arc<Self>, sandbox: &Arc<ManagedSandbox>) -> Option<Client> {
        loop {
            match Client::open(&self.node_for(&sandbox.id), &sandbox.id).await {
                Ok(client) => return Some(client),
                Err(Error::Paused(_) | Error::RolledBack(..) | Error::NotFound(..)) => {
                    self.set_from_folder(sandbox);
                    return None;
                }
                Err(error) => warn!(sandbox = sandbox.id, %error, "not_adopted"),
            }
            sleep(RETRY_DELAY).await;
        }
    }

    /// Gives a sandbox's `pause` another timer.
    pub fn set_timer(
        self: &Arc<Self>,
        sandbox: &Arc<ManagedSandbox>,
        pause: &PauseInfo,
        timer: PauseTimer,
    ) -> Result<(), Error> {
        let timer = PauseTimer { applies_to: Some(pause.stopped), ..timer };
        let stored = sandbox.update(|record| record.pause_timer = Some(timer));
        self.reconcile(sandbox);
        stored
    }

    /// A place among the tenant's paused sandboxes, of which it may have `most`.
    pub fn paused_permit(&self, tenant: &str, most: usize) -> Result<Permit, ApiError> {
        let here = most.saturating_sub(self.coordinator.paused_elsewhere(tenant));
        self.paused.take(tenant, Some(here), 0).map_err(|_: Full| too_many_paused(most))
    }

    /// How many of those places the tenant has.
    pub fn count_paused(&self, tenant: &str) -> usize {
        self.paused.count(tenant) + self.coordinator.paused_elsewhere(tenant)
    }

    /// A node whose notices name the sandbox that they are about.
    pub fn node_for(&self, id: &str) -> Node {
        let id = id.to_owned();
        self.node.clone().with_progress(move |notice| warn!(sandbox = id, text = notice, "notice"))
    }

    fn read_folder(self: &Arc<Self>, sandbox: &Arc<ManagedSandbox>, permits: &mut Permits) {
        let earlier = sandbox.pause();
        let state = match self.node.sandboxes().get(&sandbox.id) {
            Ok(None) => SandboxState::Gone,
            Ok(Some((dir, Status::Paused))) => {
                let pause = PauseInfo::read(&dir, sandbox.record().pause_timer);
                if pause.rollback != earlier.and_then(|earlier| earlier.rollback) {
                    note_rollback(sandbox, &pause);
                }
                SandboxState::Paused(pause)
            }
            // The command line has resumed it, or a start that was given up has succeeded after all.
            Ok(Some(_)) => SandboxState::Connecting,
            Err(error) => {
                sandbox.log_failure(Err(error));
                earlier.map_or(SandboxState::Connecting, SandboxState::Paused)
            }
        };
        let must_adopt = matches!(state, SandboxState::Connecting);
        self.set_state(sandbox, permits, state);
        if must_adopt {
            tokio::spawn(self.clone().adopt(sandbox.clone()));
        }
    }

    async fn adopt(self: Arc<Self>, sandbox: Arc<ManagedSandbox>) {
        if let Some(client) = self.reach(&sandbox).await {
            self.set_running(&sandbox, client);
            info!(sandbox = sandbox.id, tenant = sandbox.tenant, "adopted");
        }
    }

    /// The permits change first, so whoever sees the new state finds the old one's place free.
    fn set_state(&self, sandbox: &Arc<ManagedSandbox>, permits: &mut Permits, state: SandboxState) {
        let (runs, is_paused) = match state {
            SandboxState::Starting | SandboxState::Connecting => (true, permits.paused.is_some()),
            SandboxState::Running(_) => (true, sandbox.pauses_on_expiry),
            SandboxState::Paused(_) => (false, true),
            SandboxState::Gone => (false, false),
        };
        let keep = |permit: Option<Permit>, capacity: &Capacity| {
            permit.unwrap_or_else(|| capacity.force(&sandbox.tenant, sandbox.record().size.1))
        };
        permits.paused = is_paused.then(|| keep(permits.paused.take(), &self.paused));
        permits.running = runs.then(|| keep(permits.running.take(), &self.running));
        if let SandboxState::Running(_) = state {
            sandbox.has_run.store(true, Ordering::Relaxed);
        }
        sandbox.state.send_replace(state);
        self.registry.update(sandbox);
    }

    fn report_stop(&self, sandbox: &ManagedSandbox, reason: &EndReason) {
        if reason.is_crash() {
            self.metrics.note_stop("crashed");
            error!(sandbox = sandbox.id, tenant = sandbox.tenant, %reason, "crashed");
        } else {
            let outcome = if reason.is_paused() { "paused" } else { "removed" };
            self.metrics.note_stop(outcome);
            info!(sandbox = sandbox.id, tenant = sandbox.tenant, %reason, "{outcome}");
        }
    }
}

pub fn too_many_paused(most: usize) -> ApiError {
    ApiError::full(format!(
        "you may have at most {most} sandboxes that are paused, or will be at their timeout: remove some first"
    ))
}

fn note_rollback(sandbox: &ManagedSandbox, pause: &PauseInfo) {
    let Some(rollback) = &pause.rollback else { return };
    let ManagedSandbox { id, tenant, dir, commands, .. } = sandbox;
    error!(sandbox = id, tenant, paused_at = rollback.paused_at, reason = rollback.reason, "rolled_back");
    let running = dir.paused_record().map(|record| record.map(|record| record.meta.commands));
    sandbox.log_failure(running.map(|running| commands.roll_back(&running.unwrap_or_default())));
}
