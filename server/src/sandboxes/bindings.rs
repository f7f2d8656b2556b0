//! Sessions and idempotency keys: however many requests race for a key, they get one sandbox.

use std::collections::HashMap;
use std::convert::Infallible;
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use thawbox_api::{Cause, Error};
use thawbox_protocol::lock;
use tokio::sync::watch;
use tokio::task::{block_in_place, yield_now};

use super::launcher::Plan;
use super::managed::{ManagedSandbox, SandboxState};
use super::manager::{Resume, SandboxManager};
use super::record::{Key, KeyBinding, LostSandbox, ServerRecord};
use super::sessions::SessionStore;
use crate::error::ApiError;
use crate::time;

/// For how long a client that did not wait can learn why its session failed, and for how many of a tenant's.
pub const FAILURE_MEMORY: Duration = Duration::from_secs(600);
const MAX_FAILURES: usize = 1024;
const PRUNE_INTERVAL: Duration = Duration::from_secs(3600);

pub struct KeyBindings {
    manager: Arc<SandboxManager>,
    sessions: SessionStore,
    /// Those that are under way or have lately failed, by tenant and key.
    attempts: Mutex<HashMap<(String, Key), Attempt>>,
}

struct Attempt {
    request: String,
    began: Instant,
    progress: watch::Receiver<Progress>,
}

/// How far a key's sandbox has come.
#[derive(Clone)]
pub enum Progress {
    /// With the one that is being woken, if there is one.
    Starting(Option<Arc<ManagedSandbox>>),
    Done(Arc<ManagedSandbox>),
    Failed(ApiError),
}

enum Work {
    Create(Box<Plan>),
    /// With the record of a new sandbox, in case this one ends first.
    Wake(Arc<ManagedSandbox>, Box<ServerRecord>),
}

impl Progress {
    pub async fn outcome(mut progress: watch::Receiver<Self>) -> Result<Arc<ManagedSandbox>, ApiError> {
        match progress.wait_for(|progress| !matches!(progress, Self::Starting(_))).await.as_deref() {
            Ok(Self::Done(sandbox)) => Ok(sandbox.clone()),
            Ok(Self::Failed(error)) => Err(error.clone()),
            _ => Err(ApiError::draining()),
        }
    }
}

impl Attempt {
    fn is_pending(&self) -> bool {
        matches!(*self.progress.borrow(), Progress::Starting(_))
    }
}

impl KeyBindings {
    pub fn new(manager: &Arc<SandboxManager>) -> Self {
        let sessions = SessionStore(manager.tracker.node.home.clone());
        Self { manager: manager.clone(), sessions, attempts: Mutex::default() }
    }

    /// Begins to wake or create the sandbox of `binding`. `describe` gives the record of a new one.
    pub fn acquire(
        self: &Arc<Self>,
        tenant: &str,
        binding: KeyBinding,
        describe: impl FnOnce() -> Result<ServerRecord, ApiError>,
    ) -> Result<watch::Receiver<Progress>, ApiError> {
        let check = |request: &str| {
            let conflict = "that key is in use for a sandbox with another user, org, template or setting";
            if request == binding.request { Ok(()) } else { Err(ApiError::conflict(conflict)) }
        };
        let describe = || describe().map(|record| ServerRecord { binding: Some(binding.clone()), ..record });
        let name = (tenant.to_owned(), binding.key.clone());
        let mut attempts = lock(&self.attempts);
        if let Some(attempt) = attempts.get(&name).filter(|attempt| attempt.is_pending()) {
            return check(&attempt.request).map(|()| attempt.progress.clone());
        }
        let known = self.manager.tracker.get_by_key(tenant, &binding.key);
        let work = match &known {
            Some(sandbox) => {
                let record = sandbox.record().clone();
                check(record.binding.as_ref().map_or("", |binding| &binding.request))?;
                // A template that has gone since does not matter to a sandbox that is still there.
                Work::Wake(sandbox.clone(), describe().unwrap_or(record).into())
            }
            None => Work::Create(self.plan(describe()?)?.into()),
        };
        let is_crowded = attempts.keys().filter(|(owner, _)| owner == tenant).count() >= MAX_FAILURES;
        attempts.retain(|(owner, _), attempt| {
            attempt.is_pending()
                || attempt.began.elapsed() < FAILURE_MEMORY && !(is_crowded && owner == tenant)
        });
        let (publish, progress) = watch::channel(Progress::Starting(known));
        let attempt = Attempt { request: binding.request, began: Instant::now(), progress: progress.clone() };
        attempts.insert(name.clone(), attempt);

        let bindings = self.clone();
        tokio::spawn(async move {
            let outcome = bindings.make_ready(work).await;
            let mut attempts = lock(&bindings.attempts);
            if outcome.is_ok() {
                attempts.remove(&name);
            }
            publish.send_replace(outcome.map_or_else(Progress::Failed, Progress::Done));
        });
        Ok(progress)
    }

