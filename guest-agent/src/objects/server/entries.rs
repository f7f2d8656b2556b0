//! Finding, making, removing and moving names.

use std::sync::PoisonError;
use std::time::{Instant, SystemTime};

use fuser::{FileAttr, FileType, INodeNo};
use rustix::io::Errno;
use thawbox_protocol::lock;
use thawbox_protocol::objects::{Attributes, Op, Reply};

use super::table::{Node, Sighting, Table};
use super::{Result, Server};

/// Tools read and write this much at a time.
const BLOCK: u32 = 128 << 10;

/// What the kernel is told about a node, and until when it may believe that.
pub type Description = (FileAttr, Instant);

impl Server {
    pub fn describe(&self, table: &mut Table, id: u64) -> Result<Description> {
        let node = table.node(id)?;
        let (kind, perm) = match node.attributes {
            _ if node.is_folder => (FileType::Directory, 0o755),
            Attributes { link: true, .. } => (FileType::Symlink, 0o777),
            Attributes { executable, .. } => (FileType::RegularFile, if executable { 0o755 } else { 0o644 }),
        };
        let time = SystemTime::UNIX_EPOCH.checked_add(node.modified).unwrap_or(SystemTime::UNIX_EPOCH);
        let attributes = FileAttr {
            ino: INodeNo(id),
            size: node.size,
            blocks: node.size.div_ceil(512),
            atime: time,
            mtime: time,
            ctime: time,
            crtime: time,
            kind,
            perm,
            nlink: (node.is_folder || node.place.is_some()).into(),
            uid: self.owner.0,
            gid: self.owner.1,
            rdev: 0,
            blksize: BLOCK,
            flags: 0,
        };
        Ok((attributes, if node.is_pinned() { node.known } else { node.expires }))
    }

    /// As [`Self::describe`], for an answer that the kernel will one day forget.
    pub fn introduce(&self, table: &mut Table, id: u64) -> Result<Description> {
        table.remember(id);
        self.describe(table, id)
    }

    /// `op` is `Find` or `Refresh`.
    pub fn sight(&self, path: &str, op: Op) -> Result<Sighting> {
        let asked = Instant::now();
        let Reply::Found(entry, validity) = self.client.ask(path, op)? else { return Err(Errno::IO) };
        Ok(Sighting { entry, asked, expires: Instant::now() + validity })
    }

    pub fn lookup(&self, parent: u64, name: &str) -> Result<Description> {
        let (_names, mut table) = (self.hold_names(), self.table());
        if let Some(id) = table.child(parent, name)
            && table.node(id)?.is_pinned()
        {
            return self.introduce(&mut table, id);
        }
        let path = table.path_in(parent, name)?;
        drop(table);
        let sighting = self.sight(&path, Op::Find)?;
        let mut table = self.table();
        let id = table.learn(parent, name, sighting);
        self.introduce(&mut table, id)
    }

    /// Asks the host about a file again, unless it is being written or has been removed.
    pub fn revalidate(&self, id: u64, op: Op) -> Result<()> {
        let mut table = self.table();
        let node = table.node(id)?;
        let Some((parent, name)) = node.place.clone().filter(|_| !node.is_folder && !node.is_pinned()) else {
            return Ok(());
        };
        let path = table.path(id)?;
        drop(table);
        let sighting = self.sight(&path, op)?;
        let mut table = self.table();
        if table.child(parent, &name) == Some(id) && table.learn(parent, &name, sighting) != id {
            return Err(Errno::STALE);
        }
        Ok(())
    }

    pub fn attributes(&self, id: u64) -> Result<Description> {
        let _names = self.hold_names();
        if self.table().node(id)?.expires <= Instant::now() {
            match self.revalidate(id, Op::Find) {
                // It may be open, and a look-up will find it gone.
                Ok(()) | Err(Errno::NOENT) => {}
                Err(errno) => return Err(errno),
            }
        }
        self.describe(&mut self.table(), id)
    }

    pub fn make_folder(&self, parent: u64, name: &str) -> Result<Description> {
        let (_names, path) = (self.hold_names(), self.table().path_in(parent, name)?);
        self.client.ask(&path, Op::MakeFolder)?;
        let mut table = self.table();
        table.touch(parent);
        let id = table.add(parent, name, Node::new(true));
        self.introduce(&mut table, id)
    }

    /// Removes a file or an empty folder.
    pub fn remove(&self, parent: u64, name: &str) -> Result<()> {
        let _names = self.hold_names();
        let id = self.table().child(parent, name).ok_or(Errno::NOENT)?;
        let staging = self.table().node(id)?.staging.clone();
        let mut staging = lock(&staging);
        self.prepare_removal(id, &mut staging)?;
        let mut table = self.table();
        let (path, node) = (table.path(id)?, table.node(id)?);
        let op =
            if node.is_folder { Some(Op::RemoveFolder) } else { node.version.as_ref().map(|_| Op::Remove) };
        drop(table);
        op.map(|op| self.client.ask(&path, op)).transpose().inspect_err(|_| self.settle(id, &mut staging))?;
        let mut table = self.table();
        table.detach(id);
        table.touch(parent);
        table.rearranged = Instant::now();
        Ok(())
    }

    pub fn rename(&self, (parent, name): (u64, &str), (new_parent, new_name): (u64, &str)) -> Result<()> {
        let id = self.table().child(parent, name).ok_or(Errno::NOENT)?;
        let is_folder = self.table().node(id)?.is_folder;
        let _names = (
            is_folder.then(|| self.names.write().unwrap_or_else(PoisonError::into_inner)),
            (!is_folder).then(|| self.hold_names()),
        );
        let staging = |id| self.table().node(id).map(|node| node.staging.clone());
        let replaced = self.table().child(new_parent, new_name).filter(|replaced| *replaced != id);
        let (own, other) = (staging(id)?, replaced.map(staging).transpose()?);
        // The kernel lets only one move at a time use these two names.
        let (mut own, mut other) = (lock(&own), other.as_deref().map(lock));
        self.upload(id, &mut own)?;
        if let Some((replaced, staging)) = replaced.zip(other.as_deref_mut()) {
            self.prepare_removal(replaced, staging)?;
        }
        let table = self.table();
        let (from, to) = (table.path(id)?, table.path_in(new_parent, new_name)?);
        drop(table);
        let reply = self.client.ask(&from, Op::Rename(to));
        if let Some((replaced, staging)) = replaced.zip(other.as_deref_mut()).filter(|_| reply.is_err()) {
            self.settle(replaced, staging);
        }
        let Reply::Renamed(versions) = reply? else { return Err(Errno::IO) };
        let mut table = self.table();
        table.attach(id, new_parent, new_name);
        table.node(id)?.known = Instant::now();
        if !versions.is_empty() {
            table.follow_versions(id, versions);
        }
        [parent, new_parent].into_iter().for_each(|folder| table.touch(folder));
        table.rearranged = Instant::now();
        Ok(())
    }
}
