//! Making, moving and removing names.

use std::os::fd::{AsFd, BorrowedFd, OwnedFd};

use rustix::fs::{self, AtFlags, CWD, FileType, Gid, OFlags, RenameFlags, Uid};
use rustix::io::Errno;

use crate::abi::{Body, CreateIn, EntryOut, Name, OpenOut};
use crate::attributes::sanitize_mode;
use crate::host;
use crate::overrides::Owner;
use crate::ownership::Ownership;
use crate::quota::{BLOCK, cost};
use crate::volume::ResolvedFile;
use crate::{Result, Server};

/// A name in a folder.
#[derive(Clone, Copy)]
pub(crate) struct EntryName<'a> {
    /// The folder's node.
    pub parent: u64,
    pub name: Name<'a>,
}

impl<'a> EntryName<'a> {
    /// The name that comes next in `body`, in the folder `parent`.
    pub fn read(parent: u64, body: &mut Body<'a>) -> Result<Self> {
        Ok(Self { parent, name: body.name()? })
    }
}

impl Server {
    /// Has `make` create `name` in `folder`, if the volume's rules and its quota allow it.
    fn add<T>(
        &mut self,
        folder: &ResolvedFile,
        name: Name,
        kind: FileType,
        make: impl FnOnce(BorrowedFd) -> Result<T>,
    ) -> Result<T> {
        let volume = &self.volumes[folder.volume];
        let path = folder.child_path(name);
        if kind.is_dir() { volume.check_new_folder(&path) } else { volume.check_name(&path) }?;
        self.charge(folder.volume, BLOCK)?;
        make(folder.file.as_fd()).inspect_err(|_| self.volumes[folder.volume].quota.refund(BLOCK))
    }

    /// As [`Self::add`], for a new file that is not opened.
    fn add_new(
        &mut self,
        EntryName { parent, name }: EntryName,
        kind: FileType,
        asked: Ownership,
        make: impl FnOnce(BorrowedFd) -> Result<()>,
    ) -> Result<EntryOut> {
        let folder = self.locate_folder(parent)?;
        let ownership = self.new_ownership(&folder, kind, asked)?;
        self.add(&folder, name, kind, make)?;
        let found = self.child(&folder, name)?;
        self.chown_to_folder_owner(&folder, &found);
        self.init_ownership(&found, ownership)?;
        self.reply_to_lookup(parent, name, found.volume, &found.stat)
    }

    /// What a monitor that is root makes goes to the owner of its folder, who could otherwise not remove it.
    fn chown_to_folder_owner(&self, folder: &ResolvedFile, new: &ResolvedFile) {
        let (uid, gid) = folder.stat.owner;
        // Another sandbox could have put some other file under the new name.
        let is_new = new.stat.kind() != FileType::RegularFile || new.stat.size == 0 && new.stat.links == 1;
        if is_new && new.stat.owner != (uid, gid) && rustix::process::geteuid().is_root() {
            // Some file systems have no owners to change.
            let _ = fs::chownat(
                &new.file,
                c"",
                Some(Uid::from_raw(uid)),
                Some(Gid::from_raw(gid)),
                AtFlags::EMPTY_PATH,
            );
        }
    }

    pub(crate) fn mkdir(&mut self, at: EntryName, owner: Owner, mode: u32) -> Result<EntryOut> {
        let kind = FileType::Directory;
        let make = |folder: BorrowedFd| fs::mkdirat(folder, at.name.bytes(), sanitize_mode(mode, kind));
        self.add_new(at, kind, Ownership { owner, mode }, make)
    }

    pub(crate) fn mknod(&mut self, at: EntryName, owner: Owner, mode: u32) -> Result<EntryOut> {
        let kind @ (FileType::RegularFile | FileType::Fifo | FileType::Socket) =
            FileType::from_raw_mode(mode)
        else {
            return Err(Errno::PERM);
        };
        let make =
            |folder: BorrowedFd| fs::mknodat(folder, at.name.bytes(), kind, sanitize_mode(mode, kind), 0);
        self.add_new(at, kind, Ownership { owner, mode }, make)
    }

    /// The target is only text to this server, which follows no link.
    pub(crate) fn symlink(&mut self, at: EntryName, owner: Owner, target: &[u8]) -> Result<EntryOut> {
        let make = |folder: BorrowedFd| fs::symlinkat(target, folder, at.name.bytes());
        self.add_new(at, FileType::Symlink, Ownership { owner, mode: 0o777 }, make)
    }

    pub(crate) fn link(&mut self, at: EntryName, id: u64) -> Result<EntryOut> {
        let original = self.locate_by_path(id)?;
        if original.volume != self.node(at.parent)?.volume {
            return Err(Errno::XDEV);
        }
        // The new name would be a way round the protection of the old one.
        self.volumes[original.volume].check_content(&original.path)?;
        if original.stat.is_set_id() || original.stat.is_device() {
            return Err(Errno::PERM);
        }
        let source = host::proc_path(original.file.as_fd());
        let link =
            |folder: BorrowedFd| fs::linkat(CWD, source, folder, at.name.bytes(), AtFlags::SYMLINK_FOLLOW);
        let folder = self.locate_folder(at.parent)?;
        self.add(&folder, at.name, original.stat.kind(), link)?;
        self.lookup(at.parent, at.name)
    }

