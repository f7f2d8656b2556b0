//! Encodes a folder's entries.
//!
//! Each block holds `struct erofs_dirent`s and then their names. Linux finds a name by binary search, so all
//! are in the order of their bytes, `.` and `..` included.

use super::BLOCK_BYTES;
use super::layout::Layout;
use crate::tree::{Content, NodeId, Tree};

const ENTRY_BYTES: usize = 12;

pub fn encode(tree: &Tree, layout: &Layout, folder: NodeId) -> Vec<u8> {
    let mut entries = vec![(&b"."[..], folder), (b"..", layout.parent(folder))];
    entries.extend(tree.children(folder));
    entries.sort();

    let mut bytes = Vec::new();
    let mut rest = entries.as_slice();
    while !rest.is_empty() {
        let mut used = 0;
        let fitting = rest.iter().take_while(|(name, _)| {
            used += ENTRY_BYTES + name.len();
            used <= BLOCK_BYTES
        });
        let block;
        (block, rest) = rest.split_at(fitting.count());

        bytes.resize(bytes.len().next_multiple_of(BLOCK_BYTES), 0);
        let mut name_offset = block.len() * ENTRY_BYTES;
        for &(name, id) in block {
            bytes.extend(layout.number(id).to_le_bytes());
            bytes.extend((name_offset as u16).to_le_bytes());
            bytes.extend([file_type(&tree[id].content), 0]);
            name_offset += name.len();
        }
        bytes.extend(block.iter().flat_map(|(name, _)| *name));
    }
    bytes
}

/// Linux's `FT_*` values.
fn file_type(content: &Content) -> u8 {
    match content {
        Content::File { .. } => 1,
        Content::Folder(_) => 2,
        Content::CharacterDevice(_) => 3,
        Content::BlockDevice(_) => 4,
        Content::Fifo => 5,
        Content::Symlink(_) => 7,
    }
}