    fn plan(&self, mut record: ServerRecord) -> Result<Plan, ApiError> {
        if let Some(key) = record.session() {
            record.replaced = self.sessions.loss(&record.tenant, key)?;
        }
        self.manager.launcher.plan(record)
    }

    async fn make_ready(&self, work: Work) -> Result<Arc<ManagedSandbox>, ApiError> {
        let plan = match work {
            Work::Create(plan) => *plan,
            Work::Wake(sandbox, record) => match self.manager.wake(&sandbox, Resume::Always(None)).await {
                Ok(running) => return Ok(running.client.fetch_credentials().await.map(|()| sandbox)?),
                Err(_) if matches!(sandbox.state(), SandboxState::Gone) => self.plan(*record)?,
                Err(error) => return Err(error),
            },
        };
        let sandbox = self.manager.launcher.create(plan).await?;
        if let Err(error) = self.open_session(&sandbox).await {
            sandbox.log_failure(self.manager.remove(&sandbox, Cause::Requested).await);
            return Err(error.into());
        }
        Ok(sandbox)
    }

    async fn open_session(&self, sandbox: &ManagedSandbox) -> Result<(), Error> {
        let is_session = sandbox.record().session().is_some();
        if let Some(running) = sandbox.running().filter(|_| is_session) {
            running.client.fetch_credentials().await?;
        }
        block_in_place(|| self.remember(sandbox))
    }

    /// Stores which sandbox its session has, if it is a session's.
    pub fn remember(&self, sandbox: &ManagedSandbox) -> Result<(), Error> {
        let Some(key) = sandbox.record().session().map(str::to_owned) else { return Ok(()) };
        self.sessions.bind(&sandbox.tenant, &key, &sandbox.id)
    }

    /// Starts nothing, and does not extend the lease.
    pub fn progress_of(&self, tenant: &str, key: &Key) -> Option<Progress> {
        let attempts = lock(&self.attempts);
        let attempt = attempts.get(&(tenant.into(), key.clone()));
        let attempt =
            attempt.filter(|attempt| attempt.is_pending() || attempt.began.elapsed() < FAILURE_MEMORY);
        let progress = attempt.map(|attempt| attempt.progress.borrow().clone());
        match (progress, self.manager.tracker.get_by_key(tenant, key)) {
            (Some(Progress::Failed(_)) | None, Some(sandbox)) => Some(Progress::Done(sandbox)),
            (progress, _) => progress,
        }
    }

    /// What became of the sandbox of a session that has none now.
    pub fn loss_of(&self, tenant: &str, session: &str) -> Result<Option<LostSandbox>, Error> {
        self.sessions.loss(tenant, session)
    }

    /// Removes a session's sandbox, once that has started, and forgets the session. Says whether it was known.
    pub async fn release(&self, tenant: &str, session: &str) -> Result<bool, ApiError> {
        let name = (tenant.to_owned(), Key::Session(session.into()));
        let attempt = lock(&self.attempts).get(&name).map(|attempt| attempt.progress.clone());
        let mut was_known = attempt.is_some();
        if let Some(progress) = attempt
            && Progress::outcome(progress).await.is_err()
        {
            lock(&self.attempts).retain(|other, attempt| *other != name || attempt.is_pending());
        }
        if let Some(sandbox) = self.manager.tracker.get_by_key(tenant, &name.1) {
            self.manager.remove(&sandbox, Cause::Requested).await?;
            was_known = true;
        }
        // A request that came meanwhile may have given the session a new sandbox.
        let _attempts = lock(&self.attempts);
        let is_unbound = self.manager.tracker.registry.id_of_key(tenant, &name.1).is_none();
        Ok(is_unbound && self.sessions.forget(tenant, session)? || was_known)
    }

    /// Forgets the sessions whose sandboxes were lost long ago.
    pub async fn prune_sessions(&self) -> Infallible {
        let log = |error: Error| tracing::error!(%error, "failure");
        loop {
            for path in self.sessions.files().map_err(log).unwrap_or_default() {
                {
                    // An attempt may be about to replace the file. While this is held, none begins or ends.
                    let attempts = lock(&self.attempts);
                    let is_busy = attempts.iter().any(|((tenant, key), attempt)| {
                        attempt.is_pending()
                            && matches!(key, Key::Session(key) if self.sessions.path(tenant, key) == path)
                    });
                    let exists = |id: &str| self.manager.tracker.registry.get(id).is_some();
                    if !is_busy {
                        self.sessions.prune(&path, exists, time::now()).unwrap_or_else(log);
                    }
                }
                yield_now().await;
            }
            tokio::time::sleep(PRUNE_INTERVAL).await;
        }
    }
}
