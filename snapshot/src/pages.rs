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
}
