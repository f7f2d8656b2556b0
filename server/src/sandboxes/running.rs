//! A sandbox from a start or a resume to its next stop, with the connections that the server holds to its guest.

use std::collections::BTreeMap;
use std::sync::atomic::AtomicBool;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use thawbox_api::control::LeaseChange;
use thawbox_api::{ClientSecrets, Error, Rollback};
use thawbox_client::Client;
use thawbox_client::files::Watcher;
use thawbox_protocol::lock;
use tokio::sync::{Semaphore, mpsc, oneshot};
use tokio::time::timeout;

use crate::limits::Reservation;
use crate::time::{self, UnixMillis};

/// How long a request waits for a supervisor, or for a pause or a resume that is under way.
pub const SUPERVISOR_TIMEOUT: Duration = Duration::from_secs(120);
/// How long a listing waits for a supervisor, before it shows the end that it last knew.
const END_TIMEOUT: Duration = Duration::from_secs(5);
/// Two readings of one fixed end differ by the time that the answers took, which is less than this.
const END_JITTER_MILLIS: u64 = 1000;
/// A monitor has 1,024 connections, and most are for the guest's own.
const MAX_CALLS: usize = 96;
const MAX_PORT_REQUESTS: usize = 128;

pub struct RunningSandbox {
    pub client: Client,
    /// The crash after which it went back to the pause that this run began from.
    pub rollback: Option<Rollback>,
    /// Whether it has rules that the settings have withdrawn, and is held back only by a narrowing that must stay.
    pub is_cut_off: AtomicBool,
    /// For the requests into it that are under way.
    pub calls: Arc<Semaphore>,
    pub port_requests: Arc<Semaphore>,
    pub listing: Arc<tokio::sync::Mutex<()>>,
    pub process_listing: tokio::sync::Mutex<()>,
    /// By command, for as long as that runs.
    pub stdin_queues: tokio::sync::Mutex<BTreeMap<u32, mpsc::Sender<StdinChunk>>>,
    /// By id.
    pub watchers: Mutex<BTreeMap<String, Arc<tokio::sync::Mutex<PolledWatcher>>>>,
    /// What its supervisor is known to have of its client's secrets. It is locked while they are sent.
    pub secrets: tokio::sync::Mutex<Option<ClientSecrets>>,
    last_known_end: Mutex<Option<UnixMillis>>,
}

/// The input of one request.
pub struct StdinChunk {
    /// `None` ends the input.
    pub bytes: Option<Vec<u8>>,
    /// Tells the request whether the command took them.
    pub report: oneshot::Sender<bool>,
    /// Set by whichever comes first: the pump that begins to write them, or the request that gives up.
    pub is_claimed: Arc<AtomicBool>,
    /// The request's, which may end before they are written.
    pub _memory: Reservation,
}

/// A watcher that outlives the request which created it.
pub struct PolledWatcher {
    pub watcher: Watcher,
    pub _connection: Reservation,
    /// For the changes that it has fetched, and no client has been given yet.
    pub fetched: Reservation,
}

impl RunningSandbox {
    pub fn new(client: Client, rollback: Option<Rollback>) -> Self {
        Self {
            client,
            rollback,
            is_cut_off: AtomicBool::new(false),
            calls: Arc::new(Semaphore::new(MAX_CALLS)),
            port_requests: Arc::new(Semaphore::new(MAX_PORT_REQUESTS)),
            listing: Arc::default(),
            process_listing: Default::default(),
            stdin_queues: Default::default(),
            watchers: Mutex::default(),
            secrets: Default::default(),
            last_known_end: Mutex::default(),
        }
    }

    /// Waits for the outcome of a pause or a removal that is under way. If that stops the sandbox, the error says how.
    pub async fn change_lease(&self, change: LeaseChange) -> Result<(), Error> {
        let changed = timeout(SUPERVISOR_TIMEOUT, self.client.change_lease(change)).await;
        lock(&self.last_known_end).take_if(|end| match change {
            LeaseChange::Use => false,
            LeaseChange::AtLeast(least) => *end < time::after(least),
            _ => true,
        });
        changed.map_err(|_| Error::Unresponsive(self.client.id().into()))?.map(drop)
    }

    /// When it will stop running, if it has a lease or a timeout. Does not extend the lease.
    pub async fn end(&self, is_fixed: bool) -> Option<UnixMillis> {
        let asked = timeout(END_TIMEOUT, self.client.change_lease(LeaseChange::Keep)).await;
        let mut known = lock(&self.last_known_end);
        // An error is no news about the end. Whoever uses the sandbox is told of it.
        if let Ok(Ok(left)) = asked {
            let end = left.map(time::after);
            let is_same = known.zip(end).is_some_and(|(known, end)| known.abs_diff(end) < END_JITTER_MILLIS);
            if !(is_fixed && is_same) {
                *known = end;
            }
        }
        *known
    }
}
