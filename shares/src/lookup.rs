//! From the guest's numbers and names to the host's files, and back to attributes.

use std::os::fd::AsFd;

use rustix::fs::FileType;
use rustix::io::Errno;

use crate::abi::{Attr, AttrOut, EntryOut, Name};
use crate::host::{self, Stat};
use crate::nodes::{Node, Place};
use crate::volume::Found;
use crate::{Result, Server};

/// How long the guest may rely on a name or on attributes. An open checks both regardless.
const TRUST_SECONDS: u64 = 1;
const BLOCK_SIZE: u32 = 4096;

impl Server {
    pub(crate) fn node(&mut self, id: u64) -> Result<&mut Node> {
        self.nodes.get(id).ok_or(Errno::STALE)
    }

    /// Finds a node's file by one of its names.
    pub(crate) fn locate(&mut self, id: u64) -> Result<Found> {
        self.node(id)?;
        let node = &self.nodes.all[&id];
        let volume = &self.volumes[node.volume];
        let find = |path: Vec<u8>| {
            if volume.is_hidden(&path) {
                return Err(Errno::STALE);
            }
            let file = host::find(volume.root.as_fd(), &path)?;
            Ok(Found { volume: node.volume, stat: volume.stat(file.as_fd())?, path, file })
        };
        let names = match &node.place {
            Place::Root => return find(Vec::new()),
            Place::SharedFile => {
                let found = find(volume.file.clone().ok_or(Errno::STALE)?)?;
                return if found.stat.kind().is_file() { Ok(found) } else { Err(Errno::STALE) };
            }
            Place::Named(names) => names,
        };
        let mut failure = Errno::STALE;
        for path in names.iter().rev().filter_map(|(parent, name)| self.nodes.path(*parent, name)) {
            match find(path) {
                Ok(found) if found.stat.identity == node.identity => return Ok(found),
                Ok(_) | Err(Errno::NOENT | Errno::NOTDIR | Errno::LOOP | Errno::STALE) => {}
                Err(other) => failure = other,
            }
        }
        Err(failure)
    }

    pub(crate) fn locate_folder(&mut self, id: u64) -> Result<Found> {
        Some(self.locate(id)?).filter(|found| found.stat.kind().is_dir()).ok_or(Errno::NOTDIR)
    }

    /// Finds `name` in `folder`.
    pub(crate) fn child(&self, folder: &Found, name: Name) -> Result<Found> {
        let (volume, path) = (&self.volumes[folder.volume], folder.child_path(name));
        if volume.is_hidden(&path) {
            return Err(Errno::NOENT);
        }
        let file = host::find(folder.file.as_fd(), name.bytes())?;
        Ok(Found { volume: folder.volume, stat: volume.stat(file.as_fd())?, path, file })
    }

    pub(crate) fn lookup(&mut self, parent: u64, name: Name) -> Result<EntryOut> {
        let folder = self.locate_folder(parent)?;
        let found = self.child(&folder, name)?;
        self.introduce(parent, name, found.volume, &found.stat)
    }

    /// Tells the guest of a file, which counts as a lookup.
    pub(crate) fn introduce(
        &mut self,
        parent: u64,
        name: Name,
        volume: usize,
        stat: &Stat,
    ) -> Result<EntryOut> {
        let place = match self.volumes[volume].file {
            Some(_) if stat.kind() != FileType::RegularFile => return Err(Errno::NOENT),
            Some(_) => Place::SharedFile,
            None => Place::Named(Vec::new()),
        };
        let (id, node) = self.nodes.note(volume, place, stat);
        node.add_name(parent, name);
        self.entry(id, stat)
    }

    pub(crate) fn entry(&mut self, id: u64, stat: &Stat) -> Result<EntryOut> {
        let AttrOut { seconds, attr, .. } = self.describe(id, stat)?;
        Ok(EntryOut { node: id, entry_seconds: seconds, attr_seconds: seconds, attr, ..EntryOut::default() })
    }

    /// Every file seems to belong to the guest's default user. The host still checks its own permissions.
    pub(crate) fn describe(&mut self, id: u64, stat: &Stat) -> Result<AttrOut> {
        let node = self.node(id)?;
        node.live.told = Some(stat.stamp());
        let (volume, seconds) =
            (node.volume, if matches!(node.place, Place::SharedFile) { 0 } else { TRUST_SECONDS });
        let attr = Attr {
            inode: inode_number(volume, stat.identity.device, stat.identity.inode),
            size: stat.size,
            blocks: stat.blocks,
            seconds: stat.times.map(|(seconds, _)| seconds),
            nanoseconds: stat.times.map(|(_, nanoseconds)| nanoseconds),
            mode: stat.mode,
            links: stat.links,
            uid: self.owner.0,
            gid: self.owner.1,
            block_size: BLOCK_SIZE,
            ..Attr::default()
        };
        Ok(AttrOut { seconds, attr, ..AttrOut::default() })
    }
}

/// All shares are one device in the guest, so files of different devices must not seem to be one.
pub(crate) fn inode_number(volume: usize, device: u64, inode: u64) -> u64 {
    inode ^ (volume as u64) << 56 ^ (device % 251) << 48
}
