//! What can go wrong.

use std::io;
use std::path::PathBuf;

use thawbox_protocol::agent::{Failure, FailureKind};
use thawbox_protocol::text::printable;

/// Why something could not be done. The message is for a person, and is safe to print on a terminal.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// A setting, a name or a config file is not valid.
    #[error("{0}")]
    Invalid(String),
    /// No sandbox, snapshot or image has this id or name.
    #[error("there is no {0} {1:?}")]
    NotFound(&'static str, String),
    /// A sandbox, a snapshot or an image already has this name.
    #[error("there is already a {0} named {1:?}{cure}", cure = if *.0 == "sandbox" { "" } else { "; --force replaces it" })]
    NameTaken(&'static str, String),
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
    /// Hardware virtualization was asked for, and cannot be used for this reason.
    #[error("cannot use KVM: {0}")]
    NoKvm(&'static str),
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
    File(io::ErrorKind, String),
    /// The guest refused for another reason.
    #[error("{0}")]
    Guest(String),
    /// The guest has not reported a command's end long after its timeout, so the command may still be running.
    #[error("the command's time is up, but the guest has stopped answering; remove the sandbox to end it")]
    Overdue,
    /// Files on S3 mounts were still open, and what had been written to them could not be uploaded.
    #[error("files that were still open did not reach S3: {0}")]
    NotFlushed(String),
    /// The snapshot with this name holds the data of another tenant, S3 user or organization.
    #[error(
        "snapshot {0:?} belongs to another S3 user or organization, or to another tenant: start it as theirs, \
         or save it again with --publish"
    )]
    OtherUser(String),
    /// The sandbox's audit log cannot be written, for this reason, so it takes no new work.
    #[error("new work is refused, because the audit log cannot be written: {0}")]
    Unaudited(String),
    /// What a supervisor in another process reported.
    #[error("{0}")]
    Supervisor(String),
    /// A port of the host cannot be forwarded.
    #[error("cannot listen on {0}: {1}")]
    Listen(std::net::SocketAddr, io::Error),
    /// The system refused.
    #[error("cannot {0}: {1}")]
    System(&'static str, io::Error),
    /// A file, a build, a snapshot or the VM failed.
    #[error(transparent)]
    Host(Box<dyn std::error::Error + Send + Sync>),
}

impl Error {
    pub(crate) fn system<E: Into<io::Error>>(action: &'static str) -> impl FnOnce(E) -> Self {
        move |cause| Self::System(action, cause.into())
    }

    pub(crate) fn nonsense(peer: &'static str) -> Self {
        thawbox_machine::Error::Nonsense(peer).into()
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
                Self::Host(Box::new(error))
            }
        }
    )*};
}

host_errors!(
    thawbox_audit::Error,
    thawbox_egress::Error,
    thawbox_emulator::Error,
    thawbox_kernel::Error,
    thawbox_machine::Error,
    thawbox_patch::Error,
    thawbox_rootfs::Error,
    thawbox_s3::Error,
    thawbox_snapshot::Error,
    thawbox_store::Error,
    thawbox_transfer::Error
);
