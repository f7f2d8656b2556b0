//! The frames in which a guest's TCP stream arrives.

use thawbox_guest_protocol::network::FrameDecoder;
use thawbox_test_support::{Input, reached};

/// Wherever the stream is cut, the payload comes out whole, and only an empty frame ends it.
pub fn stream_frames(data: &[u8]) {
    let mut input = Input::new(data);
    let mut wire = Vec::new();
    for payload in input.several(6, |input| input.bytes(12)) {
        wire.extend((input.mostly(payload.len() as u64) as u32).to_le_bytes());
        wire.extend(payload);
    }

    let mut expected = Vec::new();
    let mut has_ended = false;
    let mut rest = &wire[..];
    while let Some((header, later)) = rest.split_first_chunk().filter(|_| !has_ended) {
        let length = u32::from_le_bytes(*header) as usize;
        let payload;
        (payload, rest) = later.split_at(length.min(later.len()));
        expected.extend_from_slice(payload);
        has_ended = length == 0;
    }

    let mut decoder = FrameDecoder::default();
    let mut payload = Vec::new();
    for piece in wire.chunks_mut(1 + input.below(20) as usize) {
        let length = decoder.decode(piece);
        payload.extend_from_slice(&piece[..length]);
    }
    assert_eq!((payload, decoder.has_ended()), (expected, has_ended));
    reached(if has_ended { "stream with its end frame" } else { "stream that is reset" });
}

#[test]
fn seeded() {
    thawbox_test_support::check_seeds(
        stream_frames,
        2_000,
        &["stream with its end frame", "stream that is reset"],
    );
}
