//! One prefix, as a tree of files.

use std::collections::BTreeMap;
use std::io::Read;
use std::sync::{Arc, Mutex};
use std::time::{Duration, SystemTime};

use rustix::io::Errno;
use thawbox_protocol::objects::{Attributes, Entry, MAX_READ, Op, Reply};

use super::blocks::Blocks;
use super::failure::Result;
use super::folder::Folder;
use super::path::Place;
use super::quota::{Quota, cost};
use super::{Grant, attributes};
use crate::upload::PART;
use crate::{Bucket, Expect, Object, lock};

const KEPT_FOLDERS: usize = 32;
/// The longest version or key that a guest may quote.
const MAX_QUOTED: usize = 1024;

pub struct Mount {
    pub bucket: Bucket,
    pub quota: Quota,
    pub grant: Grant,
    refresh: Duration,
    /// A folder is locked while it is fetched, so that an older listing never overwrites a newer change.
    folders: Mutex<BTreeMap<String, Arc<Mutex<Folder>>>>,
    blocks: Blocks,
    /// Held by an upload in parts, so that a guest cannot have many in the host's memory.
    uploading: Mutex<()>,
    /// Held by a move, so that one object cannot be moved to many places at once.
    pub moving: Mutex<()>,
}

impl Mount {
    pub fn new(bucket: Bucket, grant: Grant, refresh: Duration) -> Self {
        let quota = Quota::new(grant.quota);
        let (folders, blocks, uploading, moving) = Default::default();
        Self { bucket, quota, grant, refresh, folders, blocks, uploading, moving }
    }

    /// Returns the reply, and the bytes that follow it.
    pub fn perform(&self, path: &str, op: Op, body: &mut (dyn Read + Send)) -> Result<(Reply, Vec<u8>)> {
        self.check(&op)?;
        let place = || Place::new(self.prefix(), path);
        let reply = match op {
            Op::Find => self.found(&place()?)?,
            Op::Refresh => self.refresh(&place()?)?,
            Op::List { after } if path.is_empty() => self.list(self.prefix(), &after)?,
            Op::List { after } => self.list(&place()?.inside(), &after)?,
            Op::Read { version, offset, length } => {
                return Ok((Reply::Done, self.read(&place()?, &version, offset, length)?));
            }
            Op::Write { base, size, attributes } => {
                Reply::Stored(self.write(&place()?, base.as_deref(), body, size, attributes)?)
            }
            Op::Describe { version, attributes } => {
                self.describe(&place()?, &version, attributes).map(|()| Reply::Done)?
            }
            Op::MakeFolder => self.make_folder(&place()?).map(|()| Reply::Done)?,
            Op::Remove => self.remove(&place()?, None).map(|()| Reply::Done)?,
            Op::RemoveFolder => self.remove_folder(&place()?).map(|()| Reply::Done)?,
            Op::Rename(to) => Reply::Renamed(self.rename(&place()?, &Place::new(self.prefix(), &to)?)?),
        };
        Ok((reply, Vec::new()))
    }

    fn check(&self, op: &Op) -> Result<()> {
        let (changes, quoted) = match op {
            Op::Find | Op::Refresh => (false, ""),
            Op::List { after: quoted } | Op::Read { version: quoted, .. } => (false, quoted.as_str()),
            Op::Write { base, .. } => (true, base.as_deref().unwrap_or_default()),
            Op::Describe { version, .. } => (true, version.as_str()),
            Op::MakeFolder | Op::Remove | Op::RemoveFolder | Op::Rename(_) => (true, ""),
        };
        match () {
            () if changes && !self.grant.scope.writable => Err(Errno::ROFS.into()),
            () if quoted.len() > MAX_QUOTED => Err(Errno::INVAL.into()),
            () => Ok(()),
        }
    }

    pub fn prefix(&self) -> &str {
        &self.grant.scope.prefix
    }

    pub fn in_folder<T>(&self, prefix: &str, act: impl FnOnce(&mut Folder) -> T) -> T {
        let mut folders = lock(&self.folders);
        if folders.len() >= KEPT_FOLDERS && !folders.contains_key(prefix) {
            folders.retain(|_, folder| Arc::strong_count(folder) > 1);
        }
        let new = || Arc::new(Mutex::new(Folder::new(prefix, self.refresh / 2)));
        let folder = folders.entry(prefix.into()).or_insert_with(new).clone();
        drop(folders);
        act(&mut lock(&folder))
    }

    pub fn forget_folders(&self) {
        lock(&self.folders).clear();
    }

    pub fn find(&self, place: &Place) -> Result<Option<Entry>> {
        self.in_folder(&place.folder, |folder| folder.find(&self.bucket, &place.name))
    }

    fn found(&self, place: &Place) -> Result<Reply> {
        self.in_folder(&place.folder, |folder| {
            let entry = folder.find(&self.bucket, &place.name)?.ok_or(Errno::NOENT)?;
            Ok(Reply::Found(self.shown(entry), self.validity(folder)))
        })
    }

    /// Asking about one object is cheaper than a listing, and usually shows that the listing is right.
    fn refresh(&self, place: &Place) -> Result<Reply> {
        let current = self.bucket.head(&place.key()).map(|head| head.map(|(version, _)| version));
        let known = match self.find(place)? {
            Some(Entry::File { version, .. }) => Some(version),
            _ => None,
        };
        if !current.is_ok_and(|current| current == known) {
            self.in_folder(&place.folder, Folder::forget);
        }
        self.found(place)
    }

    fn list(&self, prefix: &str, after: &str) -> Result<Reply> {
        self.in_folder(prefix, |folder| {
            let (entries, next) = folder.list(&self.bucket, after)?;
            let entries = entries.into_iter().map(|(name, entry)| (name, self.shown(entry))).collect();
            Ok(Reply::Page { entries, next, validity: self.validity(folder) })
        })
    }

