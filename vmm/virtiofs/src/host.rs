//! The host's files, reached only through descriptors.
#![allow(unsafe_code, reason = "file handles, record locks and the result of close have no safe binding")]

use std::io;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, IntoRawFd, OwnedFd};

use rustix::fs::{self, AtFlags, FileType, Mode, OFlags, ResolveFlags, StatxFlags};
use rustix::io::Errno;
use serde::{Deserialize, Serialize};

const PATH_ONLY: OFlags = OFlags::PATH.union(OFlags::NOFOLLOW).union(OFlags::CLOEXEC);
/// Another file system inside a volume could be `/proc`, so none is entered.
const CONFINED: ResolveFlags =
    ResolveFlags::BENEATH.union(ResolveFlags::NO_SYMLINKS).union(ResolveFlags::NO_XDEV);
const PATH_MAX: usize = 4096;

/// What tells a file from every other, and from a later one that is given its inode.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct FileId {
    /// Zero for the device of the volume's own folder, whose number can change when the host reboots.
    pub device: u64,
    pub inode: u64,
    /// Zero if the file system does not say.
    pub birth: u64,
}

#[derive(Clone, Copy)]
pub struct Stat {
    pub file_id: FileId,
    pub mode: u32,
    pub links: u32,
    pub owner: (u32, u32),
    pub size: u64,
    pub blocks: u64,
    /// Of access, modification and change.
    pub times: [(i64, u32); 3],
}

/// Changes when a file's content does, unless that is within one tick of the host's clock.
pub type Stamp = (u64, (i64, u32), (i64, u32));

impl Stat {
    /// `home_device` is that of the volume's own folder.
    pub fn of(file: BorrowedFd, home_device: u64) -> Result<Self, Errno> {
        let stat = fs::statx(file, c"", AtFlags::EMPTY_PATH, StatxFlags::BASIC_STATS | StatxFlags::BTIME)?;
        let birth = if StatxFlags::from_bits_retain(stat.stx_mask).contains(StatxFlags::BTIME) {
            (stat.stx_btime.tv_sec as u64) << 30 | u64::from(stat.stx_btime.tv_nsec)
        } else {
            generation(file).unwrap_or(0)
        };
        let device = fs::makedev(stat.stx_dev_major, stat.stx_dev_minor);
        Ok(Self {
            file_id: FileId {
                device: if device == home_device { 0 } else { device },
                inode: stat.stx_ino,
                birth,
            },
            mode: stat.stx_mode.into(),
            links: stat.stx_nlink,
            owner: (stat.stx_uid, stat.stx_gid),
            size: stat.stx_size,
            blocks: stat.stx_blocks,
            times: [stat.stx_atime, stat.stx_mtime, stat.stx_ctime].map(|time| (time.tv_sec, time.tv_nsec)),
        })
    }

    pub fn kind(&self) -> FileType {
        FileType::from_raw_mode(self.mode)
    }

    pub fn stamp(&self) -> Stamp {
        (self.size, self.times[1], self.times[2])
    }

    pub fn is_device(&self) -> bool {
        matches!(self.kind(), FileType::CharacterDevice | FileType::BlockDevice)
    }

    /// Whether running it would grant privileges.
    pub fn is_set_id(&self) -> bool {
        self.kind() == FileType::RegularFile
            && Mode::from_raw_mode(self.mode).intersects(Mode::SUID | Mode::SGID)
    }
}

/// Finds `path` beneath `folder`, and follows no link. The descriptor can be neither read nor written.
pub fn find(folder: BorrowedFd, path: &[u8]) -> Result<OwnedFd, Errno> {
    if path.len() >= PATH_MAX {
        let cut = path[..PATH_MAX].iter().rposition(|byte| *byte == b'/').ok_or(Errno::NAMETOOLONG)?;
        return find(find(folder, &path[..cut])?.as_fd(), &path[cut + 1..]);
    }
    match fs::openat2(folder, if path.is_empty() { b"." } else { path }, PATH_ONLY, Mode::empty(), CONFINED) {
        Err(Errno::XDEV) => Err(Errno::ACCESS),
        found => found,
    }
}

/// A path that leads to `file` even if it has been renamed or removed.
pub fn proc_path(file: BorrowedFd) -> String {
    format!("/proc/self/fd/{}", file.as_raw_fd())
}

/// Opens for use what [`find`] has found, if that is a regular file: opening a device or a FIFO has effects.
pub fn open_regular(file: BorrowedFd, stat: &Stat, access: OFlags) -> Result<OwnedFd, Errno> {
    match stat.kind() {
        FileType::RegularFile => {
            fs::open(proc_path(file), access | OFlags::NONBLOCK | OFlags::CLOEXEC, Mode::empty())
        }
        FileType::Directory => Err(Errno::ISDIR),
        _ => Err(Errno::ACCESS),
    }
}

/// Opens for listing what [`find`] has found.
pub fn open_folder(folder: BorrowedFd) -> Result<OwnedFd, Errno> {
    fs::openat(folder, c".", OFlags::DIRECTORY | OFlags::CLOEXEC, Mode::empty())
}

/// A hash of the handle by which the file system would export the file, which holds its generation.
fn generation(file: BorrowedFd) -> Option<u64> {
    /// What Linux makes up for a file system that has no handles: the inode's number, and then its generation.
    const GENERIC: libc::c_int = 0x81;
    #[repr(C)]
    struct Handle {
        length: u32,
        kind: libc::c_int,
        bytes: [u8; 128],
    }
    let mut handle = Handle { length: 128, kind: 0, bytes: [0; 128] };
    let mut mount = 0;
    let mut ask = |flags: libc::c_int| {
        let file = file.as_raw_fd();
        let flags = flags | libc::AT_EMPTY_PATH;
        // SAFETY: `handle` is a `file_handle` with the room that it declares, and `mount` is an int.
        unsafe {
            libc::syscall(
                libc::SYS_name_to_handle_at,
                file,
                c"".as_ptr(),
                &raw mut handle,
                &raw mut mount,
                flags,
            ) == 0
        }
    };
    let is_known =
        (ask(libc::AT_HANDLE_FID) || ask(0)) && (handle.kind != GENERIC || handle.bytes[8..12] != [0; 4]);
    is_known.then(|| xxhash_rust::xxh3::xxh3_64(&handle.bytes))
}

/// Sets or tests a record lock that belongs to the open file, and not to this process.
pub fn record_lock(file: BorrowedFd, command: libc::c_int, lock: &mut libc::flock) -> Result<(), Errno> {
    assert!([libc::F_OFD_SETLK, libc::F_OFD_GETLK].contains(&command));
    // SAFETY: both commands take a `flock`.
    check(unsafe { libc::fcntl(file.as_raw_fd(), command, lock) })
}

/// Closes a copy of `file`, for the error that closing `file` would give.
pub fn flush(file: BorrowedFd) -> Result<(), Errno> {
    let copy = rustix::io::fcntl_dupfd_cloexec(file, 0)?;
    // SAFETY: the descriptor is owned, and is given up here.
    check(unsafe { libc::close(copy.into_raw_fd()) })
}

fn check(status: libc::c_int) -> Result<(), Errno> {
    match status {
        0 => Ok(()),
        _ => Err(Errno::from_io_error(&io::Error::last_os_error()).unwrap_or(Errno::IO)),
    }
}
