//! What clients and a supervisor say to each other on its control socket.
//!
//! A connection starts with [`VERSION`] and one [`ControlRequest`], which gets one [`ControlResponse`]. A supervisor
//! can outlive the release that started it, so these types only grow: add variants at the end, and change nothing else.

use std::time::Duration;

use serde::{Deserialize, Serialize};
use serde_bytes::ByteBuf;
use thawbox_guest_protocol::agent::Op;
use thawbox_protocol::monitor::Counters;

use crate::config::Port;
use crate::error::WireError;
use crate::{Cause, ClientSecrets, Costs, EndReason, Sample};

/// The version of this protocol.
pub const VERSION: u16 = 1;

/// What a client asks. The response is `Done`, unless another is named, or `Error`.
#[derive(Debug, Serialize, Deserialize)]
pub enum ControlRequest {
    /// Gets `Status`, then any number of `Notice`s, and `EndedBecause` once the sandbox has ended.
    Watch,
    /// After `Done`, the connection leads to the guest's agent, which has been asked for this.
    Agent(Op),
    /// Uploads the unsent writes and removes the sandbox. It is answered once the VM is gone.
    Remove,
    /// Removes the sandbox once this command has ended, and no client is left.
    RemoveAfter(u32),
    /// Gets `Saved`.
    Save,
    /// It is answered once the sandbox is stored and its VM is gone.
    Pause,
    /// Gets `Counters`. Only clients of the first release send it.
    Counters,
    /// Gets `Config`.
    Config,
    /// Replaces the network rules with these, as JSON.
    SetEgress(String),
    /// Gets `Stats`.
    Stats,
    /// Gets `AuditHead`.
    AuditHead,
    /// Gets `Lease`.
    Lease(LeaseChange),
    /// Gets `Samples`.
    Samples,
    /// Replaces only the narrowing of the network rules.
    SetNarrow {
        /// What is given up.
        deny: Vec<String>,
        /// What is kept even so.
        except: Vec<String>,
    },
    /// As `Remove`, with no uploads to S3.
    Discard,
    /// As `Remove`, with a cause for the audit log.
    RemoveBecause(Cause),
    /// As `Pause`, with a cause that is stored with it.
    PauseBecause(Cause),
    /// Asks why a connection to the agent has ended early. Gets `Error` if the supervisor knows.
    Diagnose,
    /// Gets the credentials of the S3 mounts ahead of their first use.
    FetchCredentials,
    /// As `Save`, but the files need not outlast a power cut.
    SaveForFork,
    /// Gets `Costs`.
    Costs,
    /// As `Save`, without the memory.
    SaveDisk,
    /// As `Pause`, without the memory.
    PauseDisk,
    /// Gets `Blocked`.
    Blocked,
    /// Saves the sandbox as its last pause, to which it goes back after a crash.
    Checkpoint,
    /// Replaces what a server's client has added to the sandbox's requests.
    SetClientSecrets(ClientSecrets),
    /// Listens on one more port of the host. Gets `Port`.
    OpenPort(Port),
    /// Stops listening on this port of the host. Its connections carry on.
    ClosePort(u16),
    /// Gets `Totals` at once, at each interval of the alerts, and when the sandbox has ended.
    WatchTotals,
}

impl ControlRequest {
    /// Whether it counts as a use of the sandbox.
    pub fn extends_lease(&self) -> bool {
        match self {
            // A watch that is forgotten must not keep a sandbox for ever.
            Self::Agent(Op::File(request)) => !request.is_watch(),
            Self::Watch
            | Self::WatchTotals
            | Self::Config
            | Self::PauseBecause(_)
            | Self::Stats
            | Self::AuditHead
            | Self::Lease(_)
            | Self::Samples
            | Self::Blocked
            | Self::Checkpoint
            | Self::SetClientSecrets(_)
            | Self::Diagnose => false,
            _ => true,
        }
    }
}

/// What a supervisor answers.
#[derive(Debug, Serialize, Deserialize)]
pub enum ControlResponse {
    /// An error that has only a message. It is the answer to a request that the supervisor does not know.
    Failed(String),
    /// Success.
    Done,
    /// The first response to `Watch`.
    Status {
        /// The supervisor's process id.
        pid: u32,
        /// What is left of the lease, if there is one.
        lease: Option<Duration>,
    },
    /// What supervisors of the first release send in the place of `EndedBecause`.
    Ended(String),
    /// An encoded snapshot record, whose files are in the home folder.
    Saved(ByteBuf),
    /// What the guest has cost so far.
    Counters(Counters),
    /// The sandbox's settings, as JSON.
    Config(String),
    /// An alert, for a person.
    Notice(String),
    /// [`crate::Stats`], as JSON.
    Stats(String),
    /// The audit log's last record, unless that has yet to be written.
    AuditHead(Option<thawbox_audit::Head>),
    /// What is left of the lease, if there is one.
    Lease(Option<Duration>),
    /// The latest measurements, oldest first.
    Samples(Vec<Sample>),
    /// The request has failed.
    Error(WireError),
    /// The last response to `Watch`.
    EndedBecause(EndReason),
    /// What the sandbox has cost so far.
    Costs(Costs),
    /// The latest destinations that the network rules have blocked, each with how long ago that was.
    Blocked(Vec<(String, Duration)>),
    /// A forwarded port, with any that the system has chosen.
    Port(Port),
    /// [`crate::Totals`], as JSON.
    Totals(String),
}

