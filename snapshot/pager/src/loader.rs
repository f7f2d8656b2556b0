//! Brings a snapshot's blocks into a guest's memory.
//!
//! A block that is in a shared copy and has no patch is simply mapped. Any other is *missing*: anonymous memory, whose
//! first touch waits until the block has been put together elsewhere and moved into its place.

use std::io::{Read, Write};
use std::sync::Arc;

use thawbox_protocol::message;
use thawbox_protocol::monitor::{BlockChanges, BlockPart, BlockPlan, PageRequest, PageResponse, Tracing};
use thawbox_snapshot::{BLOCK_PAGES, Page, Pages, block_pages};

use crate::dirty::fingerprint;
use crate::{Error, Memory, PageBuffer, SharedCopy};

/// Loads the missing blocks of one memory, with what the supervisor sends on `S`.
pub struct Loader<S> {
    memory: Memory,
    /// Those of the plan. A block whose copy cannot be had is loaded privately.
    copies: Vec<Option<SharedCopy>>,
    source: S,
    tracing: Tracing,
}

impl<S: Read + Write + Send + 'static> Loader<S> {
    /// Lays `blocks` out in `memory`, which must be blank.
    pub fn new(
        memory: Memory,
        blocks: &[BlockPlan],
        copies: Vec<Option<SharedCopy>>,
        source: S,
        tracing: Tracing,
    ) -> Result<Self, Error> {
        let count = memory.mapping.pages() / BLOCK_PAGES;
        let tables: Vec<_> =
            copies.iter().map(|copy| copy.as_ref().map(|copy| copy.filled(0, count))).collect();
        let is_filled =
            |copy: usize, block: u64| tables[copy].as_ref().is_some_and(|table| table[block as usize]);
        let ready_in =
            |plan: &BlockPlan| plan.copy.filter(|copy| !plan.is_patched && is_filled(*copy, plan.number));
        let loader = Self { memory, copies, source, tracing };
        let Memory { mapping, pager, .. } = &loader.memory;
        for run in blocks
            .chunk_by(|left, right| left.number + 1 == right.number && ready_in(left) == ready_in(right))
        {
            let first = run[0].number;
            let pages = first * BLOCK_PAGES..(first + run.len() as u64) * BLOCK_PAGES;
            if let Some(copy) = ready_in(&run[0]).and_then(|copy| loader.copies[copy].as_ref()) {
                mapping.map_file(pages.clone(), &copy.0, SharedCopy::first_page(first), true)?;
                loader.memory.trace(pages, &loader.tracing);
            } else {
                loader.memory.state().missing.extend(run.iter().map(|plan| (plan.number, *plan)));
                pager.iter().try_for_each(|pager| pager.catch_missing(mapping, pages.clone()))?;
            }
        }
        Ok(loader)
    }

    /// Loads those of `blocks` that are missing. Returns the pages that have been patched into shared blocks.
    pub fn load(&mut self, blocks: impl Iterator<Item = u64>) -> Result<Pages, Error> {
        let state = self.memory.state();
        let plans: Vec<_> = blocks.filter_map(|block| state.missing.get(&block).copied()).collect();
        drop(state);
        let copy_of = |plan: &BlockPlan| self.copies[plan.copy?].as_ref();
        let unfilled = plans.iter().filter(|plan| copy_of(plan).is_some_and(|copy| !copy.has(plan.number)));
        let unfilled: Vec<_> = unfilled.map(|plan| plan.number).collect();
        if !unfilled.is_empty() {
            request(&mut self.source, &PageRequest::Share(unfilled))?;
            message::receive::<()>(&mut self.source).map_err(Error::memory(ASK))?;
        }

        let steps = plans.iter().map(|plan| match copy_of(plan).filter(|copy| copy.has(plan.number)) {
            Some(base) => (plan.number, Some(base), plan.is_patched.then_some(BlockPart::Patch)),
            None => (plan.number, None, Some(BlockPart::Whole)),
        });
        let steps: Vec<_> = steps.collect();
        let parts: Vec<_> = steps.iter().filter_map(|(block, _, part)| Some((*block, (*part)?))).collect();
        if !parts.is_empty() {
            request(&mut self.source, &PageRequest::Send(parts))?;
        }
        let mut patched = Pages::default();
        for (block, base, part) in steps {
            let first = block_pages(block).start;
            let mut buffer = PageBuffer::new(BLOCK_PAGES)?;
            if let Some(base) = base {
                buffer.0.map_file(0..BLOCK_PAGES, &base.0, SharedCopy::first_page(block), true)?;
            } else if self.tracing == Tracing::Exact {
                buffer.0.use_huge_pages(0..BLOCK_PAGES, false);
            }
            let changes = part.map(|_| receive_block(&mut self.source, &mut buffer)).transpose()?;
            let BlockChanges { changed, zeroed } = changes.unwrap_or_default();
            let own = changed.into_iter().chain(zeroed).flatten();
            let fingerprints: Vec<_> =
                own.map(|page| (first + page as u64, fingerprint(&buffer[page]))).collect();
            for (page, _) in fingerprints.iter().filter(|_| base.is_some()) {
                patched.add(*page..page + 1);
            }
            // The guest may have freed the block meanwhile.
            let mut state = self.memory.state();
            if state.missing.remove(&block).is_some() {
                self.memory.mapping.replace(first, buffer)?;
                self.memory.trace(block_pages(block), &self.tracing);
                state.tracker.fingerprints.extend(fingerprints);
            }
        }
        Ok(patched)
    }

    /// Loads each further block when it is touched, or else all of them now if there is no pager. The other arguments
    /// are those of [`crate::Pager::serve`].
    pub fn finish(
        mut self,
        on_start: impl FnOnce() + Send + 'static,
        fail: fn(Error) -> !,
    ) -> Result<(), Error> {
        let Memory { mapping, pager, .. } = self.memory.clone();
        let missing: Vec<_> = self.memory.state().missing.keys().copied().collect();
        let Some(pager) = pager.filter(|_| !missing.is_empty()) else {
            return self.load(missing.into_iter()).map(drop);
        };
        let waker = pager.clone();
        let serve = move |page| {
            let block = page / BLOCK_PAGES;
            self.memory.state().faults += 1;
            self.load([block].into_iter())?;
            waker.wake(&self.memory.mapping, block_pages(block))
        };
        pager.serve(Arc::clone(&mapping), on_start, serve, fail)
    }
}

const ASK: &str = "get the snapshot's memory";

pub(crate) fn request(source: &mut impl Write, request: &PageRequest) -> Result<(), Error> {
    message::send(source, request).map_err(Error::memory(ASK))
}

/// Applies the next part that arrives to `block`.
pub(crate) fn receive_block(source: &mut impl Read, block: &mut [Page]) -> Result<BlockChanges, Error> {
    let response: PageResponse = message::receive(source).map_err(Error::memory(ASK))?;
    let changes = response.map_err(Error::Source)?;
    for run in changes.changed.iter().cloned() {
        source.read_exact(block[run].as_flattened_mut()).map_err(Error::memory(ASK))?;
    }
    for run in changes.zeroed.iter().cloned() {
        block[run].as_flattened_mut().fill(0);
    }
    Ok(changes)
}
