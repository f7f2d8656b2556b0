//! A guest's memory: how it comes back from a snapshot, and which of its pages the guest has changed since.
//!
//! A [`Loader`] maps the blocks of [`Memory`] from the [`SharedCopies`] that clones have in common, and has a
//! [`Pager`] catch the first touch of each of the others. Only a [`Filler`] writes to shared copies.

mod dirty;
mod filler;
mod loader;
mod mapping;
mod memory;
mod pagemap;
mod shared;
#[cfg(test)]
mod tests;
mod userfault;

use std::io;

pub use filler::Filler;
pub use loader::Loader;
pub use mapping::{Mapping, PageBuffer};
pub use memory::Memory;
pub use pagemap::{Touched, pagemap};
pub use shared::{SharedCopies, SharedCopy};
use thawbox_protocol::monitor::Failure;
pub use userfault::Pager;

/// Why guest memory could not be set up, loaded or saved.
#[derive(Debug, thiserror::Error)]
pub enum Error {
    /// A file could not be used.
    #[error(transparent)]
    Store(#[from] thawbox_store::Error),
    /// The supervisor could not read the snapshot.
    #[error("{}", .0.message)]
    Source(Failure),
    /// This process may not use userfaultfd for faults from the kernel.
    #[error("userfaultfd is not available: {0}")]
    NoUserfaultfd(String),
    /// The kernel refused an operation on memory.
    #[error("cannot {0}: {1}")]
    Memory(&'static str, io::Error),
}

impl Error {
    fn memory<E: Into<io::Error>>(action: &'static str) -> impl Fn(E) -> Self {
        move |cause| Self::Memory(action, cause.into())
    }
}
