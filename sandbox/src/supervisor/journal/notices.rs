//! Lines for a person, of which a guest cannot cause a flood.

use std::collections::BTreeSet;
use std::sync::Mutex;
use std::time::{Duration, Instant};

use thawbox_machine::Reporter;

use crate::supervisor::lock;

/// How many different things are let through in one period.
pub const MAX_NOTICES: usize = 32;
const PERIOD: Duration = Duration::from_secs(3600);

/// Lets each text through once an hour.
#[derive(Default)]
pub struct Sieve(Mutex<Option<(Instant, BTreeSet<String>)>>);

/// Shows the notices that get through a sieve.
pub struct Notices {
    report: Reporter,
    sieve: Sieve,
}

impl Sieve {
    pub fn admits(&self, text: &str) -> bool {
        let mut period = lock(&self.0);
        period.take_if(|(began, _)| began.elapsed() > PERIOD);
        let (_, seen) = period.get_or_insert_with(|| (Instant::now(), BTreeSet::new()));
        seen.len() < MAX_NOTICES && seen.insert(text.into())
    }
}

impl Notices {
    pub fn new(report: Reporter) -> Self {
        Self { report, sieve: Sieve::default() }
    }

    pub fn show(&self, notice: &str) {
        // A guest that is denied many destinations must not use up the room for other alerts.
        if notice.starts_with(super::ALERT) || self.sieve.admits(notice) {
            (self.report)(notice);
        }
    }
}
