//! The operations on scratch folders, as whoever runs the tests.

use std::fs;
use std::io::{self, ErrorKind, Write};
use std::os::unix::fs::{MetadataExt, PermissionsExt, symlink};
use std::os::unix::net::UnixStream;
use std::path::{Path, PathBuf};
use std::thread;

use rustix::fs::{CWD, FileType, Mode, mknodat};
use rustix::process::{Gid, Uid};
use tempfile::{TempDir, tempdir};
use thawbox_guest_protocol::files::{ChangeKind, Kind, MAX_CHANGES, Message, Watch};
use thawbox_protocol::message::{self, CHUNK};

use super::watching::Tree;
use super::{folders, info, labels, moving, paths, writing};
use crate::accounts::{Credentials, Names, User};
use crate::connection::Connection;

/// A scratch folder with these files, each of which holds its own name.
fn scratch(files: &[&str]) -> TempDir {
    let root = tempdir().unwrap();
    for name in files {
        put(root.path(), name);
    }
    root
}

fn put(root: &Path, name: &str) {
    folders::create_parents(&root.join(name)).unwrap();
    fs::write(root.join(name), name).unwrap();
}

fn listing(root: &Path, depth: u32) -> Vec<String> {
    let mut names = Vec::new();
    let skipped = root.as_os_str().len() + 1;
    folders::list(root, depth, &Names::default(), |info| {
        names.push(String::from_utf8_lossy(&info.path[skipped..]).into_owned());
        Ok(())
    })
    .unwrap();
    names
}

fn make_fifo(path: &Path) {
    mknodat(CWD, path, FileType::Fifo, Mode::RWXU, 0).unwrap();
}

fn upload(path: &Path, content: &[u8], is_finished: bool) -> io::Result<()> {
    let mut wire = Vec::new();
    for piece in content.chunks(CHUNK) {
        message::send(&mut wire, &Message::Data(piece.len() as u32))?;
        wire.extend(piece);
    }
    if is_finished {
        message::send(&mut wire, &Message::End)?;
    }
    let (mut host, guest) = UnixStream::pair()?;
    thread::spawn(move || host.write_all(&wire));
    writing::receive(&mut Connection::new(guest.into()), path, &[])
}

fn changes(tree: &mut Tree) -> Vec<String> {
    tree.read_events().unwrap();
    tree.take_changes().into_iter().map(|(name, kind)| format!("{kind:?} {}", name.display())).collect()
}

#[test]
fn paths_start_from_the_home_and_are_cleaned() {
    let credentials = Credentials { uid: Uid::ROOT, gid: Gid::ROOT, groups: Vec::new() };
    let user = User { name: "ada".into(), home: "/home/ada".into(), shell: String::new(), credentials };
    let cases = [
        ("", "/home/ada"),
        ("~", "/home/ada"),
        ("~//a/", "/home/ada/a"),
        ("~bob", "/home/ada/~bob"),
        ("./a/../b", "/home/ada/b"),
        ("/../..", "/"),
    ];
    for (given, expected) in cases {
        assert_eq!(paths::locate(given.as_bytes(), &user).unwrap().as_os_str(), expected);
    }
    assert!(paths::locate(b"a\0", &user).is_err());
}

#[test]
fn a_listing_is_sorted_and_follows_only_the_link_that_it_is_given() {
    let root = scratch(&["a/z", "a/b/c", "a.txt"]);
    symlink("a", root.path().join("link")).unwrap();
    assert_eq!(listing(root.path(), 2), ["a", "a/b", "a/z", "a.txt", "link"]);
    assert_eq!(listing(&root.path().join("link"), 9), ["b", "b/c", "z"]);
    assert!(listing(root.path(), 0).is_empty());
}

#[test]
fn a_link_has_the_kind_of_its_target_unless_it_dangles() {
    let root = scratch(&["file"]);
    let resolved = root.path().canonicalize().unwrap().join("file");
    for (target, kind, shown) in [("file", Kind::File, resolved), ("none", Kind::Link, "none".into())] {
        let link = root.path().join(format!("to-{target}"));
        symlink(target, &link).unwrap();
        let info = info::describe(&link, &Names::default()).unwrap();
        assert_eq!((info.kind, info.link_target), (kind, Some(info::bytes(shown))));
    }
}

#[test]
fn what_is_in_the_way_of_a_folder_is_told_apart() {
    let root = scratch(&["folder/file"]);
    let kind = |name| folders::create(&root.path().join(name)).unwrap_err().kind();
    assert_eq!(kind("folder"), ErrorKind::AlreadyExists);
    assert_eq!(["folder/file", "folder/file/a/b"].map(kind), [ErrorKind::NotADirectory; 2]);
}

#[test]
fn a_removal_follows_no_link() {
    let root = scratch(&["kept/file", "gone/a/b/c", "gone/d"]);
    symlink("../kept", root.path().join("gone/link")).unwrap();
    symlink("kept", root.path().join("link")).unwrap();
    for name in ["gone", "link", "missing", "kept/file/below"] {
        folders::remove(&root.path().join(name)).unwrap();
    }
    assert_eq!(listing(root.path(), 9), ["kept", "kept/file"]);
}

