//! The FUSE messages that are served, as Linux's `include/uapi/linux/fuse.h` lays them out in version 7.39.

use rustix::io::Errno;
use zerocopy::{FromBytes, Immutable, IntoBytes};

pub const MAJOR: u32 = 7;
pub const MINOR: u32 = 39;
pub const ROOT: u64 = 1;

pub mod opcode {
    pub const LOOKUP: u32 = 1;
    pub const FORGET: u32 = 2;
    pub const GETATTR: u32 = 3;
    pub const SETATTR: u32 = 4;
    pub const READLINK: u32 = 5;
    pub const SYMLINK: u32 = 6;
    pub const MKNOD: u32 = 8;
    pub const MKDIR: u32 = 9;
    pub const UNLINK: u32 = 10;
    pub const RMDIR: u32 = 11;
    pub const RENAME: u32 = 12;
    pub const LINK: u32 = 13;
    pub const OPEN: u32 = 14;
    pub const READ: u32 = 15;
    pub const WRITE: u32 = 16;
    pub const STATFS: u32 = 17;
    pub const RELEASE: u32 = 18;
    pub const FSYNC: u32 = 20;
    pub const FLUSH: u32 = 25;
    pub const INIT: u32 = 26;
    pub const OPENDIR: u32 = 27;
    pub const READDIR: u32 = 28;
    pub const RELEASEDIR: u32 = 29;
    pub const FSYNCDIR: u32 = 30;
    pub const GETLK: u32 = 31;
    pub const SETLK: u32 = 32;
    pub const SETLKW: u32 = 33;
    pub const CREATE: u32 = 35;
    pub const INTERRUPT: u32 = 36;
    pub const DESTROY: u32 = 38;
    pub const BATCH_FORGET: u32 = 42;
    pub const FALLOCATE: u32 = 43;
    pub const READDIRPLUS: u32 = 44;
    pub const RENAME2: u32 = 45;
    pub const LSEEK: u32 = 46;
    pub const SYNCFS: u32 = 50;
}

/// What is agreed at `INIT`.
pub mod feature {
    pub const ASYNC_READ: u64 = 1 << 0;
    pub const POSIX_LOCKS: u64 = 1 << 1;
    pub const BIG_WRITES: u64 = 1 << 5;
    pub const FLOCK_LOCKS: u64 = 1 << 10;
    pub const AUTO_INVAL_DATA: u64 = 1 << 12;
    pub const DO_READDIRPLUS: u64 = 1 << 13;
    pub const READDIRPLUS_AUTO: u64 = 1 << 14;
    pub const PARALLEL_DIROPS: u64 = 1 << 18;
    pub const MAX_PAGES: u64 = 1 << 22;
    pub const INIT_EXT: u64 = 1 << 30;
    pub const DIRECT_IO_ALLOW_MMAP: u64 = 1 << 36;
}

/// Which fields of a [`SetattrIn`] count.
pub mod change {
    pub const MODE: u32 = 1 << 0;
    pub const UID: u32 = 1 << 1;
    pub const GID: u32 = 1 << 2;
    pub const SIZE: u32 = 1 << 3;
    pub const ATIME: u32 = 1 << 4;
    pub const MTIME: u32 = 1 << 5;
    pub const HANDLE: u32 = 1 << 6;
    pub const ATIME_NOW: u32 = 1 << 7;
    pub const MTIME_NOW: u32 = 1 << 8;
    pub const TIMES: u32 = ATIME | MTIME | ATIME_NOW | MTIME_NOW;
}

pub const GETATTR_HANDLE: u32 = 1;
pub const OPEN_DIRECT_IO: u32 = 1 << 0;
pub const OPEN_KEEP_CACHE: u32 = 1 << 1;
pub const WRITE_FROM_CACHE: u32 = 1;
pub const WRITE_CLEARS_SET_ID: u32 = 1 << 2;
pub const SYNC_DATA_ONLY: u32 = 1;
pub const LOCK_IS_FLOCK: u32 = 1;

macro_rules! messages {
    ($($name:ident { $($field:ident: $type:ty),* $(,)? })*) => {$(
        #[derive(Clone, Copy, Default, FromBytes, IntoBytes, Immutable)]
        #[repr(C)]
        pub struct $name { $(pub $field: $type),* }
    )*};
}

