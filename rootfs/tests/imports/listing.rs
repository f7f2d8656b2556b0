//! Describes the tree in an image or in a folder, so that the two can be compared.
//!
//! `fsck.erofs --extract` would lose hard links and attributes, and for an ordinary user owners too.

use std::collections::BTreeMap;
use std::ffi::OsStr;
use std::fs;
use std::os::unix::ffi::{OsStrExt, OsStringExt};
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

const BLOCK: usize = 4096;

pub type Listing = BTreeMap<PathBuf, Item>;

#[derive(Debug, Default, PartialEq)]
pub struct Item {
    pub mode: u32,
    pub owner: (u32, u32),
    /// These three are left empty for a folder.
    pub links: u64,
    pub modified: i64,
    pub content: Vec<u8>,
    pub xattrs: BTreeMap<String, Vec<u8>>,
}

pub fn of_folder(root: &Path) -> Listing {
    let mut listing = Listing::new();
    let mut ahead = vec![PathBuf::new()];
    while let Some(name) = ahead.pop() {
        let path = root.join(&name);
        let metadata = path.symlink_metadata().unwrap();
        let mut item =
            Item { mode: metadata.mode(), owner: (metadata.uid(), metadata.gid()), ..Item::default() };
        if metadata.is_dir() {
            ahead.extend(fs::read_dir(&path).unwrap().map(|entry| name.join(entry.unwrap().file_name())));
        } else {
            (item.links, item.modified) = (metadata.nlink(), metadata.mtime());
        }
        if metadata.is_file() {
            item.content = fs::read(&path).unwrap();
        } else if metadata.is_symlink() {
            item.content = path.read_link().unwrap().into_os_string().into_vec();
        }
        let mut keys = [0; BLOCK];
        let mut value = [0; BLOCK];
        let length = rustix::fs::llistxattr(&path, &mut keys).unwrap();
        for key in str::from_utf8(&keys[..length]).unwrap().split_terminator('\0') {
            if !["security.selinux", "user.rootlesscontainers"].contains(&key) {
                let length = rustix::fs::lgetxattr(&path, key, &mut value).unwrap();
                item.xattrs.insert(key.to_owned(), value[..length].to_vec());
            }
        }
        listing.insert(name, item);
    }
    listing
}

/// Follows Linux's `fs/erofs/erofs_fs.h`.
pub fn of_image(path: &Path) -> Listing {
    let image = fs::read(path).unwrap();
    let superblock = &image[1024..];
    let table = &image[number(superblock, 40, 4) * BLOCK..];
    let mut listing = Listing::new();
    let mut ahead = vec![(PathBuf::new(), number(superblock, 14, 2))];
    while let Some((name, slot)) = ahead.pop() {
        let inode = &table[slot * 32..];
        let field = |offset, bytes| number(inode, offset, bytes);
        let (length, size, links, uid, gid, modified) = match field(0, 2) & 1 {
            0 => (32, field(8, 4), field(6, 2), field(24, 2), field(26, 2), number(superblock, 24, 8)),
            _ => (64, field(8, 8), field(44, 4), field(24, 4), field(28, 4), field(32, 8)),
        };
        let (attributes, tail) =
            inode[length..].split_at(field(2, 2).checked_sub(1).map_or(0, |words| 12 + 4 * words));
        let inline = if field(0, 2) >> 1 == 2 { size % BLOCK } else { 0 };
        let content = [&image[field(16, 4) * BLOCK..][..size - inline], &tail[..inline]].concat();
        let mode = field(4, 2) as u32;
        let owner = (uid as u32, gid as u32);
        let mut item = Item { mode, owner, xattrs: xattrs(attributes), ..Item::default() };
        if mode >> 12 == 4 {
            let children =
                content.chunks(BLOCK).flat_map(entries).filter(|(child, _)| *child != "." && *child != "..");
            ahead.extend(children.map(|(child, slot)| (name.join(child), slot)));
        } else {
            (item.links, item.modified, item.content) = (links as u64, modified as i64, content);
        }
        listing.insert(name, item);
    }
    listing
}

fn entries(block: &[u8]) -> impl Iterator<Item = (&OsStr, usize)> {
    let start = |index: usize| number(block, index * 12 + 8, 2);
    let count = start(0) / 12;
    (0..count).map(move |index| {
        let end = if index + 1 < count { start(index + 1) } else { block.len() };
        let name = block[start(index)..end].split(|&byte| byte == 0).next().unwrap();
        (OsStr::from_bytes(name), number(block, index * 12, 8))
    })
}

fn xattrs(area: &[u8]) -> BTreeMap<String, Vec<u8>> {
    let mut xattrs = BTreeMap::new();
    let mut rest = area.get(12..).unwrap_or_default();
    while let [name_bytes, prefix, ..] = *rest {
        let (name, after) = rest[4..].split_at(name_bytes.into());
        let value = &after[..number(rest, 2, 2)];
        let prefix = ["", "user.", "", "", "trusted.", "", "security."][usize::from(prefix)];
        xattrs.insert(format!("{prefix}{}", name.escape_ascii()), value.to_vec());
        rest = &rest[(4 + name.len() + value.len()).next_multiple_of(4)..];
    }
    xattrs
}

fn number(bytes: &[u8], offset: usize, length: usize) -> usize {
    bytes[offset..][..length].iter().rev().fold(0, |value, &byte| value << 8 | usize::from(byte))
}
