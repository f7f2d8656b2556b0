//! What the server knows about a sandbox. It is kept in the sandbox's folder, so a paused one outlasts the server.

use std::collections::BTreeMap;
use std::time::{Duration, SystemTime};

use serde::{Deserialize, Serialize};

use crate::tenants::Wish;

pub const FORMAT: u32 = 1;

/// Milliseconds since the Unix epoch.
pub type Moment = u64;

/// A later release can add fields with defaults.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Record {
    pub format: u32,
    pub tenant: String,
    /// As its client named it.
    pub template: String,
    pub wish: Wish,
    /// Its vCPUs, and its bytes of memory and of disk.
    pub size: (u32, u64, u64),
    pub metadata: BTreeMap<String, String>,
    pub claim: Option<Claim>,
    /// For its commands and files.
    pub access_token: String,
    /// For its ports.
    pub traffic_token: String,
    pub has_public_ports: bool,
    /// What its servers are told is their host.
    pub host_mask: Option<String>,
    /// Whether a request into it resumes it.
    pub resumes_itself: bool,
    /// The seconds that its client last gave it. Without them, it has a lease.
    pub timeout: Option<u64>,
    /// The seconds for which it is kept while it is paused.
    pub retention: Option<u64>,
    /// When it last started or resumed.
    pub started: Moment,
    /// When its timeout ends.
    pub deadline: Option<Moment>,
    pub rest: Option<Rest>,
}

/// A key under which there is at most one sandbox.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Claim {
    pub key: Key,
    /// A hash of the request. Another one with the same key is a mistake.
    pub request: String,
}

#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Key {
    Session(String),
    Idempotency(String),
}

/// A pause.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Rest {
    pub since: Moment,
    /// Whether it was the server's end that paused it, which its client knows nothing of.
    pub is_forced: bool,
    /// If so, the milliseconds for which it would have run on. They count only while a server runs.
    pub left: Option<u64>,
    /// Whether it stays after them.
    pub is_kept: bool,
}

impl Rest {
    /// One that somebody has asked for, or that a lease has brought about.
    pub fn from_now() -> Self {
        Self { since: now(), is_forced: false, left: Some(0), is_kept: true }
    }

    /// From when it counts as paused.
    pub fn due(&self) -> Option<Moment> {
        Some(self.since.saturating_add(self.left?))
    }
}

impl Record {
    /// When it is removed, if it stays paused.
    pub fn expiry(&self) -> Option<Moment> {
        let rest = self.rest?;
        let seconds = if rest.is_kept { self.retention? } else { 0 };
        Some(rest.due()?.saturating_add(seconds.saturating_mul(1000)))
    }

    pub fn wakes_on_use(&self) -> bool {
        self.resumes_itself || self.rest.is_some_and(|rest| rest.is_forced)
    }
}

pub fn now() -> Moment {
    moment(SystemTime::now())
}

pub fn moment(time: SystemTime) -> Moment {
    time.duration_since(SystemTime::UNIX_EPOCH).unwrap_or_default().as_millis() as u64
}

pub fn after(time: Duration) -> Moment {
    now().saturating_add(time.as_millis().try_into().unwrap_or(u64::MAX))
}

/// As RFC 3339 writes it, which ends with the year 9999.
pub fn written(moment: Moment) -> String {
    let since = Duration::from_millis(moment.min(253_402_300_799_999));
    humantime::format_rfc3339_millis(SystemTime::UNIX_EPOCH + since).to_string()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_fixture_of_the_first_format_is_read_and_written_again() {
        let stored = include_str!("../../fixtures/served-1.json");
        let record: Record = serde_json::from_str(stored).unwrap();
        assert_eq!((record.format, record.size), (FORMAT, (2, 1 << 30, 1 << 32)));
        assert_eq!(record.claim, Some(Claim { key: Key::Session("chat".into()), request: "hash".into() }));
        assert_eq!(record.expiry(), Some(361_000));
        assert_eq!(serde_json::to_string(&record).unwrap(), stored.split_whitespace().collect::<String>());
    }

    #[test]
    fn retention_counts_from_when_a_sandbox_would_have_been_paused_anyway() {
        let expiry = |left, is_kept, retention| {
            let rest = Some(Rest { since: 1000, is_forced: true, left, is_kept });
            Record { rest, retention, ..Record::default() }.expiry()
        };
        assert_eq!(
            [expiry(Some(5), false, Some(7)), expiry(Some(5), true, Some(7))],
            [Some(1005), Some(8005)]
        );
        assert_eq!([expiry(Some(5), true, None), expiry(None, false, Some(7))], [None, None]);
    }
}
