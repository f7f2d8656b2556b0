//! Creates a received file atomically: it gets its name only once it is complete. Every step works from the
//! folder's descriptor, so that no link in the destination is followed.

use std::ffi::{OsStr, OsString};
use std::fs::File;
use std::io::Write;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd};
use std::path::PathBuf;

use rustix::fs::{AtFlags, CWD, Mode, OFlags};
use rustix::io::Errno;

use crate::Error;
use crate::error::IoContext;
use crate::format::Attributes;

const WRITE: OFlags = OFlags::WRONLY.union(OFlags::CLOEXEC);
const PRIVATE: Mode = Mode::RUSR.union(Mode::WUSR);

/// A file being written. Where the file system allows it has no name, so even SIGKILL leaves nothing behind.
pub(crate) struct IncomingFile<'a> {
    file: File,
    temporary: Option<TempEntry<'a>>,
    folder: BorrowedFd<'a>,
    name: &'a OsStr,
    /// For messages only.
    path: PathBuf,
}

impl<'a> IncomingFile<'a> {
    pub fn new(folder: BorrowedFd<'a>, name: &'a OsStr, path: PathBuf) -> Result<Self, Error> {
        match rustix::fs::openat(folder, c".", WRITE | OFlags::TMPFILE, PRIVATE) {
            Err(Errno::NOTSUP) => Self::named(folder, name, path),
            file => Ok(Self {
                file: file.io_context("create", &path)?.into(),
                temporary: None,
                folder,
                name,
                path,
            }),
        }
    }

    fn named(folder: BorrowedFd<'a>, name: &'a OsStr, path: PathBuf) -> Result<Self, Error> {
        let flags = WRITE | OFlags::CREATE | OFlags::EXCL;
        let created = TempEntry::create(folder, |name| rustix::fs::openat(folder, name, flags, PRIVATE));
        let (temporary, file) = created.io_context("create", &path)?;
        Ok(Self { file: file.into(), temporary: Some(temporary), folder, name, path })
    }

    pub fn write(&mut self, data: &[u8]) -> Result<(), Error> {
        self.file.write_all(data).io_context("write", &self.path)
    }

    pub fn publish(self, attributes: Attributes) -> Result<(), Error> {
        let Self { file, temporary, folder, name, path } = self;
        if temporary.is_some() {
            // Network and FUSE file systems, which lack `O_TMPFILE`, report a failed write only now.
            file.sync_data().io_context("write", &path)?;
        }
        attributes.apply(file.as_fd()).io_context("set the mode and time of", &path)?;
        match temporary {
            Some(temporary) => temporary.rename(name),
            None => replace(folder, name, |name| link(&file, folder, name)),
        }
        .io_context("create", &path)
    }
}

/// Gives an `O_TMPFILE` file a name. Before Linux 6.10 `AT_EMPTY_PATH` needs a privilege, so /proc is the fallback.
fn link(file: &File, folder: BorrowedFd, name: &OsStr) -> Result<(), Errno> {
    match rustix::fs::linkat(file, c"", folder, name, AtFlags::EMPTY_PATH) {
        Err(Errno::NOENT) => {
            let path = format!("/proc/thread-self/fd/{}", file.as_raw_fd());
            rustix::fs::linkat(CWD, path, folder, name, AtFlags::SYMLINK_FOLLOW)
        }
        result => result,
    }
}

/// Has `create` make the entry `name`. If there is one already, it is replaced in a single step.
pub(crate) fn replace(
    folder: BorrowedFd,
    name: &OsStr,
    create: impl Fn(&OsStr) -> Result<(), Errno>,
) -> Result<(), Errno> {
    match create(name) {
        Err(Errno::EXIST) => TempEntry::create(folder, create)?.0.rename(name),
        result => result,
    }
}

/// An entry under a temporary name. Dropping it removes it.
struct TempEntry<'a> {
    folder: BorrowedFd<'a>,
    name: Option<OsString>,
}

impl<'a> TempEntry<'a> {
    fn create<T>(
        folder: BorrowedFd<'a>,
        create: impl FnOnce(&OsStr) -> Result<T, Errno>,
    ) -> Result<(Self, T), Errno> {
        // From the kernel each time: a generator's state would be the same in every clone of a snapshot.
        let mut random = [0; 8];
        rustix::rand::getrandom(&mut random, rustix::rand::GetRandomFlags::empty())?;
        let name = OsString::from(format!(".thawbox.{:016x}", u64::from_ne_bytes(random)));
        let created = create(&name)?;
        Ok((Self { folder, name: Some(name) }, created))
    }

    fn rename(mut self, to: &OsStr) -> Result<(), Errno> {
        rustix::fs::renameat(self.folder, self.name.as_deref().unwrap_or_default(), self.folder, to)?;
        self.name = None;
        Ok(())
    }
}

impl Drop for TempEntry<'_> {
    fn drop(&mut self) {
        if let Some(name) = &self.name {
            let _ = rustix::fs::unlinkat(self.folder, name, AtFlags::empty());
        }
    }
}

#[cfg(test)]
mod tests {
    use std::fs;

    use super::*;

    #[test]
    fn a_file_with_a_temporary_name_replaces_the_old_file_or_vanishes() {
        let scratch = tempfile::tempdir().unwrap();
        let folder = File::open(scratch.path()).unwrap();
        let path = scratch.path().join("file");
        let state = || (fs::read_dir(scratch.path()).unwrap().count(), fs::read_to_string(&path).unwrap());
        let incoming = || {
            let mut incoming = IncomingFile::named(folder.as_fd(), "file".as_ref(), path.clone()).unwrap();
            incoming.write(b"new").unwrap();
            incoming
        };
        fs::write(&path, "old").unwrap();

        drop(incoming());
        assert_eq!(state(), (1, "old".into()));

        incoming().publish(Attributes { mode: 0o644, seconds: 0, nanoseconds: 0 }).unwrap();
        assert_eq!(state(), (1, "new".into()));
    }
}
