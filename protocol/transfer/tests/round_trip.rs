//! Real trees, sent and received.

use std::ffi::OsStr;
use std::fs::{self, File, Permissions};
use std::io::{self, Write};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::{FileTypeExt, MetadataExt, PermissionsExt, symlink};
use std::path::{Path, PathBuf};
use std::time::{Duration, SystemTime};

use rustix::fs::{CWD, Mode, mkfifoat};
use tempfile::TempDir;
use thawbox_transfer::{Error, Summary, receive, receive_from, send};

struct Scratch(TempDir);

impl Scratch {
    fn with(files: &[&str]) -> Self {
        let scratch = Self(tempfile::tempdir().unwrap());
        for file in files {
            fs::create_dir_all(scratch.path(file).parent().unwrap()).unwrap();
            fs::write(scratch.path(file), file).unwrap();
        }
        scratch
    }

    fn path(&self, name: &str) -> PathBuf {
        self.0.path().join(name)
    }

    fn read(&self, name: &str) -> String {
        fs::read_to_string(self.path(name)).unwrap()
    }

    fn mode(&self, name: &str) -> u32 {
        fs::metadata(self.path(name)).unwrap().mode() & 0o7777
    }

    fn set_mode(&self, name: &str, mode: u32) {
        fs::set_permissions(self.path(name), Permissions::from_mode(mode)).unwrap();
    }

    fn copy(&self, source: &str, destination: &str) -> Result<Summary, Error> {
        let mut stream = Vec::new();
        let sent = send(&self.path(source), &mut stream);
        let received = receive_from(&mut stream.as_slice(), &self.path(source), &self.path(destination))?;
        let counts = |summary: &Summary| (summary.files, summary.bytes, summary.skipped_count);
        assert_eq!(counts(&sent.unwrap()), counts(&received));
        Ok(received)
    }
}

#[test]
fn paths_mean_what_they_do_to_docker() {
    for (source, destination, result) in [
        ("src/a", "folder", "folder/a"),
        ("src/a", "file", "file"),
        ("src/a", "new", "new"),
        ("src/a", "new/", "new/a"),
        ("src/a", "new/.", "new/a"),
        ("src/a", "new/deep/b", "new/deep/b"),
        ("src", "folder", "folder/src/a"),
        ("src/", "folder/", "folder/src/a"),
        ("src/.", "folder", "folder/a"),
        ("src", "new", "new/a"),
        ("src", "new/deep/", "new/deep/a"),
        ("src/.", "new", "new/a"),
    ] {
        let scratch = Scratch::with(&["src/a", "folder/kept", "file"]);
        scratch.copy(source, destination).unwrap();
        assert_eq!(scratch.read(result), "src/a", "{source} to {destination}");
        assert_eq!(scratch.read("folder/kept"), "folder/kept");
    }
}

#[test]
fn nothing_replaces_a_thing_of_another_kind() {
    let scratch = Scratch::with(&["src/a", "file", "folder/a/kept"]);
    mkfifoat(CWD, scratch.path("fifo"), Mode::RWXU).unwrap();
    symlink("nowhere", scratch.path("dangling")).unwrap();
    for (source, destination, cause) in [
        ("src", "file", "which is a file"),
        ("src/a", "file/", "Not a directory"),
        ("src/a", "folder", "which is a folder"),
        ("src/a", "fifo", "which is a FIFO"),
        ("src/a", "dangling", "which is a link to nothing"),
    ] {
        let error = scratch.copy(source, destination).unwrap_err().to_string();
        assert!(error.contains(cause), "{error}");
    }
    assert_eq!(scratch.read("file"), "file");
    assert_eq!(scratch.read("folder/a/kept"), "folder/a/kept");
    assert!(fs::metadata(scratch.path("fifo")).unwrap().file_type().is_fifo());
}

#[test]
fn a_tree_keeps_its_modes_times_links_and_names() {
    let scratch = Scratch::with(&["src/locked/program"]);
    let odd_name = OsStr::from_bytes(b"caf\xe9 \n*");
    let large: Vec<u8> = (0..300_001_u32).map(|index| (index % 251) as u8).collect();
    let time = SystemTime::UNIX_EPOCH + Duration::new(1_000_000_000, 123_456_789);
    fs::write(scratch.path("src").join(odd_name), &large).unwrap();
    fs::write(scratch.path("src/nothing"), "").unwrap();
    fs::create_dir(scratch.path("src/empty")).unwrap();
    symlink("../nowhere", scratch.path("src/link")).unwrap();
    for name in ["src/locked/program", "src/locked"] {
        File::open(scratch.path(name)).unwrap().set_modified(time).unwrap();
        scratch.set_mode(name, 0o6550);
    }

    let summary = scratch.copy("src", "copy").unwrap();

    assert_eq!((summary.files, summary.bytes), (4, 300_001 + 18));
    assert_eq!(fs::read(scratch.path("copy").join(odd_name)).unwrap(), large);
    assert_eq!(scratch.read("copy/nothing"), "");
    assert!(scratch.path("copy/empty").is_dir());
    assert_eq!(fs::read_link(scratch.path("copy/link")).unwrap(), Path::new("../nowhere"));
    let modified = |name| fs::symlink_metadata(scratch.path(name)).unwrap().modified().unwrap();
    assert_eq!(modified("copy/link"), modified("src/link"));
    for name in ["copy/locked/program", "copy/locked"] {
        assert_eq!((scratch.mode(name), modified(name)), (0o550, time), "{name}");
    }

    assert_eq!(scratch.copy("src/.", "copy").unwrap(), summary);
    assert_eq!(scratch.mode("copy/locked"), 0o550);
    assert_eq!(fs::read_dir(scratch.path("copy")).unwrap().count(), 5);
    scratch.set_mode("src/locked", 0o700);
    scratch.set_mode("copy/locked", 0o700);
}

