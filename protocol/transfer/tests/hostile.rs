//! Streams made by hand. They spell out the bytes of version 1, so they also fail if the format changes.

use std::fs;
use std::os::unix::fs::{MetadataExt, symlink};
use std::path::{Path, PathBuf};

use serde::Serialize;
use tempfile::TempDir;
use thawbox_protocol::message;
use thawbox_transfer::{Error, Summary, receive, receive_from};

/// Every mode bit, and a time with more nanoseconds than a second has.
const ATTRIBUTES: (u32, i64, u32) = (u32::MAX, 1_000_000_000, u32::MAX);

fn record(fields: impl Serialize) -> Vec<u8> {
    message::encode(&fields).unwrap()
}

fn file(name: &str) -> Vec<u8> {
    [record((0_u8, name, ATTRIBUTES)), data(), end()].concat()
}

fn folder(name: &str, entries: &[Vec<u8>]) -> Vec<u8> {
    [record((1_u8, name, ATTRIBUTES)), entries.concat(), end()].concat()
}

fn link(name: &str, target: &str) -> Vec<u8> {
    record((2_u8, name, ATTRIBUTES, target))
}

fn skipped(name: &str) -> Vec<u8> {
    record((3_u8, name))
}

fn data() -> Vec<u8> {
    record((4_u8, "sent"))
}

fn end() -> Vec<u8> {
    record(5_u8)
}

fn failed(reason: &str) -> Vec<u8> {
    record((6_u8, reason))
}

/// An empty folder `into`, beside a folder `outside` that no stream may change.
struct Host(TempDir);

impl Host {
    fn new() -> Self {
        let host = Self(tempfile::tempdir().unwrap());
        fs::create_dir(host.path("into")).unwrap();
        fs::create_dir(host.path("outside")).unwrap();
        fs::write(host.path("outside/secret"), "kept").unwrap();
        host
    }

    fn path(&self, name: &str) -> PathBuf {
        self.0.path().join(name)
    }

    fn count(&self, folder: &str) -> usize {
        fs::read_dir(self.path(folder)).unwrap().count()
    }

    fn download(&self, source: &str, tree: Vec<u8>) -> Result<Summary, Error> {
        let untouched = || {
            let stamp =
                |name| fs::metadata(self.path(name)).map(|it| (it.mode(), it.mtime(), it.mtime_nsec()));
            let stamps = ["", "outside", "outside/secret"].map(|name| stamp(name).unwrap());
            (stamps, self.count(""), self.count("outside"), fs::read(self.path("outside/secret")).unwrap())
        };
        let before = untouched();
        let stream = [record(1_u16), tree].concat();
        let result = receive_from(&mut stream.as_slice(), Path::new(source), &self.path("into"));
        assert_eq!(untouched(), before);
        result
    }
}

#[test]
fn a_well_formed_stream_is_accepted_without_its_setuid_bits() {
    let host = Host::new();
    let summary = host.download("/a/b", folder("b", &[file("f"), link("l", "f"), skipped("s")])).unwrap();
    assert_eq!((summary.files, summary.bytes, summary.skipped_count), (2, 4, 1));
    assert_eq!(fs::read_to_string(host.path("into/b/l")).unwrap(), "sent");
    for name in ["into/b", "into/b/f"] {
        let metadata = fs::metadata(host.path(name)).unwrap();
        assert_eq!((metadata.mode() & 0o7777, metadata.mtime()), (0o1777, 1_000_000_000));
    }
}

#[test]
fn a_name_is_a_single_component() {
    let host = Host::new();
    let absolute = host.path("outside/secret");
    let long = "n".repeat(256);
    for name in ["", ".", "..", "../outside/secret", absolute.to_str().unwrap(), "a/", "a\0b", &long] {
        for entry in [file(name), folder(name, &[file("f")]), link(name, "f"), skipped(name)] {
            let result = host.download("/a/.", folder("", &[entry]));
            assert!(matches!(result, Err(Error::Malformed(_))), "{name}: {result:?}");
        }
        let upload = [record(1_u16), file(name)].concat();
        assert!(matches!(receive(&mut upload.as_slice(), &host.path("into")), Err(Error::Malformed(_))));
    }
    assert_eq!(host.count("into"), 0);
}

