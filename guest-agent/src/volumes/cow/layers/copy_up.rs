//! Before a change: copies a file to the upper layer, and records the original that the change starts from.
//!
//! The original is the version that the guest read last, or else the one that the volume had at the start. If the host
//! has changed the file since, that version is gone. The newer one must not stand in for it: a patch against
//! that would undo the host's change.

use std::fs::File;
use std::io::{self, Read};
use std::path::{Path, PathBuf};

use rustix::fs::{self, AtFlags, FileType, Mode, OFlags, Stat, Timespec, Timestamps};
use rustix::io::Errno;
use thawbox_protocol::message::CHUNK;

use super::super::tree::{Tree, if_present, kind, or_dot, parent, stamp};
use super::{Layers, New, make};
use crate::fuse::{Result, errno};

/// A larger file makes a binary patch, which applies only to the very same file. Its stamp is as good as a copy.
const MAX_KEPT_FILE_BYTES: u64 = 4 << 20;
/// Removing a large tree must not copy it all.
const MAX_KEPT_REMOVED_BYTES: u64 = 64 << 20;
const BLOCK_BYTES: u64 = 4096;

/// What is about to happen to a file.
#[derive(Clone, Copy, PartialEq)]
pub enum Intent {
    /// A change that builds on its present content.
    Edit,
    /// New content, which was made without reading it through this open.
    Overwrite,
    /// As `Overwrite`, and none of the old content stays.
    Truncate,
    /// It gets another name.
    Move,
    Remove,
}

impl Intent {
    fn builds_on_content(self) -> bool {
        matches!(self, Self::Edit | Self::Move)
    }
}

impl Layers {
    /// Makes sure that what is at `path` is in the upper layer.
    pub fn copy_up(&mut self, path: &Path, intent: Intent) -> Result<()> {
        let found = self.find(path)?.ok_or(Errno::NOENT)?;
        self.disposable.remove(path);
        if kind(&found.stat).is_dir() {
            return self.copy_up_folder(path).map(drop);
        }
        if found.is_upper {
            return self.record(path, intent);
        }
        let lower = found.stat;
        self.copy_up_folder(parent(path))?;
        self.copy(path, &lower, intent != Intent::Truncate)?;
        let is_known = self.is_known(path, &lower);
        if !is_known && intent != Intent::Truncate {
            self.unread.insert(path.into());
        }
        let recorded = if is_known || intent.builds_on_content() {
            // The copy is what the guest goes on from, even if the host is writing to the file.
            self.keep(path, &lower, intent, intent != Intent::Truncate)
        } else {
            self.originals.note(path, None)
        };
        recorded.inspect_err(|_| _ = fs::unlinkat(&self.upper, path, AtFlags::empty()))
    }

    /// Copies up a folder and those above it, without what they hold, and describes it.
    pub(super) fn copy_up_folder(&mut self, path: &Path) -> Result<Stat> {
        if let Some(stat) = self.upper.stat(path)? {
            return Ok(stat);
        }
        let mut folder = PathBuf::new();
        for name in path {
            folder.push(name);
            if self.upper.stat(&folder)?.is_none() {
                let lower = self.lower.stat(&folder)?.filter(|lower| kind(lower).is_dir());
                self.copy(&folder, &lower.ok_or(Errno::NOENT)?, false)?;
            }
        }
        self.upper.stat(path)?.ok_or(Errno::NOENT)
    }

    /// Copies up all that is at and under `root`, and hides the volume's, so that it can be moved.
    pub fn copy_up_tree(&mut self, root: &Path) -> Result<()> {
        let mut pending = vec![root.to_owned()];
        while let Some(path) = pending.pop() {
            self.copy_up(&path, Intent::Move)?;
            if self.upper.stat(&path)?.is_some_and(|stat| kind(&stat).is_dir())
                && self.lower.stat(&path)?.is_some()
            {
                self.record(&path, Intent::Move)?;
                pending.extend(self.list(&path)?.iter().map(|(entry, _)| path.join(&entry.name)));
            }
        }
        Ok(())
    }

    /// Brings the original at `path` up to date, before a change that needs no copy.
    pub(super) fn record(&mut self, path: &Path, intent: Intent) -> Result<()> {
        if self.originals.is_under_file(parent(path))? {
            return Ok(());
        }
        let is_hidden = self.originals.hides(path)?;
        let upper = self.upper.stat(path)?;
        let lower = match self.lower.stat(path)? {
            Some(lower) => lower,
            // Both have removed it, so the next file here is new.
            None if is_hidden && upper.is_none() => return self.originals.forget(path),
            None => return Ok(()),
        };
        let is_leaving = matches!(intent, Intent::Move | Intent::Remove);
        if kind(&lower).is_dir() {
            return if is_hidden { Ok(()) } else { self.originals.note_removed_folder(path) };
        }
        match upper {
            // As when an editor moves the file to a backup, and then writes what it had read before the host's change.
            _ if !intent.builds_on_content() && self.unread.contains(path) => self.originals.note(path, None),
            // The host has taken the guest's version, so later changes start from there.
            Some(upper) if self.host_has_caught_up(path, &lower, &upper)? => {
                self.keep(path, &lower, intent, true)
            }
            _ if is_hidden => Ok(()),
            // Each has made a file of this name. As long as the guest's stays, it is a new file.
            Some(_) if !is_leaving => Ok(()),
            None if self.is_known(path, &lower) => self.keep(path, &lower, intent, false),
            _ => self.originals.note(path, None),
        }
    }

