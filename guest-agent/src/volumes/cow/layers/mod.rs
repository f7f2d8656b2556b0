//! The merged tree, by path: the guest's files in the upper layer, over the volume's files that have no original.

mod copy_up;

use std::collections::{BTreeMap, HashMap, HashSet};
use std::io;
use std::os::fd::{BorrowedFd, OwnedFd};
use std::path::{Path, PathBuf};
use std::time::{Instant, SystemTime};

pub use copy_up::Intent;
use rustix::fs::{self, AtFlags, FileType, Gid, Mode, RenameFlags, Stat, Uid};
use rustix::io::Errno;
use thawbox_guest_protocol::volumes::Stamp;
use thawbox_protocol::virtiofs::CACHE_TIMEOUT;

use super::originals::{Originals, Version};
use super::tree::{Entry, Tree, kind, parent, stamp};
use crate::fuse::Result;
use crate::mounts::open_or_create_folder;

pub struct Layers {
    pub lower: Tree,
    pub upper: Tree,
    pub originals: Originals,
    /// Holds a copy until it is whole.
    work: Tree,
    /// When the volume was first mounted, as [`Stamp::changed`].
    started: i64,
    /// For files that the host has changed since then, the version that the guest read last.
    read: HashMap<PathBuf, Stamp>,
    /// Files that were copied up with a change of the host's that the guest has not read yet.
    unread: HashSet<PathBuf>,
    /// Upper files that only cache this version of the volume's, and so are dropped when that changes.
    pub disposable: HashMap<PathBuf, Stamp>,
    /// The bytes that have been spent on copies of removed files.
    kept_bytes: u64,
    /// The folder that was last found only in the upper layer, and when. Filling it then needs no trips to the host.
    upper_only: Option<(PathBuf, Instant)>,
}

/// What is at a path.
#[derive(Clone, Copy)]
pub struct Found {
    pub stat: Stat,
    pub is_upper: bool,
}

/// A file, folder or link to make.
pub struct New<'a> {
    /// Its type and permissions.
    pub mode: u32,
    pub owner: (u32, u32),
    pub device: u64,
    pub link_target: &'a [u8],
}

impl Layers {
    pub fn open(disk_folder: BorrowedFd, volume: OwnedFd, started: SystemTime) -> io::Result<Self> {
        let open_tree = |name| open_or_create_folder(disk_folder, name).map(Tree);
        Ok(Self {
            lower: Tree(volume),
            upper: open_tree("upper")?,
            originals: Originals(open_tree("originals")?),
            work: open_tree("work")?,
            started: started.duration_since(SystemTime::UNIX_EPOCH).unwrap_or_default().as_nanos() as i64,
            read: HashMap::new(),
            unread: HashSet::new(),
            disposable: HashMap::new(),
            kept_bytes: 0,
            upper_only: None,
        })
    }

    pub fn tree(&self, found: &Found) -> &Tree {
        if found.is_upper { &self.upper } else { &self.lower }
    }

    /// The caller has found the folders above `path`.
    pub fn find(&mut self, path: &Path) -> Result<Option<Found>> {
        self.drop_if_outdated(path)?;
        let is_upper_only = (self.upper_only.as_ref())
            .is_some_and(|(folder, time)| path.starts_with(folder) && time.elapsed() < CACHE_TIMEOUT);
        let Some(mut stat) = self.upper.stat(path)? else {
            let stat =
                if is_upper_only || self.originals.hides(path)? { None } else { self.lower.stat(path)? };
            return Ok(stat.map(|stat| Found { stat, is_upper: false }));
        };
        if kind(&stat).is_dir() && !is_upper_only {
            match self.lower.stat(path) {
                Ok(None) => self.upper_only = Some((path.into(), Instant::now())),
                Ok(Some(lower)) => {
                    stat.st_nlink = 1;
                    // Programs that cache a listing watch the folder's mtime, which must show the host's changes too.
                    if stamp(&lower).changed > stamp(&stat).changed {
                        stat.st_mtime = lower.st_mtime;
                        stat.st_mtime_nsec = lower.st_mtime_nsec;
                    }
                }
                Err(_) => {}
            }
        }
        Ok(Some(Found { stat, is_upper: true }))
    }

    /// A folder's entries in order, and for each whether it is in the upper layer.
    pub fn list(&mut self, path: &Path) -> Result<Vec<(Entry, bool)>> {
        let mut entries = BTreeMap::new();
        if !self.originals.is_under_file(path)? {
            entries
                .extend(self.lower.list(path)?.into_iter().map(|entry| (entry.name.clone(), (entry, false))));
            // What is listed must be found.
            self.upper_only.take_if(|(folder, _)| !entries.is_empty() && path.starts_with(folder));
            for original in self.originals.0.list(path)? {
                if !original.kind.is_dir() || self.originals.hides(&path.join(&original.name))? {
                    entries.remove(&original.name);
                }
            }
        }
        entries.extend(self.upper.list(path)?.into_iter().map(|entry| (entry.name.clone(), (entry, true))));
        Ok(entries.into_values().collect())
    }

