//! Decides which blocks of a snapshot's memory its clones share, and reads them for a monitor.
//!
//! A *shared copy* holds blocks as they were after one layer, and belongs to one tenant. Each block is taken from the
//! copy of the last layer that has changed it, so a snapshot shares all other blocks with its parent and siblings.

use std::sync::{Arc, Mutex};

use thawbox_protocol::lock;
use thawbox_protocol::monitor::{BlockChanges, BlockPart, BlockPlan, MemoryPlan};
use thawbox_snapshot::{BLOCK_PAGES, Error, Pages};
use thawbox_store::Digest;

use crate::bitmap::Bitmap;
use crate::chain::BlockDiff;
use crate::{Chain, StoredLayer};

/// With this many changed pages, a block is handled whole. Patching it would take longer, and split its huge page.
const DENSE: u64 = BLOCK_PAGES / 2;

/// Which layers of a snapshot's memory get shared copies, and for whom.
#[derive(Clone, Copy, Debug, Default)]
pub struct Sharing<'a> {
    /// How many of the oldest layers are shared whole. The changes of the others are patches.
    pub layers: usize,
    /// Whether those others still share the blocks that they have mostly rewritten. Forks do, since many start
    /// from one layer.
    pub dense_blocks: bool,
    /// Only this tenant's guests get the same copies.
    pub tenant: Option<&'a str>,
}

/// The memory of a snapshot, as one guest gets it.
pub struct BlockSource {
    plan: MemoryPlan,
    /// For each of the plan's copies, how many layers it holds.
    depths: Vec<usize>,
    layers: Vec<StoredLayer>,
    bytes: u64,
    /// The indexes take 2 MiB for each GiB, and a guest whose blocks are all shared never needs them again.
    chain: Mutex<Option<Arc<Chain>>>,
}

impl BlockSource {
    /// Plans the restore of a memory of `bytes`.
    pub fn new(layers: &[StoredLayer], bytes: u64, sharing: Sharing) -> Result<Self, Error> {
        let chain = Chain::open(layers, bytes)?;
        let mut depths = Vec::new();
        let mut blocks = Vec::new();
        for number in chain.blocks() {
            let Some((depth, is_patched)) = plan_block(&chain, number, sharing) else { continue };
            if depth > 0 && !depths.contains(&depth) {
                depths.push(depth);
            }
            let copy = depths.iter().position(|known| *known == depth);
            blocks.push(BlockPlan { number, copy, is_patched });
        }
        let copies = depths.iter().map(|depth| copy_name(&layers[..*depth], sharing.tenant)).collect();
        let chain = blocks.iter().any(|block| block.is_patched).then(|| Arc::new(chain));
        Ok(Self {
            plan: MemoryPlan { copies, blocks },
            depths,
            layers: layers.into(),
            bytes,
            chain: chain.into(),
        })
    }

    /// What its monitor is told.
    pub fn plan(&self) -> &MemoryPlan {
        &self.plan
    }

    /// The names of its copies that hold more than the first `layers`.
    pub fn copies_above(&self, layers: usize) -> Vec<String> {
        let copies = self.depths.iter().zip(&self.plan.copies);
        copies.filter(|(depth, _)| **depth > layers).map(|(_, name)| name.clone()).collect()
    }

    /// Reads and verifies a part of a block, and returns its pages and their content.
    pub fn read(&self, block: u64, part: BlockPart) -> Result<(BlockChanges, Vec<u8>), Error> {
        let chain = self.chain()?;
        let diff = self.diff(&chain, block, part)?;
        let mut content = Vec::new();
        chain.read(&diff.changed, &mut content)?;
        let runs = |pages: &mut dyn Iterator<Item = u64>| {
            let pages: Pages = pages.map(|page| page..page + 1).collect();
            pages.runs().map(|run| run.start as usize..run.end as usize).collect()
        };
        let changed = runs(&mut diff.changed.iter().map(|packed| packed.page));
        Ok((BlockChanges { changed, zeroed: runs(&mut diff.zeroed.pages()) }, content))
    }

    /// Downloads what these parts need and has not arrived, which is faster than reading each in turn.
    pub fn prefetch(&self, parts: &[(u64, BlockPart)]) -> Result<(), Error> {
        if !self.layers.iter().any(StoredLayer::is_partial) {
            return Ok(());
        }
        let chain = self.chain()?;
        let diffs = parts.iter().filter_map(|(block, part)| self.diff(&chain, *block, *part).ok());
        chain.prefetch(diffs.flat_map(|diff| diff.changed))
    }

    fn diff(&self, chain: &Chain, block: u64, part: BlockPart) -> Result<BlockDiff, Error> {
        let found = self.plan.blocks.binary_search_by_key(&block, |plan| plan.number);
        let depth =
            self.plan.blocks[found.or(Err(Error::OutOfOrder))?].copy.map_or(0, |copy| self.depths[copy]);
        let layers = match part {
            BlockPart::Base => 0..depth,
            BlockPart::Patch => depth..self.layers.len(),
            BlockPart::Whole => 0..self.layers.len(),
        };
        Ok(chain.diff(block, layers))
    }

    fn chain(&self) -> Result<Arc<Chain>, Error> {
        let mut chain = lock(&self.chain);
        match &*chain {
            Some(chain) => Ok(Arc::clone(chain)),
            None => Ok(Arc::clone(chain.insert(Arc::new(Chain::open(&self.layers, self.bytes)?)))),
        }
    }
}

/// How many layers make up a block's base, and whether it has a patch. `None` means that it holds only zeros.
fn plan_block(chain: &Chain, block: u64, sharing: Sharing) -> Option<(usize, bool)> {
    let mut depth = 0;
    let mut stored = Bitmap::default();
    let mut patch = Bitmap::default();
    for (index, layer) in chain.layers.iter().enumerate() {
        let (changed, discarded) = layer.bitmaps(block);
        let touched = changed | (discarded & stored);
        stored = (stored & !discarded) | changed;
        patch = patch | touched;
        let is_shared = if index < sharing.layers {
            !touched.is_empty()
        } else {
            sharing.dense_blocks && (patch & stored).count() >= DENSE
        };
        if is_shared || stored.is_empty() {
            depth = if stored.is_empty() { 0 } else { index + 1 };
            patch = Bitmap::default();
        }
    }
    (!stored.is_empty()).then(|| (if patch.count() >= DENSE { 0 } else { depth }, !patch.is_empty()))
}

/// It begins with the digest of the newest of `layers`, so that all tenants' copies of that can be found.
fn copy_name(layers: &[StoredLayer], tenant: Option<&str>) -> String {
    let digests: Vec<_> = layers.iter().map(|layer| layer.digest().0).collect();
    let tenant = tenant.map(str::as_bytes);
    let key =
        Digest::of_parts(&[digests.as_flattened(), &[tenant.is_some().into()], tenant.unwrap_or_default()]);
    format!("{}.{key}", Digest(digests[digests.len() - 1]))
}