    fn is_known(&self, path: &Path, lower: &Stat) -> bool {
        self.read.get(path).map_or(stamp(lower).changed < self.started, |read| *read == stamp(lower))
    }

    /// Records `lower` as the original. If `is_copied`, the upper layer has the same content.
    fn keep(&mut self, path: &Path, lower: &Stat, intent: Intent, is_copied: bool) -> Result<()> {
        let size = lower.st_size as u64;
        let is_removed = matches!(intent, Intent::Move | Intent::Remove);
        let cost = if is_removed { size.max(1).next_multiple_of(BLOCK_BYTES) } else { 0 };
        let is_worth_a_copy = matches!(kind(lower), FileType::RegularFile | FileType::Symlink)
            && size <= MAX_KEPT_FILE_BYTES
            && self.kept_bytes + cost <= MAX_KEPT_REMOVED_BYTES
            && !path.iter().any(|name| name == ".git");
        if !is_worth_a_copy {
            return self.originals.note(path, Some(stamp(lower)));
        }
        self.kept_bytes += cost;
        self.originals.keep(path, if is_copied { &self.upper } else { &self.lower }, lower)
    }

    fn host_has_caught_up(&self, path: &Path, lower: &Stat, upper: &Stat) -> Result<bool> {
        let summary = |stat: &Stat| (kind(stat), stat.st_size, stat.st_mode & Mode::XUSR.bits());
        if stamp(lower).changed < self.started || summary(lower) != summary(upper) {
            return Ok(false);
        }
        match kind(lower) {
            FileType::Symlink => Ok(self.lower.read_link(path)? == self.upper.read_link(path)?),
            FileType::RegularFile => {
                let Ok(lower) = self.lower.open_to_read(path) else { return Ok(false) };
                have_same_content(lower, self.upper.open_to_read(path)?).map_err(errno)
            }
            _ => Ok(false),
        }
    }

    /// Copies one of the volume's entries to the upper layer, where it appears whole or not at all.
    fn copy(&self, path: &Path, lower: &Stat, with_content: bool) -> Result<()> {
        let draft = Path::new(if kind(lower).is_dir() { "folder" } else { "file" });
        let target = if kind(lower).is_symlink() { self.lower.read_link(path)? } else { Vec::new() };
        let owner = (lower.st_uid, lower.st_gid);
        let new = New { mode: lower.st_mode, owner, device: lower.st_rdev, link_target: &target };
        let folder = self.upper.stat(parent(path))?.ok_or(Errno::NOENT)?;
        let copy = || {
            // The mode may not allow writing, but the agent is root.
            make(&self.work, draft, &new)?;
            if with_content && kind(lower).is_file() {
                let mut copy = self.work.open(draft, OFlags::WRONLY)?;
                io::copy(&mut self.lower.open_to_read(path)?, &mut copy).map_err(errno)?;
            }
            set_times(&self.work, draft, lower)?;
            fs::renameat(&self.work, draft, &self.upper, path)
        };
        if let Err(errno) = copy() {
            let flags = if kind(lower).is_dir() { AtFlags::REMOVEDIR } else { AtFlags::empty() };
            if_present(fs::unlinkat(&self.work, draft, flags))?;
            return Err(errno);
        }
        // To the guest, the folder holds the same names as before.
        let host = self.lower.stat(parent(path))?.filter(|host| stamp(host).changed > stamp(&folder).changed);
        set_times(&self.upper, parent(path), &host.unwrap_or(folder))
    }
}

fn set_times(tree: &Tree, path: &Path, like: &Stat) -> Result<()> {
    let times = Timestamps {
        last_access: Timespec { tv_sec: like.st_atime, tv_nsec: like.st_atime_nsec as i64 },
        last_modification: Timespec { tv_sec: like.st_mtime, tv_nsec: like.st_mtime_nsec as i64 },
    };
    fs::utimensat(tree, or_dot(path), &times, AtFlags::SYMLINK_NOFOLLOW)
}

fn have_same_content(first: File, second: File) -> io::Result<bool> {
    let next = |file: &File| {
        let mut chunk = Vec::with_capacity(CHUNK);
        file.take(CHUNK as u64).read_to_end(&mut chunk).map(|_| chunk)
    };
    loop {
        let chunk = next(&first)?;
        if chunk != next(&second)? {
            return Ok(false);
        }
        if chunk.is_empty() {
            return Ok(true);
        }
    }
}
