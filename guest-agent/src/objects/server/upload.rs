//! A file's copy on the guest's disk, from its first change until it has been stored and closed.

use std::fs::File;
use std::io;
use std::os::unix::fs::FileExt;
use std::time::Instant;

use rustix::fs::{Mode, OFlags};
use rustix::io::Errno;
use thawbox_protocol::lock;
use thawbox_protocol::objects::{MAX_NAME, Op};

use super::content::Handle;
use super::table::wall_time;
use super::{Result, Server};

const PIECE: usize = 1 << 20;
/// An open file that is removed can still be read, if it is no longer than this.
const MAX_RESCUED: u64 = 256 << 20;

#[derive(Default)]
pub struct Staging {
    pub file: Option<File>,
    /// Why the last upload failed.
    failure: Option<Errno>,
    /// Once someone else's write has won: the path that this one's bytes go to, and its version.
    conflict: Option<(String, Option<String>)>,
}

impl Staging {
    /// Whether an upload has failed that may yet succeed.
    pub fn is_behind(&self) -> bool {
        self.failure.is_some() && self.conflict.is_none()
    }
}

impl Server {
    /// The copy. If there is none yet, it gets the first `wanted` bytes.
    pub fn stage<'a>(&self, id: u64, staging: &'a mut Staging, wanted: u64) -> Result<&'a File> {
        if let Some(file) = staging.file.take() {
            return Ok(staging.file.insert(file));
        }
        let mut table = self.table();
        let (path, node) = (table.path(id), table.node(id)?);
        let (version, size) = (node.version.clone().unwrap_or_default(), node.size.min(wanted));
        drop(table);
        let file = File::from(rustix::fs::open(".", OFlags::TMPFILE | OFlags::RDWR, Mode::RUSR)?);
        for offset in (0..size).step_by(PIECE) {
            let mut piece = vec![0; (size - offset).min(PIECE as u64) as usize];
            self.client.read(path.as_ref().map_err(|errno| *errno)?, version.clone(), offset, &mut piece)?;
            file.write_all_at(&piece, offset).map_err(errno)?;
        }
        Ok(staging.file.insert(file))
    }

    pub fn resize(&self, id: u64, staging: &mut Staging, size: u64) -> Result<()> {
        self.stage(id, staging, size)?.set_len(size).map_err(errno)?;
        self.table().node(id)?.note_write(size);
        Ok(())
    }

    /// What `close` and `fsync` do.
    pub fn sync(&self, id: u64) -> Result<()> {
        let (_names, staging) = (self.hold_names(), self.table().node(id)?.staging.clone());
        self.upload(id, &mut lock(&staging))
    }

    pub fn upload(&self, id: u64, staging: &mut Staging) -> Result<()> {
        let mut table = self.table();
        let (path, node) = (table.path(id), table.node(id)?);
        if node.place.is_none() {
            return Ok(());
        } else if !node.is_dirty {
            return staging.failure.map_or(Ok(()), Err);
        }
        let (path, base, size, attributes) = (path?, node.version.clone(), node.size, node.attributes);
        drop(table);
        let file = self.stage(id, staging, u64::MAX)?.try_clone().map_err(errno)?;
        let write = |path: &str, base| self.client.write(path, Op::Write { base, size, attributes }, &file);
        let outcome = if staging.conflict.is_some() { Err(Errno::STALE) } else { write(&path, base) };
        staging.failure = outcome.as_ref().err().copied();
        let stored = match outcome {
            Err(Errno::STALE) => {
                let (copy, version) = staging.conflict.get_or_insert_with(|| (conflict_path(&path), None));
                *version = Some(write(copy, version.clone())?);
                None
            }
            outcome => Some(outcome?),
        };
        let mut table = self.table();
        let node = table.node(id)?;
        (node.version, node.is_dirty, node.known) = (stored.or(node.version.take()), false, Instant::now());
        staging.failure.map_or(Ok(()), Err)
    }

    pub fn release(&self, id: u64, handle: Handle) {
        let (_names, staging) = (self.hold_names(), self.table().node(id).map(|node| node.staging.clone()));
        if let Ok(staging) = staging {
            self.close(id, handle, &mut lock(&staging));
        }
    }

    pub fn close(&self, id: u64, handle: Handle, staging: &mut Staging) {
        // Writes through a mapping can come after the last `close`, and nobody waits to hear how this goes.
        let is_last = self.table().node(id).is_ok_and(|node| node.writers == u32::from(handle.writes()));
        if is_last && !staging.is_behind() {
            let _ = self.upload(id, staging);
        }
        if let Ok(node) = self.table().node(id) {
            (node.handles, node.writers) = (node.handles - 1, node.writers - u32::from(handle.writes()));
        }
        self.settle(id, staging);
    }

    /// Once nobody writes, drops the copy. If it was not stored, the file is again what the store has.
    pub fn settle(&self, id: u64, staging: &mut Staging) {
        let mut table = self.table();
        let Ok(node) = table.node(id) else { return };
        if node.writers > 0 || (node.place.is_none() && node.handles > 0) {
            return;
        }
        let has_failed = std::mem::take(staging).failure.is_some();
        if std::mem::take(&mut node.is_dirty) || has_failed {
            node.is_abandoned = true;
            table.detach(id);
        }
    }

    /// Fails unless a node may lose its name, and keeps the content for those who have it open.
    pub fn prepare_removal(&self, id: u64, staging: &mut Staging) -> Result<()> {
        let mut table = self.table();
        if !table.unstored(id).is_empty() {
            return Err(Errno::NOTEMPTY);
        }
        let node = table.node(id)?;
        let is_rescued = node.handles > 0 && node.size <= MAX_RESCUED;
        drop(table);
        if is_rescued {
            // Otherwise they get ESTALE.
            let _ = self.stage(id, staging, u64::MAX);
        }
        Ok(())
    }
}

/// Beside the file: its name, cut short if need be, with the sandbox and the time.
fn conflict_path(path: &str) -> String {
    let sandbox = rustix::system::uname().nodename().to_string_lossy().replace('/', "-");
    let suffix = format!(".conflict-{sandbox}-{}", wall_time().as_millis());
    let longest = path.rfind('/').map_or(0, |slash| slash + 1) + MAX_NAME - suffix.len();
    let end = (0..=path.len().min(longest)).rfind(|end| path.is_char_boundary(*end)).unwrap_or(0);
    format!("{}{suffix}", &path[..end])
}

pub fn errno(error: io::Error) -> Errno {
    Errno::from_io_error(&error).unwrap_or(Errno::IO)
}
