//! Opening, reading and changing files.

use std::os::unix::fs::FileExt;
use std::time::{Duration, Instant};

use rustix::fs::OFlags;
use rustix::io::Errno;
use thawbox_protocol::lock;
use thawbox_protocol::objects::{Attributes, Op};

use super::entries::Description;
use super::table::{Node, wall_time};
use super::upload::errno;
use super::{Result, Server};

const MAX_LINK: u32 = 4096;
/// A file that was written this lately already has the time that `touch` would give it.
const JUST_NOW: Duration = Duration::from_secs(2);

/// All that there is to know about an open file fits in the number by which the kernel knows it.
#[derive(Clone, Copy)]
pub struct Handle(pub u64);

impl Handle {
    fn open(node: &mut Node, writes: bool) -> Self {
        node.handles += 1;
        node.writers += u32::from(writes);
        Self(node.generation << 1 | u64::from(writes))
    }

    pub fn writes(self) -> bool {
        self.0 & 1 == 1
    }
}

/// What `setattr` is to change.
pub struct Changes {
    pub size: Option<u64>,
    pub executable: Option<bool>,
    /// The inner `None` is the present.
    pub modified: Option<Option<Duration>>,
}

impl Server {
    /// Also says whether the pages that the kernel has are still good.
    pub fn open(&self, id: u64, flags: OFlags) -> Result<(Handle, bool)> {
        let (_names, staging) = (self.hold_names(), self.table().node(id)?.staging.clone());
        // The release of a file whose upload has failed may still be under way.
        let mut staging = lock(&staging);
        let seen = self.table().node(id)?.generation;
        // On ESTALE, Linux looks the name up again, and so learns the new length.
        self.revalidate(id, Op::Refresh)
            .map_err(|errno| if errno == Errno::NOENT { Errno::STALE } else { errno })?;
        let mut table = self.table();
        let node = table.node(id)?;
        if node.generation != seen || node.is_abandoned || (node.place.is_none() && node.handles == 0) {
            return Err(Errno::STALE);
        }
        let handle = Handle::open(node, flags.intersects(OFlags::WRONLY | OFlags::RDWR));
        let is_cached = std::mem::replace(&mut node.cached, seen) == seen;
        drop(table);
        if flags.contains(OFlags::TRUNC) {
            self.resize(id, &mut staging, 0).inspect_err(|_| self.close(id, handle, &mut staging))?;
        }
        Ok((handle, is_cached))
    }

    /// Makes a file that exists only here until it is uploaded.
    pub fn create(&self, parent: u64, name: &str, attributes: Attributes) -> Result<(Description, Handle)> {
        let (_names, path) = (self.hold_names(), self.table().path_in(parent, name)?);
        match self.sight(&path, Op::Refresh) {
            Err(Errno::NOENT) => {}
            // Another sandbox has just made it.
            found => return found.and(Err(Errno::STALE)),
        }
        let mut node = Node { attributes, is_dirty: true, ..Node::new(false) };
        let (handle, mut table) = (Handle::open(&mut node, true), self.table());
        table.touch(parent);
        let id = table.add(parent, name, node);
        Ok((self.introduce(&mut table, id)?, handle))
    }

    pub fn make_link(&self, parent: u64, name: &str, target: &[u8]) -> Result<Description> {
        let ((file, _), handle) =
            self.create(parent, name, Attributes { link: true, ..Attributes::default() })?;
        let id = file.ino.0;
        let stored = self.write(id, None, target).and_then(|()| self.sync(id));
        self.release(id, handle);
        stored.inspect_err(|_| self.table().forget(id, 1))?;
        self.describe(&mut self.table(), id)
    }

    pub fn read_link(&self, id: u64) -> Result<Vec<u8>> {
        let generation = self.table().node(id)?.generation;
        self.read(id, Handle(generation << 1), 0, MAX_LINK)
    }

    pub fn read(&self, id: u64, handle: Handle, offset: u64, length: u32) -> Result<Vec<u8>> {
        let (_names, staging) = (self.hold_names(), self.table().node(id)?.staging.clone());
        let (staging, mut table) = (lock(&staging), self.table());
        let (path, node) = (table.path(id), table.node(id)?);
        let (version, generation) = (node.version.clone(), node.generation);
        let mut bytes = vec![0; node.size.saturating_sub(offset).min(length.into()) as usize];
        drop(table);
        match &staging.file {
            _ if generation != handle.0 >> 1 => return Err(Errno::STALE),
            _ if bytes.is_empty() => {}
            Some(file) => file.read_exact_at(&mut bytes, offset).map_err(errno)?,
            None => {
                // Reads ahead overlap.
                drop(staging);
                self.client.read(&path?, version.ok_or(Errno::STALE)?, offset, &mut bytes)?;
            }
        }
        Ok(bytes)
    }

    /// Without an `offset`, it appends.
    pub fn write(&self, id: u64, offset: Option<u64>, bytes: &[u8]) -> Result<()> {
        let (_names, staging) = (self.hold_names(), self.table().node(id)?.staging.clone());
        let mut staging = lock(&staging);
        // A shell closes a file once before it writes, and looks only at how the write went.
        if staging.is_behind() {
            self.upload(id, &mut staging)?;
        }
        let file = self.stage(id, &mut staging, u64::MAX)?;
        let end = self.table().node(id)?.size;
        let written = file.write_all_at(bytes, offset.unwrap_or(end)).map_err(errno);
        let size = file.metadata().map_err(errno)?.len();
        self.table().node(id)?.note_write(size);
        written
    }

    pub fn change(&self, id: u64, Changes { size, executable, modified }: Changes) -> Result<Description> {
        let (_names, staging) = (self.hold_names(), self.table().node(id)?.staging.clone());
        let mut staging = lock(&staging);
        if self.table().node(id)?.is_abandoned {
            return Err(Errno::STALE);
        }
        self.revalidate(id, if size.is_some() { Op::Refresh } else { Op::Find })?;
        size.map(|size| self.resize(id, &mut staging, size)).transpose()?;

        let mut table = self.table();
        let (path, node) = (table.path(id), table.node(id)?);
        let (now, mut attributes) = (wall_time(), node.attributes);
        attributes.executable = executable.filter(|_| !node.is_folder).unwrap_or(attributes.executable);
        let is_recent = attributes.modified.is_none() && now.abs_diff(node.modified) < JUST_NOW;
        if let Some(time) = modified.filter(|time| time.is_some() || !is_recent) {
            attributes.modified = Some(time.unwrap_or(now));
        }
        // A file that has to be uploaded takes its attributes along.
        let stored =
            path.ok().zip(node.version.clone()).filter(|_| !node.is_dirty && attributes != node.attributes);
        drop(table);
        if let Some((path, version)) = stored {
            self.client.ask(&path, Op::Describe { version, attributes })?;
        }

        let mut table = self.table();
        let node = table.node(id)?;
        (node.attributes, node.known) = (attributes, Instant::now());
        node.modified = modified.map_or(node.modified, |time| time.unwrap_or(now));
        let is_closed = node.writers == 0;
        drop(table);
        if is_closed && size.is_some() {
            let uploaded = self.upload(id, &mut staging);
            self.settle(id, &mut staging);
            uploaded?;
        }
        self.describe(&mut self.table(), id)
    }
}
