//! The record of each look-up, connection and request.

use std::net::IpAddr;
use std::sync::{Arc, Mutex, Weak};
use std::time::{Instant, SystemTime};

use serde::Serialize;

use crate::error::Failure;
use crate::lock;

/// The most characters of the guest's text that one field holds.
const MAX_TEXT: usize = 1024;

/// Called with each event when it has finished.
pub type Sink = Arc<dyn Fn(&Event) + Send + Sync>;

/// What an event is about.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Kind {
    /// The guest has asked for a name's address.
    Lookup,
    /// It has asked to be connected.
    Connection,
    /// It has sent an HTTP request on a connection.
    Request,
}

/// Something that the guest has done, or tried to. Its text may hold anything.
#[derive(Clone, Debug, Serialize)]
pub struct Event {
    /// When it began, as RFC 3339 writes it.
    pub began: String,
    /// What it is.
    #[serde(skip)]
    pub kind: Kind,
    /// The name or address that the guest asked for.
    pub host: String,
    /// The destination's port. A look-up has none.
    pub port: Option<u16>,
    /// False if thawbox stopped it.
    pub allowed: bool,
    /// Why it was stopped, or how it failed.
    pub reason: Option<String>,
    /// What was dialled, unless that was the upstream proxy.
    pub address: Option<IpAddr>,
    /// The method of an HTTP request.
    pub method: Option<String>,
    /// The path of an HTTP request, without the query.
    pub path: Option<String>,
    /// The status of the HTTP response.
    pub status: Option<u16>,
    /// Bytes from the guest: all of a connection's, or those of a request's body.
    pub sent: u64,
    /// Bytes to the guest, counted in the same way.
    pub received: u64,
    /// How long it took.
    pub duration_ms: f64,
}

/// An event in progress. It goes to the sink when the last reference to it is dropped.
pub(crate) struct PendingEvent {
    event: Mutex<Event>,
    began: Instant,
    sink: Sink,
}

/// Begins events, and tracks those in progress.
pub(crate) struct Recorder {
    sink: Sink,
    open: Mutex<Vec<Weak<PendingEvent>>>,
}

impl Recorder {
    pub fn new(sink: Sink) -> Self {
        Self { sink, open: Mutex::default() }
    }

    /// The current state of each event in progress.
    pub fn unfinished(&self) -> Vec<Event> {
        let open: Vec<_> = lock(&self.open).iter().filter_map(Weak::upgrade).collect();
        open.iter().map(|record| record.current()).collect()
    }

    pub fn begin(&self, kind: Kind, host: &str, port: Option<u16>) -> Arc<PendingEvent> {
        let event = Event {
            began: humantime::format_rfc3339_millis(SystemTime::now()).to_string(),
            kind,
            host: truncate(host),
            port,
            allowed: true,
            reason: None,
            address: None,
            method: None,
            path: None,
            status: None,
            sent: 0,
            received: 0,
            duration_ms: 0.0,
        };
        let record = Arc::new(PendingEvent {
            event: Mutex::new(event),
            began: Instant::now(),
            sink: self.sink.clone(),
        });
        let mut open = lock(&self.open);
        open.retain(|record| record.strong_count() > 0);
        open.push(Arc::downgrade(&record));
        record
    }
}

impl PendingEvent {
    fn current(&self) -> Event {
        Event { duration_ms: self.began.elapsed().as_micros() as f64 / 1000.0, ..lock(&self.event).clone() }
    }

    pub fn update(&self, change: impl FnOnce(&mut Event)) {
        change(&mut lock(&self.event));
    }

    /// Only the first failure is kept.
    pub fn fail(&self, failure: &Failure) {
        let mut event = lock(&self.event);
        if event.reason.is_none() {
            event.allowed = !failure.is_denial();
            event.reason = Some(truncate(&failure.to_string()));
        }
    }
}

impl Drop for PendingEvent {
    fn drop(&mut self) {
        (self.sink)(&self.current());
    }
}

pub(crate) fn truncate(text: &str) -> String {
    text.chars().take(MAX_TEXT).collect()
}
