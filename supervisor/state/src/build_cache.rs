//! What one tenant's builds keep for later ones. Any of it may be removed at any time.

use std::collections::BTreeSet;
use std::fs::{self, File};
use std::io::Write;
use std::path::{Path, PathBuf};
use std::time::{Duration, SystemTime};

use thawbox_api::Error;
use thawbox_api::id::random_hex;
use thawbox_store::{AtomicFile, Digest, IoContext};

use crate::home::{file_names, unless_missing};
use crate::{Home, SnapshotRecord};

pub(crate) const FOLDER: &str = "build-cache";
const STEPS: &str = "steps";
/// What no build has used for this long is removed.
const MAX_IDLE: Duration = Duration::from_secs(30 * 24 * 3600);
/// A client uploads a build's files before it starts the build. This is as long as the URL of an upload is valid.
const RECENT_UPLOAD: Duration = Duration::from_secs(3600);
/// Of each tenant, however small they are.
const MAX_ENTRIES: usize = 10_000;

/// While it exists, the files of a record are not collected, whatever is pruned.
pub struct PinnedRecord {
    home: Home,
    path: PathBuf,
    _lock: File,
}

impl Drop for PinnedRecord {
    fn drop(&mut self) {
        // One that stays is pruned like any step.
        let _ = fs::remove_file(&self.path);
        self.home.mark_garbage();
    }
}

/// The build cache of one tenant.
#[derive(Clone)]
pub struct BuildCache {
    home: Home,
    folder: PathBuf,
}

/// The kinds of file that it holds beside the steps.
#[derive(Clone, Copy)]
pub enum CachedFile {
    /// An archive that a client has uploaded for a `COPY`.
    Upload,
    /// An archive of a cache mount.
    Mount,
}

impl BuildCache {
    /// That of `tenant`, in `home`.
    pub fn new(home: &Home, tenant: Option<&str>) -> Self {
        let name = tenant.map_or("none".into(), |name| Digest::of(name.as_bytes()).to_string());
        Self { home: home.clone(), folder: home.join(FOLDER).join(name) }
    }

    /// That of each tenant that has one.
    pub fn all(home: &Home) -> Result<Vec<Self>, Error> {
        let folder = home.join(FOLDER);
        Ok(file_names(&folder)?
            .iter()
            .map(|name| Self { home: home.clone(), folder: folder.join(name) })
            .collect())
    }

    /// The disk after the step with this key, if it is kept. That counts as a use.
    pub fn step(&self, key: &Digest) -> Option<SnapshotRecord> {
        let path = self.folder.join(STEPS).join(key.to_string());
        open_and_touch(&path)?;
        SnapshotRecord::read(&path).ok()?
    }

    /// Keeps the disk after a step. Hold a [`crate::GcGuard`].
    pub fn store_step(&self, key: &Digest, record: &SnapshotRecord) -> Result<(), Error> {
        let path = self.folder.join(STEPS).join(key.to_string());
        if path.exists() {
            self.home.mark_garbage();
        }
        Ok(AtomicFile::write_whole(&path, &record.encode()?)?)
    }

    /// Keeps the files of `record` for a build that runs. It is stored as a step that is locked, under a random key.
    pub fn pin(&self, record: &SnapshotRecord) -> Result<PinnedRecord, Error> {
        let folder = self.folder.join(STEPS);
        let path = folder.join(random_hex(32)?);
        let mut file = AtomicFile::new(&folder)?;
        file.write_all(&record.encode()?).io_context("write", &path)?;
        let file = file.publish_locked(&path)?;
        Ok(PinnedRecord { home: self.home.clone(), path, _lock: file })
    }

    /// Opens a file, if it is kept. That counts as a use.
    pub fn open(&self, kind: CachedFile, name: &str) -> Option<File> {
        open_and_touch(&self.path(kind, name))
    }

    /// A file to fill, for [`Self::store`].
    pub fn new_file(&self, kind: CachedFile) -> Result<AtomicFile, Error> {
        Ok(AtomicFile::new(&self.folder_of(kind))?)
    }

    /// Keeps a file under `name`, which may be any text.
    pub fn store(&self, kind: CachedFile, name: &str, file: AtomicFile) -> Result<(), Error> {
        Ok(file.publish(&self.path(kind, name)).map(drop)?)
    }

    /// Removes what was used longest ago, until the rest takes no more than `max_bytes`. It leaves the blobs to
    /// the garbage collector.
    pub fn prune(&self, max_bytes: u64) -> Result<(), Error> {
        self.prune_except(max_bytes, |_| false)
    }

    /// Removes all but [the recent uploads](Self::recent_uploads).
    pub fn remove_rebuildable(&self) -> Result<(), Error> {
        self.prune_except(0, |path| self.is_recent_upload(path))
    }

    /// The uploads that were stored or used lately, and whose build may not have begun.
    pub fn recent_uploads(&self) -> Result<Vec<PathBuf>, Error> {
        let mut uploads = entries_in(&self.folder_of(CachedFile::Upload))?;
        uploads.retain(|path| self.is_recent_upload(path));
        Ok(uploads)
    }

