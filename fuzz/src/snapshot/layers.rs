//! Stacks of layers, from files and from suppliers.

use std::fs;

use thawbox_fuzz_kit::{Input, reached, scratch_root};
use thawbox_snapshot::staging::{Extent, Stage};
use thawbox_snapshot::{CHUNK, Error, Layer, Manifest, PAGE, Pages, Shape, Stack, Supplier};

use super::{Forgery, PAGES, manifest};

/// Hands out the parts of a layer's file, and checks nothing.
struct Careless {
    pages: Vec<u8>,
    envelope: Vec<u8>,
}

impl Supplier for Careless {
    fn index(&self) -> Result<Vec<u8>, Error> {
        Ok(self.envelope.clone())
    }

    fn chunk(&self, number: u64) -> Result<Vec<u8>, Error> {
        Ok(self.pages.chunks(CHUNK).nth(number as usize).unwrap_or_default().into())
    }

    fn expect(&self, _: &Pages) -> Result<(), Error> {
        Ok(())
    }
}

/// Reads and stages a stack of forged layers.
pub fn layers(data: &[u8]) {
    let (mut input, folder) = (Input::new(data), tempfile::tempdir_in(scratch_root()).unwrap());
    let (mut forgeries, mut opened, mut are_verified) = (Vec::new(), Vec::new(), true);
    for number in 0..=input.below(3) {
        let forgery = Forgery::new(&mut input);
        let path = folder.path().join(number.to_string()).join(forgery.name.to_string());
        fs::create_dir(path.parent().unwrap()).and_then(|()| fs::write(&path, &forgery.file)).unwrap();
        let layer = Layer::open(&path).unwrap();
        let is_verified = matches!(&layer, Layer::File(blob) if Layer::verify(blob).is_ok());
        assert!(is_verified || !forgery.is_sound);
        are_verified &= is_verified;
        let is_supplied = input.one_in(4) && (!is_verified || forgery.is_sound);
        opened.push(if is_supplied { supplied(&forgery) } else { layer });
        forgeries.push(forgery);
    }
    let (mut stack, mut page) = (Stack::of(opened), [0; PAGE]);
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
    // The monitor checks a shape before it stages anything.
    let shape = Shape { cpus: 1, memory: 8 << 20, disk: 0 };
    let forged = Manifest { shape, ..manifest::make(&mut input) };
    let Ok(manifest) = Manifest::decode(&forged.encode(), &"it") else { return };
    let (stage, extent) =
        (Stage::new(folder.path().join("stage")), input.pick(&[Extent::Whole, Extent::WorkingSets]));
    match stage.prepare(&manifest, extent, &mut stack) {
        Ok(()) => {
            assert!(stored.end() <= shape.memory / PAGE as u64 && stage.open(&manifest, extent).is_some());
            reached("staged stack");
        }
        Err(error) => assert!(error.is_bad_snapshot() && !forgeries.iter().all(|layer| layer.is_sound)),
    }
}

fn supplied(forgery: &Forgery) -> Layer {
    let body = &forgery.file[..forgery.file.len().saturating_sub(size_of::<u64>())];
    let (pages, envelope) = body.split_at(forgery.packed().len().min(body.len()));
    Layer::Supplied(forgery.name, Box::new(Careless { pages: pages.into(), envelope: envelope.into() }))
}

#[test]
fn seeded() {
    thawbox_fuzz_kit::check_seeds(layers, 1500, &["refused index", "refused page", "staged stack"]);
}
