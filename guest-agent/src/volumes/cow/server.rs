//! Joins the kernel's node numbers to the paths of the merged tree.

use std::collections::HashMap;
use std::ffi::OsString;
use std::os::fd::AsRawFd;
use std::path::{Path, PathBuf};

use rustix::fs::{self, AtFlags, CWD, FileType, Gid, Mode, OFlags, RenameFlags, Timestamps, Uid};
use rustix::io::Errno;

use super::git;
use super::layers::{Found, Intent, Layers, New};
use super::nodes::{Name, Node, Nodes, preferred_number};
use super::tree::{kind, stamp};
use crate::fuse::Result;

const MAX_NAME_BYTES: usize = 255;

pub struct Server {
    pub layers: Layers,
    pub nodes: Nodes,
    /// Whether one file is mounted. The kernel never looks that up again, so its node follows its name.
    pub is_one_file: bool,
    /// The node of each upper inode that has several names.
    linked: HashMap<u64, u64>,
}

/// A node's number and attributes.
pub type Description = (u64, Found);

/// The number, type and name of each entry in a folder.
pub type Listing = Vec<(u64, FileType, OsString)>;

/// Attributes to set.
pub struct Changes {
    pub size: Option<u64>,
    pub mode: Option<u32>,
    pub owner: (Option<u32>, Option<u32>),
    pub times: Option<Timestamps>,
}

impl Server {
    pub fn new(layers: Layers, is_one_file: bool) -> Self {
        Self { layers, nodes: Nodes::new(), is_one_file, linked: HashMap::new() }
    }

    pub fn lookup(&mut self, name: Name) -> Result<Description> {
        let path = self.path_of(&name)?;
        let Some(found) = self.layers.find(&path)? else {
            if !self.is_one_file {
                self.nodes.remove_name(&name);
            }
            return Err(Errno::NOENT);
        };
        let id = match self.nodes.named(&name) {
            Some(id) if self.follow(id, &path, &found)? => id,
            _ => {
                let id = self.linked_node(&found).unwrap_or_else(|| self.add_node(&path, &found));
                self.nodes.add_name(id, name);
                id
            }
        };
        if found.is_upper && !kind(&found.stat).is_dir() && found.stat.st_nlink > 1 {
            self.linked.insert(found.stat.st_ino, id);
        }
        self.nodes.get(id)?.lookups += 1;
        self.describe(id, found)
    }

    pub fn attributes(&mut self, id: u64) -> Result<Description> {
        let node = self.nodes.get(id)?;
        let is_upper = node.lower_inode.is_none();
        let open = node.open.as_ref().map(|open| open.file.clone());
        let removed = node.removed.as_deref().copied();
        let found = match open {
            Some(file) if is_upper => Found { stat: fs::fstat(file)?, is_upper },
            Some(file) => match self.locate(id) {
                Ok((_, found)) => found,
                Err(_) => Found { stat: fs::fstat(file)?, is_upper },
            },
            None => match removed.filter(|_| self.nodes.path(id).is_none()) {
                Some(stat) => return Ok((id, Found { stat, is_upper })),
                None => self.locate(id)?.1,
            },
        };
        self.describe(id, found)
    }

    pub fn change(&mut self, id: u64, Changes { size, mode, owner, times }: Changes) -> Result<Description> {
        let node = self.nodes.get(id)?;
        let open = node.open.as_ref().filter(|_| node.lower_inode.is_none()).map(|open| open.file.clone());
        let file = match open {
            Some(file) => file,
            None => {
                let intent = if size == Some(0) { Intent::Truncate } else { Intent::Edit };
                let path = self.copy_up(id, intent)?;
                self.layers.upper.open(&path, OFlags::PATH)?.into()
            }
        };
        // It leads to the file itself, even if that is a link or has no name left.
        let alias = format!("/proc/self/fd/{}", file.as_raw_fd());
        if let Some(size) = size {
            fs::ftruncate(fs::open(&alias, OFlags::WRONLY | OFlags::CLOEXEC, Mode::empty())?, size)?;
        }
        if owner != (None, None) {
            fs::chown(&alias, owner.0.map(Uid::from_raw), owner.1.map(Gid::from_raw))?;
        }
        if let Some(mode) = mode {
            fs::chmod(&alias, Mode::from_raw_mode(mode))?;
        }
        if let Some(times) = times {
            fs::utimensat(CWD, &alias, &times, AtFlags::empty())?;
        }
        self.attributes(id)
    }

    pub fn read_link(&mut self, id: u64) -> Result<Vec<u8>> {
        let (path, found) = self.locate(id)?;
        if !found.is_upper {
            self.layers.note_read(&path, &found.stat);
        }
        self.layers.tree(&found).read_link(&path)
    }

    pub fn make(&mut self, name: Name, new: New) -> Result<Description> {
        self.layers.make(&self.path_of(&name)?, new)?;
        self.nodes.remove_name(&name);
        self.lookup(name)
    }

    pub fn link(&mut self, id: u64, name: Name) -> Result<Description> {
        let from = self.copy_up(id, Intent::Edit)?;
        self.layers.link(&from, &self.path_of(&name)?)?;
        self.nodes.add_name(id, name.clone());
        self.lookup(name)
    }

