//! Decides where each inode goes in the table.
//!
//! Each block that a lookup touches costs the guest a fault. So a folder's inode is followed by those of its
//! files, and then by its subfolders in the same way.

use std::collections::BTreeMap;
use std::ops::Range;

use super::BLOCK_BYTES;
use super::inode::Inode;
use crate::tree::{NodeId, ROOT, Time, Tree};

/// An inode's number is its offset in the table, in these units.
const SLOT_BYTES: usize = 32;

pub struct Layout {
    /// The commonest modification time. The superblock records it, so that inodes which have it can be short.
    pub usual_time: Time,
    order: Vec<NodeId>,
    places: Vec<Place>,
    space: Space,
}

#[derive(Clone, Copy, Default)]
struct Place {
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
    pub fn of(tree: &Tree) -> Self {
        let mut places = vec![Place::default(); tree.id_limit()];
        let order = walk(tree, &mut places);
        let mut times = BTreeMap::<Time, usize>::new();
        for &id in &order {
            *times.entry(tree[id].attributes.modified).or_default() += 1;
        }
        let usual_time = times.into_iter().max_by_key(|&(_, count)| count).unwrap_or_default().0;

        // Programs take inode number 0 for a deleted entry, so the first slot stays empty.
        let mut layout = Self { usual_time, order, places, space: Space { end: SLOT_BYTES, gap: 0..0 } };
        for index in 0..layout.order.len() {
            let id = layout.order[index];
            // The length does not depend on the numbers that are still unknown.
            let bytes = Inode::new(tree, &layout, id).encode(0).len();
            layout.places[id].offset = layout.space.take(bytes);
        }
        layout
    }

    /// Every inode, and its offset in the table.
    pub fn placed(&self) -> impl Iterator<Item = (NodeId, usize)> {
        self.order.iter().map(|&id| (id, self.places[id].offset))
    }

    pub fn table_bytes(&self) -> usize {
        self.space.end
    }

    pub fn number(&self, id: NodeId) -> u64 {
        (self.places[id].offset / SLOT_BYTES) as u64
    }

    pub fn links(&self, id: NodeId) -> u32 {
        self.places[id].links
    }

    pub fn parent(&self, folder: NodeId) -> NodeId {
        self.places[folder].parent
    }
}

/// Lists each node that has a name once, and fills in link counts and parents.
fn walk(tree: &Tree, places: &mut [Place]) -> Vec<NodeId> {
    let mut order = Vec::new();
    let mut folders = vec![ROOT];
    while let Some(folder) = folders.pop() {
        order.push(folder);
        places[folder].links = 2;
        for (_, child) in tree.children(folder).filter(|&(_, child)| !tree[child].is_folder()) {
            if places[child].links == 0 {
                order.push(child);
            }
            places[child].links += 1;
        }
        for (_, child) in tree.children(folder).filter(|&(_, child)| tree[child].is_folder()).rev() {
            places[folder].links += 1;
            places[child].parent = folder;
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
