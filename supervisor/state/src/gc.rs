//! Garbage collection: removes the blobs that no record names, and the logs that are due.

use std::collections::{BTreeSet, HashMap};
use std::fs;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::time::Duration;

use thawbox_api::Error;
use thawbox_api::id::is_id;
use thawbox_store::{Digest, IoContext};

use crate::home::{
    FileLock, GARBAGE, SANDBOXES, SNAPSHOTS, file_names, is_older, lock_file, lock_shared, open_private,
    unless_missing,
};
use crate::locked_dir::log_failure;
use crate::sandbox_dir::{BASE, LAST_PAUSE, PAUSED};
use crate::{Home, ImageStore, SandboxDirs, SnapshotRecord, SnapshotStore, build_cache};

/// Up to this many sandboxes and as many snapshots, a collection is quick enough for a removal to wait for.
const SMALL_STORE: usize = 64;
/// Its time is that of the last collection.
const STAMP: &str = ".collected";
/// A collection is due after this long even if nothing has been removed, for the logs and the dead supervisors.
const INTERVAL: Duration = Duration::from_secs(24 * 3600);
/// How long a diagnostic log is kept after its last line.
const LOG_RETENTION: Duration = Duration::from_secs(30 * 24 * 3600);

/// The garbage collector of a home folder.
#[derive(Clone)]
pub struct GarbageCollector(Home);

