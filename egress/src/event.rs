//! The record of each look-up, connection and request.

use std::net::IpAddr;
use std::sync::{Arc, Mutex, Weak};
use std::time::{Instant, SystemTime};

use serde::Serialize;

use crate::error::Failure;
use crate::lock;

/// The most of the guest's own text that one field holds.
const MAX_TEXT: usize = 1024;

/// Hears of each event, once it is over.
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
    /// A look-up has none.
    pub port: Option<u16>,
    /// False if thawbox stopped it.
    pub allowed: bool,
    /// Why it was stopped, or how it failed.
    pub reason: Option<String>,
    /// What was dialled, unless that was the upstream proxy.
    pub address: Option<IpAddr>,
    /// Of a request.
    pub method: Option<String>,
    /// Of a request, without the query.
    pub path: Option<String>,
    /// Of its answer.
    pub status: Option<u16>,
    /// Bytes from the guest: all of a connection's, or those of a request's body.
    pub sent: u64,
    /// Bytes to it.
    pub received: u64,
    /// How long it took.
    pub duration_ms: f64,
}

/// An event that is under way. It is reported when its last holder lets go, however that comes about.
pub(crate) struct Record {
    event: Mutex<Event>,
    began: Instant,
    sink: Sink,
}

/// Begins records, and knows those that are under way.
pub(crate) struct Recorder {
    sink: Sink,
    open: Mutex<Vec<Weak<Record>>>,
}

impl Recorder {
    pub fn new(sink: Sink) -> Self {
        Self { sink, open: Mutex::default() }
    }

    /// What is under way, as it stands.
    pub fn unfinished(&self) -> Vec<Event> {
        let open: Vec<_> = lock(&self.open).iter().filter_map(Weak::upgrade).collect();
        open.iter().map(|record| record.current()).collect()
    }

    pub fn begin(&self, kind: Kind, host: &str, port: Option<u16>) -> Arc<Record> {
        let event = Event {
            began: humantime::format_rfc3339_millis(SystemTime::now()).to_string(),
            kind,
            host: shorten(host),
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
        let record =
            Arc::new(Record { event: Mutex::new(event), began: Instant::now(), sink: self.sink.clone() });
        let mut open = lock(&self.open);
        open.retain(|record| record.strong_count() > 0);
        open.push(Arc::downgrade(&record));
        record
    }
}

impl Record {
    fn current(&self) -> Event {
        Event { duration_ms: self.began.elapsed().as_micros() as f64 / 1000.0, ..lock(&self.event).clone() }
    }

    pub fn note(&self, change: impl FnOnce(&mut Event)) {
        change(&mut lock(&self.event));
    }

    /// The first failure stands.
    pub fn fail(&self, failure: &Failure) {
        let mut event = lock(&self.event);
        if event.reason.is_none() {
            (event.allowed, event.reason) = (!failure.is_denial(), Some(shorten(&failure.to_string())));
        }
    }
}

impl Drop for Record {
    fn drop(&mut self) {
        (self.sink)(&self.current());
    }
}

pub(crate) fn shorten(text: &str) -> String {
    text.chars().take(MAX_TEXT).collect()
}
