//! How process 1 passes descriptors to the server: a mount's FUSE device and control socket, or a request's socket.

use std::io::{self, IoSlice, IoSliceMut};
use std::mem::MaybeUninit;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};

use rustix::io::retry_on_intr;
use rustix::net::{
    self, RecvAncillaryBuffer, RecvAncillaryMessage, RecvFlags, SendAncillaryBuffer, SendAncillaryMessage,
    SendFlags,
};

const SPACE: usize = rustix::cmsg_space!(ScmRights(2));

pub fn send(socket: impl AsFd, descriptors: &[BorrowedFd]) -> io::Result<()> {
    let mut space = [MaybeUninit::uninit(); SPACE];
    let mut rights = SendAncillaryBuffer::new(&mut space);
    rights.push(SendAncillaryMessage::ScmRights(descriptors));
    net::sendmsg(socket, &[IoSlice::new(&[0])], &mut rights, SendFlags::NOSIGNAL)?;
    Ok(())
}

/// Waits for the next descriptors. There are none if the server has no room for more.
pub fn receive<const COUNT: usize>(socket: impl AsFd) -> io::Result<Option<[OwnedFd; COUNT]>> {
    let mut space = [MaybeUninit::uninit(); SPACE];
    let mut rights = RecvAncillaryBuffer::new(&mut space);
    let read = || net::recvmsg(&socket, &mut [IoSliceMut::new(&mut [0])], &mut rights, RecvFlags::empty());
    if retry_on_intr(read)?.bytes == 0 {
        return Err(io::ErrorKind::UnexpectedEof.into());
    }
    Ok(match rights.drain().next() {
        Some(RecvAncillaryMessage::ScmRights(descriptors)) => Vec::from_iter(descriptors).try_into().ok(),
        _ => None,
    })
}
