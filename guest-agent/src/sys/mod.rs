//! Safe wrappers for what rustix does not offer.
#![allow(unsafe_code, reason = "these system calls have no safe binding")]

pub mod clock;
pub mod files;
pub mod interfaces;
pub mod memory;
pub mod namespaces;
pub mod random;
pub mod scheduling;
pub mod signals;
pub mod spawn;
pub mod tcp;
pub mod vsock;

use std::io;

/// The result of a C function that returns -1 and sets `errno` when it fails.
fn checked(result: libc::c_int) -> io::Result<libc::c_int> {
    if result == -1 { Err(io::Error::last_os_error()) } else { Ok(result) }
}
