//! A disk whose writes go to a sparse file with no name, over the layers of a snapshot.

use std::fs::File;
use std::io;
use std::mem;
use std::ops::Range;
use std::os::unix::fs::FileExt;
use std::path::Path;

use rustix::fs::{FallocateFlags, fallocate};
use thawbox_snapshot::{ChangeSink, PAGE, Page, Stack, is_zero};
use thawbox_store::IoContext;

use super::bitmap::Bitmap;
use crate::error::Error;
use crate::failure::fail;
use crate::layout::PAGE_BYTES;

/// Callers keep within [`Self::pages`].
pub struct Overlay {
    base: Stack,
    pub(super) file: File,
    pages: u64,
    /// Pages whose content is in the file.
    written: Bitmap,
    /// Pages that read as zeros, unless they have been written since.
    discarded: Bitmap,
    /// Pages written or discarded since the last save.
    unsaved: Bitmap,
    /// The same, for the saves since the last one that was kept.
    unkept: Bitmap,
    /// What [`Self::used`] last found, unless the disk has changed since.
    used: Option<u64>,
    /// Bytes that the guest has read, and written.
    pub moved: [u64; 2],
}

impl Overlay {
    pub fn open(bytes: u64, layers: &[impl AsRef<Path>], scratch: &Path) -> Result<Self, Error> {
        Ok(Self {
            base: Stack::open(layers)?,
            file: tempfile::tempfile_in(scratch).doing("create the disk in", scratch)?,
            pages: bytes / PAGE_BYTES,
            written: Bitmap::default(),
            discarded: Bitmap::default(),
            unsaved: Bitmap::default(),
            unkept: Bitmap::default(),
            used: None,
            moved: [0; 2],
        })
    }

    pub fn pages(&self) -> u64 {
        self.pages
    }

    /// Bytes of the pages that hold data.
    pub fn used(&mut self) -> u64 {
        *self.used.get_or_insert_with(|| {
            let base = self.base.stored().unwrap_or_else(|error| fail(error));
            let is_inherited = |page: &u64| !self.written.contains(*page) && !self.discarded.contains(*page);
            let pages = base.runs().flat_map(|run| run.start..run.end.min(self.pages));
            (self.written.count() + pages.filter(is_inherited).count() as u64) * PAGE_BYTES
        })
    }

    pub fn read(&mut self, first: u64, buffer: &mut [Page]) -> io::Result<()> {
        if (first..).take(buffer.len()).all(|number| self.written.contains(number)) {
            return self.file.read_exact_at(buffer.as_flattened_mut(), first * PAGE_BYTES);
        }
        for (number, page) in (first..).zip(buffer) {
            if self.written.contains(number) {
                self.file.read_exact_at(page, number * PAGE_BYTES)?;
            } else if self.discarded.contains(number) {
                page.fill(0);
            } else {
                // The guest would take an I/O error for a passing fault, and the user would never learn the cause.
                self.base.read(number, page).unwrap_or_else(|error| fail(error));
            }
        }
        Ok(())
    }

    pub fn write(&mut self, first: u64, content: &[Page]) -> io::Result<()> {
        let pages = first..first + content.len() as u64;
        self.unsaved.set(pages.clone(), true);
        self.file.write_all_at(content.as_flattened(), first * PAGE_BYTES)?;
        self.written.set(pages, true);
        self.used = None;
        Ok(())
    }

    pub fn discard(&mut self, pages: Range<u64>) -> io::Result<()> {
        let punch = FallocateFlags::PUNCH_HOLE | FallocateFlags::KEEP_SIZE;
        // Where the host cannot punch holes the space stays in use, but the pages still read as zeros.
        let _ =
            fallocate(&self.file, punch, pages.start * PAGE_BYTES, (pages.end - pages.start) * PAGE_BYTES);
        self.written.set(pages.clone(), false);
        self.discarded.set(pages.clone(), true);
        self.unsaved.set(pages, true);
        self.used = None;
        Ok(())
    }

    /// Tells `sink` how the disk differs from the last save that was kept, or else from how it started.
    pub fn save(&mut self, sink: &mut impl ChangeSink) -> io::Result<()> {
        mem::take(&mut self.unsaved).iter().for_each(|number| self.unkept.set(number..number + 1, true));
        let mut page = [0; PAGE];
        for number in self.unkept.iter() {
            let written = self.written.contains(number);
            if written {
                self.file.read_exact_at(&mut page, number * PAGE_BYTES)?;
            }
            if written && !is_zero(&page) {
                sink.changed(number, &page)?;
            } else if written || self.discarded.contains(number) {
                sink.zeroed(number..number + 1)?;
            }
        }
        Ok(())
    }

    /// Makes the last save the parent of the next.
    pub fn keep(&mut self) {
        self.unkept = Bitmap::default();
    }
}
