//! Creates, forks and resumes sandboxes.
//!
//! A sandbox is registered before its supervisor is started, and the supervisor gets its record and its timeout with
//! the request to start. So neither a shutdown nor the server's death can leave one that no server knows.

use std::sync::Arc;
use std::time::{Duration, Instant};

use futures_util::future::join_all;
use thawbox_api::config::OnExpiry;
use thawbox_api::id::new_id;
use thawbox_api::{Config, Error, SandboxSpec};
use thawbox_client::fork::ForkPoint;
use thawbox_client::{Client, spawn};
use thawbox_state::SnapshotMeta;
use thawbox_supervisor::{StartOptions, StartSource};
use tokio_util::sync::CancellationToken;

use super::capacity::{Full, Permit};
use super::managed::{ManagedSandbox, Permits};
use super::pause::PauseInfo;
use super::pool::Pools;
use super::record::{FORMAT, ServerRecord};
use super::running::RunningSandbox;
use super::tokens;
use super::tracker::{Tracker, too_many_paused};
use crate::error::ApiError;
use crate::settings::{OnShutdown, Settings};
use crate::tenants::{SandboxRequest, Tenants};
use crate::time;
use crate::volumes::Volumes;

/// The least that a sandbox with a timeout gets when a request resumes it.
const RESUMED_TIMEOUT_SECONDS: u64 = 300;
/// The `source` of a start from a pool.
const POOL: &str = "pool";

pub struct Launcher {
    pub pools: Pools,
    /// From then on, nothing is started or resumed.
    pub draining: CancellationToken,
    /// Ends the starts that are still under way.
    pub closing: CancellationToken,
    tracker: Arc<Tracker>,
    tenants: Arc<Tenants>,
    volumes: Arc<Volumes>,
    on_terminate: OnExpiry,
}

/// A start that has been granted.
pub struct Plan {
    record: ServerRecord,
    spec: SandboxSpec,
    permits: Permits,
}

/// Forks that have been granted.
pub struct ForkPlan {
    record: ServerRecord,
    spec: SandboxSpec,
    permits: Vec<Permits>,
    began: Instant,
}

impl ForkPlan {
    /// The settings of the forks of a sandbox that has been saved or paused with `meta`.
    pub fn settings(&self, meta: &SnapshotMeta) -> Config {
        meta.revised(self.spec.config().clone())
    }
}

impl Launcher {
    pub fn new(
        tracker: &Arc<Tracker>,
        tenants: &Arc<Tenants>,
        volumes: &Arc<Volumes>,
        settings: &Settings,
    ) -> Result<Self, crate::error::Error> {
        let removes = settings.on_shutdown() == OnShutdown::Remove;
        Ok(Self {
            pools: Pools::new(&tracker.node, tenants, settings)?,
            draining: CancellationToken::new(),
            closing: CancellationToken::new(),
            tracker: tracker.clone(),
            tenants: tenants.clone(),
            volumes: volumes.clone(),
            on_terminate: if removes { OnExpiry::Remove } else { OnExpiry::Pause },
        })
    }

    /// Makes all the checks that need no waiting, and takes the permits.
    pub fn plan(&self, record: ServerRecord) -> Result<Plan, ApiError> {
        let (spec, size) = self.tenants.grant(&record.tenant, &record.request)?;
        self.check_first_timeout(&record)?;
        let record = ServerRecord { size, ..record };
        Ok(Plan { permits: self.permits_for_new(&record)?, record, spec })
    }

    pub async fn create(
        &self,
        Plan { record, spec, permits }: Plan,
    ) -> Result<Arc<ManagedSandbox>, ApiError> {
        let began = Instant::now();
        // A start that is refused later has used up a guest.
        self.tracker.coordinator.check_ceiling(&record.tenant).await?;
        let pooled = self.pools.take(&record, &spec);
        let id = pooled.as_ref().map_or_else(new_id, |guest| Ok(guest.id().into()))?;
        let (sandbox, options) = self.register(&id, record, permits)?;
        let node = self.tracker.node_for(&id);
        let from_pool = pooled.is_some();
        match pooled {
            Some(guest) => self.launch(&sandbox, POOL, began, guest.assign(&node, spec, options)).await?,
            None => {
                let start = spawn::start(&node, id, StartSource::New(spec.into()), options);
                self.launch(&sandbox, "restore", began, start).await?
            }
        };
        self.pools.note_start(&sandbox.record(), from_pool, began.elapsed());
        Ok(sandbox)
    }

