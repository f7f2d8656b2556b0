//! A set of the pages of one block.

use std::ops::{BitAnd, BitOr, Not};

use thawbox_snapshot::{BLOCK_PAGES, Pages, block_pages};

const WORD: u64 = u64::BITS as u64;

#[derive(Clone, Copy, Default, PartialEq, Eq)]
pub(crate) struct Bitmap([u64; (BLOCK_PAGES / WORD) as usize]);

impl Bitmap {
    /// Those of `pages` that lie in `block`.
    pub fn of(pages: &Pages, block: u64) -> Self {
        let first = block_pages(block).start;
        let mut bitmap = Self::default();
        for run in pages.within(block_pages(block)) {
            let mut next = run.start - first;
            while next < run.end - first {
                let length = (WORD - next % WORD).min(run.end - first - next);
                bitmap.0[(next / WORD) as usize] |= (u64::MAX >> (WORD - length)) << (next % WORD);
                next += length;
            }
        }
        bitmap
    }

    pub fn count(self) -> u64 {
        self.0.iter().map(|word| u64::from(word.count_ones())).sum()
    }

    pub fn is_empty(self) -> bool {
        self == Self::default()
    }

    /// `page` counts from the start of the block.
    pub fn contains(&self, page: u64) -> bool {
        self.0[(page / WORD) as usize] >> (page % WORD) & 1 == 1
    }

    /// Its pages, rising, counted from the start of the block.
    pub fn pages(self) -> impl Iterator<Item = u64> {
        (0..BLOCK_PAGES).filter(move |page| self.contains(*page))
    }
}

impl BitOr for Bitmap {
    type Output = Self;

    fn bitor(self, other: Self) -> Self {
        Self(std::array::from_fn(|index| self.0[index] | other.0[index]))
    }
}

impl BitAnd for Bitmap {
    type Output = Self;

    fn bitand(self, other: Self) -> Self {
        Self(std::array::from_fn(|index| self.0[index] & other.0[index]))
    }
}

impl Not for Bitmap {
    type Output = Self;

    fn not(self) -> Self {
        Self(self.0.map(|word| !word))
    }
}
