//! A guest's memory: how it comes back from a snapshot, and which of its pages the guest has changed since.
//!
//! [`Memory`] maps the pages that clones share from a [`SharedPageCache`], and has a [`Pager`] load the others
//! when they are touched.

mod mapping;
mod memory;
mod staging;
#[cfg(test)]
mod tests;
mod userfault;

use std::io;
use std::path::PathBuf;

pub use mapping::{Mapping, pagemap};
pub use memory::{Memory, PageSource, Touched};
pub use staging::{Coverage, SharedPageCache, StagedFile};
pub use userfault::{Fault, Pager};

/// Why guest memory could not be set up, loaded or saved.
#[derive(Debug, thiserror::Error)]
pub enum Error {
    /// The snapshot could not be read.
    #[error(transparent)]
    Snapshot(#[from] thawbox_snapshot::Error),
    /// Shared memory is too small.
    #[error("{} has no room for the {needed_mib} MiB that this snapshot needs there", folder.display())]
    NoRoom {
        /// Where pages are staged.
        folder: PathBuf,
        /// How much was needed.
        needed_mib: u64,
    },
    /// This process may not use userfaultfd for faults from the kernel.
    #[error("userfaultfd is not available: {0}")]
    NoUserfaultfd(String),
    /// The kernel refused an operation on memory.
    #[error("cannot {0}: {1}")]
    Memory(&'static str, io::Error),
}

impl Error {
    /// Whether the snapshot itself is at fault, so that trying again cannot help.
    pub fn is_bad_snapshot(&self) -> bool {
        matches!(self, Self::Snapshot(error) if error.is_bad_snapshot())
    }

    fn memory<E: Into<io::Error>>(action: &'static str) -> impl Fn(E) -> Self {
        move |cause| Self::Memory(action, cause.into())
    }
}

impl From<thawbox_store::Error> for Error {
    fn from(error: thawbox_store::Error) -> Self {
        Self::Snapshot(error.into())
    }
}
