//! Follows each command from its start to its end, for the audit log.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use serde_json::json;
use thawbox_api::config::{DEFAULT_IMAGE, Time};
use thawbox_api::{Error, Exit};
use thawbox_audit::Source;
use thawbox_guest_protocol::agent::{Bytes, Exec, Op, Reply, Stream};
use thawbox_protocol::lock;
use thawbox_protocol::message::asynchronous::receive;
use thawbox_protocol::text::printable;
use tokio::sync::watch;

use super::{AuditSink, VolumeAudit};
use crate::agent::Agent;
use crate::lease::Lease;

/// The most bytes of a command's arguments that are recorded, and of the names of its variables.
const MAX_ARGUMENTS: usize = 64 << 10;
const MAX_NAMES: usize = 4 << 10;
/// How long a client that has heard of a command's end is held back, so that the log has it first.
const RECORD_TIMEOUT: Duration = Duration::from_secs(5);
/// A first command that runs for longer than this has got going.
const STARTUP_TIME: Duration = Duration::from_secs(5);

pub struct CommandAudit {
    agent: Arc<Agent>,
    audit: Arc<AuditSink>,
    volumes: Arc<VolumeAudit>,
    lease: Arc<Lease>,
    /// How many bytes of each stream are recorded.
    max_output: u64,
    /// The commands whose end has not been recorded. A guest chooses their pids, so they have keys of their own.
    open: watch::Sender<BTreeMap<u64, OpenCommand>>,
    next_key: AtomicU64,
    /// The pids of those that are not known to have ended, which extend the lease.
    running: Mutex<BTreeSet<u32>>,
    /// `None` until a client starts a command, and then whether any such has ended.
    has_any_ended: watch::Sender<Option<bool>>,
}

struct OpenCommand {
    /// The number of its record, and its start, unless it was started before a save.
    origin: Option<(u64, Instant)>,
    pid: Option<u32>,
    /// Of stdout and of stderr: the first bytes, and how many there were.
    streams: [(Vec<u8>, u64); 2],
    /// Whether the supervisor reads it itself, since no client of its own is left.
    is_observed: bool,
    is_overdue: bool,
}

impl CommandAudit {
    pub fn new(
        agent: Arc<Agent>,
        audit: Arc<AuditSink>,
        volumes: Arc<VolumeAudit>,
        lease: Arc<Lease>,
        max_output: u64,
    ) -> Self {
        let (open, next_key, running, has_any_ended) = Default::default();
        Self { agent, audit, volumes, lease, max_output, open, next_key, running, has_any_ended }
    }

    /// Waits until the first command since the start has ended, or has got going.
    pub async fn first_command_settled(&self) {
        let mut state = self.has_any_ended.subscribe();
        // Neither can fail, since `self` holds the sender.
        let _ = state.wait_for(Option::is_some).await.is_ok();
        let _ =
            tokio::time::timeout(STARTUP_TIME, state.wait_for(|state| *state == Some(true))).await.is_ok();
    }

    /// For learning a working set, a connection to one of the guest's ports counts as a command.
    pub fn note_visit(&self, has_ended: bool) {
        self.has_any_ended.send_modify(|state| *state = (*state).max(Some(has_ended)));
    }

    pub fn has_any_ended(&self) -> bool {
        *self.has_any_ended.borrow() == Some(true)
    }

    pub fn running(&self) -> BTreeSet<u32> {
        lock(&self.running).clone()
    }

    pub fn note_running(&self, pid: u32) {
        lock(&self.running).insert(pid);
    }

    /// Returns whether the command had counted as running.
    pub fn note_ended(&self, pid: u32) -> bool {
        lock(&self.running).remove(&pid)
    }

    /// Records a command that is about to be started in `image`, and returns its key. `env` is what its client has set.
    pub fn begin(&self, exec: &Exec, env: &[(Bytes, Bytes)], image: &str) -> Result<u64, Error> {
        let text = |bytes: &[u8]| String::from_utf8_lossy(&bytes[..bytes.len().min(MAX_NAMES)]).into_owned();
        let ((argv, is_cut), (names, _)) = {
            let redactor = &mut self.audit.log().redactor;
            for (name, value) in env {
                redactor.observe_variable(&text(name), &String::from_utf8_lossy(value));
            }
            let names: Vec<_> = env.iter().map(|(name, _)| name).collect();
            (redactor.scrub_arguments(&exec.argv, MAX_ARGUMENTS), redactor.scrub_arguments(&names, MAX_NAMES))
        };
        let default_user = if image == DEFAULT_IMAGE { "user" } else { "(default)" };
        let details = json!({
            "argv": argv,
            "argv_cut": is_cut.then_some(true),
            "dir": exec.dir.as_ref().map_or("~".into(), |folder| text(folder)),
            "user": text(exec.user.as_deref().unwrap_or(default_user).as_bytes()),
            "env": names,
            "terminal": exec.terminal.map(|_| true),
            "timeout_ms": exec.timeout.map(|time| time.as_millis() as u64),
        });
        self.volumes.catch_up();
        let number = self.audit.record_before("command", details)?;
        let key = self.add(Some((number, Instant::now())), None);
        self.has_any_ended.send_modify(|state| *state = state.or(Some(false)));
        // If the record has not reached the file, the command must not run.
        self.audit
            .ensure_writable()
            .inspect_err(|error| self.conclude(key, Source::Supervisor, Err(&error.to_string())))?;
        Ok(key)
    }

