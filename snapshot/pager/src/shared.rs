//! Shared copies: sparse files in shared memory, whose blocks have been verified once and are mapped by all clones.
//!
//! A file's first block is a table with a byte for each block of memory, and those blocks follow. The byte is set
//! once its block is complete, and all its pages are allocated. No other block is ever mapped, so a guest cannot
//! see half of one, and a full file system cannot crash it. A file can be removed at any time.

use std::fs::{self, File};
use std::os::unix::fs::{FileExt, MetadataExt, OpenOptionsExt};
use std::path::PathBuf;
use std::time::{Duration, SystemTime};

use thawbox_snapshot::{BLOCK_PAGES, PAGE};
use thawbox_store::{IoContext, create_private};

use crate::Error;

pub(crate) const BLOCK_BYTES: u64 = BLOCK_PAGES * PAGE as u64;
pub(crate) const FILLED: u8 = 1;
/// The copies that no guest has started from for this long are kept up to this size in all.
const IDLE_TIME: Duration = Duration::from_secs(600);
const MAX_IDLE_BYTES: u64 = 1 << 30;

/// The folder of shared copies.
pub struct SharedCopies(pub(crate) PathBuf);

/// An open shared copy.
pub struct SharedCopy(pub(crate) File);

impl SharedCopies {
    /// Those in `folder`, which should be in shared memory.
    pub fn new(folder: PathBuf) -> Self {
        Self(folder)
    }

    /// Makes an empty copy unless there is one, and notes that it is in use.
    pub fn create(&self, name: &str) -> Result<(), Error> {
        create_private(&self.0)?;
        let path = self.0.join(name);
        let file = File::options().write(true).create(true).truncate(false).mode(0o600).open(&path);
        Ok(file.and_then(|file| file.set_modified(SystemTime::now())).io_context("create", &path)?)
    }

    /// Opens a copy for reading, if there is one. It is then not evicted to make room.
    pub fn open(&self, name: &str) -> Option<SharedCopy> {
        let file = File::open(self.0.join(name)).ok()?;
        // It fails only while the copy is being evicted, and the blocks that it has stay readable.
        let _ = file.try_lock_shared();
        Some(SharedCopy(file))
    }

    /// Removes the copies whose names begin with one of `prefixes`.
    pub fn evict(&self, prefixes: &[String], spares_used: bool) {
        for entry in fs::read_dir(&self.0).into_iter().flatten().flatten() {
            let name = entry.file_name();
            if prefixes.iter().any(|prefix| name.as_encoded_bytes().starts_with(prefix.as_bytes())) {
                remove(entry.path(), spares_used);
            }
        }
    }

    /// Evicts unused copies, oldest first, to keep half of the file system free once `bytes` are added.
    /// Says whether they fit at all. A little is always left to its other users.
    pub(crate) fn make_room(&self, bytes: u64) -> bool {
        let is_free = |fraction: u64| {
            let space = rustix::fs::statvfs(&self.0);
            // A tmpfs with no limit reports no size.
            space.is_ok_and(|space| {
                space.f_blocks == 0 || space.f_bavail >= space.f_blocks / fraction + bytes / space.f_frsize
            })
        };
        let entries = fs::read_dir(&self.0).into_iter().flatten().flatten();
        let mut copies: Vec<_> = entries
            .filter_map(|entry| {
                let file = entry.metadata().ok()?;
                let age = file.modified().ok()?.elapsed().unwrap_or_default();
                Some((age, (file.blocks() * 512).max(BLOCK_BYTES), entry.path()))
            })
            .collect();
        copies.sort();
        let mut idle_bytes: u64 = copies.iter().filter(|copy| copy.0 > IDLE_TIME).map(|copy| copy.1).sum();
        for (_, size, path) in copies.into_iter().rev() {
            if idle_bytes <= MAX_IDLE_BYTES && is_free(2) {
                break;
            }
            remove(path, true);
            idle_bytes = idle_bytes.saturating_sub(size);
        }
        is_free(16)
    }
}

fn remove(path: PathBuf, spares_used: bool) {
    if !spares_used || File::open(&path).is_ok_and(|file| file.try_lock().is_ok()) {
        // It fails if another process has removed it first.
        let _ = fs::remove_file(path);
    }
}

impl SharedCopy {
    /// Whether each of `count` blocks, from `first` on, can be mapped.
    pub(crate) fn filled(&self, first: u64, count: u64) -> Vec<bool> {
        let mut table = vec![0; count as usize];
        // What cannot be read has not been filled.
        let _ = self.0.read_at(&mut table, first);
        table.into_iter().map(|byte| byte == FILLED).collect()
    }

    pub(crate) fn has(&self, block: u64) -> bool {
        self.filled(block, 1)[0]
    }

    /// The page of the file at which `block` starts.
    pub(crate) fn first_page(block: u64) -> u64 {
        (block + 1) * BLOCK_PAGES
    }
}
