//! A disk whose writes go to a sparse file with no name, over the layers of a snapshot.

use std::io;
use std::mem;
use std::ops::Range;
use std::path::Path;
use std::slice;

use thawbox_protocol::monitor::DiskWait;
use thawbox_snapshot::Error::Damaged;
use thawbox_snapshot::{ChangeSink, LayerStack, PAGE, Page, is_zero};

use super::bitmap::Bitmap;
use super::scratch::{Scratch, is_out_of_space};
use crate::arch::layout::PAGE_BYTES;
use crate::error::Error;
use crate::failure::fail;

/// Callers keep within [`Self::pages`].
///
/// An I/O error of the host ends the monitor. A guest that was given one would drop the data and carry on, and
/// neither its programs nor the user would learn the cause.
pub struct Overlay {
    base: LayerStack,
    /// Whether a page of the base that fails its check has yet to arrive. The supervisor finds real damage.
    pub is_lazy: bool,
    pub(super) scratch: Scratch,
    pages: u64,
    /// Pages whose content is in the file.
    written: Bitmap,
    /// Pages that read as zeros, unless they have been written since.
    discarded: Bitmap,
    /// Pages written or discarded since the last save.
    unsaved: Bitmap,
    /// The same, for the saves since the last one that was committed.
    uncommitted: Bitmap,
    /// What [`Self::used`] last found, unless the disk has changed since.
    used: Option<u64>,
    /// Bytes that the guest has read, and written.
    pub io_bytes: [u64; 2],
}

impl Overlay {
    pub fn open(bytes: u64, layers: &[impl AsRef<Path>], scratch: &Path) -> Result<Self, Error> {
        Ok(Self {
            base: LayerStack::open(layers)?,
            is_lazy: false,
            scratch: Scratch::create(scratch)?,
            pages: bytes / PAGE_BYTES,
            written: Bitmap::default(),
            discarded: Bitmap::default(),
            unsaved: Bitmap::default(),
            uncommitted: Bitmap::default(),
            used: None,
            io_bytes: [0; 2],
        })
    }

    pub fn pages(&self) -> u64 {
        self.pages
    }

    /// Bytes of the pages that are in its own file.
    pub fn written_bytes(&self) -> u64 {
        self.written.count() * PAGE_BYTES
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

    /// Ends the monitor if the host has lost a write that it had accepted.
    pub fn check_writeback(&self) {
        self.scratch.check_writeback().unwrap_or_else(|error| fail_disk(error));
    }

    /// Fails only for a page that has not arrived.
    pub fn read(&mut self, first: u64, buffer: &mut [Page]) -> Result<(), DiskWait> {
        let read_written = |first, pages: &mut [Page]| {
            self.scratch.read(first, pages).unwrap_or_else(|error| fail_disk(error));
        };
        if (first..).take(buffer.len()).all(|number| self.written.contains(number)) {
            read_written(first, buffer);
        } else {
            for (number, page) in (first..).zip(buffer) {
                if self.written.contains(number) {
                    read_written(number, slice::from_mut(page));
                } else if self.discarded.contains(number) {
                    page.fill(0);
                } else {
                    match self.base.read(number, page) {
                        Err(Damaged { .. }) if self.is_lazy => return Err(DiskWait::Page(number)),
                        outcome => outcome.unwrap_or_else(|error| fail(error)),
                    }
                }
            }
        }
        self.check_writeback();
        Ok(())
    }

    /// Fails only if the host is out of space. Some of the pages may then have changed, and the write must be
    /// repeated.
    pub fn write(&mut self, first: u64, content: &[Page]) -> Result<(), DiskWait> {
        let pages = first..first + content.len() as u64;
        self.unsaved.set(pages.clone(), true);
        match self.scratch.write(first, content) {
            Err(error) if !is_out_of_space(&error) => fail_disk(error),
            outcome => outcome.map_err(|error| DiskWait::Room(error.raw_os_error().unwrap_or_default()))?,
        }
        self.written.set(pages, true);
        self.used = None;
        Ok(())
    }

    pub fn discard(&mut self, pages: Range<u64>) {
        self.scratch.release(pages.clone());
        self.written.set(pages.clone(), false);
        self.discarded.set(pages.clone(), true);
        self.unsaved.set(pages, true);
        self.used = None;
    }

    /// Tells `sink` how the disk differs from the last save that was committed, or else from how it started.
    pub fn save(&mut self, sink: &mut impl ChangeSink) -> io::Result<()> {
        for number in mem::take(&mut self.unsaved).iter() {
            self.uncommitted.set(number..number + 1, true);
        }
        let mut page = [0; PAGE];
        for number in self.uncommitted.iter() {
            let written = self.written.contains(number);
            if written {
                self.scratch
                    .read(number, slice::from_mut(&mut page))
                    .unwrap_or_else(|error| fail_disk(error));
            }
            if written && !is_zero(&page) {
                sink.changed(number, &page)?;
            } else if written || self.discarded.contains(number) {
                sink.zeroed(number..number + 1)?;
            }
        }
        self.check_writeback();
        Ok(())
    }

    /// Makes the last save the parent of the next.
    pub fn commit_save(&mut self) {
        self.uncommitted = Bitmap::default();
    }
}

fn fail_disk(cause: io::Error) -> ! {
    fail(Error::Host(
        "keep the guest's disk, since the host's disk with the cache folder is full or faulty",
        cause,
    ))
}
