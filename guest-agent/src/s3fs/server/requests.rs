//! FUSE's requests, in the server's terms. Locks are left to the kernel, which holds them within the guest.

use std::ffi::OsStr;
use std::io;
use std::os::unix::ffi::OsStrExt;
use std::path::Path;
use std::sync::Arc;
use std::time::{Duration, Instant, SystemTime};

use fuser::{
    BsdFileFlags, FileHandle, Filesystem, FopenFlags, Generation, INodeNo, InitFlags, KernelConfig,
    LockOwner, OpenFlags, Owner, RenameFlags, ReplyAttr, ReplyCreate, ReplyData, ReplyDirectoryPlus,
    ReplyEmpty, ReplyEntry, ReplyOpen, ReplyStatfs, ReplyWrite, Request, TimeOrNow, WriteFlags,
};
use rustix::fs::OFlags;
use rustix::io::Errno;
use thawbox_guest_protocol::s3::MAX_NAME;
use thawbox_protocol::lock;

use super::Server;
use super::content::Handle;
use super::metadata::{Changes, Creator, ExpiringAttr};
use crate::fuse::{MAX_WRITE, Result, answer, answer_empty};

/// Node ids are never used twice.
const GENERATION: Generation = Generation(0);

pub(super) struct Requests(pub Arc<Server>);

#[rustfmt::skip]
impl Filesystem for Requests {
    fn init(&mut self, _: &Request, config: &mut KernelConfig) -> io::Result<()> {
        let wanted = InitFlags::FUSE_ATOMIC_O_TRUNC | InitFlags::FUSE_DO_READDIRPLUS | InitFlags::FUSE_PARALLEL_DIROPS;
        config.add_capabilities(wanted).or(Err(io::ErrorKind::Unsupported))?;
        config.set_max_write(MAX_WRITE).or(Err(io::ErrorKind::Unsupported))?;
        Ok(())
    }

    fn lookup(&self, _: &Request, parent: INodeNo, name: &OsStr, reply: ReplyEntry) {
        answer_entry(reply, utf8_name(name).and_then(|name| self.0.lookup(parent.0, name)));
    }

    fn forget(&self, _: &Request, id: INodeNo, count: u64) {
        self.0.table().forget(id.0, count);
    }

    fn getattr(&self, _: &Request, id: INodeNo, _: Option<FileHandle>, reply: ReplyAttr) {
        answer!(reply, self.0.attributes(id.0), |(file, until)| reply.attr(&ttl(until), &file));
    }

    fn setattr(
        &self, _: &Request, id: INodeNo, mode: Option<u32>, uid: Option<u32>, gid: Option<u32>, size: Option<u64>,
        accessed: Option<TimeOrNow>, modified: Option<TimeOrNow>, _: Option<SystemTime>, _: Option<FileHandle>,
        _: Option<SystemTime>, _: Option<SystemTime>, _: Option<SystemTime>, _: Option<BsdFileFlags>, _: bool,
        reply: ReplyAttr,
    ) {
        let change = || {
            let accessed = accessed.map(time).transpose()?;
            let modified = modified.map(time).transpose()?;
            self.0.change(id.0, Changes { size, mode, uid, gid, accessed, modified })
        };
        answer!(reply, change(), |(file, until)| reply.attr(&ttl(until), &file));
    }

    fn readlink(&self, _: &Request, id: INodeNo, reply: ReplyData) {
        answer!(reply, self.0.read_link(id.0), |target| reply.data(&target));
    }

    fn mknod(&self, _: &Request, _: INodeNo, _: &OsStr, _: u32, _: u32, _: u32, _: Owner, reply: ReplyEntry) {
        answer_entry(reply, Err(Errno::PERM));
    }

    fn mkdir(&self, _: &Request, parent: INodeNo, name: &OsStr, mode: u32, _: u32, owner: Owner, reply: ReplyEntry) {
        answer_entry(reply, utf8_name(name).and_then(|name| self.0.make_folder(parent.0, name, creator(owner, mode))));
    }

    fn unlink(&self, _: &Request, parent: INodeNo, name: &OsStr, reply: ReplyEmpty) {
        answer_empty(reply, utf8_name(name).and_then(|name| self.0.remove(parent.0, name)));
    }

    fn rmdir(&self, request: &Request, parent: INodeNo, name: &OsStr, reply: ReplyEmpty) {
        self.unlink(request, parent, name, reply);
    }

    fn symlink(&self, _: &Request, parent: INodeNo, name: &OsStr, target: &Path, owner: Owner, reply: ReplyEntry) {
        let target = target.as_os_str().as_bytes();
        let creator = creator(owner, 0o777);
        answer_entry(reply, utf8_name(name).and_then(|name| self.0.make_link(parent.0, name, target, creator)));
    }

    fn rename(
        &self, _: &Request, parent: INodeNo, name: &OsStr, new_parent: INodeNo, new_name: &OsStr,
        flags: RenameFlags, _: Option<Owner>, reply: ReplyEmpty,
    ) {
        if !RenameFlags::RENAME_NOREPLACE.contains(flags) {
            return answer_empty(reply, Err(Errno::INVAL));
        }
        let rename = || {
            if flags.contains(RenameFlags::RENAME_NOREPLACE) {
                self.0.check_absent(new_parent.0, utf8_name(new_name)?)?;
            }
            self.0.rename((parent.0, utf8_name(name)?), (new_parent.0, utf8_name(new_name)?))
        };
        answer_empty(reply, rename());
    }

