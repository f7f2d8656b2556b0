//! Writes uncompressed erofs that Linux can mount with DAX. The format is in its `fs/erofs/erofs_fs.h`.
//!
//! | Blocks | Hold |
//! |---|---|
//! | the first | the superblock |
//! | then | files' data as it arrives, each file from the start of a block |
//! | then | inodes, with their extended attributes, symbolic links' targets and the ends of folders' listings |
//! | then | what did not fit beside an inode |

mod inode;
mod layout;
mod listing;
mod xattrs;

use std::io::{Read, Seek, SeekFrom};
use std::os::unix::fs::FileExt;

use thawbox_store::{AtomicFile, IoContext};
pub use xattrs::fit as xattrs_fit;

use crate::Error;
use crate::tree::{ROOT, Tree};
use inode::Inode;
use layout::Layout;

/// Raise this when the same tree would give different bytes, so that cached images are built again.
pub const WRITER_VERSION: u8 = 1;

const BLOCK_BYTES: usize = 4096;
const SUPERBLOCK_OFFSET: u64 = 1024;
const MAGIC: u32 = 0xE0F5_E1E2;
const FEATURE_COMPAT_MTIME: u32 = 2;
/// Linux maps persistent memory in pieces of this size.
const IMAGE_ALIGNMENT: u64 = 2 << 20;
const CHUNK_BYTES: u64 = 256 << 10;

/// An image being written: first all data, then the tree that names it.
pub struct Writer<'a> {
    output: &'a AtomicFile,
    next_block: u32,
    chunk: Vec<u8>,
}

impl<'a> Writer<'a> {
    /// Starts an image in an empty file.
    pub fn new(output: &'a AtomicFile) -> Self {
        Self { output, next_block: 1, chunk: Vec::new() }
    }

    /// Appends all that `data` yields, and returns its first block and its length. Long runs of zeros
    /// become holes in the image's file.
    pub fn add_data(&mut self, mut data: impl Read) -> Result<(u32, u64), Error> {
        let first_block = self.next_block;
        let mut bytes = 0;
        loop {
            self.chunk.clear();
            let count = (&mut data).take(CHUNK_BYTES).read_to_end(&mut self.chunk).map_err(Error::Archive)?;
            let block = self.reserve(count)?;
            if self.chunk.iter().fold(0, |bits, byte| bits | byte) != 0 {
                self.write(offset_of(block), &self.chunk)?;
            }
            bytes += count as u64;
            if (count as u64) < CHUNK_BYTES {
                return Ok((first_block, bytes));
            }
        }
    }

    /// Reads back what [`Self::add_data`] wrote. Only the latest reader may be used.
    pub fn read_data(&self, first_block: u32, bytes: u64) -> Result<impl Read + use<'a>, Error> {
        let mut file = self.output.file();
        file.seek(SeekFrom::Start(offset_of(first_block))).io_context("read", self.output.path())?;
        // The file ends early if the last data was a hole.
        Ok(file.chain(std::io::repeat(0)).take(bytes))
    }

    /// Whether some of the data belongs to no file that has a name in `tree`.
    pub fn has_unused_data(&self, tree: &mut Tree) -> bool {
        let used: u64 = tree.extents().map(|(_, bytes)| bytes.div_ceil(BLOCK_BYTES as u64)).sum();
        1 + used < self.next_block.into()
    }

    /// Completes the image with the part of `tree` that can be reached from its root.
    pub fn finish(mut self, tree: &Tree) -> Result<(), Error> {
        let layout = Layout::of(tree, |layout, id| Inode::new(tree, layout, id).encode(0).len());
        let mut table = vec![0; layout.table_bytes()];
        let table_block = self.reserve(table.len())?;
        for (id, start) in layout.placed() {
            let inode = Inode::new(tree, &layout, id);
            let outside_block = self.reserve(inode.outside().len())?;
            self.write(offset_of(outside_block), inode.outside())?;
            let encoded = inode.encode(outside_block);
            table[start..][..encoded.len()].copy_from_slice(&encoded);
        }
        self.write(offset_of(table_block), &table)?;
        self.write(SUPERBLOCK_OFFSET, &superblock(&layout, table_block, self.next_block))?;
        let padded = offset_of(self.next_block).next_multiple_of(IMAGE_ALIGNMENT);
        Ok(self.output.file().set_len(padded).io_context("write", self.output.path())?)
    }

    /// Sets aside whole blocks for so many bytes, and returns the first.
    fn reserve(&mut self, bytes: usize) -> Result<u32, Error> {
        let first = self.next_block;
        let end = u64::from(first) + bytes.div_ceil(BLOCK_BYTES) as u64;
        self.next_block = end.try_into().map_err(|_| Error::TooLarge)?;
        Ok(first)
    }

    fn write(&self, offset: u64, bytes: &[u8]) -> Result<(), Error> {
        Ok(self.output.file().write_all_at(bytes, offset).io_context("write", self.output.path())?)
    }
}

fn offset_of(block: u32) -> u64 {
    u64::from(block) * BLOCK_BYTES as u64
}

/// `struct erofs_super_block`, up to its last field that is not zero.
fn superblock(layout: &Layout, table_block: u32, blocks: u32) -> Vec<u8> {
    let root = u16::try_from(layout.number(ROOT)).expect("the root is placed first");
    let checksum = [0; 4];
    let extension_slots = 0;
    [
        &MAGIC.to_le_bytes()[..],
        &checksum,
        &FEATURE_COMPAT_MTIME.to_le_bytes(),
        &[BLOCK_BYTES.ilog2() as u8, extension_slots],
        &root.to_le_bytes(),
        &(layout.placed().count() as u64).to_le_bytes(),
        &layout.common_mtime.seconds.to_le_bytes(),
        &layout.common_mtime.nanoseconds.to_le_bytes(),
        &blocks.to_le_bytes(),
        &table_block.to_le_bytes(),
    ]
    .concat()
}