/// A change to a sandbox's lease. All but `Keep` wait for the outcome of a pause or a removal that is under way.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub enum LeaseChange {
    /// No change.
    Keep,
    /// Extends it, as any use does.
    Use,
    /// It ends no sooner than this long from now.
    AtLeast(Duration),
    /// It ends this long from now, whatever goes on until then.
    Fixed(Duration),
}

#[cfg(test)]
mod tests {
    use std::fmt::Debug;
    use std::time::SystemTime;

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
        pin((VERSION, ControlRequest::Watch), &[1, 0]);
        pin(ControlRequest::Agent(Op::List), &[1, 3]);
        pin(ControlRequest::Remove, &[2]);
        pin(ControlRequest::RemoveAfter(7), &[3, 7]);
        pin(ControlRequest::Save, &[4]);
        pin(ControlRequest::Pause, &[5]);
        pin(ControlRequest::Counters, &[6]);
        pin(ControlRequest::Config, &[7]);
        pin(ControlRequest::SetEgress("{}".into()), b"\x08\x02{}");
        pin(ControlRequest::Stats, &[9]);
        pin(ControlRequest::AuditHead, &[10]);
        pin(ControlRequest::Lease(LeaseChange::Keep), &[11, 0]);
        pin(ControlRequest::Lease(LeaseChange::Use), &[11, 1]);
        pin(ControlRequest::Lease(LeaseChange::AtLeast(TIME)), &[11, 2, 5, 6]);
        pin(ControlRequest::Lease(LeaseChange::Fixed(TIME)), &[11, 3, 5, 6]);
        pin(ControlRequest::Samples, &[12]);
        pin(ControlRequest::SetNarrow { deny: vec!["*".into()], except: Vec::new() }, b"\x0d\x01\x01*\x00");
        pin(ControlRequest::Discard, &[14]);
        pin(ControlRequest::RemoveBecause(Cause::ExpiredWhilePaused), &[15, 3]);
        pin(ControlRequest::PauseBecause(Cause::ServerShutdown), &[16, 7]);
        pin(ControlRequest::Diagnose, &[17]);
        pin(ControlRequest::FetchCredentials, &[18]);
        let header = thawbox_egress::Header { name: "n".into(), value: Some("v".into()), expected: None };
        let secrets = ClientSecrets {
            variables: vec![crate::VariableSecret {
                env: "E".into(),
                hosts: vec!["h".into()],
                value: "v".into(),
            }],
            headers: [("h".into(), vec![header])].into(),
        };
        pin(
            ControlRequest::SetClientSecrets(secrets),
            b"\x19\x01\x01E\x01\x01h\x01v\x01\x01h\x01\x01n\x01\x01v\x00",
        );
        pin(ControlRequest::OpenPort("1:2".parse().unwrap()), b"\x1a\x0d127.0.0.1:1:2");
        pin(ControlRequest::ClosePort(7), &[27, 7]);
        pin(ControlRequest::WatchTotals, &[28]);
    }

    #[test]
    fn the_fixtures_of_answers_keep_their_bytes() {
        let sample = Sample { time: SystemTime::UNIX_EPOCH + TIME, cpu_percent: 2.0, memory: 7, disk: 8 };
        pin(ControlResponse::Failed("m".into()), b"\x00\x01m");
        pin(ControlResponse::Done, &[1]);
        pin(ControlResponse::Status { pid: 7, lease: Some(TIME) }, &[2, 7, 1, 5, 6]);
        pin(ControlResponse::Ended("r".into()), b"\x03\x01r");
        pin(ControlResponse::Saved(ByteBuf::from("r")), b"\x04\x01r");
        pin(ControlResponse::Counters(Counters { exits: 7, page_faults: 8, pager_faults: 9 }), &[5, 7, 8, 9]);
        pin(ControlResponse::Config("{}".into()), b"\x06\x02{}");
        pin(ControlResponse::Notice("n".into()), b"\x07\x01n");
        pin(ControlResponse::Stats("{}".into()), b"\x08\x02{}");
        pin(
            ControlResponse::AuditHead(Some(thawbox_audit::Head { seq: 7, hash: "h".into() })),
            b"\x09\x01\x07\x01h",
        );
        pin(ControlResponse::Lease(Some(TIME)), &[10, 1, 5, 6]);
        pin(ControlResponse::Samples(vec![sample]), &[11, 1, 5, 6, 0, 0, 0, 0, 0, 0, 0, 0x40, 7, 8]);
        let error = WireError::from(&crate::Error::Invalid("i".into()));
        pin(ControlResponse::Error(error), b"\x0c\x01i\x0f{\"Invalid\":\"i\"}");
        pin(ControlResponse::EndedBecause(EndReason::Paused(Cause::Expired)), &[13, 1, 2]);
        let rollback = crate::Rollback { paused_at: "p".into(), noticed_at: "t".into(), reason: "r".into() };
        pin(ControlResponse::EndedBecause(EndReason::RolledBack(rollback)), b"\x0d\x04\x01p\x01t\x01r");
    }
}