    fn is_recent_upload(&self, path: &Path) -> bool {
        path.starts_with(self.folder_of(CachedFile::Upload))
            && path.metadata().is_ok_and(|file| idle_time(&file) < RECENT_UPLOAD)
    }

    fn prune_except(&self, max_bytes: u64, is_kept: impl Fn(&Path) -> bool) -> Result<(), Error> {
        let mut entries = Vec::new();
        for folder in
            [self.folder.join(STEPS), self.folder_of(CachedFile::Upload), self.folder_of(CachedFile::Mount)]
        {
            AtomicFile::sweep(&folder);
            for path in entries_in(&folder)?.into_iter().filter(|path| !is_kept(path)) {
                let unpinned = File::open(&path).ok().filter(|file| file.try_lock_shared().is_ok());
                let Some(file) = unpinned.and_then(|file| file.metadata().ok()) else { continue };
                entries.push((idle_time(&file), file.len(), path));
            }
        }
        entries.sort();
        let mut counted = BTreeSet::new();
        let mut total = 0;
        for (index, (idle, bytes, path)) in entries.into_iter().enumerate() {
            let is_step = path.starts_with(self.folder.join(STEPS));
            let record = is_step.then(|| SnapshotRecord::read(&path).ok().flatten()).flatten();
            let blobs = record
                .iter()
                .flat_map(|record| record.manifest.files())
                .filter(|blob| counted.insert(**blob));
            let files = blobs.filter_map(|blob| self.home.blobs().path(blob).metadata().ok());
            total += bytes + files.map(|file| file.len()).sum::<u64>();
            // It may have been used since the scan.
            if (total > max_bytes || idle > MAX_IDLE || index >= MAX_ENTRIES) && !is_kept(&path) {
                unless_missing(fs::remove_file(&path).io_context("remove", &path))?;
                self.home.mark_garbage();
            }
        }
        Ok(())
    }

    fn folder_of(&self, kind: CachedFile) -> PathBuf {
        self.folder.join(match kind {
            CachedFile::Upload => "uploads",
            CachedFile::Mount => "mounts",
        })
    }

    fn path(&self, kind: CachedFile, name: &str) -> PathBuf {
        self.folder_of(kind).join(Digest::of(name.as_bytes()).to_string())
    }
}

/// The records of every tenant's steps.
pub(crate) fn all_steps(home: &Home) -> Result<Vec<PathBuf>, Error> {
    let mut steps = Vec::new();
    for cache in BuildCache::all(home)? {
        steps.extend(entries_in(&cache.folder.join(STEPS))?);
    }
    Ok(steps)
}

/// Without the files that are still being written.
fn entries_in(folder: &Path) -> Result<Vec<PathBuf>, Error> {
    let names = file_names(folder)?.into_iter().filter(|name| Digest::parse(name).is_some());
    Ok(names.map(|name| folder.join(name)).collect())
}

fn idle_time(file: &fs::Metadata) -> Duration {
    file.modified().ok().and_then(|time| time.elapsed().ok()).unwrap_or_default()
}

fn open_and_touch(path: &Path) -> Option<File> {
    let file = File::open(path).ok()?;
    // This only decides what is removed first.
    let _ = file.set_modified(SystemTime::now());
    Some(file)
}

#[cfg(test)]
mod tests {
    use thawbox_snapshot::{Manifest, VmSize};

    use super::*;

    #[test]
    fn a_pinned_record_is_not_pruned() {
        let folder = tempfile::tempdir().unwrap();
        let home = Home::new(folder.path());
        let cache = BuildCache::new(&home, None);
        let size = VmSize { cpus: 1, memory: 64 << 20, disk: 16 << 20 };
        let manifest = Manifest::of_image(size, Digest::of(b"image"), 1);
        let record = SnapshotRecord { manifest, meta: Default::default() };
        cache.store_step(&Digest::of(b"step"), &record).unwrap();
        let pinned = cache.pin(&record).unwrap();
        cache.prune(0).unwrap();
        assert_eq!(all_steps(&home).unwrap(), std::slice::from_ref(&pinned.path));
        drop(pinned);
        assert!(all_steps(&home).unwrap().is_empty());
    }

    #[test]
    fn what_was_used_longest_ago_goes_first_and_only_from_its_own_tenant() {
        let folder = tempfile::tempdir().unwrap();
        let home = Home::new(folder.path());
        let [red, blue] = ["red", "blue"].map(|tenant| BuildCache::new(&home, Some(tenant)));
        for (cache, name, age) in [(&red, "old", 9), (&red, "../new", 1), (&blue, "own", 20)] {
            let file = cache.new_file(CachedFile::Upload).unwrap();
            file.file().write_all(&[0; 100]).unwrap();
            file.file().set_modified(SystemTime::now() - Duration::from_secs(age)).unwrap();
            cache.store(CachedFile::Upload, name, file).unwrap();
        }
        red.prune(150).unwrap();
        let kept = |cache: &BuildCache| {
            ["old", "../new", "own"].map(|name| cache.open(CachedFile::Upload, name).is_some())
        };
        assert_eq!([kept(&red), kept(&blue)], [[false, true, false], [false, false, true]]);
    }
}
