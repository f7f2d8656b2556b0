//! The records of saved snapshots.

use std::path::PathBuf;

use thawbox_api::Error;
use thawbox_api::config::check_name;
use thawbox_store::AtomicFile;

use crate::home::{SNAPSHOTS, file_names, lock_file, open_private, sync};
use crate::{Home, SnapshotRecord};

/// A snapshot is called `NAME` or `NAME:TAG`. With this tag, the two are the same.
pub const DEFAULT_TAG: &str = "default";

/// The saved snapshots of a home folder.
#[derive(Clone)]
pub struct SnapshotStore(Home);

impl SnapshotStore {
    /// Those in `home`.
    pub fn new(home: &Home) -> Self {
        Self(home.clone())
    }

    /// The snapshot with this name.
    pub fn load(&self, name: &str) -> Result<SnapshotRecord, Error> {
        SnapshotRecord::read(&self.path(name)?)?.ok_or_else(|| Error::NotFound("snapshot", name.into()))
    }

    /// Fails unless `name` is valid, and is free or may be replaced.
    pub fn check_name_free(&self, name: &str, replace: bool) -> Result<(), Error> {
        if self.path(name)?.exists() && !replace {
            return Err(Error::NameTaken("snapshot", name.into()));
        }
        Ok(())
    }

    /// Stores `record`, and returns the one that it has replaced. Hold a [`crate::GcGuard`].
    pub fn store(
        &self,
        name: &str,
        record: &SnapshotRecord,
        replace: bool,
    ) -> Result<Option<SnapshotRecord>, Error> {
        let folder = self.0.join(SNAPSHOTS);
        let _lock = lock_file(Ok(open_private(&folder)?), &folder)?;
        self.check_name_free(name, replace)?;
        let replaced = self.load(name);
        AtomicFile::write_whole(&self.path(name)?, &record.encode()?)?;
        sync(self.0.path())?;
        if !matches!(replaced, Err(Error::NotFound(..))) {
            self.0.mark_garbage();
        }
        Ok(replaced.ok())
    }

    /// Removes a snapshot's record, and leaves its blobs to the garbage collector.
    pub fn remove(&self, name: &str) -> Result<(), Error> {
        self.0.remove_record(&self.path(name)?, "snapshot", name)
    }

    /// The names of all snapshots, in order.
    pub fn names(&self) -> Result<Vec<String>, Error> {
        let names = file_names(&self.0.join(SNAPSHOTS))?;
        Ok(names.into_iter().filter(|name| self.path(name).is_ok()).collect())
    }

    /// Where the record of the snapshot `name` belongs.
    pub fn path(&self, name: &str) -> Result<PathBuf, Error> {
        let (stem, tag) = name.split_once(':').unwrap_or((name, DEFAULT_TAG));
        check_name("snapshot", stem).and(check_name("tag", tag))?;
        Ok(self.0.join(SNAPSHOTS).join(if tag == DEFAULT_TAG { stem } else { name }))
    }
}
