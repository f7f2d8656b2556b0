//! Limits on what one source may unpack to.

use std::cell::Cell;
use std::io::{self, Read};

use crate::tree::Tree;

/// A source may unpack to [`BASE_ALLOWANCE_BYTES`] and so many times its own size.
const MAX_RATIO: u64 = 200;
const BASE_ALLOWANCE_BYTES: u64 = 1 << 30;
const MAX_ENTRIES: u64 = 2_000_000;
const MAX_METADATA_BYTES: u64 = 512 << 20;
/// The size limit of a manifest, an index or a configuration.
pub const MAX_DOCUMENT_BYTES: u64 = 8 << 20;
/// How deep indexes may be nested.
pub const MAX_INDEXES: usize = 8;
pub const MAX_LAYERS: usize = 256;

/// The limit that a source went over.
#[derive(Debug, PartialEq, Eq, thiserror::Error)]
#[allow(missing_docs, reason = "the messages say it")]
pub enum Limit {
    #[error("the image is larger than the limit of {} GiB", Budget::MAX_BYTES >> 30)]
    Bytes,
    #[error("the image's layers are larger than the limit of {} MiB", .0 >> 20)]
    Download(u64),
    #[error(
        "the image looks like a decompression bomb: it unpacks to more than \
         {} GiB plus {MAX_RATIO} times its size",
        BASE_ALLOWANCE_BYTES >> 30
    )]
    Ratio,
    #[error("the image has more than the limit of {MAX_ENTRIES} entries")]
    Entries,
    #[error("the image's names and attributes take more than the limit of {} MiB", MAX_METADATA_BYTES >> 20)]
    Metadata,
}

/// What all layers of an image have used so far.
#[derive(Default)]
pub struct Budget {
    max_bytes: u64,
    stream_bytes: Cell<u64>,
    /// Counted apart from the stream, because a sparse file is larger than its place there.
    file_bytes: Cell<u64>,
    entries: Cell<u64>,
    metadata_bytes: Cell<u64>,
}

impl Budget {
    /// The most that any source may unpack to.
    pub const MAX_BYTES: u64 = 64 << 30;

    /// For a source of this size.
    pub fn new(packed_bytes: u64) -> Self {
        let max_bytes =
            packed_bytes.saturating_mul(MAX_RATIO).saturating_add(BASE_ALLOWANCE_BYTES).min(Self::MAX_BYTES);
        Self { max_bytes, ..Self::default() }
    }

    /// For a source whose size is not known.
    pub fn largest() -> Self {
        Self::new(u64::MAX)
    }

    /// Counts an entry, before its data is read.
    pub fn add_entry(&self, file_bytes: u64, metadata_bytes: usize) -> Result<(), Limit> {
        if add(&self.entries, 1) > MAX_ENTRIES {
            return Err(Limit::Entries);
        }
        if add(&self.metadata_bytes, metadata_bytes as u64) > MAX_METADATA_BYTES {
            return Err(Limit::Metadata);
        }
        self.check_bytes(add(&self.file_bytes, file_bytes))
    }

    /// One entry can imply any number of folders.
    pub fn check_tree(&self, tree: &Tree) -> Result<(), Limit> {
        if tree.id_limit() as u64 > MAX_ENTRIES { Err(Limit::Entries) } else { Ok(()) }
    }

    /// Counts what is read from `stream`, which fails once that is too much.
    pub fn meter(&self, stream: impl Read) -> impl Read {
        Meter { stream, budget: self }
    }

    fn check_bytes(&self, bytes: u64) -> Result<(), Limit> {
        match self.max_bytes {
            allowed if bytes <= allowed => Ok(()),
            Self::MAX_BYTES => Err(Limit::Bytes),
            _ => Err(Limit::Ratio),
        }
    }
}

fn add(total: &Cell<u64>, amount: u64) -> u64 {
    total.set(total.get().saturating_add(amount));
    total.get()
}

struct Meter<'a, R> {
    stream: R,
    budget: &'a Budget,
}

impl<R: Read> Read for Meter<'_, R> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let count = self.stream.read(buffer)?;
        self.budget.check_bytes(add(&self.budget.stream_bytes, count as u64)).map_err(io::Error::other)?;
        Ok(count)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_limit_allows_its_value_and_no_more() {
        let cases = [
            (Budget::new(10), BASE_ALLOWANCE_BYTES + 2000, 0, Limit::Ratio),
            (Budget::largest(), Budget::MAX_BYTES, 0, Limit::Bytes),
            (Budget::largest(), 0, MAX_METADATA_BYTES as usize, Limit::Metadata),
        ];
        for (budget, file_bytes, metadata_bytes, limit) in cases {
            assert_eq!(budget.add_entry(file_bytes, metadata_bytes), Ok(()));
            assert_eq!(budget.add_entry(1, 1), Err(limit));
        }
        let budget = Budget::largest();
        assert!((0..MAX_ENTRIES).all(|_| budget.add_entry(0, 0).is_ok()));
        assert_eq!(budget.add_entry(0, 0), Err(Limit::Entries));
    }

    #[test]
    fn an_endless_stream_is_stopped() {
        let error = io::copy(&mut Budget::new(0).meter(io::repeat(0)), &mut io::sink()).unwrap_err();
        assert_eq!(error.downcast::<Limit>().unwrap(), Limit::Ratio);
    }
}
