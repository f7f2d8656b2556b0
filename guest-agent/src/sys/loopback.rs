//! The loopback interface.

use std::io;
use std::os::fd::AsRawFd;

use rustix::net::{self, AddressFamily, SocketFlags, SocketType};

use super::checked;
use crate::failure::Context;

/// Brings `lo` up, upon which the kernel gives it its addresses.
pub fn bring_up_loopback() -> io::Result<()> {
    let socket = net::socket_with(AddressFamily::INET, SocketType::DGRAM, SocketFlags::CLOEXEC, None)
        .cannot("open an IPv4 socket")?;
    // SAFETY: `ifreq` is plain data, for which all zeros are valid.
    let mut request: libc::ifreq = unsafe { std::mem::zeroed() };
    request.ifr_name[..2].copy_from_slice(&b"lo".map(|byte| byte as libc::c_char));
    request.ifr_ifru.ifru_flags = libc::IFF_UP as libc::c_short;
    // SAFETY: this ioctl reads one `ifreq`.
    checked(unsafe { libc::ioctl(socket.as_raw_fd(), libc::SIOCSIFFLAGS, &request) })
        .cannot("bring up the loopback interface")?;
    Ok(())
}
