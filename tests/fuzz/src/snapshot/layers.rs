//! Stacks of layers, from files and from remote sources.

use std::fs;

use thawbox_pager::{Coverage, SharedPageCache};
use thawbox_snapshot::{CHUNK, ChunkSource, Error, Layer, LayerStack, Manifest, PAGE, Pages, VmSize};
use thawbox_test_support::{Input, reached, scratch_root};

use super::{Forgery, PAGES, manifest};

/// Hands out the parts of a layer's file, and checks nothing.
struct Unchecked {
    pages: Vec<u8>,
    envelope: Vec<u8>,
}

impl ChunkSource for Unchecked {
    fn index(&self) -> Result<Vec<u8>, Error> {
        Ok(self.envelope.clone())
    }

    fn chunk(&self, number: u64) -> Result<Vec<u8>, Error> {
        Ok(self.pages.chunks(CHUNK).nth(number as usize).unwrap_or_default().into())
    }

    fn prefetch(&self, _: &Pages) -> Result<(), Error> {
        Ok(())
    }
}

/// Reads and stages a stack of forged layers.
pub fn layers(data: &[u8]) {
    let mut input = Input::new(data);
    let folder = tempfile::tempdir_in(scratch_root()).unwrap();
    let mut forgeries = Vec::new();
    let mut opened = Vec::new();
    let mut are_verified = true;
    for number in 0..=input.below(3) {
        let forgery = Forgery::new(&mut input);
        let path = folder.path().join(number.to_string()).join(forgery.name.to_string());
        fs::create_dir(path.parent().unwrap()).and_then(|()| fs::write(&path, &forgery.file)).unwrap();
        let layer = Layer::open(&path).unwrap();
        let is_verified = matches!(&layer, Layer::File(blob) if Layer::verify(blob).is_ok());
        assert!(is_verified || !forgery.is_sound);
        are_verified &= is_verified;
        let is_remote = input.one_in(4) && (!is_verified || forgery.is_sound);
        opened.push(if is_remote { as_remote(&forgery) } else { layer });
        forgeries.push(forgery);
    }
    let mut stack = LayerStack::of(opened);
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
    // The monitor checks a size before it stages anything.
    let size = VmSize { cpus: 1, memory: 8 << 20, disk: 0 };
    let forged = Manifest { size, ..manifest::make(&mut input) };
    let Ok(manifest) = Manifest::decode(&forged.encode(), &"it") else { return };
    let cache = SharedPageCache::new(folder.path().join("stage"));
    let coverage = input.pick(&[Coverage::Whole, Coverage::WorkingSets]);
    match cache.prepare(&manifest, coverage, &mut stack) {
        Ok(()) => {
            assert!(stored.end() <= size.memory / PAGE as u64 && cache.open(&manifest, coverage).is_some());
            reached("staged stack");
        }
        Err(error) => assert!(error.is_bad_snapshot() && !forgeries.iter().all(|layer| layer.is_sound)),
    }
}

fn as_remote(forgery: &Forgery) -> Layer {
    let body = &forgery.file[..forgery.file.len().saturating_sub(size_of::<u64>())];
    let (pages, envelope) = body.split_at(forgery.packed().len().min(body.len()));
    Layer::Remote(forgery.name, Box::new(Unchecked { pages: pages.into(), envelope: envelope.into() }))
}

#[test]
fn seeded() {
    thawbox_test_support::check_seeds(layers, 1500, &["refused index", "refused page", "staged stack"]);
}
