//! Encodes one inode, with what is stored beside it.

use std::borrow::Cow;

use super::layout::Layout;
use super::{BLOCK_BYTES, listing, xattrs};
use crate::tree::{Content, Device, Node, NodeId, Tree};

const COMPACT_BYTES: usize = 32;
const EXTENDED_BYTES: usize = 64;
const FORMAT_EXTENDED: u16 = 1;
/// `EROFS_INODE_FLAT_INLINE`: the last, partial block follows the inode. Linux gives such a file no DAX.
const FORMAT_INLINE_TAIL: u16 = 2 << 1;

pub struct Inode<'a> {
    node: &'a Node,
    number: u64,
    links: u32,
    size: u64,
    compact: bool,
    xattrs: Vec<u8>,
    /// A folder's listing or a link's target.
    body: Cow<'a, [u8]>,
    /// How much of the body's end follows the inode.
    tail_bytes: usize,
}

impl<'a> Inode<'a> {
    pub fn new(tree: &'a Tree, layout: &Layout, id: NodeId) -> Self {
        let node = &tree[id];
        let body = match &node.content {
            Content::Folder(_) => Cow::Owned(listing::encode(tree, layout, id)),
            Content::Symlink(target) => Cow::from(target),
            _ => Cow::default(),
        };
        let size = if let Content::File { bytes, .. } = node.content { bytes } else { body.len() as u64 };
        let links = layout.links(id);
        let compact = node.attributes.modified == layout.common_mtime
            && u32::try_from(size).is_ok()
            && u16::try_from(links | node.attributes.uid | node.attributes.gid).is_ok();
        let xattrs = xattrs::encode(&node.attributes);
        let head_bytes = xattrs.len() + if compact { COMPACT_BYTES } else { EXTENDED_BYTES };
        let partial_block = body.len() % BLOCK_BYTES;
        let tail_bytes = if head_bytes + partial_block <= BLOCK_BYTES { partial_block } else { 0 };
        Self { node, number: layout.number(id), links, size, compact, xattrs, body, tail_bytes }
    }

    /// The part of the body that needs blocks of its own.
    pub fn outside(&self) -> &[u8] {
        &self.body[..self.body.len() - self.tail_bytes]
    }

    /// `struct erofs_inode_compact` or `struct erofs_inode_extended`, then the attributes and the tail.
    pub fn encode(&self, outside_block: u32) -> Vec<u8> {
        let attributes = &self.node.attributes;
        let format = if self.compact { 0 } else { FORMAT_EXTENDED }
            | if self.tail_bytes == 0 { 0 } else { FORMAT_INLINE_TAIL };
        // The types are the top four bits of `st_mode`.
        let (file_type, block_or_device) = match self.node.content {
            Content::Fifo => (1, 0),
            Content::CharacterDevice(device) => (2, device_number(device)),
            Content::Folder(_) => (4, outside_block),
            Content::BlockDevice(device) => (6, device_number(device)),
            Content::File { first_block, .. } => (8, first_block),
            Content::Symlink(_) => (10, outside_block),
        };
        let mode = file_type << 12 | attributes.permissions;
        let mut bytes = [format, xattrs::count_field(&self.xattrs), mode].map(u16::to_le_bytes).concat();
        if self.compact {
            bytes.extend((self.links as u16).to_le_bytes());
            bytes.extend((self.size as u32).to_le_bytes());
            bytes.extend([0; 4]);
        } else {
            bytes.extend([0; 2]);
            bytes.extend(self.size.to_le_bytes());
        }
        bytes.extend(block_or_device.to_le_bytes());
        bytes.extend((self.number as u32).to_le_bytes());
        if self.compact {
            bytes.extend((attributes.uid as u16).to_le_bytes());
            bytes.extend((attributes.gid as u16).to_le_bytes());
            bytes.resize(COMPACT_BYTES, 0);
        } else {
            bytes.extend(attributes.uid.to_le_bytes());
            bytes.extend(attributes.gid.to_le_bytes());
            bytes.extend(attributes.modified.seconds.to_le_bytes());
            bytes.extend(attributes.modified.nanoseconds.to_le_bytes());
            bytes.extend(self.links.to_le_bytes());
            bytes.resize(EXTENDED_BYTES, 0);
        }
        bytes.extend(&self.xattrs);
        bytes.extend(&self.body[self.outside().len()..]);
        bytes
    }
}

/// The form that Linux's `new_decode_dev` reads.
fn device_number(Device { major, minor }: Device) -> u32 {
    minor & 0xff | major << 8 | (minor & !0xff) << 12
}
