//! The supervisor of one sandbox. It owns the machine, the folder and the lease, and every use goes through it.

mod calls;
pub mod detached;
mod lease;
mod saving;
mod start;

use std::convert::Infallible;
use std::sync::{Arc, Mutex, PoisonError};
use std::time::Duration;

use lease::Lease;
pub use start::{Origin, Start, start};
use thawbox_machine::{Machine, Template};
use thawbox_protocol::agent::{Op, Reply};
use tokio::net::UnixListener;
use tokio::sync::watch;

use crate::state::{Entry, Library};
use crate::{Config, Error, Host, OnExpiry};

/// How soon a lease that should have ended is looked at again: because a command runs, or a pause has failed.
const RECHECK: Duration = Duration::from_secs(1);
const RETRY_PAUSE: Duration = Duration::from_secs(60);
/// How long clients get to read what a sandbox that has ended still has for them.
const FAREWELL: Duration = Duration::from_secs(5);

pub struct Supervisor {
    pub id: String,
    pub start: Start,
    config: Config,
    image: String,
    library: Library,
    machine: Machine,
    /// Gone once the sandbox has ended.
    entry: Mutex<Option<Entry>>,
    lease: Lease,
    /// Held from a freeze to its thaw.
    saving: tokio::sync::Mutex<()>,
    /// Why the sandbox has ended. Each connection holds a receiver.
    ending: watch::Sender<Option<String>>,
}

impl Supervisor {
    fn spawn(
        host: &Host,
        config: Config,
        image: String,
        entry: Entry,
        machine: Machine,
        template: Option<Template>,
        start: Start,
    ) -> Result<Arc<Self>, Error> {
        let listener = entry.listen()?;
        let (length, extension) = config.lease_terms();
        let supervisor = Arc::new(Self {
            id: entry.folder.id.clone(),
            start,
            config,
            image,
            library: host.library(),
            machine,
            entry: Mutex::new(Some(entry)),
            lease: Lease::new(length, extension),
            saving: tokio::sync::Mutex::default(),
            ending: watch::Sender::new(None),
        });
        tokio::spawn(Arc::clone(&supervisor).run(listener, template));
        Ok(supervisor)
    }

    async fn run(self: Arc<Self>, listener: UnixListener, template: Option<Template>) {
        tokio::select! {
            never = self.accept(listener) => match never {},
            never = self.enforce_lease() => match never {},
            cause = self.machine.monitor.stopped() => {
                if let Some(template) = template.filter(|_| cause.is_bad_snapshot()) {
                    template.discard();
                }
                self.end(&cause.to_string());
            }
        }
    }

    async fn accept(self: &Arc<Self>, listener: UnixListener) -> Infallible {
        loop {
            match listener.accept().await {
                Ok((connection, _)) => self.admit(connection),
                // The process is out of descriptors, until a connection ends.
                Err(_) => tokio::time::sleep(RECHECK).await,
            }
        }
    }

    async fn enforce_lease(&self) -> Infallible {
        loop {
            self.lease.due().await;
            // A guest that does not answer has no claim to more time.
            if let Ok(Reply::Processes(commands)) = self.machine.ask(Op::List).await {
                for command in commands {
                    self.lease.note_use(command.ended.map_or(Duration::ZERO, |(_, ago)| ago));
                    if command.ended.is_none() {
                        self.lease.postpone(RECHECK);
                    }
                }
            }
            if !self.lease.is_due() {
                continue;
            }
            match self.config.on_expiry.unwrap_or(OnExpiry::Remove) {
                OnExpiry::Remove => self.end("its lease ran out"),
                // A sandbox that was to be kept is not given up because the disk is full for now.
                OnExpiry::Pause => drop(self.pause().await),
            }
            self.lease.postpone(RETRY_PAUSE);
        }
    }

    /// Stops the VM and gives up the folder, without waiting. The first reason stands.
    pub fn end(&self, reason: &str) {
        let Some(entry) = self.entry.lock().unwrap_or_else(PoisonError::into_inner).take() else { return };
        self.machine.monitor.kill();
        let had_files = entry.has_base();
        drop(entry);
        if had_files {
            self.library.collect_unless_busy();
        }
        self.ending.send_replace(Some(reason.to_owned()));
    }

    /// Waits for the sandbox to end, and says why it has.
    pub async fn ended(&self) -> String {
        let mut ending = self.ending.subscribe();
        ending.wait_for(Option::is_some).await.ok().and_then(|reason| reason.clone()).unwrap_or_default()
    }

    /// Waits until the process may exit.
    async fn finished(&self) {
        self.ended().await;
        self.machine.monitor.stopped().await;
        let _ = tokio::time::timeout(FAREWELL, self.ending.closed()).await;
    }

    fn with_entry(&self, change: impl FnOnce(&Entry) -> Result<(), Error>) -> Result<(), Error> {
        let entry = self.entry.lock().unwrap_or_else(PoisonError::into_inner);
        change(entry.as_ref().ok_or_else(|| Error::Stopped(self.id.clone(), "it has just ended".into()))?)
    }
}
