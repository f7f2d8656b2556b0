//! Why a transfer failed, in words that are safe to print.

use std::io::{self, ErrorKind};
use std::path::{Path, PathBuf};

use thawbox_protocol::text::{printable, printable_path};

use crate::format::{MAX_DEPTH, VERSION};

/// Why a transfer failed. Its message holds no control characters, whatever the sender sent.
#[derive(Debug, thiserror::Error)]
pub enum Error {
    /// The file system at this end refused.
    #[error("cannot {action} {}: {cause}", printable_path(path))]
    Io {
        /// What was being done, such as "read".
        action: &'static str,
        /// What it was done to.
        path: PathBuf,
        /// The system's answer.
        cause: io::Error,
    },
    /// Something at the destination must not be replaced with what was sent.
    #[error("cannot copy a {sent} onto {}, which is a {found}", printable_path(path))]
    Clash {
        /// What was sent, such as "folder".
        sent: &'static str,
        /// What is in its way.
        found: &'static str,
        /// Where that is.
        path: PathBuf,
    },
    /// The source itself is a socket, device or FIFO.
    #[error("cannot copy {}: it is neither a file nor a folder", printable_path(.0))]
    Special(PathBuf),
    /// Folders nest too deep.
    #[error("folders nest more than {MAX_DEPTH} deep at {}", printable_path(.0))]
    TooDeep(PathBuf),
    /// The sender gave up, for this reason.
    #[error("{}", printable(.0))]
    Sender(String),
    /// The stream broke, or ended early.
    #[error("the transfer was interrupted: {0}")]
    Stream(io::Error),
    /// The sender does not keep to the format.
    #[error("the sender's data is malformed: {0}")]
    Malformed(&'static str),
    /// The sender speaks a version of the format that this release does not.
    #[error("the sender uses version {0} of the transfer format, and the receiver knows only {VERSION}")]
    Version(u16),
}

impl Error {
    /// Whether this end ran out of space or quota.
    pub fn is_disk_full(&self) -> bool {
        matches!(self, Self::Io { cause, .. }
            if matches!(cause.kind(), ErrorKind::StorageFull | ErrorKind::QuotaExceeded))
    }
}

/// Adds the action and its object to an I/O error.
pub(crate) trait IoContext<T> {
    fn io_context(self, action: &'static str, path: &Path) -> Result<T, Error>;
}

impl<T, E: Into<io::Error>> IoContext<T> for Result<T, E> {
    fn io_context(self, action: &'static str, path: &Path) -> Result<T, Error> {
        self.map_err(|cause| Error::Io { action, path: path.to_owned(), cause: cause.into() })
    }
}

#[cfg(test)]
mod tests {
    use rustix::io::Errno;

    use super::*;

    #[test]
    fn lack_of_space_and_of_quota_count_as_a_full_disk() {
        let full =
            |errno| Err::<(), _>(errno).io_context("write", Path::new("file")).unwrap_err().is_disk_full();
        assert!(full(Errno::NOSPC) && full(Errno::DQUOT) && !full(Errno::ACCESS));
    }
}