#[test]
fn the_sender_cannot_choose_what_lands_in_the_destination() {
    let host = Host::new();
    for tree in
        [file(".bashrc"), folder(".ssh", &[]), folder("", &[file(".bashrc")]), link("b", "../outside")]
    {
        assert!(matches!(host.download("/a/b", tree), Err(Error::Malformed(_))));
    }
    assert_eq!(host.count("into"), 0);
    host.download("/a/b", [file("b"), file(".bashrc")].concat()).unwrap();
    assert_eq!(host.count("into"), 1);
}

#[test]
fn folders_that_exist_keep_their_modes() {
    let host = Host::new();
    fs::create_dir(host.path("into/old")).unwrap();
    let modes = || ["into", "into/old"].map(|name| fs::metadata(host.path(name)).unwrap().mode());
    let before = modes();
    host.download("/a/.", folder("", &[folder("old", &[file("f")])])).unwrap();
    assert_eq!(modes(), before);
}

#[test]
fn a_link_that_was_just_sent_is_not_followed() {
    let host = Host::new();
    let through_folder = folder("b", &[link("l", "../../outside"), folder("l", &[file("secret")])]);
    assert!(matches!(host.download("b", through_folder), Err(Error::Clash { .. })));
    host.download("b", folder("b", &[link("l", "../../outside/secret"), file("l")])).unwrap();
    assert_eq!(fs::read_to_string(host.path("into/b/l")).unwrap(), "sent");
}

#[test]
fn a_link_that_was_there_before_is_not_followed() {
    let host = Host::new();
    symlink("../outside", host.path("into/b")).unwrap();
    symlink("../outside/secret", host.path("into/c")).unwrap();
    fs::hard_link(host.path("outside/secret"), host.path("into/d")).unwrap();
    assert!(matches!(host.download("b", folder("b", &[file("secret")])), Err(Error::Clash { .. })));
    host.download("c", file("c")).unwrap();
    host.download("d", file("d")).unwrap();
}

#[test]
fn depth_is_capped() {
    let tree = (0..300).fold(Vec::new(), |inner, _| folder("b", &[inner]));
    assert!(matches!(Host::new().download("b", tree), Err(Error::TooDeep(_))));
}

#[test]
fn records_out_of_place_are_refused() {
    let host = Host::new();
    let unfinished = [record((0_u8, "f", ATTRIBUTES)), data(), file("g")].concat();
    for entry in [data(), unfinished, record(99_u8), link("l", ""), link("l", &"t".repeat(4096))] {
        assert!(matches!(host.download(".", folder("", &[entry])), Err(Error::Malformed(_))));
    }
    assert!(matches!(host.download("b", vec![0xff; 4]), Err(Error::Stream(_))));
    assert!(matches!(receive(&mut record(2_u16).as_slice(), &host.path("into")), Err(Error::Version(2))));
    assert_eq!(host.count("into"), 0);
}

#[test]
fn the_senders_words_cannot_act_on_a_terminal_or_flood_it() {
    let host = Host::new();
    let escape = "\x1b[2J\n\u{9b}";
    let texts = [
        host.download("b", failed(&escape.repeat(100_000))).unwrap_err().to_string(),
        host.download("b", folder("b", &[file(escape), folder(escape, &[])])).unwrap_err().to_string(),
        host.download("b", folder("b", &[skipped(escape)])).unwrap().skipped.concat(),
    ];
    for text in texts {
        assert!(text.contains("[2J") && !text.contains(char::is_control) && text.len() < 20_000, "{text:?}");
    }
}
