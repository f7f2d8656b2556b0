//! The latest bytes of a stream, addressed by their offset in it.

use std::collections::VecDeque;

/// How many bytes a ring keeps.
pub const CAPACITY: usize = 1 << 20;

/// It allocates only as it fills.
#[derive(Default)]
pub struct Ring {
    bytes: VecDeque<u8>,
    start: u64,
}

impl Ring {
    /// The offset of the oldest byte that is kept.
    pub fn start(&self) -> u64 {
        self.start
    }

    /// The offset that the next byte will have.
    pub fn end(&self) -> u64 {
        self.start + self.bytes.len() as u64
    }

    pub fn allocated(&self) -> usize {
        self.bytes.capacity()
    }

    /// Appends `new`, which is at most [`CAPACITY`] long, and drops the oldest bytes to make room.
    pub fn push(&mut self, new: &[u8]) {
        let excess = (self.bytes.len() + new.len()).saturating_sub(CAPACITY);
        self.bytes.drain(..excess);
        self.start += excess as u64;
        self.bytes.reserve_exact((self.bytes.len() + new.len()).next_power_of_two() - self.bytes.len());
        self.bytes.extend(new);
    }

    /// Up to `most` bytes from `offset` on, which is between the start and the end. Empty only at the end.
    pub fn read(&self, offset: u64, most: usize) -> &[u8] {
        let skip = (offset - self.start) as usize;
        let (front, back) = self.bytes.as_slices();
        let rest = if skip < front.len() { &front[skip..] } else { &back[skip - front.len()..] };
        &rest[..rest.len().min(most)]
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_little_output_takes_little_memory() {
        let mut ring = Ring::default();
        assert_eq!(ring.allocated(), 0);
        ring.push(b"hello");
        assert!(ring.allocated() < 64);
        assert_eq!((ring.read(1, 3), ring.read(5, 3)), (b"ell".as_slice(), b"".as_slice()));
    }

    #[test]
    fn the_latest_bytes_keep_their_offsets_and_the_ring_its_size() {
        let stream: Vec<u8> = (0..5 * CAPACITY / 2).map(|offset| (offset % 251) as u8).collect();
        let mut ring = Ring::default();
        for chunk in stream.chunks(60_001) {
            ring.push(chunk);
        }
        assert_eq!((ring.start(), ring.end()), ((stream.len() - CAPACITY) as u64, stream.len() as u64));
        assert_eq!(ring.allocated(), CAPACITY);

        let mut kept = Vec::new();
        while let piece @ [_, ..] = ring.read(ring.start() + kept.len() as u64, 7000) {
            kept.extend_from_slice(piece);
        }
        assert!(kept == stream[stream.len() - CAPACITY..]);
    }
}
