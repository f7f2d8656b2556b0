//! What a request can do to a sandbox that exists. Its supervisor puts the operations in order.

use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::time::Duration;

use serde_json::Value;
use thawbox_api::control::LeaseChange;
use thawbox_api::{Cause, EndReason, Error};
use thawbox_client::fork::ForkPoint;
use thawbox_client::removal::{self, Removed};
use thawbox_client::snapshots::{self, Contents, Visibility};
use thawbox_protocol::lock;
use thawbox_state::SnapshotMeta;
use thawbox_supervisor::Node;

use super::capacity::Capacity;
use super::coordinator::Coordinator;
use super::delivery::deliver;
use super::launcher::Launcher;
use super::listing::Listing;
use super::managed::{ManagedSandbox, SandboxState};
use super::pause::{PauseInfo, PauseTimer};
use super::running::RunningSandbox;
use super::saves::{PendingSaves, SavePermit};
use super::tracker::Tracker;
use crate::error::{ApiError, NotRunning};
use crate::metrics::Metrics;
use crate::secrets::{Credentials, Vault};
use crate::settings::Settings;
use crate::tenants::{NetworkRules, SandboxRequest, Tenants, untagged};
use crate::time;
use crate::volumes::Volumes;

pub struct SandboxManager {
    pub tracker: Arc<Tracker>,
    pub launcher: Launcher,
    pub tenants: Arc<Tenants>,
    saves: PendingSaves,
}

/// When a paused sandbox is resumed for a request.
#[derive(Clone, Copy)]
pub enum Resume {
    /// If its client has asked for that, or does not know that it is paused. Never after a rollback.
    OnUse,
    /// In any case, and for at least so many seconds. The caller must tell its client of a rollback.
    Always(Option<u64>),
}

impl SandboxManager {
    pub fn new(
        node: &Node,
        tenants: &Arc<Tenants>,
        metrics: &Arc<Metrics>,
        coordinator: Arc<dyn Coordinator>,
        vault: Arc<Vault>,
        volumes: &Arc<Volumes>,
        settings: &Settings,
    ) -> Result<Self, crate::error::Error> {
        let capacity = Capacity::new(settings.max_sandboxes(), settings.max_memory());
        let tracker = Tracker::new(node, metrics, coordinator, vault, capacity);
        let launcher = Launcher::new(&tracker, tenants, volumes, settings)?;
        Ok(Self { tracker, launcher, tenants: tenants.clone(), saves: PendingSaves::default() })
    }

    /// Counts as a use, and resumes the sandbox if need be. It must not be cancelled.
    pub async fn wake(
        &self,
        sandbox: &Arc<ManagedSandbox>,
        resume: Resume,
    ) -> Result<Arc<RunningSandbox>, ApiError> {
        Ok(self.wake_and_tell(sandbox, resume).await?.0)
    }

    /// Also says whether it had to be resumed.
    async fn wake_and_tell(
        &self,
        sandbox: &Arc<ManagedSandbox>,
        resume: Resume,
    ) -> Result<(Arc<RunningSandbox>, bool), ApiError> {
        loop {
            let (pause, timeout) = match (self.tracker.settled(sandbox).await?, resume) {
                (SandboxState::Running(running), _) => match running.change_lease(LeaseChange::Use).await {
                    Ok(()) => return Ok((running, false)),
                    Err(error) if NotRunning::of(&error).is_some() => {
                        running.client.ended().await;
                        continue;
                    }
                    Err(error) => return Err(error.into()),
                },
                (SandboxState::Paused(pause), Resume::Always(timeout)) => (pause, timeout),
                (SandboxState::Paused(pause), Resume::OnUse) if wakes_on_use(sandbox, &pause) => {
                    (pause, None)
                }
                _ => return Err(sandbox.not_running()),
            };
            let _lock = sandbox.op_lock.lock().await;
            let request = sandbox.record().request.clone();
            if let Some(running) = self.launcher.resume(sandbox, &pause, &request, timeout).await? {
                return Ok((running, true));
            }
        }
    }

