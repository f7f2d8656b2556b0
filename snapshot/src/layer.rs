//! One generation of changes to memory or a disk: the changed pages packed in rising order, then an index.
//!
//! The index holds a digest of each chunk of packed pages, and the digest of the index names the layer. So
//! a name vouches for every byte, and yet one page can be verified without reading the others.

use std::fmt::Display;
use std::fs::File;
use std::io::{BufWriter, Write};
use std::ops::Range;
use std::os::unix::fs::FileExt;
use std::path::Path;

use serde::{Deserialize, Serialize};
use thawbox_store::{AtomicFile, Blob, Blobs, Digest, IoContext};

use crate::envelope::{Envelope, digest_in, read_trailer};
use crate::{Error, PAGE, Page, Pages};

const ENVELOPE: Envelope = Envelope { name: "snapshot layer", magic: *b"THAWLAYR", version: 1 };
/// How many packed pages one digest covers.
pub(crate) const CHUNK_PAGES: u64 = 4;
/// The bytes of a chunk. Only the last of a layer can have fewer.
pub const CHUNK: usize = CHUNK_PAGES as usize * PAGE;
pub(crate) const WRITE_BUFFER: usize = 1 << 20;

/// A page that is in neither set is inherited from the layer below.
#[derive(Default, Serialize, Deserialize)]
pub(crate) struct Index {
    pub changed: Pages,
    pub discarded: Pages,
    /// The chunks' digests, end to end.
    #[serde(with = "serde_bytes")]
    digests: Vec<u8>,
}

/// An open layer, of which nothing has been read yet.
pub enum Layer {
    /// A file of this host.
    File(Blob),
    /// The layer with this digest, of which the parts have to be asked for.
    Remote(Digest, Box<dyn ChunkSource>),
}

/// Hands out the parts of one layer.
pub trait ChunkSource: Send {
    /// The envelope of its index.
    fn index(&self) -> Result<Vec<u8>, Error>;
    /// The packed pages that one digest covers.
    fn chunk(&self, number: u64) -> Result<Vec<u8>, Error>;
    /// Gets these chunks ready, which is faster than asking for each in turn.
    fn prefetch(&self, chunks: &Pages) -> Result<(), Error>;
}

impl Layer {
    /// Opens the layer at `path`, whose file name is its digest.
    pub fn open(path: &Path) -> Result<Self, Error> {
        let digest = path.file_name().and_then(|name| Digest::parse(name.to_str()?));
        let digest =
            digest.ok_or_else(|| Error::Foreign { what: path.display().to_string(), kind: ENVELOPE.name })?;
        Ok(Self::File(Blob {
            digest,
            file: File::open(path).io_context("open", path)?,
            path: path.to_owned(),
        }))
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

    pub(crate) fn index(&self) -> Result<Index, Error> {
        match self {
            Self::File(blob) => Index::read(blob),
            Self::Remote(digest, source) => Index::decode(&source.index()?, digest, None, digest),
        }
    }

    /// Fills `chunk` with verified pages.
    pub(crate) fn read_chunk(&self, index: &Index, number: u64, chunk: &mut Vec<u8>) -> Result<(), Error> {
        match self {
            Self::File(blob) => index.read_chunk(blob, number, chunk),
            Self::Remote(digest, source) => {
                *chunk = source.chunk(number)?;
                index.check(number, chunk, digest)
            }
        }
    }
}

impl Index {
    pub(crate) fn read(blob: &Blob) -> Result<Self, Error> {
        let (envelope, data_bytes) = read_trailer(&blob.file, &blob.path)?;
        Self::decode(&envelope, &blob.digest, Some(data_bytes), &blob.path.display())
    }

    /// Checks an envelope against its layer's name, and against the bytes before it if those are known.
    pub(crate) fn decode(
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

    pub(crate) fn chunks(&self) -> u64 {
        self.digests().len() as u64
    }

    /// The bytes of the file that these chunks take. Only the last chunk can be short.
    pub(crate) fn span(&self, chunks: Range<u64>) -> Range<u64> {
        let is_last = chunks.end == self.chunks();
        let pages = if is_last { self.changed.count() } else { chunks.end * CHUNK_PAGES };
        chunks.start * CHUNK as u64..pages * PAGE as u64
    }

    /// Fills `chunk` with verified pages.
    pub(crate) fn read_chunk(&self, blob: &Blob, number: u64, chunk: &mut Vec<u8>) -> Result<(), Error> {
        let span = self.span(number..number + 1);
        chunk.resize((span.end - span.start) as usize, 0);
        blob.file.read_exact_at(chunk, span.start).io_context("read", &blob.path)?;
        self.check(number, chunk, &blob.path.display())
    }

    pub(crate) fn check(&self, number: u64, chunk: &[u8], what: &dyn Display) -> Result<(), Error> {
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

/// Writes a layer. Pages must come in rising order, and their source is not trusted to keep to that.
pub struct LayerWriter {
    blobs: Blobs,
    output: BufWriter<AtomicFile>,
    index: Index,
    chunk: Vec<u8>,
    /// The pages that may still be written.
    remaining: Range<u64>,
}

impl LayerWriter {
    /// Starts a layer for a memory or disk of `bytes`.
    pub fn new(blobs: &Blobs, bytes: u64) -> Result<Self, Error> {
        Ok(Self {
            blobs: blobs.clone(),
            output: BufWriter::with_capacity(WRITE_BUFFER, blobs.new_file()?),
            index: Index::default(),
            chunk: Vec::with_capacity(CHUNK),
            remaining: 0..bytes / PAGE as u64,
        })
    }

    /// Records the new content of page `number`.
    pub fn change(&mut self, number: u64, content: &Page) -> Result<(), Error> {
        let run = self.advance(number..number.saturating_add(1))?;
        self.index.changed.add(run);
        self.chunk.extend_from_slice(content);
        if self.chunk.len() == CHUNK { self.end_chunk() } else { Ok(()) }
    }

    /// Records that `pages` hold only zeros.
    pub fn discard(&mut self, pages: Range<u64>) -> Result<(), Error> {
        let run = self.advance(pages)?;
        self.index.discarded.add(run);
        Ok(())
    }

    /// Stores the layer durably, unless it would change nothing.
    pub fn finish(mut self) -> Result<Option<Blob>, Error> {
        if self.remaining.start == 0 {
            return Ok(None);
        }
        if !self.chunk.is_empty() {
            self.end_chunk()?;
        }
        let (trailer, digest) = ENVELOPE.trailer(&self.index);
        let written = self.output.write_all(&trailer).and_then(|()| Ok(self.output.into_inner()?));
        let file = written.io_context("write a layer in", self.blobs.folder())?;
        Ok(Some(self.blobs.add_as(file, digest)?))
    }

    fn advance(&mut self, run: Range<u64>) -> Result<Range<u64>, Error> {
        if run.is_empty() || run.start < self.remaining.start || run.end > self.remaining.end {
            return Err(Error::OutOfOrder);
        }
        self.remaining.start = run.end;
        Ok(run)
    }

    fn end_chunk(&mut self) -> Result<(), Error> {
        self.index.digests.extend(Digest::of(&self.chunk).0);
        self.output.write_all(&self.chunk).io_context("write a layer in", self.blobs.folder())?;
        self.chunk.clear();
        Ok(())
    }
}
