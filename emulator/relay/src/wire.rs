//! The stream that carries the mux, which is never allowed to block the relay.

use std::collections::VecDeque;
use std::io::{self, IoSliceMut, Write};
use std::os::fd::OwnedFd;
use std::sync::{Arc, Mutex};

use rustix::event::epoll::EventFlags;
use rustix::io::Errno;

use super::{EpollWatch, WIRE, lock};

/// A virtio-serial port yields at most one buffer of this size for each element of a `readv`.
const PORT_BUFFER: usize = 4096;

pub(super) struct Wire {
    stream: OwnedFd,
    outbox: Outbox,
    watch: EpollWatch,
}

/// Collects the frames of one turn, so that they leave together. The channels' windows bound its size.
#[derive(Clone, Default)]
pub(super) struct Outbox(Arc<Mutex<VecDeque<u8>>>);

impl Wire {
    pub(super) fn new(stream: OwnedFd) -> io::Result<Self> {
        rustix::io::ioctl_fionbio(&stream, true)?;
        Ok(Self { stream, outbox: Outbox::default(), watch: EpollWatch::new(WIRE) })
    }

    pub(super) fn outbox(&self) -> Outbox {
        self.outbox.clone()
    }

    pub(super) fn read(&self, buffer: &mut [u8]) -> io::Result<usize> {
        let mut parts: Vec<_> = buffer.chunks_mut(PORT_BUFFER).map(IoSliceMut::new).collect();
        Ok(rustix::io::readv(&self.stream, &mut parts)?)
    }

    /// Sends what the stream has room for, and has `epoll` watch for whatever is needed next.
    pub(super) fn flush(&mut self, epoll: &OwnedFd) -> io::Result<()> {
        let mut unsent = lock(&self.outbox.0);
        let mut interest = EventFlags::IN;
        while !unsent.is_empty() {
            match rustix::io::write(&self.stream, unsent.as_slices().0) {
                Ok(length) => drop(unsent.drain(..length)),
                Err(Errno::AGAIN) => {
                    interest |= EventFlags::OUT;
                    break;
                }
                Err(error) => return Err(error.into()),
            }
        }
        self.watch.set(epoll, &self.stream, Some(interest))
    }
}

impl Write for Outbox {
    fn write(&mut self, data: &[u8]) -> io::Result<usize> {
        lock(&self.0).write(data)
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}
