//! What the volume had at each path that the guest has changed or removed. An original also hides the volume's file.
//!
//! | At the path in this tree | The original |
//! |---|---|
//! | a regular file | is kept in it. With the sticky bit, it is a link's target |
//! | a link to `SIZE MTIME CTIME` | had that stamp. So short a link takes no block of the disk |
//! | any other link | is unknown |
//! | a folder with the sticky bit | was a folder, which the guest has removed |

use std::fs::File;
use std::io::{self, Read};
use std::path::{Path, PathBuf};

use rustix::fs::{self, AtFlags, FileType, Mode, OFlags, Stat};
use rustix::io::Errno;
use thawbox_guest_protocol::volumes::Stamp;

use super::tree::{Tree, if_present, kind, parent, stamp};
use crate::fuse::{Result, errno};

const UNKNOWN: &str = "unknown";

pub struct Originals(pub Tree);

/// A file or link, as the guest has it or as it was.
pub enum Version {
    Absent,
    File(File),
    Link(Vec<u8>),
    Stamp(Stamp),
    Unknown,
}

impl Originals {
    /// Whether the guest has replaced or removed what the volume has at `path`.
    pub fn hides(&self, path: &Path) -> Result<bool> {
        match self.0.open(path, OFlags::PATH).and_then(fs::fstat) {
            Ok(stat) => Ok(!kind(&stat).is_dir() || is_sticky(&stat)),
            Err(Errno::NOENT) => Ok(false),
            Err(Errno::NOTDIR | Errno::LOOP) => Ok(true),
            Err(errno) => Err(errno),
        }
    }

    /// Whether there was a file or link at or above `path`. Nothing that the volume has below one is shown.
    pub fn is_under_file(&self, path: &Path) -> Result<bool> {
        match self.0.open(path, OFlags::PATH | OFlags::DIRECTORY) {
            Ok(_) | Err(Errno::NOENT) => Ok(false),
            Err(Errno::NOTDIR | Errno::LOOP) => Ok(true),
            Err(errno) => Err(errno),
        }
    }

    pub fn get(&self, path: &Path) -> Result<Version> {
        let Some(stat) = self.0.stat(path)? else { return Ok(Version::Absent) };
        Ok(match kind(&stat) {
            FileType::RegularFile if is_sticky(&stat) => {
                let mut target = Vec::new();
                self.0.open_to_read(path)?.read_to_end(&mut target).map_err(errno)?;
                Version::Link(target)
            }
            FileType::RegularFile => Version::File(self.0.open_to_read(path)?),
            FileType::Symlink => {
                parse_stamp(&self.0.read_link(path)?).map_or(Version::Unknown, Version::Stamp)
            }
            _ => Version::Absent,
        })
    }

    /// Keeps a copy of the file or link at `path` in `source`. If that fails, its stamp has to do.
    pub fn keep(&self, path: &Path, source: &Tree, stat: &Stat) -> Result<()> {
        let copy = || {
            self.make_room(path)?;
            let mut copy = self.0.open(path, OFlags::WRONLY | OFlags::CREATE | OFlags::EXCL)?;
            if kind(stat).is_symlink() {
                io::copy(&mut source.read_link(path)?.as_slice(), &mut copy).map_err(errno)?;
                return fs::fchmod(copy, Mode::RUSR | Mode::SVTX);
            }
            io::copy(&mut source.open_to_read(path)?, &mut copy).map_err(errno)?;
            fs::fchmod(copy, Mode::RUSR | (Mode::from_raw_mode(stat.st_mode) & Mode::XUSR))
        };
        copy().or_else(|_| self.note(path, Some(stamp(stat))))
    }

    /// Records only a stamp, or that the original is unknown.
    pub fn note(&self, path: &Path, stamp: Option<Stamp>) -> Result<()> {
        let text = stamp.map(|Stamp { size, modified, changed }| format!("{size} {modified} {changed}"));
        self.make_room(path)?;
        fs::symlinkat(text.as_deref().unwrap_or(UNKNOWN), &self.0, path)
    }

    pub fn note_removed_folder(&self, path: &Path) -> Result<()> {
        self.make_folders(path)?;
        fs::chmodat(&self.0, path, Mode::RWXU | Mode::SVTX, AtFlags::empty())
    }

    /// Shows what the volume has at `path` again.
    pub fn forget(&self, path: &Path) -> Result<()> {
        match self.0.stat(path)?.map(|stat| kind(&stat)) {
            Some(FileType::Directory) => fs::chmodat(&self.0, path, Mode::RWXU, AtFlags::empty()),
            Some(_) => fs::unlinkat(&self.0, path, AtFlags::empty()),
            None => Ok(()),
        }
    }

    fn make_room(&self, path: &Path) -> Result<()> {
        self.make_folders(parent(path))?;
        // It is a whole tree if the host has put a file in the place of a folder.
        let mut pending = vec![path.to_owned()];
        while let Some(path) = pending.pop() {
            match fs::unlinkat(&self.0, &path, AtFlags::empty()) {
                Err(Errno::ISDIR) => {}
                result => {
                    if_present(result)?;
                    continue;
                }
            }
            let children = self.0.list(&path)?;
            if children.is_empty() {
                fs::unlinkat(&self.0, &path, AtFlags::REMOVEDIR)?;
            } else {
                pending.push(path.clone());
                pending.extend(children.iter().map(|child| path.join(&child.name)));
            }
        }
        Ok(())
    }

    fn make_folders(&self, path: &Path) -> Result<()> {
        if self.0.open(path, OFlags::PATH | OFlags::DIRECTORY).is_ok() {
            return Ok(());
        }
        let mut folder = PathBuf::new();
        for name in path {
            folder.push(name);
            match fs::mkdirat(&self.0, &folder, Mode::RWXU) {
                Ok(()) | Err(Errno::EXIST) => {}
                Err(errno) => return Err(errno),
            }
        }
        Ok(())
    }
}

fn is_sticky(stat: &Stat) -> bool {
    Mode::from_raw_mode(stat.st_mode).contains(Mode::SVTX)
}

fn parse_stamp(text: &[u8]) -> Option<Stamp> {
    let mut numbers = str::from_utf8(text).ok()?.split(' ').map(|number| number.parse::<i64>().ok());
    Some(Stamp { size: numbers.next()?? as u64, modified: numbers.next()??, changed: numbers.next()?? })
}
