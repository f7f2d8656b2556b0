//! Reads the volume without following a link, crossing a mount or opening a special file.

use std::ffi::{OsStr, OsString};
use std::fs::File;
use std::io::Read;
use std::os::fd::{AsRawFd, OwnedFd};
use std::os::unix::ffi::OsStrExt;
use std::path::Path;

use rustix::fs::{self, Access, Dir, FileType, OFlags, ResolveFlags};
use rustix::io::Errno;
use thawbox_guest_protocol::volumes::Stamp;

use crate::blob::{Blob, Mode};
use crate::spool::Spool;
use crate::{Error, text};

pub struct VolumeRoot(OwnedFd);

/// What the volume has at a path.
pub enum Node {
    Absent,
    Leaf(Leaf),
    Folder,
    /// What a patch cannot remove: a special file, a mount, or something that this user may not read.
    Unremovable,
}

/// A regular file or a link, which is pinned but not yet open.
pub struct Leaf {
    handle: OwnedFd,
    pub mode: Mode,
    pub stamp: Stamp,
}

impl VolumeRoot {
    pub fn open(path: &Path) -> Result<Self, Error> {
        let flags = OFlags::PATH | OFlags::DIRECTORY | OFlags::CLOEXEC;
        fs::open(path, flags, fs::Mode::empty()).map(Self).map_err(|error| Error::base(path, error))
    }

    /// What is at `path`, or else the file, link or unremovable entry that stands in the place of one of its
    /// ancestors.
    pub fn find<'p>(&self, path: &'p Path) -> Result<(&'p Path, Node), Error> {
        for found_at in path.ancestors().take_while(|found_at| !found_at.as_os_str().is_empty()) {
            match self.node(found_at).map_err(|error| Error::base(found_at, error))? {
                Some(Node::Folder) if found_at != path => break,
                Some(node) => return Ok((found_at, node)),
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
            Err(Errno::XDEV | Errno::ACCESS) => return Ok(Some(Node::Unremovable)),
            Err(Errno::NOTDIR | Errno::LOOP) => return Ok(None),
            handle => handle?,
        };
        let status = fs::fstat(&handle)?;
        let modified = (status.st_mtime, status.st_mtime_nsec);
        let changed = (status.st_ctime, status.st_ctime_nsec);
        let stamp = Stamp::new(status.st_size as u64, modified, changed);
        let may = |access| match fs::access(proc_path(&handle), access) {
            Err(Errno::ACCESS) => Ok(false),
            result => result.map(|()| true),
        };
        Ok(Some(match FileType::from_raw_mode(status.st_mode) {
            FileType::Symlink => Node::Leaf(Leaf { handle, mode: Mode::Link, stamp }),
            FileType::RegularFile if may(Access::READ_OK)? => {
                let mode = Mode::of_file(status.st_mode & fs::Mode::XUSR.bits() != 0);
                Node::Leaf(Leaf { handle, mode, stamp })
            }
            FileType::Directory if may(Access::READ_OK | Access::EXEC_OK)? => Node::Folder,
            _ => Node::Unremovable,
        }))
    }

    fn resolve(&self, path: &Path, flags: OFlags) -> Result<OwnedFd, Errno> {
        let resolve = ResolveFlags::BENEATH | ResolveFlags::NO_SYMLINKS | ResolveFlags::NO_XDEV;
        fs::openat2(&self.0, path, flags | OFlags::NOFOLLOW | OFlags::CLOEXEC, fs::Mode::empty(), resolve)
    }
}

impl Leaf {
    /// Hashes it. With `keep`, it is spooled too, unless it is too large to be shown as text.
    pub fn read(&self, path: &Path, spool: &mut Spool, keep: bool) -> Result<Blob, Error> {
        let (mut content, size): (Box<dyn Read>, _) = if self.mode == Mode::Link {
            let target =
                fs::readlinkat(&self.handle, c"", Vec::new()).map_err(|cause| Error::base(path, cause))?;
            let size = target.as_bytes().len() as u64;
            (Box::new(std::io::Cursor::new(target.into_bytes())), size)
        } else {
            // Opening by name again could meet a device or a FIFO that has taken the file's place.
            let file = File::open(proc_path(&self.handle)).map_err(|cause| Error::base(path, cause))?;
            (Box::new(file), self.stamp.size)
        };
        let read = |chunk: &mut [u8]| content.read_exact(chunk).map_err(|cause| Error::base(path, cause));
        spool.store(self.mode, size, keep && size <= text::MAX_BYTES, read)
    }
}

fn proc_path(handle: &OwnedFd) -> String {
    format!("/proc/self/fd/{}", handle.as_raw_fd())
}
