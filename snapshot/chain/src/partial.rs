//! A layer that is stored elsewhere, and arrives as it is needed.
//!
//! What has arrived is kept in a sparse copy, which processes share without locks. Nothing records which chunks
//! the copy holds: one that matches its digest is there, and any other is fetched. So neither a crash nor a race
//! can pass off a hole as zeros.

use std::fmt::Display;
use std::fs::{self, File};
use std::io::{BufWriter, Write};
use std::ops::Range;
use std::os::unix::fs::{FileExt, MetadataExt};
use std::path::Path;
use std::time::{Duration, SystemTime};

use thawbox_snapshot::{CHUNK, Error, Index, Layer, PAGE, Pages, pieces, read_trailer};
use thawbox_store::{Blob, Blobs, Digest, IoContext, create_private, in_parallel};

const WRITE_BUFFER: usize = 1 << 20;
/// The least that is fetched at once, in chunks. A request costs far more than these 256 KiB do.
const MIN_FETCH: u64 = 16;
/// The most that is fetched at once.
const MAX_FETCH: u64 = 16 * MIN_FETCH;
/// [`PartialLayer::trim`] leaves this many bytes and files.
const MAX_BYTES: u64 = 8 << 30;
const MAX_COPIES: usize = 1024;
/// A copy is not evicted this soon after its use, since a monitor may still have to open it by its path.
const MIN_LIFE: Duration = Duration::from_secs(600);

/// The remote file behind a [`PartialLayer`]. It displays as its address, and nothing that it says is trusted.
pub trait RemoteBlob: Display + Send + Sync {
    /// Its length.
    fn size(&self) -> Result<u64, Error>;
    /// Some of its bytes.
    fn read(&self, range: Range<u64>) -> Result<Vec<u8>, Error>;
    /// Whether its store keeps it for as long as a record of this host names it, so that a save needs no copy.
    fn is_kept(&self) -> bool {
        false
    }
}

/// A layer whose index has arrived.
pub struct PartialLayer {
    copy: Blob,
    pub(crate) index: Index,
    remote: Box<dyn RemoteBlob>,
}

impl PartialLayer {
    /// Opens or begins the copy in `folder` of a layer for a memory or disk of `bytes`.
    pub fn open(
        folder: &Path,
        digest: Digest,
        bytes: u64,
        remote: Box<dyn RemoteBlob>,
    ) -> Result<Self, Error> {
        create_private(folder)?;
        let path = folder.join(digest.to_string());
        let file = File::options().read(true).write(true).create(true).truncate(false).open(&path);
        let copy = Blob { digest, file: file.io_context("create", &path)?, path };
        // This only decides which copy is evicted first.
        let _ = copy.file.set_modified(SystemTime::now());
        let index = Index::read(&copy).or_else(|_| fetch_index(&copy, bytes, &*remote))?;
        if index.changed.end().max(index.discarded.end()) > bytes / PAGE as u64 {
            return Err(Error::damaged(remote, "it holds pages that its snapshot has no room for"));
        }
        Ok(Self { copy, index, remote })
    }

    /// What names it.
    pub fn digest(&self) -> Digest {
        self.copy.digest
    }

    /// The sparse copy, with the index at its end.
    pub fn copy(&self) -> &Blob {
        &self.copy
    }

    /// As [`RemoteBlob::is_kept`].
    pub fn is_kept(&self) -> bool {
        self.remote.is_kept()
    }

    /// How many chunks it has.
    pub fn chunks(&self) -> u64 {
        self.index.chunks()
    }

    /// Fetches all that has not arrived.
    pub fn fetch_all(&self) -> Result<(), Error> {
        self.prefetch(&std::iter::once(0..self.index.chunks()).collect())
    }

    /// Makes sure that `blobs` has the whole layer, which then needs no copy.
    pub fn finish(&self, blobs: &Blobs) -> Result<Blob, Error> {
        if let Ok(blob) = Layer::open_verified(blobs, &self.digest()) {
            return Ok(blob);
        }
        let mut output = BufWriter::with_capacity(WRITE_BUFFER, blobs.new_file()?);
        for number in 0..self.index.chunks() {
            output.write_all(&self.chunk(number)?).io_context("write a layer in", blobs.folder())?;
        }
        let (envelope, _) = read_trailer(&self.copy.file, &self.copy.path)?;
        Index::decode(&envelope, &self.digest(), None, &self.copy.path.display())?;
        let trailer = [&envelope[..], &(envelope.len() as u64).to_le_bytes()].concat();
        let written = output.write_all(&trailer).and_then(|()| Ok(output.into_inner()?));
        let blob = blobs.add_as(written.io_context("write a layer in", blobs.folder())?, self.digest())?;
        let _ = fs::remove_file(&self.copy.path);
        Ok(blob)
    }

