//! Checks what a guest sends, and keeps the content of files in a temporary file.

use std::ffi::OsStr;
use std::fs::File;
use std::io::{Read, Write};
use std::os::unix::ffi::OsStrExt;
use std::path::Path;

use thawbox_protocol::message::CHUNK;
use thawbox_protocol::text::printable_path;

use crate::Error;
use crate::blob::{self, Blob, Extent, Mode};

pub const MAX_CHANGES: u64 = 500_000;
/// The sum of the sizes of all files, which bounds the spool.
const MAX_CONTENT_BYTES: u64 = 4 << 30;
/// The longest path or link target, as in Linux.
const MAX_PATH: usize = 4095;
const MAX_NAME: usize = 255;
const MAX_DEPTH: usize = 256;

pub struct Spool {
    file: File,
    length: u64,
    /// What the guest may still send.
    content_bytes: Budget,
}

impl Spool {
    pub fn new() -> Result<Self, Error> {
        let file = tempfile::tempfile().map_err(Error::Spool)?;
        Ok(Self { file, length: 0, content_bytes: Budget::new(MAX_CONTENT_BYTES, "bytes") })
    }

    /// Reads a file that follows in the guest's stream.
    pub fn receive_file(
        &mut self,
        stream: &mut impl Read,
        executable: bool,
        size: u64,
    ) -> Result<Blob, Error> {
        self.content_bytes.spend(size)?;
        let read = |chunk: &mut [u8]| stream.read_exact(chunk).map_err(Error::Stream);
        self.store(Mode::of_file(executable), size, true, read)
    }

    pub fn receive_link(&mut self, path: &Path, mut target: &[u8]) -> Result<Blob, Error> {
        if target.is_empty() || target.len() > MAX_PATH || target.contains(&0) {
            return Err(invalid(path, "no link can have its target"));
        }
        let size = target.len() as u64;
        self.content_bytes.spend(size)?;
        self.store(Mode::Link, size, true, |chunk| target.read_exact(chunk).map_err(Error::Stream))
    }

    /// Hashes `size` bytes, and spools them if they are to be kept. `read` fills one chunk after another.
    pub fn store(
        &mut self,
        mode: Mode,
        size: u64,
        keep: bool,
        mut read: impl FnMut(&mut [u8]) -> Result<(), Error>,
    ) -> Result<Blob, Error> {
        let offset = keep.then_some(self.length);
        let mut hasher = blob::hasher(size);
        let mut chunk = Vec::new();
        for start in (0..size).step_by(CHUNK) {
            chunk.resize((size - start).min(CHUNK as u64) as usize, 0);
            read(&mut chunk)?;
            hasher.update(&chunk);
            if keep {
                self.file.write_all(&chunk).map_err(Error::Spool)?;
                self.length += chunk.len() as u64;
            }
        }
        Ok(Blob { mode, id: hasher.digest(), size, offset })
    }

    /// The content of `blob`, if it was kept.
    pub fn content(&self, blob: &Blob) -> Option<Extent<'_>> {
        blob.offset.map(|offset| Extent { file: &self.file, offset, size: blob.size })
    }
}

pub fn check_path(bytes: &[u8]) -> Result<&Path, Error> {
    let path = Path::new(OsStr::from_bytes(bytes));
    let parts = || bytes.split(|&byte| byte == b'/');
    if bytes.len() > MAX_PATH || parts().count() > MAX_DEPTH || parts().any(|part| part.len() > MAX_NAME) {
        return Err(invalid(path, "its path is too long"));
    }
    if bytes.contains(&0) || parts().any(|part| matches!(part, b"" | b"." | b"..")) {
        return Err(invalid(path, "its path is not a plain relative one"));
    }
    Ok(path)
}

pub fn invalid(path: &Path, reason: &'static str) -> Error {
    Error::Invalid { path: printable_path(path), reason }
}

pub struct Budget {
    left: u64,
    limit: u64,
    unit: &'static str,
}

impl Budget {
    pub fn new(limit: u64, unit: &'static str) -> Self {
        Self { left: limit, limit, unit }
    }

    pub fn spend(&mut self, amount: u64) -> Result<(), Error> {
        let Self { left, limit, unit } = *self;
        self.left = left.checked_sub(amount).ok_or(Error::TooLarge { limit, unit })?;
        Ok(())
    }
}
