//! A guest's memory: where its pages come from, and which of them it has changed.
//!
//! Memory is laid out in blocks of 2 MiB, each of which is one of:
//! - *staged*: a private mapping of the file that clones share;
//! - *paged*: missing until touched, when the pager reads, verifies and copies the page;
//! - *blank*: plain zeros, in huge pages where the host has them.
//!
//! Changes are found without KVM's dirty log, which slows the guest and misses the devices' writes. Only a
//! page that is private to this process can have changed, and a fingerprint tells whether it has.

pub mod mapping;
pub mod pager;
pub mod staging;
#[cfg(test)]
mod tests;

use std::collections::BTreeMap;
use std::ops::Range;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use mapping::{Mapping, Residence, failed};
use pager::{Fault, Pager};
use staging::Staged;
use xxhash_rust::xxh3::xxh3_64;

use crate::{ChangeSink, Error, PAGE, Page, Pages, Stack, is_zero};

/// The pages in a block. The size of memory is a whole number of blocks.
pub const BLOCK_PAGES: u64 = 512;
/// A group of pages in which this many have faulted is in heavy use, and the rest of it is served at once.
const FAULTS_BEFORE_GROUP: u8 = 3;
const GROUP_PAGES: u64 = 16;

/// A guest's memory, as one range of pages from zero.
pub struct Memory {
    mapping: Arc<Mapping>,
    ledger: Arc<Mutex<Ledger>>,
}

struct Ledger {
    /// For each block, whether its pages that are not private are zeros, rather than the parent's.
    blank: Vec<bool>,
    /// The parent's content of private pages, where it is known.
    fingerprints: BTreeMap<u64, u64>,
    /// What the last save found, to apply if it is kept.
    unkept: Found,
    faults: u64,
}

