//! What a client lets the confined host reach.

use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use serde::{Deserialize, Serialize};
use thawbox_protocol::monitor::{HostPath, VolumeSpec};
use thawbox_relay::layout::IMMUTABLE_FOLDER;

/// A file or a folder of the real machine, which the confined host has at the same path.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Grant {
    /// Absolute, and with no symbolic link in it.
    path: HostPath,
    /// If so, a folder that takes the file's name is not granted.
    is_file: bool,
    writable: bool,
    hidden: Vec<HostPath>,
    read_only: Vec<HostPath>,
}

/// What may be done with a file. Each allows more than the one before.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Access {
    None,
    Read,
    Write,
}

impl Grant {
    /// A volume, with its hidden and read-only paths. That of a single file does not include the file's folder.
    pub fn volume(volume: &VolumeSpec) -> Self {
        let VolumeSpec { folder, file, writable, hidden, read_only, .. } = volume;
        let path = match file {
            Some(name) => folder.as_ref().join(OsStr::from_bytes(name)),
            None => folder.as_ref().to_owned(),
        };
        Self {
            path: path.as_path().into(),
            is_file: file.is_some(),
            writable: *writable,
            hidden: hidden.clone(),
            read_only: read_only.clone(),
        }
    }

    /// The right to read one file, given by its [`crate::immutable_path`].
    pub fn immutable(path: &Path) -> Self {
        let real = Path::new("/").join(path.strip_prefix(IMMUTABLE_FOLDER).unwrap_or(path));
        Self { is_file: true, ..Self::read_only(&real) }
    }

    pub(crate) fn read_only(folder: &Path) -> Self {
        Self {
            path: folder.into(),
            is_file: false,
            writable: false,
            hidden: Vec::new(),
            read_only: Vec::new(),
        }
    }

    pub(crate) fn path(&self) -> &Path {
        self.path.as_ref()
    }

    /// Its hidden and its read-only paths, in full.
    pub(crate) fn protected(&self) -> impl Iterator<Item = PathBuf> {
        self.hidden.iter().chain(&self.read_only).map(|path| self.path().join(path))
    }

    /// The names at which a new file must be mounted as soon as the user puts one there.
    pub(crate) fn watched(&self) -> impl Iterator<Item = PathBuf> {
        self.protected().chain(self.is_file.then(|| self.path().to_owned()))
    }

    /// What this grant alone allows at `path`.
    pub(crate) fn access(&self, path: &Path, is_folder: bool) -> Access {
        let Ok(relative) = path.strip_prefix(self.path()) else { return Access::None };
        let is_under = |paths: &[HostPath]| paths.iter().any(|path| relative.starts_with(path));
        let is_other_file = self.is_file && (is_folder || path != self.path());
        if is_other_file || is_under(&self.hidden) {
            Access::None
        } else if self.writable && !is_under(&self.read_only) {
            Access::Write
        } else {
            Access::Read
        }
    }
}
