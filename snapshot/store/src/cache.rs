//! Things that are slow to build, found again by a digest of their inputs.
//!
//! `KIND/KEY` is a symbolic link to the product, in `blobs/`.

use std::collections::BTreeSet;
use std::fs::{self, DirEntry, File, TryLockError};
use std::os::unix::fs::{MetadataExt, symlink};
use std::path::{Path, PathBuf};
use std::time::SystemTime;

use crate::{Blob, Blobs, Digest, Error, IoContext, Progress, create_private};

/// The kind that records which product each entry last took from the seed.
const SEEDED: &str = "seeded";
/// How many entries of one kind [`Cache::prune`] keeps.
const MAX_ENTRIES: usize = 32;
/// A file this young may belong to a build that has not finished.
const GRACE_SECONDS: i64 = 3600;

/// A folder of files that can be rebuilt. Any part of it may be deleted at any time.
#[derive(Clone, Debug)]
pub struct Cache {
    folder: PathBuf,
    seed: Option<PathBuf>,
}

/// The exclusive right to build one entry, until it is dropped or its process dies.
pub struct BuildLock {
    _file: File,
    work: PathBuf,
}

impl Cache {
    /// The cache in `folder`, which need not exist yet.
    pub fn new(folder: PathBuf) -> Self {
        Self { folder, seed: None }
    }

    /// Copies products from the cache in `seed`, which is only read, rather than build them. Once the seed has
    /// a new product for a key, as after an upgrade, that replaces the one here.
    pub fn with_seed(self, seed: Option<PathBuf>) -> Self {
        Self { seed, ..self }
    }

    /// The folder.
    pub fn folder(&self) -> &Path {
        &self.folder
    }

    /// Where products are stored.
    pub fn blobs(&self) -> Blobs {
        Blobs::new(self.folder.join("blobs"))
    }

    /// The product for `key`, unless it is missing or damaged.
    pub fn get(&self, kind: &str, key: &Digest) -> Option<Blob> {
        self.find(kind, key).ok().flatten()
    }

    /// As [`Self::get`], but says why a product could not be taken from the seed.
    pub fn find(&self, kind: &str, key: &Digest) -> Result<Option<Blob>, Error> {
        let own = || self.blobs().open(&self.product(kind, key)?).ok();
        let seed = self.seed.clone().map(Self::new);
        let Some((offered, seed)) = seed.and_then(|seed| Some((seed.product(kind, key)?, seed))) else {
            return Ok(own());
        };
        let record = Digest::of_parts(&[kind.as_bytes(), &key.0]);
        if self.product(SEEDED, &record) == Some(offered)
            && let Some(product) = own()
        {
            return Ok(Some(product));
        }
        let _lock = self.lock(SEEDED, &record, &|_| {})?;
        let source = seed.blobs().path(&offered);
        let product = self.blobs().open(&offered).or_else(|_| self.blobs().add_copy(&source))?;
        if product.digest != offered {
            return Err(Error::Damaged(source));
        }
        self.set(kind, key, &offered)?;
        self.set(SEEDED, &record, &offered)?;
        Ok(Some(product))
    }

    /// The name of the product for `key`, whether or not that is whole.
    pub fn product(&self, kind: &str, key: &Digest) -> Option<Digest> {
        target_of(&self.entry(kind, key))
    }

    /// A copy of the file at `path` as it is now, which will never change.
    pub fn copy_of(&self, path: &Path) -> Result<Blob, Error> {
        let key = Digest::of_inode(&fs::metadata(path).io_context("open", path)?);
        self.get_or_build("copy", &key, &|_| {}, |_| self.blobs().add_copy(path))
    }

    /// Records `product`, which is in [`Self::blobs`], as the one for `key`.
    pub fn set(&self, kind: &str, key: &Digest, product: &Digest) -> Result<(), Error> {
        create_private(&self.folder.join(kind))?;
        let entry = self.entry(kind, key);
        let link = tempfile::Builder::new()
            .make_in(self.folder.join(kind), |path| symlink(format!("../blobs/{product}"), path))
            .io_context("create", &entry)?;
        link.persist(&entry).io_context("create", &entry)
    }

