//! The host's file that holds what a guest has written to its disk.
#![allow(unsafe_code, reason = "signal and sync_file_range have no safe bindings")]

use std::fs::File;
use std::io;
use std::ops::Range;
use std::os::fd::AsRawFd;
use std::os::unix::fs::FileExt;
use std::path::Path;

use rustix::fs::{FallocateFlags, fallocate};
use thawbox_snapshot::Page;
use thawbox_store::IoContext;

use crate::arch::layout::PAGE_BYTES;
use crate::error::Error;
use crate::log;

/// A sparse file with no name. It is never synced, since it ends with the monitor.
pub struct Scratch(pub(super) File);

impl Scratch {
    pub fn create(folder: &Path) -> Result<Self, Error> {
        // A write past the limit on file sizes then fails, and does not kill the monitor.
        // SAFETY: ignoring a signal installs no handler.
        unsafe { libc::signal(libc::SIGXFSZ, libc::SIG_IGN) };
        Ok(Self(tempfile::tempfile_in(folder).io_context("create the disk in", folder)?))
    }

    /// Follow it with [`Self::check_writeback`] before the pages are used.
    pub fn read(&self, first: u64, pages: &mut [Page]) -> io::Result<()> {
        self.0.read_exact_at(pages.as_flattened_mut(), first * PAGE_BYTES)
    }

    pub fn write(&self, first: u64, pages: &[Page]) -> io::Result<()> {
        self.0.write_all_at(pages.as_flattened(), first * PAGE_BYTES)
    }

    /// Gives the space back if the host can. The pages must not be read until they are written again.
    pub fn release(&self, pages: Range<u64>) {
        let punch = FallocateFlags::PUNCH_HOLE | FallocateFlags::KEEP_SIZE;
        let bytes = (pages.end - pages.start) * PAGE_BYTES;
        if bytes > 0
            && let Err(error) = fallocate(&self.0, punch, pages.start * PAGE_BYTES, bytes)
        {
            log::warn(format_args!("cannot free discarded disk space on the host: {error}"));
        }
    }

    /// Fails, once, if a write that the host accepted has not reached its disk.
    ///
    /// Linux drops such a page from its cache, and later reads return older bytes without an error. It records
    /// the failure first, and reports it to whoever waits for writeback of any part of the file. Waiting for a
    /// part that does not exist costs no I/O.
    pub fn check_writeback(&self) -> io::Result<()> {
        const PAST_ANY_DISK: i64 = 1 << 62;
        // SAFETY: it takes no pointer.
        let result = unsafe {
            libc::sync_file_range(self.0.as_raw_fd(), PAST_ANY_DISK, 1, libc::SYNC_FILE_RANGE_WAIT_BEFORE)
        };
        if result == 0 { Ok(()) } else { Err(io::Error::last_os_error()) }
    }
}

/// Whether a write that failed with `error` can succeed once the host has more room for the file.
pub fn is_out_of_space(error: &io::Error) -> bool {
    matches!(error.raw_os_error(), Some(libc::ENOSPC | libc::EDQUOT | libc::EFBIG))
}