    pub fn remove(&mut self, name: Name) -> Result<()> {
        self.keep_attributes(&name);
        self.layers.remove(&self.path_of(&name)?)?;
        self.nodes.remove_name(&name);
        Ok(())
    }

    pub fn rename(&mut self, from: Name, to: Name, flags: RenameFlags) -> Result<()> {
        if !(RenameFlags::NOREPLACE | RenameFlags::EXCHANGE).contains(flags) {
            return Err(Errno::INVAL);
        }
        let source = self.path_of(&from)?;
        let destination = self.path_of(&to)?;
        self.keep_attributes(&to);
        git::rename(&mut self.layers, &source, &destination, flags)?;
        let moved = self.nodes.remove_name(&from);
        let replaced = self.nodes.remove_name(&to);
        if let Some(id) = moved {
            self.nodes.add_name(id, to);
        }
        if let Some(id) = replaced.filter(|_| flags.contains(RenameFlags::EXCHANGE)) {
            self.nodes.add_name(id, from);
        }
        Ok(())
    }

    pub fn list(&mut self, id: u64) -> Result<Listing> {
        let path = self.nodes.path(id).ok_or(Errno::NOENT)?;
        let dots = [(id, "."), (self.nodes.parent(id), "..")];
        let entries = self.layers.list(&path)?.into_iter().map(|(entry, is_upper)| {
            let name = (id, entry.name);
            let unknown = || preferred_number(&path.join(&name.1), entry.kind, entry.inode, is_upper);
            (self.nodes.named(&name).unwrap_or_else(unknown), entry.kind, name.1)
        });
        Ok(dots.into_iter().map(|(id, name)| (id, FileType::Directory, name.into())).chain(entries).collect())
    }

    /// Finds a node's file. On ESTALE, the kernel looks the whole path up again and repeats the call.
    pub fn locate(&mut self, id: u64) -> Result<(PathBuf, Found)> {
        let path = self.nodes.path(id).ok_or(Errno::STALE)?;
        let found = self.layers.find(&path)?.ok_or(Errno::STALE)?;
        if self.follow(id, &path, &found)? { Ok((path, found)) } else { Err(Errno::STALE) }
    }

    /// Copies a node's file up, and returns its path.
    pub fn copy_up(&mut self, id: u64, intent: Intent) -> Result<PathBuf> {
        let (path, _) = self.locate(id)?;
        self.layers.copy_up(&path, intent)?;
        Ok(self.locate(id)?.0)
    }

    /// Makes a node stand for what is now at its path. It cannot if that is another file and the old one is open.
    pub fn follow(&mut self, id: u64, path: &Path, found: &Found) -> Result<bool> {
        let node = self.nodes.get(id)?;
        let lower_inode = (!found.is_upper).then_some(found.stat.st_ino);
        if node.kind != kind(&found.stat) {
            return Ok(false);
        }
        if node.lower_inode == lower_inode {
            return Ok(true);
        }
        if let Some(open) = &mut node.open {
            // Those who have a file open follow it when it is copied up, but not when the host replaces it.
            if !found.is_upper && !self.is_one_file {
                return Ok(false);
            }
            let access = if found.is_upper { OFlags::RDWR } else { OFlags::RDONLY };
            open.file = self.layers.tree(found).open(path, access)?.into();
        }
        node.lower_inode = lower_inode;
        node.cached = None;
        Ok(true)
    }

    /// Before a name is removed. The server holds no descriptor for an open folder or FIFO, and `fstat` must still work.
    fn keep_attributes(&mut self, name: &Name) {
        if let Some(id) = self.nodes.named(name)
            && self.nodes.get(id).is_ok_and(|node| !node.kind.is_file())
            && let Ok((_, Found { mut stat, .. })) = self.locate(id)
            && let Ok(node) = self.nodes.get(id)
        {
            stat.st_nlink = 0;
            node.removed = Some(Box::new(stat));
        }
    }

    fn add_node(&mut self, path: &Path, Found { stat, is_upper }: &Found) -> u64 {
        let node = Node::new(kind(stat), (!is_upper).then_some(stat.st_ino));
        self.nodes.add(preferred_number(path, kind(stat), stat.st_ino, *is_upper), node)
    }

    /// The node that the kernel has for another hard link to this file.
    fn linked_node(&mut self, found: &Found) -> Option<u64> {
        let inode = found.is_upper.then_some(found.stat.st_ino)?;
        let id = self.linked.remove(&inode)?;
        let node = self.nodes.get(id).ok().filter(|node| node.lower_inode.is_none())?;
        let stat = match &node.open {
            Some(open) => fs::fstat(&open.file).ok()?,
            None => self.layers.upper.stat(&self.nodes.path(id)?).ok()??,
        };
        (stat.st_ino == inode).then_some(id)
    }

    fn path_of(&self, name: &Name) -> Result<PathBuf> {
        if name.1.len() > MAX_NAME_BYTES {
            return Err(Errno::NAMETOOLONG);
        }
        self.nodes.path_of(name).ok_or(Errno::STALE)
    }

    fn describe(&mut self, id: u64, Found { mut stat, is_upper }: Found) -> Result<Description> {
        self.nodes.get(id)?.reported_stamp = Some(stamp(&stat));
        // A change to one of the volume's hard links does not reach the others. For a folder, 1 means "not counted".
        if !is_upper {
            stat.st_nlink = 1;
        }
        Ok((id, Found { stat, is_upper }))
    }
}
