//! Opening and closing files.

use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::time::SystemTime;

use rustix::fs::OFlags;
use rustix::io::Errno;

use crate::abi::{self, FlushIn, OpenOut};
use crate::attributes::clear_host_set_id;
use crate::host::{self, FileId, Stat};
use crate::quota::cost;
use crate::volume::ResolvedFile;
use crate::{Result, Server};

/// A file that changed less than this long ago could change again without its stamp changing.
const SETTLED_SECONDS: i64 = 2;

pub struct Handle {
    pub node: u64,
    pub access: OFlags,
    pub file_id: FileId,
    pub state: HandleState,
    pub has_flock: bool,
}

pub enum HandleState {
    /// With the path by which it was opened, whose rules apply to it.
    Open(OwnedFd, Vec<u8>),
    /// It was restored, and is opened again at its first use.
    Restored,
}

impl Handle {
    pub fn is_open(&self) -> bool {
        self.descriptor().is_some()
    }

    /// Its descriptor, unless it has been restored and not used since.
    pub fn descriptor(&self) -> Option<BorrowedFd<'_>> {
        match &self.state {
            HandleState::Open(file, _) => Some(file.as_fd()),
            HandleState::Restored => None,
        }
    }

    pub fn is_writable(&self) -> bool {
        self.access != OFlags::RDONLY
    }
}

/// Of the guest's flags for an open, only these reach the host.
pub(crate) fn access(flags: u32) -> Result<OFlags> {
    [OFlags::RDONLY, OFlags::WRONLY, OFlags::RDWR].get(flags as usize & 3).copied().ok_or(Errno::INVAL)
}

impl Server {
    pub(crate) fn check_descriptors(&self) -> Result<()> {
        if self.handles.len() + self.locks.count() < self.max_descriptors {
            Ok(())
        } else {
            Err(Errno::NFILE)
        }
    }

    pub(crate) fn open(&mut self, id: u64, flags: u32) -> Result<OpenOut> {
        self.check_descriptors()?;
        let mut found = self.locate_by_path(id)?;
        let access = access(flags)?;
        found.file = self.open_found(&found, access)?;
        self.add_handle(id, found, access)
    }

    fn open_found(&self, found: &ResolvedFile, access: OFlags) -> Result<OwnedFd> {
        if access == OFlags::RDONLY {
            return host::open_regular(found.file.as_fd(), &found.stat, access);
        }
        self.volumes[found.volume].check_content(&found.path)?;
        let file = host::open_regular(found.file.as_fd(), &found.stat, access)?;
        clear_host_set_id(found).map(|()| file)
    }

    /// `opened` holds a descriptor with this access.
    pub(crate) fn add_handle(&mut self, id: u64, opened: ResolvedFile, access: OFlags) -> Result<OpenOut> {
        let handle = self.next_handle;
        let ResolvedFile { file, path, stat, .. } = opened;
        let runtime = &mut self.node(id)?.runtime;
        runtime.handles.insert(handle);
        runtime.last_stat = Some(Box::new(stat));
        let now = SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default().as_secs() as i64;
        let settled = Some(stat.stamp()).filter(|_| stat.times[2].0.saturating_add(SETTLED_SECONDS) < now);
        let is_cached = std::mem::replace(&mut runtime.cached, settled) == Some(stat.stamp());
        let mut flags = if is_cached { abi::OPEN_KEEP_CACHE } else { 0 };
        // A database reads through the descriptor that it writes through, and must see what others wrote.
        if access != OFlags::RDONLY && self.features & abi::feature::DIRECT_IO_ALLOW_MMAP != 0 {
            flags |= abi::OPEN_DIRECT_IO;
        }
        let state = HandleState::Open(file, path);
        self.handles
            .insert(handle, Handle { node: id, access, file_id: stat.file_id, state, has_flock: false });
        self.next_handle = handle.wrapping_add(1);
        Ok(OpenOut { handle, flags, padding: 0 })
    }

