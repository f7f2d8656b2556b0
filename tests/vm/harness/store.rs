//! The files of the cache and of saved snapshots.

use std::env;
use std::fs::{self, File};
use std::io::Write;
use std::os::unix::fs::{FileExt, symlink};
use std::path::{Path, PathBuf};
use std::process::Command;

use thawbox_snapshot::Envelope;

/// The format of a saved snapshot's record, which holds its manifest and its notes.
pub const RECORD: Envelope = Envelope { name: "record", magic: *b"THAWSAVE", version: 1 };

/// Whether a damaged file betrays itself by its modification time.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Damage {
    /// Something wrote to it.
    Overwrite,
    /// The disk changed it.
    Rot,
}

pub(super) fn user_cache_home() -> PathBuf {
    let chosen = env::var_os("XDG_CACHE_HOME").map(PathBuf::from).filter(|path| path.is_absolute());
    chosen.unwrap_or_else(|| Path::new(&env::var_os("HOME").expect("HOME is set")).join(".cache"))
}

fn user_cache() -> PathBuf {
    user_cache_home().join("thawbox")
}

/// What a folder holds, in order. A missing one holds nothing.
pub fn entries(folder: &Path) -> Vec<PathBuf> {
    let mut paths: Vec<_> = fs::read_dir(folder).into_iter().flatten().flatten().map(|e| e.path()).collect();
    paths.sort();
    paths
}

/// The entries of one kind in a cache: links to blobs.
pub fn products(kind: &Path) -> Vec<PathBuf> {
    entries(kind).into_iter().filter(|path| path.is_symlink() && path.exists()).collect()
}

/// The guest kernel that the user's cache gained last.
pub fn newest_kernel() -> PathBuf {
    let kernels = products(&user_cache().join("kernel")).into_iter();
    let newest = kernels.max_by_key(|link| link.symlink_metadata().unwrap().modified().unwrap());
    newest.expect("a kernel is cached").canonicalize().unwrap()
}

/// Fills a new cache with hard links to all the user's products but base snapshots.
pub(super) fn seed(cache: &Path) {
    fs::create_dir_all(cache.join("blobs")).unwrap();
    let is_wanted = |kind: &PathBuf| !kind.ends_with("blobs") && !kind.ends_with("base-snapshot");
    for original in entries(&user_cache()).into_iter().filter(is_wanted).flat_map(|kind| products(&kind)) {
        let link = cache.join(original.strip_prefix(user_cache()).unwrap());
        fs::create_dir_all(link.parent().unwrap()).unwrap();
        let target = fs::read_link(&original).unwrap();
        let blob = cache.join("blobs").join(target.file_name().unwrap());
        if !blob.exists() {
            fs::hard_link(original.canonicalize().unwrap(), blob).unwrap();
        }
        symlink(target, link).unwrap();
    }
}

/// The memory and disk layers in a folder of blobs.
pub fn layers(blobs: &Path) -> Vec<PathBuf> {
    let index_magic = |path: &Path| {
        let file = File::open(path).ok()?;
        let mut word = [0; 8];
        let end = file.metadata().ok()?.len().checked_sub(8)?;
        file.read_exact_at(&mut word, end).ok()?;
        let start = end.checked_sub(u64::from_le_bytes(word))?;
        file.read_exact_at(&mut word, start).ok().map(|()| word)
    };
    entries(blobs).into_iter().filter(|path| index_magic(path) == Some(*b"THAWLAYR")).collect()
}

/// Replaces a file with a changed copy. The file itself may be a hard link into the shared cache.
pub fn damage(path: &Path, how: Damage, change: impl FnOnce(&mut Vec<u8>)) {
    let metadata = fs::metadata(path).unwrap();
    let mut bytes = fs::read(path).unwrap();
    change(&mut bytes);
    let mut copy = tempfile::NamedTempFile::new_in(path.parent().unwrap()).unwrap();
    copy.write_all(&bytes).unwrap();
    copy.as_file().set_permissions(metadata.permissions()).unwrap();
    if how == Damage::Rot {
        copy.as_file().set_modified(metadata.modified().unwrap()).unwrap();
    }
    copy.persist(path).unwrap();
}

/// A change for [`damage`].
pub fn flip_a_bit(bytes: &mut [u8]) {
    bytes[bytes.len() / 2] ^= 1;
}

/// Whether `text` is in any file under `path`.
pub fn any_file_holds(path: &Path, text: &str) -> bool {
    let mut grep = Command::new("grep");
    let status =
        grep.args(["--recursive", "--quiet", "--fixed-strings", "-e", text]).arg(path).status().unwrap();
    assert!(matches!(status.code(), Some(0 | 1)), "grep has failed");
    status.success()
}
