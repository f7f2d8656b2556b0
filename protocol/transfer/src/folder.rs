//! A folder that is being written to. Everything here works from its descriptor, and follows no link.

use std::ffi::OsStr;
use std::fs;
use std::os::fd::{AsFd, OwnedFd};
use std::path::{Path, PathBuf};

use rustix::fs::{AtFlags, FileType, Mode, OFlags};
use rustix::io::Errno;

use crate::Error;
use crate::error::IoContext;
use crate::format::Attributes;
use crate::incoming::{IncomingFile, replace};

const FOLDER: OFlags = OFlags::DIRECTORY.union(OFlags::CLOEXEC);

pub(crate) struct Folder {
    descriptor: OwnedFd,
    /// For messages only.
    path: PathBuf,
}

impl Folder {
    /// Opens the folder at a path that the caller chose, creating it and its parents if need be.
    pub fn create_all(path: &Path) -> Result<Self, Error> {
        // `components` drops a final `.`, under which nothing can be created.
        fs::create_dir_all(path.components().as_path()).io_context("create", path)?;
        let descriptor =
            rustix::fs::open(path, FOLDER | OFlags::PATH, Mode::empty()).io_context("open", path)?;
        Ok(Self { descriptor, path: path.to_owned() })
    }

    pub fn path_of(&self, name: &OsStr) -> PathBuf {
        self.path.join(name)
    }

    /// Has `fill` write to the folder `name`. A new one gets `attributes`, and an existing one keeps its mode.
    pub fn fill_child(
        &self,
        name: &OsStr,
        attributes: Attributes,
        fill: impl FnOnce(&Self) -> Result<(), Error>,
    ) -> Result<(), Error> {
        let path = self.path_of(name);
        let existed = self.check_existing(name, FileType::Directory)?;
        if !existed {
            match rustix::fs::mkdirat(&self.descriptor, name, Mode::RWXU) {
                // Another transfer was quicker.
                Err(Errno::EXIST) => {}
                result => result.io_context("create", &path)?,
            }
        }
        let descriptor = rustix::fs::openat(&self.descriptor, name, FOLDER | OFlags::NOFOLLOW, Mode::empty());
        let child = Self { descriptor: descriptor.io_context("open", &path)?, path };
        if existed {
            return child.while_writable(fill);
        }
        let filled = fill(&child);
        filled.and(
            attributes.apply(child.descriptor.as_fd()).io_context("set the mode and time of", &child.path),
        )
    }

    /// Lets a read-only tree be copied a second time.
    fn while_writable(&self, fill: impl FnOnce(&Self) -> Result<(), Error>) -> Result<(), Error> {
        let status = rustix::fs::fstat(&self.descriptor).io_context("inspect", &self.path)?;
        let mode = Mode::from_raw_mode(status.st_mode);
        if mode.contains(Mode::RWXU) || rustix::fs::fchmod(&self.descriptor, mode | Mode::RWXU).is_err() {
            return fill(self);
        }
        let filled = fill(self);
        filled.and(rustix::fs::fchmod(&self.descriptor, mode).io_context("restore the mode of", &self.path))
    }

    pub fn start_file<'a>(&'a self, name: &'a OsStr) -> Result<IncomingFile<'a>, Error> {
        self.check_existing(name, FileType::RegularFile)?;
        IncomingFile::new(self.descriptor.as_fd(), name, self.path_of(name))
    }

    pub fn add_link(&self, name: &OsStr, target: &OsStr, attributes: Attributes) -> Result<(), Error> {
        self.check_existing(name, FileType::Symlink)?;
        let folder = self.descriptor.as_fd();
        let path = self.path_of(name);
        replace(folder, name, |name| rustix::fs::symlinkat(target, folder, name))
            .io_context("create", &path)?;
        attributes.apply_to_link(folder, name).io_context("set the time of", &path)
    }

    /// Whether `name` exists. Files and links may replace each other, folders merge, and all else is refused.
    fn check_existing(&self, name: &OsStr, sent: FileType) -> Result<bool, Error> {
        let found = match rustix::fs::statat(&self.descriptor, name, AtFlags::SYMLINK_NOFOLLOW) {
            Err(Errno::NOENT) => return Ok(false),
            status => FileType::from_raw_mode(status.io_context("write", &self.path_of(name))?.st_mode),
        };
        let replaceable = |kind: FileType| kind.is_file() || kind.is_symlink();
        if found == sent || (replaceable(found) && replaceable(sent)) {
            Ok(true)
        } else {
            Err(Error::Clash { sent: type_name(sent), found: type_name(found), path: self.path_of(name) })
        }
    }
}

fn type_name(kind: FileType) -> &'static str {
    match kind {
        FileType::RegularFile => "file",
        FileType::Directory => "folder",
        FileType::Symlink => "link",
        FileType::Fifo => "FIFO",
        FileType::Socket => "socket",
        FileType::CharacterDevice | FileType::BlockDevice | FileType::Unknown => "device",
    }
}
