//! Opening, reading and changing files.

use std::os::unix::fs::FileExt;

use rustix::fs::OFlags;
use rustix::io::Errno;
use thawbox_guest_protocol::s3::{Attributes, Op};
use thawbox_protocol::lock;

use super::Server;
use super::metadata::{Creator, ExpiringAttr};
use super::node::{Node, Unsent};
use crate::fuse::{Result, errno};

const MAX_LINK: u32 = 4096;

/// An open file.
#[derive(Clone, Copy)]
pub struct Handle {
    pub writes: bool,
}

impl Handle {
    fn open(node: &mut Node, writes: bool) -> Self {
        node.handles += 1;
        node.writers += u32::from(writes);
        Self { writes }
    }
}

impl Server {
    /// Also says whether the pages that the kernel has are still good.
    pub fn open(&self, id: u64, flags: OFlags) -> Result<(Handle, bool)> {
        if flags.intersects(OFlags::WRONLY | OFlags::RDWR | OFlags::TRUNC) {
            self.check_writable()?;
        }
        let _paths = self.lock_paths();
        let staging = self.table().node(id)?.staging.clone();
        // The release of a file whose write has lost a conflict may still be under way.
        let mut staging = lock(&staging);
        let seen = self.table().node(id)?.generation;
        // On ESTALE, Linux looks the name up again, and so learns the new length.
        self.revalidate(id, Op::Refresh)
            .map_err(|errno| if errno == Errno::NOENT { Errno::STALE } else { errno })?;
        let mut table = self.table();
        let node = table.node(id)?;
        if node.generation != seen || node.is_stale || (node.dentry.is_none() && node.handles == 0) {
            return Err(Errno::STALE);
        }
        let handle = Handle::open(node, flags.intersects(OFlags::WRONLY | OFlags::RDWR));
        let is_cached = std::mem::replace(&mut node.cached, seen) == seen;
        let unsent = if node.version.is_some() { Unsent::Truncation } else { Unsent::Writes };
        drop(table);
        if flags.contains(OFlags::TRUNC) {
            self.resize(id, &mut staging, 0, unsent).inspect_err(|_| self.close(id, handle, &mut staging))?;
        }
        Ok((handle, is_cached))
    }

    /// Makes a file that exists only here until it is uploaded.
    pub fn create(
        &self,
        parent: u64,
        name: &str,
        link: bool,
        creator: Creator,
    ) -> Result<(ExpiringAttr, Handle)> {
        self.check_writable()?;
        let _paths = self.lock_paths();
        let path = self.table().path_in(parent, name)?;
        match self.look_up_path(&path, Op::Refresh) {
            Err(Errno::NOENT) => {}
            // Another sandbox has just made it.
            found => return found.and(Err(Errno::STALE)),
        }
        let attributes = Attributes { link, ..Attributes::default() };
        let node = Node { attributes, unsent: Unsent::Writes, ..Node::new(false) };
        let mut node = self.set_owner_and_mode(node, parent, creator)?;
        let handle = Handle::open(&mut node, true);
        let mut table = self.table();
        table.touch(parent);
        let id = table.add(parent, name, node);
        Ok((self.describe_entry(&mut table, id)?, handle))
    }

    pub fn make_link(
        &self,
        parent: u64,
        name: &str,
        target: &[u8],
        creator: Creator,
    ) -> Result<ExpiringAttr> {
        let ((file, _), handle) = self.create(parent, name, true, creator)?;
        let id = file.ino.0;
        let stored = self.write(id, None, target).and_then(|()| self.sync(id));
        if stored.is_err() {
            // The caller knows that there is no link, so none may appear later.
            self.table().detach(id);
        }
        self.release(id, handle);
        stored.inspect_err(|_| self.table().forget(id, 1))?;
        self.describe(&mut self.table(), id)
    }

    pub fn read_link(&self, id: u64) -> Result<Vec<u8>> {
        self.read(id, 0, MAX_LINK)
    }

    pub fn read(&self, id: u64, offset: u64, length: u32) -> Result<Vec<u8>> {
        let _paths = self.lock_paths();
        let staging = self.table().node(id)?.staging.clone();
        let staging = lock(&staging);
        let mut table = self.table();
        let path = table.path(id);
        let node = table.node(id)?;
        let version = node.version.clone();
        let mut bytes = vec![0; node.size.saturating_sub(offset).min(length.into()) as usize];
        drop(table);
        match &staging.file {
            _ if bytes.is_empty() => {}
            Some(file) => file.read_exact_at(&mut bytes, offset).map_err(errno)?,
            None => {
                // Unlocked, so that the kernel's read-ahead requests run in parallel.
                drop(staging);
                self.client.read(&path?, version.ok_or(Errno::STALE)?, offset, &mut bytes)?;
            }
        }
        Ok(bytes)
    }

    /// Without an `offset`, it appends.
    pub fn write(&self, id: u64, offset: Option<u64>, bytes: &[u8]) -> Result<()> {
        let _paths = self.lock_paths();
        let staging = self.table().node(id)?.staging.clone();
        let mut staging = lock(&staging);
        self.check_writable()?;
        let file = self.stage(id, &mut staging, u64::MAX)?;
        let end = self.table().node(id)?.size;
        let written = file.write_all_at(bytes, offset.unwrap_or(end)).map_err(errno);
        let size = file.metadata().map_err(errno)?.len();
        self.table().node(id)?.note_write(size, Unsent::Writes);
        written
    }
}
