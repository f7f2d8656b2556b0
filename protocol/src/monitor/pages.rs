//! Where a restored guest's memory comes from, block by block. A block is 2 MiB.
//!
//! A block is a *base* with a *patch* on top. The base is a block of a shared copy, or else zeros. The patch is the
//! pages that differ from it, which each guest has to itself.

use std::ops::Range;

use serde::{Deserialize, Serialize};

use super::Failure;

/// The blocks of a snapshot's memory. Any other holds only zeros.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct MemoryPlan {
    /// The file names of the shared copies.
    pub copies: Vec<String>,
    /// In rising order.
    pub blocks: Vec<BlockPlan>,
}

/// What one block is made of.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct BlockPlan {
    /// Its place in memory.
    pub number: u64,
    /// The index in [`MemoryPlan::copies`] of the one that has its base, unless that is zeros.
    pub copy: Option<usize>,
    /// Whether it has a patch.
    pub is_patched: bool,
}

/// What a monitor asks on [`PAGE_PORT`](super::PAGE_PORT).
#[derive(Clone, Debug, Serialize, Deserialize)]
pub enum PageRequest {
    /// To try to put the bases of these blocks in their shared copies. It is answered with `()`.
    Share(Vec<u64>),
    /// To send parts of blocks. Each is answered with a [`PageResponse`], and the first error ends the answer.
    Send(Vec<(u64, BlockPart)>),
}

/// A part of a block.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum BlockPart {
    /// How its base differs from zeros.
    Base,
    /// How it differs from its base.
    Patch,
    /// How it differs from zeros.
    Whole,
}

/// The pages that a [`BlockPart`] consists of, counted from the start of its block.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct BlockChanges {
    /// The verified content of these follows the message, unframed.
    pub changed: Vec<Range<usize>>,
    /// These hold only zeros.
    pub zeroed: Vec<Range<usize>>,
}

/// A part of a block, or why the monitor must end without it.
pub type PageResponse = Result<BlockChanges, Failure>;
