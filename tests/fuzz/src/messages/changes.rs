//! The changes that a guest sends for `thawbox diff`.

use std::io::{self, Read, Write};
use std::path::PathBuf;

use thawbox_guest_protocol::agent::{Bytes, Change};
use thawbox_guest_protocol::volumes::{Report, Stamp};
use thawbox_patch::{Base, Filter, write_patch};
use thawbox_test_support::{Input, assert_printable, confined, reached, scratch_root};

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
        let stream = if input.any() {
            listing(&mut input)
        } else {
            [input.several(6, change).concat(), input.message(&Change::End)].concat()
        };
        let folder = scratch.path("share");
        let protected = ["hidden", "above/secret"].map(PathBuf::from);
        let only = input.one_in(8).then_some("file".as_ref());
        let base = Base { only, protected: &protected, ..Base::new(&folder) };
        let before = scratch.fingerprint("");
        let mut patch = Vec::new();
        match write_patch(Guest(&stream), &base, &Filter::default(), &mut patch) {
            Ok(summary) => {
                assert_eq!(summary.files == 0, patch.is_empty());
                for example in &summary.left_out_examples {
                    assert_printable(example);
                }
                inspect(&String::from_utf8_lossy(&patch), base.only.is_some());
                reached(if summary.left_out > 0 { "change left out" } else { "whole patch" });
            }
            Err(error) => {
                assert!(patch.is_empty(), "a bad stream has given half a patch");
                assert_printable(&error);
                reached("refused changes");
            }
        }
        assert_eq!(scratch.fingerprint(""), before, "the share is only read");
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

/// It says the same whatever it is asked.
struct Guest<'a>(&'a [u8]);

impl Read for Guest<'_> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        self.0.read(buffer)
    }
}

impl Write for Guest<'_> {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        Ok(bytes.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

fn name(input: &mut Input) -> &'static str {
    if input.one_in(48) { input.pick(&BAD_NAMES) } else { input.pick(&NAMES) }
}

fn path(input: &mut Input) -> Bytes {
    Bytes::from(Vec::from_iter((0..input.pick(&[1, 1, 2, 3])).map(|_| name(input))).join("/"))
}

/// A few paths, and two versions of about as many.
fn listing(input: &mut Input) -> Vec<u8> {
    let mut stream = input.message(&Change::Listing);
    let paths = input.several(3, |input| Report::Path(path(input)));
    for report in paths.iter().chain([&Report::End]) {
        stream.extend(input.message(report));
    }
    for _ in 0..2 * paths.len().saturating_sub(input.one_in(4).into()) {
        let content = input.text(4, &LINES);
        let (version, rest) = match input.below(32) {
            0..8 => (Report::Absent, ""),
            8..24 => (
                Report::File { executable: input.any(), size: input.mostly(content.len() as u64) },
                &*content,
            ),
            24..29 => (Report::Link(name(input).as_bytes().to_vec().into()), ""),
            29 => (Report::Stamp(Stamp::new(content.len() as u64, (0, 0), (0, 0))), ""),
            30 => (Report::Unknown, ""),
            _ => (Report::Failed(input.nasty_text()), ""),
        };
        stream.extend([input.message(&version), rest.into()].concat());
    }
    [stream, input.message(&Report::End)].concat()
}

fn change(input: &mut Input) -> Vec<u8> {
    let path = path(input);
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
    thawbox_test_support::check_seeds(changes, 600, &["change left out", "patched file", "refused changes"]);
}
