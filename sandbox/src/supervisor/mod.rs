//! The supervisor of one sandbox. It owns the machine, the folder and the lease, and every use goes through it.

mod activity;
mod calls;
mod defaults;
pub mod detached;
mod expiry;
mod gauges;
mod journal;
mod lease;
mod maker;
mod network;
mod objects;
mod relay;
mod saving;
mod spare;
mod start;
mod thresholds;
mod trails;
mod transfers;

use std::collections::{BTreeSet, VecDeque};
use std::convert::Infallible;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};
use std::sync::{Arc, Mutex, MutexGuard, OnceLock};
use std::time::{Duration, Instant};

use journal::Journal;
pub use journal::Notices;
use lease::Lease;
use network::Wiring;
use serde_json::json;
pub use spare::Spare;
pub use start::{Origin, Start, start};
use thawbox_audit::{END, PAUSE};
use thawbox_machine::{Machine, Template};
use thawbox_protocol::lock;
use thawbox_rootfs::Settings;
use thawbox_s3::Gateway;
use thawbox_snapshot::Shape;
use thresholds::Watch;
use tokio::net::UnixListener;
use tokio::sync::watch;
use trails::Trails;

use crate::control::Sample;
use crate::state::{Entry, Library, Notes, Registry};
use crate::{Config, Error, Host, Volume};

/// How long to wait for a descriptor to become free.
const ACCEPT_PAUSE: Duration = Duration::from_millis(100);
/// How long clients get to read what a sandbox that has ended still has for them.
const FAREWELL: Duration = Duration::from_secs(5);

struct Image {
    name: String,
    settings: Settings,
}

pub struct Supervisor {
    pub id: String,
    pub start: Start,
    config: Config,
    /// What the monitor calls each of the volumes in `config`.
    share_names: Vec<String>,
    image: Image,
    shape: Shape,
    library: Library,
    registry: Registry,
    machine: Machine,
    pub gateway: Option<Arc<Gateway>>,
    wiring: Wiring,
    journal: Arc<Journal>,
    watch: Mutex<Watch>,
    samples: Mutex<VecDeque<Sample>>,
    trails: Trails,
    next_trail: AtomicU64,
    /// Gone once the sandbox has ended.
    entry: Mutex<Option<Entry>>,
    lease: Lease,
    /// The commands that clients have started, and that are not known to have ended.
    commands: Mutex<BTreeSet<u32>>,
    /// The command with whose end the sandbox is removed.
    purpose: OnceLock<u32>,
    /// Held from a freeze to its thaw.
    saving: tokio::sync::Mutex<()>,
    /// Why the sandbox has ended. Each connection holds a receiver.
    ending: watch::Sender<Option<String>>,
    has_crashed: AtomicBool,
}

impl Supervisor {
    fn spawn(
        host: &Host,
        (config, wiring, journal): (Config, Wiring, Arc<Journal>),
        (image, shape): (Image, Shape),
        entry: Entry,
        machine: Machine,
        template: Option<Template>,
        start: Start,
    ) -> Result<Arc<Self>, Error> {
        let listener = entry.listen()?;
        let (length, extension) = config.lease_terms();
        let gateway = objects::gateway(&config.s3, &entry.folder.id, host.progress.clone())?;
        // Nothing can fail after this, which would lose a sandbox that was paused.
        if entry.folder.is_paused() {
            entry.clear_paused()?;
        }
        let watch = Mutex::new(Watch::new(config.alerts.thresholds(), Instant::now()));
        let supervisor = Arc::new(Self {
            id: entry.folder.id.clone(),
            start,
            share_names: config.volumes.iter().map(Volume::share_name).collect(),
            config,
            image,
            shape,
            library: host.library(),
            registry: host.registry(),
            machine,
            gateway,
            wiring,
            journal,
            watch,
            samples: Mutex::default(),
            trails: Trails::default(),
            next_trail: AtomicU64::new(0),
            entry: Mutex::new(Some(entry)),
            lease: Lease::new(length, extension),
            commands: Mutex::default(),
            purpose: OnceLock::new(),
            saving: tokio::sync::Mutex::default(),
            ending: watch::Sender::new(None),
            has_crashed: AtomicBool::new(false),
        });
        tokio::spawn(Arc::clone(&supervisor).run(listener, template));
        Ok(supervisor)
    }

