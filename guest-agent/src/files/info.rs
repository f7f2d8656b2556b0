//! Describes what is at a path.

use std::fs::{self, Metadata};
use std::io;
use std::os::unix::ffi::OsStringExt;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use thawbox_guest_protocol::agent::Bytes;
use thawbox_guest_protocol::files::{Info, Kind};

use super::labels;
use crate::accounts::Names;

pub fn describe(path: &Path, names: &Names) -> io::Result<Box<Info>> {
    Ok(describe_known(path, &fs::symlink_metadata(path)?, names))
}

/// `own` is the metadata of `path` itself, even if that is a link.
pub fn describe_known(path: &Path, own: &Metadata, names: &Names) -> Box<Info> {
    let followed = own.is_symlink().then(|| fs::metadata(path).ok()).flatten();
    let target = followed.as_ref().unwrap_or(own);
    let link_target = || fs::canonicalize(path).or_else(|_| fs::read_link(path)).unwrap_or_default();
    Box::new(Info {
        path: bytes(path.to_owned()),
        kind: match target.file_type() {
            kind if kind.is_file() => Kind::File,
            kind if kind.is_dir() => Kind::Folder,
            kind if kind.is_symlink() => Kind::Link,
            _ => Kind::Other,
        },
        size: own.len(),
        mode: target.mode() & 0o7777,
        owner: names.user(own.uid()),
        group: names.group(own.gid()),
        modified: (own.mtime(), own.mtime_nsec() as u32),
        link_target: own.is_symlink().then(|| bytes(link_target())),
        labels: labels::read(path),
    })
}

pub fn bytes(path: PathBuf) -> Bytes {
    path.into_os_string().into_vec().into()
}
