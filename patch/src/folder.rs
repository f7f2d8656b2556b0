//! Reads the share without following a link, crossing a mount or opening a special file.

use std::ffi::{OsStr, OsString};
use std::fs::File;
use std::io;
use std::os::fd::{AsRawFd, OwnedFd};
use std::os::unix::ffi::OsStrExt;
use std::path::Path;

use rustix::fs::{self, Access, Dir, FileType, OFlags, ResolveFlags};
use rustix::io::Errno;

use crate::blob::{self, Blob, Extent, Mode};
use crate::{Error, text};

pub struct Folder(OwnedFd);

/// What the share has at a path.
pub enum Node {
    Absent,
    Leaf(Leaf),
    Folder,
    /// What a patch cannot remove: a special file, a mount, or something that this user may not read.
    Fixed,
}

/// A regular file or a link, which is pinned but not yet open.
pub struct Leaf {
    handle: OwnedFd,
    pub mode: Mode,
    pub size: u64,
}

impl Folder {
    pub fn open(path: &Path) -> Result<Self, Error> {
        let flags = OFlags::PATH | OFlags::DIRECTORY | OFlags::CLOEXEC;
        fs::open(path, flags, fs::Mode::empty()).map(Self).map_err(|error| Error::base(path, error))
    }

    /// What is at `path`, or else the file, link or fixed thing that is in the place of one of its ancestors.
    pub fn find<'p>(&self, path: &'p Path) -> Result<(&'p Path, Node), Error> {
        for place in path.ancestors().take_while(|place| !place.as_os_str().is_empty()) {
            match self.node(place).map_err(|error| Error::base(place, error))? {
                Some(Node::Folder) if place != path => break,
                Some(node) => return Ok((place, node)),
                None => {}
            }
        }
        Ok((path, Node::Absent))
    }

    /// The names in a folder, sorted.
    pub fn list(&self, path: &Path) -> Result<Vec<OsString>, Error> {
        let read = || -> Result<Vec<_>, Errno> {
            let entries = Dir::new(self.resolve(path, OFlags::RDONLY | OFlags::DIRECTORY)?)?;
            entries.map(|entry| Ok(OsStr::from_bytes(entry?.file_name().to_bytes()).to_owned())).collect()
        };
        let mut names = read().map_err(|error| Error::base(path, error))?;
        names.retain(|name| name != "." && name != "..");
        names.sort_unstable();
        Ok(names)
    }

    /// `None` means that an ancestor is a file or a link.
    fn node(&self, path: &Path) -> Result<Option<Node>, Errno> {
        let handle = match self.resolve(path, OFlags::PATH) {
            Err(Errno::NOENT) => return Ok(Some(Node::Absent)),
            Err(Errno::XDEV | Errno::ACCESS) => return Ok(Some(Node::Fixed)),
            Err(Errno::NOTDIR | Errno::LOOP) => return Ok(None),
            handle => handle?,
        };
        let status = fs::fstat(&handle)?;
        let size = status.st_size as u64;
        let may = |access| match fs::access(proc_path(&handle), access) {
            Err(Errno::ACCESS) => Ok(false),
            result => result.map(|()| true),
        };
        Ok(Some(match FileType::from_raw_mode(status.st_mode) {
            FileType::Symlink => Node::Leaf(Leaf { handle, mode: Mode::Link, size }),
            FileType::RegularFile if may(Access::READ_OK)? => {
                let mode = Mode::of_file(status.st_mode & fs::Mode::XUSR.bits() != 0);
                Node::Leaf(Leaf { handle, mode, size })
            }
            FileType::Directory if may(Access::READ_OK | Access::EXEC_OK)? => Node::Folder,
            _ => Node::Fixed,
        }))
    }

    fn resolve(&self, path: &Path, flags: OFlags) -> Result<OwnedFd, Errno> {
        let resolve = ResolveFlags::BENEATH | ResolveFlags::NO_SYMLINKS | ResolveFlags::NO_XDEV;
        fs::openat2(&self.0, path, flags | OFlags::NOFOLLOW | OFlags::CLOEXEC, fs::Mode::empty(), resolve)
    }
}

impl Leaf {
    pub fn read(&self) -> io::Result<Blob> {
        let content = if self.mode == Mode::Link {
            fs::readlinkat(&self.handle, c"", Vec::new())?.into_bytes()
        } else {
            // Opening by name again could meet a device or a FIFO that has taken the file's place.
            let file = File::open(proc_path(&self.handle))?;
            let extent = Extent { file: &file, offset: 0, size: self.size };
            if self.size > text::MAX_BYTES {
                let mut hasher = blob::hasher(self.size);
                for chunk in extent.chunks() {
                    hasher.update(&chunk?);
                }
                return Ok(Blob { mode: self.mode, id: hasher.digest(), content: None });
            }
            extent.read()?
        };
        let mut hasher = blob::hasher(content.len() as u64);
        hasher.update(&content);
        Ok(Blob { mode: self.mode, id: hasher.digest(), content: Some(content) })
    }
}

fn proc_path(handle: &OwnedFd) -> String {
    format!("/proc/self/fd/{}", handle.as_raw_fd())
}
