//! Layers that arrive in parts, from a store that lies, into a copy that gets damaged.

use std::fmt::{self, Display};
use std::fs::{self, File};
use std::ops::Range;
use std::os::unix::fs::FileExt;
use std::sync::{Arc, Mutex};

use thawbox_chain::{PartialLayer, RemoteBlob};
use thawbox_snapshot::{CHUNK, Error, Layer, PAGE};
use thawbox_store::Blobs;
use thawbox_test_support::{Input, reached, scratch_root};

use super::forgery::runs;
use super::{Forgery, PAGES};

const BYTES: u64 = PAGES * PAGE as u64;
const MAX_STEPS: usize = 12;

/// An object in a store, which can change at any time.
#[derive(Clone)]
pub struct Stored(Arc<Mutex<Vec<u8>>>);

impl Stored {
    pub fn new(content: &[u8]) -> Self {
        Self(Arc::new(Mutex::new(content.into())))
    }
}

impl Display for Stored {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        formatter.write_str("the original")
    }
}

impl RemoteBlob for Stored {
    fn size(&self) -> Result<u64, Error> {
        Ok(self.0.lock().unwrap().len() as u64)
    }

    fn read(&self, range: Range<u64>) -> Result<Vec<u8>, Error> {
        assert!(range.start < range.end && range.end - range.start <= BYTES, "{range:?} is asked for");
        Ok(self.0.lock().unwrap().get(range.start as usize..range.end as usize).unwrap_or_default().into())
    }
}

/// Uses and completes a partly downloaded layer.
pub fn partial_layer(data: &[u8]) {
    let mut input = Input::new(data);
    let folder = tempfile::tempdir_in(scratch_root()).unwrap();
    let forgery = if input.one_in(8) { Forgery::full() } else { Forgery::new(&mut input) };
    let stored = Stored::new(&forgery.file);
    let copy = folder.path().join(forgery.name.to_string());
    let open = || PartialLayer::open(folder.path(), forgery.name, BYTES, Box::new(stored.clone()));
    let Ok(mut partial) = open().inspect_err(|error| assert!(!forgery.is_sound, "{error}")) else { return };
    let chunks = partial.chunks() + 1;
    input.repeat(MAX_STEPS, |input| match input.below(8) {
        0 => input.damage(&mut stored.0.lock().unwrap()),
        1 => *stored.0.lock().unwrap() = forgery.file.clone(),
        2 => {
            let offset = input.below(forgery.file.len() as u64);
            let offset = if input.any() { offset } else { forgery.file.len() as u64 - 1 - offset % 40 };
            File::options().write(true).open(&copy).unwrap().write_all_at(&[input.any()], offset).unwrap();
        }
        3 => {
            if let Ok(reopened) = open() {
                partial = reopened;
            }
        }
        4 => drop(partial.prefetch(&runs(input, chunks).into())),
        _ => {
            let number = input.mostly_below(chunks);
            if let Ok(chunk) = partial.chunk(number) {
                assert!(Some(&chunk[..]) == forgery.packed().chunks(CHUNK).nth(number as usize));
                reached("fetched chunk");
            }
        }
    });
    assert!(fs::metadata(&copy).unwrap().len() <= 2 * BYTES, "the copy has outgrown its layer");
    *stored.0.lock().unwrap() = forgery.file.clone();
    match open().and_then(|partial| partial.finish(&Blobs::new(folder.path().join("blobs")))) {
        Ok(blob) => {
            Layer::verify(&blob).unwrap();
            assert!(fs::read(&blob.path).unwrap().starts_with(forgery.packed()));
            reached("finished layer");
        }
        Err(error) => assert!(!forgery.is_sound, "a store that tells the truth again is no cure: {error}"),
    }
}

#[test]
fn seeded() {
    thawbox_test_support::check_seeds(partial_layer, 700, &["fetched chunk", "finished layer"]);
}
