//! Finding, making, removing and moving names.

use std::sync::PoisonError;
use std::time::Instant;

use rustix::io::Errno;
use thawbox_guest_protocol::s3::{Op, Reply};
use thawbox_protocol::lock;

use super::Server;
use super::metadata::{Creator, ExpiringAttr};
use super::node::{LookupResult, Node};
use crate::fuse::Result;

impl Server {
    /// `op` is `Find` or `Refresh`.
    pub fn look_up_path(&self, path: &str, op: Op) -> Result<LookupResult> {
        let asked = Instant::now();
        let Reply::Found(entry, validity) = self.client.ask(path, op)? else { return Err(Errno::IO) };
        Ok(LookupResult { entry, asked, expires: Instant::now() + validity })
    }

    pub fn lookup(&self, parent: u64, name: &str) -> Result<ExpiringAttr> {
        let _paths = self.lock_paths();
        let mut table = self.table();
        // The way to an unsent file must not depend on the store, or it could not be copied out in an outage.
        if let Some(id) = table.child(parent, name)
            && (table.node(id)?.is_pinned() || table.holds_failure(id))
        {
            return self.describe_entry(&mut table, id);
        }
        let path = table.path_in(parent, name)?;
        drop(table);
        let result = self.look_up_path(&path, Op::Find);
        let mut table = self.table();
        let id = match result {
            Ok(result) => table.merge_lookup(parent, name, result),
            Err(errno) => match table.child(parent, name) {
                Some(folder) if table.holds_written(folder) => folder,
                Some(gone) if errno == Errno::NOENT && table.node(gone)?.lookups == 0 => {
                    // It was kept for its mode or its owner.
                    table.detach(gone);
                    return Err(errno);
                }
                _ => return Err(errno),
            },
        };
        self.describe_entry(&mut table, id)
    }

    /// Asks the host about a file again, unless it is being written or has been removed.
    pub fn revalidate(&self, id: u64, op: Op) -> Result<()> {
        let mut table = self.table();
        let node = table.node(id)?;
        let Some((parent, name)) = node.dentry.clone().filter(|_| !node.is_folder && !node.is_pinned())
        else {
            return Ok(());
        };
        let path = table.path(id)?;
        drop(table);
        let result = self.look_up_path(&path, op)?;
        let mut table = self.table();
        if table.child(parent, &name) == Some(id) && table.merge_lookup(parent, &name, result) != id {
            return Err(Errno::STALE);
        }
        Ok(())
    }

    pub fn attributes(&self, id: u64) -> Result<ExpiringAttr> {
        let _paths = self.lock_paths();
        if self.table().node(id)?.expires <= Instant::now() {
            match self.revalidate(id, Op::Find) {
                // It may be open, and a look-up will find it gone.
                Ok(()) | Err(Errno::NOENT) => {}
                Err(errno) => return Err(errno),
            }
        }
        let mut table = self.table();
        if table.node(id)?.is_stale { Err(Errno::STALE) } else { self.describe(&mut table, id) }
    }

    pub fn make_folder(&self, parent: u64, name: &str, creator: Creator) -> Result<ExpiringAttr> {
        let _paths = self.lock_paths();
        let path = self.table().path_in(parent, name)?;
        let node = self.set_owner_and_mode(Node::new(true), parent, creator)?;
        self.client.ask(&path, Op::MakeFolder)?;
        let mut table = self.table();
        table.touch(parent);
        let id = table.add(parent, name, node);
        self.describe_entry(&mut table, id)
    }

    /// Removes a file or an empty folder.
    pub fn remove(&self, parent: u64, name: &str) -> Result<()> {
        let _paths = self.lock_paths();
        let id = self.table().child(parent, name).ok_or(Errno::NOENT)?;
        let staging = self.table().node(id)?.staging.clone();
        let mut staging = lock(&staging);
        self.prepare_removal(id, &mut staging)?;
        let mut table = self.table();
        let path = table.path(id)?;
        let node = table.node(id)?;
        let op =
            if node.is_folder { Some(Op::RemoveFolder) } else { node.version.as_ref().map(|_| Op::Remove) };
        let is_written = node.is_pinned();
        drop(table);
        match op.map(|op| self.client.ask(&path, op)) {
            // Someone else has removed the object, but the file exists here.
            Some(Err(Errno::NOENT)) if is_written => {}
            Some(Err(errno)) => {
                self.drop_staging_if_idle(id, &mut staging);
                return Err(errno);
            }
            Some(Ok(_)) | None => {}
        }
        let mut table = self.table();
        table.detach(id);
        table.touch(parent);
        table.last_removal_or_move = Instant::now();
        Ok(())
    }

    /// Fails if the store has this name now, whatever is cached.
    pub fn check_absent(&self, parent: u64, name: &str) -> Result<()> {
        let _paths = self.lock_paths();
        let path = self.table().path_in(parent, name)?;
        match self.look_up_path(&path, Op::Refresh) {
            Err(Errno::NOENT) => Ok(()),
            found => found.and(Err(Errno::EXIST)),
        }
    }

    pub fn rename(&self, (parent, name): (u64, &str), (new_parent, new_name): (u64, &str)) -> Result<()> {
        let id = self.table().child(parent, name).ok_or(Errno::NOENT)?;
        let is_folder = self.table().node(id)?.is_folder;
        let _paths = (
            is_folder.then(|| self.paths.write().unwrap_or_else(PoisonError::into_inner)),
            (!is_folder).then(|| self.lock_paths()),
        );
        let staging = |id| self.table().node(id).map(|node| node.staging.clone());
        let replaced = self.table().child(new_parent, new_name).filter(|replaced| *replaced != id);
        let own = staging(id)?;
        let other = replaced.map(staging).transpose()?;
        // The kernel lets only one move at a time use these two names.
        let mut own = lock(&own);
        let mut other = other.as_deref().map(lock);
        self.upload(id, &mut own)?;
        if let Some((replaced, staging)) = replaced.zip(other.as_deref_mut()) {
            self.prepare_removal(replaced, staging)?;
        }
        let table = self.table();
        let from = table.path(id)?;
        let to = table.path_in(new_parent, new_name)?;
        drop(table);
        let reply = self.client.ask(&from, Op::Rename(to));
        if let Some((replaced, staging)) = replaced.zip(other.as_deref_mut()).filter(|_| reply.is_err()) {
            self.drop_staging_if_idle(replaced, staging);
        }
        let Reply::Renamed(versions) = reply? else { return Err(Errno::IO) };
        let mut table = self.table();
        table.attach(id, new_parent, new_name);
        table.node(id)?.verified_at = Instant::now();
        if !versions.is_empty() {
            table.follow_versions(id, versions);
        }
        for folder in [parent, new_parent] {
            table.touch(folder);
        }
        table.last_removal_or_move = Instant::now();
        Ok(())
    }
}
