//! Keeps inotify's watches in step with a tree of folders, and turns their events into changes.

use std::collections::{HashMap, HashSet};
use std::ffi::OsStr;
use std::mem::{self, MaybeUninit};
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::{fs, io};

use rustix::fs::inotify::{self, CreateFlags, ReadFlags, WatchFlags};
use rustix::io::{Errno, ioctl_fionread};
use thawbox_guest_protocol::files::{ChangeKind, MAX_CHANGES, Watch};

use crate::failure::invalid;
use crate::files::folders::if_visible;
use crate::volumes::is_copy_on_write;

/// The most bytes in the names of the changes that wait, and also in those of the watched folders.
const MAX_NAME_BYTES: usize = 4 << 20;
const MAX_FOLDERS: usize = 65_536;
/// The type of virtio-fs too.
const FUSE_MAGIC: i64 = 0x6573_5546;
const EVENTS: WatchFlags = WatchFlags::CREATE
    .union(WatchFlags::MODIFY)
    .union(WatchFlags::ATTRIB)
    .union(WatchFlags::DELETE)
    .union(WatchFlags::MOVE)
    .union(WatchFlags::ONLYDIR)
    .union(WatchFlags::EXCL_UNLINK);
const KINDS: [(ReadFlags, ChangeKind); 5] = [
    (ReadFlags::CREATE.union(ReadFlags::MOVED_TO), ChangeKind::Create),
    (ReadFlags::MODIFY, ChangeKind::Write),
    (ReadFlags::DELETE.union(ReadFlags::DELETE_SELF), ChangeKind::Remove),
    (ReadFlags::MOVED_FROM.union(ReadFlags::MOVE_SELF), ChangeKind::Rename),
    (ReadFlags::ATTRIB, ChangeKind::Chmod),
];

/// A watched folder. Names are relative to it, and its own is empty.
pub struct Tree {
    inotify: OwnedFd,
    root: PathBuf,
    watch: Watch,
    /// The name of the folder that each watch is on.
    folders: HashMap<i32, PathBuf>,
    folder_bytes: usize,
    /// The watches on folders that were moved away, and may turn up under another name.
    moved_away: HashSet<i32>,
    /// What was found in new folders. Events about its creation may still be in the kernel's queue.
    found: HashSet<PathBuf>,
    changes: Vec<(PathBuf, ChangeKind)>,
    change_bytes: usize,
}

impl Tree {
    pub fn watch(root: &Path, watch: Watch) -> io::Result<Self> {
        let inotify = inotify::init(CreateFlags::CLOEXEC | CreateFlags::NONBLOCK)?;
        let id =
            inotify::add_watch(&inotify, root, EVENTS | WatchFlags::DELETE_SELF | WatchFlags::MOVE_SELF)?;
        if !watch.allow_remote && is_remote(root) {
            return Err(invalid("it is on a network file system, where changes from outside are not seen"));
        }
        let mut tree = Self {
            inotify,
            root: root.to_owned(),
            watch,
            folders: HashMap::from([(id, PathBuf::new())]),
            folder_bytes: 0,
            moved_away: HashSet::new(),
            found: HashSet::new(),
            changes: Vec::new(),
            change_bytes: 0,
        };
        if watch.recursive {
            tree.scan(PathBuf::new(), false, false)?;
        }
        Ok(tree)
    }

    pub fn path_of(&self, name: &Path) -> PathBuf {
        self.root.iter().chain(name).collect()
    }

    pub fn has_changes(&self) -> bool {
        !self.changes.is_empty()
    }

    pub fn take_changes(&mut self) -> Vec<(PathBuf, ChangeKind)> {
        self.change_bytes = 0;
        mem::take(&mut self.changes)
    }

    /// Reads the events that are queued now. Later ones wait, so that a busy folder cannot hold up an answer.
    pub fn read_events(&mut self) -> io::Result<()> {
        let queued = ioctl_fionread(&self.inotify)? as usize;
        if queued == 0 {
            return Ok(());
        }
        // The reader may skip a few bytes to align the buffer.
        let mut buffer = vec![MaybeUninit::uninit(); queued + align_of::<u64>()];
        let mut reader = inotify::Reader::new(self.inotify.try_clone()?, &mut buffer);
        loop {
            let event = reader.next()?;
            let name = event.file_name().map(|name| OsStr::from_bytes(name.to_bytes()));
            self.handle(event.wd(), event.events(), name)?;
            if reader.is_buffer_empty() {
                break;
            }
        }
        if ioctl_fionread(&self.inotify)? == 0 || self.found.len() > MAX_CHANGES {
            self.found = HashSet::new();
            for id in mem::take(&mut self.moved_away) {
                self.forget(id);
            }
        }
        Ok(())
    }

