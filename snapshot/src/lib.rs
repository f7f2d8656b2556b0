//! The stored format of snapshots.
//!
//! A [`Manifest`] names immutable layers of memory and disk pages. A [`LayerStack`] reads through them, verifying
//! what it reads. The monitor links this crate, so writing and merging layers is left to `thawbox-chain`.
#![forbid(unsafe_code)]

mod envelope;
mod layer;
mod manifest;
mod pages;
mod size;
mod stack;

pub use envelope::{Envelope, read_trailer};
pub use layer::{CHUNK, CHUNK_PAGES, Index, Layer};
pub use manifest::{Manifest, WorkingSet, Workload};
pub use pages::{BLOCK_PAGES, ChangeSink, PAGE, Page, Pages, block_pages, is_zero, pieces};
pub use size::VmSize;
pub use stack::LayerStack;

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
    /// Pages were given to a layer twice or backwards, or lie past a layer's end.
    #[error("the pages of a layer arrived out of order or out of range")]
    OutOfOrder,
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
}

impl Error {
    /// Whether the snapshot itself is at fault, so that trying again cannot help.
    pub fn is_bad_snapshot(&self) -> bool {
        match self {
            Self::Damaged { .. } | Self::Foreign { .. } | Self::Version { .. } => true,
            Self::Store(error) => error.is_not_found() || matches!(error, thawbox_store::Error::Damaged(_)),
            Self::OutOfOrder | Self::Transfer { .. } => false,
        }
    }

    /// An [`Error::Damaged`].
    pub fn damaged(what: impl ToString, how: &'static str) -> Self {
        Self::Damaged { what: what.to_string(), how }
    }
}