    /// Follows a command that was running when the sandbox was saved.
    pub fn inherit(self: &Arc<Self>, pid: u32) {
        self.note_running(pid);
        self.observe(self.add(None, Some(pid)));
    }

    fn add(&self, origin: Option<(u64, Instant)>, pid: Option<u32>) -> u64 {
        let key = self.next_key.fetch_add(1, Ordering::Relaxed);
        let command =
            OpenCommand { origin, pid, streams: Default::default(), is_observed: false, is_overdue: false };
        self.open.send_modify(|open| drop(open.insert(key, command)));
        key
    }

    /// Takes in what the guest says of a command.
    pub fn note_reply(&self, key: u64, reply: &Reply) {
        let room = self.max_output;
        let grow = |stream: Stream, bytes: &[u8], count: u64| {
            self.with_command(key, |command| {
                let (head, total) = &mut command.streams[stream as usize];
                if head.len() as u64 == *total {
                    head.extend(&bytes[..bytes.len().min((room - *total) as usize)]);
                }
                *total = total.saturating_add(count);
            });
        };
        match reply {
            Reply::Started { pid, .. } => {
                _ = self.with_command(key, |command| *command.pid.get_or_insert(*pid))
            }
            Reply::Output(stream, bytes) => grow(*stream, bytes, bytes.len() as u64),
            Reply::Dropped(stream, count) => grow(*stream, &[], *count),
            Reply::Exited(exit) => self.conclude(key, Source::Guest, Ok((*exit).into())),
            Reply::Failed(failure) => self.conclude(key, Source::Guest, Err(&printable(&failure.message))),
            Reply::Done | Reply::Processes(_) | Reply::Time(_) => {}
        }
    }

    /// Follows a command, unless it has ended, without holding it back or taking more of its output than is recorded.
    pub fn observe(self: &Arc<Self>, key: u64) {
        let place = self.with_command(key, |command| {
            command.is_observed = true;
            (command.pid, command.streams.each_ref().map(|(_, total)| *total))
        });
        let commands = Arc::clone(self);
        let limit = self.max_output;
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
            if let Ok(mut guest) = commands.agent.vm.request(Op::Observe { pid, offsets, limit }).await {
                while let Ok(reply) = receive(&mut guest).await {
                    commands.note_reply(key, &reply);
                    if !commands.open.borrow().contains_key(&key) {
                        return;
                    }
                }
            }
            commands.conclude(
                key,
                Source::Supervisor,
                Err("the connection to the guest was lost before it ended"),
            );
        });
    }

    /// Waits for the record of the end of a command that is known to have ended.
    pub async fn wait_for_record(&self, pid: u32) {
        let is_pending = |command: &OpenCommand| command.is_observed && command.pid == Some(pid);
        let mut open = self.open.subscribe();
        let _ =
            tokio::time::timeout(RECORD_TIMEOUT, open.wait_for(|open| !open.values().any(is_pending))).await;
    }

    /// Raises an alert, once, for each command that has run for longer than `expected`.
    pub fn alert_on_slow(&self, expected: Duration) {
        let mut late = Vec::new();
        self.open.send_modify(|open| {
            for command in open.values_mut().filter(|command| !command.is_overdue) {
                let origin = command.origin.filter(|(_, began)| began.elapsed() > expected);
                command.is_overdue = origin.is_some();
                late.extend(origin.map(|(number, _)| number));
            }
        });
        for number in late {
            let message = format!("the command of audit record {number} has run for over {}", Time(expected));
            self.audit.alert(Source::Supervisor, "command_time", &message);
        }
    }

    /// Records that the commands which are left end with the sandbox.
    pub fn abandon_all(&self) {
        let keys: Vec<_> = self.open.borrow().keys().copied().collect();
        for key in keys {
            self.conclude(key, Source::Supervisor, Err("the sandbox ended first"));
        }
    }

    pub fn conclude(&self, key: u64, source: Source, outcome: Result<Exit, &str>) {
        // Whoever finds the command gone may end the log, so the record is written under the same lock.
        self.open.send_modify(|open| {
            if let Some(command) = open.remove(&key) {
                self.record_exit(command, source, outcome);
            }
        });
    }

    fn record_exit(
        &self,
        OpenCommand { origin, pid, streams, .. }: OpenCommand,
        source: Source,
        outcome: Result<Exit, &str>,
    ) {
        if origin.is_some() && outcome.is_ok() {
            self.has_any_ended.send_replace(Some(true));
        }
        // A save then no longer counts it as running.
        if outcome.is_ok() && pid.is_some_and(|pid| self.note_ended(pid)) {
            self.lease.note_use(Duration::ZERO);
        }
        let [(stdout, stdout_bytes), (stderr, stderr_bytes)] = streams.map(|(head, total)| {
            let text = self.audit.log().redactor.scrub(&head, total > head.len() as u64);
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
        self.volumes.catch_up();
        self.audit.record(source, "exit", details);
    }

    /// Changes an open command, without waking the watchers of `open`.
    fn with_command<T>(&self, key: u64, change: impl FnOnce(&mut OpenCommand) -> T) -> Option<T> {
        let mut result = None;
        self.open.send_if_modified(|open| {
            result = open.get_mut(&key).map(change);
            false
        });
        result
    }
}