    /// Evicts the copies in `folder` that were used longest ago. Whoever has one open keeps it.
    pub fn trim(folder: &Path) {
        let entries = fs::read_dir(folder).into_iter().flatten().flatten();
        let mut copies: Vec<_> =
            entries.filter_map(|entry| Some((entry.metadata().ok()?, entry.path()))).collect();
        copies.sort_by_key(|(metadata, _)| std::cmp::Reverse(metadata.mtime()));
        let mut used = 0;
        for (newer, (metadata, path)) in copies.into_iter().enumerate() {
            used += metadata.blocks() * 512;
            let is_new = metadata.modified().ok().and_then(|time| time.elapsed().ok()) < Some(MIN_LIFE);
            if (used > MAX_BYTES || newer >= MAX_COPIES) && !is_new {
                let _ = fs::remove_file(path);
            }
        }
    }

    /// The piece that holds a chunk.
    fn piece(&self, number: u64) -> Range<u64> {
        let first = number - number % MIN_FETCH;
        first..self.index.chunks().min(first + MIN_FETCH)
    }

    /// Verified chunks, end to end.
    fn fetch(&self, chunks: Range<u64>) -> Result<Vec<u8>, Error> {
        let bytes = read_exactly(&*self.remote, self.index.span(chunks.clone()))?;
        let mut parts = chunks.zip(bytes.chunks(CHUNK));
        parts.try_for_each(|(number, chunk)| self.index.check(number, chunk, &self.remote))?;
        Ok(bytes)
    }

    fn store_chunks(&self, first: u64, chunks: &[u8]) -> Result<(), Error> {
        Ok(self.copy.file.write_all_at(chunks, first * CHUNK as u64).io_context("write", &self.copy.path)?)
    }

    /// The verified pages that one digest covers. They are fetched if they have not arrived.
    pub fn chunk(&self, number: u64) -> Result<Vec<u8>, Error> {
        if number >= self.index.chunks() {
            return Err(Error::OutOfOrder);
        }
        let mut chunk = Vec::new();
        if self.index.read_chunk(&self.copy, number, &mut chunk).is_ok() {
            return Ok(chunk);
        }
        let piece = self.piece(number);
        let bytes = self.fetch(piece.clone())?;
        // A full disk is no reason to stop a guest whose page is at hand.
        let _ = self.store_chunks(piece.start, &bytes);
        Ok(bytes.chunks(CHUNK).nth((number - piece.start) as usize).unwrap_or_default().to_vec())
    }

    /// Fetches these chunks, which is faster than asking for each in turn.
    pub fn prefetch(&self, chunks: &Pages) -> Result<(), Error> {
        if chunks.end() > self.index.chunks() {
            return Err(Error::OutOfOrder);
        }
        let mut missing = Pages::default();
        let mut chunk = Vec::new();
        for number in chunks.runs().flatten() {
            if !missing.contains(number) && self.index.read_chunk(&self.copy, number, &mut chunk).is_err() {
                missing.add(self.piece(number));
            }
        }
        let fetches: Vec<_> = missing.runs().flat_map(|run| pieces(run, MAX_FETCH)).collect();
        in_parallel(&fetches, |run| self.store_chunks(run.start, &self.fetch(run.clone())?)).map(drop)
    }
}

/// Verifies the remote file's index, and puts it at the end of `copy`.
fn fetch_index(copy: &Blob, bytes: u64, remote: &dyn RemoteBlob) -> Result<Index, Error> {
    let cut_short = || Error::damaged(remote, "it is cut short, or its end is overwritten");
    let size = remote.size()?;
    let end = size.checked_sub(8).ok_or_else(cut_short)?;
    let length = read_exactly(remote, end..size)?;
    // A page adds less than 32 bytes to an index.
    let plausible = 1..bytes / PAGE as u64 * 32 + PAGE as u64;
    let start = length.first_chunk().map(|word| u64::from_le_bytes(*word));
    let start = start.filter(|length| plausible.contains(length)).and_then(|length| end.checked_sub(length));
    let start = start.filter(|start| *start <= bytes).ok_or_else(cut_short)?;
    let envelope = read_exactly(remote, start..end)?;
    let index = Index::decode(&envelope, &copy.digest, Some(start), remote)?;
    let written =
        copy.file.set_len(size).and_then(|()| copy.file.write_all_at(&[envelope, length].concat(), start));
    written.io_context("write", &copy.path)?;
    Ok(index)
}