    /// Notes that the guest has read this version of one of the volume's files.
    pub fn note_read(&mut self, path: &Path, stat: &Stat) {
        if stamp(stat).changed >= self.started {
            self.read.insert(path.into(), stamp(stat));
        }
    }

    /// Notes that the guest has read its own copy of a file.
    pub fn note_copy_read(&mut self, path: &Path) {
        self.unread.remove(path);
    }

    /// The original at `path`, and what the guest has there.
    pub fn versions(&self, path: &Path) -> Result<[Version; 2]> {
        let current = match self.upper.stat(path)?.map(|stat| kind(&stat)) {
            Some(FileType::RegularFile) => Version::File(self.upper.open_to_read(path)?),
            Some(FileType::Symlink) => Version::Link(self.upper.read_link(path)?),
            _ => Version::Absent,
        };
        Ok([self.originals.get(path)?, current])
    }

    /// Makes something where the kernel has found nothing.
    pub fn make(&mut self, path: &Path, mut new: New) -> Result<()> {
        let folder = self.prepare_name(path)?;
        if Mode::from_raw_mode(folder.st_mode).contains(Mode::SGID) {
            new.owner.1 = folder.st_gid;
            if FileType::from_raw_mode(new.mode).is_dir() {
                new.mode |= Mode::SGID.bits();
            }
        }
        make(&self.upper, path, &new)
    }

    pub fn link(&mut self, from: &Path, to: &Path) -> Result<()> {
        self.copy_up(from, Intent::Edit)?;
        self.prepare_name(to)?;
        fs::linkat(&self.upper, from, &self.upper, to, AtFlags::empty())
    }

    pub fn remove(&mut self, path: &Path) -> Result<()> {
        let found = self.find(path)?.ok_or(Errno::NOENT)?;
        self.check_empty(path, &found)?;
        self.copy_up_folder(parent(path))?;
        self.record(path, Intent::Remove)?;
        self.disposable.remove(path);
        if !found.is_upper {
            return self.touch(parent(path));
        }
        let flags = if kind(&found.stat).is_dir() { AtFlags::REMOVEDIR } else { AtFlags::empty() };
        fs::unlinkat(&self.upper, path, flags)
    }

    pub fn rename(&mut self, from: &Path, to: &Path, flags: RenameFlags) -> Result<()> {
        let replaced = self.find(to)?;
        match replaced {
            Some(_) if flags.contains(RenameFlags::NOREPLACE) => return Err(Errno::EXIST),
            Some(_) if flags.contains(RenameFlags::EXCHANGE) => self.copy_up_tree(to)?,
            Some(found) => self.check_empty(to, &found)?,
            None => {}
        }
        self.copy_up_tree(from)?;
        self.copy_up_folder(parent(to))?;
        let was_hidden = self.originals.hides(to)?;
        self.record(to, Intent::Overwrite)?;
        let renamed = fs::renameat_with(&self.upper, from, &self.upper, to, flags);
        if renamed.is_ok() {
            self.disposable.retain(|path, _| !path.starts_with(from) && !path.starts_with(to));
        } else if !was_hidden {
            self.originals.forget(to)?;
        }
        renamed
    }

    /// Readies the upper layer for a new name, and describes the folder that will hold it.
    fn prepare_name(&mut self, path: &Path) -> Result<Stat> {
        if self.originals.hides(path)? {
            self.record(path, Intent::Overwrite)?;
        }
        self.copy_up_folder(parent(path))
    }

    fn check_empty(&mut self, path: &Path, found: &Found) -> Result<()> {
        if kind(&found.stat).is_dir() && !self.list(path)?.is_empty() { Err(Errno::NOTEMPTY) } else { Ok(()) }
    }

    fn touch(&self, folder: &Path) -> Result<()> {
        let now = fs::Timespec { tv_sec: 0, tv_nsec: fs::UTIME_NOW };
        let times = fs::Timestamps { last_access: now, last_modification: now };
        fs::utimensat(&self.upper, super::tree::or_dot(folder), &times, AtFlags::empty())
    }

    fn drop_if_outdated(&mut self, path: &Path) -> Result<()> {
        let Some(cached) = self.disposable.get(path) else { return Ok(()) };
        if self.lower.stat(path)?.is_some_and(|lower| stamp(&lower) != *cached) {
            self.originals.forget(path)?;
            fs::unlinkat(&self.upper, path, AtFlags::empty())?;
            self.disposable.remove(path);
        }
        Ok(())
    }
}

fn make(tree: &Tree, path: &Path, new: &New) -> Result<()> {
    let kind = FileType::from_raw_mode(new.mode);
    match kind {
        FileType::Directory => fs::mkdirat(tree, path, Mode::RWXU),
        FileType::Symlink => fs::symlinkat(new.link_target, tree, path),
        _ => fs::mknodat(tree, path, kind, Mode::RUSR | Mode::WUSR, new.device),
    }?;
    let uid = Uid::from_raw(new.owner.0);
    let gid = Gid::from_raw(new.owner.1);
    fs::chownat(tree, path, Some(uid), Some(gid), AtFlags::SYMLINK_NOFOLLOW)?;
    if kind.is_symlink() {
        return Ok(());
    }
    fs::chmodat(tree, path, Mode::from_raw_mode(new.mode), AtFlags::empty())
}
