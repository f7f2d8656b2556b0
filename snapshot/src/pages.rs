//! Pages, and sets of them.

use std::io;
use std::ops::Range;

use serde::{Deserialize, Serialize};

/// The size of a page of memory or disk, in bytes.
pub const PAGE: usize = 4096;
/// The pages in a block of 2 MiB, the size of a huge page. Guest memory is a whole number of blocks.
pub const BLOCK_PAGES: u64 = 512;

/// The content of one page.
pub type Page = [u8; PAGE];

/// Whether `page` holds only zeros.
pub fn is_zero(page: &Page) -> bool {
    page == &[0; PAGE]
}

/// The pages of the block with this number.
pub fn block_pages(block: u64) -> Range<u64> {
    block * BLOCK_PAGES..(block + 1) * BLOCK_PAGES
}

/// Cuts `run` into pieces of `length`. The last may be shorter.
pub fn pieces(run: Range<u64>, length: u64) -> impl Iterator<Item = Range<u64>> {
    run.clone().step_by(length as usize).map(move |start| start..run.end.min(start + length))
}

/// Receives, in rising order, the pages that differ from a parent snapshot.
pub trait ChangeSink {
    /// Page `number` now holds `content`.
    fn changed(&mut self, number: u64, content: &Page) -> io::Result<()>;
    /// These pages now hold only zeros.
    fn zeroed(&mut self, pages: Range<u64>) -> io::Result<()>;
}

/// A set of page numbers, held as rising runs that do not touch.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(from = "Vec<Range<u64>>")]
pub struct Pages(Vec<Range<u64>>);

impl Pages {
    /// Adds a run. It is fastest when runs are added in rising order.
    pub fn add(&mut self, mut run: Range<u64>) {
        if run.is_empty() {
            return;
        }
        let first = self.0.partition_point(|known| known.end < run.start);
        let end = self.0.partition_point(|known| known.start <= run.end);
        if first < end {
            run = run.start.min(self.0[first].start)..run.end.max(self.0[end - 1].end);
        }
        self.0.splice(first..end, [run]);
    }

    /// The runs, rising.
    pub fn runs(&self) -> impl Iterator<Item = Range<u64>> {
        self.0.iter().cloned()
    }

    /// The parts of the runs that lie within `range`, rising.
    pub fn within(&self, range: Range<u64>) -> impl Iterator<Item = Range<u64>> {
        let later = &self.0[self.0.partition_point(|run| run.end <= range.start)..];
        let overlapping = later.iter().take_while(move |run| run.start < range.end);
        overlapping.map(move |run| run.start.max(range.start)..run.end.min(range.end))
    }

    /// The pages that are in this set or in `other`.
    pub fn union(&self, other: &Self) -> Self {
        self.runs().chain(other.runs()).collect()
    }

    /// The pages that are in this set and not in `other`.
    pub fn without(&self, other: &Self) -> Self {
        let mut rest = Self::default();
        for mut run in self.runs() {
            for hole in other.within(run.clone()) {
                rest.add(run.start..hole.start);
                run.start = hole.end;
            }
            rest.add(run);
        }
        rest
    }

    /// The numbers of the blocks that hold any of the pages.
    pub fn blocks(&self) -> Self {
        self.runs().map(|run| run.start / BLOCK_PAGES..run.end.div_ceil(BLOCK_PAGES)).collect()
    }

    /// Whether `page` is in the set.
    pub fn contains(&self, page: u64) -> bool {
        self.0.get(self.0.partition_point(|run| run.end <= page)).is_some_and(|run| run.contains(&page))
    }

    /// How many pages the set holds.
    pub fn count(&self) -> u64 {
        self.runs().map(|run| run.end - run.start).sum()
    }

    /// One past the highest page, or zero.
    pub fn end(&self) -> u64 {
        self.0.last().map_or(0, |run| run.end)
    }
}

impl FromIterator<Range<u64>> for Pages {
    fn from_iter<I: IntoIterator<Item = Range<u64>>>(runs: I) -> Self {
        Vec::from_iter(runs).into()
    }
}

impl From<Vec<Range<u64>>> for Pages {
    fn from(mut runs: Vec<Range<u64>>) -> Self {
        runs.retain(|run| !run.is_empty());
        runs.sort_by_key(|run| run.start);
        runs.dedup_by(|next, kept| {
            let joins = next.start <= kept.end;
            if joins {
                kept.end = kept.end.max(next.end);
            }
            joins
        });
        Self(runs)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn runs_that_touch_or_overlap_are_joined_in_any_order() {
        let runs = [8..9, 0..2, 4..6, 5..5, 2..3, 5..8, 20..21];
        let mut added = Pages::default();
        for run in runs.iter().cloned() {
            added.add(run);
        }
        assert_eq!(added.runs().collect::<Vec<_>>(), [0..3, 4..9, 20..21]);
        assert_eq!(added, runs.into_iter().collect());
        assert_eq!((added.count(), added.end()), (9, 21));
        assert!(added.contains(2) && !added.contains(3) && added.contains(20) && !added.contains(21));
    }

    #[test]
    fn sets_are_cut_and_subtracted_at_the_edges_of_their_runs() {
        let pages = Pages::from_iter([0..4, 6..10, 511..513]);
        assert_eq!(Vec::from_iter(pages.within(3..7)), [3..4, 6..7]);
        assert_eq!(pages.within(4..6).count(), 0);
        assert_eq!(
            pages.without(&Pages::from_iter([1..2, 3..7, 9..600])),
            Pages::from_iter([0..1, 2..3, 7..9])
        );
        assert_eq!(pages.blocks().count(), 2);
    }
}