    /// It leaves a tenth for the way to the guest.
    fn validity(&self, folder: &Folder) -> Duration {
        (self.refresh / 10 * 9).saturating_sub(folder.age())
    }

    fn shown(&self, mut entry: Entry) -> Entry {
        if let Entry::File { attributes, .. } = &mut entry {
            attributes.executable |= self.grant.executable;
        }
        entry
    }

    fn read(&self, place: &Place, version: &str, offset: u64, length: u32) -> Result<Vec<u8>> {
        let end = offset.checked_add(length.into()).filter(|_| (1..=MAX_READ).contains(&length));
        let bytes =
            self.blocks.read(&self.bucket, &place.key(), version, offset..end.ok_or(Errno::INVAL)?)?;
        if bytes.len() == length as usize { Ok(bytes) } else { Err(Errno::STALE.into()) }
    }

    fn write(
        &self,
        place: &Place,
        base: Option<&str>,
        body: &mut (dyn Read + Send),
        size: u64,
        attributes: Attributes,
    ) -> Result<String> {
        // The write succeeds only over `base`, so only that can be credited.
        let replaced = match self.quota.exists().then(|| self.find(place)).transpose()?.flatten() {
            Some(Entry::File { version, size, .. }) if Some(version.as_str()) == base => cost(size),
            _ => 0,
        };
        let _turn = (size > PART).then(|| lock(&self.uploading));
        let upload = || Ok(self.bucket.upload(&place.key(), body, size, Expect::of(base))?);
        let stored = self.quota.spend(&self.bucket, self.prefix(), (replaced, cost(size)), upload);
        let version = stored.inspect_err(|_| self.in_folder(&place.folder, Folder::forget))?;
        self.note_file(place, &version, size, attributes)?;
        Ok(version)
    }

    /// Takes note of an object that has just been stored, and stores its attributes.
    pub fn note_file(&self, place: &Place, version: &str, size: u64, attributes: Attributes) -> Result<()> {
        let stored = SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default();
        self.in_folder(&place.folder, |folder| {
            folder.insert(&place.name, Some(Object { version: version.into(), size, stored }));
            folder.update_index(&self.bucket, |index| index.set(&place.name, version, attributes))
        })
    }

    fn describe(&self, place: &Place, version: &str, attributes: Attributes) -> Result<()> {
        self.in_folder(&place.folder, |folder| match folder.find(&self.bucket, &place.name)? {
            Some(Entry::File { version: current, .. }) if current == version => {
                folder.update_index(&self.bucket, |index| index.set(&place.name, version, attributes))
            }
            _ => Err(Errno::STALE.into()),
        })
    }

    fn make_folder(&self, place: &Place) -> Result<()> {
        let mark = || Ok(self.bucket.put(&place.inside(), &[], Expect::Anything)?);
        self.quota.spend(&self.bucket, self.prefix(), (0, cost(0)), mark)?;
        self.in_folder(&place.folder, |folder| folder.insert(&format!("{}/", place.name), None));
        Ok(())
    }

    /// Removes a file, or only this `version` of it.
    pub fn remove(&self, place: &Place, version: Option<&str>) -> Result<()> {
        let size = match self.find(place)?.ok_or(Errno::NOENT)? {
            Entry::File { size, .. } => size,
            Entry::Folder => return Err(Errno::ISDIR.into()),
        };
        self.keep_folder(&place.folder, &place.name)?;
        match version {
            Some(version) => self.bucket.delete_version(&place.key(), version)?,
            None => self.bucket.delete(&place.key())?,
        }
        self.quota.note(0, cost(size));
        self.in_folder(&place.folder, |folder| {
            folder.remove(&place.name);
            folder.update_index(&self.bucket, |index| index.remove(&place.name))
        })
    }

    fn remove_folder(&self, place: &Place) -> Result<()> {
        let (leftovers, key) = (self.check_empty(place)?, format!("{}/", place.name));
        self.find(place)?.ok_or(Errno::NOENT)?;
        self.keep_folder(&place.folder, &key)?;
        self.delete_leftovers(place, &leftovers)?;
        self.in_folder(&place.folder, |folder| folder.remove(&key));
        Ok(())
    }

    /// Returns the keys that the folder has all the same: its own, and that of its attributes.
    pub fn check_empty(&self, place: &Place) -> Result<Vec<(String, u64)>> {
        let page = self.bucket.list(&place.inside(), "", true)?;
        if page.keys.keys().any(|key| !["", attributes::NAME].contains(&key.as_str())) {
            return Err(Errno::NOTEMPTY.into());
        }
        Ok(page.keys.into_iter().map(|(key, object)| (key, object.map_or(0, |object| object.size))).collect())
    }

    pub fn delete_leftovers(&self, place: &Place, leftovers: &[(String, u64)]) -> Result<()> {
        lock(&self.folders).remove(&place.inside());
        for (key, size) in leftovers.iter().rev() {
            self.bucket.delete(&format!("{}{key}", place.inside()))?;
            // Attributes are charged only when the mount is measured.
            self.quota.note(0, if key.is_empty() { cost(*size) } else { 0 });
        }
        Ok(())
    }

    /// A folder that has no key of its own would vanish with the last one in it.
    pub fn keep_folder(&self, prefix: &str, leaving: &str) -> Result<()> {
        if prefix != self.prefix() && !self.in_folder(prefix, |folder| folder.has_more_than(leaving)) {
            self.bucket.put(prefix, &[], Expect::Anything)?;
        }
        Ok(())
    }
}
