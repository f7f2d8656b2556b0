//! The tree that a guest sends for `thawbox cp`.

use std::fs;
use std::os::unix::fs::MetadataExt;
use std::path::Path;

use thawbox_test_support::{Input, Scratch, assert_printable, confined, reached};
use thawbox_transfer::receive_from;

/// Each can have a `..`, and all together must not lead out of the folders around the scratch folder.
const MAX_RECORDS: usize = 32;
const NAMES: [&str; 6] = ["tree", "file", "link", "folder", "secret", "\x1b\n"];
const BAD_NAMES: [&str; 7] = ["", ".", "..", "../outside", "link/secret", "a\0", "other"];

/// Receives a stream, which may change nothing but what was asked for.
pub fn transfer(data: &[u8]) {
    confined(&["share/other", "share/tree/file", "share/tree/folder/"], |scratch| {
        let mut input = Input::new(data);
        scratch.symlink("share/tree/link", "outside");
        let (source, destination) = input.pick(&[("/tree", "share"), ("/tree/.", "share/tree")]);
        let stream = stream(if source == "/tree" { "tree" } else { "" }, &scratch, &mut input);
        let others = || {
            let names = ["", "share"].map(|folder| fs::read_dir(scratch.path(folder)).unwrap().count());
            (["outside", "share/other"].map(|path| scratch.fingerprint(path)), names, scratch.mode("share"))
        };
        let before = others();
        match receive_from(&mut &stream[..], Path::new(source), &scratch.path(destination)) {
            Ok(summary) => {
                assert!(summary.bytes <= stream.len() as u64);
                for name in &summary.skipped {
                    assert_printable(name);
                }
                reached(if summary.files > 1 { "received tree" } else { "received little" });
            }
            Err(error) => {
                assert_printable(&error);
                reached("refused tree");
            }
        }
        assert_eq!(others(), before);
        inspect(&scratch.path("share"));
    });
}

fn inspect(folder: &Path) {
    // Only root can look into a folder that has arrived closed.
    for entry in fs::read_dir(folder).into_iter().flatten().map(Result::unwrap) {
        assert!(!entry.file_name().as_encoded_bytes().starts_with(b".thawbox."), "a draft is left");
        let Ok(stat) = entry.metadata() else { continue };
        assert_eq!(stat.mode() & 0o6000, 0, "{entry:?} is setuid or setgid");
        if stat.is_dir() {
            inspect(&entry.path());
        }
    }
}

/// Records as tuples, whose first number is the kind: file, folder, link, skipped, data, end or failed.
fn stream(top: &str, scratch: &Scratch, input: &mut Input) -> Vec<u8> {
    let attributes = |input: &mut Input| (input.any::<u32>(), input.mostly(1) as i64, input.mostly(0) as u32);
    let name = |input: &mut Input| if input.one_in(24) { input.pick(&BAD_NAMES) } else { input.pick(&NAMES) };
    let end = |input: &mut Input| input.message(&5_u8);
    let first = (1_u8, if input.one_in(16) { name(input) } else { top }, attributes(input));
    let mut parts = vec![input.message(&1_u16), input.message(&first)];
    let mut depth = 1;
    let records = input.below(MAX_RECORDS as u64) as usize;
    input.repeat(records, |input| {
        let name = name(input);
        let attributes = attributes(input);
        match input.below(32) {
            0..10 => {
                let content = (4_u8, input.bytes(8));
                parts.extend([input.message(&(0_u8, name, attributes)), input.message(&content), end(input)]);
            }
            10..17 => {
                parts.push(input.message(&(1_u8, name, attributes)));
                depth += 1;
            }
            17..24 => {
                let outside = scratch.path("outside").into_os_string().into_string().unwrap();
                let target =
                    input.pick(&[&outside, &format!("{outside}/secret"), "..", "folder", "file"]).to_owned();
                parts.push(input.message(&(2_u8, name, attributes, target)));
            }
            24..26 => parts.push(input.message(&(3_u8, name))),
            26 => {
                let stray = (input.pick(&[4_u8, 6]), input.nasty_text());
                parts.push(input.message(&stray));
            }
            _ => {
                parts.push(end(input));
                depth -= 1;
            }
        }
    });
    parts.extend((0..depth).map(|_| end(input)));
    parts.concat()
}

#[test]
fn seeded() {
    thawbox_test_support::check_seeds(transfer, 400, &["received tree", "refused tree"]);
}
