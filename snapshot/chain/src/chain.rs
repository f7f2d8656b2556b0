//! The layers of a memory or a disk, read block by block.

use std::collections::BTreeMap;
use std::ops::Range;
use std::sync::Arc;

use thawbox_snapshot::{BLOCK_PAGES, CHUNK_PAGES, Error, Index, Layer, PAGE, Pages, block_pages};
use thawbox_store::{Blob, Blobs, Digest};

use crate::PartialLayer;
use crate::bitmap::Bitmap;

/// An open layer.
#[derive(Clone)]
pub enum StoredLayer {
    /// A file of this host.
    Whole(Arc<Blob>),
    /// It arrives as it is read.
    Partial(Arc<PartialLayer>),
}

impl StoredLayer {
    /// What names it.
    pub fn digest(&self) -> Digest {
        match self {
            Self::Whole(blob) => blob.digest,
            Self::Partial(partial) => partial.digest(),
        }
    }

    /// Whether it has yet to arrive.
    pub fn is_partial(&self) -> bool {
        matches!(self, Self::Partial(_))
    }

    /// The layer as a snapshot in `blobs` needs it: a verified file there, unless its remote store keeps it.
    pub fn adopt(&self, blobs: &Blobs) -> Result<Self, Error> {
        match self {
            Self::Partial(partial) if partial.is_kept() => Ok(self.clone()),
            _ => Ok(Self::Whole(Arc::new(blobs.adopt(&*self.whole(blobs)?, Layer::verify)?))),
        }
    }

    /// Its file, which is made in `blobs` if there is none.
    fn whole(&self, blobs: &Blobs) -> Result<Arc<Blob>, Error> {
        match self {
            Self::Whole(blob) => Ok(Arc::clone(blob)),
            Self::Partial(partial) => Ok(Arc::new(partial.finish(blobs)?)),
        }
    }
}

/// Layers, oldest first, whose indexes have been read and checked.
pub struct Chain {
    pub(crate) layers: Vec<IndexedLayer>,
    /// The size of the memory or the disk.
    pub(crate) bytes: u64,
}

pub(crate) struct IndexedLayer {
    content: Content,
    /// For each block in which it has changed a page, the place of the first such among its packed pages.
    first_slots: BTreeMap<u64, u64>,
}

enum Content {
    Whole(Arc<Blob>, Index),
    Partial(Arc<PartialLayer>),
}

/// What some consecutive layers do to one block of those below them. Pages count from the start of the block.
#[derive(Default)]
pub(crate) struct BlockDiff {
    /// In rising order.
    pub changed: Vec<PackedPage>,
    pub zeroed: Bitmap,
}

#[derive(Clone, Copy)]
pub(crate) struct PackedPage {
    pub page: u64,
    layer: usize,
    /// Its place among the layer's packed pages.
    slot: u64,
}

impl Chain {
    /// Reads the indexes of the `layers` of a memory or a disk of `bytes`.
    pub fn open(layers: &[StoredLayer], bytes: u64) -> Result<Self, Error> {
        let layers = layers.iter().map(|layer| IndexedLayer::open(layer, bytes));
        Ok(Self { layers: layers.collect::<Result<_, _>>()?, bytes })
    }

    /// The blocks in which any layer has changed a page, rising. All others have only ever held zeros.
    pub(crate) fn blocks(&self) -> Vec<u64> {
        let mut blocks: Vec<_> =
            self.layers.iter().flat_map(|layer| layer.first_slots.keys().copied()).collect();
        blocks.sort_unstable();
        blocks.dedup();
        blocks
    }

