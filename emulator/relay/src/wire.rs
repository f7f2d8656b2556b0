//! The stream that carries the mux, which is never allowed to block the relay.
//!
//! The mux's bytes travel in batches. Each has a header of two little-endian `u32`s: its length, and how many
//! of the [disk](super::disk)'s slots its sender has read. The bytes follow, unless the length has [`ON_DISK`].

use std::collections::VecDeque;
use std::fs::File;
use std::io::{self, IoSliceMut, Write};
use std::mem;
use std::os::fd::OwnedFd;
use std::sync::{Arc, Mutex};

use rustix::event::epoll::EventFlags;
use rustix::io::Errno;
use thawbox_protocol::mux::Mux;

use super::disk::{SLOT_BYTES, SLOTS, Slots};
use super::{EpollWatch, Side, WIRE, lock};

/// A virtio-serial port yields at most one buffer of this size for each element of a `readv`.
const PORT_BUFFER: usize = 4096;
const HEADER: usize = 8;
/// The batch is in the next slot.
pub(super) const ON_DISK: u32 = 1 << 31;
/// From this size, a batch is cheaper on the disk.
const BULK: usize = 48 << 10;

pub(super) struct Wire {
    stream: OwnedFd,
    outbox: Outbox,
    watch: EpollWatch,
    inbound: Slots,
    /// The part of the next header that has arrived.
    header: Vec<u8>,
    /// How many bytes of a batch are still to come on the stream.
    due: usize,
}

/// Collects frames, so that they leave together. The channels' windows bound its size.
#[derive(Clone)]
pub(super) struct Outbox(Arc<Mutex<Output>>);

struct Output {
    slots: Slots,
    /// The length of the batch that is being collected in the slots' buffer, and its length at the last flush.
    collected: usize,
    last_seen: usize,
    /// How many slots this end has read, and how many the peer has.
    read_here: u32,
    read_by_peer: u32,
    unsent: VecDeque<u8>,
}

impl Wire {
    pub(super) fn new(side: Side, stream: OwnedFd, disk: File) -> io::Result<Self> {
        rustix::io::ioctl_fionbio(&stream, true)?;
        let peer = if side == Side::Parent { Side::Child } else { Side::Parent };
        let output = Output {
            slots: Slots::new(disk.try_clone()?, side),
            collected: 0,
            last_seen: 0,
            read_here: 0,
            read_by_peer: 0,
            unsent: VecDeque::new(),
        };
        Ok(Self {
            stream,
            outbox: Outbox(Arc::new(Mutex::new(output))),
            watch: EpollWatch::new(WIRE),
            inbound: Slots::new(disk, peer),
            header: Vec::new(),
            due: 0,
        })
    }

    pub(super) fn outbox(&self) -> Outbox {
        self.outbox.clone()
    }

    /// Feeds `mux` what has arrived. Returns whether the stream goes on.
    pub(super) fn receive(&mut self, mux: &Mux, buffer: &mut [u8]) -> io::Result<bool> {
        let mut parts: Vec<_> = buffer.chunks_mut(PORT_BUFFER).take(16).map(IoSliceMut::new).collect();
        let mut rest = match rustix::io::readv(&self.stream, &mut parts) {
            Ok(0) => return Ok(false),
            Err(Errno::AGAIN | Errno::INTR) => return Ok(true),
            length => &buffer[..length?],
        };
        while !rest.is_empty() {
            let wanted = if self.due > 0 { self.due } else { HEADER - self.header.len() };
            let (part, after) = rest.split_at(wanted.min(rest.len()));
            rest = after;
            if self.due > 0 {
                self.due -= part.len();
                mux.feed(part)?;
                continue;
            }
            self.header.extend_from_slice(part);
            if let ([length, read_by_peer], _) = self.header.as_chunks() {
                let [length, read_by_peer] = [*length, *read_by_peer].map(u32::from_le_bytes);
                self.header.clear();
                self.begin_batch(mux, length, read_by_peer)?;
            }
        }
        Ok(true)
    }

    fn begin_batch(&mut self, mux: &Mux, length: u32, read_by_peer: u32) -> io::Result<()> {
        if length & ON_DISK == 0 {
            self.due = length as usize;
        } else {
            mux.feed(self.inbound.read((length & !ON_DISK) as usize)?)?;
        }
        let mut output = lock(&self.outbox.0);
        output.read_here = self.inbound.count;
        output.read_by_peer = read_by_peer;
        Ok(())
    }

    /// Sends what the stream has room for, and has `epoll` watch for whatever is needed next. A batch that is
    /// still growing fast is held back, and the result is then `true`: the caller must soon call again.
    pub(super) fn flush(&mut self, epoll: &OwnedFd) -> io::Result<bool> {
        let output = &mut *lock(&self.outbox.0);
        let is_growing = output.collected >= mem::replace(&mut output.last_seen, output.collected) + BULK;
        if !is_growing {
            output.end_batch();
        }
        let mut interest = EventFlags::IN;
        while !output.unsent.is_empty() {
            match rustix::io::write(&self.stream, output.unsent.as_slices().0) {
                Ok(length) => drop(output.unsent.drain(..length)),
                Err(Errno::AGAIN) => {
                    interest |= EventFlags::OUT;
                    break;
                }
                Err(error) => return Err(error.into()),
            }
        }
        self.watch.set(epoll, &self.stream, Some(interest)).map(|()| is_growing)
    }
}

impl Output {
    /// Without a free slot the batch goes on the stream, so nothing ever waits for one.
    fn end_batch(&mut self) {
        self.last_seen = 0;
        let length @ 1.. = mem::take(&mut self.collected) else { return };
        let has_slot = self.slots.count.wrapping_sub(self.read_by_peer) < SLOTS;
        let is_on_disk = length >= BULK && has_slot && self.slots.write(length).is_ok();
        let header = [length as u32 | if is_on_disk { ON_DISK } else { 0 }, self.read_here];
        self.unsent.extend(header.map(u32::to_le_bytes).as_flattened());
        if !is_on_disk {
            self.unsent.extend(&self.slots.buffer()[..length]);
        }
    }
}

impl Write for Outbox {
    fn write(&mut self, data: &[u8]) -> io::Result<usize> {
        let output = &mut *lock(&self.0);
        if output.collected == SLOT_BYTES {
            output.end_batch();
        }
        let length = (&mut output.slots.buffer()[output.collected..]).write(data)?;
        output.collected += length;
        Ok(length)
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}
