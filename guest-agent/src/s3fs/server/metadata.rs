//! Modes, owners and times. The store keeps a file's executable bit and its time, and this server the rest.

use std::time::{Duration, Instant, SystemTime};

use fuser::{FileAttr, FileType, INodeNo};
use rustix::io::Errno;
use thawbox_guest_protocol::s3::Op;
use thawbox_protocol::lock;

use super::Server;
use super::node::{LocalAttributes, Node, Unsent, wall_time};
use super::table::Table;
use crate::fuse::Result;

/// Tools read and write this much at a time.
const BLOCK: u32 = 128 << 10;
/// A file that was written this lately already has the time that `touch` would give it.
const RECENT_WRITE: Duration = Duration::from_secs(2);
const MODE_BITS: u32 = 0o7777;
const EXECUTE_BITS: u16 = 0o111;
const SET_GROUP: u16 = 0o2000;

/// A node's attributes, and until when the kernel may cache them.
pub type ExpiringAttr = (FileAttr, Instant);

/// Who makes a new file or folder, and with which mode.
#[derive(Clone, Copy)]
pub struct Creator {
    pub uid: u32,
    pub gid: u32,
    pub mode: u32,
}

/// What `setattr` is to change. In a time, the inner `None` is the present.
pub struct Changes {
    pub size: Option<u64>,
    pub mode: Option<u32>,
    pub uid: Option<u32>,
    pub gid: Option<u32>,
    pub accessed: Option<Option<Duration>>,
    pub modified: Option<Option<Duration>>,
}

impl Server {
    pub fn describe(&self, table: &mut Table, id: u64) -> Result<ExpiringAttr> {
        let node = table.node(id)?;
        let kind = match node {
            Node { is_folder: true, .. } => FileType::Directory,
            _ if node.attributes.link => FileType::Symlink,
            _ => FileType::RegularFile,
        };
        let time = |time| SystemTime::UNIX_EPOCH.checked_add(time).unwrap_or(SystemTime::UNIX_EPOCH);
        let (uid, gid) = node.local.owner.unwrap_or(self.owner);
        let attributes = FileAttr {
            ino: INodeNo(id),
            size: node.size,
            blocks: node.size.div_ceil(512),
            atime: time(node.accessed.unwrap_or(node.modified)),
            mtime: time(node.modified),
            ctime: time(node.modified),
            crtime: time(node.modified),
            kind,
            perm: node.local.mode.unwrap_or(node.stored_mode()),
            nlink: (node.is_folder || node.dentry.is_some()).into(),
            uid,
            gid,
            rdev: 0,
            blksize: BLOCK,
            flags: 0,
        };
        let until = if node.is_pinned() { node.verified_at } else { node.expires };
        node.kernel_expires = node.kernel_expires.max(until);
        Ok((attributes, until))
    }

    /// As [`Self::describe`], for a reply that raises the lookup count.
    pub fn describe_entry(&self, table: &mut Table, id: u64) -> Result<ExpiringAttr> {
        table.add_lookup(id);
        self.describe(table, id)
    }

    /// Gives a new node in `parent` its mode and its owner. What root makes belongs to the default user.
    pub fn set_owner_and_mode(
        &self,
        mut node: Node,
        parent: u64,
        Creator { uid, gid, mode }: Creator,
    ) -> Result<Node> {
        let mut table = self.table();
        let mut mode = (mode & MODE_BITS) as u16;
        let mut owner = if uid == 0 { self.owner } else { (uid, gid) };
        let folder = table.node(parent)?.local;
        if folder.mode.is_some_and(|mode| mode & SET_GROUP != 0) {
            owner.1 = folder.owner.unwrap_or(self.owner).1;
            mode |= if node.is_folder { SET_GROUP } else { 0 };
        }
        node.attributes.executable = !node.is_folder && !node.attributes.link && mode & EXECUTE_BITS != 0;
        node.local.mode = Some(mode).filter(|mode| *mode != node.stored_mode());
        node.local.owner = Some(owner).filter(|owner| *owner != self.owner);
        table.check_room(None, node.local)?;
        Ok(node)
    }

    pub fn change(&self, id: u64, changes: Changes) -> Result<ExpiringAttr> {
        let _paths = self.lock_paths();
        let staging = self.table().node(id)?.staging.clone();
        let mut staging = lock(&staging);
        self.check_writable()?;
        self.revalidate(id, if changes.size.is_some() { Op::Refresh } else { Op::Find })?;
        if self.table().node(id)?.is_stale {
            return Err(Errno::STALE);
        }
        if let Some(size) = changes.size {
            self.resize(id, &mut staging, size, Unsent::Writes)?;
        }
        let changed = self.change_metadata(id, &changes);
        if changes.size.is_some() && self.table().node(id)?.writers == 0 {
            let uploaded = self.upload(id, &mut staging);
            self.drop_staging_if_idle(id, &mut staging);
            uploaded?;
        }
        changed.and_then(|()| self.describe(&mut self.table(), id))
    }

    fn change_metadata(&self, id: u64, changes: &Changes) -> Result<()> {
        let mut table = self.table();
        let path = table.path(id);
        let node = table.node(id)?;
        let now = wall_time();
        let mut attributes = node.attributes;
        let local = self.changed_local(node, changes);
        if let Some(mode) = changes.mode.filter(|_| !node.is_folder) {
            attributes.executable = mode as u16 & EXECUTE_BITS != 0;
        }
        let is_recent = attributes.modified.is_none() && now.abs_diff(node.modified) < RECENT_WRITE;
        if let Some(time) = changes.modified.filter(|time| time.is_some() || !is_recent) {
            attributes.modified = Some(time.unwrap_or(now));
        }
        // A file that has to be uploaded takes its attributes along.
        let is_due = !node.is_dirty() && attributes != node.attributes;
        let stored = path.ok().zip(node.version.clone()).filter(|_| is_due);
        table.check_room(Some(id), local)?;
        drop(table);
        if let Some((path, version)) = stored {
            self.client.ask(&path, Op::Describe { version, attributes })?;
        }

        let mut table = self.table();
        table.set_local(id, local);
        let node = table.node(id)?;
        node.attributes = attributes;
        node.verified_at = Instant::now();
        node.accessed = changes.accessed.map(|time| time.unwrap_or(now)).or(node.accessed);
        node.modified = changes.modified.map_or(node.modified, |time| time.unwrap_or(now));
        Ok(())
    }

    fn changed_local(&self, node: &Node, changes: &Changes) -> LocalAttributes {
        let (uid, gid) = node.local.owner.unwrap_or(self.owner);
        let owner = (changes.uid.unwrap_or(uid), changes.gid.unwrap_or(gid));
        // A mount can show every file as executable, so the store cannot be relied on to take that bit away.
        let is_stored = |mode: u16| match mode {
            0o755 => true,
            0o644 => node.local.mode != Some(mode) && node.stored_mode() == mode,
            _ => false,
        };
        let mode = changes.mode.map(|mode| (mode & MODE_BITS) as u16);
        LocalAttributes {
            mode: mode.map_or(node.local.mode, |mode| (!is_stored(mode)).then_some(mode)),
            owner: Some(owner).filter(|owner| *owner != self.owner),
            has_time: node.local.has_time || (node.is_folder && changes.modified.is_some()),
        }
    }
}
