//! Files named by their content, and a cache that builds each of them once.

mod atomic_file;
mod blobs;
mod cache;

mod digest;
mod folders;
mod parallel;
mod progress;
mod verified;

use std::io;
use std::path::{Path, PathBuf};

pub use atomic_file::AtomicFile;
pub use blobs::{Blob, Blobs, Durability};
pub use cache::{BuildLock, Cache};
pub use digest::Digest;
pub use folders::{cache_folder, create_private, home_folder, shared_memory_folder};
pub use parallel::in_parallel;
pub use progress::{Progress, ProgressBar};

/// Why the store could not do something.
#[derive(Debug, thiserror::Error)]
pub enum Error {
    /// The file system refused.
    #[error("cannot {action} {}: {cause}", path.display())]
    Io {
        /// What was being done, such as "read".
        action: &'static str,
        /// What it was done to.
        path: PathBuf,
        /// The system's answer.
        cause: io::Error,
    },
    /// A file no longer matches its name.
    #[error("{} is damaged: its content does not match its checksum", .0.display())]
    Damaged(PathBuf),
    /// No environment variable says where a folder is.
    #[error("cannot find a folder for thawbox's files: set HOME or {0}")]
    NoFolder(&'static str),
    /// A folder that must be ours alone is not.
    #[error("{} must be a folder that belongs to this user", .0.display())]
    NotOurs(PathBuf),
}

impl Error {
    /// Whether the cause is a file that does not exist.
    pub fn is_not_found(&self) -> bool {
        matches!(self, Self::Io { cause, .. } if cause.kind() == io::ErrorKind::NotFound)
    }
}

/// Adds the action and its object to an I/O error.
pub trait IoContext<T> {
    /// For example `fs::read(path).io_context("read", path)?`.
    fn io_context(self, action: &'static str, path: impl AsRef<Path>) -> Result<T, Error>;
}

impl<T, E: Into<io::Error>> IoContext<T> for Result<T, E> {
    fn io_context(self, action: &'static str, path: impl AsRef<Path>) -> Result<T, Error> {
        self.map_err(|cause| Error::Io { action, path: path.as_ref().to_owned(), cause: cause.into() })
    }
}
