//! Shorthand for the command lines that name a sandbox.

use std::fmt;
use std::net::SocketAddr;
use std::path::PathBuf;
use std::time::{SystemTime, UNIX_EPOCH};

use serde_json::Value;

use super::{Call, Host, Process, eventually};

/// How far a guest's clock may be from the host's. It is set by a message that a busy host can delay.
const CLOCK_SLACK_SECONDS: u64 = 10;

/// It displays as its id.
pub struct Sandbox<'a> {
    pub(super) host: &'a Host,
    pub id: String,
}

impl<'a> Sandbox<'a> {
    /// `thawbox` with these words, in which `ID` stands for this sandbox.
    pub fn call(&self, words: &str) -> Call {
        self.host.call(&words.replace("ID", &self.id))
    }

    pub fn exec(&self, options: &str) -> Call {
        self.call(&format!("exec {options} ID"))
    }

    /// Runs a script that must succeed, and returns its stdout.
    #[track_caller]
    pub fn sh(&self, script: &str) -> String {
        self.exec("").sh(script).succeeds()
    }

    /// Starts a script in the background, and returns its pid.
    #[track_caller]
    pub fn detach(&self, script: &str) -> u32 {
        self.exec("-d").sh(script).succeeds().trim_end().parse().expect("exec -d prints a pid")
    }

    pub fn attach(&self, pid: u32) -> Call {
        self.call(&format!("attach ID {pid}"))
    }

    #[track_caller]
    pub fn save(&self, name: &str) {
        self.call(&format!("snapshot save ID {name}")).succeeds();
    }

    /// Makes one fork.
    #[track_caller]
    pub fn fork(&self, options: &str) -> Sandbox<'a> {
        self.host.sandbox(self.call(&format!("fork ID {options}")).succeeds().trim_end())
    }

    /// The records of its audit log.
    #[track_caller]
    pub fn audit(&self) -> Vec<Value> {
        self.call("audit --json ID")
            .succeeds()
            .lines()
            .map(|line| serde_json::from_str(line).unwrap())
            .collect()
    }

    /// Expects a record in its audit log with all these members, and returns it.
    #[track_caller]
    pub fn record(&self, wanted: Value) -> Value {
        let records = self.audit();
        let members = wanted.as_object().unwrap();
        let found = records.iter().find(|record| members.iter().all(|(key, value)| record[key] == *value));
        found.unwrap_or_else(|| panic!("no {wanted} in {records:#?}")).clone()
    }

    pub fn log_path(&self) -> PathBuf {
        self.host.state(&format!("audit/{self}.jsonl"))
    }

    /// The address of its first forwarded port.
    #[track_caller]
    pub fn address(&self) -> SocketAddr {
        let policy: Value = serde_json::from_str(&self.call("policy ID").succeeds()).unwrap();
        policy["ports"][0].as_str().unwrap().rsplit_once(':').unwrap().0.parse().unwrap()
    }

    /// Its row in `ls`.
    #[track_caller]
    pub fn row(&self) -> Option<Value> {
        self.host.sandboxes().into_iter().find(|row| row["id"] == self.id)
    }

    #[track_caller]
    pub fn supervisor(&self) -> Process {
        Process::new(self.row().and_then(|row| row["pid"].as_u64()).expect("the sandbox has a supervisor"))
    }

    /// A command's row in `ps`.
    #[track_caller]
    pub fn command(&self, pid: u32) -> Value {
        let rows = self.call("ps --json ID").rows();
        rows.into_iter().find(|row| row["pid"] == pid).expect("the command is listed")
    }

    /// The pid of the command that started last.
    #[track_caller]
    pub fn latest_pid(&self) -> u32 {
        let pids = self.call("ps --json ID").rows().into_iter().filter_map(|row| row["pid"].as_u64());
        pids.max().expect("a command is listed") as u32
    }

    /// Waits for a command to end without reading its output, and returns its row in `ps`.
    #[track_caller]
    pub fn await_end(&self, pid: u32) -> Value {
        eventually("the command ends", || !self.command(pid)["exit_code"].is_null());
        self.command(pid)
    }

    /// Waits until exactly `count` processes in the guest have this name.
    #[track_caller]
    pub fn await_processes(&self, name: &str, count: usize) {
        eventually(&format!("{count} processes are named {name}"), || {
            let names = self.sh("cat /proc/[0-9]*/comm 2>/dev/null; true");
            names.lines().filter(|line| *line == name).count() == count
        });
    }

    /// Starts a command whose state is only in its memory, and returns its pid. See [`Self::count`].
    #[track_caller]
    pub fn start_counter(&self) -> u32 {
        self.sh("mkfifo ask answer");
        self.detach("n=0; while read _; do n=$((n + 1)); echo $n; echo $n >answer; done <>ask")
    }

    /// Has the counter print its next number, and returns that.
    #[track_caller]
    pub fn count(&self) -> u32 {
        self.sh("echo >ask; read n <answer; echo $n").trim_end().parse().unwrap()
    }

    /// Checks its clock and its hostname, and returns some of its random bytes.
    #[track_caller]
    pub fn check_identity(&self) -> String {
        let now = || SystemTime::now().duration_since(UNIX_EPOCH).unwrap().as_secs();
        let earliest = now() - CLOCK_SLACK_SECONDS;
        let answer = self.sh("od -An -N16 -tx1 /dev/urandom; date +%s; uname -n");
        let plausible = earliest..=now() + CLOCK_SLACK_SECONDS;
        let [random, time, hostname] = answer.lines().collect::<Vec<_>>()[..] else { panic!("{answer}") };
        assert!(plausible.contains(&time.parse().unwrap()), "the clock reads {time}, not {plausible:?}");
        assert_eq!(hostname, self.id);
        random.to_owned()
    }
}

impl fmt::Display for Sandbox<'_> {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        formatter.write_str(&self.id)
    }
}
