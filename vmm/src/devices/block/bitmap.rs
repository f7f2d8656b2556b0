//! A set of a disk's pages, whose size no pattern of writes can inflate.

use std::ops::Range;

const BITS: u64 = u64::BITS as u64;

/// One bit a page, up to the highest that was ever set.
#[derive(Default)]
pub struct Bitmap(Vec<u64>);

impl Bitmap {
    pub fn contains(&self, page: u64) -> bool {
        self.0.get((page / BITS) as usize).is_some_and(|word| word >> (page % BITS) & 1 == 1)
    }

    pub fn set(&mut self, pages: Range<u64>, value: bool) {
        self.0.resize(self.0.len().max(pages.end.div_ceil(BITS) as usize), 0);
        for page in pages {
            let word = &mut self.0[(page / BITS) as usize];
            *word = *word & !(1 << (page % BITS)) | u64::from(value) << (page % BITS);
        }
    }

    pub fn count(&self) -> u64 {
        self.0.iter().map(|word| u64::from(word.count_ones())).sum()
    }

    /// The pages in the set, rising.
    pub fn iter(&self) -> impl Iterator<Item = u64> {
        let occupied = (0..).zip(&self.0).filter(|(_, word)| **word != 0);
        occupied.flat_map(|(index, _)| index * BITS..(index + 1) * BITS).filter(|page| self.contains(*page))
    }
}
