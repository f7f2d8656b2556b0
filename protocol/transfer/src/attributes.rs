//! Gives what was received its mode and modification time.

use std::ffi::OsStr;
use std::os::fd::BorrowedFd;

use rustix::fs::{AtFlags, Mode, Timespec, Timestamps, UTIME_OMIT};
use rustix::io::{Errno, Result};

use crate::format::Attributes;

/// The permissions and the sticky bit, but never setuid or setgid.
const KEPT_MODE: u32 = 0o1777;
/// Larger values are invalid, or commands to the kernel.
const MAX_NANOSECONDS: u32 = 999_999_999;

impl Attributes {
    pub(crate) fn apply(self, file: BorrowedFd) -> Result<()> {
        where_supported(rustix::fs::fchmod(file, Mode::from_raw_mode(self.mode & KEPT_MODE)))?;
        where_supported(rustix::fs::futimens(file, &self.times()))
    }

    pub(crate) fn apply_to_link(self, folder: BorrowedFd, name: &OsStr) -> Result<()> {
        where_supported(rustix::fs::utimensat(folder, name, &self.times(), AtFlags::SYMLINK_NOFOLLOW))
    }

    fn times(self) -> Timestamps {
        Timestamps {
            last_access: Timespec { tv_sec: 0, tv_nsec: UTIME_OMIT },
            last_modification: Timespec {
                tv_sec: self.seconds,
                tv_nsec: self.nanoseconds.min(MAX_NANOSECONDS).into(),
            },
        }
    }
}

/// File systems such as FAT refuse attributes that they cannot store, which is no reason to lose the content.
fn where_supported(result: Result<()>) -> Result<()> {
    match result {
        Err(Errno::PERM | Errno::NOTSUP | Errno::NOSYS) => Ok(()),
        result => result,
    }
}