    /// Resumes it if need be, and says whether that was so. It lasts at least `timeout` seconds from now.
    pub async fn connect(
        &self,
        sandbox: &Arc<ManagedSandbox>,
        timeout: Option<u64>,
    ) -> Result<bool, ApiError> {
        // A sandbox that was resumed with no time left would end at once.
        let timeout = timeout.filter(|seconds| *seconds > 0);
        self.tenants.check_timeout(&sandbox.tenant, timeout.unwrap_or(0))?;
        let (running, was_paused) = self.wake_and_tell(sandbox, Resume::Always(timeout)).await?;
        let has_got_timeout = was_paused && sandbox.record().timeout.is_some();
        if let Some(seconds) = timeout.filter(|_| !has_got_timeout) {
            running.change_lease(LeaseChange::AtLeast(Duration::from_secs(seconds))).await?;
            sandbox.note_change();
        }
        Ok(was_paused)
    }

    /// It ends this many seconds from now, whatever it is doing then.
    pub async fn set_timeout(&self, sandbox: &Arc<ManagedSandbox>, seconds: u64) -> Result<(), ApiError> {
        self.tenants.check_timeout(&sandbox.tenant, seconds)?;
        let running = self.wake(sandbox, Resume::OnUse).await?;
        sandbox.update(|record| record.timeout = Some(seconds))?;
        match running.change_lease(LeaseChange::Fixed(Duration::from_secs(seconds))).await {
            Err(error) if seconds == 0 && NotRunning::of(&error).is_some() => Ok(()),
            changed => Ok(changed.inspect(|()| sandbox.note_change())?),
        }
    }

    pub async fn set_retention(
        &self,
        sandbox: &Arc<ManagedSandbox>,
        seconds: Option<u64>,
    ) -> Result<(), ApiError> {
        let stored = sandbox.update(|record| record.retention = seconds);
        self.tracker.reconcile(sandbox);
        stored?;
        self.tracker.coordinator.commit(sandbox).await
    }

    pub async fn set_network(
        &self,
        sandbox: &Arc<ManagedSandbox>,
        rules: NetworkRules,
    ) -> Result<(), ApiError> {
        self.tenants.check_network(&sandbox.tenant, &rules)?;
        let running = self.wake(sandbox, Resume::OnUse).await?;
        let op_lock = sandbox.op_lock.lock().await;
        if running.is_cut_off.load(Ordering::SeqCst) {
            return Err(ApiError::conflict(
                "the server's network settings have changed: pause the sandbox and connect to it",
            ));
        }
        running.client.set_narrow(rules.narrow()).await?;
        sandbox.update(|record| record.request.network = rules)?;
        drop(op_lock);
        self.tracker.coordinator.commit(sandbox).await
    }

    /// Changes what is added to its requests. The caller has checked the new parts.
    pub async fn change_credentials(
        &self,
        sandbox: &ManagedSandbox,
        change: impl FnOnce(&mut Credentials),
    ) -> Result<(), ApiError> {
        let vault = &self.tracker.vault;
        let op_lock = sandbox.op_lock.lock().await;
        let old = vault.open_credentials(&sandbox.tenant, sandbox.record().credentials.as_ref());
        let mut new = old.clone();
        change(&mut new);
        let is_changed = new != old;
        if is_changed {
            let sealed = vault.seal_credentials(&sandbox.tenant, &new)?;
            sandbox.update(|record| record.credentials = Some(sealed))?;
        }
        drop(op_lock);
        // Also if they are the same, since the request may be the repetition of one that has failed here.
        if let Some(running) = sandbox.running() {
            deliver(vault, sandbox, &running).await?;
        }
        if is_changed { self.tracker.coordinator.commit(sandbox).await } else { Ok(()) }
    }

    /// The id of one of the tenant's sandboxes, on any server, that mounts the volume `name`.
    pub async fn user_of_volume(&self, tenant: &str, name: &str) -> Result<Option<String>, ApiError> {
        let tracker = &self.tracker;
        let others = tracker.coordinator.list_others(tenant, &Listing::all()).await?;
        let has_it = |view: &&Value| {
            view["volumeMounts"].as_array().into_iter().flatten().any(|mount| mount["name"] == name)
        };
        let elsewhere =
            others.iter().map(|(_, view)| view).find(has_it).and_then(|view| view["sandboxID"].as_str());
        let here = tracker.registry.all().into_iter().find(|sandbox| {
            let mounts = sandbox.tenant == tenant
                && sandbox.record().request.volumes.iter().any(|mount| mount.name == name);
            mounts && !matches!(tracker.reconcile(sandbox), SandboxState::Gone)
        });
        Ok(here.map(|sandbox| sandbox.id.clone()).or(elsewhere.map(str::to_owned)))
    }

