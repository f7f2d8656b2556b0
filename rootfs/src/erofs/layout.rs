//! Decides where each inode goes in the table.
//!
//! Each block that a lookup touches costs the guest a fault. So a folder's inode is followed by those of its
//! files, and then by its subfolders in the same way.

use std::collections::BTreeMap;
use std::ops::Range;

use super::BLOCK_BYTES;
use crate::tree::{NodeId, ROOT, Time, Tree};

/// An inode's number is its offset in the table, in these units.
const SLOT_BYTES: usize = 32;

pub struct Layout {
    /// The commonest modification time. The superblock records it, so that inodes which have it can be short.
    pub common_mtime: Time,
    order: Vec<NodeId>,
    placements: Vec<Placement>,
    space: Space,
}

#[derive(Clone, Copy, Default)]
struct Placement {
    offset: usize,
    links: u32,
    /// Only for a folder.
    parent: NodeId,
}

/// What is free in the table: all from `end` on, and the last piece that was skipped.
struct Space {
    end: usize,
    gap: Range<usize>,
}

impl Layout {
    /// `inode_bytes` gives an inode's encoded length. It must not depend on inode numbers, which are not final yet.
    pub fn of(tree: &Tree, inode_bytes: impl Fn(&Self, NodeId) -> usize) -> Self {
        let mut placements = vec![Placement::default(); tree.id_limit()];
        let order = walk(tree, &mut placements);
        let mut times = BTreeMap::<Time, usize>::new();
        for &id in &order {
            *times.entry(tree[id].attributes.modified).or_default() += 1;
        }
        let common_mtime = times.into_iter().max_by_key(|&(_, count)| count).unwrap_or_default().0;

        // Programs take inode number 0 for a deleted entry, so the first slot stays empty.
        let mut layout =
            Self { common_mtime, order, placements, space: Space { end: SLOT_BYTES, gap: 0..0 } };
        for index in 0..layout.order.len() {
            let id = layout.order[index];
            let bytes = inode_bytes(&layout, id);
            layout.placements[id].offset = layout.space.take(bytes);
        }
        layout
    }

    /// Every inode, and its offset in the table.
    pub fn placed(&self) -> impl Iterator<Item = (NodeId, usize)> {
        self.order.iter().map(|&id| (id, self.placements[id].offset))
    }

    pub fn table_bytes(&self) -> usize {
        self.space.end
    }

    pub fn number(&self, id: NodeId) -> u64 {
        (self.placements[id].offset / SLOT_BYTES) as u64
    }

    pub fn links(&self, id: NodeId) -> u32 {
        self.placements[id].links
    }

    pub fn parent(&self, folder: NodeId) -> NodeId {
        self.placements[folder].parent
    }
}

/// Lists each node that has a name once, and fills in link counts and parents.
fn walk(tree: &Tree, placements: &mut [Placement]) -> Vec<NodeId> {
    let mut order = Vec::new();
    let mut folders = vec![ROOT];
    while let Some(folder) = folders.pop() {
        order.push(folder);
        placements[folder].links = 2;
        for (_, child) in tree.children(folder).filter(|&(_, child)| !tree[child].is_folder()) {
            if placements[child].links == 0 {
                order.push(child);
            }
            placements[child].links += 1;
        }
        for (_, child) in tree.children(folder).filter(|&(_, child)| tree[child].is_folder()).rev() {
            placements[folder].links += 1;
            placements[child].parent = folder;
            folders.push(child);
        }
    }
    order
}

impl Space {
    /// Finds room within one block, or from the start of a block for what is larger.
    fn take(&mut self, bytes: usize) -> usize {
        let bytes = bytes.next_multiple_of(SLOT_BYTES);
        if bytes <= self.gap.len() {
            self.gap.start += bytes;
            return self.gap.start - bytes;
        }
        let rest_of_block = self.end..self.end.next_multiple_of(BLOCK_BYTES);
        if bytes > rest_of_block.len() {
            self.end = rest_of_block.end;
            self.gap = rest_of_block;
        }
        self.end += bytes;
        self.end - bytes
    }
}
