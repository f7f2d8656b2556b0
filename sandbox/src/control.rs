//! What clients and a supervisor say to each other on its control socket.
//!
//! A connection starts with [`VERSION`] and one [`Call`], which gets one [`Answer`]. A supervisor can outlive
//! the release that started it, so these types only grow: add variants at the end, and change nothing else.

use std::time::Duration;

use serde::{Deserialize, Serialize};
use serde_bytes::ByteBuf;
use thawbox_protocol::agent::Op;
use thawbox_protocol::monitor::Counters;

use crate::serving::{Sample, Term};

pub const VERSION: u16 = 1;

#[derive(Debug, Serialize, Deserialize)]
pub enum Call {
    /// Answered with [`Answer::Status`], and later with [`Answer::Ended`]. It is no use of the lease.
    Watch,
    /// After [`Answer::Done`], the connection leads to the guest's agent, which has been asked for this.
    Agent(Op),
    /// Answered once the VM is gone.
    Remove,
    /// Removes the sandbox once this command has ended, and no client is left.
    RemoveAfter(u32),
    /// Answered with [`Answer::Saved`].
    Save,
    /// Answered once the sandbox is stored and its VM is gone.
    Pause,
    /// Answered with [`Answer::Counters`].
    Counters,
    /// Answered with [`Answer::Config`].
    Config,
    /// Replaces the network rules with these, as JSON.
    SetEgress(String),
    /// Answered with [`Answer::Stats`]. It is no use of the lease.
    Stats,
    /// Answered with [`Answer::AuditHead`]. It is no use of the lease.
    AuditHead,
    /// Answered with [`Answer::Lease`]. It is no use of the lease, unless it says so.
    Lease(Term),
    /// Answered with [`Answer::Samples`]. It is no use of the lease.
    Samples,
}

impl Call {
    pub fn is_use(&self) -> bool {
        match self {
            // One that is forgotten must not keep a sandbox for ever.
            Self::Agent(Op::File(request)) => !request.is_watch(),
            call => {
                !matches!(call, Self::Watch | Self::Stats | Self::AuditHead | Self::Lease(_) | Self::Samples)
            }
        }
    }
}

#[derive(Debug, Serialize, Deserialize)]
pub enum Answer {
    Failed(String),
    Done,
    Status {
        /// The supervisor's process id.
        pid: u32,
        /// What is left of the lease, if there is one.
        lease: Option<Duration>,
    },
    /// Why the sandbox has stopped.
    Ended(String),
    /// A stored [`crate::state::Record`], whose files are in the home folder.
    Saved(ByteBuf),
    Counters(Counters),
    /// The sandbox's settings, as JSON.
    Config(String),
    /// Between the two answers to [`Call::Watch`]: an alert, for a person.
    Notice(String),
    /// [`crate::Stats`], as JSON.
    Stats(String),
    /// The audit log's last record, unless that has yet to be written.
    AuditHead(Option<thawbox_audit::Head>),
    /// What is left of the lease, if there is one.
    Lease(Option<Duration>),
    Samples(Vec<Sample>),
}
