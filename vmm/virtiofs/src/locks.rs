//! File locks, which are taken on the host so that they hold against everyone there.
//!
//! No request blocks. One that has to wait is set aside and tried again. Linux cannot interrupt a request over
//! virtio-fs, so the guest's agent asks who is waiting, and names those to whom a signal has come.

use std::collections::BTreeMap;
use std::os::fd::{AsFd, OwnedFd};

use rustix::fs::{self, FlockOperation, OFlags};
use rustix::io::Errno;

use crate::abi::{self, InHeader, Lock, LockIn};
use crate::files::Handle;
use crate::{MAX_WAITING, Result, Server, host};

#[derive(Default)]
pub struct Locks {
    /// By node and by the guest's lock owner: a descriptor that holds the owner's record locks, and the handle
    /// through which the last was set.
    records: BTreeMap<(u64, u64), (OwnedFd, u64)>,
    /// By request: the guest's thread, and whether it is to be interrupted.
    pub waiting: BTreeMap<u64, (u32, bool)>,
}

impl Locks {
    pub fn count(&self) -> usize {
        self.records.len()
    }

    /// Drops a node's record locks, for each owner and handle that `is_over` accepts.
    pub fn release(&mut self, node: u64, is_over: impl Fn(u64, u64) -> bool) {
        let held = self.records.range((node, 0)..=(node, u64::MAX));
        let over: Vec<_> =
            held.filter(|(key, (_, handle))| is_over(key.1, *handle)).map(|(key, _)| *key).collect();
        for (file, _) in over.iter().filter_map(|key| self.records.remove(key)) {
            // Closing is not enough if a handle shares the open file.
            let all = Lock { start: 0, end: i64::MAX as u64, kind: libc::F_UNLCK as u32, pid: 0 };
            let _ =
                record(&all).and_then(|mut all| host::record_lock(file.as_fd(), libc::F_OFD_SETLK, &mut all));
        }
    }

    /// The nodes on which a record lock is held at present.
    pub fn held(&self) -> impl Iterator<Item = u64> {
        // An owner's descriptor stays after it has unlocked everything. Only the kernel knows what is left.
        let holds = |file: &OwnedFd| {
            let description =
                std::fs::read_to_string(host::proc_path(file.as_fd()).replace("/fd/", "/fdinfo/"));
            description.map_or(true, |description| description.contains("\nlock:"))
        };
        self.records.iter().filter(move |(_, (file, _))| holds(file)).map(|((node, _), _)| *node)
    }
}

impl Server {
    pub(crate) fn test_lock(&mut self, request: &LockIn) -> Result<Lock> {
        let mut lock = record(&request.lock)?;
        self.ensure_open(request.handle)?;
        // An owner's own locks are no obstacle to it.
        match self.locks.records.get(&(self.handles[&request.handle].node, request.owner)) {
            Some((file, _)) => host::record_lock(file.as_fd(), libc::F_OFD_GETLK, &mut lock)?,
            None => host::record_lock(self.file(request.handle)?, libc::F_OFD_GETLK, &mut lock)?,
        }
        let end = if lock.l_len == 0 { i64::MAX } else { lock.l_start.saturating_add(lock.l_len - 1) };
        Ok(Lock { start: lock.l_start as u64, end: end as u64, kind: lock.l_type as u32, pid: 0 })
    }

    /// `false` means that the request is to be made again later.
    pub(crate) fn wait_for_lock(&mut self, header: &InHeader, request: &LockIn) -> Result<bool> {
        let is_interrupted =
            self.locks.waiting.remove(&header.unique).is_some_and(|(_, interrupted)| interrupted);
        match self.set_lock(request) {
            Err(Errno::AGAIN) if is_interrupted => Err(Errno::INTR),
            Err(Errno::AGAIN) if self.locks.waiting.len() == MAX_WAITING => Err(Errno::NOLCK),
            Err(Errno::AGAIN) => {
                self.locks.waiting.insert(header.unique, (header.thread, false));
                Ok(false)
            }
            result => result.map(|()| true),
        }
    }

    pub(crate) fn set_lock(&mut self, request: &LockIn) -> Result<()> {
        let mut lock = record(&request.lock)?;
        if request.flags & abi::LOCK_IS_FLOCK != 0 {
            return self.set_flock(request.handle, lock.l_type.into());
        }
        self.ensure_open(request.handle)?;
        let key = (self.handles[&request.handle].node, request.owner);
        let file = match self.locks.records.remove(&key) {
            Some((file, _)) => file,
            None if i32::from(lock.l_type) == libc::F_UNLCK => return Ok(()),
            None => self.open_for_locks(request.handle)?,
        };
        let result = host::record_lock(file.as_fd(), libc::F_OFD_SETLK, &mut lock);
        self.locks.records.insert(key, (file, request.handle));
        result
    }

    fn set_flock(&mut self, handle: u64, kind: i32) -> Result<()> {
        let operation = match kind {
            libc::F_RDLCK => FlockOperation::NonBlockingLockShared,
            libc::F_WRLCK => FlockOperation::NonBlockingLockExclusive,
            _ => FlockOperation::NonBlockingUnlock,
        };
        fs::flock(self.file(handle)?, operation)?;
        self.handles.entry(handle).and_modify(|handle| handle.has_flock = kind != libc::F_UNLCK);
        Ok(())
    }

    /// The owner may later lock through another handle, so this has as much access as the volume allows.
    fn open_for_locks(&mut self, handle: u64) -> Result<OwnedFd> {
        self.check_descriptors().or(Err(Errno::NOLCK))?;
        let found = self.resolve_handle(handle)?;
        let open = |access| host::open_regular(found.file.as_fd(), &found.stat, access);
        let may_write = self.volumes[found.volume].check_content(&found.path).is_ok();
        let Handle { node, access, .. } = self.handles[&handle];
        let reopened =
            if may_write { open(OFlags::RDWR).or_else(|_| open(access)) } else { open(OFlags::RDONLY) };
        // The file's mode may forbid what its handle can do. Then the handle's own open file has to hold the locks,
        // which it can for only one owner: the host would grant a second owner whatever the first holds.
        let mut records = self.locks.records.range((node, 0)..=(node, u64::MAX));
        let is_taken = records.any(|(_, (_, through))| *through == handle);
        reopened.or(if is_taken { Err(Errno::NOLCK) } else { Ok(found.file) })
    }
}

fn record(&Lock { start, end, kind, .. }: &Lock) -> Result<libc::flock> {
    let is_known = [libc::F_RDLCK, libc::F_WRLCK, libc::F_UNLCK].contains(&(kind as i32));
    if !is_known || start > end || end > i64::MAX as u64 {
        return Err(Errno::INVAL);
    }
    let length = if end == i64::MAX as u64 { 0 } else { end - start + 1 };
    Ok(libc::flock {
        l_type: kind as i16,
        l_whence: 0,
        l_start: start as i64,
        l_len: length as i64,
        l_pid: 0,
    })
}
