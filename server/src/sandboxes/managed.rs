//! One of the server's sandboxes, whether it runs or is paused.

use std::sync::atomic::{AtomicBool, AtomicU64};
use std::sync::{Arc, Mutex, MutexGuard};

use thawbox_api::{Error, Rollback};
use thawbox_protocol::lock;
use thawbox_state::SandboxDir;
use tokio::sync::{Semaphore, watch};

use super::capacity::Permit;
use super::commands::CommandStore;
use super::pause::PauseInfo;
use super::record::ServerRecord;
use super::running::RunningSandbox;
use crate::error::{ApiError, NotRunning};
use crate::limits::SANDBOX_MEMORY;
use crate::time::UnixMillis;

pub struct ManagedSandbox {
    pub id: String,
    pub tenant: String,
    pub dir: SandboxDir,
    pub commands: CommandStore,
    /// Whether it is paused when its time runs out.
    pub pauses_on_expiry: bool,
    /// Has a permit for each byte that the requests into it may still hold.
    pub request_memory: Arc<Semaphore>,
    /// Whether this server has seen it run.
    pub has_run: AtomicBool,
    /// The numbers of the latest calls of its session that have set its `secrets`, and its `rules`.
    pub latest_turns: [AtomicU64; 2],
    record: Mutex<ServerRecord>,
    /// Only the tracker changes it, while it holds `permits`.
    pub(super) state: watch::Sender<SandboxState>,
    pub(super) permits: Mutex<Permits>,
    /// Held during a resume, and during the changes that a resume must not miss.
    pub(super) op_lock: tokio::sync::Mutex<()>,
}

/// What the server last saw of a sandbox's supervisor and folder.
#[derive(Clone)]
pub enum SandboxState {
    /// It is new, and nobody has been told of it yet.
    Starting,
    /// It is being resumed, or has a supervisor that the server has yet to reach.
    Connecting,
    Running(Arc<RunningSandbox>),
    Paused(PauseInfo),
    Gone,
}

/// A sandbox's share of the ceilings.
#[derive(Default)]
pub struct Permits {
    pub running: Option<Permit>,
    /// One that is going to be paused has it ahead.
    pub paused: Option<Permit>,
}

impl ManagedSandbox {
    pub fn new(dir: SandboxDir, record: ServerRecord, pauses_on_expiry: bool, permits: Permits) -> Arc<Self> {
        Arc::new(Self {
            id: dir.id.clone(),
            tenant: record.tenant.clone(),
            commands: CommandStore::new(dir.server_commands()),
            dir,
            pauses_on_expiry,
            request_memory: Arc::new(Semaphore::new(SANDBOX_MEMORY)),
            has_run: AtomicBool::new(false),
            latest_turns: Default::default(),
            record: Mutex::new(record),
            state: watch::Sender::new(SandboxState::Starting),
            permits: Mutex::new(permits),
            op_lock: Default::default(),
        })
    }

    pub fn record(&self) -> MutexGuard<'_, ServerRecord> {
        lock(&self.record)
    }

    /// Changes its record, and stores that. If it cannot be stored, the change still holds for this server.
    pub fn update(&self, change: impl FnOnce(&mut ServerRecord)) -> Result<(), Error> {
        let mut record = self.record();
        change(&mut record);
        let stored = self.dir.write_server_record(&record.encode());
        drop(record);
        self.note_change();
        stored
    }

    /// Tells of each new state, each change to its record and each [`Self::note_change`].
    pub fn changes(&self) -> watch::Receiver<SandboxState> {
        self.state.subscribe()
    }

    /// For a change that its supervisor has made to its folder or to its end.
    pub fn note_change(&self) {
        self.state.send_modify(|_| {});
    }

    pub fn state(&self) -> SandboxState {
        self.state.borrow().clone()
    }

    pub fn running(&self) -> Option<Arc<RunningSandbox>> {
        if let SandboxState::Running(running) = self.state() { Some(running) } else { None }
    }

    pub fn pause(&self) -> Option<PauseInfo> {
        if let SandboxState::Paused(pause) = self.state() { Some(pause) } else { None }
    }

    /// When it is removed, if it is paused and stays so.
    pub fn expiry(&self) -> Option<UnixMillis> {
        self.pause()?.timer.expiry(self.record().retention)
    }

    /// The crash after which it went back to its last pause, unless it has been paused again since.
    pub fn rollback(&self) -> Option<Rollback> {
        match self.state() {
            SandboxState::Running(running) => running.rollback.clone(),
            SandboxState::Paused(pause) => pause.rollback,
            _ => self.dir.rollback(),
        }
    }

    /// The error for a request that needs it to run, when it is paused or gone.
    pub fn not_running(&self) -> ApiError {
        let cause = match self.state() {
            SandboxState::Paused(PauseInfo { rollback: Some(rollback), .. }) => {
                NotRunning::RolledBack(rollback.paused_at)
            }
            SandboxState::Gone => NotRunning::Gone,
            _ => NotRunning::Paused,
        };
        ApiError::not_running(&self.id, cause)
    }

    /// Logs an error that no client is waiting for.
    pub fn log_failure(&self, result: Result<(), impl std::fmt::Display>) {
        if let Err(error) = result {
            tracing::error!(sandbox = self.id, %error, "failure");
        }
    }
}
