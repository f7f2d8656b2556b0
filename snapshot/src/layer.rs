//! One generation of changes to memory or a disk: the changed pages packed in rising order, then an index.
//!
//! The index holds a digest of each chunk of packed pages, and the digest of the index names the layer. So
//! a name vouches for every byte, and yet one page can be verified without reading the others.

use std::fmt::Display;
use std::fs::File;
use std::ops::Range;
use std::os::unix::fs::FileExt;
use std::path::Path;

use serde::{Deserialize, Serialize};
use thawbox_store::{Blob, Blobs, Digest, IoContext};

use crate::envelope::{Envelope, digest_in, read_trailer};
use crate::{Error, PAGE, Pages};

const ENVELOPE: Envelope = Envelope { name: "snapshot layer", magic: *b"THAWLAYR", version: 1 };
/// How many packed pages one digest covers.
pub const CHUNK_PAGES: u64 = 4;
/// The bytes of a chunk. Only the last of a layer can have fewer.
pub const CHUNK: usize = CHUNK_PAGES as usize * PAGE;

/// What a layer holds. A page that is in neither set is inherited from the layer below.
#[derive(Default, Serialize, Deserialize)]
pub struct Index {
    /// The pages that are packed in the file.
    pub changed: Pages,
    /// Those that hold only zeros.
    pub discarded: Pages,
    /// The chunks' digests, end to end.
    #[serde(with = "serde_bytes")]
    pub digests: Vec<u8>,
}

/// The ways to open and check a layer's file.
pub struct Layer;

impl Layer {
    /// Opens the layer at `path`, whose file name is its digest.
    pub fn open(path: &Path) -> Result<Blob, Error> {
        let digest = path.file_name().and_then(|name| Digest::parse(name.to_str()?));
        let digest =
            digest.ok_or_else(|| Error::Foreign { what: path.display().to_string(), kind: ENVELOPE.name })?;
        Ok(Blob { digest, file: File::open(path).io_context("open", path)?, path: path.to_owned() })
    }

    /// Opens a stored layer, and reads it through if its file has been touched since it was last checked.
    pub fn open_checked(blobs: &Blobs, digest: &Digest) -> Result<Blob, Error> {
        blobs.open_checked(digest, Self::verify)
    }

    /// Opens a stored layer, and reads it through unless that has been done since the host booted.
    pub fn open_verified(blobs: &Blobs, digest: &Digest) -> Result<Blob, Error> {
        blobs.open_verified(digest, Self::verify)
    }

    /// Reads all of a layer, and checks it against its name.
    pub fn verify(blob: &Blob) -> Result<(), Error> {
        let index = Index::read(blob)?;
        let mut chunk = Vec::new();
        (0..index.chunks()).try_for_each(|number| index.read_chunk(blob, number, &mut chunk))
    }
}

impl Index {
    /// What ends the layer's file, and the layer's name.
    pub fn trailer(&self) -> (Vec<u8>, Digest) {
        ENVELOPE.trailer(self)
    }

    /// Reads a layer's index, and checks it against the layer's name.
    pub fn read(blob: &Blob) -> Result<Self, Error> {
        let (envelope, data_bytes) = read_trailer(&blob.file, &blob.path)?;
        Self::decode(&envelope, &blob.digest, Some(data_bytes), &blob.path.display())
    }

    /// Checks an envelope against its layer's name, and against the bytes before it if those are known.
    pub fn decode(
        envelope: &[u8],
        name: &Digest,
        data_bytes: Option<u64>,
        what: &dyn Display,
    ) -> Result<Self, Error> {
        let index: Self = ENVELOPE.unwrap(envelope, what)?;
        let pages = index.changed.count();
        if digest_in(envelope) != *name {
            return Err(Error::damaged(what, "it is not the layer that its name says"));
        }
        let fits = data_bytes.is_none_or(|bytes| pages.checked_mul(PAGE as u64) == Some(bytes));
        if !fits || pages.div_ceil(CHUNK_PAGES) != index.chunks() {
            return Err(Error::damaged(what, "its size does not match its index"));
        }
        Ok(index)
    }

    fn digests(&self) -> &[[u8; 32]] {
        self.digests.as_chunks().0
    }

    /// How many chunks the layer has.
    pub fn chunks(&self) -> u64 {
        self.digests().len() as u64
    }

    /// The bytes of the file that these chunks take. Only the last chunk can be short.
    pub fn span(&self, chunks: Range<u64>) -> Range<u64> {
        let is_last = chunks.end == self.chunks();
        let pages = if is_last { self.changed.count() } else { chunks.end * CHUNK_PAGES };
        chunks.start * CHUNK as u64..pages * PAGE as u64
    }

    /// Fills `chunk` with verified pages.
    pub fn read_chunk(&self, blob: &Blob, number: u64, chunk: &mut Vec<u8>) -> Result<(), Error> {
        let span = self.span(number..number + 1);
        chunk.resize((span.end - span.start) as usize, 0);
        blob.file.read_exact_at(chunk, span.start).io_context("read", &blob.path)?;
        self.check(number, chunk, &blob.path.display())
    }

    /// Fails unless `chunk` is the one with this number, in the layer that errors call `what`.
    pub fn check(&self, number: u64, chunk: &[u8], what: &dyn Display) -> Result<(), Error> {
        if self.digests().get(number as usize) != Some(&Digest::of(chunk).0) {
            return Err(Error::damaged(what, "a page does not match its checksum"));
        }
        // Whoever made the index may have taken the digest of too few bytes.
        let span = self.span(number..number + 1);
        if chunk.len() as u64 != span.end - span.start {
            return Err(Error::damaged(what, "its size does not match its index"));
        }
        Ok(())
    }
}
