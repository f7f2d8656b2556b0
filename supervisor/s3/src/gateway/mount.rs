//! One prefix, as a tree of files.

use std::collections::{BTreeMap, VecDeque};
use std::io::Read;
use std::sync::{Arc, Mutex};
use std::time::{Duration, SystemTime};

use rustix::io::Errno;
use thawbox_guest_protocol::s3::{Attributes, Entry, MAX_READ, Op, Reply};

use super::blocks::BlockCache;
use super::failure::Result;
use super::folder::FolderCache;
use super::path::ObjectPath;
use super::quota::{Quota, cost};
use super::{Grant, attributes};
use crate::conditions::Probes;
use crate::listing;
use crate::upload::PART_BYTES;
use crate::{Bucket, Object, Precondition, Uploader, lock};

const MAX_CACHED_FOLDERS: usize = 32;
/// How many failed writes are remembered.
const MAX_UNCONFIRMED: usize = 256;
/// The longest version or key that a guest may quote.
const MAX_ARGUMENT_BYTES: usize = 1024;

pub struct Mount {
    pub bucket: Arc<Bucket>,
    pub uploader: Uploader,
    pub quota: Quota,
    pub grant: Grant,
    refresh: Duration,
    probes: Probes,
    /// A folder is locked while it is fetched, so that an older listing never overwrites a newer change.
    folders: Mutex<BTreeMap<String, Arc<Mutex<FolderCache>>>>,
    blocks: BlockCache,
    /// The keys and bases of the latest writes that failed, but may have been stored all the same.
    unconfirmed: Mutex<VecDeque<(String, Option<String>)>>,
    /// Held during a multipart upload, so that a guest cannot have many in the host's memory.
    uploading: Mutex<()>,
    /// Held during a rename, so that one object cannot be renamed to many keys at once.
    pub renaming: Mutex<()>,
}

impl Mount {
    pub fn new(bucket: Bucket, grant: Grant, refresh: Duration) -> Self {
        let bucket = Arc::new(bucket);
        Self {
            uploader: Uploader::new(bucket.clone(), None),
            bucket,
            quota: Quota::new(grant.quota),
            grant,
            refresh,
            probes: Probes::default(),
            folders: Mutex::default(),
            blocks: BlockCache::default(),
            unconfirmed: Mutex::default(),
            uploading: Mutex::default(),
            renaming: Mutex::default(),
        }
    }

    /// Returns the reply, and the bytes that follow it.
    pub fn execute(&self, path: &str, op: Op, body: &mut (dyn Read + Send)) -> Result<(Reply, Vec<u8>)> {
        self.check(&op)?;
        let target = || ObjectPath::new(self.prefix(), path);
        let reply = match op {
            Op::Find => self.lookup(&target()?)?,
            Op::Refresh => self.refresh(&target()?)?,
            Op::List { after } if path.is_empty() => self.list(self.prefix(), &after)?,
            Op::List { after } => self.list(&target()?.folder_prefix(), &after)?,
            Op::Read { version, offset, length } => {
                return Ok((Reply::Done, self.read(&target()?, &version, offset, length)?));
            }
            Op::Write { base, size, attributes } => {
                Reply::Stored(self.write(&target()?, base.as_deref(), body, size, attributes)?)
            }
            Op::Describe { version, attributes } => {
                self.set_attributes(&target()?, &version, attributes).map(|()| Reply::Done)?
            }
            Op::MakeFolder => self.make_folder(&target()?).map(|()| Reply::Done)?,
            Op::Remove => self.remove(&target()?, None).map(|()| Reply::Done)?,
            Op::RemoveFolder => self.remove_folder(&target()?).map(|()| Reply::Done)?,
            Op::Rename(to) => Reply::Renamed(self.rename(&target()?, &ObjectPath::new(self.prefix(), &to)?)?),
        };
        Ok((reply, Vec::new()))
    }

    fn check(&self, op: &Op) -> Result<()> {
        let (changes, argument) = match op {
            Op::Find | Op::Refresh => (false, ""),
            Op::List { after: argument } | Op::Read { version: argument, .. } => (false, argument.as_str()),
            Op::Write { base, .. } => (true, base.as_deref().unwrap_or_default()),
            Op::Describe { version, .. } => (true, version.as_str()),
            Op::MakeFolder | Op::Remove | Op::RemoveFolder | Op::Rename(_) => (true, ""),
        };
        if changes && !self.grant.scope.writable {
            return Err(Errno::ROFS.into());
        }
        if argument.len() > MAX_ARGUMENT_BYTES {
            return Err(Errno::INVAL.into());
        }
        // Not even a removal is allowed, since the write that is meant to follow it would be refused.
        if changes {
            let size = if let Op::Write { size, .. } = op { *size } else { 0 };
            self.probes.require_conditional_writes(&self.bucket, &self.uploader, self.prefix(), size)?;
        }
        Ok(())
    }