    fn handle(&mut self, id: i32, flags: ReadFlags, entry: Option<&OsStr>) -> io::Result<()> {
        if flags.contains(ReadFlags::QUEUE_OVERFLOW) {
            return Err(overflow());
        }
        // If a departed folder that has changed turns up again, it has to count as new.
        if flags.contains(ReadFlags::IGNORED) || (entry.is_some() && self.moved_away.remove(&id)) {
            self.forget(id);
        }
        let kind = KINDS.iter().find(|(any, _)| flags.intersects(*any)).map(|(_, kind)| *kind);
        let (Some(folder), Some(kind)) = (self.folders.get(&id), kind) else { return Ok(()) };
        let name = match entry {
            Some(entry) => folder.join(entry),
            None if folder.as_os_str().is_empty() => return self.note(PathBuf::new(), kind),
            // Its parent reports what happens to an inner folder.
            None => return Ok(()),
        };
        let is_watchable = self.watch.recursive && flags.contains(ReadFlags::ISDIR);
        let was_found = !matches!(kind, ChangeKind::Write | ChangeKind::Chmod) && self.found.remove(&name);
        if !(was_found && kind == ChangeKind::Create) {
            self.note(name.clone(), kind)?;
        }
        if is_watchable && kind == ChangeKind::Rename {
            let inside = self.folders.iter().filter(|(_, folder)| folder.starts_with(&name));
            self.moved_away.extend(inside.map(|(id, _)| *id));
        }
        if is_watchable
            && kind == ChangeKind::Create
            && let Some(is_new) = self.watch_subfolder(&name)?
        {
            self.scan(name, is_new, true)?;
        }
        Ok(())
    }

    /// Watches the folders below `top`, which is watched. With `reports`, what is in new ones counts as created.
    fn scan(&mut self, top: PathBuf, is_new: bool, reports: bool) -> io::Result<()> {
        let mut pending = vec![(top, is_new)];
        while let Some((folder, is_new)) = pending.pop() {
            for entry in if_visible(fs::read_dir(self.path_of(&folder)))?.into_iter().flatten() {
                let Some(entry) = if_visible(entry)? else { break };
                let name = folder.join(entry.file_name());
                if reports && is_new {
                    self.found.insert(name.clone());
                    self.note(name.clone(), ChangeKind::Create)?;
                    if entry.metadata().is_ok_and(|metadata| metadata.is_file() && metadata.len() > 0) {
                        self.note(name.clone(), ChangeKind::Write)?;
                    }
                }
                if entry.file_type().is_ok_and(|kind| kind.is_dir())
                    && let Some(is_new) = self.watch_subfolder(&name)?
                {
                    pending.push((name, is_new));
                }
            }
        }
        Ok(())
    }

    /// Watches an inner folder if it can be, and says whether it is new or has only been renamed.
    fn watch_subfolder(&mut self, name: &Path) -> io::Result<Option<bool>> {
        let path = self.path_of(name);
        if !self.watch.allow_remote && is_remote(&path) {
            return Ok(None);
        }
        let flags = EVENTS | WatchFlags::DONT_FOLLOW | WatchFlags::MASK_ADD;
        let added = inotify::add_watch(&self.inotify, &path, flags).map_err(|error| match error {
            Errno::NOSPC => io::Error::other("the user has too many watches"),
            error => error.into(),
        });
        let Some(id) = if_visible(added)? else { return Ok(None) };
        let old_name = self.folders.insert(id, name.to_owned());
        self.moved_away.remove(&id);
        self.folder_bytes += name.as_os_str().len();
        self.folder_bytes -= old_name.as_ref().map_or(0, |name| name.as_os_str().len());
        if self.folders.len() > MAX_FOLDERS || self.folder_bytes > MAX_NAME_BYTES {
            return Err(invalid("it holds too many folders; watch a part of it"));
        }
        Ok(Some(old_name.is_none()))
    }

    fn forget(&mut self, id: i32) {
        if let Some(name) = self.folders.remove(&id) {
            self.folder_bytes -= name.as_os_str().len();
            // The kernel has already dropped the watch on a folder that is gone.
            let _ = inotify::remove_watch(&self.inotify, id);
        }
    }

    fn note(&mut self, name: PathBuf, kind: ChangeKind) -> io::Result<()> {
        let change = (name, kind);
        // As in the kernel's queue, a run of writes to one file counts once.
        if self.changes.last() == Some(&change) {
            return Ok(());
        }
        self.change_bytes += change.0.as_os_str().len();
        if self.changes.len() == MAX_CHANGES || self.change_bytes > MAX_NAME_BYTES {
            return Err(overflow());
        }
        self.changes.push(change);
        Ok(())
    }
}

impl AsFd for Tree {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.inotify.as_fd()
    }
}

fn is_remote(path: &Path) -> bool {
    rustix::fs::statfs(path).is_ok_and(|system| system.f_type == FUSE_MAGIC) && !is_copy_on_write(path)
}

fn overflow() -> io::Error {
    io::Error::other("changes were lost, because too many happened before they were fetched")
}
