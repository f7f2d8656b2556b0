//! One build: its state and its log.

use std::collections::VecDeque;
use std::sync::{Mutex, MutexGuard};

use serde::Serialize;
use thawbox_api::Config;
use thawbox_builder::{Failure, Line, Place};
use thawbox_protocol::lock;

use crate::error::ApiError;
use crate::time::{self, UnixMillis};

/// Past this much, the oldest entries are forgotten.
const MAX_LOG_BYTES: usize = 1 << 20;
const ENTRY_BYTES: usize = 128;
/// The most characters of a step that its entry shows.
const MAX_STEP: usize = 1024;

pub struct Job {
    /// A UUID.
    pub id: String,
    pub tenant: String,
    pub template: String,
    pub tags: Vec<String>,
    pub config: Config,
    pub created: UnixMillis,
    progress: Mutex<Progress>,
}

pub struct Progress {
    pub status: Status,
    pub updated: UnixMillis,
    /// For an error: the step, and what has happened.
    pub reason: Option<(String, String)>,
    entries: VecDeque<Entry>,
    bytes: usize,
    /// How many entries came before those.
    forgotten: usize,
}

#[derive(Clone, Copy, PartialEq, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum Status {
    Waiting,
    Building,
    Ready,
    Error,
}

#[derive(Clone, Serialize)]
pub struct Entry {
    pub timestamp: String,
    level: &'static str,
    message: String,
    step: String,
}

impl Job {
    pub fn new(id: String, tenant: &str, template: &str, tags: Vec<String>, config: Config) -> Self {
        let created = time::now();
        let progress = Progress {
            status: Status::Waiting,
            updated: created,
            reason: None,
            entries: VecDeque::new(),
            bytes: 0,
            forgotten: 0,
        };
        Self {
            id,
            tenant: tenant.into(),
            template: template.into(),
            tags,
            config,
            created,
            progress: progress.into(),
        }
    }

    pub fn progress(&self) -> MutexGuard<'_, Progress> {
        lock(&self.progress)
    }

    /// The name of its snapshot for each of its tags.
    pub fn names(&self) -> Vec<String> {
        self.tags.iter().map(|tag| format!("{}:{tag}", self.template)).collect()
    }

    pub fn log(&self, place: Place, line: Line) {
        let message = match line {
            Line::Step(text) => text.chars().take(MAX_STEP).collect(),
            Line::Note(text) | Line::Output(text) => text.into(),
        };
        self.progress().add("info", message, place);
    }

    pub fn finish(&self, outcome: Result<(), (Place, String)>) {
        let mut progress = self.progress();
        progress.status = if outcome.is_ok() { Status::Ready } else { Status::Error };
        progress.updated = time::now();
        if let Err((place, message)) = outcome {
            progress.add("error", message.clone(), place);
            progress.reason = Some((step_name(place), message));
        }
    }
}

impl Progress {
    /// Up to `limit` entries from the one at `offset`. A client counts those that it has had, so one that has been
    /// forgotten still has an entry.
    pub fn entries(&self, offset: usize, limit: usize) -> Vec<Entry> {
        let Some(first) = self.entries.front() else { return Vec::new() };
        let gap = Entry { level: "debug", message: "[dropped]".into(), ..first.clone() };
        let gaps = std::iter::repeat_n(gap, self.forgotten.saturating_sub(offset));
        gaps.chain(self.entries.iter().skip(offset.saturating_sub(self.forgotten)).cloned())
            .take(limit)
            .collect()
    }

    /// The entries that are kept.
    pub fn kept(&self) -> impl DoubleEndedIterator<Item = &Entry> {
        self.entries.iter()
    }

    fn add(&mut self, level: &'static str, message: String, place: Place) {
        self.bytes += ENTRY_BYTES + message.len();
        self.entries.push_back(Entry {
            timestamp: time::rfc3339(time::now()),
            level,
            message,
            step: step_name(place),
        });
        while self.bytes > MAX_LOG_BYTES
            && let Some(oldest) = self.entries.pop_front()
        {
            self.bytes -= ENTRY_BYTES + oldest.message.len();
            self.forgotten += 1;
        }
    }
}

/// For the tenant: it names none of the host's paths.
pub fn describe(Failure { place, cause, output, blocked }: Failure) -> (Place, String) {
    let mut message = format!("{place}: {}", ApiError::from(*cause).message);
    if !blocked.is_empty() {
        let flags = Vec::from_iter(blocked.iter().map(|rule| format!("--allow {rule}")));
        message += &format!(
            "; the network rules blocked it, and the server's `{}` would allow that",
            flags.join(" ")
        );
    }
    message.extend(output.iter().map(|line| format!("\n{line}")));
    (place, message)
}

fn step_name(place: Place) -> String {
    match place {
        Place::Line(number) | Place::Step(number) => number.to_string(),
        Place::Base => "base".into(),
        Place::Finalize => "finalize".into(),
    }
}
