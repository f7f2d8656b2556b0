//! The changes that a guest sends for `thawbox diff`.

use std::path::PathBuf;

use thawbox_fuzz_kit::{Input, assert_printable, confined, reached, scratch_root};
use thawbox_patch::{Base, write_patch};
use thawbox_protocol::agent::{Bytes, Change};

const FILES: [&str; 5] =
    ["share/file", "share/folder/file", "share/hidden", "share/above/secret", "share/.git/file"];
/// Each holds its own path, which only a patch that shows its content can have.
const SECRETS: [&str; 4] = ["outside/secret", "share/hidden", "share/above/secret", "share/.git/file"];
const NAMES: [&str; 12] = [
    "file",
    "folder",
    "link",
    "hidden",
    "above",
    "secret",
    "new",
    "a \"b\"\n",
    ".git",
    "GIT~1",
    "Hidden",
    ".gitmodules",
];
const BAD_NAMES: [&str; 4] = ["..", ".", "a//b", "a\0"];
const LINES: [&str; 5] = ["share/file", "\n", "line\n", "\0", "diff --git a/hidden b/hidden\n"];

/// Makes a patch of a stream, which may neither show nor touch what is protected.
pub fn changes(data: &[u8]) {
    // The spool has to be where a confined thread can write.
    let _ = tempfile::env::override_temp_dir(scratch_root());
    confined(&FILES, |scratch| {
        let mut input = Input::new(data);
        scratch.symlink("share/link", "outside");
        let mut stream = input.several(6, change).concat();
        stream.extend(input.message(&Change::End));
        let (folder, protected) = (scratch.path("share"), ["hidden", "above/secret"].map(PathBuf::from));
        let base =
            Base { folder: &folder, only: input.one_in(8).then_some("file".as_ref()), protected: &protected };
        let (before, mut patch) = (scratch.survey(""), Vec::new());
        match write_patch(&mut &stream[..], &base, &mut patch) {
            Ok(summary) => {
                assert_eq!(summary.files == 0, patch.is_empty());
                summary.left_out_examples.iter().for_each(assert_printable);
                inspect(&String::from_utf8_lossy(&patch), base.only.is_some());
                reached(if summary.left_out > 0 { "change left out" } else { "whole patch" });
            }
            Err(error) => {
                assert!(patch.is_empty(), "a bad stream has given half a patch");
                assert_printable(&error);
                reached("refused changes");
            }
        }
        assert_eq!(scratch.survey(""), before, "the share is only read");
    });
}

fn inspect(patch: &str, is_single: bool) {
    assert!(!SECRETS.iter().any(|secret| patch.contains(secret)), "{patch}");
    for header in patch.split('\n').filter_map(|line| line.strip_prefix("diff --git ")) {
        // The two names differ only in their first letter.
        let path = header[..header.len() / 2].trim_matches('"').to_lowercase();
        let names = Vec::from_iter(path.split('/').skip(1));
        assert!(!names.iter().any(|name| ["", ".", "..", ".git", "git~1"].contains(name)), "{header}");
        assert!(!matches!(names[..], ["hidden", ..] | ["above"] | ["above", "secret", ..]), "{header}");
        assert!(!is_single || names == ["file"], "{header}");
        reached("patched file");
    }
}

fn change(input: &mut Input) -> Vec<u8> {
    let name = |input: &mut Input| if input.one_in(48) { input.pick(&BAD_NAMES) } else { input.pick(&NAMES) };
    let path = Bytes::from(Vec::from_iter((0..input.pick(&[1, 1, 2, 3])).map(|_| name(input))).join("/"));
    let content = input.text(4, &LINES);
    let (change, rest) = match input.below(32) {
        0..10 => (Change::Cleared(path), ""),
        10..24 => (
            Change::File { path, executable: input.any(), size: input.mostly(content.len() as u64) },
            &*content,
        ),
        24..31 => (Change::Link { path, target: name(input).as_bytes().to_vec().into() }, ""),
        _ => (Change::Failed(input.nasty_text()), ""),
    };
    [input.message(&change), rest.into()].concat()
}

#[test]
fn seeded() {
    thawbox_fuzz_kit::check_seeds(changes, 300, &["change left out", "patched file", "refused changes"]);
}
