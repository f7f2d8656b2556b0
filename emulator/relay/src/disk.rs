//! The disk that carries the link's bulk data.
//!
//! A virtio-serial port moves 4 KiB at a time, and the emulated CPU copies each byte. With direct I/O on a disk,
//! QEMU copies a whole batch at native speed. The disk is a file in the broker's memory, with a ring of slots
//! for each direction.

use std::fs::File;
use std::io;
use std::os::unix::fs::FileExt;

use super::Side;

pub(super) const SLOT_BYTES: usize = 1 << 20;
pub(super) const SLOTS: u32 = 16;
/// The size of the disk that [`crate::Relay::new`] takes.
pub const DISK_BYTES: u64 = 2 * SLOTS as u64 * SLOT_BYTES as u64;
/// What direct I/O needs of addresses and lengths.
const ALIGNMENT: usize = 4096;

/// The slots of one direction, and a buffer for one of them.
pub(super) struct Slots {
    disk: File,
    writer: Side,
    memory: Vec<u8>,
    /// How many have been written, or read, modulo 2^32.
    pub count: u32,
}

impl Slots {
    pub(super) fn new(disk: File, writer: Side) -> Self {
        Self { disk, writer, memory: vec![0; SLOT_BYTES + ALIGNMENT], count: 0 }
    }

    pub(super) fn buffer(&mut self) -> &mut [u8] {
        aligned(&mut self.memory, SLOT_BYTES)
    }

    /// Puts the first `length` bytes of the buffer in the next slot.
    pub(super) fn write(&mut self, length: usize) -> io::Result<()> {
        let offset = self.offset();
        self.disk.write_all_at(aligned(&mut self.memory, length), offset)?;
        self.count = self.count.wrapping_add(1);
        Ok(())
    }

    /// The first `length` bytes of the next slot.
    pub(super) fn read(&mut self, length: usize) -> io::Result<&[u8]> {
        if length > SLOT_BYTES {
            return Err(io::Error::new(
                io::ErrorKind::InvalidData,
                "the peer announced more than a slot holds",
            ));
        }
        let offset = self.offset();
        self.disk.read_exact_at(aligned(&mut self.memory, length), offset)?;
        self.count = self.count.wrapping_add(1);
        Ok(&self.buffer()[..length])
    }

    fn offset(&self) -> u64 {
        let first = if self.writer == Side::Parent { 0 } else { SLOTS };
        u64::from(first + self.count % SLOTS) * SLOT_BYTES as u64
    }
}

fn aligned(memory: &mut [u8], length: usize) -> &mut [u8] {
    let start = memory.as_ptr().align_offset(ALIGNMENT);
    &mut memory[start..][..length.next_multiple_of(ALIGNMENT)]
}
