//! Receives a guest's changes, checks them, and spools their contents.

use std::collections::BTreeMap;
use std::ffi::OsStr;
use std::fs::File;
use std::io::{Read, Write};
use std::ops::Bound::{Excluded, Unbounded};
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use sha1_smol::Digest;
use thawbox_protocol::agent::Change;
use thawbox_protocol::message::{self, CHUNK};
use thawbox_protocol::text::printable;

use crate::blob::{self, Extent, Mode};
use crate::policy::Policy;
use crate::{Error, shown};

const MAX_CHANGES: u64 = 500_000;
/// The sum of the lengths of all paths, which stay in memory.
const MAX_PATH_BYTES: u64 = 64 << 20;
/// The sum of the sizes of all files, which bounds the spool.
const MAX_CONTENT_BYTES: u64 = 4 << 30;
/// The longest path or link target, as in Linux.
const MAX_PATH: usize = 4095;
const MAX_NAME: usize = 255;
const MAX_DEPTH: usize = 256;

/// A file or link that the guest has.
pub struct Put {
    pub mode: Mode,
    pub id: Digest,
    pub size: u64,
    /// Where its content is in the spool. What the policy forbids is not kept.
    offset: Option<u64>,
}

/// A whole, consistent stream.
pub struct Changes {
    /// `None` marks a path that was only cleared. Nothing lies under a [`Put`]. Paths compare part by part, so
    /// whatever is under one comes directly after it.
    entries: BTreeMap<PathBuf, Option<Put>>,
    spool: File,
    spooled: u64,
}

impl Changes {
    pub fn receive(stream: &mut impl Read, policy: &Policy) -> Result<Self, Error> {
        let spool = tempfile::tempfile().map_err(Error::Spool)?;
        let mut changes = Self { entries: BTreeMap::new(), spool, spooled: 0 };
        let mut count = Budget::new(MAX_CHANGES, "files");
        let mut path_bytes = Budget::new(MAX_PATH_BYTES, "bytes of paths");
        let mut content_bytes = Budget::new(MAX_CONTENT_BYTES, "bytes");
        loop {
            let change = message::receive(stream).map_err(Error::Stream)?;
            let (path, put, target) = match &change {
                Change::Cleared(path) => (path, None, None),
                Change::File { path, executable, size } => {
                    (path, Some((Mode::of_file(*executable), *size)), None)
                }
                Change::Link { path, target } => {
                    (path, Some((Mode::Link, target.len() as u64)), Some(target))
                }
                Change::Failed(reason) => return Err(Error::Guest(printable(reason))),
                Change::End => return Ok(changes),
            };
            count.spend(1)?;
            path_bytes.spend(path.len() as u64)?;
            let path = Path::new(OsStr::from_bytes(path));
            check_path(path)
                .and_then(|()| target.map_or(Ok(()), |target| check_target(target)))
                .and_then(|()| changes.check_order(path, put.is_some()))
                .map_err(|reason| Error::Invalid { path: shown(path), reason })?;
            let put = put.map(|(mode, size)| {
                content_bytes.spend(size)?;
                let keep = policy.allows(path, mode);
                match target {
                    Some(target) => changes.store(&mut target.as_slice(), mode, size, keep),
                    None => changes.store(stream, mode, size, keep),
                }
            });
            let put = put.transpose()?;
            changes.entries.insert(path.to_owned(), put);
        }
    }

    /// Every path that was mentioned, each directly before those under it.
    pub fn iter(&self) -> impl Iterator<Item = (&Path, Option<&Put>)> {
        self.entries.iter().map(|(path, put)| (path.as_path(), put.as_ref()))
    }

    pub fn puts(&self, path: &Path) -> bool {
        self.entries.get(path).is_some_and(Option::is_some)
    }

    /// The content of `put`, unless the policy forbids it.
    pub fn content(&self, put: &Put) -> Option<Extent<'_>> {
        put.offset.map(|offset| Extent { file: &self.spool, offset, size: put.size })
    }

    fn check_order(&self, path: &Path, is_put: bool) -> Result<(), &'static str> {
        if self.entries.get(path).is_some_and(|earlier| earlier.is_some() || !is_put) {
            return Err("it is repeated");
        }
        let before = self.entries.range::<Path, _>((Unbounded, Excluded(path))).next_back();
        if before.is_some_and(|(other, put)| put.is_some() && path.starts_with(other)) {
            return Err("it lies under a file or link");
        }
        let after = self.entries.range::<Path, _>((Excluded(path), Unbounded)).next();
        if after.is_some_and(|(other, _)| other.starts_with(path)) {
            return Err("it comes after what it holds");
        }
        Ok(())
    }

    fn store(&mut self, content: &mut impl Read, mode: Mode, size: u64, keep: bool) -> Result<Put, Error> {
        let offset = keep.then_some(self.spooled);
        let mut hasher = blob::hasher(size);
        let mut chunk = Vec::new();
        for start in (0..size).step_by(CHUNK) {
            chunk.resize((size - start).min(CHUNK as u64) as usize, 0);
            content.read_exact(&mut chunk).map_err(Error::Stream)?;
            hasher.update(&chunk);
            if keep {
                self.spool.write_all(&chunk).map_err(Error::Spool)?;
                self.spooled += chunk.len() as u64;
            }
        }
        Ok(Put { mode, id: hasher.digest(), size, offset })
    }
}

fn check_path(path: &Path) -> Result<(), &'static str> {
    let bytes = path.as_os_str().as_bytes();
    let parts = || bytes.split(|&byte| byte == b'/');
    if bytes.len() > MAX_PATH || parts().count() > MAX_DEPTH || parts().any(|part| part.len() > MAX_NAME) {
        return Err("its path is too long");
    }
    if bytes.contains(&0) || parts().any(|part| matches!(part, b"" | b"." | b"..")) {
        return Err("its path is not a plain relative one");
    }
    Ok(())
}

fn check_target(target: &[u8]) -> Result<(), &'static str> {
    if target.is_empty() || target.len() > MAX_PATH || target.contains(&0) {
        return Err("no link can have its target");
    }
    Ok(())
}

struct Budget {
    left: u64,
    limit: u64,
    unit: &'static str,
}

impl Budget {
    fn new(limit: u64, unit: &'static str) -> Self {
        Self { left: limit, limit, unit }
    }

    fn spend(&mut self, amount: u64) -> Result<(), Error> {
        let Self { left, limit, unit } = *self;
        self.left = left.checked_sub(amount).ok_or(Error::TooLarge { limit, unit })?;
        Ok(())
    }
}
