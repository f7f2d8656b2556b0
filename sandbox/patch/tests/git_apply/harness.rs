//! Trees, streams of changes, and a run of the real `git apply`.

use std::collections::BTreeMap;
use std::ffi::OsStr;
use std::fs;
use std::io::{self, Read, Seek, Write};
use std::os::unix::ffi::{OsStrExt, OsStringExt};
use std::os::unix::fs::{PermissionsExt, symlink};
use std::path::{Path, PathBuf};
use std::process::{Command, Output};

use tempfile::TempDir;
use thawbox_guest_protocol::agent::Change;
use thawbox_patch::{Base, Error, Filter, Summary, write_patch};
use thawbox_protocol::message;

#[derive(Clone, Debug, PartialEq)]
pub enum Item {
    File(Vec<u8>),
    Program(Vec<u8>),
    Link(Vec<u8>),
    /// In a stream only.
    Cleared,
}

pub type Entry = (PathBuf, Item);

fn entry(path: impl AsRef<[u8]>, item: Item) -> Entry {
    (OsStr::from_bytes(path.as_ref()).into(), item)
}

pub fn file(path: impl AsRef<[u8]>, content: impl AsRef<[u8]>) -> Entry {
    entry(path, Item::File(content.as_ref().into()))
}

pub fn program(path: impl AsRef<[u8]>, content: impl AsRef<[u8]>) -> Entry {
    entry(path, Item::Program(content.as_ref().into()))
}

pub fn link(path: impl AsRef<[u8]>, target: impl AsRef<[u8]>) -> Entry {
    entry(path, Item::Link(target.as_ref().into()))
}

pub fn cleared(path: impl AsRef<[u8]>) -> Entry {
    entry(path, Item::Cleared)
}

/// An agent that says the same whatever it is asked.
struct Replay<'a>(&'a [u8]);

impl Read for Replay<'_> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        self.0.read(buffer)
    }
}

impl Write for Replay<'_> {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        Ok(bytes.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

pub fn replay(wire: &[u8], base: &Base, output: &mut impl Write) -> Result<Summary, Error> {
    write_patch(Replay(wire), base, &Filter::default(), output)
}

pub fn stream(changes: &[Entry]) -> Vec<u8> {
    let mut wire = Vec::new();
    for (path, item) in changes {
        let path = path.as_os_str().as_bytes().to_vec().into();
        let (change, content) = match item {
            Item::File(bytes) | Item::Program(bytes) => {
                let executable = matches!(item, Item::Program(_));
                (Change::File { path, executable, size: bytes.len() as u64 }, bytes.as_slice())
            }
            Item::Link(target) => (Change::Link { path, target: target.clone().into() }, [].as_slice()),
            Item::Cleared => (Change::Cleared(path), [].as_slice()),
        };
        message::send(&mut wire, &change).unwrap();
        wire.extend(content);
    }
    message::send(&mut wire, &Change::End).unwrap();
    wire
}

pub fn plant(tree: &[Entry]) -> TempDir {
    let root = TempDir::new().unwrap();
    for (path, item) in tree {
        let path = root.path().join(path);
        fs::create_dir_all(path.parent().unwrap()).unwrap();
        match item {
            Item::File(bytes) => fs::write(path, bytes).unwrap(),
            Item::Program(bytes) => {
                fs::write(&path, bytes).unwrap();
                fs::set_permissions(path, fs::Permissions::from_mode(0o755)).unwrap();
            }
            Item::Link(target) => symlink(OsStr::from_bytes(target), path).unwrap(),
            Item::Cleared => unreachable!(),
        }
    }
    root
}

fn survey(root: &Path, folder: &Path, tree: &mut BTreeMap<PathBuf, Item>) {
    for child in fs::read_dir(folder).unwrap() {
        let path = child.unwrap().path();
        let metadata = path.symlink_metadata().unwrap();
        let item = if metadata.is_symlink() {
            Item::Link(path.read_link().unwrap().into_os_string().into_vec())
        } else if metadata.is_file() {
            let kind = if metadata.permissions().mode() & 0o100 == 0 { Item::File } else { Item::Program };
            kind(fs::read(&path).unwrap())
        } else {
            if metadata.is_dir() && path != root.join(".git") {
                survey(root, &path, tree);
            }
            continue;
        };
        tree.insert(path.strip_prefix(root).unwrap().into(), item);
    }
}

pub fn try_git(folder: &Path, arguments: &[&str], input: &[u8]) -> Output {
    let mut stdin = tempfile::tempfile().unwrap();
    stdin.write_all(input).and_then(|()| stdin.rewind()).unwrap();
    Command::new("git")
        .args(["-c", "user.name=Test", "-c", "user.email=test@example.com"])
        .args(arguments)
        .current_dir(folder)
        .env_clear()
        .env("PATH", std::env::var_os("PATH").unwrap())
        .env("GIT_CONFIG_NOSYSTEM", "1")
        .env("GIT_CEILING_DIRECTORIES", std::env::temp_dir())
        .stdin(stdin)
        .output()
        .expect("these tests need git")
}

/// Returns its output, without the last line's end.
pub fn git(folder: &Path, arguments: &[&str]) -> String {
    let output = try_git(folder, arguments, b"");
    assert!(output.status.success(), "git {arguments:?}: {}", String::from_utf8_lossy(&output.stderr));
    String::from_utf8(output.stdout).unwrap().trim_end().into()
}

/// A repository with `tree` as its one commit, whatever that ignores.
pub fn repository(tree: &[Entry]) -> TempDir {
    let folder = plant(tree);
    git(folder.path(), &["init", "--quiet", "--initial-branch=main"]);
    git(folder.path(), &["add", "--all", "--force"]);
    git(folder.path(), &["commit", "--quiet", "--allow-empty", "--message=first"]);
    folder
}

/// Makes the patch, applies it in the share, and checks that this leaves `after`.
pub fn apply(base: &Base, changes: &[Entry], after: &[Entry]) -> (Summary, String) {
    let mut patch = Vec::new();
    let summary = replay(&stream(changes), base, &mut patch).unwrap();
    assert_eq!(patch.is_empty(), summary.files == 0);
    if !patch.is_empty() {
        let saved = tempfile::NamedTempFile::new().unwrap();
        fs::write(&saved, &patch).unwrap();
        git(base.folder, &["apply", saved.path().to_str().unwrap()]);
    }
    let mut found = BTreeMap::new();
    survey(base.folder, base.folder, &mut found);
    for (path, item) in after {
        assert!(found.remove(path).as_ref() == Some(item), "{path:?} is wrong");
    }
    assert!(found.is_empty(), "{:?} should not exist", found.keys());
    (summary, String::from_utf8_lossy(&patch).into())
}

pub fn whole(folder: &TempDir) -> Base<'_> {
    Base::new(folder.path())
}

/// As [`apply`], both outside a repository and in one.
pub fn check(before: &[Entry], changes: &[Entry], after: &[Entry]) -> (Summary, String) {
    let outside = apply(&whole(&plant(before)), changes, after);
    let repository = plant(before);
    git(repository.path(), &["init", "--quiet"]);
    git(repository.path(), &["add", "--all"]);
    apply(&whole(&repository), changes, after);
    outside
}
