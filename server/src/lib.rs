//! An HTTP server for orchestrators: E2B's protocol, sessions and pre-warmed pools.
//!
//! | Module | Job |
//! |---|---|
//! | `listener`, `router` | take connections, and decide whom a request is for |
//! | `cluster` | with other servers in Kubernetes: finds a request's server, and moves sandboxes |
//! | `api` | the routes that need a tenant's key |
//! | `envd` | the routes into one sandbox |
//! | `state`, `store_health` | what all requests share; whether S3 can be used |
//! | `builds` | the tenants' builds of templates |
//! | `sandboxes` | starting, adopting, pausing, counting and finding sandboxes |
//! | `tenants` | who has a key, and what they may ask for |
//! | `secrets`, `volumes`, `records` | what tenants keep apart from any sandbox |
//! | `http`, `limits` | what all requests have in common, and what they may take of the server |
//! | `console`, `metrics`, `log` | the console's files; figures for Prometheus; the server's own log |

mod api;
mod builds;
mod cluster;
mod console;
mod envd;
mod error;
mod http;
mod json;
mod limits;
mod listener;
pub mod log;
mod metrics;
mod optional_file;
mod records;
mod router;
mod sandboxes;
mod secrets;
mod settings;
mod state;
mod store_health;
mod tenants;
mod time;
mod volumes;

use std::fs::{File, TryLockError};
use std::sync::Arc;

use cluster::Member;
pub use error::Error;
use listener::Listener;
use metrics::Metrics;
use records::FolderRecords;
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
use sandboxes::coordinator::SingleHost;
pub use sandboxes::shutdown::pause_left_running;
use sandboxes::{adoption, review, shutdown, tokens};
use sd_notify::NotifyState;
use serde_json::json;
pub use settings::{OnShutdown, Settings, Tls};
use state::Server;
use tenants::Tenants;
use thawbox_api::config::{Accel, Config};
use thawbox_api::id::random_hex;
use thawbox_supervisor::Node;
use tokio::signal::unix::{Signal, SignalKind, signal};
use tracing::{error, info, warn};
pub use volumes::stored_volumes;

/// Serves until SIGTERM or SIGINT. `ceiling` is what every sandbox gets, unless its request asks for less.
pub async fn serve(node: Node, mut ceiling: Config, settings: Settings) -> Result<(), Error> {
    settings.check()?;
    let mut signals = Signals::catch().map_err(|cause| Error::System("catch signals", cause))?;
    // Emulation is no boundary, so a server never falls back to it.
    let accel = ceiling.accel.filter(|accel| *accel != Accel::Auto).unwrap_or(Accel::Kvm);
    ceiling.accel = Some(node.choose_accel(accel).map_err(Error::NoKvm)?);
    let _lock = lock_home(&node)?;
    let metrics = Arc::new(Metrics::new(settings.max_sandboxes()));
    let joined = cluster::join(&node, &ceiling, &settings, &metrics).await?;
    let signing_key = match &joined {
        Some(joined) => joined.signing_key(),
        None => blake3::hash(random_hex(32)?.as_bytes()).into(),
    };
    let tenants = Arc::new(Tenants::new(&node, ceiling, &settings, signing_key)?);
    let limit = getrlimit(Resource::Nofile);
    if let Err(error) = setrlimit(Resource::Nofile, Rlimit { current: limit.maximum, ..limit }) {
        warn!(%error, "descriptor_limit_not_raised");
    }

    let listener = Listener::bind(&settings, &node.home).await?;
    let coordinator =
        joined.as_ref().map_or(Arc::new(SingleHost) as _, |joined| joined.coordinator(&tenants));
    let (records, key) = match &joined {
        Some(joined) => joined.records(),
        None => (Arc::new(FolderRecords::open(&node.home)?) as _, secrets::load_key(&node.home)?),
    };
    let server = Arc::new(Server::new(node, tenants, metrics, coordinator, records, key, &settings)?);
    let (mut member, for_peers) = joined.map(|joined| joined.start(&server)).unzip();
    if member.is_none() {
        adoption::adopt_all(&server.sandboxes)?;
    }
    let registry = &server.sandboxes.tracker.registry;
    for sandbox in registry.all() {
        sandbox.log_failure(server.bindings.remember(&sandbox));
    }
    let accel = json!(accel);
    info!(url = listener.url(), accel = accel.as_str(), pid = std::process::id(), "listening");
    let requests = listener.requests();
    let tls = listener.tls();
    let answering = tokio::spawn(listener.run(server.clone(), for_peers));

    let reload = || {
        let keys = server.tenants.reload_keys().map(|()| tokens::review_all(&server.tenants, registry));
        keys.and(tls.reload())
    };
    let announcer = member.as_ref().map(Member::announcer);
    let mut running = Box::pin(run(&server, announcer));
    let outcome = loop {
        tokio::select! {
            failure = &mut running => break Err(failure),
            // Its guests are fenced off, and end with its container.
            Some(error) = async { Some(member.as_mut()?.expelled().await) } => return Err(error),
            () = signals.stop.next() => break Ok(()),
            _ = signals.reload.recv() => match reload() {
                Ok(()) => info!("reloaded"),
                Err(error) => error!(%error, "not_reloaded"),
            },
        }
    };
    drop(running);

    info!("draining");
    notify_systemd(NotifyState::Stopping);
    server.sandboxes.launcher.draining.cancel();
    if let Some(member) = member {
        tokio::select! {
            drained = member.drain(settings.drain()) => drained?,
            () = signals.stop.next() => {}
        }
    }
    requests.close();
    tokio::select! {
        _ = tokio::time::timeout(settings.drain(), requests.wait()) => {}
        () = signals.stop.next() => {}
    }
    // A server that cannot start must not take down the sandboxes that it has adopted.
    let action = if outcome.is_ok() { settings.on_shutdown() } else { OnShutdown::Keep };
    server.builds.cancel_all().await;
    let closed = shutdown::run(&server.sandboxes, action).await;
    answering.abort();
    info!("stopped");
    outcome.and(closed)
}

/// What the server does unasked. It returns only if no guest can be started.
async fn run(server: &Server, announcer: Option<impl Fn()>) -> Error {
    let keep_warm = async {
        server.warm_up().await?;
        info!("ready");
        notify_systemd(NotifyState::Ready);
        if let Some(announce) = announcer {
            announce();
        }
        server.sandboxes.launcher.pools.keep_full().await;
        Ok(())
    };
    tokio::select! {
        Err(failure) = keep_warm => failure,
        never = review::run(&server.sandboxes) => match never {},
        never = server.store.watch() => match never {},
        never = server.bindings.prune_sessions() => match never {},
    }
}

fn notify_systemd(state: NotifyState) {
    if let Err(error) = sd_notify::notify(&[state]) {
        warn!(%error, "systemd_not_notified");
    }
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

/// Two servers would each take the other's sandboxes for their own.
fn lock_home(node: &Node) -> Result<File, Error> {
    thawbox_store::create_private(node.home.path()).map_err(thawbox_api::Error::from)?;
    let failed = |cause| Error::System("lock the home folder", cause);
    let file = File::create(node.home.path().join("server.lock")).map_err(failed)?;
    match file.try_lock() {
        Ok(()) => Ok(file),
        Err(TryLockError::WouldBlock) => Err(Error::HomeTaken(node.home.path().into())),
        Err(TryLockError::Error(cause)) => Err(failed(cause)),
    }
}
