//! The client's one sandbox, through its starts, losses and rollbacks.

use std::sync::Arc;

use thawbox_api::Cause;
use thawbox_api::config::{for_snapshot, forbid_writes};
use thawbox_sandbox::{Alerts, Config, Egress, Error as SandboxError, Host, Sandbox};
use tokio::sync::{Mutex, watch};

use crate::Error;
use crate::checkpoints::Checkpoints;

pub struct Workspace {
    host: Host,
    /// Held for a start, a checkpoint or a rollback, but not for other calls.
    state: Mutex<State>,
    is_closing: watch::Sender<bool>,
    /// Held while a file is changed, so that edits which are sent together do not undo each other.
    pub writing: Mutex<()>,
}

struct State {
    /// The settings of a fresh start.
    config: Config,
    /// One that has ended stays here until the client has been told.
    sandbox: Option<Arc<Sandbox>>,
    checkpoints: Checkpoints,
}

impl Workspace {
    pub fn new(host: Host, config: Config) -> Self {
        let state = State { config, sandbox: None, checkpoints: Checkpoints::default() };
        Self {
            host,
            state: Mutex::new(state),
            is_closing: watch::Sender::new(false),
            writing: Mutex::default(),
        }
    }

    /// The sandbox, which is started if there is none.
    pub async fn sandbox(&self) -> Result<Arc<Sandbox>, Error> {
        self.provide(&mut *self.state.lock().await).await
    }

    /// Replaces the error of a call on `sandbox` with the news of its loss, if that is the cause.
    pub async fn explain(&self, sandbox: &Arc<Sandbox>, error: Error) -> Error {
        let (Error::Sandbox(_), Some(reason)) = (&error, end_of(sandbox).await) else { return error };
        let mut state = self.state.lock().await;
        if state.sandbox.as_ref().is_some_and(|present| !Arc::ptr_eq(present, sandbox)) {
            return Error::Replaced;
        }
        state.take().await;
        Error::Lost(reason)
    }

    /// Returns the checkpoint's name.
    pub async fn checkpoint(&self, name: Option<String>) -> Result<String, Error> {
        let mut state = self.state.lock().await;
        let sandbox = self.provide(&mut state).await?;
        let saved = state.checkpoints.save(&self.host, &sandbox, name).await;
        if saved.is_err() {
            state.check().await?;
        }
        saved
    }

    /// Returns the checkpoint's name, and why the sandbox that it replaces has not ended cleanly, if so.
    pub async fn rollback(&self, name: Option<&str>) -> Result<(String, Option<SandboxError>), Error> {
        let mut state = self.state.lock().await;
        let checkpoint = state.checkpoints.find(name)?;
        let _ = state.check().await;
        let mut removal = Ok(());
        if let Some(present) = state.sandbox.clone() {
            // The present sandbox holds the name and the ports, and is not given up until the checkpoint is
            // known to start and its own writes are in S3.
            present.flush().await.map_err(Error::NotRolledBack)?;
            let settings = present.config().await.map_err(Error::NotRolledBack)?;
            let trial = self.launch(&harmless(for_snapshot(settings, &checkpoint.snapshot))).await?;
            trial.map_err(Error::NotRolledBack)?.remove().await.map_err(Error::NotRolledBack)?;
            removal = self.remove(&mut state).await;
        }
        let restored = self.launch(&for_snapshot(state.config.clone(), &checkpoint.snapshot)).await?;
        state.sandbox = Some(Arc::new(restored.map_err(Error::NotRestored)?));
        Ok((checkpoint.name, removal.err()))
    }

    /// Removes the sandbox and the checkpoints. Nothing starts afterwards.
    pub async fn close(&self) -> Result<(), Error> {
        self.is_closing.send_replace(true);
        let mut state = self.state.lock().await;
        let removed = self.remove(&mut state).await;
        let cleared = state.checkpoints.clear(&self.host).await;
        removed?;
        cleared
    }

    async fn provide(&self, state: &mut State) -> Result<Arc<Sandbox>, Error> {
        state.check().await?;
        if let Some(sandbox) = &state.sandbox {
            return Ok(Arc::clone(sandbox));
        }
        let sandbox = Arc::new(self.launch(&state.config).await??);
        Ok(Arc::clone(state.sandbox.insert(sandbox)))
    }

    /// A first start can take minutes, and must not keep the process from ending.
    async fn launch(&self, config: &Config) -> Result<Result<Sandbox, SandboxError>, Error> {
        let mut is_closing = self.is_closing.subscribe();
        tokio::select! {
            biased;
            _ = is_closing.wait_for(|is_closing| *is_closing) => Err(Error::Closing),
            started = self.host.start(config) => Ok(started),
        }
    }

    /// Uploads the sandbox's unsent writes, and waits until its name and its ports are free.
    async fn remove(&self, state: &mut State) -> Result<(), SandboxError> {
        let Some(sandbox) = state.take().await else { return Ok(()) };
        let client = Sandbox::as_ref(&sandbox);
        let removed = client.remove_running(Cause::Requested).await;
        if let Some(supervisor) = client.supervisor().filter(|_| client.has_ended()) {
            supervisor.finished().await;
        }
        match removed {
            // Whoever has paused it wants it kept.
            Err(SandboxError::Paused(_)) => Ok(()),
            removed => removed,
        }
    }
}

impl State {
    /// Fails, once, if the sandbox has ended.
    async fn check(&mut self) -> Result<(), Error> {
        let Some(sandbox) = &self.sandbox else { return Ok(()) };
        let Some(reason) = end_of(sandbox).await else { return Ok(()) };
        self.take().await;
        Err(Error::Lost(reason))
    }

    /// Gives up the sandbox. The next one gets the ports that the system chose for it, and its latest rules.
    async fn take(&mut self) -> Option<Arc<Sandbox>> {
        let sandbox = self.sandbox.take()?;
        if let Ok(latest) = sandbox.config().await {
            self.config.network = latest.network;
        }
        Some(sandbox)
    }
}

/// Why the sandbox has ended, if it has.
async fn end_of(sandbox: &Sandbox) -> Option<String> {
    if sandbox.has_ended() { Some(sandbox.ended().await) } else { None }
}

/// `config` for a sandbox that can run beside the present one, and whose processes change nothing outside it.
fn harmless(mut config: Config) -> Config {
    config.name = None;
    config.console = None;
    config.alerts = Alerts::default();
    config.network.egress = Egress::default();
    config.network.ports.clear();
    config.secrets.clear();
    forbid_writes(&mut config);
    config
}
