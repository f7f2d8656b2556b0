//! Saved snapshots, and the files that they share with each other and with sandboxes.

use std::collections::BTreeSet;
use std::fs::File;
use std::path::{Path, PathBuf};

use thawbox_machine::unblock;
use thawbox_store::{Blobs, Draft, IoContext, create_private};

use super::{Images, Record, Registry};
use crate::Error;
use crate::config::check_name;

#[derive(Clone)]
pub struct Library {
    home: PathBuf,
}

/// While one exists no file is collected, so files can be added or opened before a record names them.
pub struct Pin(#[expect(dead_code, reason = "it holds a lock")] File);

impl Library {
    pub fn new(home: &Path) -> Self {
        Self { home: home.to_owned() }
    }

    pub fn blobs(&self) -> Blobs {
        Blobs::new(self.home.join("blobs"))
    }

    pub async fn pin(&self) -> Result<Pin, Error> {
        let (lock, home) = (self.open_lock()?, self.home.clone());
        if lock.try_lock_shared().is_ok() {
            return Ok(Pin(lock));
        }
        Ok(unblock(move || lock.lock_shared().map(|()| Pin(lock)).doing("lock", home)).await?)
    }

    pub fn load(&self, name: &str) -> Result<Record, Error> {
        Record::read(&self.path(name)?)?.ok_or_else(|| Error::NotFound("snapshot", name.into()))
    }

    /// Fails unless `name` is valid, and is free or may be replaced.
    pub fn check_vacancy(&self, name: &str, replace: bool) -> Result<(), Error> {
        if self.path(name)?.exists() && !replace {
            Err(Error::NameTaken("snapshot", name.into()))
        } else {
            Ok(())
        }
    }

    /// The library must be pinned.
    pub fn store(&self, name: &str, record: &Record, replace: bool) -> Result<(), Error> {
        let folder = self.folder();
        create_private(&folder)?;
        let _turn = File::open(&folder).and_then(|file| file.lock().map(|()| file)).doing("lock", &folder)?;
        self.check_vacancy(name, replace)?;
        Draft::write_whole(&self.path(name)?, &record.encode()?)?;
        Ok(File::open(&self.home).and_then(|home| home.sync_all()).doing("sync", &self.home)?)
    }

    /// Removes a snapshot's record, and leaves its files for [`Self::collect`].
    pub fn remove(&self, name: &str) -> Result<(), Error> {
        super::remove_record(&self.path(name)?, "snapshot", name)
    }

    pub fn names(&self) -> Result<Vec<String>, Error> {
        Ok(super::file_names(&self.folder())?
            .into_iter()
            .filter(|name| check_name("snapshot", name).is_ok())
            .collect())
    }

    /// Waits until nothing is pinned, and removes the files that nothing needs. It blocks.
    pub fn collect(&self) -> Result<(), Error> {
        let lock = self.open_lock()?;
        lock.lock().doing("lock", &self.home)?;
        self.sweep()
    }

    /// As [`Self::collect`], but leaves the work to a later call rather than wait or fail.
    pub fn collect_unless_busy(&self) {
        if let Ok(lock) = self.open_lock()
            && lock.try_lock().is_ok()
        {
            let _ = self.sweep();
        }
    }

    /// While any record is unreadable, nobody knows which files it needs, and all are kept.
    fn sweep(&self) -> Result<(), Error> {
        let mut records = Vec::new();
        for folder in Registry::new(&self.home).folders()? {
            records.extend([folder.paused_record(), Ok(folder.base_record())]);
        }
        for name in self.names()? {
            records.push(Record::read(&self.path(&name)?));
        }
        let Ok(records) = records.into_iter().collect::<Result<Vec<_>, _>>() else { return Ok(()) };
        let mut needed: BTreeSet<_> =
            records.iter().flatten().flat_map(|record| record.manifest.files()).copied().collect();
        let images = Images::new(&self.home);
        for name in images.names()? {
            let Ok(record) = images.load(&name) else { return Ok(()) };
            needed.extend(record.map(|record| record.digest));
        }
        Ok(self.blobs().retain(|digest| needed.contains(digest))?)
    }

    fn open_lock(&self) -> Result<File, Error> {
        create_private(&self.home)?;
        Ok(File::open(&self.home).doing("open", &self.home)?)
    }

    fn folder(&self) -> PathBuf {
        self.home.join("snapshots")
    }

    fn path(&self, name: &str) -> Result<PathBuf, Error> {
        check_name("snapshot", name).map(|()| self.folder().join(name))
    }
}
