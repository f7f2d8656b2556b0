//! Why a sandbox has stopped running.

use std::fmt;

use serde::{Deserialize, Serialize};

/// Why a sandbox has stopped running. It crosses the control socket, so it only grows.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum EndReason {
    /// It is gone.
    Removed(Cause),
    /// It is stored, and can be resumed.
    Paused(Cause),
    /// It was to be removed, but is paused, because these files did not reach S3.
    Unsent(String),
    /// It is gone, because its VM or its supervisor has failed in this way.
    Crashed(String),
    /// It has crashed, and is paused as it was at its last pause.
    RolledBack(Rollback),
}

/// What has asked for a removal or a pause. It is stored with a pause, so it only grows.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Cause {
    /// A client.
    Requested,
    /// A client that gives up the writes which have not reached S3.
    Discarded,
    /// The end of its lease or timeout.
    Expired,
    /// The end of the time for which a server keeps it paused.
    ExpiredWhilePaused,
    /// The end of the command that it was started for.
    CommandEnded,
    /// The process that started it has dropped its handle.
    Dropped,
    /// A signal to its supervisor, as at a shutdown of the host.
    Terminated,
    /// The shutdown of its server.
    ServerShutdown,
}

/// A crash after which a sandbox went back to its last pause. Times are as RFC 3339 writes them.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
#[non_exhaustive]
pub struct Rollback {
    /// When it had been paused. All that it did after that pause is lost.
    pub paused_at: String,
    /// When the crash was noticed.
    pub noticed_at: String,
    /// What had failed.
    pub reason: String,
}

impl Rollback {
    /// From its fields, in their order.
    pub fn new(paused_at: String, noticed_at: String, reason: String) -> Self {
        Self { paused_at, noticed_at, reason }
    }
}

impl EndReason {
    /// Whether the sandbox still exists, and can be resumed.
    pub fn is_paused(&self) -> bool {
        matches!(self, Self::Paused(_) | Self::Unsent(_) | Self::RolledBack(_))
    }

    /// Whether its VM or its supervisor has failed.
    pub fn is_crash(&self) -> bool {
        matches!(self, Self::Crashed(_) | Self::RolledBack(_))
    }
}

impl fmt::Display for EndReason {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        let text = match self {
            Self::Removed(Cause::Requested) => "it was removed",
            Self::Removed(Cause::Discarded) => "it was removed, with no uploads to S3",
            Self::Removed(Cause::Expired) => "its lease ran out",
            Self::Removed(Cause::ExpiredWhilePaused) => "its time ran out while it was paused",
            Self::Removed(Cause::CommandEnded) => "its command has ended",
            Self::Removed(Cause::Dropped) => "the process that started it is done with it",
            Self::Removed(Cause::Terminated) => "its supervisor was told to end",
            Self::Removed(Cause::ServerShutdown) => "its server was told to end",
            Self::Paused(_) => "it was paused",
            Self::Unsent(files) => {
                &format!("it was paused and not removed, because files did not reach S3: {files}")
            }
            Self::Crashed(reason) => reason,
            Self::RolledBack(rollback) => &format!("it {rollback}"),
        };
        formatter.write_str(text)
    }
}

/// A sentence without its subject, which is the sandbox.
impl fmt::Display for Rollback {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        let Self { paused_at, noticed_at: _, reason } = self;
        write!(formatter, "has gone back to its pause of {paused_at}, and lost what it did since: {reason}")
    }
}