    /// A handle's descriptor, path and volume. A restored handle gets the same file again, or ESTALE.
    pub(crate) fn ensure_open(&mut self, handle: u64) -> Result<(BorrowedFd<'_>, &[u8], usize)> {
        let Handle { node, access, file_id, ref state, .. } =
            *self.handles.get(&handle).ok_or(Errno::STALE)?;
        if matches!(state, HandleState::Restored) {
            let found =
                self.locate(node).ok().filter(|found| found.stat.file_id == file_id).ok_or(Errno::STALE)?;
            // A fork may have lost the right to write, and can still read.
            let may_write = self.volumes[found.volume].check_content(&found.path).is_ok();
            let file = self
                .open_found(&found, if may_write { access } else { OFlags::RDONLY })
                .or(Err(Errno::STALE))?;
            self.handles
                .entry(handle)
                .and_modify(|handle| handle.state = HandleState::Open(file, found.path));
        }
        let volume = self.node(node)?.volume;
        match &self.handles[&handle].state {
            HandleState::Open(file, path) => Ok((file.as_fd(), path, volume)),
            HandleState::Restored => Err(Errno::STALE),
        }
    }

    pub(crate) fn file(&mut self, handle: u64) -> Result<BorrowedFd<'_>> {
        Ok(self.ensure_open(handle)?.0)
    }

    pub(crate) fn resolve_handle(&mut self, handle: u64) -> Result<ResolvedFile> {
        let stat = self.stat_handle(handle)?;
        let (file, path, volume) = self.ensure_open(handle)?;
        Ok(ResolvedFile { volume, path: path.into(), file: rustix::io::fcntl_dupfd_cloexec(file, 0)?, stat })
    }

    /// On 9p, the answer is ESTALE if the host has given the file's name to another.
    pub(crate) fn stat_handle(&mut self, handle: u64) -> Result<Stat> {
        let volume = self.ensure_open(handle)?.2;
        let Handle { node, file_id, state: HandleState::Open(file, _), .. } = &self.handles[&handle] else {
            return Err(Errno::STALE);
        };
        match (self.volumes[volume].stat(file.as_fd()), &self.nodes.all[node].runtime.orphan) {
            (stat, Some(remembered)) if !stat.is_ok_and(|stat| stat.links == 0) => Ok(**remembered),
            (Ok(stat), _) if self.volumes[volume].may_be_9p && stat.file_id != *file_id => Err(Errno::STALE),
            (stat, _) => stat,
        }
    }

    /// The guest has closed a descriptor. That ends the process's record locks on the file, and is when a network
    /// file system reports the writes that it could not make.
    pub(crate) fn flush(&mut self, node: u64, request: &FlushIn) -> Result<()> {
        let flushed = match self.handles.get(&request.handle).filter(|handle| handle.is_writable()) {
            Some(Handle { state: HandleState::Open(file, _), .. }) => host::flush(file.as_fd()),
            _ => Ok(()),
        };
        self.locks.release(node, |owner, _| owner == request.lock_owner);
        flushed
    }

    pub(crate) fn release(&mut self, handle: u64) {
        let Some(Handle { node: id, .. }) = self.handles.remove(&handle) else { return };
        self.locks.release(id, |_, through| through == handle);
        let Some(node) = self.nodes.get(id) else { return };
        node.runtime.handles.remove(&handle);
        node.runtime.last_stat.take_if(|_| node.runtime.handles.is_empty());
        if let Some(orphan) = node.runtime.orphan.take_if(|_| node.runtime.handles.is_empty()) {
            let volume = node.volume;
            let quota = &mut self.volumes[volume].quota;
            quota.orphaned = quota.orphaned.saturating_sub(cost(orphan.size));
            self.forget_ownership(volume, orphan.file_id);
        }
        self.nodes.forget(id, 0);
    }
}
