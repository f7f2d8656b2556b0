//! A fuzzer's bytes, read as a series of choices.

use arbitrary::{Arbitrary, Unstructured};
use serde::Serialize;
use thawbox_protocol::message;

/// Text that would act on a terminal if it were shown as it is.
const ESCAPES: [&str; 8] = ["text", " ", "\n", "\r", "\x1b[2J", "\u{9b}", "\0", "é"];

/// A series of choices. Once its bytes have run out, each choice is the first, or the harmless one.
pub struct Input<'a>(Unstructured<'a>);

impl<'a> Input<'a> {
    /// The choices that `data` stands for.
    pub fn new(data: &'a [u8]) -> Self {
        Self(Unstructured::new(data))
    }

    /// Calls `step` until the bytes run out, but at most `limit` times.
    pub fn repeat(&mut self, limit: usize, mut step: impl FnMut(&mut Self)) {
        for _ in 0..limit {
            if self.0.is_empty() {
                return;
            }
            step(self);
        }
    }

    /// Up to `limit` of what `make` makes.
    pub fn several<T>(&mut self, limit: u64, mut make: impl FnMut(&mut Self) -> T) -> Vec<T> {
        (0..self.below(limit + 1)).map(|_| make(self)).collect()
    }

    /// Any value of a plain type.
    pub fn any<T: Arbitrary<'a> + Default>(&mut self) -> T {
        self.0.arbitrary().unwrap_or_default()
    }

    /// A number that is less than `limit`.
    pub fn below(&mut self, limit: u64) -> u64 {
        self.0.int_in_range(0..=limit - 1).unwrap_or(0)
    }

    /// True for one choice in `count`.
    pub fn one_in(&mut self, count: u64) -> bool {
        self.below(count) == count - 1
    }

    /// One of `choices`.
    pub fn pick<T: Clone>(&mut self, choices: &[T]) -> T {
        choices[self.below(choices.len() as u64) as usize].clone()
    }

    /// A number at or just below a power of two, where arithmetic goes wrong.
    pub fn edge(&mut self) -> u64 {
        let power = self.pick(&[0, 8, 12, 16, 20, 31, 32, 52, 55, 63, 64, 64]);
        1_u64.checked_shl(power).unwrap_or(0).wrapping_sub(self.pick(&[0, 1, 1, 2, 8, 4096]))
    }

    /// Mostly `usual`, and now and then an edge or any number at all.
    pub fn mostly(&mut self, usual: u64) -> u64 {
        match self.below(16) {
            14 => self.edge(),
            15 => self.any(),
            _ => usual,
        }
    }

    /// [`Self::mostly`] a number that is less than `limit`.
    pub fn mostly_below(&mut self, limit: u64) -> u64 {
        let usual = self.below(limit);
        self.mostly(usual)
    }

    /// Up to `limit` bytes.
    pub fn bytes(&mut self, limit: u64) -> Vec<u8> {
        self.several(limit, Self::any)
    }

    /// Up to `limit` of `words`, end to end.
    pub fn text(&mut self, limit: u64, words: &[&str]) -> String {
        self.several(limit, |input| input.pick(words)).concat()
    }

    /// Text with control characters in it.
    pub fn nasty_text(&mut self) -> String {
        self.text(6, &ESCAPES)
    }

    /// Makes a few edits, which may cancel out.
    pub fn damage(&mut self, bytes: &mut Vec<u8>) {
        for _ in 0..=self.below(3) {
            let place = self.below(bytes.len() as u64 + 1) as usize;
            let one = place..bytes.len().min(place + 1);
            match self.below(8) {
                0 => bytes.truncate(place),
                1 => drop(bytes.splice(one, self.bytes(8))),
                2 | 3 => drop(bytes.splice(one, postcard::to_stdvec(&self.edge()).unwrap())),
                4 | 5 => bytes[one].fill(self.below(20) as u8),
                _ => bytes[one].fill(self.any()),
            }
        }
    }

    /// As [`Self::damage`], but leaves no slash, so that not even a broken reader can be sent to a real path.
    pub fn damage_names(&mut self, bytes: &mut Vec<u8>) {
        self.damage(bytes);
        for byte in bytes.iter_mut().filter(|byte| **byte == b'/') {
            *byte = b'_';
        }
    }

    /// A framed message, of which now and then the body or the length is damaged.
    pub fn message(&mut self, content: &impl Serialize) -> Vec<u8> {
        let mut bytes = message::encode(content).unwrap();
        if self.one_in(24) {
            let mut body = bytes.split_off(size_of::<u32>());
            self.damage_names(&mut body);
            bytes = [&(self.mostly(body.len() as u64) as u32).to_le_bytes()[..], &body].concat();
        }
        bytes
    }
}
