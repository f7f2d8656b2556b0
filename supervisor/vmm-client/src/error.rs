//! Why a VM could not be started or saved, or has stopped.

use std::io;
use std::time::Duration;

use thawbox_protocol::monitor::FailureKind;

/// Why a VM could not be started or saved, or has stopped.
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
    /// The [`MonitorHost`](crate::MonitorHost) could not be used.
    #[error(transparent)]
    Host(Box<dyn std::error::Error + Send + Sync>),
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
    /// The guest's agent never reported that it was ready.
    #[error("the guest did not boot within {} s (see boot_timeout){console}", waited.as_secs_f64())]
    BootTimeout {
        /// How long the wait was.
        waited: Duration,
        /// The end of its console, as the rest of the sentence.
        console: String,
    },
    /// The guest's agent has stopped answering.
    #[error("the guest did not answer within {} s", .0.as_secs())]
    Unresponsive(Duration),
    /// The monitor has stopped answering. One that runs a guest has not been ended, and may recover.
    #[error("the monitor did not answer within {} s", .0.as_secs())]
    MonitorUnresponsive(Duration),
    /// The guest is waiting for the host, for this reason.
    #[error("{0}")]
    Held(String),
    /// The guest's agent said no.
    #[error("{0}")]
    Refused(String),
    /// This peer did not keep to its protocol.
    #[error("the {0} sent something that makes no sense")]
    Protocol(&'static str),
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
