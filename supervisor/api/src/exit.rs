//! How a command ended.

use std::time::Duration;

use serde::Serialize;
use thawbox_guest_protocol::agent::{self, Status};

const TIMEOUT_CODE: u8 = 124;

/// How a command ended.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Exit {
    /// Its own status, 128 + N for signal N, or 124 after a timeout.
    pub code: u8,
    /// What ended it.
    pub reason: Reason,
    /// How many of its processes were killed for lack of memory. It may have succeeded even so.
    pub oom_kills: u32,
}

/// What ended a command.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "lowercase")]
#[non_exhaustive]
pub enum Reason {
    /// It exited.
    Exited,
    /// A signal killed it.
    Signal,
    /// Its timeout passed.
    Timeout,
    /// It failed after the guest's kernel had killed it, or one of its descendants, for lack of memory.
    Oom,
}

/// A command that is running in a sandbox, or has lately ended.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct ProcessInfo {
    /// Its id.
    pub pid: u32,
    /// Who runs it, in the guest's words.
    pub user: String,
    /// Its first 512 bytes of arguments, in the guest's words.
    pub argv: Vec<String>,
    /// How long it has been running, or ran.
    pub duration: Duration,
    /// How it ended, unless it is still running.
    pub exit: Option<Exit>,
}

impl From<agent::Exit> for Exit {
    fn from(agent::Exit { status, timed_out, oom_kills }: agent::Exit) -> Self {
        let (code, reason) = match status {
            _ if timed_out => (TIMEOUT_CODE, Reason::Timeout),
            Status::Code(code) => (code, Reason::Exited),
            Status::Signal(number) => (number.saturating_add(128), Reason::Signal),
        };
        let starved = oom_kills > 0 && code != 0 && !timed_out;
        Self { code, reason: if starved { Reason::Oom } else { reason }, oom_kills }
    }
}

impl From<agent::ProcessInfo> for ProcessInfo {
    fn from(agent::ProcessInfo { pid, argv, user, age, ended }: agent::ProcessInfo) -> Self {
        Self {
            pid,
            user,
            argv: argv.iter().map(|argument| String::from_utf8_lossy(argument).into_owned()).collect(),
            duration: age.saturating_sub(ended.map_or(Duration::ZERO, |(_, ago)| ago)),
            exit: ended.map(|(exit, _)| exit.into()),
        }
    }
}
