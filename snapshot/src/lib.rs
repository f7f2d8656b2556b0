//! Snapshots: how they are stored, and how a guest's memory comes back from one.
//!
//! A [`Manifest`] names immutable layers of memory and disk pages. A [`Stack`] reads through them, verifying
//! what it reads. [`Memory`] maps a guest's RAM over a stack, and later tells what the guest has changed.

mod format;
mod memory;
mod pages;

use std::io;
use std::path::PathBuf;

pub use format::envelope::Kind;
pub use format::layer::{CHUNK, Layer, LayerWriter, Supplier};
pub use format::manifest::{Manifest, Shape, WorkingSet};
pub use format::partial::{Original, Partial};
pub use format::stack::Stack;
pub use memory::mapping::{Mapping, pagemap};
pub use memory::pager::{Fault, Pager};
pub use memory::{BLOCK_PAGES, Memory, staging};
pub use pages::{ChangeSink, PAGE, Page, Pages, is_zero, pieces};

/// Why a snapshot could not be written or used.
#[derive(Debug, thiserror::Error)]
pub enum Error {
    /// A file could not be read or written.
    #[error(transparent)]
    Store(#[from] thawbox_store::Error),
    /// Stored bytes are not what was written.
    #[error("{what} is damaged: {how}")]
    Damaged {
        /// The file or the part.
        what: String,
        /// What is wrong with it.
        how: &'static str,
    },
    /// The bytes were never what was asked for.
    #[error("{what} is not a thawbox {kind}")]
    Foreign {
        /// The file or the part.
        what: String,
        /// What it should have been.
        kind: &'static str,
    },
    /// The format is from another release.
    #[error("{what} has format version {found}, and this thawbox reads version {known}: use a newer thawbox")]
    Version {
        /// The file or the part.
        what: String,
        /// Its version.
        found: u32,
        /// The newest version that this release reads.
        known: u32,
    },
    /// Pages were given to a [`LayerWriter`] twice or backwards, or lie past a layer's end.
    #[error("the pages of a layer arrived out of order or out of range")]
    Disorder,
    /// A part of a snapshot could not be moved to or from where it is stored.
    #[error("cannot {action} {what}: {cause}")]
    Transfer {
        /// What was being done, such as "download".
        action: &'static str,
        /// The part's address.
        what: String,
        /// The store's answer.
        cause: Box<dyn std::error::Error + Send + Sync>,
    },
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
        match self {
            Self::Damaged { .. } | Self::Foreign { .. } | Self::Version { .. } => true,
            Self::Store(error) => error.is_not_found() || matches!(error, thawbox_store::Error::Damaged(_)),
            Self::Disorder
            | Self::Transfer { .. }
            | Self::NoRoom { .. }
            | Self::NoUserfaultfd(_)
            | Self::Memory(..) => false,
        }
    }

    fn damaged(what: impl ToString, how: &'static str) -> Self {
        Self::Damaged { what: what.to_string(), how }
    }
}
