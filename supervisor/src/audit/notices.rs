//! Lines for a person, of which a guest cannot cause a flood.

use std::collections::BTreeSet;
use std::sync::Mutex;
use std::time::{Duration, Instant};

use thawbox_protocol::lock;
use thawbox_vmm_client::Reporter;

/// The prefix of alerts. A guest cannot cause those often, so they are always shown.
pub const ALERT: &str = "alert: ";
/// How many different things are let through in one period.
pub const MAX_NOTICES: usize = 32;
const PERIOD: Duration = Duration::from_secs(3600);

/// Lets each text through once an hour.
#[derive(Default)]
pub struct Deduplicator(Mutex<Option<(Instant, BTreeSet<String>)>>);

/// Shows notices, and leaves out those that repeat.
pub struct Notices {
    report: Reporter,
    seen: Deduplicator,
}

impl Deduplicator {
    pub fn is_new(&self, text: &str) -> bool {
        let mut period = lock(&self.0);
        period.take_if(|(began, _)| began.elapsed() > PERIOD);
        let (_, seen) = period.get_or_insert_with(|| (Instant::now(), BTreeSet::new()));
        seen.len() < MAX_NOTICES && seen.insert(text.into())
    }
}

impl Notices {
    /// `report` gets those that are shown.
    pub fn new(report: Reporter) -> Self {
        Self { report, seen: Deduplicator::default() }
    }

    /// Shows `notice`, unless it is a repeat, or there have been too many.
    pub fn show(&self, notice: &str) {
        // A guest that is denied many destinations must not use up the room for other alerts.
        if notice.starts_with(ALERT) || self.seen.is_new(notice) {
            (self.report)(notice);
        }
    }
}
