//! Opening and closing files.
//!
//! The kernel reads and writes an upper file by itself, with FUSE passthrough. It cannot switch an open inode to
//! another file, so the volume's files, which may yet be copied up, are read through the server.

use std::fs::File;
use std::io;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::time::SystemTime;

use fuser::BackingId;
use rustix::fs::{self, OFlags};
use rustix::io::Errno;

use super::layers::{Found, Intent};
use super::server::Server;
use super::tree::{if_present, stamp};
use crate::fuse::Result;

/// For all mounts together, so that the agent has descriptors left for its other work.
const MAX_OPEN_FILES: usize = 16384;
/// A file that changed less than this long ago could change again without its stamp changing.
const SETTLED_SECONDS: i64 = 2;

static OPEN_FILES: AtomicUsize = AtomicUsize::new(0);

/// What all the handles of a node share.
pub struct Open {
    pub file: Arc<File>,
    /// The kernel requires that all handles use passthrough, or none.
    backing: Option<Arc<BackingId>>,
    handles: u64,
}

/// How the kernel is to use a new handle.
pub struct Opened {
    pub backing: Option<Arc<BackingId>>,
    pub keeps_pages: bool,
    /// Whether the file has changed since the kernel was told its length.
    pub is_outdated: bool,
}

impl Drop for Open {
    fn drop(&mut self) {
        OPEN_FILES.fetch_sub(1, Ordering::Relaxed);
    }
}

impl Server {
    /// Readies a file that exists for an open with `flags`, and opens it.
    pub fn open(
        &mut self,
        id: u64,
        flags: OFlags,
        register: impl FnOnce(&File) -> io::Result<BackingId>,
    ) -> Result<Opened> {
        check_room()?;
        // A file with no name left can still be opened through /proc.
        let is_nameless = self.nodes.path(id).is_none();
        let node = self.nodes.get(id)?;
        let intent = intent(flags);
        let may_reopen = is_nameless && (intent.is_none() || node.lower_inode.is_none());
        let file = match (node.open.as_ref().filter(|_| may_reopen), intent) {
            (Some(open), _) => open.file.clone(),
            (None, Some(intent)) => {
                let path = self.copy_up(id, intent).map_err(stale_if_missing)?;
                if !flags.contains(OFlags::WRONLY) && intent == Intent::Edit {
                    self.layers.note_copy_read(&path);
                }
                self.layers.upper.open(&path, OFlags::RDWR)?.into()
            }
            (None, None) => self.open_to_read(id)?.into(),
        };
        if flags.contains(OFlags::TRUNC) {
            fs::ftruncate(&file, 0)?;
        }
        self.add_handle(id, file, register)
    }

    /// Opens a file that has just been made.
    pub fn open_new(
        &mut self,
        id: u64,
        register: impl FnOnce(&File) -> io::Result<BackingId>,
    ) -> Result<Opened> {
        let path = self.nodes.path(id).ok_or(Errno::STALE)?;
        self.add_handle(id, self.layers.upper.open(&path, OFlags::RDWR)?.into(), register)
    }

    pub fn file(&mut self, id: u64) -> Result<Arc<File>> {
        self.nodes.get(id)?.open.as_ref().map(|open| open.file.clone()).ok_or(Errno::BADF)
    }

    pub fn release(&mut self, id: u64) {
        if let Ok(node) = self.nodes.get(id) {
            node.open.take_if(|open| {
                open.handles -= 1;
                open.handles == 0
            });
            self.nodes.forget(id, 0);
        }
    }

    fn open_to_read(&mut self, id: u64) -> Result<File> {
        let (path, found) = self.locate(id)?;
        if found.is_upper {
            self.layers.note_copy_read(&path);
            return self.layers.upper.open(&path, OFlags::RDWR);
        }
        let file = if_present(self.layers.lower.open_to_read(&path))?.ok_or(Errno::STALE)?;
        let stat = fs::fstat(&file)?;
        if !self.follow(id, &path, &Found { stat, is_upper: false })? {
            return Err(Errno::STALE);
        }
        self.layers.note_read(&path, &stat);
        Ok(file)
    }

    fn add_handle(
        &mut self,
        id: u64,
        file: Arc<File>,
        register: impl FnOnce(&File) -> io::Result<BackingId>,
    ) -> Result<Opened> {
        let node = self.nodes.get(id)?;
        let stat = fs::fstat(&file)?;
        let is_upper = node.lower_inode.is_none();
        let open = node.open.get_or_insert_with(|| {
            OPEN_FILES.fetch_add(1, Ordering::Relaxed);
            // A kernel that was built without passthrough sends its reads and writes.
            let backing = is_upper.then(|| register(&file).ok()).flatten().map(Arc::new);
            Open { file: file.clone(), backing, handles: 0 }
        });
        // A shared file keeps its inode number when the host replaces it.
        open.file = file;
        open.handles += 1;
        let now = SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default().as_secs() as i64;
        let is_settled = !is_upper && stat.st_ctime.saturating_add(SETTLED_SECONDS) < now;
        let cached = std::mem::replace(&mut node.cached, is_settled.then(|| stamp(&stat)));
        Ok(Opened {
            backing: open.backing.clone(),
            keeps_pages: cached == Some(stamp(&stat)),
            is_outdated: node.reported_stamp != Some(stamp(&stat)),
        })
    }
}

pub fn check_room() -> Result<()> {
    if OPEN_FILES.load(Ordering::Relaxed) < MAX_OPEN_FILES { Ok(()) } else { Err(Errno::NFILE) }
}

/// What an open with these flags may do to a file, if anything.
fn intent(flags: OFlags) -> Option<Intent> {
    if flags.contains(OFlags::TRUNC) {
        Some(Intent::Truncate)
    } else if flags.contains(OFlags::RDWR) || flags.contains(OFlags::WRONLY | OFlags::APPEND) {
        Some(Intent::Edit)
    } else {
        flags.contains(OFlags::WRONLY).then_some(Intent::Overwrite)
    }
}

/// The host has just removed the file, which the open may have to create.
fn stale_if_missing(errno: Errno) -> Errno {
    if errno == Errno::NOENT { Errno::STALE } else { errno }
}