    pub fn prefix(&self) -> &str {
        &self.grant.scope.prefix
    }

    /// Runs `act` on the locked cache of the folder `prefix`.
    pub fn in_folder<T>(&self, prefix: &str, act: impl FnOnce(&mut FolderCache) -> T) -> T {
        let mut folders = lock(&self.folders);
        if folders.len() >= MAX_CACHED_FOLDERS && !folders.contains_key(prefix) {
            // Evict every folder that no request is using.
            folders.retain(|_, folder| Arc::strong_count(folder) > 1);
        }
        let new = || Arc::new(Mutex::new(FolderCache::new(prefix, self.refresh / 2)));
        let folder = folders.entry(prefix.into()).or_insert_with(new).clone();
        drop(folders);
        act(&mut lock(&folder))
    }

    pub fn invalidate_folders(&self) {
        lock(&self.folders).clear();
    }

    pub fn find(&self, target: &ObjectPath) -> Result<Option<Entry>> {
        self.in_folder(&target.folder, |folder| folder.find(&self.bucket, &target.name))
    }

    fn lookup(&self, target: &ObjectPath) -> Result<Reply> {
        self.in_folder(&target.folder, |folder| {
            let entry = folder.find(&self.bucket, &target.name)?.ok_or(Errno::NOENT)?;
            Ok(Reply::Found(self.apply_grant(entry), self.validity(folder)))
        })
    }

    /// Asking about one object is cheaper than a listing, and usually shows that the listing is right.
    fn refresh(&self, target: &ObjectPath) -> Result<Reply> {
        let current = self.bucket.head(&target.key()).map(|head| head.map(|(version, _)| version));
        let known = match self.find(target)? {
            Some(Entry::File { version, .. }) => Some(version),
            _ => None,
        };
        if !current.is_ok_and(|current| current == known) {
            self.in_folder(&target.folder, FolderCache::invalidate);
        }
        self.lookup(target)
    }

    fn list(&self, prefix: &str, after: &str) -> Result<Reply> {
        self.in_folder(prefix, |folder| {
            let (entries, next) = folder.list(&self.bucket, after)?;
            let entries = entries.into_iter().map(|(name, entry)| (name, self.apply_grant(entry))).collect();
            Ok(Reply::Page { entries, next, validity: self.validity(folder) })
        })
    }

    /// How long the guest may cache a reply. A tenth of `refresh` is left for the reply to reach it.
    fn validity(&self, folder: &FolderCache) -> Duration {
        (self.refresh / 10 * 9).saturating_sub(folder.age())
    }

    fn apply_grant(&self, mut entry: Entry) -> Entry {
        if let Entry::File { attributes, .. } = &mut entry {
            attributes.executable |= self.grant.executable;
        }
        entry
    }

    fn read(&self, target: &ObjectPath, version: &str, offset: u64, length: u32) -> Result<Vec<u8>> {
        let end = offset.checked_add(length.into()).filter(|_| (1..=MAX_READ).contains(&length));
        let bytes =
            self.blocks.read(&self.bucket, &target.key(), version, offset..end.ok_or(Errno::INVAL)?)?;
        if bytes.len() == length as usize { Ok(bytes) } else { Err(Errno::STALE.into()) }
    }

    /// The guest repeats a write that has failed. If that was stored after all, it must not conflict with itself.
    fn write(
        &self,
        target: &ObjectPath,
        base: Option<&str>,
        body: &mut (dyn Read + Send),
        size: u64,
        attributes: Attributes,
    ) -> Result<String> {
        let attempt = (target.key(), base.map(str::to_owned));
        let is_repeated = lock(&self.unconfirmed).contains(&attempt);
        let own = if is_repeated { self.bucket.own_version(&attempt.0)? } else { None };
        let stored = self.write_over(target, own.as_deref().or(base), body, size, attributes);
        let mut unconfirmed = lock(&self.unconfirmed);
        unconfirmed.retain(|earlier| *earlier != attempt);
        if stored
            .as_ref()
            .is_err_and(|failure| is_repeated || ![Errno::STALE, Errno::DQUOT].contains(&failure.errno()))
        {
            unconfirmed.push_front(attempt);
            unconfirmed.truncate(MAX_UNCONFIRMED);
        }
        stored
    }

    fn write_over(
        &self,
        target: &ObjectPath,
        base: Option<&str>,
        body: &mut (dyn Read + Send),
        size: u64,
        attributes: Attributes,
    ) -> Result<String> {
        // The write succeeds only over `base`, so only that can be credited.
        let replaced = match self.quota.exists().then(|| self.find(target)).transpose()?.flatten() {
            Some(Entry::File { version, size, .. }) if Some(version.as_str()) == base => cost(size),
            _ => 0,
        };
        let _guard = (size > PART_BYTES).then(|| lock(&self.uploading));
        let upload = || Ok(self.uploader.upload(&target.key(), body, size, Precondition::of(base))?);
        let stored = self.quota.spend(&self.bucket, self.prefix(), replaced, cost(size), upload);
        let version = stored.inspect_err(|_| self.in_folder(&target.folder, FolderCache::invalidate))?;
        self.record_file(target, &version, size, attributes)?;
        Ok(version)
    }

