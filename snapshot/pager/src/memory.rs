//! A guest's memory, in blocks of 2 MiB. One that has not been loaded from a snapshot is *blank*: plain zeros, in a
//! huge page where the host has them.

use std::collections::BTreeMap;
use std::ops::Range;
use std::sync::{Arc, LazyLock, Mutex, MutexGuard};

use thawbox_protocol::lock;
use thawbox_protocol::monitor::{BlockPlan, Tracing};
use thawbox_snapshot::{BLOCK_PAGES, ChangeSink, PAGE, Pages};

use crate::dirty::{DirtyTracker, SECRET};
use crate::{Error, Mapping, Pager};

/// A guest's memory, as one range of pages from zero. Clones refer to the same memory.
#[derive(Clone)]
pub struct Memory {
    pub(crate) mapping: Arc<Mapping>,
    pub(crate) pager: Option<Pager>,
    state: Arc<Mutex<State>>,
}

/// Whoever replaces a block of a running guest holds its lock, and touches no missing block meanwhile.
#[derive(Default)]
pub(crate) struct State {
    /// The blocks that have yet to be loaded.
    pub missing: BTreeMap<u64, BlockPlan>,
    pub tracker: DirtyTracker,
    pub faults: u64,
}

impl Memory {
    /// Memory that holds only zeros. Without a `pager`, nothing is loaded lazily, and a save reads every private page.
    pub fn blank(bytes: u64, pager: Option<Pager>) -> Result<Self, Error> {
        // The seccomp filters would not allow it later.
        LazyLock::force(&SECRET);
        let mapping = Mapping::new(bytes / PAGE as u64)?;
        mapping.use_huge_pages(0..mapping.pages(), true);
        Ok(Self { mapping: Arc::new(mapping), pager, state: Arc::default() })
    }

    /// The address range.
    pub fn mapping(&self) -> &Mapping {
        &self.mapping
    }

    /// How many faults the pager has served.
    pub fn faults(&self) -> u64 {
        self.state().faults
    }

    /// Returns to the host the whole blocks within `pages`, which then read as zeros.
    pub fn discard(&self, pages: Range<u64>) -> Result<(), Error> {
        let end = pages.end.min(self.mapping.pages());
        let pages = pages.start.min(end).next_multiple_of(BLOCK_PAGES)..end - end % BLOCK_PAGES;
        if !pages.is_empty() {
            let mut state = self.state();
            self.mapping.reset(pages.clone())?;
            self.mapping.use_huge_pages(pages.clone(), true);
            for block in pages.start / BLOCK_PAGES..pages.end / BLOCK_PAGES {
                state.missing.remove(&block);
            }
            state.tracker.freed.add(pages);
        }
        Ok(())
    }

    /// Tells `sink` how the memory differs from the last save that was committed, or else from how it started.
    ///
    /// # Safety
    /// The guest and its devices must be paused.
    #[expect(unsafe_code, reason = "reads guest memory in place")]
    pub unsafe fn save(&self, sink: &mut impl ChangeSink) -> Result<(), Error> {
        // SAFETY: the caller has promised, and the lock keeps the loader away.
        unsafe { self.state().tracker.save(&self.mapping, self.pager.as_ref(), sink) }
    }

    /// Makes the last save the parent of the next.
    pub fn commit_save(&self) {
        self.state().tracker.commit();
    }

    /// Makes [`Mapping::touched`] as exact for `pages`, which must not be missing, as `tracing` asks.
    pub(crate) fn trace(&self, pages: Range<u64>, tracing: &Tracing) {
        let traced = match tracing {
            Tracing::Off => return,
            Tracing::Blocks(blocks) => {
                blocks.iter().map(|run| run.start * BLOCK_PAGES..run.end * BLOCK_PAGES).collect()
            }
            Tracing::Exact => {
                self.mapping.use_huge_pages(pages.clone(), false);
                Pages::from_iter(Some(pages.clone()))
            }
        };
        if let Some(pager) = &self.pager {
            for run in traced.within(pages) {
                pager.watch(&self.mapping, run);
            }
        }
    }

    pub(crate) fn state(&self) -> MutexGuard<'_, State> {
        lock(&self.state)
    }
}
