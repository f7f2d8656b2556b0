//! A range of this process's address space that a guest uses.
#![allow(unsafe_code, reason = "maps and unmaps memory")]

use std::fs::File;
use std::ops::Range;
use std::os::unix::fs::FileExt;
use std::ptr;
use std::sync::OnceLock;

use rustix::mm::{self, Advice, MapFlags, ProtFlags};
use thawbox_snapshot::{BLOCK_PAGES, PAGE, Page, Pages};

use crate::Error;

const BLOCK: usize = BLOCK_PAGES as usize * PAGE;
const PRIVATE: MapFlags = MapFlags::PRIVATE.union(MapFlags::NORESERVE);
const READ_WRITE: ProtFlags = ProtFlags::READ.union(ProtFlags::WRITE);

/// Private memory, aligned for huge pages. It reads as zeros until something is mapped over it.
/// No Rust reference ever points into it, since a guest changes it at will.
pub struct Mapping {
    reservation: usize,
    start: usize,
    pages: u64,
}

/// What the process's page tables hold for a page.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Residence {
    Absent,
    /// A page of a file, unchanged.
    Shared,
    /// A page of this process's own, in memory or in swap.
    Private,
}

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

    /// Maps the same pages of `file` over `pages`. Writes, if they are allowed, never reach the file.
    pub fn map_file(&self, pages: Range<u64>, file: &File, writable: bool) -> Result<(), Error> {
        let offset = pages.start * PAGE as u64;
        let (address, bytes) = self.span(pages);
        let protection = if writable { READ_WRITE } else { ProtFlags::READ };
        // SAFETY: the span is ours, and no reference points into it.
        let mapped = unsafe { mm::mmap(address, bytes, protection, PRIVATE | MapFlags::FIXED, file, offset) };
        mapped.map(drop).map_err(Error::memory("map a file into guest memory"))
    }

    /// Frees `pages`, and replaces whatever was behind them with zeros.
    pub(crate) fn reset(&self, pages: Range<u64>) -> Result<(), Error> {
        let (address, bytes) = self.span(pages);
        // SAFETY: the span is ours, and no reference points into it.
        let mapped = unsafe { mm::mmap_anonymous(address, bytes, READ_WRITE, PRIVATE | MapFlags::FIXED) };
        mapped.map(drop).map_err(Error::memory("free guest memory"))
    }

    /// Asks for huge pages, or refuses them. A kernel that has none ignores this.
    pub(crate) fn use_huge_pages(&self, pages: Range<u64>, wanted: bool) {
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

    /// Copies a page out. The result is only meaningful while the guest is paused.
    pub(crate) fn read(&self, number: u64, page: &mut Page) {
        let (address, bytes) = self.span(number..number + 1);
        // SAFETY: the source is mapped and readable, and any bytes are a valid page.
        unsafe { ptr::copy_nonoverlapping(address.cast(), page.as_mut_ptr(), bytes) };
    }

    /// The pages that are mapped at present.
    pub fn resident(&self) -> Result<Pages, Error> {
        let mut resident = Pages::default();
        self.scan_pagemap(|run, residence| {
            if residence != Residence::Absent {
                resident.add(run);
            }
            Ok(())
        })?;
        Ok(resident)
    }

    /// Visits all pages in rising runs of equal residence, none of which crosses a block's edge.
    pub(crate) fn scan_pagemap(
        &self,
        mut visit: impl FnMut(Range<u64>, Residence) -> Result<(), Error>,
    ) -> Result<(), Error> {
        const ENTRY: usize = size_of::<u64>();
        const STRIDE: u64 = 16 * BLOCK_PAGES;
        let pagemap = pagemap()?;
        let mut buffer = vec![0; STRIDE as usize * ENTRY];
        let mut next = 0;
        while next < self.pages {
            let entries = &mut buffer[..STRIDE.min(self.pages - next) as usize * ENTRY];
            let offset = ((self.start / PAGE) as u64 + next) * ENTRY as u64;
            pagemap.read_exact_at(entries, offset).map_err(Error::memory("read /proc/self/pagemap"))?;
            for block in entries.as_chunks::<ENTRY>().0.chunks(BLOCK_PAGES as usize) {
                for run in block.chunk_by(|left, right| Residence::of(left) == Residence::of(right)) {
                    let start = next;
                    next += run.len() as u64;
                    visit(start..next, Residence::of(&run[0]))?;
                }
            }
        }
        Ok(())
    }
}

/// This process's page tables. A process that will lose its access to `/proc` calls it before that.
pub fn pagemap() -> Result<&'static File, Error> {
    static PAGEMAP: OnceLock<File> = OnceLock::new();
    if let Some(file) = PAGEMAP.get() {
        return Ok(file);
    }
    let file = File::open("/proc/self/pagemap").map_err(Error::memory("open /proc/self/pagemap"))?;
    Ok(PAGEMAP.get_or_init(|| file))
}

impl Residence {
    /// Bits 63 to 61 of a pagemap entry are "present", "swapped" and "file page".
    fn of(entry: &[u8; 8]) -> Self {
        match u64::from_ne_bytes(*entry) >> 61 {
            0b000 | 0b001 => Self::Absent,
            bits if bits & 1 == 1 => Self::Shared,
            _ => Self::Private,
        }
    }
}

impl Drop for Mapping {
    fn drop(&mut self) {
        let bytes = self.pages as usize * PAGE + BLOCK;
        // SAFETY: the reservation is ours, and whoever took its address holds the mapping for as long.
        let _ = unsafe { mm::munmap(ptr::with_exposed_provenance_mut(self.reservation), bytes) };
    }
}
