//! Moves bytes both ways between a TCP connection and a vsock one.

use std::net::TcpStream;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::sync::Arc;

use rustix::buffer::spare_capacity;
use rustix::io::retry_on_intr;
use rustix::net::{self, SendFlags, Shutdown};

use crate::threads;

const BUFFER: usize = 64 << 10;

/// Returns when the host has no more to say. The other direction has a thread of its own.
pub fn join(local: TcpStream, host: OwnedFd) {
    let _ = local.set_nodelay(true);
    let ends = Arc::new((local, host));
    let outward = ends.clone();
    if threads::start(move || copy(outward.0.as_fd(), outward.1.as_fd())).is_ok() {
        copy(ends.1.as_fd(), ends.0.as_fd());
    }
}

fn copy(from: BorrowedFd, to: BorrowedFd) {
    let mut buffer = Vec::with_capacity(BUFFER);
    let ending = 'copying: loop {
        buffer.clear();
        match retry_on_intr(|| rustix::io::read(from, spare_capacity(&mut buffer))) {
            Ok(0) => break Shutdown::Write,
            Ok(_) => {}
            // That ends the other direction's wait too.
            Err(_) => break Shutdown::Both,
        }
        let mut rest = &buffer[..];
        while !rest.is_empty() {
            // What the receiver has already said can still be read.
            let Ok(count) = retry_on_intr(|| net::send(to, rest, SendFlags::NOSIGNAL)) else {
                break 'copying Shutdown::Write;
            };
            rest = &rest[count..];
        }
    };
    let _ = net::shutdown(to, ending);
}
