//! Random chains, against a model that applies their changes in order.

use std::sync::Arc;

use fastrand::Rng;
use thawbox_protocol::monitor::BlockPart;
use thawbox_snapshot::{BLOCK_PAGES, Layer, PAGE};
use thawbox_store::{Blobs, Durability};

use crate::{BlockSource, Chain, LayerWriter, Sharing, StoredLayer};

const BLOCK: usize = BLOCK_PAGES as usize;
const PAGES: usize = 3 * BLOCK;
const BYTES: u64 = (PAGES * PAGE) as u64;

/// The byte that each page is full of.
type Model = Vec<u8>;

/// A layer in which each listed page is filled with a byte. Zero discards it.
fn layer(
    blobs: &Blobs,
    model: &mut Model,
    pages: impl IntoIterator<Item = (usize, u8)>,
) -> Option<StoredLayer> {
    let mut writer = LayerWriter::new(blobs, BYTES, Durability::Unsynced).unwrap();
    for (page, fill) in pages {
        model[page] = fill;
        match fill {
            0 => writer.discard(page as u64..page as u64 + 1).unwrap(),
            _ => writer.change(page as u64, &[fill; PAGE]).unwrap(),
        }
    }
    let blob = writer.finish().unwrap()?;
    Layer::verify(&blob).unwrap();
    Some(StoredLayer::Whole(Arc::new(blob)))
}

/// It leaves each block alone, changes a few of its pages or most, or frees it.
fn random_layer(blobs: &Blobs, model: &mut Model, rng: &mut Rng) -> Option<StoredLayer> {
    let mut changes = Vec::new();
    for first in (0..PAGES).step_by(BLOCK) {
        let (percent, highest) = rng.choice([(0, 0), (3, 9), (30, 9), (90, 200), (100, 0)]).unwrap();
        let pages = Vec::from_iter((first..first + BLOCK).filter(|_| rng.u8(..100) < percent));
        changes.extend(pages.into_iter().map(|page| (page, rng.u8(..=highest))));
    }
    layer(blobs, model, changes)
}

/// Puts memory together from these `parts` of each block, as a monitor would.
fn restore(source: &BlockSource, parts: &[BlockPart]) -> Model {
    let mut memory = vec![0; PAGES];
    for plan in &source.plan().blocks {
        let block = &mut memory[plan.number as usize * BLOCK..][..BLOCK];
        for part in parts.iter().filter(|part| **part != BlockPart::Patch || plan.is_patched) {
            let (changes, content) = source.read(plan.number, *part).unwrap();
            assert!(*part != BlockPart::Base || plan.copy.is_some() || content.is_empty());
            for (page, content) in changes.changed.into_iter().flatten().zip(content.as_chunks::<PAGE>().0) {
                assert!(*content == [content[0]; PAGE]);
                block[page] = content[0];
            }
            for run in changes.zeroed {
                block[run].fill(0);
            }
        }
    }
    memory
}

fn read_all(layers: &[StoredLayer]) -> Model {
    restore(&BlockSource::new(layers, BYTES, Sharing::default()).unwrap(), &[BlockPart::Whole])
}

#[test]
fn bases_with_their_patches_and_merged_layers_read_as_the_changes_applied_in_order() {
    for seed in 0..25 {
        let folder = tempfile::tempdir().unwrap();
        let blobs = Blobs::new(folder.path().into());
        let mut rng = Rng::with_seed(seed);
        let mut model = vec![0; PAGES];
        let mut layers = Vec::from_iter((0..5).filter_map(|_| random_layer(&blobs, &mut model, &mut rng)));
        assert_eq!(read_all(&layers), model, "seed {seed}");
        for shared in 0..=layers.len() {
            let sharing = Sharing { layers: shared, dense_blocks: rng.bool(), tenant: None };
            let source = BlockSource::new(&layers, BYTES, sharing).unwrap();
            assert_eq!(
                restore(&source, &[BlockPart::Base, BlockPart::Patch]),
                model,
                "seed {seed}, {sharing:?}"
            );
            assert!(shared < layers.len() || source.plan().blocks.iter().all(|block| !block.is_patched));
        }
        let start = rng.usize(..layers.len());
        let merged = Chain::open(&layers, BYTES).unwrap().merge(start, &blobs, Durability::Unsynced).unwrap();
        layers.splice(start.., merged.map(|blob| StoredLayer::Whole(Arc::new(blob))));
        assert_eq!(read_all(&layers), model, "seed {seed}, merged from {start}");
    }
}

#[test]
fn a_child_shares_its_parents_other_blocks_but_never_with_another_tenant() {
    let folder = tempfile::tempdir().unwrap();
    let blobs = Blobs::new(folder.path().into());
    let mut model = vec![0; PAGES];
    let layers =
        [vec![(0, 1), (BLOCK, 1)], vec![(BLOCK, 2)]].map(|pages| layer(&blobs, &mut model, pages).unwrap());
    let copies = |depth, tenant| {
        let sharing = Sharing { layers: depth, dense_blocks: false, tenant };
        BlockSource::new(&layers[..depth], BYTES, sharing).unwrap().plan().copies.clone()
    };
    let child = copies(2, Some("a"));
    assert_eq!((child.len(), &child[..1]), (2, &copies(1, Some("a"))[..]));
    for other in [Some("b"), Some(""), None] {
        assert!(copies(2, other).iter().all(|name| !child.contains(name)));
    }
}

#[test]
fn a_merge_is_due_once_a_third_of_the_own_layers_is_dead_or_half_of_all() {
    let folder = tempfile::tempdir().unwrap();
    let blobs = Blobs::new(folder.path().into());
    let start = |generations: &[(usize, u8)]| {
        let write = |&(pages, fill)| layer(&blobs, &mut vec![0; PAGES], (0..pages).map(|page| (page, fill)));
        Chain::open(&Vec::from_iter(generations.iter().filter_map(write)), BYTES).unwrap().merge_start(1)
    };
    assert_eq!(start(&[(1000, 1), (100, 2), (50, 3)]), None);
    assert_eq!(start(&[(1000, 1), (100, 2), (51, 3)]), Some(1));
    assert_eq!(start(&[(1000, 1), (500, 2), (10, 3), (10, 4)]), Some(2));
    assert_eq!(start(&[(1000, 1), (500, 0)]), None);
    assert_eq!(start(&[(1000, 1), (501, 0)]), Some(0));
}
