//! AES-256-GCM in segments, so that any part of an object can be read and authenticated without the rest.
//!
//! A segment's nonce is its number and whether it is the last, so none can be moved, and no end cut off.
//! Each key must encrypt only one content.

use std::io::{self, Read};
use std::ops::Range;

use aws_lc_rs::aead::{AES_256_GCM, Aad, LessSafeKey, NONCE_LEN, Nonce, UnboundKey};

const SEGMENT: u64 = 64 << 10;
const TAG: u64 = 16;

pub struct Cipher(LessSafeKey);

/// The length of what `size` bytes are encrypted to. Even no bytes make a segment.
pub fn encrypted_size(size: u64) -> u64 {
    size + segments(size) * TAG
}

/// The reverse.
pub fn plain_size(encrypted: u64) -> u64 {
    encrypted.saturating_sub(encrypted.div_ceil(SEGMENT + TAG) * TAG)
}

/// The encrypted bytes that are needed for `range` of a content of `size`.
pub fn encrypted_range(range: &Range<u64>, size: u64) -> Range<u64> {
    range.start / SEGMENT * (SEGMENT + TAG)..encrypted_size(size).min(segments(range.end) * (SEGMENT + TAG))
}

fn segments(size: u64) -> u64 {
    size.div_ceil(SEGMENT).max(1)
}

fn nonce(number: u64, size: u64) -> Nonce {
    let mut nonce = [0; NONCE_LEN];
    nonce[..8].copy_from_slice(&number.to_le_bytes());
    nonce[8] = (number + 1 == segments(size)).into();
    Nonce::assume_unique_for_key(nonce)
}

impl Cipher {
    pub fn new(key: [u8; 32]) -> Self {
        Self(LessSafeKey::new(UnboundKey::new(&AES_256_GCM, &key).expect("the key has the right length")))
    }

    pub fn encrypt(&self, content: &[u8]) -> Vec<u8> {
        let mut encrypted = Vec::new();
        self.encrypting(content, content.len() as u64).read_to_end(&mut encrypted).expect("it is in memory");
        encrypted
    }

    /// Encrypts the next `size` bytes of `source` as they are read.
    pub fn encrypting<R: Read>(&self, source: R, size: u64) -> Encrypting<'_, R> {
        Encrypting { cipher: self, source, size, next: 0, segment: io::Cursor::default() }
    }

    /// `range` of a content of `size`, from its [`encrypted_range`]. `None` if that has been changed.
    pub fn decrypt(&self, mut encrypted: Vec<u8>, range: Range<u64>, size: u64) -> Option<Vec<u8>> {
        let mut content = Vec::with_capacity(encrypted.len());
        for (number, segment) in (range.start / SEGMENT..).zip(encrypted.chunks_mut((SEGMENT + TAG) as usize))
        {
            content.extend_from_slice(self.0.open_in_place(nonce(number, size), Aad::empty(), segment).ok()?);
        }
        let start = (range.start % SEGMENT) as usize;
        let wanted = content.get(start..start + (range.end - range.start) as usize);
        wanted.filter(|_| !encrypted.is_empty()).map(<[u8]>::to_vec)
    }

    pub fn decrypt_whole(&self, encrypted: Vec<u8>) -> Option<Vec<u8>> {
        let size = plain_size(encrypted.len() as u64);
        self.decrypt(encrypted, 0..size, size)
    }
}

pub struct Encrypting<'a, R> {
    cipher: &'a Cipher,
    source: R,
    size: u64,
    /// The number of the segment after `segment`.
    next: u64,
    segment: io::Cursor<Vec<u8>>,
}

impl<R: Read> Read for Encrypting<'_, R> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        if self.segment.position() == self.segment.get_ref().len() as u64 && self.next < segments(self.size) {
            self.segment.set_position(0);
            let segment = self.segment.get_mut();
            segment.resize(SEGMENT.min(self.size - self.next * SEGMENT) as usize, 0);
            self.source.read_exact(segment)?;
            let sealed =
                self.cipher.0.seal_in_place_append_tag(nonce(self.next, self.size), Aad::empty(), segment);
            sealed.map_err(io::Error::other)?;
            self.next += 1;
        }
        self.segment.read(buffer)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn content(size: u64) -> Vec<u8> {
        (0..size).map(|offset| (offset % 251) as u8).collect()
    }

    #[test]
    fn any_range_of_any_size_comes_back() {
        let cipher = Cipher::new([7; 32]);
        for size in [0, 1, SEGMENT - 1, SEGMENT, SEGMENT + 1, 3 * SEGMENT] {
            let content = content(size);
            let encrypted = cipher.encrypt(&content);
            assert_eq!(
                (encrypted.len() as u64, plain_size(encrypted.len() as u64)),
                (encrypted_size(size), size)
            );
            assert!(cipher.decrypt_whole(encrypted.clone()).unwrap() == content);
            let edges = [0, 1, SEGMENT - 1, SEGMENT, SEGMENT + 1, 2 * SEGMENT, size];
            let ranges = edges.iter().flat_map(|start| edges.map(|end| *start..end));
            for range in ranges.filter(|range| !range.is_empty() && range.end <= size) {
                let Range { start, end } = encrypted_range(&range, size);
                let part =
                    cipher.decrypt(encrypted[start as usize..end as usize].into(), range.clone(), size);
                assert!(
                    part.unwrap() == content[range.start as usize..range.end as usize],
                    "{range:?} of {size}"
                );
            }
        }
    }

    #[test]
    fn nothing_that_is_changed_moved_or_cut_short_is_accepted() {
        const STEP: usize = (SEGMENT + TAG) as usize;
        let cipher = Cipher::new([7; 32]);
        let whole = cipher.encrypt(&content(3 * SEGMENT));
        let mut changed = whole.clone();
        changed[STEP + 5] ^= 1;
        let swapped = [&whole[STEP..2 * STEP], &whole[..STEP], &whole[2 * STEP..]].concat();
        for wrong in [changed, swapped, whole[..2 * STEP].into(), whole[..TAG as usize].into(), Vec::new()] {
            assert!(cipher.decrypt_whole(wrong).is_none());
        }
        assert!(Cipher::new([8; 32]).decrypt_whole(whole).is_none());
    }
}