    /// How `block` after these `layers` differs from what it was before them.
    pub(crate) fn diff(&self, block: u64, layers: Range<usize>) -> BlockDiff {
        let mut before = Bitmap::default();
        for layer in &self.layers[..layers.start] {
            let (changed, discarded) = layer.bitmaps(block);
            before = (before & !discarded) | changed;
        }
        let mut diff = BlockDiff::default();
        let mut covered = Bitmap::default();
        for layer in layers.rev() {
            let (changed, discarded) = self.layers[layer].bitmaps(block);
            if let Some(first_slot) = self.layers[layer].first_slots.get(&block) {
                let visible = changed.pages().zip(*first_slot..).filter(|(page, _)| !covered.contains(*page));
                diff.changed.extend(visible.map(|(page, slot)| PackedPage { page, layer, slot }));
            }
            diff.zeroed = diff.zeroed | (before & discarded & !changed & !covered);
            covered = covered | changed | discarded;
        }
        diff.changed.sort_unstable_by_key(|packed| packed.page);
        diff
    }

    /// Appends the verified content of `pages` to `output`.
    pub(crate) fn read(&self, pages: &[PackedPage], output: &mut Vec<u8>) -> Result<(), Error> {
        output.reserve(pages.len() * PAGE);
        // Each layer's latest chunk, with its number.
        let mut chunks = vec![(None, Vec::new()); self.layers.len()];
        for PackedPage { layer, slot, .. } in pages {
            let (cached, chunk) = &mut chunks[*layer];
            let number = slot / CHUNK_PAGES;
            if cached.replace(number) != Some(number) {
                match &self.layers[*layer].content {
                    Content::Whole(blob, index) => index.read_chunk(blob, number, chunk)?,
                    Content::Partial(partial) => *chunk = partial.chunk(number)?,
                }
            }
            output.extend_from_slice(&chunk.as_chunks::<PAGE>().0[(slot % CHUNK_PAGES) as usize]);
        }
        Ok(())
    }

    /// Makes sure that all of `block` has arrived, and is sound.
    pub fn fetch_block(&self, block: u64) -> Result<(), Error> {
        if block >= (self.bytes / PAGE as u64).div_ceil(BLOCK_PAGES) {
            return Err(Error::OutOfOrder);
        }
        let pages = self.diff(block, 0..self.layers.len()).changed;
        self.prefetch(pages.iter().copied())?;
        self.read(&pages, &mut Vec::new())
    }

    /// Downloads those of `pages` that have not arrived, several at a time.
    pub(crate) fn prefetch(&self, pages: impl Iterator<Item = PackedPage>) -> Result<(), Error> {
        let mut wanted = vec![Pages::default(); self.layers.len()];
        for PackedPage { layer, slot, .. } in pages {
            wanted[layer].add(slot / CHUNK_PAGES..slot / CHUNK_PAGES + 1);
        }
        for (layer, chunks) in self.layers.iter().zip(wanted) {
            if let Content::Partial(partial) = &layer.content {
                partial.prefetch(&chunks)?;
            }
        }
        Ok(())
    }
}

impl IndexedLayer {
    fn open(layer: &StoredLayer, bytes: u64) -> Result<Self, Error> {
        let content = match layer {
            StoredLayer::Whole(blob) => Content::Whole(Arc::clone(blob), Index::read(blob)?),
            StoredLayer::Partial(partial) => Content::Partial(Arc::clone(partial)),
        };
        let changed = &content.index().changed;
        if changed.end() > bytes / PAGE as u64 {
            return Err(Error::damaged(layer.digest(), "it holds pages that its snapshot has no room for"));
        }
        let mut first_slots = BTreeMap::new();
        let mut slot = 0;
        for block in changed.blocks().runs().flatten() {
            first_slots.insert(block, slot);
            slot += changed.within(block_pages(block)).map(|run| run.end - run.start).sum::<u64>();
        }
        Ok(Self { content, first_slots })
    }

    /// The pages of `block` that it changes, and those that it discards. A page that is in both is changed.
    pub fn bitmaps(&self, block: u64) -> (Bitmap, Bitmap) {
        let index = self.content.index();
        (Bitmap::of(&index.changed, block), Bitmap::of(&index.discarded, block))
    }
}

impl Content {
    fn index(&self) -> &Index {
        match self {
            Self::Whole(_, index) => index,
            Self::Partial(partial) => &partial.index,
        }
    }
}