    /// As [`Self::plan`], for `count` copies. They can only read what the original can change.
    pub fn plan_forks(
        &self,
        original: &ManagedSandbox,
        count: usize,
        timeout: Option<u64>,
    ) -> Result<ForkPlan, ApiError> {
        let record = original.record().clone();
        let request = SandboxRequest { is_read_only: true, ..record.request };
        let record =
            ServerRecord { request, timeout, binding: None, pause_timer: None, replaced: None, ..record };
        self.check_first_timeout(&record)?;
        self.tenants.check_size(&record.tenant, record.size.0, record.size.1)?;
        let spec = self.tenants.spec(&record.tenant, &record.request)?;
        let permits = (0..count).map(|_| self.permits_for_new(&record)).collect::<Result<Vec<_>, _>>()?;
        Ok(ForkPlan { record, spec, permits, began: Instant::now() })
    }

    /// Each copy can fail by itself.
    pub async fn fork(
        &self,
        ForkPlan { record, spec: _, permits, began }: ForkPlan,
        point: ForkPoint,
    ) -> Vec<Result<Arc<ManagedSandbox>, ApiError>> {
        let starts =
            permits.into_iter().map(|permits| self.start_fork(&point, record.clone(), permits, began));
        join_all(starts).await
    }

    async fn start_fork(
        &self,
        point: &ForkPoint,
        record: ServerRecord,
        permits: Permits,
        began: Instant,
    ) -> Result<Arc<ManagedSandbox>, ApiError> {
        let id = new_id()?;
        let (sandbox, options) = self.register(&id, record, permits)?;
        let node = self.tracker.node_for(&id);
        self.launch(&sandbox, "fork", began, spawn::start(&node, id, point.source(), options)).await?;
        Ok(sandbox)
    }

    /// Resumes a sandbox from `pause` with this `request`, and for at least `timeout` seconds unless it has a lease.
    /// Returns `None` if it has left that pause meanwhile. The caller holds its `op_lock`.
    pub async fn resume(
        &self,
        sandbox: &Arc<ManagedSandbox>,
        pause: &PauseInfo,
        request: &SandboxRequest,
        timeout: Option<u64>,
    ) -> Result<Option<Arc<RunningSandbox>>, ApiError> {
        if sandbox.pause().as_ref() != Some(pause) {
            return Ok(None);
        }
        let spec = self.tenants.spec(&sandbox.tenant, request)?;
        let memory = sandbox.record().size.1;
        if !self.tracker.begin_resume(sandbox, pause, self.running_permit(&sandbox.tenant, memory)?) {
            return Ok(None);
        }
        self.finish_resume(sandbox, pause, spec, timeout).await.map(Some)
    }

    /// The rest of a resume, for a sandbox that is `Connecting`.
    pub async fn finish_resume(
        &self,
        sandbox: &Arc<ManagedSandbox>,
        pause: &PauseInfo,
        spec: SandboxSpec,
        timeout: Option<u64>,
    ) -> Result<Arc<RunningSandbox>, ApiError> {
        let timeout = self.resumed_timeout(&sandbox.record(), pause, timeout);
        let options = StartOptions { timeout, ..self.usual_options(&sandbox.record()) };
        let node = self.tracker.node_for(&sandbox.id);
        let start = async {
            let source = StartSource::Resume(Some(spec.into()));
            let client = spawn::start(&node, sandbox.id.clone(), source, options).await?;
            sandbox.log_failure(sandbox.update(|record| {
                record.started = time::now();
                record.pause_timer = None;
            }));
            Ok(client)
        };
        self.launch(sandbox, "resume", Instant::now(), start).await
    }

    fn register(
        &self,
        id: &str,
        record: ServerRecord,
        permits: Permits,
    ) -> Result<(Arc<ManagedSandbox>, StartOptions), Error> {
        let mut record = ServerRecord { format: FORMAT, started: time::now(), ..record };
        tokens::issue(&self.tenants, id, &mut record)?;
        let options = StartOptions {
            server_record: Some(record.encode()),
            timeout: record.timeout.map(Duration::from_secs),
            ..self.usual_options(&record)
        };
        let pauses = permits.paused.is_some();
        let sandbox = ManagedSandbox::new(self.tracker.node.sandboxes().dir(id), record, pauses, permits);
        self.tracker.registry.update(&sandbox);
        Ok((sandbox, options))
    }