#[test]
fn a_move_by_copying_keeps_modes_times_and_links() {
    let root = scratch(&["from/a/file", "new", "old"]);
    let at = |name: &str| root.path().join(name);
    symlink("a/file", at("from/link")).unwrap();
    fs::set_permissions(at("from/a/file"), fs::Permissions::from_mode(0o751)).unwrap();
    let traits = |name| fs::metadata(at(name)).map(|file| (file.mode(), file.modified().unwrap())).unwrap();
    let before = ["from/a", "from/link"].map(traits);
    moving::move_by_copying(&at("from"), &at("to")).unwrap();
    moving::move_by_copying(&at("new"), &at("old")).unwrap();
    assert_eq!(listing(root.path(), 9), ["old", "to", "to/a", "to/a/file", "to/link"]);
    assert_eq!(["to/a", "to/link"].map(traits), before);
    assert_eq!(fs::read(at("old")).unwrap(), b"new");
}

#[test]
fn a_move_that_fails_changes_nothing() {
    let root = scratch(&["odd/file", "plain/file"]);
    make_fifo(&root.path().join("odd/pipe"));
    let before = listing(root.path(), 9);
    let moves =
        [("odd", "new"), ("plain", "plain/in"), ("plain", "plain"), ("plain", "odd"), ("odd/file", "plain")];
    for (from, to) in moves {
        assert!(moving::move_by_copying(&root.path().join(from), &root.path().join(to)).is_err());
        assert_eq!(listing(root.path(), 9), before, "{from} to {to}");
    }
}

#[test]
fn an_upload_that_is_broken_off_loses_nothing() {
    let root = scratch(&["old"]);
    for length in [10, 3 * writing::SMALL] {
        for name in ["old", "new"] {
            assert!(upload(&root.path().join(name), &vec![7; length], false).is_err());
        }
        assert_eq!(listing(root.path(), 1), ["old"]);
        assert_eq!(fs::read(root.path().join("old")).unwrap(), b"old");
    }
}

#[test]
fn a_file_is_overwritten_in_place() {
    let root = scratch(&["file"]);
    fs::hard_link(root.path().join("file"), root.path().join("twin")).unwrap();
    for length in [3 * writing::SMALL + 1, writing::SMALL + 1, 5, 0, 9] {
        let content: Vec<_> = (0..length).map(|index| (index % 251 + length) as u8).collect();
        upload(&root.path().join("file"), &content, true).unwrap();
        assert!(fs::read(root.path().join("twin")).unwrap() == content, "{length}");
    }
}

#[test]
fn labels_that_cannot_be_set_leave_the_old_ones() {
    let root = scratch(&["file"]);
    let path = root.path().join("file");
    let label = |key: &str| (key.to_owned(), "value".to_owned());
    let file = fs::File::open(&path).unwrap();
    labels::replace(&file, &[label("old")]).unwrap();
    assert!(labels::replace(&file, &[label("new"), label(&"long".repeat(100))]).is_err());
    assert_eq!(labels::read(&path), [label("old")]);
}

#[test]
fn a_write_goes_through_a_dangling_link_and_not_into_a_fifo() {
    let root = scratch(&[]);
    symlink("target", root.path().join("link")).unwrap();
    upload(&root.path().join("link"), b"text", true).unwrap();
    assert_eq!(fs::read(root.path().join("target")).unwrap(), b"text");
    make_fifo(&root.path().join("pipe"));
    assert_eq!(upload(&root.path().join("pipe"), b"", true).unwrap_err().kind(), ErrorKind::InvalidInput);
}

#[test]
fn a_recursive_watch_follows_folders_that_come_move_and_go() {
    let root = scratch(&["old/file"]);
    let outside = scratch(&["guest/file"]);
    let root = root.path();
    let outside = outside.path();
    let mut tree = Tree::watch(root, Watch { recursive: true, ..Watch::default() }).unwrap();
    put(root, "a/b/early");
    assert_eq!(changes(&mut tree), ["Create a", "Create a/b", "Create a/b/early", "Write a/b/early"]);

    fs::rename(root.join("a"), root.join("old/c")).unwrap();
    fs::remove_file(root.join("old/c/b/early")).unwrap();
    assert_eq!(changes(&mut tree), ["Rename a", "Create old/c", "Remove old/c/b/early"]);

    fs::rename(root.join("old"), outside.join("old")).unwrap();
    fs::rename(outside.join("guest"), root.join("guest")).unwrap();
    put(outside, "old/unseen");
    assert_eq!(changes(&mut tree), ["Rename old", "Create guest", "Create guest/file", "Write guest/file"]);
    put(outside, "old/c/unseen");
    assert!(changes(&mut tree).is_empty());
}

#[test]
fn a_plain_watch_sees_one_level_and_its_own_end() {
    let root = scratch(&["inner/file"]);
    let mut tree = Tree::watch(root.path(), Watch::default()).unwrap();
    put(root.path(), "inner/other");
    root.close().unwrap();
    tree.read_events().unwrap();
    assert_eq!(tree.take_changes(), ["inner", ""].map(|name| (PathBuf::from(name), ChangeKind::Remove)));
}

#[test]
fn changes_that_nobody_fetches_end_the_watch() {
    let root = scratch(&["a", "b"]);
    let mut files = ["a", "b"].map(|name| fs::File::create(root.path().join(name)).unwrap());
    let mut tree = Tree::watch(root.path(), Watch::default()).unwrap();
    let outcome = (0..=MAX_CHANGES).try_for_each(|index| {
        files[index % 2].write_all(b"x")?;
        if index % 1024 == 0 { tree.read_events() } else { Ok(()) }
    });
    assert!(outcome.unwrap_err().to_string().contains("changes were lost"));
}
