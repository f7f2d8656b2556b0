//! A range of this process's address space that a guest uses.
#![allow(unsafe_code, reason = "maps and unmaps memory")]

use std::fs::File;
use std::mem::ManuallyDrop;
use std::ops::{Deref, DerefMut, Range};
use std::{ptr, slice};

use rustix::mm::{self, Advice, MapFlags, MremapFlags, ProtFlags};
use thawbox_snapshot::{BLOCK_PAGES, PAGE, Page};

use crate::Error;

const BLOCK: usize = BLOCK_PAGES as usize * PAGE;
const PRIVATE: MapFlags = MapFlags::PRIVATE.union(MapFlags::NORESERVE);
const READ_WRITE: ProtFlags = ProtFlags::READ.union(ProtFlags::WRITE);

/// Private memory, aligned for huge pages. It reads as zeros until something is mapped over it.
/// A guest changes it at will, so no Rust reference points into it while that runs.
pub struct Mapping {
    reservation: usize,
    start: usize,
    pages: u64,
}

/// Pages that no guest can reach, in huge pages where the host has them. Only those that are used cost anything.
pub struct PageBuffer(pub(crate) Mapping);

impl Mapping {
    /// Reserves `pages` pages.
    pub fn new(pages: u64) -> Result<Self, Error> {
        let bytes = pages as usize * PAGE + BLOCK;
        // SAFETY: the kernel picks the address, so nothing is replaced.
        let reservation = unsafe { mm::mmap_anonymous(ptr::null_mut(), bytes, READ_WRITE, PRIVATE) };
        let reservation = reservation.map_err(Error::memory("reserve guest memory"))?.expose_provenance();
        Ok(Self { reservation, start: reservation.next_multiple_of(BLOCK), pages })
    }

    /// Its length in pages.
    pub fn pages(&self) -> u64 {
        self.pages
    }

    /// The address and the length in bytes of `pages`, which must lie within the mapping.
    pub fn span(&self, pages: Range<u64>) -> (*mut libc::c_void, usize) {
        assert!(pages.start <= pages.end && pages.end <= self.pages, "{pages:?} lies outside a mapping");
        let address = ptr::with_exposed_provenance_mut(self.start + pages.start as usize * PAGE);
        (address, (pages.end - pages.start) as usize * PAGE)
    }

    pub(crate) fn page_at(&self, address: usize) -> Option<u64> {
        Some((address.checked_sub(self.start)? / PAGE) as u64).filter(|page| *page < self.pages)
    }

    /// Maps `file`, from its page `first` on, over `pages`. Writes, if they are allowed, never reach the file.
    pub fn map_file(&self, pages: Range<u64>, file: &File, first: u64, writable: bool) -> Result<(), Error> {
        let offset = first * PAGE as u64;
        let (address, bytes) = self.span(pages);
        let protection = if writable { READ_WRITE } else { ProtFlags::READ };
        // SAFETY: the span is ours, and no reference points into it.
        let mapped = unsafe { mm::mmap(address, bytes, protection, PRIVATE | MapFlags::FIXED, file, offset) };
        mapped.map(drop).map_err(Error::memory("map a file into guest memory"))
    }

    /// Moves all of `buffer` to the pages from `first` on, in one step.
    pub(crate) fn replace(&self, first: u64, buffer: PageBuffer) -> Result<(), Error> {
        let (from, bytes) = buffer.0.span(0..buffer.0.pages);
        let (to, _) = self.span(first..first + buffer.0.pages);
        // SAFETY: both spans are ours, and no reference points into either.
        unsafe { mm::mremap_fixed(from, bytes, bytes, MremapFlags::MAYMOVE, to) }
            .map_err(Error::memory("move pages into guest memory"))?;
        // Another thread may already have mapped something in the gap, so only the margins are still the buffer's.
        let Self { reservation, start, .. } = *ManuallyDrop::new(buffer.0);
        unmap(reservation..start);
        unmap(start + bytes..reservation + bytes + BLOCK);
        Ok(())
    }

    /// Has the kernel put the mapped part of a file in shared memory in a huge page. It needs Linux 6.1.
    pub(crate) fn collapse(&self) {
        let (address, bytes) = self.span(0..self.pages);
        // SAFETY: the span is ours, and its content stays the same.
        unsafe { libc::madvise(address, bytes, libc::MADV_COLLAPSE) };
    }

    /// Frees `pages`, and replaces whatever was behind them with zeros.
    pub(crate) fn reset(&self, pages: Range<u64>) -> Result<(), Error> {
        let (address, bytes) = self.span(pages);
        // SAFETY: the span is ours, and no reference points into it.
        let mapped = unsafe { mm::mmap_anonymous(address, bytes, READ_WRITE, PRIVATE | MapFlags::FIXED) };
        mapped.map(drop).map_err(Error::memory("free guest memory"))
    }

    /// Asks for huge pages, or refuses them. A kernel that has none ignores this.
    pub fn use_huge_pages(&self, pages: Range<u64>, wanted: bool) {
        self.hint(pages, if wanted { Advice::LinuxHugepage } else { Advice::LinuxNoHugepage });
    }

    /// Gives this process its own copy of `pages` now, rather than at the guest's first write.
    pub fn prefault_write(&self, pages: Range<u64>) {
        self.hint(pages, Advice::LinuxPopulateWrite);
    }

    /// Maps `pages` for reading now, rather than at the guest's first read.
    pub fn prefault_read(&self, pages: Range<u64>) {
        self.hint(pages, Advice::LinuxPopulateRead);
    }

    fn hint(&self, pages: Range<u64>, advice: Advice) {
        let (address, bytes) = self.span(pages);
        // SAFETY: the span is ours, and none of the advice given here changes its content.
        let _ = unsafe { mm::madvise(address, bytes, advice) };
    }

    /// The content of `pages`.
    ///
    /// # Safety
    /// Nothing may write to them while the result is held.
    pub(crate) unsafe fn content(&self, pages: Range<u64>) -> &[Page] {
        let (address, bytes) = self.span(pages);
        // SAFETY: the span is mapped and readable, and any bytes are a valid page.
        unsafe { slice::from_raw_parts(address.cast(), bytes / PAGE) }
    }
}

impl Drop for Mapping {
    fn drop(&mut self) {
        unmap(self.reservation..self.reservation + self.pages as usize * PAGE + BLOCK);
    }
}

fn unmap(addresses: Range<usize>) {
    // SAFETY: the addresses are those of a mapping that is going, and whoever took one held the mapping for as long.
    let _ = unsafe { mm::munmap(ptr::with_exposed_provenance_mut(addresses.start), addresses.len()) };
}

impl PageBuffer {
    /// This many pages of zeros.
    pub fn new(pages: u64) -> Result<Self, Error> {
        let mapping = Mapping::new(pages)?;
        mapping.use_huge_pages(0..pages, true);
        Ok(Self(mapping))
    }
}

impl Deref for PageBuffer {
    type Target = [Page];

    fn deref(&self) -> &[Page] {
        // SAFETY: only a mutable borrow of the buffer can write to it.
        unsafe { self.0.content(0..self.0.pages) }
    }
}

impl DerefMut for PageBuffer {
    fn deref_mut(&mut self) -> &mut [Page] {
        let (address, bytes) = self.0.span(0..self.0.pages);
        // SAFETY: the span is mapped and writable, and the buffer is its only user.
        unsafe { slice::from_raw_parts_mut(address.cast(), bytes / PAGE) }
    }
}