    /// Saves it under a name of its tenant's, in the place of any snapshot that has that name.
    pub async fn save(
        &self,
        sandbox: &Arc<ManagedSandbox>,
        name: &str,
        contents: Contents,
    ) -> Result<(), ApiError> {
        let (stored, _permit) = self.reserve_name(&sandbox.tenant, name)?;
        let running = self.wake(sandbox, Resume::OnUse).await?;
        snapshots::save(&running.client, &stored, true, Visibility::Private, contents).await?;
        self.tracker.coordinator.publish(&[stored]).await
    }

    /// The name to store a tenant's snapshot under, and its place under the tenant's ceiling.
    pub fn reserve_name(&self, tenant: &str, name: &str) -> Result<(String, SavePermit<'_>), ApiError> {
        let templates = self.tenants.templates(tenant);
        let stored = templates.name_for_save(name)?;
        let most = self.tenants.ceiling(tenant).snapshots();
        let names = || Ok(templates.all_own()?.into_iter().map(|(name, _)| name).collect());
        Ok((stored, self.saves.begin(tenant, untagged(name), most, names)?))
    }

    /// Starts `count` copies, each of which can fail by itself. A paused sandbox stays so.
    pub async fn fork(
        &self,
        sandbox: &Arc<ManagedSandbox>,
        count: usize,
        timeout: Option<u64>,
    ) -> Result<Vec<Result<Arc<ManagedSandbox>, ApiError>>, ApiError> {
        loop {
            let state = self.tracker.settled(sandbox).await?;
            if let SandboxState::Gone = state {
                return Err(sandbox.not_running());
            }
            let plan = self.launcher.plan_forks(sandbox, count, timeout)?;
            let settings = |meta: &SnapshotMeta| plan.settings(meta);
            let point = match &state {
                SandboxState::Running(running) => match running.change_lease(LeaseChange::Use).await {
                    Ok(()) => ForkPoint::new(&running.client, settings).await.map(Some),
                    Err(error) => Err(error),
                },
                _ => ForkPoint::of_pause(&self.tracker.node, &sandbox.id, settings).await,
            };
            match (point, state) {
                (Ok(Some(point)), _) => return Ok(self.launcher.fork(plan, point).await),
                // Somebody has resumed, removed or paused it just now.
                (Ok(None), _) => {}
                (Err(error), SandboxState::Running(running)) if NotRunning::of(&error).is_some() => {
                    running.client.ended().await;
                }
                // Its client does not know that it is paused, and a running sandbox would try to upload those files.
                (Err(Error::NotFlushed(_)), SandboxState::Paused(pause)) if pause.timer.is_forced => {
                    drop(plan);
                    self.wake(sandbox, Resume::OnUse).await?;
                }
                (Err(Error::NotFlushed(_)), SandboxState::Paused(_)) => {
                    return Err(ApiError::conflict(
                        "the sandbox is paused with files that have not reached S3; connect to it first",
                    ));
                }
                (Err(error), _) => return Err(error.into()),
            }
        }
    }

    pub async fn pause(&self, sandbox: &Arc<ManagedSandbox>, contents: Contents) -> Result<(), ApiError> {
        let paused = self.pause_here(sandbox, contents).await;
        // A client takes "paused already" for a success too.
        if sandbox.pause().is_some() {
            self.tracker.coordinator.commit(sandbox).await?;
        }
        paused
    }

    async fn pause_here(&self, sandbox: &Arc<ManagedSandbox>, contents: Contents) -> Result<(), ApiError> {
        let running = match self.tracker.settled(sandbox).await? {
            SandboxState::Running(running) => running,
            SandboxState::Paused(pause) if pause.timer.is_forced && contents == Contents::Disk => {
                self.wake(sandbox, Resume::OnUse).await?
            }
            SandboxState::Paused(pause) if pause.timer.is_forced => {
                return Ok(self.tracker.set_timer(sandbox, &pause, PauseTimer::kept(time::now()))?);
            }
            SandboxState::Paused(PauseInfo { rollback: None, .. }) => {
                return Err(ApiError::conflict("the sandbox is paused already"));
            }
            _ => return Err(sandbox.not_running()),
        };
        {
            let mut permits = lock(&sandbox.permits);
            if permits.paused.is_none() {
                let most = self.tenants.max_paused(&sandbox.tenant);
                permits.paused = Some(self.tracker.paused_permit(&sandbox.tenant, most)?);
            }
        }
        let paused = match contents {
            Contents::Whole => running.client.pause(Cause::Requested).await,
            Contents::Disk => running.client.pause_disk().await,
        };
        self.tracker.reconcile(sandbox);
        match paused {
            Ok(()) => Ok(()),
            // Its lease or a shutdown has paused it meanwhile. The client counts on it being kept.
            Err(Error::Paused(_)) => match sandbox.pause().filter(|pause| pause.timer.is_forced) {
                Some(pause) => Ok(self.tracker.set_timer(sandbox, &pause, PauseTimer::kept(time::now()))?),
                None => Ok(()),
            },
            Err(error) => {
                let mut permits = lock(&sandbox.permits);
                if sandbox.running().is_some() && !sandbox.pauses_on_expiry {
                    permits.paused = None;
                }
                Err(error.into())
            }
        }
    }

