//! What this process's page tables say about a mapping.
#![allow(unsafe_code, reason = "calls an ioctl")]

use std::fs::File;
use std::io;
use std::ops::Range;
use std::os::fd::AsRawFd;
use std::os::unix::fs::FileExt;
use std::sync::OnceLock;

use thawbox_snapshot::{BLOCK_PAGES, PAGE, Pages, pieces};

use crate::{Error, Mapping};

/// The pages of a mapping that are resident or in swap. Those that are write-protected are left out.
#[derive(Debug, Default, PartialEq)]
pub struct Touched {
    /// Pages of a file, unchanged.
    pub shared: Pages,
    /// Pages of this process's own.
    pub private: Pages,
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

impl Mapping {
    /// Finds the pages that have been touched, and touches none.
    pub fn touched(&self) -> Result<Touched, Error> {
        let file = pagemap()?;
        let touched = match self.scan(file) {
            Err(error) if error.raw_os_error() == Some(libc::ENOTTY) => self.read_entries(file),
            scanned => scanned,
        };
        touched.map_err(Error::memory("read /proc/self/pagemap"))
    }

    /// Uses `PAGEMAP_SCAN`, which takes no time over holes and little over huge pages. It needs Linux 6.7.
    fn scan(&self, pagemap: &File) -> io::Result<Touched> {
        /// `struct pm_scan_arg`.
        #[repr(C)]
        #[derive(Default)]
        struct Arguments {
            size: u64,
            flags: u64,
            start: u64,
            end: u64,
            walk_end: u64,
            regions: u64,
            region_count: u64,
            max_pages: u64,
            inverted: u64,
            all_of: u64,
            any_of: u64,
            returned: u64,
        }
        const PAGEMAP_SCAN: libc::Ioctl = libc::_IOWR::<Arguments>(b'f' as u32, 16);
        const NOT_PROTECTED: u64 = 1 << 1;
        const FILE: u64 = 1 << 2;
        const PRESENT_OR_SWAPPED: u64 = 1 << 3 | 1 << 4;

        let (address, bytes) = self.span(0..self.pages());
        let first = address.addr() as u64;
        // Each is a `struct page_region`.
        let mut regions = [[0_u64; 3]; 512];
        let mut arguments = Arguments {
            size: size_of::<Arguments>() as u64,
            start: first,
            end: first + bytes as u64,
            region_count: regions.len() as u64,
            all_of: NOT_PROTECTED,
            any_of: PRESENT_OR_SWAPPED,
            returned: FILE,
            ..Arguments::default()
        };
        let mut touched = Touched::default();
        while arguments.start < arguments.end {
            arguments.regions = regions.as_mut_ptr().expose_provenance() as u64;
            // SAFETY: `arguments` is what this ioctl takes, and `regions` has room for as many as it is told.
            let count = unsafe { libc::ioctl(pagemap.as_raw_fd(), PAGEMAP_SCAN, &raw mut arguments) };
            let count = usize::try_from(count).map_err(|_| io::Error::last_os_error())?;
            for [start, end, categories] in &regions[..count] {
                touched
                    .add((start - first) / PAGE as u64..(end - first) / PAGE as u64, categories & FILE != 0);
            }
            arguments.start = arguments.walk_end;
        }
        Ok(touched)
    }

    /// Reads an entry for every page.
    pub(crate) fn read_entries(&self, pagemap: &File) -> io::Result<Touched> {
        const PRESENT_OR_SWAPPED: u64 = 1 << 63 | 1 << 62;
        const FILE: u64 = 1 << 61;
        const PROTECTED: u64 = 1 << 57;
        const STRIDE: u64 = 16 * BLOCK_PAGES;
        let first = (self.span(0..0).0.addr() / PAGE) as u64;
        let mut buffer = vec![[0; size_of::<u64>()]; STRIDE as usize];
        let mut touched = Touched::default();
        for pages in pieces(0..self.pages(), STRIDE) {
            let entries = &mut buffer[..(pages.end - pages.start) as usize];
            pagemap
                .read_exact_at(entries.as_flattened_mut(), (first + pages.start) * size_of::<u64>() as u64)?;
            for (page, entry) in pages.zip(entries.iter().copied().map(u64::from_ne_bytes)) {
                if entry & PRESENT_OR_SWAPPED != 0 && entry & PROTECTED == 0 {
                    touched.add(page..page + 1, entry & FILE != 0);
                }
            }
        }
        Ok(touched)
    }
}

impl Touched {
    fn add(&mut self, pages: Range<u64>, is_shared: bool) {
        if is_shared { self.shared.add(pages) } else { self.private.add(pages) }
    }
}
