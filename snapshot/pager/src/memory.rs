//! A guest's memory: where its pages come from, and which of them it has changed.
//!
//! Memory is laid out in blocks of 2 MiB, each of which is one of:
//! - *staged*: a private mapping of the file that clones share;
//! - *paged*: missing until touched, when the pager reads, verifies and copies the page;
//! - *blank*: plain zeros, in huge pages where the host has them.
//!
//! Changes are found without KVM's dirty log, which slows the guest and misses the devices' writes. Only a
//! page that is private to this process can have changed, and a fingerprint tells whether it has.

use std::collections::BTreeMap;
use std::ops::Range;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use thawbox_snapshot::{BLOCK_PAGES, ChangeSink, LayerStack, PAGE, Page, Pages, is_zero};
use xxhash_rust::xxh3::xxh3_64;

use crate::mapping::Residence;
use crate::{Error, Fault, Mapping, Pager, StagedFile};

/// A group of pages in which this many have faulted is in heavy use, and the rest of it is served at once.
const FAULTS_BEFORE_GROUP: u8 = 3;
const GROUP_PAGES: u64 = 16;

/// A guest's memory, as one range of pages from zero.
pub struct Memory {
    mapping: Arc<Mapping>,
    tracker: Arc<Mutex<DirtyTracker>>,
}

/// What loads the pages that are not staged.
pub struct PageSource {
    /// Catches the faults.
    pub pager: Pager,
    /// The snapshot's memory.
    pub layers: LayerStack,
    /// Ends the process if a page cannot be loaded: see [`Pager::start`].
    pub fail: fn(Error) -> !,
}

/// The pages that a guest has touched.
#[derive(Default)]
pub struct Touched {
    /// Those that it has only read.
    pub read: Pages,
    /// Those that it has changed.
    pub written: Pages,
}

/// What is known of the parent snapshot, so that a save can leave out the pages that have not changed.
struct DirtyTracker {
    /// For each block, whether its pages that are not private are zeros, rather than the parent's.
    blank: Vec<bool>,
    /// The parent's content of private pages, where it is known.
    fingerprints: BTreeMap<u64, u64>,
    /// What the last save found, to apply if it is committed.
    uncommitted: SavedPages,
    faults: u64,
}

#[derive(Default)]
struct SavedPages {
    changed: Vec<(u64, u64)>,
    zeroed: Pages,
}

impl Memory {
    /// Memory that holds only zeros.
    pub fn blank(bytes: u64) -> Result<Self, Error> {
        let memory = Self::new(bytes)?;
        memory.mapping.use_huge_pages(0..memory.mapping.pages(), true);
        Ok(memory)
    }

    fn new(bytes: u64) -> Result<Self, Error> {
        let pages = bytes / PAGE as u64;
        let blank = vec![true; pages.div_ceil(BLOCK_PAGES) as usize];
        let tracker = DirtyTracker {
            blank,
            fingerprints: BTreeMap::new(),
            uncommitted: SavedPages::default(),
            faults: 0,
        };
        Ok(Self { mapping: Arc::new(Mapping::new(pages)?), tracker: Arc::new(Mutex::new(tracker)) })
    }

    /// Memory that holds a staged snapshot. Unless all of it was staged, it needs a `source`.
    pub fn restore(bytes: u64, staged: &StagedFile, source: Option<PageSource>) -> Result<Self, Error> {
        let memory = Self::blank(bytes)?;
        for run in staged.plan.staged.runs() {
            memory.mapping.map_file(run.clone(), &staged.file, true)?;
            memory.tracker().set_blank(run, false);
        }
        match source {
            Some(source) => memory.page_in(&staged.plan.paged, source, true)?,
            None if staged.plan.paged.count() == 0 => {}
            None => {
                return Err(thawbox_snapshot::Error::damaged("the staged snapshot", "it lacks pages").into());
            }
        }
        Ok(memory)
    }

    /// As [`Self::restore`], but every page is a copy that no other clone has.
    pub fn restore_privately(bytes: u64, staged: &StagedFile, source: PageSource) -> Result<Self, Error> {
        let memory = Self::blank(bytes)?;
        let pages = staged.plan.staged.runs().chain(staged.plan.paged.runs()).collect();
        memory.page_in(&pages, source, true)?;
        Ok(memory)
    }

    /// Memory in which every page arrives alone when it is touched, so that [`Self::touched`] is exact.
    pub fn restore_for_recording(bytes: u64, source: PageSource) -> Result<Self, Error> {
        let memory = Self::new(bytes)?;
        memory.page_in(&std::iter::once(0..memory.mapping.pages()).collect(), source, false)?;
        Ok(memory)
    }

    /// Keeps huge pages out, which would make [`Self::touched`] count whole blocks.
    pub fn disable_huge_pages(&self) {
        self.mapping.use_huge_pages(0..self.mapping.pages(), false);
    }