    /// Unless `cause` is [`Cause::Discarded`], a sandbox whose writes to S3 mounts cannot be uploaded is paused and kept.
    pub async fn remove(&self, sandbox: &Arc<ManagedSandbox>, cause: Cause) -> Result<(), ApiError> {
        loop {
            let removed = match self.tracker.reconcile(sandbox) {
                SandboxState::Gone => return self.tracker.coordinator.commit(sandbox).await,
                // It takes no lock, so that it can cut short whatever waits for a hung guest.
                SandboxState::Running(running) => running.client.remove_running(cause).await,
                SandboxState::Paused(pause) => {
                    let _lock = sandbox.op_lock.lock().await;
                    self.remove_paused(sandbox, &pause, cause).await?
                }
                SandboxState::Starting | SandboxState::Connecting => {
                    let removed = removal::remove(&self.tracker.node, &sandbox.id, cause).await;
                    if matches!(removed, Ok(()) | Err(Error::NotFound(..))) {
                        self.tracker.settled(sandbox).await?;
                    }
                    removed
                }
            };
            match removed {
                // Somebody else has come first, and the next round sees what is left to do.
                Ok(()) | Err(Error::Paused(_) | Error::RolledBack(..) | Error::NotPaused(_)) => {}
                Err(Error::Stopped(..) | Error::NotFound(..)) => {}
                Err(Error::Unsent(unsent)) if cause == Cause::Discarded && unsent.pause_error.is_none() => {}
                Err(error) => {
                    self.tracker.reconcile(sandbox);
                    return Err(error.into());
                }
            }
        }
    }

    /// Forgets a paused sandbox that lives on elsewhere.
    pub async fn evict(&self, sandbox: &Arc<ManagedSandbox>) -> Result<(), Error> {
        let _lock = sandbox.op_lock.lock().await;
        let node = &self.tracker.node;
        let evicted = node.sandboxes().lock_paused(&sandbox.id).and_then(|locked| locked.delete_folder());
        self.tracker.reconcile(sandbox);
        node.collect_garbage_soon();
        evicted
    }

    /// One attempt, for a caller that holds the `op_lock`. The outer error says that it could not be resumed to upload
    /// its unsent writes.
    pub(super) async fn remove_paused(
        &self,
        sandbox: &Arc<ManagedSandbox>,
        pause: &PauseInfo,
        cause: Cause,
    ) -> Result<Result<(), Error>, ApiError> {
        match removal::remove_paused(&self.tracker.node, &sandbox.id, cause) {
            Ok(Removed::Yes) => {
                let reason = EndReason::Removed(cause);
                tracing::info!(sandbox = sandbox.id, tenant = sandbox.tenant, %reason, "removed");
                Ok(Ok(()))
            }
            Ok(Removed::HasUnsent) => {
                // Its time is over, so it gets no network.
                let network = NetworkRules { internet: Some(false), ..NetworkRules::default() };
                let request = SandboxRequest { network, ..sandbox.record().request.clone() };
                match self.launcher.resume(sandbox, pause, &request, None).await? {
                    Some(running) => Ok(running.client.remove_running(cause).await),
                    None => Ok(Err(Error::NotPaused(sandbox.id.clone()))),
                }
            }
            Err(error) => Ok(Err(error)),
        }
    }
}

fn wakes_on_use(sandbox: &ManagedSandbox, pause: &PauseInfo) -> bool {
    pause.rollback.is_none() && (pause.timer.is_forced || sandbox.record().resumes_itself)
}
