//! FUSE's requests, in the server's terms. The kernel checks permissions, and holds locks within the guest.

use std::collections::HashMap;
use std::ffi::OsStr;
use std::io;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::FileExt;
use std::path::Path;
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, Mutex, MutexGuard};
use std::time::{Duration, SystemTime};

use fuser::{
    BsdFileFlags, FileAttr, FileHandle, Filesystem, FopenFlags, Generation, INodeNo, InitFlags, KernelConfig,
    LockOwner, OpenFlags, Owner, ReplyAttr, ReplyCreate, ReplyData, ReplyDirectory, ReplyEmpty, ReplyEntry,
    ReplyOpen, ReplyStatfs, ReplyWrite, Request, TimeOrNow, WriteFlags,
};
use rustix::fs::{self, FallocateFlags, FileType, OFlags, RenameFlags, Timespec, Timestamps};
use thawbox_protocol::lock;
use thawbox_protocol::virtiofs::CACHE_TIMEOUT;

use super::Shared;
use super::files::check_room;
use super::layers::{Found, New};
use super::server::{Changes, Description, Listing, Server};
use super::tree::kind;
use crate::fuse::{MAX_WRITE, Result, answer, answer_empty, errno};

/// A number is used again only after the kernel has forgotten it.
const GENERATION: Generation = Generation(0);
/// Files are known by their nodes.
const HANDLE: FileHandle = FileHandle(0);

pub struct Requests {
    shared: Arc<Shared>,
    /// What each open folder held when it was last read from its beginning.
    listings: Mutex<HashMap<u64, Listing>>,
    next_listing: AtomicU64,
}

impl Requests {
    pub(super) fn new(shared: Arc<Shared>) -> Self {
        Self { shared, listings: Mutex::default(), next_listing: AtomicU64::default() }
    }

    fn server(&self) -> MutexGuard<'_, Server> {
        lock(&self.shared.server)
    }

    /// The server is not locked while the file is used.
    fn file(&self, id: INodeNo) -> Result<Arc<std::fs::File>> {
        self.server().file(id.0)
    }
}

#[rustfmt::skip]
impl Filesystem for Requests {
    fn init(&mut self, _: &Request, config: &mut KernelConfig) -> io::Result<()> {
        let wanted = InitFlags::FUSE_ATOMIC_O_TRUNC | InitFlags::FUSE_AUTO_INVAL_DATA;
        config.add_capabilities(wanted).or(Err(io::ErrorKind::Unsupported))?;
        // Without it, writing is only slower.
        let _ = config.add_capabilities(InitFlags::FUSE_PASSTHROUGH);
        config.set_max_stack_depth(1).or(Err(io::ErrorKind::Unsupported))?;
        config.set_max_write(MAX_WRITE).or(Err(io::ErrorKind::Unsupported))?;
        Ok(())
    }

    fn lookup(&self, _: &Request, parent: INodeNo, name: &OsStr, reply: ReplyEntry) {
        answer_entry(reply, self.server().lookup((parent.0, name.into())));
    }

    fn forget(&self, _: &Request, id: INodeNo, count: u64) {
        self.server().nodes.forget(id.0, count);
    }

    fn getattr(&self, _: &Request, id: INodeNo, _: Option<FileHandle>, reply: ReplyAttr) {
        answer!(reply, self.server().attributes(id.0), |file| reply.attr(&CACHE_TIMEOUT, &attributes(file)));
    }

    fn setattr(
        &self, _: &Request, id: INodeNo, mode: Option<u32>, uid: Option<u32>, gid: Option<u32>, size: Option<u64>,
        accessed: Option<TimeOrNow>, modified: Option<TimeOrNow>, _: Option<SystemTime>, _: Option<FileHandle>,
        _: Option<SystemTime>, _: Option<SystemTime>, _: Option<SystemTime>, _: Option<BsdFileFlags>, _: bool,
        reply: ReplyAttr,
    ) {
        let times = Timestamps { last_access: timespec(accessed), last_modification: timespec(modified) };
        let changes = Changes { size, mode, owner: (uid, gid), times: accessed.or(modified).map(|_| times) };
        answer!(reply, self.server().change(id.0, changes), |file| reply.attr(&CACHE_TIMEOUT, &attributes(file)));
    }

    fn readlink(&self, _: &Request, id: INodeNo, reply: ReplyData) {
        answer!(reply, self.server().read_link(id.0), |target| reply.data(&target));
    }

    fn mknod(
        &self, _: &Request, parent: INodeNo, name: &OsStr, mode: u32, _: u32, device: u32, owner: Owner,
        reply: ReplyEntry,
    ) {
        answer_entry(reply, self.server().make((parent.0, name.into()), New { device: device.into(), ..new(mode, owner) }));
    }

    fn mkdir(&self, _: &Request, parent: INodeNo, name: &OsStr, mode: u32, _: u32, owner: Owner, reply: ReplyEntry) {
        answer_entry(reply, self.server().make((parent.0, name.into()), new(libc::S_IFDIR | mode, owner)));
    }

