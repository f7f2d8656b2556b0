//! Making, moving and removing names.

use std::os::fd::{AsFd, BorrowedFd, OwnedFd};

use rustix::fs::{self, AtFlags, CWD, FileType, Gid, OFlags, RenameFlags, Uid};
use rustix::io::Errno;

use crate::abi::{CreateIn, EntryOut, Name, OpenOut};
use crate::attributes::permitted;
use crate::host;
use crate::quota::{BLOCK, cost};
use crate::volume::Found;
use crate::{Result, Server};

impl Server {
    /// Has `make` create `name`, if the share's rules and its quota allow it.
    fn add<T>(
        &mut self,
        (parent, name): (u64, Name),
        kind: FileType,
        make: impl FnOnce(BorrowedFd) -> Result<T>,
    ) -> Result<(Found, T)> {
        let folder = self.locate_folder(parent)?;
        let (volume, path) = (&self.volumes[folder.volume], folder.child_path(name));
        if kind.is_dir() { volume.check_new_folder(&path) } else { volume.check_name(&path) }?;
        self.charge(folder.volume, BLOCK)?;
        let made =
            make(folder.file.as_fd()).inspect_err(|_| self.volumes[folder.volume].quota.refund(BLOCK))?;
        Ok((folder, made))
    }

    /// As [`Self::add`], for something that is not opened.
    fn add_new(
        &mut self,
        at: (u64, Name),
        kind: FileType,
        make: impl FnOnce(BorrowedFd) -> Result<()>,
    ) -> Result<EntryOut> {
        let (folder, ()) = self.add(at, kind, make)?;
        let found = self.child(&folder, at.1)?;
        self.hand_over(&folder, &found);
        self.introduce(at.0, at.1, found.volume, &found.stat)
    }

