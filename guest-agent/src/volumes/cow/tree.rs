//! A folder whose contents are reached by relative paths, through no symbolic link. Its own path is empty.

use std::ffi::{OsStr, OsString};
use std::fs::File;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::os::unix::ffi::OsStrExt;
use std::path::Path;

use rustix::fs::{self, AtFlags, Dir, FileType, Mode, OFlags, ResolveFlags, Stat};
use rustix::io::Errno;
use thawbox_guest_protocol::volumes::Stamp;

use crate::fuse::Result;

pub struct Tree(pub OwnedFd);

/// A name in a folder.
pub struct Entry {
    pub name: OsString,
    pub kind: FileType,
    pub inode: u64,
}

impl AsFd for Tree {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}

impl Tree {
    pub fn open(&self, path: &Path, flags: OFlags) -> Result<File> {
        let mode = if flags.contains(OFlags::CREATE) { Mode::RUSR | Mode::WUSR } else { Mode::empty() };
        let flags = flags | OFlags::NOFOLLOW | OFlags::CLOEXEC;
        fs::openat2(self, or_dot(path), flags, mode, ResolveFlags::NO_SYMLINKS).map(File::from)
    }

    /// It does not wait, even if a FIFO has taken the file's place.
    pub fn open_to_read(&self, path: &Path) -> Result<File> {
        self.open(path, OFlags::RDONLY | OFlags::NONBLOCK)
    }

    pub fn stat(&self, path: &Path) -> Result<Option<Stat>> {
        if_present(match (self.open(path, OFlags::PATH).and_then(fs::fstat), path.file_name()) {
            // The host has replaced something on the path. Unlike `fstat`, these calls then look it up again.
            (Err(Errno::STALE), Some(name)) => self
                .open(parent(path), OFlags::DIRECTORY)
                .and_then(|folder| fs::statat(folder, name, AtFlags::SYMLINK_NOFOLLOW)),
            (result, _) => result,
        })
    }

    pub fn read_link(&self, path: &Path) -> Result<Vec<u8>> {
        Ok(fs::readlinkat(self.open(path, OFlags::PATH)?, c"", Vec::new())?.into_bytes())
    }

    /// What a folder holds. That is nothing if there is no folder at `path`.
    pub fn list(&self, path: &Path) -> Result<Vec<Entry>> {
        let Some(folder) = if_present(self.open(path, OFlags::DIRECTORY))? else { return Ok(Vec::new()) };
        let mut entries = Vec::new();
        for entry in Dir::new(folder)? {
            let entry = entry?;
            let name = OsStr::from_bytes(entry.file_name().to_bytes());
            if name == "." || name == ".." {
                continue;
            }
            let known = Some(entry.file_type()).filter(|kind| *kind != FileType::Unknown);
            let found = || self.stat(&path.join(name)).ok().flatten().map(|stat| kind(&stat));
            let kind = known.or_else(found).unwrap_or(FileType::RegularFile);
            entries.push(Entry { name: name.into(), kind, inode: entry.ino() });
        }
        Ok(entries)
    }
}

/// The path as system calls take it.
pub fn or_dot(path: &Path) -> &Path {
    if path.as_os_str().is_empty() { Path::new(".") } else { path }
}

pub fn parent(path: &Path) -> &Path {
    path.parent().unwrap_or(path)
}

/// A file or link in the place of one of its folders also makes a path absent.
pub fn if_present<T>(result: Result<T>) -> Result<Option<T>> {
    match result {
        Err(Errno::NOENT | Errno::NOTDIR | Errno::LOOP) => Ok(None),
        result => result.map(Some),
    }
}

pub fn kind(stat: &Stat) -> FileType {
    FileType::from_raw_mode(stat.st_mode)
}

pub fn stamp(stat: &Stat) -> Stamp {
    Stamp::new(stat.st_size as u64, (stat.st_mtime, stat.st_mtime_nsec), (stat.st_ctime, stat.st_ctime_nsec))
}