    /// What holds for any start of the sandbox with this record.
    fn usual_options(&self, ServerRecord { tenant, credentials, .. }: &ServerRecord) -> StartOptions {
        let vault = &self.tracker.vault;
        StartOptions {
            client_secrets: vault.resolve(tenant, &vault.open_credentials(tenant, credentials.as_ref())),
            on_terminate: Some(self.on_terminate),
            ..StartOptions::default()
        }
    }

    /// Runs the `start` of a sandbox that is `Starting` or `Connecting`, and takes it out of that state.
    async fn launch(
        &self,
        sandbox: &Arc<ManagedSandbox>,
        source: &'static str,
        began: Instant,
        start: impl Future<Output = Result<Client, Error>>,
    ) -> Result<Arc<RunningSandbox>, ApiError> {
        let admitted = self.tracker.coordinator.admit(sandbox).await;
        admitted
            .and_then(|()| self.volumes.check_mounts(&sandbox.record().request.volumes))
            .inspect_err(|_| self.tracker.set_from_folder(sandbox))?;
        // A shutdown cancels before it lists the sandboxes, so it either finds this one, or keeps it from starting.
        let started = if self.closing.is_cancelled() {
            None
        } else if source == POOL {
            // It takes no time, so its supervisor might not notice a cancellation until the sandbox runs.
            Some(start.await)
        } else {
            self.closing.run_until_cancelled(start).await
        };
        let client = started.ok_or_else(ApiError::draining).and_then(|started| started.map_err(failed_start));
        let client = client.inspect_err(|_| self.tracker.set_from_folder(sandbox))?;
        self.tracker.metrics.note_start(source, began.elapsed());
        let ms = began.elapsed().as_millis() as u64;
        tracing::info!(sandbox = sandbox.id, tenant = sandbox.tenant, source, ms, "started");
        let running = self.tracker.set_running(sandbox, client);
        // A reload of the keys skips a sandbox that is starting.
        tokens::review(&self.tenants, sandbox);
        Ok(running)
    }

    fn check_first_timeout(&self, record: &ServerRecord) -> Result<(), ApiError> {
        match record.timeout {
            Some(0) => Err(ApiError::invalid("a timeout of 0 would end the new sandbox at once")),
            Some(seconds) => self.tenants.check_timeout(&record.tenant, seconds),
            None => Ok(()),
        }
    }

    fn resumed_timeout(
        &self,
        record: &ServerRecord,
        pause: &PauseInfo,
        wanted: Option<u64>,
    ) -> Option<Duration> {
        let usual = Duration::from_secs(record.timeout?.max(RESUMED_TIMEOUT_SECONDS));
        let due = pause.timer.due().filter(|_| pause.timer.is_forced);
        let left = due.map(|due| due.saturating_sub(time::now())).filter(|left| *left > 0);
        let timeout = wanted.map(Duration::from_secs).max(left.map(Duration::from_millis)).unwrap_or(usual);
        Some(timeout.min(self.tenants.ceiling(&record.tenant).timeout()))
    }

    pub fn running_permit(&self, tenant: &str, memory: u64) -> Result<Permit, ApiError> {
        if self.draining.is_cancelled() {
            return Err(ApiError::draining());
        }
        self.tracker.running.take(tenant, self.tenants.ceiling(tenant).sandboxes, memory).map_err(|full| {
            match full {
                Full::Tenant(own) => ApiError::at_ceiling(own),
                Full::Server => {
                    ApiError::full("the server runs as many sandboxes as it may").for_another_server()
                }
                Full::Memory => {
                    ApiError::full("the server has no memory left for the sandbox").for_another_server()
                }
            }
        })
    }

    fn permits_for_new(
        &self,
        ServerRecord { tenant, request, size, .. }: &ServerRecord,
    ) -> Result<Permits, ApiError> {
        let running = Some(self.running_permit(tenant, size.1)?);
        let most = self.tenants.max_paused(tenant);
        // A shutdown, a rollback and unsent writes pause a sandbox even above the ceiling.
        if self.tracker.count_paused(tenant) > most {
            return Err(too_many_paused(most));
        }
        let pauses = self.tenants.pauses_on_expiry(tenant, request);
        Ok(Permits { running, paused: pauses.then(|| self.tracker.paused_permit(tenant, most)).transpose()? })
    }
}

/// A guest that fails while it starts is the server's failure, and not one of a sandbox that the client has named.
fn failed_start(error: Error) -> ApiError {
    match error {
        Error::Stopped(..) | Error::Guest(_) => ApiError::logged(&error),
        error => error.into(),
    }
}
