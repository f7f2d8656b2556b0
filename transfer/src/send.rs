//! Walks a tree, and writes it to the stream.

use std::ffi::OsStr;
use std::fs::{self, File, Metadata};
use std::io::{BufWriter, Read, Write};
use std::os::fd::BorrowedFd;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::MetadataExt;
use std::path::Path;

use rustix::fs::{Dir, Mode, OFlags};
use rustix::io::Errno;
use serde::Serialize;
use serde_bytes::Bytes;
use thawbox_protocol::message::{self, CHUNK};

use crate::error::IoContext;
use crate::format::{Attributes, MAX_DEPTH, Record, VERSION, top_name};
use crate::{Error, Summary};

/// Whatever has taken a file's place since it was inspected, opening it does not block.
const READ: OFlags = OFlags::RDONLY.union(OFlags::NONBLOCK).union(OFlags::NOCTTY).union(OFlags::CLOEXEC);

/// Writes the file or folder at `source` to `writer`. `source` itself may be a link, which is followed.
///
/// Unless the error is [`Error::Stream`], the receiver has been told of it too.
pub fn send(source: &Path, writer: &mut impl Write) -> Result<Summary, Error> {
    let mut sender = Sender { writer: BufWriter::with_capacity(CHUNK, writer), summary: Summary::default() };
    sender.put(&VERSION)?;
    match sender.top(source) {
        Ok(()) => sender.writer.flush().map(|()| sender.summary).map_err(Error::Stream),
        Err(error @ Error::Stream(_)) => Err(error),
        Err(error) => {
            // The first error is the one to report, even if the receiver has gone.
            let _ = sender.put(&Record::Failed(&error.to_string()));
            let _ = sender.writer.flush();
            Err(error)
        }
    }
}

struct Sender<W: Write> {
    writer: BufWriter<W>,
    summary: Summary,
}

impl<W: Write> Sender<W> {
    fn put(&mut self, record: &impl Serialize) -> Result<(), Error> {
        message::send(&mut self.writer, record).map_err(Error::Stream)
    }

    fn top(&mut self, source: &Path) -> Result<(), Error> {
        let metadata = fs::metadata(source).doing("read", source)?;
        if !metadata.is_file() && !metadata.is_dir() {
            return Err(Error::Special(source.to_owned()));
        }
        let file = rustix::fs::open(source, READ, Mode::empty()).doing("read", source)?;
        self.tree(file.into(), top_name(source).unwrap_or_default(), source, 0)
    }

    fn tree(&mut self, file: File, name: &OsStr, path: &Path, depth: usize) -> Result<(), Error> {
        let metadata = file.metadata().doing("inspect", path)?;
        let (name, attributes) = (Bytes::new(name.as_bytes()), attributes_of(&metadata));
        if metadata.is_dir() {
            self.put(&Record::Folder { name, attributes })?;
            self.entries(file, path, depth + 1)?;
        } else if metadata.is_file() {
            self.put(&Record::File { name, attributes })?;
            self.content(file, metadata.len(), path)?;
        } else {
            return Err(Error::Special(path.to_owned()));
        }
        self.put(&Record::End)
    }

    fn content(&mut self, file: File, size: u64, path: &Path) -> Result<(), Error> {
        // Chasing the end of a growing file might never finish. Files in /proc claim to be empty.
        let mut rest = file.take(if size == 0 { u64::MAX } else { size });
        let mut chunk = Vec::with_capacity(CHUNK);
        while rest.by_ref().take(CHUNK as u64).read_to_end(&mut chunk).doing("read", path)? > 0 {
            self.put(&Record::Data(Bytes::new(&chunk)))?;
            self.summary.bytes += chunk.len() as u64;
            chunk.clear();
        }
        self.summary.files += 1;
        Ok(())
    }

    fn entries(&mut self, folder: File, path: &Path, depth: usize) -> Result<(), Error> {
        if depth > MAX_DEPTH {
            return Err(Error::TooDeep(path.to_owned()));
        }
        let mut listing = Dir::new(folder).doing("list", path)?;
        while let Some(entry) = listing.read() {
            let entry = entry.doing("list", path)?;
            let name = OsStr::from_bytes(entry.file_name().to_bytes());
            if name != "." && name != ".." {
                self.entry(listing.fd().doing("list", path)?, name, &path.join(name), depth)?;
            }
        }
        Ok(())
    }

    /// Works from descriptors, so that a link swapped into the source cannot lead the walk out of it.
    fn entry(&mut self, folder: BorrowedFd, name: &OsStr, path: &Path, depth: usize) -> Result<(), Error> {
        let open = |flags| match rustix::fs::openat(folder, name, flags | OFlags::NOFOLLOW, Mode::empty()) {
            // It has been removed since it was listed.
            Err(Errno::NOENT) => Ok(None),
            result => result.map(|file| Some(File::from(file))).doing("read", path),
        };
        let Some(handle) = open(OFlags::PATH | OFlags::CLOEXEC)? else { return Ok(()) };
        let metadata = handle.metadata().doing("inspect", path)?;
        if metadata.is_file() || metadata.is_dir() {
            drop(handle);
            return open(READ)?.map_or(Ok(()), |file| self.tree(file, name, path, depth));
        }
        let name = Bytes::new(name.as_bytes());
        if metadata.is_symlink() {
            let target = rustix::fs::readlinkat(handle, c"", Vec::new()).doing("read", path)?;
            let target = Bytes::new(target.as_bytes());
            self.summary.files += 1;
            self.put(&Record::Link { name, attributes: attributes_of(&metadata), target })
        } else {
            self.summary.skip(path);
            self.put(&Record::Skipped { name })
        }
    }
}

fn attributes_of(metadata: &Metadata) -> Attributes {
    Attributes {
        mode: metadata.mode() & 0o7777,
        seconds: metadata.mtime(),
        nanoseconds: metadata.mtime_nsec() as u32,
    }
}
