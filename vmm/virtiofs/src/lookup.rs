//! From the guest's numbers and names to the host's files, and back to attributes.

use std::os::fd::AsFd;

use rustix::fs::FileType;
use rustix::io::Errno;
use thawbox_protocol::virtiofs::CACHE_TIMEOUT;

use crate::abi::{Attr, AttrOut, EntryOut, Name};
use crate::host::{self, Stat};
use crate::nodes::{Location, Node};
use crate::ownership::Ownership;
use crate::volume::ResolvedFile;
use crate::{Result, Server};

const BLOCK_SIZE: u32 = 4096;

impl Server {
    pub(crate) fn node(&mut self, id: u64) -> Result<&mut Node> {
        self.nodes.get(id).ok_or(Errno::STALE)
    }

    /// Finds a node's file by one of its names.
    pub(crate) fn locate(&mut self, id: u64) -> Result<ResolvedFile> {
        self.node(id)?;
        let node = &self.nodes.all[&id];
        match &node.location {
            Location::Root => self.find(node.volume, Vec::new()),
            Location::SharedFile => {
                let name = self.volumes[node.volume].file.clone().ok_or(Errno::STALE)?;
                let found = self.find(node.volume, name)?;
                if found.stat.kind().is_file() { Ok(found) } else { Err(Errno::STALE) }
            }
            Location::Named(names) => {
                let mut failure = Errno::STALE;
                for (parent, name) in names.iter().rev() {
                    match self.find_by_name(node, *parent, name) {
                        Some(Ok(found)) => return Ok(found),
                        Some(Err(Errno::STALE)) | None => {}
                        Some(Err(other)) => failure = other,
                    }
                }
                Err(failure)
            }
        }
    }

    /// As [`Self::locate`], for a request that came by a path. It does not say by which of the node's names,
    /// so all of them must still lead to the file.
    pub(crate) fn locate_by_path(&mut self, id: u64) -> Result<ResolvedFile> {
        if self.node(id)?.names().len() > 1 && self.has_lost_a_name(id, None) {
            return Err(Errno::STALE);
        }
        self.locate(id)
    }

    /// Whether the host has taken from a node's file one of the names by which the guest knows it.
    fn has_lost_a_name(&self, id: u64, except: Option<(u64, &[u8])>) -> bool {
        let node = &self.nodes.all[&id];
        let mut names = node.names().iter().filter(|(parent, name)| except != Some((*parent, &name[..])));
        names.any(|(parent, name)| matches!(self.find_by_name(node, *parent, name), Some(Err(Errno::STALE))))
    }

    /// ESTALE if the name no longer leads to the node's file, and `None` if the guest has forgotten `parent`.
    fn find_by_name(&self, node: &Node, parent: u64, name: &[u8]) -> Option<Result<ResolvedFile>> {
        Some(match self.find(node.volume, self.nodes.path(parent, name)?) {
            Ok(found) if found.stat.file_id == node.file_id => Ok(found),
            Ok(_) | Err(Errno::NOENT | Errno::NOTDIR | Errno::LOOP) => Err(Errno::STALE),
            Err(other) => Err(other),
        })
    }

    fn find(&self, index: usize, path: Vec<u8>) -> Result<ResolvedFile> {
        let volume = &self.volumes[index];
        if volume.is_hidden(&path) {
            return Err(Errno::STALE);
        }
        let file = host::find(volume.root.as_fd(), &path)?;
        Ok(ResolvedFile { volume: index, stat: volume.stat(file.as_fd())?, path, file })
    }

    pub(crate) fn locate_folder(&mut self, id: u64) -> Result<ResolvedFile> {
        Some(self.locate(id)?).filter(|found| found.stat.kind().is_dir()).ok_or(Errno::NOTDIR)
    }

    /// Finds `name` in `folder`.
    pub(crate) fn child(&self, folder: &ResolvedFile, name: Name) -> Result<ResolvedFile> {
        let volume = &self.volumes[folder.volume];
        let path = folder.child_path(name);
        if volume.is_hidden(&path) {
            return Err(Errno::NOENT);
        }
        let file = host::find(folder.file.as_fd(), name.bytes())?;
        Ok(ResolvedFile { volume: folder.volume, stat: volume.stat(file.as_fd())?, path, file })
    }

    pub(crate) fn lookup(&mut self, parent: u64, name: Name) -> Result<EntryOut> {
        let folder = self.locate_folder(parent)?;
        let found = self.child(&folder, name)?;
        self.reply_to_lookup(parent, name, found.volume, &found.stat)
    }

    /// Tells the guest of a file, which counts as a lookup.
    pub(crate) fn reply_to_lookup(
        &mut self,
        parent: u64,
        name: Name,
        volume: usize,
        stat: &Stat,
    ) -> Result<EntryOut> {
        let location = match self.volumes[volume].file {
            Some(_) if stat.kind() != FileType::RegularFile => return Err(Errno::NOENT),
            Some(_) => Location::SharedFile,
            None => Location::Named(Vec::new()),
        };
        // The guest may have cached the name that the file has lost, and must not reach the file through it.
        // So the file gets a new node. A folder needs none: Linux moves its one cached name.
        if let Some(id) = self.nodes.of(volume, stat)
            && !stat.kind().is_dir()
            && self.has_lost_a_name(id, Some((parent, name.bytes())))
        {
            self.nodes.unindex(id);
        }
        let (id, node) = self.nodes.count_lookup(volume, location, stat);
        node.add_name(parent, name);
        self.entry(id, stat)
    }

    pub(crate) fn entry(&mut self, id: u64, stat: &Stat) -> Result<EntryOut> {
        let AttrOut { seconds, attr, .. } = self.describe(id, stat)?;
        // A request through an outdated name gets ESTALE, on which Linux looks the path up again.
        let entry_seconds = CACHE_TIMEOUT.as_secs();
        Ok(EntryOut { node: id, entry_seconds, attr_seconds: seconds, attr, ..EntryOut::default() })
    }

    /// A file's attributes, with the owner and the mode that it has in the guest.
    pub(crate) fn describe(&mut self, id: u64, stat: &Stat) -> Result<AttrOut> {
        let volume = self.node(id)?.volume;
        // Linux checks its cached pages against a file's attributes, and `make` and Python trust its times,
        // so those are never cached. A folder's are needed for every path through it.
        let seconds = if stat.kind().is_dir() { CACHE_TIMEOUT.as_secs() } else { 0 };
        let Ownership { owner: (uid, gid), mode } = self.ownership(volume, stat);
        let attr = Attr {
            inode: inode_number(volume, stat.file_id.device, stat.file_id.inode),
            size: stat.size,
            blocks: stat.blocks,
            seconds: stat.times.map(|(seconds, _)| seconds),
            nanoseconds: stat.times.map(|(_, nanoseconds)| nanoseconds),
            mode: stat.kind().as_raw_mode() | mode & !libc::S_IFMT,
            links: stat.links,
            uid,
            gid,
            block_size: BLOCK_SIZE,
            ..Attr::default()
        };
        Ok(AttrOut { seconds, attr, ..AttrOut::default() })
    }
}

/// All volumes are one device in the guest, so files of different devices must not seem to be one.
pub(crate) fn inode_number(volume: usize, device: u64, inode: u64) -> u64 {
    inode ^ (volume as u64) << 56 ^ (device % 251) << 48
}