/// While one exists no blob is collected, so blobs can be added or opened before a record names them.
pub struct GcGuard(#[expect(dead_code, reason = "it holds a lock")] FileLock);

/// The blobs that each record file names, with the inode and change time at which it was read.
type Marks = HashMap<PathBuf, ((u64, i64, i64), Vec<Digest>)>;

impl GarbageCollector {
    /// That of `home`.
    pub fn new(home: &Home) -> Self {
        Self(home.clone())
    }

    /// Keeps blobs from being collected. It waits for a collection that is under way.
    pub async fn guard(&self) -> Result<GcGuard, Error> {
        lock_shared(self.0.path()).await.map(GcGuard)
    }

    /// Whether a collection may have work.
    pub fn is_due(&self) -> bool {
        let stamp = self.0.join(STAMP);
        self.0.join(GARBAGE).exists()
            || (self.0.path().exists() && !stamp.exists())
            || is_older(&stamp, INTERVAL)
    }

    /// Whether a collection would be quick. Finding that out is quick however much is stored.
    pub fn is_quick(&self) -> bool {
        let is_small =
            |name| fs::read_dir(self.0.join(name)).into_iter().flatten().nth(SMALL_STORE).is_none();
        is_small(SANDBOXES) && is_small(SNAPSHOTS)
    }

    /// Waits until no guard is held, and collects. It blocks. `begun` is called once the lock is taken: garbage
    /// that arises after that may be left to the next collection.
    pub fn collect(&self, begun: impl FnOnce()) -> Result<(), Error> {
        self.clean_up()?;
        // Most records are read before the lock is taken, so that starts and saves hardly wait.
        let mut marks = Marks::new();
        self.needed(&mut marks)?;
        let _lock = lock_file(Ok(open_private(self.0.path())?), self.0.path())?;
        begun();
        self.sweep(&mut marks)
    }

    /// As [`Self::collect`], but if a guard is held, the blobs are left to a later call.
    pub fn collect_unless_busy(&self) -> Result<(), Error> {
        self.clean_up()?;
        let file = open_private(self.0.path())?;
        if file.try_lock().is_err() {
            return Ok(());
        }
        let _lock = FileLock(file);
        self.sweep(&mut Marks::new())
    }

    /// Cleans up after dead supervisors, and removes the diagnostic logs and audit logs that are due.
    fn clean_up(&self) -> Result<(), Error> {
        let stamp = self.0.join(STAMP);
        log_failure(&stamp, fs::write(&stamp, "\n"));
        SandboxDirs::new(&self.0).list()?;
        self.prune_audit_logs();
        let logs = self.0.diagnostic_logs();
        for path in file_names(&logs)?.into_iter().map(|name| logs.join(name)) {
            if is_older(&path, LOG_RETENTION) {
                log_failure(&path, fs::remove_file(&path));
            }
        }
        Ok(())
    }

    /// Removes the audit logs that have outlived their retention, if that has not been done today.
    pub fn prune_audit_logs(&self) {
        self.0.audit_logs().prune(|id| self.0.join(SANDBOXES).join(id).exists());
    }

    fn sweep(&self, marks: &mut Marks) -> Result<(), Error> {
        let marker = self.0.join(GARBAGE);
        unless_missing(fs::remove_file(&marker).io_context("remove", &marker))?;
        let Some(needed) = self.needed(marks)? else { return Ok(()) };
        Ok(self.0.blobs().retain(|digest| needed.contains(digest))?)
    }

    /// The blobs that records name, whether or not they are here, unless a record is unreadable.
    pub fn referenced(&self) -> Result<Option<BTreeSet<Digest>>, Error> {
        self.needed(&mut Marks::new())
    }

    /// The blobs that records name. While any record is unreadable, nobody knows which those are.
    fn needed(&self, marks: &mut Marks) -> Result<Option<BTreeSet<Digest>>, Error> {
        let mut needed = BTreeSet::new();
        let mut records = Vec::new();
        for id in file_names(&self.0.join(SANDBOXES))?.into_iter().filter(|name| is_id(name)) {
            let folder = self.0.join(SANDBOXES).join(id);
            // A running sandbox has its files open, so it loses nothing if this record is unreadable.
            needed.extend(blobs_of(&folder.join(BASE), marks).unwrap_or_default());
            // In this order, a rollback that renames the one to the other meanwhile is not missed.
            records.extend([folder.join(LAST_PAUSE), folder.join(PAUSED)]);
        }
        records.extend(
            SnapshotStore::new(&self.0).names()?.iter().map(|name| self.0.join(SNAPSHOTS).join(name)),
        );
        for step in build_cache::all_steps(&self.0)? {
            // A step that cannot be read is run again.
            needed.extend(blobs_of(&step, marks).unwrap_or_default());
        }
        let images = ImageStore::new(&self.0);
        let of_images = images
            .names()?
            .into_iter()
            .map(|name| Ok(Vec::from_iter(images.load(&name)?.map(|image| image.digest))));
        for blobs in records.iter().map(|path| blobs_of(path, marks)).chain(of_images) {
            match blobs {
                Ok(blobs) => needed.extend(blobs),
                Err(error) => {
                    tracing::warn!(%error, "no blob is collected while a record is unreadable");
                    return Ok(None);
                }
            }
        }
        Ok(Some(needed))
    }
}

/// The blobs that the record at `path` names, if there is one. It is not read again unless it has changed.
fn blobs_of(path: &Path, marks: &mut Marks) -> Result<Vec<Digest>, Error> {
    let Some(file) = unless_missing(path.metadata().io_context("inspect", path))? else {
        return Ok(Vec::new());
    };
    let version = (file.ino(), file.ctime(), file.ctime_nsec());
    if let Some((_, blobs)) = marks.get(path).filter(|(known, _)| *known == version) {
        return Ok(blobs.clone());
    }
    let record = SnapshotRecord::read(path)?;
    let blobs: Vec<_> = record.iter().flat_map(|record| record.manifest.files()).copied().collect();
    marks.insert(path.into(), (version, blobs.clone()));
    Ok(blobs)
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::SandboxMeta;

    #[test]
    fn the_blobs_of_a_last_pause_are_kept_until_its_sandbox_is_removed() {
        let folder = tempfile::tempdir().unwrap();
        let home = Home::new(folder.path());
        let gc = GarbageCollector::new(&home);
        let record = SnapshotRecord::decode(include_bytes!("../fixtures/record-1"), &"it").unwrap();
        let blob = home.blobs().path(&record.manifest.memory[0]);
        fs::create_dir_all(home.blobs().folder()).and_then(|()| fs::write(&blob, "")).unwrap();

        let locked = SandboxDirs::new(&home).create("0123456789ab", &SandboxMeta::default(), None).unwrap();
        locked.set_paused(&record, false).and_then(|()| locked.set_resumed()).unwrap();
        gc.collect(|| {}).unwrap();
        assert!(blob.exists() && !gc.is_due());

        locked.remove("it was removed").unwrap();
        assert!(gc.is_due());
        gc.collect_unless_busy().unwrap();
        assert!(!blob.exists());
    }
}