fn read_exactly(remote: &dyn RemoteBlob, range: Range<u64>) -> Result<Vec<u8>, Error> {
    let bytes = remote.read(range.clone())?;
    let is_whole = bytes.len() as u64 == range.end - range.start;
    if is_whole { Ok(bytes) } else { Err(Error::damaged(remote, "it is cut short")) }
}

#[cfg(test)]
mod tests {
    use std::sync::{Arc, Mutex};

    use thawbox_store::Durability;

    use super::*;
    use crate::LayerWriter;

    /// Three pieces, the last of which ends in a short chunk.
    const PAGES: u64 = 131;
    const BYTES: u64 = PAGES * PAGE as u64;

    #[derive(Clone)]
    struct Stored(Arc<Mutex<Vec<u8>>>);

    impl Display for Stored {
        fn fmt(&self, formatter: &mut std::fmt::Formatter) -> std::fmt::Result {
            formatter.write_str("the original")
        }
    }

    impl RemoteBlob for Stored {
        fn size(&self) -> Result<u64, Error> {
            Ok(self.0.lock().unwrap().len() as u64)
        }

        fn read(&self, range: Range<u64>) -> Result<Vec<u8>, Error> {
            Ok(self
                .0
                .lock()
                .unwrap()
                .get(range.start as usize..range.end as usize)
                .unwrap_or_default()
                .into())
        }
    }

    fn stored(folder: &Path) -> (Digest, Stored) {
        let mut writer =
            LayerWriter::new(&Blobs::new(folder.join("first")), BYTES, Durability::Unsynced).unwrap();
        for number in 0..PAGES {
            writer.change(number, &[number as u8 + 1; PAGE]).unwrap();
        }
        let blob = writer.finish().unwrap().unwrap();
        (blob.digest, Stored(Arc::new(Mutex::new(fs::read(blob.path).unwrap()))))
    }

    #[test]
    fn what_has_arrived_outlives_the_original_and_a_hole_is_never_zeros() {
        let folder = tempfile::tempdir().unwrap();
        let (digest, remote) = stored(folder.path());
        let open = || PartialLayer::open(folder.path(), digest, BYTES, Box::new(remote.clone())).unwrap();
        let read = |layer: &PartialLayer, page: u64| {
            layer.chunk(page / 4).map(|chunk| chunk[page as usize % 4 * PAGE])
        };
        open().prefetch(&std::iter::once(1..2).collect()).unwrap();
        assert_eq!(read(&open(), 130).unwrap(), 131);

        remote.0.lock().unwrap().clear();
        let layer = open();
        assert_eq!([read(&layer, 63).unwrap(), read(&layer, 128).unwrap()], [64, 129]);
        assert_eq!(read(&layer, 64).unwrap_err().to_string(), "the original is damaged: it is cut short");
    }

    #[test]
    fn no_changed_byte_is_accepted_and_the_right_ones_make_the_same_file() {
        let folder = tempfile::tempdir().unwrap();
        let (digest, remote) = stored(folder.path());
        let blobs = Blobs::new(folder.path().join("second"));
        let pull = |bytes| {
            PartialLayer::open(folder.path(), digest, bytes, Box::new(remote.clone()))?.finish(&blobs)
        };
        assert!(pull(BYTES / 2).unwrap_err().is_bad_snapshot());
        let size = remote.size().unwrap() as usize;
        for place in [size - 1, size - 8, size - 9, size - 100, BYTES as usize, 0, BYTES as usize - 1] {
            remote.0.lock().unwrap()[place] ^= 1;
            assert!(pull(BYTES).unwrap_err().is_bad_snapshot(), "byte {place}");
            remote.0.lock().unwrap()[place] ^= 1;
        }
        assert!(fs::read(pull(BYTES).unwrap().path).unwrap() == *remote.0.lock().unwrap());
    }
}
