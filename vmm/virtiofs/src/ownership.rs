//! Whom files belong to in the guest, and their setuid and setgid bits there. Neither reaches the host.
//!
//! The guest's kernel checks every permission against these, and decides who may change them.

use std::collections::BTreeSet;
use std::os::fd::AsFd;
use std::time::{Duration, Instant};

use rustix::fs::{Dir, FileType};
use rustix::io::Errno;

use crate::attributes::sanitize_mode;
use crate::host::{self, FileId, Stat};
use crate::overrides::{Key, ModeOverride, Override, Owner};
use crate::quota::MAX_PENDING_BYTES;
use crate::volume::{ResolvedFile, Volume};
use crate::{Result, Server};

const PERMISSIONS: u32 = 0o7777;
const SET_ID: u32 = libc::S_ISUID | libc::S_ISGID;
/// The least time between two garbage collections. They also take no more than a tenth of the time.
const COLLECTION_INTERVAL: Duration = Duration::from_secs(1);

/// What the guest sees of a file.
#[derive(Clone, Copy)]
pub struct Ownership {
    pub owner: Owner,
    /// Without the file's type.
    pub mode: u32,
}

impl Server {
    fn key(&self, volume: usize, file_id: FileId) -> Key {
        Key::new(&self.volumes[volume].name, file_id)
    }

    pub(crate) fn ownership(&self, volume: usize, stat: &Stat) -> Ownership {
        let Override { owner, mode } = self.overrides.get(self.key(volume, stat.file_id));
        let on_host = stat.mode & PERMISSIONS;
        let mode = mode.filter(|mode| u32::from(mode.host) == on_host);
        Ownership { owner: owner.unwrap_or(self.owner), mode: mode.map_or(on_host, |mode| mode.guest.into()) }
    }

    /// Fails with ENOSPC if there is no room to keep it.
    pub(crate) fn set_ownership(&mut self, volume: usize, stat: &Stat, new: Ownership) -> Result<()> {
        let key = self.key(volume, stat.file_id);
        let new = self.to_override(new, stat.mode);
        self.make_room(Some(key), new)?;
        self.overrides.set(key, new);
        Ok(())
    }

    /// The ownership of a file that is about to be made in `folder`. Fails if there is no room to keep it.
    pub(crate) fn new_ownership(
        &mut self,
        folder: &ResolvedFile,
        kind: FileType,
        mut asked: Ownership,
    ) -> Result<Ownership> {
        let parent = self.ownership(folder.volume, &folder.stat);
        if parent.mode & libc::S_ISGID != 0 {
            asked.owner.1 = parent.owner.1;
            asked.mode |= if kind.is_dir() { libc::S_ISGID } else { 0 };
        }
        self.make_room(None, self.to_override(asked, sanitize_mode(asked.mode, kind).bits()))?;
        Ok(asked)
    }

    /// Gives a new file what [`Self::new_ownership`] returned. A default ACL may have changed its permissions.
    pub(crate) fn init_ownership(
        &mut self,
        new: &ResolvedFile,
        Ownership { owner, mode }: Ownership,
    ) -> Result<()> {
        self.set_ownership(new.volume, &new.stat, Ownership { owner, mode: new.stat.mode | mode & SET_ID })
    }

    /// Takes from an open file the bits that Linux clears when a user without privileges writes.
    pub(crate) fn clear_set_id(&mut self, handle: u64) -> Result<()> {
        let volume = self.ensure_open(handle)?.2;
        if self.overrides.get(self.key(volume, self.handles[&handle].file_id)).mode.is_none() {
            return Ok(());
        }
        let stat = self.stat_handle(handle)?;
        let mut ownership = self.ownership(volume, &stat);
        ownership.mode &= if ownership.mode & libc::S_IXGRP == 0 { !libc::S_ISUID } else { !SET_ID };
        self.set_ownership(volume, &stat, ownership)
    }

    /// For a file that no longer exists.
    pub(crate) fn forget_ownership(&mut self, volume: usize, file_id: FileId) {
        self.overrides.remove(self.key(volume, file_id));
    }

    fn to_override(&self, Ownership { owner, mode }: Ownership, host_mode: u32) -> Override {
        let [host, guest] = [host_mode, mode].map(|mode| (mode & PERMISSIONS) as u16);
        Override {
            owner: (owner != self.owner).then_some(owner),
            mode: (host != guest).then_some(ModeOverride { host, guest }),
        }
    }

    fn make_room(&mut self, key: Option<Key>, new: Override) -> Result<()> {
        if !self.overrides.has_room(key, new) && self.next_collection.is_none_or(|due| due <= Instant::now())
        {
            let began = Instant::now();
            // A folder that cannot be read may hold any of the files, so then all stay.
            for key in self.find_garbage().unwrap_or_default() {
                self.overrides.remove(key);
            }
            self.next_collection = Some(Instant::now() + COLLECTION_INTERVAL.max(9 * began.elapsed()));
        }
        if self.overrides.has_room(key, new) { Ok(()) } else { Err(Errno::NOSPC) }
    }

    /// The overrides of files that the host, or another sandbox, has removed.
    fn find_garbage(&self) -> Result<BTreeSet<Key>> {
        let mut garbage = self.overrides.keys();
        for (index, volume) in self.volumes.iter().enumerate() {
            walk(volume, |file_id| {
                garbage.remove(&self.key(index, file_id));
            })?;
        }
        for handle in self.handles.values() {
            if let Some(node) = self.nodes.all.get(&handle.node) {
                garbage.remove(&self.key(node.volume, handle.file_id));
            }
        }
        Ok(garbage)
    }
}

/// Calls `visit` for every file of a volume, with one folder open at a time.
fn walk(volume: &Volume, mut visit: impl FnMut(FileId)) -> Result<()> {
    let root = volume.root.as_fd();
    let top = volume.stat(host::find(root, volume.file.as_deref().unwrap_or_default())?.as_fd())?;
    visit(top.file_id);
    let mut pending = Vec::from_iter(volume.file.is_none().then(Vec::<u8>::new));
    let mut room = MAX_PENDING_BYTES;
    while let Some(path) = pending.pop() {
        room += path.len();
        let folder = host::open_folder(host::find(root, &path)?.as_fd())?;
        for entry in Dir::read_from(&folder)? {
            let entry = entry?;
            let name = entry.file_name().to_bytes();
            if name == b"." || name == b".." {
                continue;
            }
            let stat = match host::find(folder.as_fd(), name) {
                // It has been removed, or is a mount point, which the guest cannot enter.
                Err(Errno::NOENT | Errno::ACCESS) => continue,
                file => volume.stat(file?.as_fd())?,
            };
            visit(stat.file_id);
            let below = if path.is_empty() { name.into() } else { [&path, name].join(&b'/') };
            if stat.kind().is_dir() && !volume.is_hidden(&below) {
                room = room.checked_sub(below.len()).ok_or(Errno::NOMEM)?;
                pending.push(below);
            }
        }
    }
    Ok(())
}
