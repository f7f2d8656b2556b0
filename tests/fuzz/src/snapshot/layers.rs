//! Layers, read as a disk and as a memory.

use std::fs;
use std::sync::Arc;

use thawbox_chain::{BlockSource, Sharing, StoredLayer};
use thawbox_protocol::monitor::BlockPart;
use thawbox_snapshot::{Error, Layer, LayerStack, PAGE, Page};
use thawbox_test_support::{Input, reached, scratch_root};

use super::{Forgery, PAGES};

/// Reads a stack of forged layers.
pub fn layers(data: &[u8]) {
    let mut input = Input::new(data);
    let folder = tempfile::tempdir_in(scratch_root()).unwrap();
    let mut forgeries = Vec::new();
    let mut paths = Vec::new();
    let mut are_verified = true;
    for number in 0..=input.below(3) {
        let forgery = Forgery::new(&mut input);
        let path = folder.path().join(number.to_string()).join(forgery.name.to_string());
        fs::create_dir(path.parent().unwrap()).and_then(|()| fs::write(&path, &forgery.file)).unwrap();
        let is_verified = Layer::verify(&Layer::open(&path).unwrap()).is_ok();
        assert!(is_verified || !forgery.is_sound);
        are_verified &= is_verified;
        paths.push(path);
        forgeries.push(forgery);
    }
    let mut stack = LayerStack::open(&paths).unwrap();
    let mut page = [0; PAGE];
    let Ok(stored) = stack.stored().inspect_err(|error| assert!(error.is_bad_snapshot() && !are_verified))
    else {
        return reached("refused index");
    };
    for number in 0..PAGES {
        match stack.read(number, &mut page) {
            Ok(()) => assert!(page == Forgery::expected(&forgeries, number), "page {number} is wrong"),
            Err(error) => {
                assert!(error.is_bad_snapshot() && !are_verified && stored.contains(number), "{error}");
                reached("refused page");
            }
        }
    }

    let layers = paths.iter().map(|path| StoredLayer::Whole(Arc::new(Layer::open(path).unwrap())));
    let sharing = Sharing { layers: input.below(4) as usize, dense_blocks: input.any(), tenant: None };
    match restore(&Vec::from_iter(layers), sharing) {
        Ok(memory) => {
            assert!((0..).zip(memory).all(|(number, page)| page == Forgery::expected(&forgeries, number)));
            reached("restored memory");
        }
        Err(error) => assert!(error.is_bad_snapshot() && !forgeries.iter().all(|layer| layer.is_sound)),
    }
}

/// Puts the memory together as a monitor would. It is less than a block.
fn restore(layers: &[StoredLayer], sharing: Sharing) -> Result<Vec<Page>, Error> {
    let source = BlockSource::new(layers, PAGES * PAGE as u64, sharing)?;
    let mut memory = vec![[0; PAGE]; PAGES as usize];
    for block in &source.plan().blocks {
        for part in [BlockPart::Base, BlockPart::Patch] {
            let (changes, content) = source.read(block.number, part)?;
            for (page, content) in changes.changed.into_iter().flatten().zip(content.as_chunks().0) {
                memory[page] = *content;
            }
            for run in changes.zeroed {
                memory[run].fill([0; PAGE]);
            }
        }
    }
    Ok(memory)
}

#[test]
fn seeded() {
    thawbox_test_support::check_seeds(layers, 1500, &["refused index", "refused page", "restored memory"]);
}
