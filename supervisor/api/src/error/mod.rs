//! What can go wrong.

mod wire;

use std::io;
use std::path::PathBuf;

use serde::{Deserialize, Serialize};
use thawbox_guest_protocol::agent::{Failure, FailureKind};
use thawbox_protocol::text::printable;
pub use wire::WireError;

use crate::{EndReason, Rollback};

/// Through this alias, serde does not try to borrow the text from its input.
type Literal = &'static str;

/// Why something could not be done. The message is for a person, and is safe to print on a terminal.
#[derive(Debug, thiserror::Error, Serialize, Deserialize)]
#[non_exhaustive]
pub enum Error {
    /// A setting, a name or a config file is not valid.
    #[error("{0}")]
    Invalid(String),
    /// No sandbox, snapshot or image has this id or name.
    #[error("there is no {0} {1:?}")]
    NotFound(#[serde(with = "wire::literal")] Literal, String),
    /// A sandbox, a snapshot or an image already has this name.
    #[error("there is already a {0} named {1:?}{hint}", hint = if *.0 == "sandbox" { "" } else { "; --force replaces it" })]
    NameTaken(#[serde(with = "wire::literal")] Literal, String),
    /// The sandbox has to be resumed first.
    #[error("sandbox {0} is paused: run `thawbox resume {0}`")]
    Paused(String),
    /// Only a paused sandbox can be resumed.
    #[error("sandbox {0} is not paused")]
    NotPaused(String),
    /// Another process is still starting the sandbox.
    #[error("sandbox {0} is still starting")]
    Starting(String),
    /// The sandbox's supervisor exists, but says nothing.
    #[error("the process that supervises sandbox {0} does not answer; it may have been stopped with Ctrl-Z")]
    Unresponsive(String),
    /// The sandbox has ended, for this reason.
    #[error("sandbox {0} has stopped: {1}")]
    Stopped(String, String),
    /// The sandbox has crashed, and is paused as it was at its last pause.
    #[error("sandbox {0} {1}; `thawbox resume {0}` carries on from there")]
    RolledBack(String, Rollback),
    /// The guest has not answered for this many seconds. The sandbox can still be paused or removed.
    #[error("the guest did not answer within {0} s; the sandbox can still be paused or removed")]
    GuestUnresponsive(u64),
    /// Hardware virtualization was asked for, and cannot be used for this reason.
    #[error("cannot use KVM: {0}")]
    NoKvm(#[serde(with = "wire::literal")] Literal),
    /// A program of thawbox's own is missing.
    #[error("cannot find {}: thawbox and thawbox-vmm must be installed side by side", .0.display())]
    NotInstalled(PathBuf),
    /// The guest has no such program.
    #[error("{0}")]
    ProgramNotFound(String),
    /// The guest has the program, but cannot run it.
    #[error("{0}")]
    NotExecutable(String),
    /// The guest knows no command with that id.
    #[error("{0}")]
    NoSuchCommand(String),
    /// Something could not be done to a file in the guest, for this kind of reason.
    #[error("{1}")]
    #[serde(skip)]
    File(io::ErrorKind, String),
    /// The guest refused for another reason.
    #[error("{0}")]
    Guest(String),
    /// The guest has not reported a command's end long after its timeout, so the command may still be running.
    #[error("the command's time is up, but the guest has stopped answering; remove the sandbox to end it")]
    Overdue,
    /// What has been written to these files on S3 mounts could not be uploaded.
    #[error("files did not reach S3: {0}")]
    NotFlushed(String),
    /// The sandbox was to be removed, but is kept, because it holds writes that could not be uploaded to S3.
    #[error(transparent)]
    Unsent(Unsent),
    /// The snapshot with this name holds the data of another tenant, S3 user or organization.
    #[error(
        "snapshot {0:?} belongs to another S3 user or organization, or to another tenant: start it as theirs, \
         or save it again with --publish"
    )]
    OtherUser(String),
    /// The sandbox's audit log cannot be written, for this reason, so it takes no new work.
    #[error("new work is refused, because the audit log cannot be written: {0}")]
    Unaudited(String),
    /// A supervisor has died, or has reported something that this release has no variant for.
    #[error("{0}")]
    Supervisor(String),
    /// A port of the host cannot be forwarded.
    #[error("cannot listen on {0}: {1}")]
    Listen(std::net::SocketAddr, #[serde(with = "wire::io_error")] io::Error),
    /// The system refused.
    #[error("cannot {0}: {1}")]
    System(#[serde(with = "wire::literal")] Literal, #[serde(with = "wire::io_error")] io::Error),
    /// A file, a build, a snapshot or the VM failed.
    #[error(transparent)]
    Host(#[serde(with = "wire::message")] Box<dyn std::error::Error + Send + Sync>),
}

/// A sandbox that has been kept for its unsent writes. See [`Error::Unsent`].
#[derive(Clone, Debug, thiserror::Error, Serialize, Deserialize)]
#[error(
    "sandbox {sandbox} is not removed, because files did not reach S3: {files}. {}`thawbox rm {sandbox}` tries \
     again, `thawbox cp {sandbox}:FILE .` copies one out{}, and `thawbox rm --discard {sandbox}` gives them up",
    .pause_error.as_ref().map_or("It is paused: ".into(), |cause| format!("It still runs, since a pause failed ({cause}): ")),
    if .pause_error.is_none() { " after `thawbox resume`" } else { "" }
)]
#[non_exhaustive]
pub struct Unsent {
    /// Its id.
    pub sandbox: String,
    /// The files and their errors, for a person.
    pub files: String,
    /// Why it could not be paused, if it still runs.
    pub pause_error: Option<String>,
}

/// For `map_err`: the system has refused `action`, such as "read a file".
pub fn system_error<E: Into<io::Error>>(action: &'static str) -> impl FnOnce(E) -> Error {
    move |cause| Error::System(action, cause.into())
}

/// `peer`, such as "guest", has not kept to its protocol.
pub fn protocol_error(peer: &'static str) -> Error {
    thawbox_vmm_client::Error::Protocol(peer).into()
}

/// For `map_err`: wraps the error of a crate that this one does not know.
pub fn host_error(cause: impl std::error::Error + Send + Sync + 'static) -> Error {
    Error::Host(Box::new(cause))
}

/// What a request gets once the sandbox `id` has ended.
pub fn ended_error(id: &str, reason: &EndReason) -> Error {
    let sandbox = id.to_owned();
    match reason.clone() {
        EndReason::Paused(_) => Error::Paused(sandbox),
        EndReason::Unsent(files) => unsent_error(id, files, None),
        EndReason::RolledBack(rollback) => Error::RolledBack(sandbox, rollback),
        EndReason::Removed(_) | EndReason::Crashed(_) => Error::Stopped(sandbox, reason.to_string()),
    }
}

/// The sandbox `id` is kept for these `files`. With a `pause_error`, it still runs.
pub fn unsent_error(id: &str, files: String, pause_error: Option<String>) -> Error {
    Error::Unsent(Unsent { sandbox: id.into(), files, pause_error })
}

impl From<thawbox_vmm_client::Error> for Error {
    fn from(error: thawbox_vmm_client::Error) -> Self {
        match error {
            thawbox_vmm_client::Error::Unresponsive(waited) => Self::GuestUnresponsive(waited.as_secs()),
            error => host_error(error),
        }
    }
}

impl From<Failure> for Error {
    fn from(Failure { kind, message }: Failure) -> Self {
        let message = printable(&message);
        match kind {
            FailureKind::ProgramNotFound => Self::ProgramNotFound(message),
            FailureKind::NotExecutable => Self::NotExecutable(message),
            FailureKind::NoSuchProcess => Self::NoSuchCommand(message),
            _ => Self::Guest(message),
        }
    }
}

/// Keeps the errors of the crates below this one out of its interface.
macro_rules! host_errors {
    ($($source:ty),*) => {$(
        impl From<$source> for Error {
            fn from(error: $source) -> Self {
                host_error(error)
            }
        }
    )*};
}

host_errors!(
    thawbox_audit::Error,
    thawbox_egress::Error,
    thawbox_rootfs::Error,
    thawbox_s3::Error,
    thawbox_snapshot::Error,
    thawbox_store::Error
);
