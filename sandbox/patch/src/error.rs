//! Why a patch or a branch cannot be made.

use std::io;
use std::path::Path;

use thawbox_protocol::text::printable_path;

/// Why there is no patch or no branch. Text that came from the guest is safe to print.
#[derive(Debug, thiserror::Error)]
pub enum Error {
    /// The stream of changes broke, ended early or could not be decoded.
    #[error("cannot read the sandbox's changes: {0}")]
    Stream(io::Error),
    /// The output broke.
    #[error("cannot write the patch: {0}")]
    Output(io::Error),
    /// The agent gave up.
    #[error("the sandbox cannot list its changes: {0}")]
    Guest(String),
    /// The guest sent what no file system could hold.
    #[error("the sandbox sent a bad change for {path}: {reason}")]
    Invalid {
        /// The change's path.
        path: String,
        /// What is wrong with it.
        reason: &'static str,
    },
    /// The guest sent a message that has no place there.
    #[error("the sandbox sent its changes out of order")]
    Order,
    /// The host has changed these files too, and the version that the guest started from is gone.
    #[error(
        "the host has also changed {0}, and a patch would undo that; leave such files out with --exclude, and get \
         the guest's versions with `thawbox cp`"
    )]
    Conflict(String),
    /// The host has something that the patch does not remove in the place of these new files, or of their folders.
    #[error("something on the host is in the way of {0}; move it, or leave such files out with --exclude")]
    Blocked(String),
    /// `git apply` would skip these files, and report success.
    #[error(
        "in this folder, `git apply` would skip {paths}; run the command in {top}, or name the paths that you want"
    )]
    Skipped {
        /// The files.
        paths: String,
        /// The top of the repository.
        top: String,
    },
    /// The commits, or the name for their branch, are not acceptable.
    #[error("{0}")]
    Refused(String),
    /// git could not be started.
    #[error("cannot run git on the host: {0}")]
    NoGit(io::Error),
    /// git failed on the host.
    #[error("`git {command}` failed on the host: {cause}")]
    Git {
        /// Its subcommand.
        command: &'static str,
        /// What it said.
        cause: String,
    },
    /// The changes exceed a cap.
    #[error("the changes exceed the limit of {limit} {unit}; remove build output in the sandbox first")]
    TooLarge {
        /// The cap.
        limit: u64,
        /// What it counts.
        unit: &'static str,
    },
    /// The volume could not be read.
    #[error("cannot read {path} on the host: {cause}")]
    Base {
        /// The volume, or a path in it.
        path: String,
        /// What went wrong.
        cause: io::Error,
    },
    /// The temporary file that holds the new contents failed.
    #[error("cannot keep the changes in a temporary file: {0}; set TMPDIR to a folder with room")]
    Spool(io::Error),
}

impl Error {
    pub(crate) fn base(path: &Path, cause: impl Into<io::Error>) -> Self {
        Self::Base { path: printable_path(path), cause: cause.into() }
    }
}
