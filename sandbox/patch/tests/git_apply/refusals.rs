//! A bad stream gives an error and no output.

use thawbox_guest_protocol::agent::Change;
use thawbox_patch::Error;
use thawbox_protocol::message::encode;

use crate::harness::{cleared, file, link, plant, replay, stream, whole};

fn refusal(wire: &[u8]) -> Error {
    let mut patch = Vec::new();
    let error = replay(wire, &whole(&plant(&[file("a", "a")])), &mut patch).unwrap_err();
    assert!(patch.is_empty());
    error
}

#[test]
fn bad_paths_and_targets() {
    let long = ["n".repeat(256), "n/".repeat(256) + "n", ("n".repeat(200) + "/").repeat(21) + "n"];
    let paths = ["", "/a", "..", "a/../b", ".", "./a", "a/.", "a//b", "a/", "a\0b"];
    for path in paths.into_iter().chain(long.iter().map(String::as_str)) {
        for change in [cleared(path), file(path, "x"), link(path, "x")] {
            assert!(matches!(refusal(&stream(&[change])), Error::Invalid { .. }), "{path:?}");
        }
    }
    for target in ["", "a\0b", &"n".repeat(4096)] {
        assert!(matches!(refusal(&stream(&[link("a", target)])), Error::Invalid { .. }));
    }
}

#[test]
fn contradictions() {
    for [first, second] in [
        [file("a", "1"), file("a", "2")],
        [file("a", "1"), cleared("a")],
        [cleared("a"), cleared("a")],
        [link("a", "b"), file("a/b/c", "1")],
        [file("a", "1"), cleared("a/b")],
        [file("a/b", "1"), link("a", "b")],
        [file("a/b", "1"), cleared("a")],
    ] {
        // Byte by byte, `a.x` sorts between `a` and `a/b`.
        let changes = [first, file("a.x", ""), second];
        assert!(matches!(refusal(&stream(&changes)), Error::Invalid { .. }), "{changes:?}");
    }
}

#[test]
fn a_stream_cut_anywhere() {
    let wire = stream(&[cleared("a"), file("b", "content"), link("c", "b")]);
    for length in 0..wire.len() {
        assert!(matches!(refusal(&wire[..length]), Error::Stream(_)), "{length}");
    }
}

#[test]
fn too_much() {
    let huge = Change::File { path: b"a".to_vec().into(), executable: false, size: u64::MAX };
    assert!(matches!(refusal(&encode(&huge).unwrap()), Error::TooLarge { unit: "bytes", .. }));
    let many = (0..=500_000).map(|n| cleared(n.to_string())).collect::<Vec<_>>();
    assert!(matches!(refusal(&stream(&many)), Error::TooLarge { unit: "files", .. }));
}

#[test]
fn the_guests_reason_is_safe_to_print() {
    let message = refusal(&encode(&Change::Failed("\x1b[2J\u{202e}\n".repeat(9999))).unwrap()).to_string();
    assert!(
        message.len() < 20_000 && message.chars().all(|shown| matches!(shown, ' '..='~' | '…')),
        "{message}"
    );
}

#[test]
fn a_broken_output_is_told_apart() {
    let wire = stream(&[file("a", "a")]);
    let result = replay(&wire, &whole(&plant(&[])), &mut [0; 4].as_mut_slice());
    assert!(matches!(result, Err(Error::Output(_))));
}