    /// Forgets the product for `key`, so that it is built again.
    pub fn forget(&self, kind: &str, key: &Digest) {
        let _ = fs::remove_file(self.entry(kind, key));
    }

    /// Forgets each entry of `kind` whose product `is_unwanted`.
    pub fn forget_if(&self, kind: &str, is_unwanted: impl Fn(&Digest) -> bool) {
        let links =
            fs::read_dir(self.folder.join(kind)).into_iter().flatten().flatten().map(|link| link.path());
        for link in links.filter(|link| target_of(link).is_some_and(|product| is_unwanted(&product))) {
            let _ = fs::remove_file(link);
        }
    }

    /// The products of all entries of `kind`.
    pub fn products(&self, kind: &str) -> Vec<Digest> {
        let links = fs::read_dir(self.folder.join(kind)).into_iter().flatten().flatten();
        links.filter_map(|link| target_of(&link.path())).collect()
    }

    /// Removes every product that is not to be `kept`, and the entries that lead to it.
    pub fn retain(&self, kept: &BTreeSet<Digest>) -> Result<(), Error> {
        for (kind, _) in self.kinds() {
            self.forget_if(&kind, |product| !kept.contains(product));
        }
        self.blobs().retain(|digest| kept.contains(digest))
    }

    /// The product for `key`, built first if need be. Of several processes that ask at once, one builds it.
    ///
    /// `build` gets an empty folder to work in, and returns a file that it has added to [`Self::blobs`].
    pub fn get_or_build<E: From<Error>>(
        &self,
        kind: &str,
        key: &Digest,
        progress: Progress,
        build: impl FnOnce(&Path) -> Result<Blob, E>,
    ) -> Result<Blob, E> {
        if let Some(product) = self.find(kind, key)? {
            return Ok(product);
        }
        let lock = self.lock(kind, key, progress)?;
        if let Some(product) = self.get(kind, key) {
            return Ok(product);
        }
        let product = build(lock.work_folder()?)?;
        self.set(kind, key, &product.digest)?;
        Ok(product)
    }

    /// Waits for the right to build the entry for `key`.
    pub fn lock(&self, kind: &str, key: &Digest, progress: Progress) -> Result<BuildLock, Error> {
        create_private(&self.folder)?;
        create_private(&self.folder.join(kind))?;
        let path = self.entry(kind, key).with_extension("lock");
        let file = File::create(&path).io_context("create", &path)?;
        match file.try_lock() {
            Ok(()) => {}
            Err(TryLockError::WouldBlock) => {
                progress(&format!("waiting for another process to build the {kind}"));
                file.lock().io_context("lock", &path)?;
            }
            Err(TryLockError::Error(cause)) => return Err(cause).io_context("lock", &path),
        }
        Ok(BuildLock { _file: file, work: path.with_extension("work") })
    }

    /// Copies a product from `other`, with the entries that lead to it.
    pub fn import(&self, other: &Self, product: &Digest) -> Result<(), Error> {
        if self.blobs().open(product).is_err() {
            self.blobs().add_copy(&other.blobs().path(product))?;
        }
        for (kind, links) in other.kinds() {
            let matching = links.iter().filter(|link| target_of(&link.path()) == Some(*product));
            for key in matching.filter_map(|link| Digest::parse(link.file_name().to_str()?)) {
                self.set(&kind, &key, product)?;
            }
        }
        Ok(())
    }

    /// Each folder's name and content.
    fn kinds(&self) -> impl Iterator<Item = (String, Vec<DirEntry>)> {
        let list = |folder: &Path| fs::read_dir(folder).into_iter().flatten().flatten();
        list(&self.folder).filter_map(move |kind| {
            Some((kind.file_name().into_string().ok()?, list(&kind.path()).collect()))
        })
    }