    fn symlink(&self, _: &Request, parent: INodeNo, name: &OsStr, target: &Path, owner: Owner, reply: ReplyEntry) {
        let link = New { link_target: target.as_os_str().as_bytes(), ..new(libc::S_IFLNK, owner) };
        answer_entry(reply, self.server().make((parent.0, name.into()), link));
    }

    fn link(&self, _: &Request, id: INodeNo, parent: INodeNo, name: &OsStr, reply: ReplyEntry) {
        answer_entry(reply, self.server().link(id.0, (parent.0, name.into())));
    }

    fn unlink(&self, _: &Request, parent: INodeNo, name: &OsStr, reply: ReplyEmpty) {
        answer_empty(reply, self.server().remove((parent.0, name.into())));
    }

    fn rmdir(&self, request: &Request, parent: INodeNo, name: &OsStr, reply: ReplyEmpty) {
        self.unlink(request, parent, name, reply);
    }

    fn rename(
        &self, _: &Request, parent: INodeNo, name: &OsStr, new_parent: INodeNo, new_name: &OsStr,
        flags: fuser::RenameFlags, _: Option<Owner>, reply: ReplyEmpty,
    ) {
        let flags = RenameFlags::from_bits_retain(flags.bits());
        answer_empty(reply, self.server().rename((parent.0, name.into()), (new_parent.0, new_name.into()), flags));
    }

    fn open(&self, _: &Request, id: INodeNo, flags: OpenFlags, _: bool, reply: ReplyOpen) {
        let outcome = self.server().open(id.0, OFlags::from_bits_retain(flags.0 as u32), |file| reply.open_backing(file));
        answer!(reply, outcome, |opened| {
            if let Some(kernel) = self.shared.kernel.get().filter(|_| opened.is_outdated) {
                // A negative offset leaves the pages alone, so this waits for no other request.
                let _ = kernel.inval_inode(id, -1, 0);
            }
            match opened.backing {
                Some(backing) => reply.opened_passthrough(HANDLE, FopenFlags::FOPEN_NOFLUSH, &backing),
                None if opened.keeps_pages => reply.opened(HANDLE, FopenFlags::FOPEN_NOFLUSH | FopenFlags::FOPEN_KEEP_CACHE),
                None => reply.opened(HANDLE, FopenFlags::empty()),
            }
        });
    }

    fn create(
        &self, _: &Request, parent: INodeNo, name: &OsStr, mode: u32, _: u32, _: i32, _: bool, owner: Owner,
        reply: ReplyCreate,
    ) {
        let outcome = check_room().and_then(|()| {
            let mut server = self.server();
            let file = server.make((parent.0, name.into()), new(libc::S_IFREG | mode, owner))?;
            let opened = server.open_new(file.0, |file| reply.open_backing(file));
            Ok((attributes(file), opened.inspect_err(|_| server.nodes.forget(file.0, 1))?))
        });
        answer!(reply, outcome, |(file, opened)| match opened.backing {
            Some(backing) => reply.created_passthrough(&CACHE_TIMEOUT, &file, GENERATION, HANDLE, FopenFlags::FOPEN_NOFLUSH, &backing),
            None => reply.created(&CACHE_TIMEOUT, &file, GENERATION, HANDLE, FopenFlags::empty()),
        });
    }

    fn read(
        &self, _: &Request, id: INodeNo, _: FileHandle, offset: u64, length: u32, _: OpenFlags, _: Option<LockOwner>,
        reply: ReplyData,
    ) {
        answer!(reply, self.file(id).and_then(|file| read_fully(&file, offset, length)), |bytes| reply.data(&bytes));
    }

    fn write(
        &self, _: &Request, id: INodeNo, _: FileHandle, offset: u64, bytes: &[u8], _: WriteFlags, _: OpenFlags,
        _: Option<LockOwner>, reply: ReplyWrite,
    ) {
        let written = self.file(id).and_then(|file| file.write_at(bytes, offset).map_err(errno));
        answer!(reply, written, |count| reply.written(count as u32));
    }

    fn fallocate(&self, _: &Request, id: INodeNo, _: FileHandle, offset: u64, length: u64, mode: i32, reply: ReplyEmpty) {
        let mode = FallocateFlags::from_bits_retain(mode as u32);
        answer_empty(reply, self.file(id).and_then(|file| fs::fallocate(file, mode, offset, length)));
    }

    fn fsync(&self, _: &Request, id: INodeNo, _: FileHandle, _: bool, reply: ReplyEmpty) {
        answer_empty(reply, self.file(id).and_then(fs::fsync));
    }

    fn release(
        &self, _: &Request, id: INodeNo, _: FileHandle, _: OpenFlags, _: Option<LockOwner>, _: bool, reply: ReplyEmpty,
    ) {
        self.server().release(id.0);
        reply.ok();
    }

    fn opendir(&self, _: &Request, _: INodeNo, _: OpenFlags, reply: ReplyOpen) {
        reply.opened(FileHandle(self.next_listing.fetch_add(1, Ordering::Relaxed)), FopenFlags::empty());
    }

