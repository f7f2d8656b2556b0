//! What can go wrong in the monitor.

use std::io;
use std::path::PathBuf;

use thawbox_protocol::monitor::jail::JailFeature;
use thawbox_protocol::monitor::{FailureKind, VERSION};

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("it is started by thawbox, and takes its job on stdin")]
    NoSupervisor,
    #[error(
        "thawbox speaks version {0} to thawbox-vmm, which speaks {VERSION}: install both from one release"
    )]
    Version(u16),
    #[error("cannot {0}: {1}")]
    Host(&'static str, io::Error),
    #[error(transparent)]
    File(#[from] thawbox_store::Error),
    #[error(transparent)]
    Snapshot(#[from] thawbox_snapshot::Error),
    #[error(transparent)]
    Pager(#[from] thawbox_pager::Error),
    #[error(transparent)]
    Volumes(#[from] thawbox_virtiofs::Error),
    #[error("the jail is strict, and its {0} layer is missing: {1}")]
    Unconfined(JailFeature, String),
    #[error(
        "cannot share {}: a monitor that root starts uses all its volumes as one user, here uid {}, who has no \
         access to this one; give them one owner",
        .0.display(), .1
    )]
    OtherOwner(PathBuf, u32),
    #[error("no VM can have {0}")]
    VmSize(&'static str),
    #[error("cannot load the kernel, which must be an uncompressed x86-64 ELF file that fits in memory: {0}")]
    Kernel(linux_loader::loader::Error),
    #[error("the kernel's arguments must be at most {0} bytes in all, with no NUL")]
    Arguments(usize),
    #[error("the snapshot is damaged: the saved state of its {0} is not valid")]
    BadState(&'static str),
    #[error("the snapshot was saved on another kind of host: this one lacks {0}")]
    IncompatibleHost(String),
    #[error("this host's CPU is below the cpu_baseline: it lacks {0}")]
    BelowBaseline(String),
    #[error("the guest {0}")]
    GuestStopped(&'static str),
    #[error("KVM cannot run the guest: {0}")]
    UnexpectedExit(String),
    #[error("the monitor has a bug: {0}")]
    Bug(String),
}

impl Error {
    pub fn kind(&self) -> FailureKind {
        match self {
            Self::Snapshot(error) if error.is_bad_snapshot() => FailureKind::BadSnapshot,
            Self::Pager(thawbox_pager::Error::Source(failure)) => failure.kind,
            Self::BadState(_) | Self::IncompatibleHost(_) => FailureKind::BadSnapshot,
            Self::GuestStopped(_) | Self::UnexpectedExit(_) => FailureKind::GuestStopped,
            _ => FailureKind::Other,
        }
    }
}

/// Names the action that the host refused.
pub trait HostContext<T> {
    fn host(self, action: &'static str) -> Result<T, Error>;
}

impl<T, E: Into<io::Error>> HostContext<T> for Result<T, E> {
    fn host(self, action: &'static str) -> Result<T, Error> {
        self.map_err(|cause| Error::Host(action, cause.into()))
    }
}
