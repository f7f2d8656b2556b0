//! A TCP socket's send queue.

use std::io;
use std::net::TcpStream;
use std::os::fd::AsRawFd;

use super::checked;

/// How many of the bytes that were written still wait for room in the peer's window.
pub fn unsent_bytes(socket: &TcpStream) -> io::Result<usize> {
    let mut count: libc::c_int = 0;
    // SAFETY: this ioctl writes one `int`.
    checked(unsafe { libc::ioctl(socket.as_raw_fd(), libc::SIOCOUTQNSD as libc::Ioctl, &raw mut count) })?;
    Ok(count as usize)
}