    async fn run(self: Arc<Self>, listener: UnixListener, template: Option<Template>) {
        tokio::select! {
            never = self.accept(listener) => match never {},
            never = self.enforce_lease() => match never {},
            never = self.serve_connections() => match never {},
            never = self.record_activity() => match never {},
            never = self.guard_log() => match never {},
            never = self.raise_alerts() => match never {},
            cause = self.machine.monitor.stopped() => {
                if let Some(template) = template.filter(|_| cause.is_bad_snapshot()) {
                    template.discard();
                }
                // The kernel kills a monitor that outgrows its cgroup, which then cannot say so.
                let is_suspect = self.config.limits.memory.is_some() && cause.has_vanished();
                self.crash(&format!("{cause}{}", if is_suspect { "; it may have outgrown limits.memory" } else { "" }));
            }
        }
    }

    async fn accept(self: &Arc<Self>, listener: UnixListener) -> Infallible {
        loop {
            match listener.accept().await {
                Ok((connection, _)) => self.admit(connection),
                // The process is out of descriptors, until a connection ends.
                Err(_) => tokio::time::sleep(ACCEPT_PAUSE).await,
            }
        }
    }

    /// As [`Self::end`], for a reason that nobody has asked for.
    fn crash(&self, reason: &str) {
        let is_first = lock(&self.entry).is_some();
        self.has_crashed.fetch_or(is_first, Ordering::Relaxed);
        self.end(reason);
    }

    pub fn has_ended(&self) -> bool {
        self.ending.borrow().is_some()
    }

    fn check_running(&self) -> Result<(), Error> {
        self.ending.borrow().clone().map_or(Ok(()), |reason| Err(Error::Stopped(self.id.clone(), reason)))
    }

    pub fn has_crashed(&self) -> bool {
        self.has_crashed.load(Ordering::Relaxed)
    }

    /// Stops the VM and gives up the folder, without waiting. The first reason stands.
    pub fn end(&self, reason: &str) {
        let Some(entry) = lock(&self.entry).take() else { return };
        self.machine.monitor.kill();
        let had_files = entry.has_base();
        self.close_log(entry.folder.is_paused(), reason);
        drop(entry);
        self.registry.prune_logs();
        if had_files {
            self.library.collect_unless_busy();
        }
        self.ending.send_replace(Some(reason.to_owned()));
    }

    /// Records what is still under way, and then the end.
    fn close_log(&self, is_paused: bool, reason: &str) {
        self.catch_up();
        for event in self.wiring.gate.unfinished() {
            let reason = event.reason.clone().or(Some("the sandbox stopped first".into()));
            self.journal.note_traffic(&thawbox_egress::Event { reason, ..event });
        }
        if is_paused {
            self.journal.close(PAUSE, json!({}));
        } else {
            self.abandon_trails();
            self.journal.close(END, json!({ "reason": reason }));
        }
    }

    /// Waits for the sandbox to end, and says why it has.
    pub async fn ended(&self) -> String {
        let mut ending = self.ending.subscribe();
        ending.wait_for(Option::is_some).await.ok().and_then(|reason| reason.clone()).unwrap_or_default()
    }

    /// Waits until the process may exit.
    pub async fn finished(&self) {
        self.ended().await;
        self.machine.monitor.stopped().await;
        let _ = tokio::join!(tokio::time::timeout(FAREWELL, self.ending.closed()), self.journal.settle());
    }

    /// Takes over what the supervisor that saved this sandbox knew.
    fn inherit(self: &Arc<Self>, notes: Notes) {
        self.commands().extend(&notes.commands);
        notes.commands.iter().for_each(|pid| self.resume_trail(*pid));
        notes.remove_after.into_iter().for_each(|pid| self.remove_after(pid));
    }

    /// With the network's settings as they are now.
    fn current_config(&self) -> Config {
        Config { network: self.wiring.settings().clone(), ..self.config.clone() }
    }

    fn commands(&self) -> MutexGuard<'_, BTreeSet<u32>> {
        lock(&self.commands)
    }

    fn with_entry(&self, change: impl FnOnce(&Entry) -> Result<(), Error>) -> Result<(), Error> {
        let entry = lock(&self.entry);
        change(entry.as_ref().ok_or_else(|| Error::Stopped(self.id.clone(), "it has just ended".into()))?)
    }
}
