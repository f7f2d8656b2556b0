//! A file's copy on the guest's disk, from its first change until it has been stored and closed.

use std::fs::File;
use std::os::unix::fs::FileExt;
use std::time::Instant;

use rustix::fs::{Mode, OFlags};
use rustix::io::Errno;
use thawbox_guest_protocol::s3::{MAX_NAME, Op};
use thawbox_protocol::lock;

use super::Server;
use super::content::Handle;
use super::failures::{Conflict, Failure};
use super::node::{Staging, Unsent, wall_time};
use crate::fuse::{Result, errno};
use crate::s3fs::control::MAX_LISTED;

const CHUNK_BYTES: usize = 1 << 20;
/// An open file that is removed can still be read, if it is no longer than this.
const MAX_KEPT_AFTER_UNLINK: u64 = 256 << 20;

impl Server {
    /// Returns the staging file. If there is none yet, it downloads the first `wanted` bytes.
    pub fn stage<'a>(&self, id: u64, staging: &'a mut Staging, wanted: u64) -> Result<&'a File> {
        if let Some(file) = staging.file.take() {
            return Ok(staging.file.insert(file));
        }
        let mut table = self.table();
        let path = table.path(id);
        let node = table.node(id)?;
        let version = node.version.clone().unwrap_or_default();
        let size = node.size.min(wanted);
        drop(table);
        let file = File::from(rustix::fs::open(".", OFlags::TMPFILE | OFlags::RDWR, Mode::RUSR)?);
        for offset in (0..size).step_by(CHUNK_BYTES) {
            let mut piece = vec![0; (size - offset).min(CHUNK_BYTES as u64) as usize];
            self.client.read(path.as_ref().map_err(|errno| *errno)?, version.clone(), offset, &mut piece)?;
            file.write_all_at(&piece, offset).map_err(errno)?;
        }
        Ok(staging.file.insert(file))
    }

    pub fn resize(&self, id: u64, staging: &mut Staging, size: u64, unsent: Unsent) -> Result<()> {
        self.stage(id, staging, size)?.set_len(size).map_err(errno)?;
        let mut table = self.table();
        table.node(id)?.note_write(size, unsent);
        if unsent == Unsent::Truncation {
            // The bytes that failed are gone, and a retry would store an empty file.
            table.failures.remove(&id);
        }
        Ok(())
    }

    /// What `close` does. It may not be the last, so a mere truncation waits for the release.
    pub fn flush_file(&self, id: u64) -> Result<()> {
        let is_truncated = self.table().node(id)?.unsent == Unsent::Truncation;
        if is_truncated { Ok(()) } else { self.sync(id) }
    }

    /// What `fsync` does.
    pub fn sync(&self, id: u64) -> Result<()> {
        self.table().node(id)?.syncs += 1;
        let _paths = self.lock_paths();
        let staging = self.table().node(id)?.staging.clone();
        let uploaded = self.upload(id, &mut lock(&staging));
        self.table().node(id)?.syncs -= 1;
        uploaded
    }

    /// Stores the unsent writes, if there are any. If that fails, they are kept and tried again.
    pub fn upload(&self, id: u64, staging: &mut Staging) -> Result<()> {
        let is_dirty = self.table().node(id)?.is_dirty();
        if is_dirty && let Err(errno) = self.send(id, staging) {
            let mut table = self.table();
            if table.node(id)?.is_dirty() {
                let failure = Failure::after(table.failures.get(&id), errno);
                table.failures.insert(id, failure);
                self.retry_signal.notify_all();
            }
            return Err(errno);
        }
        let has_lost = staging.conflict.is_some() && self.table().node(id)?.dentry.is_some();
        if has_lost { Err(Errno::STALE) } else { Ok(()) }
    }

    /// Stores the file under its own name, or as a conflict copy if someone else has changed that object.
    fn send(&self, id: u64, staging: &mut Staging) -> Result<()> {
        let mut table = self.table();
        let path = table.path(id)?;
        let node = table.node(id)?;
        let mut version = node.version.clone();
        let size = node.size;
        let attributes = node.attributes;
        drop(table);
        let file = self.stage(id, staging, u64::MAX)?.try_clone().map_err(errno)?;
        let write = |path: &str, base| self.client.write(path, Op::Write { base, size, attributes }, &file);
        let outcome =
            if staging.conflict.is_some() { Err(Errno::STALE) } else { write(&path, version.clone()) };
        if outcome == Err(Errno::STALE) {
            let conflict = staging.conflict.get_or_insert_with(|| (conflict_path(&path), None));
            let stored = write(&conflict.0, conflict.1.clone());
            if stored == Err(Errno::STALE) {
                // Someone has changed the copy too, so the next attempt makes another.
                *conflict = (conflict_path(&path), None);
            }
            conflict.1 = Some(stored?);
            self.note_conflict(path, conflict.0.clone());
        } else {
            version = Some(outcome?);
        }
        let mut table = self.table();
        table.failures.remove(&id);
        let node = table.node(id)?;
        node.version = version;
        node.unsent = Unsent::Nothing;
        node.verified_at = Instant::now();
        Ok(())
    }

    fn note_conflict(&self, path: String, copy: String) {
        let conflicts = &mut self.table().conflicts;
        conflicts.retain(|earlier| earlier.copy != copy);
        if conflicts.len() == MAX_LISTED {
            conflicts.pop_front();
        }
        conflicts.push_back(Conflict { path, copy, time: Instant::now(), is_reported: false });
    }

    pub fn release(&self, id: u64, handle: Handle) {
        let _paths = self.lock_paths();
        let staging = self.table().node(id).map(|node| node.staging.clone());
        if let Ok(staging) = staging {
            self.close(id, handle, &mut lock(&staging));
        }
    }

    pub fn close(&self, id: u64, handle: Handle, staging: &mut Staging) {
        // What is left is a truncation, or writes through a mapping. Nobody waits to hear how this goes.
        let is_last = self.table().node(id).is_ok_and(|node| node.writers == u32::from(handle.writes));
        if is_last && !self.table().failures.contains_key(&id) {
            let _ = self.upload(id, staging);
        }
        if let Ok(node) = self.table().node(id) {
            node.handles -= 1;
            node.writers -= u32::from(handle.writes);
        }
        self.drop_staging_if_idle(id, staging);
    }

    /// Drops the staging file, once nobody writes and the store has all of it.
    pub fn drop_staging_if_idle(&self, id: u64, staging: &mut Staging) {
        let mut table = self.table();
        let Ok(node) = table.node(id) else { return };
        if node.is_pinned() || (node.dentry.is_none() && node.handles > 0) {
            return;
        }
        if std::mem::take(staging).conflict.is_some() || node.unsent == Unsent::Inherited {
            table.make_stale(id);
        }
        table.forget(id, 0);
    }

    /// Fails unless a node may lose its name, and keeps the content for those who have it open.
    pub fn prepare_removal(&self, id: u64, staging: &mut Staging) -> Result<()> {
        let mut table = self.table();
        if table.holds_written(id) {
            return Err(Errno::NOTEMPTY);
        }
        let node = table.node(id)?;
        let is_kept = node.handles > 0 && node.size <= MAX_KEPT_AFTER_UNLINK;
        drop(table);
        if is_kept {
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
