//! Follows each command from its start to its end, for the audit log.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::time::{Duration, Instant};

use serde_json::json;
use thawbox_audit::Source;
use thawbox_protocol::agent::{Bytes, Exec, Op, Reply, Stream};
use thawbox_protocol::message::asynchronous::receive;
use tokio::sync::watch;

use super::Supervisor;
use crate::config::DEFAULT_IMAGE;
use crate::{Error, Exit, Time, printable};

/// The most bytes of a command's arguments that are recorded, and of the names of its variables.
const MAX_ARGUMENTS: usize = 64 << 10;
const MAX_NAMES: usize = 4 << 10;
/// How long a client that has heard of a command's end is held back, so that the log has it first.
const HEAD_START: Duration = Duration::from_secs(5);

/// The commands whose end has not been recorded. A guest chooses their pids, so they have keys of their own.
pub type Trails = watch::Sender<BTreeMap<u64, Trail>>;

pub struct Trail {
    /// The number of its record, and its start, unless it was started before a save.
    origin: Option<(u64, Instant)>,
    pid: Option<u32>,
    /// Of stdout and of stderr: the first bytes, and how many there were.
    streams: [(Vec<u8>, u64); 2],
    /// Whether the supervisor reads it itself, since no client of its own is left.
    is_observed: bool,
    is_overdue: bool,
}

impl Supervisor {
    /// Records a command that is about to be started, and returns its key. `env` is what its client has set.
    pub(super) fn begin_trail(&self, exec: &Exec, env: &[(Bytes, Bytes)]) -> Result<u64, Error> {
        let text = |bytes: &[u8]| String::from_utf8_lossy(&bytes[..bytes.len().min(MAX_NAMES)]).into_owned();
        let ((argv, is_cut), (names, _)) = {
            let redactor = &mut self.journal.log().redactor;
            env.iter()
                .for_each(|(name, value)| redactor.notice(&text(name), &String::from_utf8_lossy(value)));
            let names: Vec<_> = env.iter().map(|(name, _)| name).collect();
            (redactor.scrub_arguments(&exec.argv, MAX_ARGUMENTS), redactor.scrub_arguments(&names, MAX_NAMES))
        };
        let default_user = if self.image.name == DEFAULT_IMAGE { "user" } else { "(default)" };
        let details = json!({
            "argv": argv,
            "argv_cut": is_cut.then_some(true),
            "dir": exec.dir.as_ref().map_or("~".into(), |folder| text(folder)),
            "user": text(exec.user.as_deref().unwrap_or(default_user).as_bytes()),
            "env": names,
            "terminal": exec.terminal.map(|_| true),
            "timeout_ms": exec.timeout.map(|time| time.as_millis() as u64),
        });
        self.catch_up();
        let number = self.journal.announce("command", details)?;
        let key = self.add_trail(Some((number, Instant::now())), None);
        // The record is only kept for later, so the command must not run.
        self.journal
            .admit()
            .inspect_err(|error| self.conclude(key, Source::Supervisor, Err(&error.to_string())))?;
        Ok(key)
    }

    /// Follows a command that was running when the sandbox was saved.
    pub(super) fn resume_trail(self: &Arc<Self>, pid: u32) {
        self.observe(self.add_trail(None, Some(pid)));
    }

    fn add_trail(&self, origin: Option<(u64, Instant)>, pid: Option<u32>) -> u64 {
        let key = self.next_trail.fetch_add(1, Ordering::Relaxed);
        let trail = Trail { origin, pid, streams: Default::default(), is_observed: false, is_overdue: false };
        self.trails.send_modify(|trails| drop(trails.insert(key, trail)));
        key
    }

    /// Takes in what the guest says of a command.
    pub(super) fn extend_trail(&self, key: u64, reply: &Reply) {
        let room = self.config.audit.output();
        let grow = |stream: Stream, bytes: &[u8], count: u64| {
            self.with_trail(key, |trail| {
                let (head, total) = &mut trail.streams[stream as usize];
                if head.len() as u64 == *total {
                    head.extend(&bytes[..bytes.len().min((room - *total) as usize)]);
                }
                *total = total.saturating_add(count);
            });
        };
        match reply {
            Reply::Started { pid, .. } => _ = self.with_trail(key, |trail| *trail.pid.get_or_insert(*pid)),
            Reply::Output(stream, bytes) => grow(*stream, bytes, bytes.len() as u64),
            Reply::Dropped(stream, count) => grow(*stream, &[], *count),
            Reply::Exited(exit) => self.conclude(key, Source::Guest, Ok((*exit).into())),
            Reply::Failed(failure) => self.conclude(key, Source::Guest, Err(&printable(&failure.message))),
            Reply::Done | Reply::Processes(_) => {}
        }
    }

