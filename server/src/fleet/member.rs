//! One of the server's sandboxes, whether it runs or is paused.

use std::sync::{Arc, Mutex, MutexGuard};

use thawbox_sandbox::{Error, Host, Sandbox};
use tokio::sync::Semaphore;

use super::Record;
use super::seats::Seat;
use crate::guest::{Commands, Feeds, Watchers};
use crate::lock;

/// A monitor has 1,024 connections, and most are for the guest's own.
const MAX_CALLS: usize = 96;
const MAX_VISITORS: usize = 128;

pub struct Member {
    pub id: String,
    pub commands: Commands,
    record: Mutex<Record>,
    pub(super) live: Mutex<Option<Arc<Live>>>,
    /// Held while it is paused, resumed, saved, changed or removed.
    pub(super) turn: tokio::sync::Mutex<()>,
}

/// A sandbox from a start or a resume to its next stop.
pub struct Live {
    pub sandbox: Sandbox,
    /// For the requests into it that are under way.
    pub calls: Arc<Semaphore>,
    pub visitors: Arc<Semaphore>,
    pub listing: Arc<tokio::sync::Mutex<()>>,
    pub feeds: Feeds,
    pub watchers: Watchers,
    pub(super) seat: Mutex<Option<Seat>>,
}

impl Member {
    pub(super) fn new(id: String, record: Record) -> Arc<Self> {
        let (commands, live, turn) = Default::default();
        Arc::new(Self { id, commands, record: Mutex::new(record), live, turn })
    }

    pub fn record(&self) -> MutexGuard<'_, Record> {
        lock(&self.record)
    }

    /// Changes its record, and stores that.
    pub fn update(&self, host: &Host, change: impl FnOnce(&mut Record)) -> Result<(), Error> {
        let mut record = self.record();
        change(&mut record);
        let json =
            serde_json::to_vec(&*record).map_err(|cause| Error::System("store a record", cause.into()))?;
        host.annotate(&self.id, &json)
    }

    /// Its VM, unless that is known to have stopped.
    pub fn live(&self) -> Option<Arc<Live>> {
        lock(&self.live).clone().filter(|live| !live.sandbox.has_ended())
    }
}

impl Live {
    pub(super) fn new(sandbox: Sandbox, seat: Option<Seat>) -> Arc<Self> {
        let [calls, visitors] = [MAX_CALLS, MAX_VISITORS].map(|count| Arc::new(Semaphore::new(count)));
        let (listing, feeds, watchers) = Default::default();
        Arc::new(Self { sandbox, calls, visitors, listing, feeds, watchers, seat: Mutex::new(seat) })
    }
}