messages! {
    InHeader { length: u32, opcode: u32, unique: u64, node: u64, uid: u32, gid: u32, thread: u32, padding: u32 }
    OutHeader { length: u32, error: i32, unique: u64 }
    InitIn { major: u32, minor: u32, max_readahead: u32, flags: u32 }
    InitOut {
        major: u32, minor: u32, max_readahead: u32, flags: u32, max_background: u16, congestion_threshold: u16,
        max_write: u32, time_granularity: u32, max_pages: u16, map_alignment: u16, flags2: u32, unused: [u32; 7],
    }
    Attr {
        inode: u64, size: u64, blocks: u64, seconds: [i64; 3], nanoseconds: [u32; 3], mode: u32, links: u32,
        uid: u32, gid: u32, device: u32, block_size: u32, flags: u32,
    }
    EntryOut { node: u64, generation: u64, entry_seconds: u64, attr_seconds: u64, nanoseconds: [u32; 2], attr: Attr }
    AttrOut { seconds: u64, nanoseconds: u32, padding: u32, attr: Attr }
    GetattrIn { flags: u32, padding: u32, handle: u64 }
    SetattrIn {
        valid: u32, padding: u32, handle: u64, size: u64, lock_owner: u64, seconds: [i64; 3], nanoseconds: [u32; 3],
        mode: u32, unused: u32, uid: u32, gid: u32, unused2: u32,
    }
    MknodIn { mode: u32, device: u32, umask: u32, padding: u32 }
    MkdirIn { mode: u32, umask: u32 }
    Rename2In { folder: u64, flags: u32, padding: u32 }
    OpenIn { flags: u32, open_flags: u32 }
    CreateIn { flags: u32, mode: u32, umask: u32, open_flags: u32 }
    OpenOut { handle: u64, flags: u32, padding: u32 }
    FlushIn { handle: u64, padding: u64, lock_owner: u64 }
    TransferIn { handle: u64, offset: u64, size: u32, transfer_flags: u32, lock_owner: u64, flags: u32, padding: u32 }
    FsyncIn { handle: u64, flags: u32, padding: u32 }
    FallocateIn { handle: u64, offset: u64, length: u64, mode: u32, padding: u32 }
    LseekIn { handle: u64, offset: u64, whence: u32, padding: u32 }
    Lock { start: u64, end: u64, kind: u32, pid: u32 }
    LockIn { handle: u64, owner: u64, lock: Lock, flags: u32, padding: u32 }
    Dirent { inode: u64, next: u64, name_length: u32, kind: u32 }
    StatfsOut {
        blocks: u64, free: u64, available: u64, files: u64, free_files: u64, block_size: u32, max_name: u32,
        fragment_size: u32, unused: [u32; 7],
    }
}

/// What is left of a request.
pub struct Body<'a>(pub &'a [u8]);

/// One name in a folder, which can lead nowhere else. This is the only way to make one.
#[derive(Clone, Copy, PartialEq)]
pub struct Name<'a>(&'a [u8]);

impl<'a> Name<'a> {
    pub const MAX_BYTES: usize = 255;

    pub fn new(bytes: &'a [u8]) -> Result<Self, Errno> {
        match bytes {
            b"" | b"." | b".." => Err(Errno::INVAL),
            _ if bytes.iter().any(|byte| b"/\0".contains(byte)) => Err(Errno::INVAL),
            _ if bytes.len() > Self::MAX_BYTES => Err(Errno::NAMETOOLONG),
            _ => Ok(Self(bytes)),
        }
    }

    pub fn bytes(self) -> &'a [u8] {
        self.0
    }
}

impl<'a> Body<'a> {
    pub fn take<T: FromBytes>(&mut self) -> Result<T, Errno> {
        let (value, rest) = T::read_from_prefix(self.0).or(Err(Errno::INVAL))?;
        self.0 = rest;
        Ok(value)
    }

    /// Bytes up to a NUL.
    pub fn text(&mut self) -> Result<&'a [u8], Errno> {
        let end = self.0.iter().position(|byte| *byte == 0).ok_or(Errno::INVAL)?;
        let (text, rest) = self.0.split_at(end);
        self.0 = &rest[1..];
        Ok(text)
    }

    pub fn name(&mut self) -> Result<Name<'a>, Errno> {
        Name::new(self.text()?)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn messages_have_linuxs_sizes() {
        let sizes =
            [size_of::<InHeader>(), size_of::<InitOut>(), size_of::<EntryOut>(), size_of::<AttrOut>()];
        assert_eq!(sizes, [40, 64, 128, 104]);
        let sizes =
            [size_of::<SetattrIn>(), size_of::<TransferIn>(), size_of::<LockIn>(), size_of::<StatfsOut>()];
        assert_eq!(sizes, [88, 40, 48, 80]);
    }
}
