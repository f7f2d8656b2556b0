//! Stored structures that are made by hand, from the description of the format.

use std::ops::Range;

use thawbox_snapshot::{CHUNK, Envelope, PAGE, Page};
use thawbox_store::Digest;
use thawbox_test_support::Input;

const LAYER: Envelope = Envelope { name: "layer", magic: *b"THAWLAYR", version: 1 };
const DIGEST_BYTES: usize = 32;
/// The size of the memory that layers are for.
pub const PAGES: u64 = 96;

/// The changed pages, the discarded pages, and the chunks' digests.
type Index = (Vec<Range<u64>>, Vec<Range<u64>>, Vec<u8>);

/// A layer's file, and what it must read as if it is read at all.
pub struct Forgery {
    pub name: Digest,
    pub file: Vec<u8>,
    /// Whether nothing is wrong with it, so that it must be accepted.
    pub is_sound: bool,
    /// The index that `name` vouches for, if there is one.
    index: Option<Index>,
    packed: Vec<u8>,
}

/// Runs of pages in any order, which may be empty, overlap or lie far outside.
pub fn runs(input: &mut Input, limit: u64) -> Vec<Range<u64>> {
    input.several(3, |input| {
        let start = input.mostly_below(limit);
        let length = if input.one_in(8) { input.below(limit) } else { input.below(6) };
        start..input.mostly(start.saturating_add(length).min(limit))
    })
}

/// Damages an envelope, and then makes its checksum right again.
pub fn reseal(envelope: &mut Vec<u8>, input: &mut Input) {
    envelope.truncate(envelope.len() - DIGEST_BYTES);
    input.damage(envelope);
    envelope.extend(Digest::of(envelope).0);
}

fn holds(runs: &[Range<u64>], page: u64) -> bool {
    runs.iter().any(|run| run.contains(&page))
}

impl Forgery {
    /// A layer with at most one kind of flaw, besides any in its runs.
    pub fn new(input: &mut Input) -> Self {
        Self::of(runs(input, PAGES), runs(input, PAGES), input.below(16), input)
    }

    /// A sound layer that has every page.
    pub fn full() -> Self {
        Self::of(Vec::from_iter(Some(0..PAGES)), Vec::new(), 0, &mut Input::new(&[]))
    }

    fn of(changed: Vec<Range<u64>>, discarded: Vec<Range<u64>>, flaw: u64, input: &mut Input) -> Self {
        let mut packed = Vec::new();
        let salt = input.any::<u8>();
        for page in (0..PAGES).filter(|page| holds(&changed, *page)) {
            packed.extend_from_slice(&[(page as u8 + 1).wrapping_add(salt); PAGE]);
        }
        if flaw == 11 {
            let length = (packed.len() + PAGE).saturating_sub(input.pick(&[0, PAGE + 1, 2 * PAGE]));
            packed.resize(length, 0);
        }
        let digests = packed.chunks(CHUNK).flat_map(|chunk| Digest::of(chunk).0).collect();
        let is_sound = flaw < 11 && changed.iter().chain(&discarded).all(|run| run.end <= PAGES);
        let index: Index = (changed, discarded, digests);
        let mut envelope = LAYER.wrap(&index);
        if matches!(flaw, 12 | 13) {
            reseal(&mut envelope, input);
        }
        let name = Digest(*envelope.last_chunk().unwrap());
        let index = LAYER.unwrap(&envelope, &"it").ok();
        let mut trailer = [&envelope[..], &(envelope.len() as u64).to_le_bytes()].concat();
        let mut pages = packed.clone();
        match flaw {
            14 => input.damage(&mut trailer),
            15 => input.damage(&mut pages),
            _ => {}
        }
        Self { name, file: [pages, trailer].concat(), is_sound, index, packed }
    }

    /// What a page must read as, through `layers` that have all been accepted.
    pub fn expected(layers: &[Self], page: u64) -> Page {
        for layer in layers.iter().rev() {
            let (changed, discarded, _) = layer.index.as_ref().expect("a layer with no index was accepted");
            if holds(changed, page) {
                let slot = (0..page).filter(|earlier| holds(changed, *earlier)).count();
                return *layer.packed.as_chunks().0.get(slot).expect("a page that is not there was read");
            } else if holds(discarded, page) {
                break;
            }
        }
        [0; PAGE]
    }

    /// The packed pages, as they were when their digests were taken.
    pub fn packed(&self) -> &[u8] {
        &self.packed
    }
}
