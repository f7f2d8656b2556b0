//! Why the emulated host could not be used.

use std::io;

/// Why the emulated host could not be prepared, started or stopped.
#[derive(Debug, thiserror::Error)]
pub enum Error {
    /// A file could not be used.
    #[error(transparent)]
    Store(#[from] thawbox_store::Error),
    /// The system refused.
    #[error("cannot {action}: {cause}")]
    System {
        /// What was being done.
        action: &'static str,
        /// The system's answer.
        cause: io::Error,
    },
    /// A program is not installed.
    #[error(
        "the emulated host needs {program}: install the Debian package {package}, or see `thawbox doctor`"
    )]
    MissingProgram {
        /// Its name.
        program: &'static str,
        /// The package that has it.
        package: &'static str,
    },
    /// A program failed.
    #[error("{program} failed; {hint}:\n{output}")]
    Program {
        /// Its name.
        program: &'static str,
        /// What to try.
        hint: &'static str,
        /// What it said.
        output: String,
    },
    /// The package lists offer no suitable kernel.
    #[error("apt knows no Linux {0} for the emulated host: run `apt-get update` on a Debian that has it")]
    NoKernelPackage(String),
    /// A setting of the emulated machine is not valid.
    #[error(
        "THAWBOX_EMULATED_HOST has {0:?}, and takes only linux=6.1|6.12, cpus=1..8, cpu=MODEL and user=root|caller"
    )]
    BadProfile(String),
    /// The kernel's package is not laid out as expected.
    #[error("cannot use Debian's kernel package for the emulated host: it has no usable {0}")]
    UnusableKernel(String),
    /// The kernel is not in the cache.
    #[error("the emulated host's kernel has not been fetched: run `thawbox setup`")]
    NotPrepared,
    /// QEMU could not be put in its jail, and so was not started.
    #[error(
        "cannot confine the emulated host: {0}. That takes Linux 5.12, and user namespaces or root with \
         CAP_SYS_ADMIN. In Docker, pass `--security-opt seccomp=unconfined --security-opt apparmor=unconfined`; \
         on Ubuntu, load the AppArmor profile as `thawbox doctor` says"
    )]
    Jail(io::Error),
    /// The broker could not mount a file for the confined host.
    #[error("cannot give the emulated host its files: {0}")]
    Grant(String),
    /// The broker would not serve what its caller expects.
    #[error("thawbox or QEMU has changed since this process started: run the command again")]
    OtherBuild,
    /// The broker was started by hand.
    #[error("the emulated host's broker is not meant to be run by hand: use `thawbox emulate -- COMMAND`")]
    NoCaller,
    /// QEMU or its kernel failed.
    #[error("the emulated host {what}. The last output of QEMU and its console:\n{tail}")]
    Failed {
        /// What happened.
        what: String,
        /// The end of the log.
        tail: String,
    },
    /// The broker's own account of why it did not start.
    #[error("{0}")]
    Broker(String),
}

impl Error {
    pub(crate) fn system<E: Into<io::Error>>(action: &'static str) -> impl FnOnce(E) -> Self {
        move |cause| Self::System { action, cause: cause.into() }
    }
}