#[test]
fn links_that_the_caller_names_are_followed() {
    let scratch = Scratch::with(&["src/a", "folder/b"]);
    symlink("src", scratch.path("from")).unwrap();
    symlink("folder", scratch.path("to")).unwrap();
    symlink("folder/b", scratch.path("to-file")).unwrap();
    scratch.copy("from", "to").unwrap();
    scratch.copy("src/a", "to-file").unwrap();
    assert!(!scratch.path("folder/from").is_symlink());
    assert_eq!([scratch.read("folder/from/a"), scratch.read("folder/b")], ["src/a", "src/a"]);
}

#[test]
fn special_files_are_counted_and_the_first_are_listed() {
    let scratch = Scratch::with(&["src/a"]);
    for index in 0..30 {
        mkfifoat(CWD, scratch.path(&format!("src/fifo-{index}")), Mode::RWXU).unwrap();
    }
    let summary = scratch.copy("src", "copy").unwrap();
    assert_eq!((summary.files, summary.skipped_count, summary.skipped.len()), (1, 30, 20));
    assert!(summary.skipped[0].contains("copy/fifo-"), "{summary:?}");
}

#[test]
fn the_receiver_reports_the_senders_failure_and_creates_nothing() {
    let scratch = Scratch::with(&[]);
    mkfifoat(CWD, scratch.path("fifo"), Mode::RWXU).unwrap();
    for (source, cause) in [("missing", "missing: No such file"), ("fifo", "neither a file nor a folder")] {
        let error = scratch.copy(source, "new/deep").unwrap_err();
        assert!(matches!(&error, Error::Sender(text) if text.contains(cause)), "{error}");
    }
    assert!(!scratch.path("new").exists());
}

#[test]
fn sender_and_receiver_agree_on_the_greatest_depth() {
    let deepest = "d/".repeat(256);
    let scratch = Scratch::with(&[&format!("{deepest}file")]);
    assert_eq!(scratch.copy("d", "copy").unwrap().files, 1);
    fs::create_dir(scratch.path(&format!("{deepest}d"))).unwrap();
    assert!(matches!(send(&scratch.path("d"), &mut io::sink()), Err(Error::TooDeep(_))));
}

#[test]
fn a_file_that_claims_to_be_empty_is_read_through() {
    let scratch = Scratch::with(&[]);
    scratch.copy("/proc/version", "version").unwrap();
    assert_eq!(scratch.read("version"), fs::read_to_string("/proc/version").unwrap());
}

/// Resizes a file whenever the stream is written to.
struct Resizer {
    file: File,
    size: u64,
    stream: Vec<u8>,
}

impl Write for Resizer {
    fn write(&mut self, data: &[u8]) -> io::Result<usize> {
        self.file.set_len(self.size)?;
        self.stream.write(data)
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

#[test]
fn a_file_may_change_size_while_it_is_read() {
    for (size, copied) in [(500_000, 500_000), (2_000_000, 1_000_000)] {
        let scratch = Scratch::with(&[]);
        let file = File::create(scratch.path("log")).unwrap();
        file.set_len(1_000_000).unwrap();
        let mut resizer = Resizer { file, size, stream: Vec::new() };
        send(&scratch.path("log"), &mut resizer).unwrap();
        receive(&mut resizer.stream.as_slice(), &scratch.path("copy")).unwrap();
        assert_eq!(fs::metadata(scratch.path("copy")).unwrap().len(), copied);
    }
}

#[test]
fn a_stream_cut_anywhere_leaves_the_old_file_and_no_litter() {
    let scratch = Scratch::with(&["new", "folder/old"]);
    let mut stream = Vec::new();
    send(&scratch.path("new"), &mut stream).unwrap();
    for length in 0..stream.len() {
        let error = receive(&mut &stream[..length], &scratch.path("folder/old")).unwrap_err();
        assert!(matches!(error, Error::Stream(_)), "{error}");
        assert_eq!(scratch.read("folder/old"), "folder/old");
        assert_eq!(fs::read_dir(scratch.path("folder")).unwrap().count(), 1);
    }
}
