//! Walks a tree, and writes it to the stream.

use std::ffi::OsStr;
use std::fs::{self, File, Metadata};
use std::io::{BufWriter, ErrorKind, Read, Write};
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
use crate::format::{Attributes, MAX_DATA_HEADER, MAX_DEPTH, Record, VERSION, data_header};
use crate::names::top_name;
use crate::{Error, Summary};

/// Whatever has taken a file's place since it was inspected, opening it does not block.
const READ: OFlags = OFlags::RDONLY.union(OFlags::NONBLOCK).union(OFlags::NOCTTY).union(OFlags::CLOEXEC);
/// The most of a file that one record holds.
const PIECE: u64 = 256 << 10;

/// Writes the file or folder at `source` to `writer`. `source` itself may be a link, which is followed.
///
/// Unless the error is [`Error::Stream`], the receiver has been told of it too.
pub fn send(source: &Path, writer: &mut impl Write) -> Result<Summary, Error> {
    let mut sender = Sender {
        writer: BufWriter::with_capacity(CHUNK, writer),
        buffer: Vec::new(),
        summary: Summary::default(),
    };
    sender.send_record(&VERSION)?;
    match sender.send_root(source) {
        Ok(()) => sender.writer.flush().map(|()| sender.summary).map_err(Error::Stream),
        Err(error @ Error::Stream(_)) => Err(error),
        Err(error) => {
            // The first error is the one to report, even if the receiver has gone.
            let _ = sender.send_record(&Record::Failed(&error.to_string()));
            let _ = sender.writer.flush();
            Err(error)
        }
    }
}

struct Sender<W: Write> {
    writer: BufWriter<W>,
    /// Room for a header, and then for a piece of a file.
    buffer: Vec<u8>,
    summary: Summary,
}

impl<W: Write> Sender<W> {
    fn send_record(&mut self, record: &impl Serialize) -> Result<(), Error> {
        message::send(&mut self.writer, record).map_err(Error::Stream)
    }

    fn send_root(&mut self, source: &Path) -> Result<(), Error> {
        let metadata = fs::metadata(source).io_context("read", source)?;
        if !metadata.is_file() && !metadata.is_dir() {
            return Err(Error::Special(source.to_owned()));
        }
        let file = rustix::fs::open(source, READ, Mode::empty()).io_context("read", source)?;
        self.send_tree(file.into(), top_name(source).unwrap_or_default(), source, 0)
    }

    fn send_tree(&mut self, file: File, name: &OsStr, path: &Path, depth: usize) -> Result<(), Error> {
        let metadata = file.metadata().io_context("inspect", path)?;
        let name = Bytes::new(name.as_bytes());
        let attributes = attributes_of(&metadata);
        if metadata.is_dir() {
            self.send_record(&Record::Folder { name, attributes })?;
            self.send_entries(file, path, depth + 1)?;
        } else if metadata.is_file() {
            self.send_record(&Record::File { name, attributes })?;
            self.send_content(file, metadata.len(), path)?;
        } else {
            return Err(Error::Special(path.to_owned()));
        }
        self.send_record(&Record::End)
    }

    fn send_content(&mut self, file: File, size: u64, path: &Path) -> Result<(), Error> {
        // Chasing the end of a growing file might never finish. Files in /proc claim to be empty.
        let mut rest = file.take(if size == 0 { u64::MAX } else { size });
        let room = MAX_DATA_HEADER + size.clamp(CHUNK as u64 / 16, PIECE) as usize;
        self.buffer.resize(room.max(self.buffer.len()), 0);
        loop {
            let length = match rest.read(&mut self.buffer[MAX_DATA_HEADER..]) {
                Ok(0) => break,
                Err(error) if error.kind() == ErrorKind::Interrupted => continue,
                length => length.io_context("read", path)?,
            };
            let header = data_header(length);
            let record = &mut self.buffer[MAX_DATA_HEADER - header.len()..MAX_DATA_HEADER + length];
            record[..header.len()].copy_from_slice(&header);
            self.writer.write_all(record).map_err(Error::Stream)?;
            self.summary.bytes += length as u64;
        }
        self.summary.files += 1;
        Ok(())
    }

    fn send_entries(&mut self, folder: File, path: &Path, depth: usize) -> Result<(), Error> {
        if depth > MAX_DEPTH {
            return Err(Error::TooDeep(path.to_owned()));
        }
        let mut listing = Dir::new(folder).io_context("list", path)?;
        while let Some(entry) = listing.read() {
            let entry = entry.io_context("list", path)?;
            let name = OsStr::from_bytes(entry.file_name().to_bytes());
            if name != "." && name != ".." {
                self.send_entry(listing.fd().io_context("list", path)?, name, &path.join(name), depth)?;
            }
        }
        Ok(())
    }

    /// Works from descriptors, so that a link swapped into the source cannot lead the walk out of it.
    fn send_entry(
        &mut self,
        folder: BorrowedFd,
        name: &OsStr,
        path: &Path,
        depth: usize,
    ) -> Result<(), Error> {
        let open = |flags| match rustix::fs::openat(folder, name, flags | OFlags::NOFOLLOW, Mode::empty()) {
            // It has been removed since it was listed.
            Err(Errno::NOENT) => Ok(None),
            result => result.map(|file| Some(File::from(file))).io_context("read", path),
        };
        let Some(handle) = open(OFlags::PATH | OFlags::CLOEXEC)? else { return Ok(()) };
        let metadata = handle.metadata().io_context("inspect", path)?;
        if metadata.is_file() || metadata.is_dir() {
            drop(handle);
            let Some(file) = open(READ)? else { return Ok(()) };
            return self.send_tree(file, name, path, depth);
        }
        let name = Bytes::new(name.as_bytes());
        if metadata.is_symlink() {
            let target = rustix::fs::readlinkat(handle, c"", Vec::new()).io_context("read", path)?;
            let target = Bytes::new(target.as_bytes());
            self.summary.files += 1;
            self.send_record(&Record::Link { name, attributes: attributes_of(&metadata), target })
        } else {
            self.summary.skip(path);
            self.send_record(&Record::Skipped { name })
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
