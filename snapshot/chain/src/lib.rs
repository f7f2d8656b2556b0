//! Chains of layers, as a supervisor uses them.
//!
//! A [`LayerWriter`] stores a save. A [`Chain`] compares the generations of a memory or a disk, block by block.
//! It merges layers, and a [`BlockSource`] reads through it to restore a guest's memory.

mod bitmap;
mod chain;
#[cfg(test)]
mod format_tests;
mod merge;
mod partial;
mod source;
#[cfg(test)]
mod tests;
mod writer;

pub use chain::{Chain, StoredLayer};
pub use partial::{PartialLayer, RemoteBlob};
pub use source::{BlockSource, Sharing};
pub use writer::LayerWriter;