    pub(crate) fn create(
        &mut self,
        at: EntryName,
        owner: Owner,
        request: &CreateIn,
    ) -> Result<(EntryOut, OpenOut)> {
        let asked = OFlags::from_bits_retain(request.flags);
        let kind = FileType::RegularFile;
        let access = crate::files::access(request.flags)?;
        self.check_descriptors()?;
        let flags = access | OFlags::CREATE | OFlags::EXCL | OFlags::NOFOLLOW | OFlags::CLOEXEC;
        let create = |folder: BorrowedFd| {
            fs::openat(folder, at.name.bytes(), flags, sanitize_mode(request.mode, kind))
        };
        let folder = self.locate_folder(at.parent)?;
        let ownership = self.new_ownership(&folder, kind, Ownership { owner, mode: request.mode })?;
        let file: OwnedFd = match self.add(&folder, at.name, kind, create) {
            // It has appeared since the guest looked. This makes the guest look again, and open it.
            Err(Errno::EXIST) if !asked.contains(OFlags::EXCL) => return Err(Errno::STALE),
            created => created?,
        };
        let stat = self.volumes[folder.volume].stat(file.as_fd())?;
        let found = ResolvedFile { volume: folder.volume, path: folder.child_path(at.name), file, stat };
        self.chown_to_folder_owner(&folder, &found);
        self.init_ownership(&found, ownership)?;
        let entry = self.reply_to_lookup(at.parent, at.name, found.volume, &stat)?;
        Ok((entry, self.add_handle(entry.node, found, access)?))
    }

    pub(crate) fn remove(&mut self, EntryName { parent, name }: EntryName, flags: AtFlags) -> Result<()> {
        let folder = self.locate_folder(parent)?;
        let removed = self.child(&folder, name)?;
        self.volumes[folder.volume].check_name(&removed.path)?;
        self.reopen_handles(&removed);
        fs::unlinkat(&folder.file, name.bytes(), flags)?;
        self.note_removal(EntryName { parent, name }, &removed);
        Ok(())
    }

    pub(crate) fn rename(&mut self, from: EntryName, to: EntryName, flags: u32) -> Result<()> {
        // A whiteout would be a device node.
        let known = [RenameFlags::empty(), RenameFlags::NOREPLACE, RenameFlags::EXCHANGE];
        let flags = known.into_iter().find(|known| known.bits() == flags).ok_or(Errno::INVAL)?;
        let old_folder = self.locate_folder(from.parent)?;
        let new_folder = self.locate_folder(to.parent)?;
        if old_folder.volume != new_folder.volume {
            return Err(Errno::XDEV);
        }
        let moved = self.child(&old_folder, from.name)?;
        for path in [&moved.path, &new_folder.child_path(to.name)] {
            self.volumes[moved.volume].check_name(path)?;
        }
        let displaced = self.child(&new_folder, to.name).ok();
        if let Some(displaced) = &displaced {
            self.reopen_handles(displaced);
        }
        fs::renameat_with(&old_folder.file, from.name.bytes(), &new_folder.file, to.name.bytes(), flags)?;
        match displaced {
            // Two names of one file: nothing has happened.
            Some(displaced) if displaced.stat.file_id == moved.stat.file_id => return Ok(()),
            Some(displaced) if flags == RenameFlags::EXCHANGE => self.note_move(&displaced, to, from),
            Some(displaced) => self.note_removal(to, &displaced),
            None => {}
        }
        self.note_move(&moved, from, to);
        Ok(())
    }

    /// Opens again the restored handles of a file that is about to lose its name.
    fn reopen_handles(&mut self, file: &ResolvedFile) {
        let node = self.nodes.of(file.volume, &file.stat).and_then(|id| self.nodes.get(id));
        for handle in node.map(|node| node.runtime.handles.clone()).unwrap_or_default() {
            // One that fails gives ESTALE when it is used.
            let _ = self.ensure_open(handle);
        }
    }

    fn note_move(&mut self, moved: &ResolvedFile, from: EntryName, to: EntryName) {
        if let Some(node) = self.nodes.of(moved.volume, &moved.stat).and_then(|id| self.nodes.get(id)) {
            node.remove_name(from.parent, from.name);
            node.add_name(to.parent, to.name);
        }
    }

    fn note_removal(&mut self, EntryName { parent, name }: EntryName, removed: &ResolvedFile) {
        let quota = &mut self.volumes[removed.volume].quota;
        let stat = removed.stat;
        let is_gone = stat.links <= 1 || stat.kind().is_dir();
        let content = if is_gone && stat.kind().is_file() { cost(stat.size) } else { 0 };
        quota.refund(BLOCK);
        let id = self.nodes.of(removed.volume, &stat);
        let mut is_orphan = false;
        if let Some(node) = id.and_then(|id| self.nodes.get(id)) {
            node.remove_name(parent, name);
            is_orphan = is_gone && !node.runtime.handles.is_empty();
            if is_orphan {
                node.runtime.orphan = Some(Box::new(host::Stat { links: 0, ..stat }));
            }
        }
        if is_orphan {
            quota.orphan(content);
        } else {
            quota.refund(content);
        }
        if is_gone && !is_orphan {
            self.forget_ownership(removed.volume, stat.file_id);
        }
        if let Some(id) = id.filter(|_| is_gone) {
            self.nodes.unindex(id);
        }
    }
}