    fn open(&self, _: &Request, id: INodeNo, flags: OpenFlags, _: bool, reply: ReplyOpen) {
        answer!(reply, self.0.open(id.0, OFlags::from_bits_retain(flags.0 as u32)), |(handle, is_cached)| {
            let mut open_flags = FopenFlags::empty();
            open_flags.set(FopenFlags::FOPEN_KEEP_CACHE, is_cached);
            open_flags.set(FopenFlags::FOPEN_NOFLUSH, !handle.writes);
            reply.opened(FileHandle(handle.writes.into()), open_flags);
        });
    }

    fn create(
        &self, _: &Request, parent: INodeNo, name: &OsStr, mode: u32, _: u32, _: i32, _: bool, owner: Owner,
        reply: ReplyCreate,
    ) {
        let created = utf8_name(name).and_then(|name| self.0.create(parent.0, name, false, creator(owner, mode)));
        answer!(reply, created, |((file, until), handle)| {
            reply.created(&ttl(until), &file, GENERATION, FileHandle(handle.writes.into()), FopenFlags::empty());
        });
    }

    fn read(
        &self, _: &Request, id: INodeNo, _: FileHandle, offset: u64, length: u32, _: OpenFlags,
        _: Option<LockOwner>, reply: ReplyData,
    ) {
        answer!(reply, self.0.read(id.0, offset, length), |bytes| reply.data(&bytes));
    }

    fn write(
        &self, _: &Request, id: INodeNo, _: FileHandle, offset: u64, bytes: &[u8], origin: WriteFlags,
        flags: OpenFlags, _: Option<LockOwner>, reply: ReplyWrite,
    ) {
        // The kernel's idea of the end can be older than the version that was opened.
        let appends = flags.0 & libc::O_APPEND != 0 && !origin.contains(WriteFlags::FUSE_WRITE_CACHE);
        answer!(reply, self.0.write(id.0, (!appends).then_some(offset), bytes), |()| reply.written(bytes.len() as u32));
    }

    fn flush(&self, _: &Request, id: INodeNo, _: FileHandle, _: LockOwner, reply: ReplyEmpty) {
        answer_empty(reply, self.0.flush_file(id.0));
    }

    fn fsync(&self, _: &Request, id: INodeNo, _: FileHandle, _: bool, reply: ReplyEmpty) {
        answer_empty(reply, self.0.sync(id.0));
    }

    fn release(
        &self, _: &Request, id: INodeNo, handle: FileHandle, _: OpenFlags, _: Option<LockOwner>, _: bool,
        reply: ReplyEmpty,
    ) {
        self.0.release(id.0, Handle { writes: handle.0 != 0 });
        reply.ok();
    }

    fn opendir(&self, _: &Request, _: INodeNo, _: OpenFlags, reply: ReplyOpen) {
        reply.opened(FileHandle(self.0.open_listing()), FopenFlags::empty());
    }

    fn readdirplus(&self, _: &Request, id: INodeNo, handle: FileHandle, offset: u64, mut reply: ReplyDirectoryPlus) {
        let listed = self.0.list(id.0, handle.0, offset, |name, next, (file, until)| {
            reply.add(file.ino, next, name, &ttl(*until), file, GENERATION)
        });
        answer!(reply, listed, |()| reply.ok());
    }

    fn releasedir(&self, _: &Request, _: INodeNo, handle: FileHandle, _: OpenFlags, reply: ReplyEmpty) {
        lock(&self.0.listings).remove(&handle.0);
        reply.ok();
    }

    /// A bucket has no size, so a mount always has a pebibyte free.
    fn statfs(&self, _: &Request, _: INodeNo, reply: ReplyStatfs) {
        let block = 4096;
        let blocks = 1 << 38;
        reply.statfs(blocks, blocks, blocks, blocks, blocks, block, MAX_NAME as u32, block);
    }
}

fn answer_entry(reply: ReplyEntry, outcome: Result<ExpiringAttr>) {
    answer!(reply, outcome, |(file, until)| reply.entry(&ttl(until), &file, GENERATION));
}

/// Keys are UTF-8.
fn utf8_name(name: &OsStr) -> Result<&str> {
    name.to_str().ok_or(Errno::ILSEQ)
}

fn ttl(until: Instant) -> Duration {
    until.saturating_duration_since(Instant::now())
}

fn creator(Owner { uid, gid }: Owner, mode: u32) -> Creator {
    Creator { uid, gid, mode }
}

/// `None` is the present. A time before 1970 cannot be stored.
fn time(time: TimeOrNow) -> Result<Option<Duration>> {
    match time {
        TimeOrNow::SpecificTime(time) => {
            time.duration_since(SystemTime::UNIX_EPOCH).map(Some).or(Err(Errno::INVAL))
        }
        TimeOrNow::Now => Ok(None),
    }
}
