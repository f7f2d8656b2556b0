//! The kernel's random number generator.

use std::io;
use std::os::fd::{AsRawFd, BorrowedFd};

use super::checked;

const RNDADDENTROPY: libc::Ioctl = 0x4008_5203;
const RNDRESEEDCRNG: libc::Ioctl = 0x5207;

/// The kernel's `rand_pool_info`.
#[repr(C)]
struct Entropy {
    bits: libc::c_int,
    bytes: libc::c_int,
    data: [u8; 32],
}

/// Makes all later random numbers depend on `seed`. `device` is `/dev/urandom`.
pub fn reseed(device: BorrowedFd, seed: [u8; 32]) -> io::Result<()> {
    let entropy = Entropy { bits: 256, bytes: 32, data: seed };
    // SAFETY: this ioctl reads the two counts and then `bytes` bytes.
    checked(unsafe { libc::ioctl(device.as_raw_fd(), RNDADDENTROPY, &entropy) })?;
    // SAFETY: this ioctl ignores its argument.
    checked(unsafe { libc::ioctl(device.as_raw_fd(), RNDRESEEDCRNG, 0) }).map(drop)
}