    /// What a monitor that is root makes goes to the owner of its folder, who could otherwise not remove it.
    fn hand_over(&self, folder: &Found, new: &Found) {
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

    pub(crate) fn mkdir(&mut self, at: (u64, Name), mode: u32) -> Result<EntryOut> {
        let kind = FileType::Directory;
        self.add_new(at, kind, |folder| fs::mkdirat(folder, at.1.bytes(), permitted(mode, kind)))
    }

    pub(crate) fn mknod(&mut self, at: (u64, Name), mode: u32) -> Result<EntryOut> {
        let kind @ (FileType::RegularFile | FileType::Fifo | FileType::Socket) =
            FileType::from_raw_mode(mode)
        else {
            return Err(Errno::PERM);
        };
        self.add_new(at, kind, |folder| fs::mknodat(folder, at.1.bytes(), kind, permitted(mode, kind), 0))
    }

    /// The target is only text to this server, which follows no link.
    pub(crate) fn symlink(&mut self, at: (u64, Name), target: &[u8]) -> Result<EntryOut> {
        self.add_new(at, FileType::Symlink, |folder| fs::symlinkat(target, folder, at.1.bytes()))
    }

    pub(crate) fn link(&mut self, at: (u64, Name), id: u64) -> Result<EntryOut> {
        let original = self.locate(id)?;
        if original.volume != self.node(at.0)?.volume {
            return Err(Errno::XDEV);
        }
        // The new name would be a way round the protection of the old one.
        self.volumes[original.volume].check_content(&original.path)?;
        if original.stat.is_set_id() || original.stat.is_device() {
            return Err(Errno::PERM);
        }
        let source = host::alias(original.file.as_fd());
        let link =
            |folder: BorrowedFd| fs::linkat(CWD, source, folder, at.1.bytes(), AtFlags::SYMLINK_FOLLOW);
        self.add(at, original.stat.kind(), link)?;
        self.lookup(at.0, at.1)
    }

    pub(crate) fn create(&mut self, at: (u64, Name), request: &CreateIn) -> Result<(EntryOut, OpenOut)> {
        let (asked, kind) = (OFlags::from_bits_retain(request.flags), FileType::RegularFile);
        let access = crate::files::access(request.flags)?;
        self.check_descriptors()?;
        let flags = access | OFlags::CREATE | OFlags::EXCL | OFlags::NOFOLLOW | OFlags::CLOEXEC;
        let create =
            |folder: BorrowedFd| fs::openat(folder, at.1.bytes(), flags, permitted(request.mode, kind));
        let (folder, file): (_, OwnedFd) = match self.add(at, kind, create) {
            // It has appeared since the guest looked. This makes the guest look again, and open it.
            Err(Errno::EXIST) if !asked.contains(OFlags::EXCL) => return Err(Errno::STALE),
            created => created?,
        };
        let stat = self.volumes[folder.volume].stat(file.as_fd())?;
        let found = Found { volume: folder.volume, path: folder.child_path(at.1), file, stat };
        self.hand_over(&folder, &found);
        let entry = self.introduce(at.0, at.1, found.volume, &stat)?;
        Ok((entry, self.add_handle(entry.node, found, access)?))
    }

    pub(crate) fn remove(&mut self, (parent, name): (u64, Name), flags: AtFlags) -> Result<()> {
        let folder = self.locate_folder(parent)?;
        let doomed = self.child(&folder, name)?;
        self.volumes[folder.volume].check_name(&doomed.path)?;
        self.hold_open(&doomed);
        fs::unlinkat(&folder.file, name.bytes(), flags)?;
        self.note_removal((parent, name), &doomed);
        Ok(())
    }

    pub(crate) fn rename(&mut self, from: (u64, Name), to: (u64, Name), flags: u32) -> Result<()> {
        // A whiteout would be a device node.
        let known = [RenameFlags::empty(), RenameFlags::NOREPLACE, RenameFlags::EXCHANGE];
        let flags = known.into_iter().find(|known| known.bits() == flags).ok_or(Errno::INVAL)?;
        let (old_folder, new_folder) = (self.locate_folder(from.0)?, self.locate_folder(to.0)?);
        if old_folder.volume != new_folder.volume {
            return Err(Errno::XDEV);
        }
        let moved = self.child(&old_folder, from.1)?;
        for path in [&moved.path, &new_folder.child_path(to.1)] {
            self.volumes[moved.volume].check_name(path)?;
        }
        let displaced = self.child(&new_folder, to.1).ok();
        displaced.iter().for_each(|displaced| self.hold_open(displaced));
        fs::renameat_with(&old_folder.file, from.1.bytes(), &new_folder.file, to.1.bytes(), flags)?;
        match displaced {
            // Two names of one file: nothing has happened.
            Some(displaced) if displaced.stat.identity == moved.stat.identity => return Ok(()),
            Some(displaced) if flags == RenameFlags::EXCHANGE => self.note_move(&displaced, to, from),
            Some(displaced) => self.note_removal(to, &displaced),
            None => {}
        }
        self.note_move(&moved, from, to);
        Ok(())
    }

    /// Opens again the restored handles of a file that is about to lose its name.
    fn hold_open(&mut self, file: &Found) {
        let node = self.nodes.of(file.volume, &file.stat).and_then(|id| self.nodes.get(id));
        for handle in node.map(|node| node.live.handles.clone()).unwrap_or_default() {
            // One that fails gives ESTALE when it is used.
            let _ = self.revive(handle);
        }
    }

    fn note_move(&mut self, moved: &Found, from: (u64, Name), to: (u64, Name)) {
        if let Some(node) = self.nodes.of(moved.volume, &moved.stat).and_then(|id| self.nodes.get(id)) {
            node.remove_name(from.0, from.1);
            node.add_name(to.0, to.1);
        }
    }

    fn note_removal(&mut self, (parent, name): (u64, Name), removed: &Found) {
        let (quota, stat) = (&mut self.volumes[removed.volume].quota, removed.stat);
        let is_gone = stat.links <= 1 || stat.kind().is_dir();
        let content = if is_gone && stat.kind().is_file() { cost(stat.size) } else { 0 };
        quota.refund(BLOCK);
        let id = self.nodes.of(removed.volume, &stat);
        let Some(node) = id.and_then(|id| self.nodes.get(id)) else { return quota.refund(content) };
        node.remove_name(parent, name);
        if is_gone && !node.live.handles.is_empty() {
            node.live.orphan = Some(Box::new(host::Stat { links: 0, ..stat }));
            quota.orphan(content);
        } else {
            quota.refund(content);
        }
        id.filter(|_| is_gone).into_iter().for_each(|id| self.nodes.disown(id));
    }
}
