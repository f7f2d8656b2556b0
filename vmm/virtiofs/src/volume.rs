//! One volume: its folder, and what may be done where in it.

use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::os::unix::ffi::OsStrExt;
use std::path::Path;

use rustix::fs::{self, AtFlags, CWD, Mode, OFlags, ResolveFlags, StatxFlags};
use rustix::io::Errno;
use thawbox_protocol::monitor::{HostPath, VolumeSpec};

use crate::abi::Name;
use crate::host::{self, Stat};
use crate::quota::Quota;

pub struct Volume {
    pub name: String,
    pub root: OwnedFd,
    device: u64,
    /// The emulated host's 9p describes an open file by its name, which may now be another file's. It reports
    /// the type of the real file system, and can be told only by its lack of birth times.
    pub may_be_9p: bool,
    /// If only one file is shared, its name.
    pub file: Option<Vec<u8>>,
    writable: bool,
    hidden: Vec<Vec<u8>>,
    read_only: Vec<Vec<u8>>,
    pub quota: Quota,
    /// Whether the guest may have changed it since the last sync.
    is_dirty: bool,
}

/// A file that has just been found from its volume's root, by a path that is allowed.
pub struct ResolvedFile {
    pub volume: usize,
    /// Names with slashes between them. It is empty for the root.
    pub path: Vec<u8>,
    pub file: OwnedFd,
    pub stat: Stat,
}

impl ResolvedFile {
    pub fn child_path(&self, name: Name) -> Vec<u8> {
        if self.path.is_empty() { name.bytes().into() } else { [&self.path, name.bytes()].join(&b'/') }
    }
}

impl Volume {
    pub fn open(spec: &VolumeSpec) -> Result<Self, Errno> {
        let VolumeSpec { name, folder, file, writable, quota, hidden, read_only } = spec;
        let root = open_root(folder.as_ref())?;
        let fields = fs::statx(&root, c"", AtFlags::EMPTY_PATH, StatxFlags::BTIME)?.stx_mask;
        let bytes = |path: &HostPath| Path::as_os_str(path.as_ref()).as_bytes().to_vec();
        Ok(Self {
            name: name.clone(),
            device: fs::fstat(&root)?.st_dev,
            may_be_9p: fields & StatxFlags::BTIME.bits() == 0,
            root,
            file: file.as_ref().map(|name| name.to_vec()),
            writable: *writable,
            hidden: hidden.iter().map(bytes).collect(),
            read_only: read_only.iter().map(bytes).collect(),
            quota: Quota::new(*quota),
            is_dirty: false,
        })
    }

    pub fn stat(&self, file: BorrowedFd) -> Result<Stat, Errno> {
        Stat::of(file, self.device)
    }

    pub fn mark_dirty(&mut self) {
        self.is_dirty = self.writable;
    }

    /// A file through which to sync the guest's changes, unless it has made none since the last call.
    pub fn open_to_sync(&mut self) -> Option<Result<OwnedFd, Errno>> {
        std::mem::take(&mut self.is_dirty).then(|| {
            let Some(name) = &self.file else { return host::open_folder(self.root.as_fd()) };
            let file = host::find(self.root.as_fd(), name)?;
            host::open_regular(file.as_fd(), &self.stat(file.as_fd())?, OFlags::RDONLY)
        })
    }

    pub fn is_hidden(&self, path: &[u8]) -> bool {
        match &self.file {
            Some(file) => !path.is_empty() && path != file,
            None => self.hidden.iter().any(|hidden| is_within(path, hidden)),
        }
    }

    /// Whether the content and the attributes of what is at `path` may be changed.
    pub fn check_content(&self, path: &[u8]) -> Result<(), Errno> {
        let is_borrowed_folder = self.file.is_some() && path.is_empty();
        if !self.writable || is_borrowed_folder || self.read_only.iter().any(|kept| is_within(path, kept)) {
            return Err(Errno::ROFS);
        }
        Ok(())
    }

    /// Whether a folder may be made at `path`.
    pub fn check_new_folder(&self, path: &[u8]) -> Result<(), Errno> {
        self.check_content(path)?;
        if self.is_hidden(path) || self.file.is_some() { Err(Errno::ACCESS) } else { Ok(()) }
    }

    /// Whether something may be put at `path`, or taken from it. Moving a folder, or putting a link in its
    /// place, would take the protection from what it holds.
    pub fn check_name(&self, path: &[u8]) -> Result<(), Errno> {
        self.check_new_folder(path)?;
        let is_pinned = self.hidden.iter().chain(&self.read_only).any(|protected| is_within(protected, path));
        if is_pinned { Err(Errno::ACCESS) } else { Ok(()) }
    }
}

/// Opens a volume's folder, as a path only.
pub fn open_root(folder: &Path) -> Result<OwnedFd, Errno> {
    // A guest with another volume could have put a link in its place, since the supervisor looked.
    let flags = OFlags::PATH | OFlags::DIRECTORY | OFlags::CLOEXEC;
    fs::openat2(CWD, folder, flags, Mode::empty(), ResolveFlags::NO_SYMLINKS)
}

/// The host's file system may ignore case.
fn is_within(path: &[u8], folder: &[u8]) -> bool {
    path.split_at_checked(folder.len())
        .is_some_and(|(start, rest)| start.eq_ignore_ascii_case(folder) && matches!(rest, [] | [b'/', ..]))
}