    /// Adds an object that has just been stored to its folder's cache, and stores its attributes.
    pub fn record_file(
        &self,
        target: &ObjectPath,
        version: &str,
        size: u64,
        attributes: Attributes,
    ) -> Result<()> {
        let stored = SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default();
        self.in_folder(&target.folder, |folder| {
            folder.insert(&target.name, Some(Object { version: version.into(), size, stored }));
            folder.update_index(&self.bucket, |index| index.set(&target.name, version, attributes))
        })
    }

    fn set_attributes(&self, target: &ObjectPath, version: &str, attributes: Attributes) -> Result<()> {
        self.in_folder(&target.folder, |folder| match folder.find(&self.bucket, &target.name)? {
            Some(Entry::File { version: current, .. }) if current == version => {
                folder.update_index(&self.bucket, |index| index.set(&target.name, version, attributes))
            }
            _ => Err(Errno::STALE.into()),
        })
    }

    fn make_folder(&self, target: &ObjectPath) -> Result<()> {
        let mark = || match self.bucket.put(&target.folder_prefix(), &[], Precondition::Absent) {
            Err(error) if error.is_conflict() => {
                self.in_folder(&target.folder, FolderCache::invalidate);
                Err(Errno::EXIST.into())
            }
            stored => Ok(stored?),
        };
        self.quota.spend(&self.bucket, self.prefix(), 0, cost(0), mark)?;
        self.in_folder(&target.folder, |folder| folder.insert(&format!("{}/", target.name), None));
        Ok(())
    }

    /// Removes a file, or only this `version` of it.
    pub fn remove(&self, target: &ObjectPath, version: Option<&str>) -> Result<()> {
        let size = match self.find(target)?.ok_or(Errno::NOENT)? {
            Entry::File { size, .. } => size,
            Entry::Folder => return Err(Errno::ISDIR.into()),
        };
        self.keep_folder(&target.folder, &target.name)?;
        match version {
            Some(version) => self.bucket.delete_version(&target.key(), version)?,
            None => self.bucket.delete(&target.key())?,
        }
        self.quota.adjust(0, cost(size));
        self.in_folder(&target.folder, |folder| {
            folder.remove(&target.name);
            folder.update_index(&self.bucket, |index| index.remove(&target.name))
        })
    }

    fn remove_folder(&self, target: &ObjectPath) -> Result<()> {
        let markers = self.check_empty(target)?;
        let key = format!("{}/", target.name);
        self.find(target)?.ok_or(Errno::NOENT)?;
        self.keep_folder(&target.folder, &key)?;
        self.delete_markers(target, &markers)?;
        self.in_folder(&target.folder, |folder| folder.remove(&key));
        Ok(())
    }

    /// Fails unless the folder is empty. Returns the keys that even an empty one has: its marker and its
    /// attributes.
    pub fn check_empty(&self, target: &ObjectPath) -> Result<Vec<(String, u64)>> {
        let mut markers = Vec::new();
        let mut after = Some(String::new());
        // A store may end a page wherever it likes.
        while let Some(last) = after {
            let page = listing::list(&self.bucket, &target.folder_prefix(), &last, true)?;
            if page.keys.keys().any(|key| !["", attributes::NAME].contains(&key.as_str())) {
                return Err(Errno::NOTEMPTY.into());
            }
            markers.extend(
                page.keys.into_iter().map(|(key, object)| (key, object.map_or(0, |object| object.size))),
            );
            after = page.until;
        }
        Ok(markers)
    }

    pub fn delete_markers(&self, target: &ObjectPath, markers: &[(String, u64)]) -> Result<()> {
        lock(&self.folders).remove(&target.folder_prefix());
        for (key, size) in markers.iter().rev() {
            self.bucket.delete(&format!("{}{key}", target.folder_prefix()))?;
            // Attributes are charged only when the mount is measured.
            self.quota.adjust(0, if key.is_empty() { cost(*size) } else { 0 });
        }
        Ok(())
    }

    /// Stores a marker for the folder if `leaving` is its last key, since the folder would vanish with that key.
    pub fn keep_folder(&self, prefix: &str, leaving: &str) -> Result<()> {
        if prefix != self.prefix() && !self.in_folder(prefix, |folder| folder.has_more_than(leaving)) {
            self.bucket.put(prefix, &[], Precondition::Anything)?;
        }
        Ok(())
    }
}
