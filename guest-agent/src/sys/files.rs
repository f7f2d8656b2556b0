//! Closing a file with its result.

use std::fs::File;
use std::io;
use std::os::fd::IntoRawFd;

use super::checked;

/// Unlike a drop, this reports a failure. It is when an S3 mount uploads.
pub fn close(file: File) -> io::Result<()> {
    // SAFETY: the descriptor is owned, and is not used again whatever the result.
    checked(unsafe { libc::close(file.into_raw_fd()) }).map(drop)
}
