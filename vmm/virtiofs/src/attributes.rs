//! Reading and changing what describes a file.

use std::os::fd::AsFd;

use rustix::fs::{self, AtFlags, FileType, Mode, OFlags, Timespec, Timestamps, UTIME_NOW, UTIME_OMIT};
use rustix::io::Errno;

use crate::abi::{AttrOut, Name, SetattrIn, StatfsOut, change};
use crate::host::{self, Stat};
use crate::nodes::Location;
use crate::ownership::Ownership;
use crate::quota::BLOCK;
use crate::volume::ResolvedFile;
use crate::{Result, Server};

/// What of a mode reaches the host. No file there becomes setuid or setgid; on a folder, setgid only passes on its group.
pub(crate) fn sanitize_mode(mode: u32, kind: FileType) -> Mode {
    Mode::from_raw_mode(mode & if kind.is_dir() { 0o3777 } else { 0o1777 })
}

impl Server {
    pub(crate) fn getattr(&mut self, id: u64, handle: Option<u64>) -> Result<AttrOut> {
        let stat = match self.handle_for(id, handle)? {
            Some(handle) => self.stat_or_last(id, handle)?,
            None => self.locate_by_path(id)?.stat,
        };
        self.describe(id, &stat)
    }

    /// A reader goes on with a file that the host has replaced, for which it needs that file's own length.
    fn stat_or_last(&mut self, id: u64, handle: u64) -> Result<Stat> {
        let current = self.stat_handle(handle);
        let is_reader = !self.handles[&handle].is_writable() && self.handles[&handle].is_open();
        let last = &mut self.node(id)?.runtime.last_stat;
        match current {
            Ok(stat) => Ok(**last.insert(Box::new(stat))),
            Err(Errno::STALE | Errno::NOENT) if is_reader => last.as_deref().copied().ok_or(Errno::STALE),
            Err(errno) => Err(errno),
        }
    }

    /// The handle that a request names, or else any through which its file can be reached without a name.
    fn handle_for(&mut self, id: u64, named: Option<u64>) -> Result<Option<u64>> {
        if let Some(handle) =
            named.filter(|handle| self.handles.get(handle).is_some_and(|open| open.node == id))
        {
            return Ok(Some(handle));
        }
        self.node(id)?;
        let node = &self.nodes.all[&id];
        let mut open = node.runtime.handles.iter().copied().filter(|handle| self.handles[handle].is_open());
        Ok(open.next().filter(|_| matches!(node.location, Location::Named(_))))
    }

    pub(crate) fn setattr(&mut self, id: u64, request: &SetattrIn) -> Result<AttrOut> {
        let has = |field| request.valid & field != 0;
        let handle = self.handle_for(id, has(change::HANDLE).then_some(request.handle))?;
        // A handle that only reads was never checked for changes, so it counts only if no name is left to check.
        let found = match (handle, handle.is_some_and(|handle| self.handles[&handle].is_writable())) {
            (Some(handle), true) => self.resolve_handle(handle)?,
            (Some(handle), false) if self.stat_handle(handle)?.links == 0 => self.resolve_handle(handle)?,
            _ => self.locate_by_path(id)?,
        };
        self.volumes[found.volume].check_content(&found.path)?;
        if found.stat.is_device() {
            return Err(Errno::PERM);
        }
        if has(change::SIZE) {
            let handle = handle.filter(|handle| self.handles[handle].is_writable());
            self.truncate(id, &found, handle, request.size)?;
        }
        if has(change::MODE) {
            // Older kernels would follow the link.
            if found.stat.kind().is_symlink() {
                return Err(Errno::OPNOTSUPP);
            }
            fs::chmod(host::proc_path(found.file.as_fd()), sanitize_mode(request.mode, found.stat.kind()))?;
        }
        if has(change::UID | change::GID) {
            // This changes no owner. It sets the time of the last change, as any chown does.
            fs::chownat(&found.file, c"", None, None, AtFlags::EMPTY_PATH | AtFlags::SYMLINK_NOFOLLOW)?;
        }
        let time = |index: usize, is_set, is_now| match (has(is_set), has(is_now)) {
            (_, true) => Timespec { tv_sec: 0, tv_nsec: UTIME_NOW },
            (true, _) => {
                Timespec { tv_sec: request.seconds[index], tv_nsec: request.nanoseconds[index].into() }
            }
            _ => Timespec { tv_sec: 0, tv_nsec: UTIME_OMIT },
        };
        if has(change::TIMES) {
            let last_access = time(0, change::ATIME, change::ATIME_NOW);
            let times =
                Timestamps { last_access, last_modification: time(1, change::MTIME, change::MTIME_NOW) };
            fs::utimensat(&found.file, c"", &times, AtFlags::EMPTY_PATH | AtFlags::SYMLINK_NOFOLLOW)?;
        }
        let stat = match handle {
            Some(handle) => self.stat_handle(handle)?,
            None => self.volumes[found.volume].stat(found.file.as_fd())?,
        };
        if has(change::MODE | change::UID | change::GID) {
            let Ownership { owner: (uid, gid), mode } = self.ownership(found.volume, &stat);
            let choose = |field, new, old| if has(field) { new } else { old };
            let owner = (choose(change::UID, request.uid, uid), choose(change::GID, request.gid, gid));
            let mode = choose(change::MODE, request.mode, mode);
            self.set_ownership(found.volume, &stat, Ownership { owner, mode })?;
        }
        self.describe(id, &stat)
    }

    fn truncate(&mut self, id: u64, found: &ResolvedFile, handle: Option<u64>, length: u64) -> Result<()> {
        let file = match handle {
            Some(handle) => rustix::io::fcntl_dupfd_cloexec(self.file(handle)?, 0)?,
            None => host::open_regular(found.file.as_fd(), &found.stat, OFlags::WRONLY)?,
        };
        clear_host_set_id(found)?;
        self.resize(id, found.stat.size, length, || fs::ftruncate(&file, length).map(|()| length))
    }

    pub(crate) fn readlink(&mut self, id: u64) -> Result<Vec<u8>> {
        Ok(fs::readlinkat(self.locate_by_path(id)?.file, c"", Vec::new())?.into_bytes())
    }

    pub(crate) fn statfs(&mut self, id: u64) -> Result<StatfsOut> {
        let index = self.node(id)?.volume;
        self.charge(index, 0)?;
        let volume = &self.volumes[index];
        let space = fs::fstatvfs(&volume.root)?;
        let blocks = |count: u64, most: u64| count.saturating_mul(space.f_frsize).min(most) / BLOCK;
        Ok(StatfsOut {
            blocks: blocks(space.f_blocks, volume.quota.limit.unwrap_or(u64::MAX)),
            free: blocks(space.f_bfree, volume.quota.room()),
            available: blocks(space.f_bavail, volume.quota.room()),
            files: space.f_files,
            free_files: space.f_ffree,
            block_size: BLOCK as u32,
            max_name: Name::MAX_BYTES as u32,
            fragment_size: BLOCK as u32,
            ..StatfsOut::default()
        })
    }
}

/// Takes the setuid and setgid bits from a file that the guest is about to write, whatever the file system would do.
pub(crate) fn clear_host_set_id(ResolvedFile { file, stat, .. }: &ResolvedFile) -> Result<()> {
    if !stat.is_set_id() {
        return Ok(());
    }
    fs::chmod(host::proc_path(file.as_fd()), sanitize_mode(stat.mode, FileType::RegularFile))
}
