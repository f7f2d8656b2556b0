//! Opening and closing files.

use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::time::SystemTime;

use rustix::fs::OFlags;
use rustix::io::Errno;

use crate::abi::{self, InHeader, OpenOut};
use crate::attributes::disarm;
use crate::host::{self, Identity, Stat};
use crate::nodes::Place;
use crate::quota::cost;
use crate::volume::Found;
use crate::{Result, Server};

/// A file that changed less than this long ago could change again without its stamp changing.
const SETTLED_SECONDS: i64 = 2;
/// How many threads are remembered to have been told to look a file up again.
const MAX_BOUNCED: usize = 1024;

pub struct Handle {
    pub node: u64,
    pub access: OFlags,
    pub identity: Identity,
    pub state: State,
    pub has_flock: bool,
}

pub enum State {
    /// With the path by which it was opened, whose rules apply to it.
    Open(OwnedFd, Vec<u8>),
    /// It was restored, and is opened again at its first use.
    Dormant,
}

impl Handle {
    pub fn is_open(&self) -> bool {
        matches!(self.state, State::Open(..))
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

    pub(crate) fn open(&mut self, header: &InHeader, flags: u32) -> Result<OpenOut> {
        self.check_descriptors()?;
        let (mut found, access) = (self.locate(header.node)?, access(flags)?);
        self.check_freshness(header, &found.stat)?;
        found.file = self.open_found(&found, access)?;
        self.add_handle(header.node, found, access)
    }

    fn open_found(&self, found: &Found, access: OFlags) -> Result<OwnedFd> {
        if access == OFlags::RDONLY {
            return host::open_regular(found.file.as_fd(), &found.stat, access);
        }
        self.volumes[found.volume].check_content(&found.path)?;
        let file = host::open_regular(found.file.as_fd(), &found.stat, access)?;
        disarm(found).map(|()| file)
    }

    /// Linux keeps a file's length across an open. If the host has changed the file, ESTALE makes Linux ask
    /// for the attributes again and repeat the open. It does that only once, so the second try always passes.
    fn check_freshness(&mut self, header: &InHeader, stat: &Stat) -> Result<()> {
        let node = self.node(header.node)?;
        let is_outdated =
            node.live.told.is_some_and(|(size, modified, _)| (size, modified) != (stat.size, stat.times[1]));
        let is_outdated = is_outdated && matches!(node.place, Place::Named(_));
        if self.bounced.remove(&(header.thread, header.node)) || !is_outdated {
            return Ok(());
        }
        if self.bounced.len() == MAX_BOUNCED {
            self.bounced.pop_first();
        }
        self.bounced.insert((header.thread, header.node));
        Err(Errno::STALE)
    }

    /// `opened` holds a descriptor with this access.
    pub(crate) fn add_handle(&mut self, id: u64, opened: Found, access: OFlags) -> Result<OpenOut> {
        let (handle, Found { file, path, stat, .. }) = (self.next_handle, opened);
        let live = &mut self.node(id)?.live;
        live.handles.insert(handle);
        let now = SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default().as_secs() as i64;
        let settled = Some(stat.stamp()).filter(|_| stat.times[2].0.saturating_add(SETTLED_SECONDS) < now);
        let is_cached = std::mem::replace(&mut live.cached, settled) == Some(stat.stamp());
        let mut flags = if is_cached { abi::OPEN_KEEP_CACHE } else { 0 };
        // A database reads through the descriptor that it writes through, and must see what others wrote.
        if access != OFlags::RDONLY && self.features & abi::feature::DIRECT_IO_ALLOW_MMAP != 0 {
            flags |= abi::OPEN_DIRECT_IO;
        }
        let state = State::Open(file, path);
        self.handles
            .insert(handle, Handle { node: id, access, identity: stat.identity, state, has_flock: false });
        self.next_handle = handle.wrapping_add(1);
        Ok(OpenOut { handle, flags, padding: 0 })
    }

    /// A handle's descriptor, path and share. A restored handle gets the same file again, or ESTALE.
    pub(crate) fn revive(&mut self, handle: u64) -> Result<(BorrowedFd<'_>, &[u8], usize)> {
        let Handle { node, access, identity, ref state, .. } =
            *self.handles.get(&handle).ok_or(Errno::STALE)?;
        if matches!(state, State::Dormant) {
            let found =
                self.locate(node).ok().filter(|found| found.stat.identity == identity).ok_or(Errno::STALE)?;
            // A fork may have lost the right to write, and can still read.
            let may_write = self.volumes[found.volume].check_content(&found.path).is_ok();
            let file = self
                .open_found(&found, if may_write { access } else { OFlags::RDONLY })
                .or(Err(Errno::STALE))?;
            self.handles.entry(handle).and_modify(|handle| handle.state = State::Open(file, found.path));
        }
        let volume = self.node(node)?.volume;
        match &self.handles[&handle].state {
            State::Open(file, path) => Ok((file.as_fd(), path, volume)),
            State::Dormant => Err(Errno::STALE),
        }
    }

    pub(crate) fn file(&mut self, handle: u64) -> Result<BorrowedFd<'_>> {
        Ok(self.revive(handle)?.0)
    }

    pub(crate) fn found_by(&mut self, handle: u64) -> Result<Found> {
        let stat = self.stat_handle(handle)?;
        let (file, path, volume) = self.revive(handle)?;
        Ok(Found { volume, path: path.into(), file: rustix::io::fcntl_dupfd_cloexec(file, 0)?, stat })
    }

    pub(crate) fn stat_handle(&mut self, handle: u64) -> Result<Stat> {
        let volume = self.revive(handle)?.2;
        let Handle { node, state: State::Open(file, _), .. } = &self.handles[&handle] else {
            return Err(Errno::STALE);
        };
        match (self.volumes[volume].stat(file.as_fd()), &self.nodes.all[node].live.orphan) {
            (stat, Some(remembered)) if !stat.is_ok_and(|stat| stat.links == 0) => Ok(**remembered),
            (stat, _) => stat,
        }
    }

    pub(crate) fn release(&mut self, handle: u64) {
        let Some(Handle { node: id, .. }) = self.handles.remove(&handle) else { return };
        self.locks.release(id, |_, through| through == handle);
        let Some(node) = self.nodes.get(id) else { return };
        node.live.handles.remove(&handle);
        if let Some(orphan) = node.live.orphan.take_if(|_| node.live.handles.is_empty()) {
            let quota = &mut self.volumes[node.volume].quota;
            quota.orphaned = quota.orphaned.saturating_sub(cost(orphan.size));
        }
        self.nodes.forget(id, 0);
    }
}
