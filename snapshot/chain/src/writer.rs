//! Writes a layer. Batches of its pages are hashed and written on threads of their own.

use std::collections::VecDeque;
use std::fs::File;
use std::ops::Range;
use std::os::fd::AsRawFd;
use std::os::unix::fs::FileExt;
use std::sync::Arc;
use std::thread::{self, JoinHandle};
use std::{io, mem};

use thawbox_snapshot::{CHUNK, Error, Index, PAGE, Page};
use thawbox_store::{AtomicFile, Blob, Blobs, Digest, Durability, IoContext};

/// A whole number of chunks.
const BATCH: usize = 2 << 20;
const MAX_THREADS: usize = 4;

/// Pages must come in rising order, and their source is not trusted to keep to that.
pub struct LayerWriter {
    blobs: Blobs,
    file: Arc<AtomicFile>,
    durability: Durability,
    index: Index,
    /// The pages that may still be written.
    remaining: Range<u64>,
    batch: Vec<u8>,
    /// The bytes of the batches before it.
    offset: u64,
    /// The threads of those that may not be written yet, oldest first.
    threads: VecDeque<JoinHandle<io::Result<Written>>>,
}

struct Written {
    digests: Vec<u8>,
    /// For the next batch, whose pages then need not be faulted in.
    buffer: Vec<u8>,
}

impl LayerWriter {
    /// Starts a layer for a memory or disk of `bytes`.
    pub fn new(blobs: &Blobs, bytes: u64, durability: Durability) -> Result<Self, Error> {
        Ok(Self {
            blobs: blobs.clone(),
            file: Arc::new(blobs.new_file()?),
            durability,
            index: Index::default(),
            remaining: 0..bytes / PAGE as u64,
            batch: Vec::new(),
            offset: 0,
            threads: VecDeque::new(),
        })
    }

    /// Records the new content of page `number`.
    pub fn change(&mut self, number: u64, content: &Page) -> Result<(), Error> {
        let run = self.advance(number..number.saturating_add(1))?;
        self.index.changed.add(run);
        self.batch.reserve(BATCH - self.batch.len());
        self.batch.extend_from_slice(content);
        if self.batch.len() == BATCH {
            self.start_batch().io_context("write a layer in", self.blobs.folder())?;
        }
        Ok(())
    }

    /// Records that `pages` hold only zeros.
    pub fn discard(&mut self, pages: Range<u64>) -> Result<(), Error> {
        let run = self.advance(pages)?;
        self.index.discarded.add(run);
        Ok(())
    }

    /// Stores the layer, unless it would change nothing.
    pub fn finish(mut self) -> Result<Option<Blob>, Error> {
        if self.remaining.start == 0 {
            return Ok(None);
        }
        let digest = self.write_rest().io_context("write a layer in", self.blobs.folder())?;
        let file = Arc::into_inner(self.file).expect("every thread has been joined");
        Ok(Some(self.blobs.add_verified(file, digest, self.durability)?))
    }

    fn advance(&mut self, run: Range<u64>) -> Result<Range<u64>, Error> {
        if run.is_empty() || run.start < self.remaining.start || run.end > self.remaining.end {
            return Err(Error::OutOfOrder);
        }
        self.remaining.start = run.end;
        Ok(run)
    }

    fn start_batch(&mut self) -> io::Result<()> {
        let is_oldest_done = self.threads.front().is_some_and(JoinHandle::is_finished);
        let next =
            if is_oldest_done || self.threads.len() == MAX_THREADS { self.join_oldest()? } else { None };
        let batch = mem::replace(&mut self.batch, next.unwrap_or_default());
        let file = Arc::clone(&self.file);
        let durability = self.durability;
        let offset = self.offset;
        self.offset += BATCH as u64;
        let write = move || write_batch(file.file(), batch, offset, durability);
        self.threads.push_back(thread::Builder::new().name("layer".into()).spawn(write)?);
        Ok(())
    }

    /// Returns that thread's buffer, emptied.
    fn join_oldest(&mut self) -> io::Result<Option<Vec<u8>>> {
        let Some(thread) = self.threads.pop_front() else { return Ok(None) };
        let Written { digests, buffer } =
            thread.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic))?;
        self.index.digests.extend(digests);
        Ok(Some(buffer))
    }

    /// Returns the layer's name.
    fn write_rest(&mut self) -> io::Result<Digest> {
        let end = self.offset + self.batch.len() as u64;
        let last =
            write_batch(self.file.file(), mem::take(&mut self.batch), self.offset, Durability::Unsynced)?;
        while self.join_oldest()?.is_some() {}
        self.index.digests.extend(last.digests);
        let (trailer, digest) = self.index.trailer();
        self.file.file().write_all_at(&trailer, end).map(|()| digest)
    }
}

fn write_batch(file: &File, mut batch: Vec<u8>, offset: u64, durability: Durability) -> io::Result<Written> {
    file.write_all_at(&batch, offset)?;
    if durability == Durability::Synced {
        // The disk then works while later batches arrive. The sync at the end reports any error.
        #[expect(unsafe_code, reason = "sync_file_range has no safe binding")]
        // SAFETY: it takes no pointer.
        unsafe {
            libc::sync_file_range(
                file.as_raw_fd(),
                offset as i64,
                batch.len() as i64,
                libc::SYNC_FILE_RANGE_WRITE,
            )
        };
    }
    let digests = batch.chunks(CHUNK).flat_map(|chunk| Digest::of(chunk).0).collect();
    batch.clear();
    Ok(Written { digests, buffer: batch })
}