    /// Forgets all but the newest entries of each kind, and removes the files that no entry needs.
    /// `needs` gets an entry's kind and product, and returns the other files that this refers to.
    pub fn prune(&self, needs: impl Fn(&str, &Digest) -> BTreeSet<Digest>) {
        let mut needed = BTreeSet::new();
        for (kind, links) in self.kinds() {
            let dated =
                |link: DirEntry| Some((link.metadata().ok()?.mtime(), target_of(&link.path())?, link.path()));
            let mut entries: Vec<_> = links.into_iter().filter_map(dated).collect();
            entries.sort();
            for (_, _, link) in entries.drain(..entries.len().saturating_sub(MAX_ENTRIES)) {
                let _ = fs::remove_file(link.with_extension("lock"));
                let _ = fs::remove_file(link);
            }
            for (_, product, _) in entries {
                needed.extend(needs(&kind, &product));
                needed.insert(product);
            }
        }
        let now = SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default().as_secs() as i64;
        let is_young = |digest: &Digest| {
            fs::metadata(self.blobs().path(digest)).is_ok_and(|file| now - file.ctime() < GRACE_SECONDS)
        };
        // What cannot be removed only takes up room.
        let _ = self.blobs().retain(|digest| needed.contains(digest) || is_young(digest));
    }

    fn entry(&self, kind: &str, key: &Digest) -> PathBuf {
        self.folder.join(kind).join(key.to_string())
    }
}

fn target_of(link: &Path) -> Option<Digest> {
    Digest::parse(fs::read_link(link).ok()?.file_name()?.to_str()?)
}

impl BuildLock {
    /// An empty folder, which is removed with the lock.
    pub fn work_folder(&self) -> Result<&Path, Error> {
        // A builder that was killed leaves its folder behind.
        let _ = fs::remove_dir_all(&self.work);
        fs::create_dir(&self.work).io_context("create", &self.work)?;
        Ok(&self.work)
    }
}

impl Drop for BuildLock {
    fn drop(&mut self) {
        let _ = fs::remove_dir_all(&self.work);
    }
}

#[cfg(test)]
mod tests {
    use std::io::Write;
    use std::sync::atomic::{AtomicU32, Ordering};
    use std::thread;

    use super::*;

    fn store(cache: &Cache, key: &Digest, content: &[u8]) -> Blob {
        let mut pending = cache.blobs().new_file().unwrap();
        pending.write_all(content).unwrap();
        let product = cache.blobs().add(pending).unwrap();
        cache.set("thing", key, &product.digest).unwrap();
        product
    }

    #[test]
    fn each_product_of_a_seed_is_taken_once_and_a_damaged_one_is_named() {
        let folder = tempfile::tempdir().unwrap();
        let key = Digest::of(b"inputs");
        let seed = Cache::new(folder.path().join("seed"));
        let cache = Cache::new(folder.path().join("cache")).with_seed(Some(seed.folder().to_owned()));
        let get = || cache.get_or_build::<Error>("thing", &key, &|_| {}, |_| panic!("it was built"));

        store(&seed, &key, b"packaged");
        assert_eq!(get().unwrap().path, cache.blobs().path(&Digest::of(b"packaged")));
        store(&cache, &key, b"rebuilt by the user");
        assert_eq!(get().unwrap().digest, Digest::of(b"rebuilt by the user"));
        store(&seed, &key, b"upgraded");
        fs::remove_file(get().unwrap().path).unwrap();
        assert_eq!(get().unwrap().digest, Digest::of(b"upgraded"));

        let damaged = store(&seed, &key, b"upgraded again").path;
        fs::remove_file(&damaged).unwrap();
        fs::write(&damaged, "upgr").unwrap();
        assert!(matches!(get(), Err(Error::Damaged(path)) if path == damaged));
    }

    #[test]
    fn racing_callers_build_once_and_a_lost_product_is_built_again() {
        let folder = tempfile::tempdir().unwrap();
        let cache = Cache::new(folder.path().to_owned());
        let builds = AtomicU32::new(0);
        let get = || {
            let build = |_: &Path| {
                builds.fetch_add(1, Ordering::Relaxed);
                let mut pending = cache.blobs().new_file()?;
                pending.write_all(b"product").unwrap();
                cache.blobs().add(pending)
            };
            cache.get_or_build("thing", &Digest::of(b"inputs"), &|_| {}, build).unwrap()
        };
        thread::scope(|scope| {
            for _ in 0..8 {
                scope.spawn(get);
            }
        });
        assert_eq!(builds.load(Ordering::Relaxed), 1);

        fs::remove_file(get().path).unwrap();
        assert_eq!(get().digest, Digest::of(b"product"));
        assert_eq!(builds.load(Ordering::Relaxed), 2);
    }
}
