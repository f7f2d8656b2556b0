//! What clients and a supervisor say to each other on its control socket.
//!
//! A connection starts with [`VERSION`] and one [`Call`], which gets one [`Answer`]. A supervisor can outlive
//! the release that started it, so these types only grow: add variants at the end, and change nothing else.

use std::time::{Duration, SystemTime};

use serde::{Deserialize, Serialize};
use serde_bytes::ByteBuf;
use thawbox_protocol::agent::Op;
use thawbox_protocol::monitor::Counters;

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
    /// Replaces only the part of the network rules that takes away.
    SetNarrow { deny: Vec<String>, except: Vec<String> },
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

/// A change to a sandbox's lease.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub enum Term {
    /// None.
    Keep,
    /// As for any use.
    Use,
    /// It ends no sooner than this long from now.
    AtLeast(Duration),
    /// It ends this long from now, whatever goes on until then.
    Fixed(Duration),
}

/// What a sandbox took of its host at one time.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct Sample {
    /// When.
    pub time: SystemTime,
    /// As [`crate::Stats::cpu_percent`].
    pub cpu_percent: f64,
    /// As [`crate::Stats::memory`].
    pub memory: u64,
    /// As [`crate::Stats::disk`].
    pub disk: u64,
}

#[cfg(test)]
mod tests {
    use std::fmt::Debug;

    use serde::de::DeserializeOwned;
    use thawbox_protocol::message::{decode, encode};

    use super::*;

    const TIME: Duration = Duration::new(5, 6);

    #[track_caller]
    fn pin<T: Debug + Serialize + DeserializeOwned>(value: T, body: &[u8]) {
        assert_eq!(&encode(&value).unwrap()[4..], body);
        assert_eq!(format!("{:?}", decode::<T>(body).unwrap()), format!("{value:?}"));
    }

    #[test]
    fn the_fixtures_of_calls_keep_their_bytes() {
        pin((VERSION, Call::Watch), &[1, 0]);
        pin(Call::Agent(Op::List), &[1, 3]);
        pin(Call::Remove, &[2]);
        pin(Call::RemoveAfter(7), &[3, 7]);
        pin(Call::Save, &[4]);
        pin(Call::Pause, &[5]);
        pin(Call::Counters, &[6]);
        pin(Call::Config, &[7]);
        pin(Call::SetEgress("{}".into()), b"\x08\x02{}");
        pin(Call::Stats, &[9]);
        pin(Call::AuditHead, &[10]);
        pin(Call::Lease(Term::Keep), &[11, 0]);
        pin(Call::Lease(Term::Use), &[11, 1]);
        pin(Call::Lease(Term::AtLeast(TIME)), &[11, 2, 5, 6]);
        pin(Call::Lease(Term::Fixed(TIME)), &[11, 3, 5, 6]);
        pin(Call::Samples, &[12]);
        pin(Call::SetNarrow { deny: vec!["*".into()], except: Vec::new() }, b"\x0d\x01\x01*\x00");
    }

    #[test]
    fn the_fixtures_of_answers_keep_their_bytes() {
        let sample = Sample { time: SystemTime::UNIX_EPOCH + TIME, cpu_percent: 2.0, memory: 7, disk: 8 };
        pin(Answer::Failed("m".into()), b"\x00\x01m");
        pin(Answer::Done, &[1]);
        pin(Answer::Status { pid: 7, lease: Some(TIME) }, &[2, 7, 1, 5, 6]);
        pin(Answer::Ended("r".into()), b"\x03\x01r");
        pin(Answer::Saved(ByteBuf::from("r")), b"\x04\x01r");
        pin(Answer::Counters(Counters { exits: 7, page_faults: 8, pager_faults: 9 }), &[5, 7, 8, 9]);
        pin(Answer::Config("{}".into()), b"\x06\x02{}");
        pin(Answer::Notice("n".into()), b"\x07\x01n");
        pin(Answer::Stats("{}".into()), b"\x08\x02{}");
        pin(Answer::AuditHead(Some(thawbox_audit::Head { seq: 7, hash: "h".into() })), b"\x09\x01\x07\x01h");
        pin(Answer::Lease(Some(TIME)), &[10, 1, 5, 6]);
        pin(Answer::Samples(vec![sample]), &[11, 1, 5, 6, 0, 0, 0, 0, 0, 0, 0, 0x40, 7, 8]);
    }
}
