//! Reads what was written to a copy-on-write mount out of its overlay's upper folder.

use std::ffi::{CStr, OsStr};
use std::fs::File;
use std::io::{self, BufWriter, Read, Write};
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::MetadataExt;
use std::path::PathBuf;

use rustix::fs::{self, AtFlags, Dir, FileType, Mode, OFlags, ResolveFlags};
use rustix::io::Errno;
use thawbox_protocol::agent::{Bytes, Change};
use thawbox_protocol::message;

/// The most parts in a path. Each holds a descriptor and a stack frame.
const MAX_DEPTH: usize = 256;

/// Sends the [`Change`]s of an overlay, given its upper folder and its root. The overlay must use `trusted.*`
/// attributes and `metacopy=off`.
///
/// What cannot be read is reported as [`Change::Failed`], so an error means that `output` broke.
pub fn send_changes(upper: BorrowedFd, merged: BorrowedFd, output: &mut impl Write) -> io::Result<()> {
    let output = BufWriter::with_capacity(message::CHUNK, output);
    let mut walk = Walk { merged, output, path: PathBuf::new(), buffer: vec![0; message::CHUNK] };
    let last = match walk.folder(upper, Layer::Upper) {
        Ok(()) => Change::End,
        Err(error) => Change::Failed(format!("cannot read {}: {error}", walk.path.display())),
    };
    message::send(&mut walk.output, &last)?;
    walk.output.flush()
}

#[derive(Clone, Copy, PartialEq)]
enum Layer {
    Upper,
    Merged,
}

struct Walk<'a, W: Write> {
    merged: BorrowedFd<'a>,
    output: BufWriter<W>,
    /// The entry being sent. After an error, the one that caused it.
    path: PathBuf,
    buffer: Vec<u8>,
}

impl<W: Write> Walk<'_, W> {
    fn folder(&mut self, folder: BorrowedFd, layer: Layer) -> io::Result<()> {
        if self.path.iter().count() >= MAX_DEPTH {
            return Err(io::Error::other(format!("folders are nested {MAX_DEPTH} deep")));
        }
        let Some(listing) = open(folder, c".", OFlags::DIRECTORY)? else { return Ok(()) };
        let names = Dir::new(listing)?.map(|entry| entry.map(|entry| entry.file_name().to_owned()));
        let mut names = names.collect::<Result<Vec<_>, _>>()?;
        names.retain(|name| !matches!(name.to_bytes(), b"." | b".."));
        names.sort_unstable();
        for name in names {
            self.path.push(OsStr::from_bytes(name.to_bytes()));
            self.entry(folder, &name, layer)?;
            self.path.pop();
        }
        Ok(())
    }

    fn entry(&mut self, parent: BorrowedFd, name: &CStr, layer: Layer) -> io::Result<()> {
        let status = match fs::statat(parent, name, AtFlags::SYMLINK_NOFOLLOW) {
            Err(Errno::NOENT) => return Ok(()),
            status => status?,
        };
        let path = Bytes::from(self.path.as_os_str().as_bytes());
        match FileType::from_raw_mode(status.st_mode) {
            FileType::RegularFile => match open(parent, name, OFlags::NONBLOCK | OFlags::NOCTTY)? {
                Some(file) => self.file(path, file.into()),
                None => Ok(()),
            },
            FileType::Symlink => {
                let target = fs::readlinkat(parent, name, Vec::new())?.into_bytes().into();
                message::send(&mut self.output, &Change::Link { path, target })
            }
            FileType::Directory => {
                let Some(folder) = open(parent, name, OFlags::DIRECTORY)? else { return Ok(()) };
                if layer == Layer::Merged || !hides_lower(folder.as_fd())? {
                    return self.folder(folder.as_fd(), layer);
                }
                message::send(&mut self.output, &Change::Cleared(path))?;
                match open(self.merged, &self.path, OFlags::DIRECTORY)? {
                    Some(folder) => self.folder(folder.as_fd(), Layer::Merged),
                    None => Ok(()),
                }
            }
            // A whiteout is a character device. A patch can hold no other special file either.
            _ => message::send(&mut self.output, &Change::Cleared(path)),
        }
    }

    fn file(&mut self, path: Bytes, mut file: File) -> io::Result<()> {
        let changed = || io::Error::other("it changed while it was being read; try again");
        let before = file.metadata()?;
        if !before.is_file() {
            return Err(changed());
        }
        let (executable, size) = (before.mode() & Mode::XUSR.bits() != 0, before.len());
        message::send(&mut self.output, &Change::File { path, executable, size })?;
        let mut left = size;
        while left > 0 {
            let chunk = &mut self.buffer[..left.min(message::CHUNK as u64) as usize];
            if let Err(error) = file.read_exact(chunk) {
                // The host reads no further message until it has had `size` bytes.
                io::copy(&mut io::repeat(0).take(left), &mut self.output)?;
                return Err(if error.kind() == io::ErrorKind::UnexpectedEof { changed() } else { error });
            }
            self.output.write_all(chunk)?;
            left -= chunk.len() as u64;
        }
        let after = file.metadata()?;
        if after.len() != size || after.modified()? != before.modified()? {
            return Err(changed());
        }
        Ok(())
    }
}

/// Opens `path` for reading, unless it has just been removed or something else is mounted on it.
fn open(parent: BorrowedFd, path: impl rustix::path::Arg, flags: OFlags) -> io::Result<Option<OwnedFd>> {
    let resolve = ResolveFlags::NO_SYMLINKS | ResolveFlags::NO_XDEV;
    match fs::openat2(parent, path, flags | OFlags::RDONLY | OFlags::CLOEXEC, Mode::empty(), resolve) {
        Err(Errno::NOENT | Errno::XDEV) => Ok(None),
        opened => Ok(Some(opened?)),
    }
}

/// Whether an upper folder is opaque or renamed. Either way, what the share has at its path does not show.
fn hides_lower(folder: BorrowedFd) -> io::Result<bool> {
    let mut value = [0_u8];
    match fs::fgetxattr(folder, c"trusted.overlay.opaque", &mut value) {
        Ok(_) if value == *b"y" => return Ok(true),
        Ok(_) | Err(Errno::NODATA | Errno::RANGE) => {}
        Err(error) => return Err(error.into()),
    }
    match fs::fgetxattr(folder, c"trusted.overlay.redirect", &mut value) {
        Ok(_) | Err(Errno::RANGE) => Ok(true),
        Err(Errno::NODATA) => Ok(false),
        Err(error) => Err(error.into()),
    }
}