    fn readdir(&self, _: &Request, id: INodeNo, handle: FileHandle, offset: u64, mut reply: ReplyDirectory) {
        let known = lock(&self.listings).remove(&handle.0).filter(|_| offset > 0);
        answer!(reply, known.map_or_else(|| self.server().list(id.0), Ok), |listing| {
            for (index, (number, kind, name)) in listing.iter().enumerate().skip(offset as usize) {
                if reply.add(INodeNo(*number), index as u64 + 1, file_type(*kind), name) {
                    break;
                }
            }
            lock(&self.listings).insert(handle.0, listing);
            reply.ok();
        });
    }

    fn releasedir(&self, _: &Request, _: INodeNo, handle: FileHandle, _: OpenFlags, reply: ReplyEmpty) {
        lock(&self.listings).remove(&handle.0);
        reply.ok();
    }

    fn statfs(&self, _: &Request, _: INodeNo, reply: ReplyStatfs) {
        answer!(reply, fs::fstatvfs(&self.server().layers.upper), |disk| reply.statfs(
            disk.f_blocks, disk.f_bfree, disk.f_bavail, disk.f_files, disk.f_ffree, disk.f_bsize as u32,
            disk.f_namemax as u32, disk.f_frsize as u32,
        ));
    }
}

fn answer_entry(reply: ReplyEntry, outcome: Result<Description>) {
    answer!(reply, outcome, |file| {
        // Every use of a path then shows what the host has there now.
        let is_lower_file = !file.1.is_upper && !kind(&file.1.stat).is_dir();
        let name_timeout = if is_lower_file { Duration::ZERO } else { CACHE_TIMEOUT };
        reply.entry_with_ttls(&CACHE_TIMEOUT, &name_timeout, &attributes(file), GENERATION);
    });
}

fn new(mode: u32, owner: Owner) -> New<'static> {
    New { mode, owner: (owner.uid, owner.gid), device: 0, link_target: &[] }
}

/// The kernel takes a short answer for the end of the file.
fn read_fully(file: &std::fs::File, offset: u64, length: u32) -> Result<Vec<u8>> {
    let mut bytes = vec![0; length as usize];
    let mut filled = 0;
    while filled < bytes.len() {
        match file.read_at(&mut bytes[filled..], offset + filled as u64).map_err(errno)? {
            0 => break,
            count => filled += count,
        }
    }
    bytes.truncate(filled);
    Ok(bytes)
}

fn attributes((id, Found { stat, .. }): Description) -> FileAttr {
    FileAttr {
        ino: INodeNo(id),
        size: stat.st_size as u64,
        blocks: stat.st_blocks as u64,
        atime: system_time(stat.st_atime, stat.st_atime_nsec),
        mtime: system_time(stat.st_mtime, stat.st_mtime_nsec),
        ctime: system_time(stat.st_ctime, stat.st_ctime_nsec),
        crtime: SystemTime::UNIX_EPOCH,
        kind: file_type(kind(&stat)),
        perm: (stat.st_mode & !libc::S_IFMT) as u16,
        nlink: stat.st_nlink as u32,
        uid: stat.st_uid,
        gid: stat.st_gid,
        rdev: stat.st_rdev as u32,
        blksize: stat.st_blksize as u32,
        flags: 0,
    }
}

fn file_type(kind: FileType) -> fuser::FileType {
    match kind {
        FileType::Directory => fuser::FileType::Directory,
        FileType::Symlink => fuser::FileType::Symlink,
        FileType::Fifo => fuser::FileType::NamedPipe,
        FileType::Socket => fuser::FileType::Socket,
        FileType::CharacterDevice => fuser::FileType::CharDevice,
        FileType::BlockDevice => fuser::FileType::BlockDevice,
        FileType::RegularFile | FileType::Unknown => fuser::FileType::RegularFile,
    }
}

fn system_time(seconds: i64, nanoseconds: u64) -> SystemTime {
    let epoch = SystemTime::UNIX_EPOCH;
    let whole = Duration::from_secs(seconds.unsigned_abs());
    let time = if seconds < 0 { epoch.checked_sub(whole) } else { epoch.checked_add(whole) };
    time.and_then(|time| time.checked_add(Duration::from_nanos(nanoseconds))).unwrap_or(epoch)
}

fn timespec(time: Option<TimeOrNow>) -> Timespec {
    match time {
        None => Timespec { tv_sec: 0, tv_nsec: fs::UTIME_OMIT },
        Some(TimeOrNow::Now) => Timespec { tv_sec: 0, tv_nsec: fs::UTIME_NOW },
        Some(TimeOrNow::SpecificTime(time)) => match time.duration_since(SystemTime::UNIX_EPOCH) {
            Ok(after) => Timespec::try_from(after).unwrap_or_default(),
            Err(before) => -Timespec::try_from(before.duration()).unwrap_or_default(),
        },
    }
}