    fn page_in(
        &self,
        pages: &Pages,
        PageSource { pager, mut layers, fail }: PageSource,
        in_groups: bool,
    ) -> Result<(), Error> {
        for run in pages.runs() {
            self.mapping.use_huge_pages(run.clone(), false);
            self.tracker().set_blank(run, false);
        }
        let tracker = Arc::clone(&self.tracker);
        let mut fault_counts = BTreeMap::<u64, u8>::new();
        let mut content = [0; PAGE];
        let serve = move |fault: &Fault| {
            lock(&tracker).faults += 1;
            let count = fault_counts.entry(fault.page / GROUP_PAGES).or_default();
            *count = count.saturating_add(1);
            let size = if in_groups && *count >= FAULTS_BEFORE_GROUP { GROUP_PAGES } else { 1 };
            for number in fault.group(size) {
                layers.read(number, &mut content)?;
                // The lock keeps a save from seeing the page before its fingerprint.
                let mut tracker = lock(&tracker);
                if fault.fill(number, &content)? {
                    tracker.fingerprints.insert(number, xxh3_64(&content));
                }
            }
            Ok(())
        };
        pager.start(Arc::clone(&self.mapping), pages.runs(), serve, fail)
    }

    /// The address range.
    pub fn mapping(&self) -> &Mapping {
        &self.mapping
    }

    /// How many faults the pager has served.
    pub fn faults(&self) -> u64 {
        self.tracker().faults
    }

    /// Returns to the host the whole blocks within `pages`, which then read as zeros.
    pub fn discard(&self, pages: Range<u64>) -> Result<(), Error> {
        let end = pages.end.min(self.mapping.pages());
        let blocks = pages.start.min(end).next_multiple_of(BLOCK_PAGES)..end - end % BLOCK_PAGES;
        if !blocks.is_empty() {
            self.mapping.reset(blocks.clone())?;
            self.mapping.use_huge_pages(blocks.clone(), true);
            self.tracker().set_blank(blocks, true);
        }
        Ok(())
    }

    /// Tells `sink` how a paused guest's memory differs from the last save that was committed, or else from how it
    /// started. It touches no page that has not arrived.
    pub fn save(&self, sink: &mut impl ChangeSink) -> Result<(), Error> {
        let mut found = SavedPages::default();
        let mut content = [0; PAGE];
        let sent = Error::memory("send the guest's memory");
        self.mapping.scan_pagemap(|run, residence| {
            if residence != Residence::Private {
                if self.tracker().blank[(run.start / BLOCK_PAGES) as usize] {
                    found.zeroed.add(run.clone());
                    sink.zeroed(run).map_err(&sent)?;
                }
                return Ok(());
            }
            for number in run {
                self.mapping.read(number, &mut content);
                if is_zero(&content) {
                    found.zeroed.add(number..number + 1);
                    sink.zeroed(number..number + 1).map_err(&sent)?;
                } else if let Some(fingerprint) = self.new_fingerprint(number, &content) {
                    found.changed.push((number, fingerprint));
                    sink.changed(number, &content).map_err(&sent)?;
                }
            }
            Ok(())
        })?;
        self.tracker().uncommitted = found;
        Ok(())
    }

    /// Makes the last save the parent of the next.
    pub fn commit_save(&self) {
        let mut tracker = self.tracker();
        let SavedPages { changed, zeroed } = std::mem::take(&mut tracker.uncommitted);
        tracker.fingerprints.retain(|page, _| !zeroed.contains(*page));
        tracker.fingerprints.extend(changed);
    }

    /// The pages that a paused guest has touched since it was restored.
    pub fn touched(&self) -> Result<Touched, Error> {
        let mut touched = Touched::default();
        let mut content = [0; PAGE];
        self.mapping.scan_pagemap(|run, residence| {
            match residence {
                Residence::Absent => {}
                Residence::Shared => touched.read.add(run),
                Residence::Private => {
                    for number in run {
                        self.mapping.read(number, &mut content);
                        // A page of zeros is only ever touched in order to be used.
                        let changed = is_zero(&content) || self.new_fingerprint(number, &content).is_some();
                        let set = if changed { &mut touched.written } else { &mut touched.read };
                        set.add(number..number + 1);
                    }
                }
            }
            Ok(())
        })?;
        Ok(touched)
    }

    /// The fingerprint of `content`, unless it is known to be the parent's.
    fn new_fingerprint(&self, number: u64, content: &Page) -> Option<u64> {
        Some(xxh3_64(content)).filter(|now| self.tracker().fingerprints.get(&number) != Some(now))
    }

    fn tracker(&self) -> MutexGuard<'_, DirtyTracker> {
        lock(&self.tracker)
    }
}

impl DirtyTracker {
    fn set_blank(&mut self, pages: Range<u64>, blank: bool) {
        self.blank[(pages.start / BLOCK_PAGES) as usize..pages.end.div_ceil(BLOCK_PAGES) as usize]
            .fill(blank);
    }
}

fn lock(tracker: &Mutex<DirtyTracker>) -> MutexGuard<'_, DirtyTracker> {
    tracker.lock().unwrap_or_else(PoisonError::into_inner)
}
