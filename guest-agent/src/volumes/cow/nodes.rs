//! The files that the kernel knows by number. A node's number is also its inode number.

use std::collections::HashMap;
use std::ffi::OsString;
use std::hash::{BuildHasher, BuildHasherDefault, DefaultHasher};
use std::path::{Path, PathBuf};

use rustix::fs::{FileType, Stat};
use rustix::io::Errno;
use thawbox_guest_protocol::volumes::Stamp;

use super::files::Open;
use crate::fuse::Result;

pub const ROOT: u64 = 1;
/// JavaScript rounds larger inode numbers.
const NUMBER_BITS: u32 = 52;

/// A folder's node, and a name in it.
pub type Name = (u64, OsString);

pub struct Node {
    pub kind: FileType,
    /// Its inode in the volume, unless it is in the upper layer.
    pub lower_inode: Option<u64>,
    /// The stamp in the attributes that the kernel was last given.
    pub reported_stamp: Option<Stamp>,
    /// The version of the volume's file that the kernel's cached pages are known to match.
    pub cached: Option<Stamp>,
    pub open: Option<Open>,
    /// Its last attributes, if it is no regular file and the guest has removed it.
    pub removed: Option<Box<Stat>>,
    pub lookups: u64,
    /// None are left once it has been removed or replaced.
    names: Vec<Name>,
}

pub struct Nodes {
    all: HashMap<u64, Node>,
    by_name: HashMap<Name, u64>,
}

impl Node {
    pub fn new(kind: FileType, lower_inode: Option<u64>) -> Self {
        Self {
            kind,
            lower_inode,
            reported_stamp: None,
            cached: None,
            open: None,
            removed: None,
            lookups: 0,
            names: Vec::new(),
        }
    }
}

impl Nodes {
    pub fn new() -> Self {
        Self { all: [(ROOT, Node::new(FileType::Directory, None))].into(), by_name: HashMap::new() }
    }

    pub fn get(&mut self, id: u64) -> Result<&mut Node> {
        self.all.get_mut(&id).ok_or(Errno::STALE)
    }

    pub fn named(&self, name: &Name) -> Option<u64> {
        self.by_name.get(name).copied()
    }

    /// Adds a node under the first free number from `preferred` on.
    pub fn add(&mut self, preferred: u64, node: Node) -> u64 {
        let id = (preferred..).find(|id| !self.all.contains_key(id)).unwrap_or(preferred);
        self.all.insert(id, node);
        id
    }

    /// Gives `name` to a node, and takes it from any other.
    pub fn add_name(&mut self, id: u64, name: Name) {
        self.remove_name(&name);
        if let Some(node) = self.all.get_mut(&id) {
            node.names.push(name.clone());
            self.by_name.insert(name, id);
        }
    }

    /// Returns the node that had it.
    pub fn remove_name(&mut self, name: &Name) -> Option<u64> {
        let id = self.by_name.remove(name)?;
        self.all.get_mut(&id)?.names.retain(|other| other != name);
        Some(id)
    }

    /// Takes back lookups, and drops the node once the kernel has neither it nor a handle to it.
    pub fn forget(&mut self, id: u64, lookups: u64) {
        let Some(node) = self.all.get_mut(&id).filter(|_| id != ROOT) else { return };
        node.lookups = node.lookups.saturating_sub(lookups);
        if node.lookups == 0 && node.open.is_none() {
            for name in std::mem::take(&mut node.names) {
                self.by_name.remove(&name);
            }
            self.all.remove(&id);
        }
    }

    pub fn parent(&self, id: u64) -> u64 {
        self.all.get(&id).and_then(|node| node.names.last()).map_or(ROOT, |(parent, _)| *parent)
    }

    /// A path of the node, if it still has one.
    pub fn path(&self, id: u64) -> Option<PathBuf> {
        if id == ROOT {
            return Some(PathBuf::new());
        }
        self.all.get(&id)?.names.iter().rev().find_map(|name| self.path_of(name))
    }

    pub fn path_of(&self, name: &Name) -> Option<PathBuf> {
        let mut names = vec![name];
        while let Some((parent, _)) = names.last().filter(|(parent, _)| *parent != ROOT) {
            // No system call would take the path.
            if names.len() > libc::PATH_MAX as usize {
                return None;
            }
            names.push(self.all.get(parent)?.names.last()?);
        }
        Some(names.iter().rev().map(|(_, name)| name).collect())
    }

    /// Keeps cached pages from being used after the next open, and returns the volume's files that are open already.
    pub fn invalidate_pages(&mut self) -> Vec<u64> {
        for node in self.all.values_mut() {
            node.cached = None;
        }
        let open = self.all.iter().filter(|(_, node)| node.open.is_some() && node.lower_inode.is_some());
        open.map(|(id, _)| *id).collect()
    }
}

/// A number that is the same each time that the kernel looks a file up, since programs compare inode numbers.
pub fn preferred_number(path: &Path, kind: FileType, inode: u64, is_upper: bool) -> u64 {
    let hasher = BuildHasherDefault::<DefaultHasher>::default();
    // Copying a folder up, which a change to anything under it does, must not change its number.
    let hash = if is_upper && !kind.is_dir() {
        hasher.hash_one(inode)
    } else {
        hasher.hash_one((path, if kind.is_dir() { 0 } else { inode }))
    };
    (hash >> (u64::BITS - NUMBER_BITS)) + ROOT + 1
}
