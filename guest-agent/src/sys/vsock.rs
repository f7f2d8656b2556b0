//! Stream sockets between the guest and its host.

use std::io;
use std::os::fd::{AsRawFd, BorrowedFd, FromRawFd, OwnedFd};

use rustix::net::{self, AddressFamily, SocketFlags, SocketType};

use super::checked;

const ADDRESS_BYTES: libc::socklen_t = size_of::<libc::sockaddr_vm>() as libc::socklen_t;
const BACKLOG: i32 = 1024;
/// From `linux/vm_sockets.h`.
const SO_VM_SOCKETS_BUFFER_SIZE: libc::c_int = 0;
const SO_VM_SOCKETS_BUFFER_MAX_SIZE: libc::c_int = 2;

/// A listening socket that does not block.
pub fn listen(port: u32) -> io::Result<OwnedFd> {
    let socket = socket(SocketFlags::NONBLOCK)?;
    let address = address(libc::VMADDR_CID_ANY, port);
    // SAFETY: the pointer and the length describe `address`.
    checked(unsafe { libc::bind(socket.as_raw_fd(), (&raw const address).cast(), ADDRESS_BYTES) })?;
    net::listen(&socket, BACKLOG)?;
    Ok(socket)
}

/// Takes a waiting connection. One that does not come from the host is closed, and is an error.
pub fn accept_from_host(listener: BorrowedFd) -> io::Result<OwnedFd> {
    let mut peer = address(libc::VMADDR_CID_ANY, 0);
    let mut length = ADDRESS_BYTES;
    // SAFETY: the pointer and the length describe `peer`, and the new descriptor has no other owner.
    let connection = unsafe {
        let fd = libc::accept4(listener.as_raw_fd(), (&raw mut peer).cast(), &mut length, libc::SOCK_CLOEXEC);
        OwnedFd::from_raw_fd(checked(fd)?)
    };
    if peer.svm_cid == libc::VMADDR_CID_HOST {
        Ok(connection)
    } else {
        Err(io::ErrorKind::PermissionDenied.into())
    }
}

/// Sets how many bytes can be on their way in each direction. The default is 256 KiB.
pub fn set_buffer_size(socket: BorrowedFd, bytes: u64) -> io::Result<()> {
    for option in [SO_VM_SOCKETS_BUFFER_MAX_SIZE, SO_VM_SOCKETS_BUFFER_SIZE] {
        let value = (&raw const bytes).cast();
        let length = size_of_val(&bytes) as libc::socklen_t;
        // SAFETY: the pointer and the length describe `bytes`.
        checked(unsafe { libc::setsockopt(socket.as_raw_fd(), libc::AF_VSOCK, option, value, length) })?;
    }
    Ok(())
}

pub fn connect_to_host(port: u32) -> io::Result<OwnedFd> {
    let socket = socket(SocketFlags::empty())?;
    let address = address(libc::VMADDR_CID_HOST, port);
    // SAFETY: the pointer and the length describe `address`.
    checked(unsafe { libc::connect(socket.as_raw_fd(), (&raw const address).cast(), ADDRESS_BYTES) })?;
    Ok(socket)
}

fn socket(flags: SocketFlags) -> io::Result<OwnedFd> {
    Ok(net::socket_with(AddressFamily::VSOCK, SocketType::STREAM, flags | SocketFlags::CLOEXEC, None)?)
}

fn address(cid: u32, port: u32) -> libc::sockaddr_vm {
    let svm_family = libc::AF_VSOCK as libc::sa_family_t;
    libc::sockaddr_vm { svm_family, svm_reserved1: 0, svm_port: port, svm_cid: cid, svm_zero: [0; 4] }
}
