//! Renames, which S3 does not have: everything is copied, and only then are the originals removed, except for any
//! that someone has replaced meanwhile.

use std::sync::Mutex;
use std::thread;

use rustix::io::Errno;
use thawbox_guest_protocol::s3::{Attributes, Entry};

use super::attributes::{self, Index};
use super::failure::Result;
use super::folder::FolderCache;
use super::mount::Mount;
use super::path::{ObjectPath, check_length};
use super::quota::cost;
use crate::{Object, Precondition, SNAPSHOT_FOLDER, listing, lock};

/// Past these, the failure is EXDEV, on which `mv` copies by itself.
const MAX_COPY: u64 = 5 << 30;
const MAX_KEYS: usize = 25_000;
const PARALLEL_REQUESTS: usize = 8;

/// The old and the new ETag of each file whose ETag changed when it was copied.
type Versions = Vec<(String, String)>;

impl Mount {
    pub fn rename(&self, from: &ObjectPath, to: &ObjectPath) -> Result<Versions> {
        if from == to || to.folder.starts_with(&from.folder_prefix()) {
            return Err(Errno::INVAL.into());
        }
        let _guard = lock(&self.renaming);
        // A rename needs no room, but one that fails leaves its copies, so it is refused on a mount that is over
        // its quota.
        self.quota.spend(&self.bucket, self.prefix(), 0, 1, || Ok(()))?;
        self.quota.adjust(0, 1);
        match (self.find(from)?.ok_or(Errno::NOENT)?, self.find(to)?) {
            (Entry::File { .. }, Some(Entry::Folder)) => Err(Errno::ISDIR.into()),
            (Entry::Folder, Some(Entry::File { .. })) => Err(Errno::NOTDIR.into()),
            (Entry::File { size: size @ ..=MAX_COPY, version, attributes, .. }, target) => {
                let replaced = if let Some(Entry::File { size, .. }) = target { cost(size) } else { 0 };
                self.rename_file(from, to, version, size, attributes, replaced)
            }
            (Entry::File { .. }, _) => Err(Errno::XDEV.into()),
            (Entry::Folder, _) => {
                // Someone may have filled the target since it was listed.
                self.delete_markers(to, &self.check_empty(to)?)?;
                let renamed = self.rename_folder(from, to);
                // It may have left copies, and a write may have measured the mount while it had both or neither.
                self.quota.invalidate();
                self.invalidate_folders();
                renamed
            }
        }
    }

    fn rename_file(
        &self,
        from: &ObjectPath,
        to: &ObjectPath,
        version: String,
        size: u64,
        attributes: Attributes,
        replaced: u64,
    ) -> Result<Versions> {
        let copied = self.bucket.copy(&from.key(), &version, &to.key());
        let copied = copied.inspect_err(|_| self.in_folder(&from.folder, FolderCache::invalidate))?;
        self.quota.adjust(cost(size), replaced);
        self.record_file(to, &copied, size, attributes)?;
        self.remove(from, Some(&version))?;
        Ok(Vec::from_iter((copied != version).then_some((version, copied))))
    }

    fn rename_folder(&self, from: &ObjectPath, to: &ObjectPath) -> Result<Versions> {
        let source = from.folder_prefix();
        let target = to.folder_prefix();
        let mut objects = Vec::new();
        listing::walk(&self.bucket, &source, |key, object| {
            objects.push((key, object));
            objects.len() <= MAX_KEYS
        })?;
        if objects.len() > MAX_KEYS || objects.iter().any(|(_, object)| object.size > MAX_COPY) {
            return Err(Errno::XDEV.into());
        }
        for (key, _) in &objects {
            check_length(target.len() + key.trim_end_matches(attributes::NAME).len())?;
            if key.split('/').any(|name| name == SNAPSHOT_FOLDER) {
                return Err(Errno::PERM.into());
            }
        }
        self.keep_folder(&from.folder, &format!("{}/", from.name))?;
        let changed = Mutex::new(Vec::new());
        // Some stores have real folders, which they neither copy, nor delete while anything is in them.
        let is_marker =
            |(key, object): &(String, Object)| (key.is_empty() || key.ends_with('/')) && object.size == 0;
        let (markers, objects): (Vec<_>, Vec<_>) = objects.into_iter().partition(is_marker);
        in_parallel(&markers, |(key, _)| {
            Ok(self.bucket.put(&format!("{target}{key}"), &[], Precondition::Anything).map(drop)?)
        })?;
        in_parallel(&objects, |(key, Object { version, .. })| {
            let copied = self.bucket.copy(&format!("{source}{key}"), version, &format!("{target}{key}"))?;
            lock(&changed).extend((copied != *version).then(|| (key.clone(), version.clone(), copied)));
            Ok(())
        })?;
        let changed = std::mem::take(&mut *lock(&changed));
        for folder in objects.iter().filter_map(|(key, _)| key.strip_suffix(attributes::NAME)) {
            self.update_attribute_etags(&target, folder, &changed)?;
        }
        in_parallel(&objects, |(key, object)| {
            Ok(self.bucket.delete_version(&format!("{source}{key}"), &object.version)?)
        })?;
        let depth = |key: &String| key.matches('/').count();
        let mut markers = Vec::from_iter(markers.into_iter().map(|(key, _)| key));
        markers.sort_by_key(depth);
        for level in markers.chunk_by(|left, right| depth(left) == depth(right)).rev() {
            in_parallel(level, |key| Ok(self.bucket.delete(&format!("{source}{key}"))?))?;
        }
        Ok(changed.into_iter().map(|(_, old, new)| (old, new)).collect())
    }

    /// Makes the attributes in `folder` of `root` hold for the new versions of the `changed` keys.
    fn update_attribute_etags(
        &self,
        root: &str,
        folder: &str,
        changed: &[(String, String, String)],
    ) -> Result<()> {
        let name = |key: &str| key.strip_prefix(folder).filter(|name| !name.contains('/')).map(str::to_owned);
        let here: Vec<_> =
            changed.iter().filter_map(|(key, old, new)| Some((name(key)?, old, new))).collect();
        if here.is_empty() {
            return Ok(());
        }
        let prefix = format!("{root}{folder}");
        Index::fetch(&self.bucket, &prefix)?.update(&self.bucket, &prefix, |index| {
            for (name, old, new) in &here {
                index.set(name, new, index.get(name, old));
            }
        })
    }
}

/// Stops at the first failure.
fn in_parallel<T: Sync>(items: &[T], act: impl Fn(&T) -> Result<()> + Sync) -> Result<()> {
    let queue = Mutex::new(items.iter());
    let failure = Mutex::new(None);
    let next = || lock(&queue).next().filter(|_| lock(&failure).is_none());
    let work = || {
        if let Err(error) = std::iter::from_fn(next).try_for_each(&act) {
            lock(&failure).get_or_insert(error);
        }
    };
    thread::scope(|scope| {
        for _ in 0..PARALLEL_REQUESTS.min(items.len()) {
            scope.spawn(work);
        }
    });
    match lock(&failure).take() {
        Some(error) => Err(error),
        None => Ok(()),
    }
}
