//! Where things are in the home folder.

use std::collections::BTreeSet;
use std::fs::{self, File};
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use thawbox_api::Error;
use thawbox_audit::Logs;
use thawbox_store::{Blobs, IoContext, create_private};
use thawbox_vmm_client::spawn_blocking;

pub(crate) const SANDBOXES: &str = "sandboxes";
pub(crate) const AUDIT: &str = "audit";
pub(crate) const NAMES: &str = "names";
pub(crate) const SNAPSHOTS: &str = "snapshots";
pub(crate) const GARBAGE: &str = "garbage";

/// The folder for one user's sandboxes, snapshots and images. It need not exist yet.
#[derive(Clone, Debug)]
pub struct Home(Arc<Path>);

impl Home {
    /// `path` must be absolute.
    pub fn new(path: &Path) -> Self {
        Self(path.into())
    }

    /// The folder.
    pub fn path(&self) -> &Path {
        &self.0
    }

    /// The layers and images.
    pub fn blobs(&self) -> Blobs {
        Blobs::new(self.join("blobs"))
    }

    /// The audit logs.
    pub fn audit_logs(&self) -> Logs {
        Logs::new(self.join(AUDIT))
    }

    /// The folder of the supervisors' diagnostic logs.
    pub fn diagnostic_logs(&self) -> PathBuf {
        self.join("logs")
    }

    /// Until when the guests of a cluster's server may act.
    pub fn fence(&self) -> PathBuf {
        self.join("fence")
    }

    /// Notes that a blob may have no record, so that the next garbage collection has work.
    pub fn mark_garbage(&self) {
        if let Err(error) = File::create(self.join(GARBAGE)) {
            tracing::warn!(%error, "cannot note that there is garbage to collect");
        }
    }

    /// Removes the record of a snapshot or an image, and leaves its blobs to the garbage collector.
    pub(crate) fn remove_record(&self, path: &Path, what: &'static str, name: &str) -> Result<(), Error> {
        unless_missing(fs::remove_file(path).io_context("remove", path))?
            .ok_or_else(|| Error::NotFound(what, name.into()))?;
        self.mark_garbage();
        Ok(())
    }

    pub(crate) fn join(&self, name: &str) -> PathBuf {
        self.0.join(name)
    }
}

/// The time, as RFC 3339 writes it.
pub fn now() -> String {
    humantime::format_rfc3339_millis(std::time::SystemTime::now()).to_string()
}

/// Turns the error for a missing file into `None`.
pub(crate) fn unless_missing<T>(result: Result<T, thawbox_store::Error>) -> Result<Option<T>, Error> {
    match result {
        Err(error) if error.is_not_found() => Ok(None),
        result => Ok(Some(result?)),
    }
}

/// The names in a folder, which need not exist.
pub(crate) fn file_names(folder: &Path) -> Result<BTreeSet<String>, Error> {
    let entries = fs::read_dir(folder).and_then(Iterator::collect::<Result<Vec<_>, _>>);
    let entries = unless_missing(entries.io_context("list", folder))?.unwrap_or_default();
    Ok(entries.into_iter().filter_map(|entry| entry.file_name().into_string().ok()).collect())
}

/// Whether `path` exists, and was last changed more than `age` ago.
pub(crate) fn is_older(path: &Path, age: Duration) -> bool {
    let modified = path.metadata().and_then(|file| file.modified());
    modified.is_ok_and(|time| time.elapsed().is_ok_and(|elapsed| elapsed > age))
}

/// Makes a file, or the names in a folder, outlast a power cut.
pub(crate) fn sync(path: &Path) -> Result<(), thawbox_store::Error> {
    File::open(path).and_then(|file| file.sync_all()).io_context("sync", path)
}

/// Waits for the exclusive lock on a file that has just been opened. Dropping the result unlocks it.
pub(crate) fn lock_file(file: std::io::Result<File>, path: &Path) -> Result<FileLock, thawbox_store::Error> {
    file.and_then(|file| file.lock().map(|()| FileLock(file))).io_context("lock", path)
}

/// Opens a folder in order to lock it. It is created if need be, and refused if it is another user's.
pub(crate) fn open_private(folder: &Path) -> Result<File, Error> {
    create_private(folder)?;
    Ok(File::open(folder).io_context("open", folder)?)
}

/// Waits for a shared lock on `folder`. It takes a thread only if it has to wait.
pub(crate) async fn lock_shared(folder: &Path) -> Result<FileLock, Error> {
    let file = open_private(folder)?;
    if file.try_lock_shared().is_ok() {
        return Ok(FileLock(file));
    }
    let locked = spawn_blocking(move || file.lock_shared().map(|()| FileLock(file))).await;
    Ok(locked.io_context("lock", folder)?)
}

/// A locked file.
pub(crate) struct FileLock(pub File);

impl Drop for FileLock {
    fn drop(&mut self) {
        // A child that another thread is just spawning shares the descriptor, so closing it is not enough.
        let _ = self.0.unlock();
    }
}