#[derive(Default)]
struct Found {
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
        let ledger = Ledger { blank, fingerprints: BTreeMap::new(), unkept: Found::default(), faults: 0 };
        Ok(Self { mapping: Arc::new(Mapping::new(pages)?), ledger: Arc::new(Mutex::new(ledger)) })
    }

    /// Memory that holds a staged snapshot. Unless all of it was staged, it needs a pager and the
    /// snapshot's layers. See [`Pager::start`] for `fail`.
    pub fn restore(
        bytes: u64,
        staged: &Staged,
        source: Option<(Pager, Stack)>,
        fail: fn(Error) -> !,
    ) -> Result<Self, Error> {
        let memory = Self::blank(bytes)?;
        for run in staged.plan.staged.runs() {
            memory.mapping.map_file(run.clone(), &staged.file, true)?;
            memory.ledger().set_blank(run, false);
        }
        match source {
            Some((pager, stack)) => memory.page_in(&staged.plan.paged, pager, stack, true, fail)?,
            None if staged.plan.paged.count() == 0 => {}
            None => return Err(Error::damaged("the staged snapshot", "it lacks pages")),
        }
        Ok(memory)
    }

    /// As [`Self::restore`], but every page is a copy that no other clone has.
    pub fn restore_privately(
        bytes: u64,
        staged: &Staged,
        pager: Pager,
        stack: Stack,
        fail: fn(Error) -> !,
    ) -> Result<Self, Error> {
        let memory = Self::blank(bytes)?;
        let pages = staged.plan.staged.runs().chain(staged.plan.paged.runs()).collect();
        memory.page_in(&pages, pager, stack, true, fail)?;
        Ok(memory)
    }

    /// Memory in which every page arrives alone when it is touched, so that [`Self::touched`] is exact.
    pub fn restore_slowly(
        bytes: u64,
        pager: Pager,
        stack: Stack,
        fail: fn(Error) -> !,
    ) -> Result<Self, Error> {
        let memory = Self::new(bytes)?;
        memory.page_in(&std::iter::once(0..memory.mapping.pages()).collect(), pager, stack, false, fail)?;
        Ok(memory)
    }

    /// Keeps huge pages out, which would make [`Self::touched`] count whole blocks.
    pub fn refuse_huge_pages(&self) {
        self.mapping.use_huge_pages(0..self.mapping.pages(), false);
    }

    fn page_in(
        &self,
        pages: &Pages,
        pager: Pager,
        mut stack: Stack,
        in_groups: bool,
        fail: fn(Error) -> !,
    ) -> Result<(), Error> {
        for run in pages.runs() {
            self.mapping.use_huge_pages(run.clone(), false);
            self.ledger().set_blank(run, false);
        }
        let ledger = Arc::clone(&self.ledger);
        let mut heat = BTreeMap::<u64, u8>::new();
        let mut content = [0; PAGE];
        let serve = move |fault: &Fault| {
            lock(&ledger).faults += 1;
            let heat = heat.entry(fault.page / GROUP_PAGES).or_default();
            *heat = heat.saturating_add(1);
            let size = if in_groups && *heat >= FAULTS_BEFORE_GROUP { GROUP_PAGES } else { 1 };
            for number in fault.group(size) {
                stack.read(number, &mut content)?;
                // The lock keeps a save from seeing the page before its fingerprint.
                let mut ledger = lock(&ledger);
                if fault.fill(number, &content)? {
                    ledger.fingerprints.insert(number, xxh3_64(&content));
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
        self.ledger().faults
    }

    /// Returns to the host the whole blocks within `pages`, which then read as zeros.
    pub fn discard(&self, pages: Range<u64>) -> Result<(), Error> {
        let end = pages.end.min(self.mapping.pages());
        let blocks = pages.start.min(end).next_multiple_of(BLOCK_PAGES)..end - end % BLOCK_PAGES;
        if !blocks.is_empty() {
            self.mapping.reset(blocks.clone())?;
            self.mapping.use_huge_pages(blocks.clone(), true);
            self.ledger().set_blank(blocks, true);
        }
        Ok(())
    }

    /// Tells `sink` how a paused guest's memory differs from the last save that was kept, or else from how it
    /// started. It touches no page that has not arrived.
    pub fn save(&self, sink: &mut impl ChangeSink) -> Result<(), Error> {
        let mut found = Found::default();
        let mut content = [0; PAGE];
        let sent = failed("send the guest's memory");
        self.mapping.survey(|run, residence| {
            if residence != Residence::Private {
                if self.ledger().blank[(run.start / BLOCK_PAGES) as usize] {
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
        self.ledger().unkept = found;
        Ok(())
    }

    /// Makes the last save the parent of the next.
    pub fn keep(&self) {
        let mut ledger = self.ledger();
        let Found { changed, zeroed } = std::mem::take(&mut ledger.unkept);
        ledger.fingerprints.retain(|page, _| !zeroed.contains(*page));
        ledger.fingerprints.extend(changed);
    }

    /// The pages that a paused guest has only read since it was restored, and those that it has changed.
    pub fn touched(&self) -> Result<(Pages, Pages), Error> {
        let (mut read, mut written) = (Pages::default(), Pages::default());
        let mut content = [0; PAGE];
        self.mapping.survey(|run, residence| {
            match residence {
                Residence::Absent => {}
                Residence::Shared => read.add(run),
                Residence::Private => run.for_each(|number| {
                    self.mapping.read(number, &mut content);
                    // A page of zeros is only ever touched in order to be used.
                    let changed = is_zero(&content) || self.new_fingerprint(number, &content).is_some();
                    if changed { &mut written } else { &mut read }.add(number..number + 1);
                }),
            }
            Ok(())
        })?;
        Ok((read, written))
    }

    /// The fingerprint of `content`, unless it is known to be the parent's.
    fn new_fingerprint(&self, number: u64, content: &Page) -> Option<u64> {
        Some(xxh3_64(content)).filter(|now| self.ledger().fingerprints.get(&number) != Some(now))
    }

    fn ledger(&self) -> MutexGuard<'_, Ledger> {
        lock(&self.ledger)
    }
}

impl Ledger {
    fn set_blank(&mut self, pages: Range<u64>, blank: bool) {
        self.blank[(pages.start / BLOCK_PAGES) as usize..pages.end.div_ceil(BLOCK_PAGES) as usize]
            .fill(blank);
    }
}

fn lock(ledger: &Mutex<Ledger>) -> MutexGuard<'_, Ledger> {
    ledger.lock().unwrap_or_else(PoisonError::into_inner)
}

fn blocks_around(pages: Range<u64>) -> Range<u64> {
    pages.start - pages.start % BLOCK_PAGES..pages.end.next_multiple_of(BLOCK_PAGES)
}