    /// Follows a command, unless it has ended, without holding it back or taking more of its output than is recorded.
    pub(super) fn observe(self: &Arc<Self>, key: u64) {
        let place = self.with_trail(key, |trail| {
            trail.is_observed = true;
            (trail.pid, trail.streams.each_ref().map(|(_, total)| *total))
        });
        let (supervisor, limit) = (Arc::clone(self), self.config.audit.output());
        let (pid, offsets) = match place {
            Some((Some(pid), offsets)) => (pid, offsets),
            _ => {
                return self.conclude(
                    key,
                    Source::Supervisor,
                    Err("the guest had not confirmed it when its client left"),
                );
            }
        };
        tokio::spawn(async move {
            if let Ok(mut guest) = supervisor.machine.request(Op::Observe { pid, offsets, limit }).await {
                while let Ok(reply) = receive(&mut guest).await {
                    supervisor.extend_trail(key, &reply);
                    if !supervisor.trails.borrow().contains_key(&key) {
                        return;
                    }
                }
            }
            supervisor.conclude(
                key,
                Source::Supervisor,
                Err("the connection to the guest was lost before it ended"),
            );
        });
    }

    /// Waits for the record of the end of a command that is known to have ended.
    pub(super) async fn await_trail(&self, pid: u32) {
        let is_pending = |trail: &Trail| trail.is_observed && trail.pid == Some(pid);
        let mut trails = self.trails.subscribe();
        let _ = tokio::time::timeout(HEAD_START, trails.wait_for(|trails| !trails.values().any(is_pending)))
            .await;
    }

    /// Raises an alert, once, for each command that has run for longer than `expected`.
    pub(super) fn review_trails(&self, expected: Duration) {
        let mut late = Vec::new();
        self.trails.send_modify(|trails| {
            for trail in trails.values_mut().filter(|trail| !trail.is_overdue) {
                let origin = trail.origin.filter(|(_, began)| began.elapsed() > expected);
                trail.is_overdue = origin.is_some();
                late.extend(origin.map(|(number, _)| number));
            }
        });
        for number in late {
            let message = format!("the command of audit record {number} has run for over {}", Time(expected));
            self.journal.alert(Source::Supervisor, "command_time", &message);
        }
    }

    /// Records that the commands which are left end with the sandbox.
    pub(super) fn abandon_trails(&self) {
        let keys: Vec<_> = self.trails.borrow().keys().copied().collect();
        keys.into_iter()
            .for_each(|key| self.conclude(key, Source::Supervisor, Err("the sandbox ended first")));
    }

    pub(super) fn conclude(&self, key: u64, source: Source, outcome: Result<Exit, &str>) {
        // Whoever finds the trail gone may end the log, so the record is written under the same lock.
        self.trails.send_modify(|trails| {
            trails.remove(&key).into_iter().for_each(|trail| self.record_exit(trail, source, outcome));
        });
    }

    fn record_exit(
        &self,
        Trail { origin, pid, streams, .. }: Trail,
        source: Source,
        outcome: Result<Exit, &str>,
    ) {
        // A save then no longer counts it as running.
        if outcome.is_ok() && pid.is_some_and(|pid| self.commands().remove(&pid)) {
            self.lease.note_use(Duration::ZERO);
        }
        let [(stdout, stdout_bytes), (stderr, stderr_bytes)] = streams.map(|(head, total)| {
            let text = self.journal.log().redactor.scrub(&head, total > head.len() as u64);
            // What was secret to a command from before a save is no longer known.
            (Some(text).filter(|text| !text.is_empty() && origin.is_some()), total)
        });
        let details = json!({
            "command": origin.map(|(number, _)| number),
            "pid": pid,
            "exit_code": outcome.ok().map(|exit| exit.code),
            "reason": outcome.ok().map(|exit| exit.reason),
            "error": outcome.err(),
            "duration_ms": origin.map(|(_, began)| began.elapsed().as_millis() as u64),
            "stdout": stdout,
            "stdout_bytes": stdout_bytes,
            "stderr": stderr,
            "stderr_bytes": stderr_bytes,
        });
        self.catch_up();
        self.journal.record(source, "exit", details);
    }

    /// It wakes nobody.
    fn with_trail<T>(&self, key: u64, change: impl FnOnce(&mut Trail) -> T) -> Option<T> {
        let mut result = None;
        self.trails.send_if_modified(|trails| {
            result = trails.get_mut(&key).map(change);
            false
        });
        result
    }
}
