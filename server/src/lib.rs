//! An HTTP server for orchestrators: E2B's protocol, sessions and pre-warmed pools.
//!
//! | Module | Job |
//! |---|---|
//! | `http` | takes connections, and decides whom a request is for |
//! | `api` | the routes that need a tenant's key |
//! | `guest` | the routes into one sandbox |
//! | `fleet` | the sandboxes: starting, pausing, counting and finding them |
//! | `tenants` | who has a key, and what they may ask for |

mod api;
mod error;
mod fleet;
mod guest;
mod http;
pub mod log;
mod metrics;
mod settings;
mod tenants;

use std::fs::{File, TryLockError};
use std::sync::Arc;

pub use error::Error;
use fleet::Fleet;
use http::Listener;
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
use sd_notify::NotifyState;
use serde_json::json;
pub use settings::{Settings, Tls};
use tenants::Tenants;
use thawbox_sandbox::serving::lock;
use thawbox_sandbox::{Accel, Config, Host};
use tokio::signal::unix::{Signal, SignalKind, signal};

/// Serves until SIGTERM or SIGINT. `ceiling` is what every sandbox gets, unless its request asks for less.
pub async fn serve(host: Host, mut ceiling: Config, settings: Settings) -> Result<(), Error> {
    let mut signals = Signals::catch().map_err(|cause| Error::System("catch signals", cause))?;
    // Emulation is no boundary, so a server never falls back to it.
    let accel = ceiling.accel.filter(|accel| *accel != Accel::Auto).unwrap_or(Accel::Kvm);
    ceiling.accel = Some(host.choose_accel(Some(accel)).map_err(Error::NoKvm)?);
    let tenants = Tenants::new(&host, ceiling, &settings)?;
    let _lock = lock_home(&host)?;
    let limit = getrlimit(Resource::Nofile);
    let _ = setrlimit(Resource::Nofile, Rlimit { current: limit.maximum, ..limit });

    let listener = Listener::bind(&settings).await?;
    let fleet = Fleet::open(host.shared(), tenants, &settings)?;
    log::info("listening", json!({ "url": listener.url(), "accel": accel, "pid": std::process::id() }));
    let (requests, tls) = (listener.requests(), listener.tls());
    let answering = tokio::spawn(listener.run(fleet.clone(), settings.clone()));

    let mut running = Box::pin(async {
        fleet.warm_up().await?;
        log::info("ready", json!({}));
        let _ = sd_notify::notify(&[NotifyState::Ready]);
        match fleet.keep().await {}
    });
    let outcome = loop {
        tokio::select! {
            failed = &mut running => break failed,
            () = signals.stop.next() => break Ok(()),
            _ = signals.reload.recv() => match fleet.tenants.reload_keys().and(tls.reload()) {
                Ok(()) => log::info("reloaded", json!({})),
                Err(error) => log::error("not_reloaded", json!({ "error": error.to_string() })),
            },
        }
    };
    // It may hold a lock that the shutdown needs.
    drop(running);

    log::info("draining", json!({}));
    let _ = sd_notify::notify(&[NotifyState::Stopping]);
    fleet.drain();
    requests.close();
    tokio::select! {
        _ = tokio::time::timeout(settings.drain(), requests.wait()) => {}
        () = signals.stop.next() => {}
    }
    let closed = fleet.close().await;
    answering.abort();
    log::info("stopped", json!({}));
    outcome.and(closed)
}

struct Signals {
    stop: Stop,
    reload: Signal,
    /// A file that may not grow is then an error that a save can report.
    _too_large: Signal,
}

struct Stop([Signal; 2]);

impl Signals {
    fn catch() -> std::io::Result<Self> {
        Ok(Self {
            stop: Stop([signal(SignalKind::terminate())?, signal(SignalKind::interrupt())?]),
            reload: signal(SignalKind::hangup())?,
            _too_large: signal(SignalKind::from_raw(rustix::process::Signal::XFSZ.as_raw()))?,
        })
    }
}

impl Stop {
    async fn next(&mut self) {
        let [terminate, interrupt] = &mut self.0;
        tokio::select! {
            _ = terminate.recv() => {}
            _ = interrupt.recv() => {}
        }
    }
}

/// Two servers would each take the other's paused sandboxes for their own.
fn lock_home(host: &Host) -> Result<File, Error> {
    // That creates the folder.
    host.annotations()?;
    let failed = |cause| Error::System("lock the home folder", cause);
    let file = File::create(host.home().join("server.lock")).map_err(failed)?;
    match file.try_lock() {
        Ok(()) => Ok(file),
        Err(TryLockError::WouldBlock) => Err(Error::HomeTaken(host.home().into())),
        Err(TryLockError::Error(cause)) => Err(failed(cause)),
    }
}

/// Takes the same time wherever the two differ.
fn is_same_secret(left: &[u8], right: &[u8]) -> bool {
    blake3::hash(left) == blake3::hash(right)
}

/// What handlers share.
type Shared = axum::extract::State<Arc<Fleet>>;
