//! Why a machine could not be started or saved, or has stopped.

use std::io;
use std::time::Duration;

use thawbox_protocol::monitor::FailureKind;

/// Why a machine could not be started or saved, or has stopped.
#[derive(Debug, thiserror::Error)]
pub enum Error {
    /// A file could not be used.
    #[error(transparent)]
    Store(#[from] thawbox_store::Error),
    /// A snapshot could not be read or written.
    #[error(transparent)]
    Snapshot(#[from] thawbox_snapshot::Error),
    /// A disk could not be made.
    #[error(transparent)]
    Rootfs(#[from] thawbox_rootfs::Error),
    /// The emulated host could not be used.
    #[error(transparent)]
    Emulator(#[from] thawbox_emulator::Error),
    /// The system refused.
    #[error("cannot {0}: {1}")]
    System(&'static str, io::Error),
    /// The monitor has exited.
    #[error("{message}")]
    Stopped {
        /// The class of failure.
        kind: FailureKind,
        /// The cause, with the end of the console if the guest was at fault.
        message: String,
    },
    /// The guest's agent never called.
    #[error("the guest did not boot within {} s (see boot_timeout){console}", waited.as_secs_f64())]
    BootTimeout {
        /// For how long it was waited for.
        waited: Duration,
        /// The end of its console, introduced.
        console: String,
    },
    /// The guest's agent has stopped answering.
    #[error("the guest did not answer within {} s", .0.as_secs())]
    Unresponsive(Duration),
    /// The guest's agent said no.
    #[error("{0}")]
    Refused(String),
    /// This peer did not keep to its protocol.
    #[error("the {0} sent something that makes no sense")]
    Nonsense(&'static str),
}

impl Error {
    /// Whether the monitor is gone without saying why, as when it is killed.
    pub fn has_vanished(&self) -> bool {
        matches!(self, Self::Stopped { kind: FailureKind::Vanished, .. })
    }

    /// Whether a snapshot is at fault, so that restoring it again cannot help.
    pub fn is_bad_snapshot(&self) -> bool {
        match self {
            Self::Snapshot(error) => error.is_bad_snapshot(),
            Self::Stopped { kind, .. } => *kind == FailureKind::BadSnapshot,
            _ => false,
        }
    }

    pub(crate) fn system<E: Into<io::Error>>(action: &'static str) -> impl FnOnce(E) -> Self {
        move |cause| Self::System(action, cause.into())
    }
}
