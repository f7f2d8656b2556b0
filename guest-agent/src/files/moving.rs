//! Moves a file or a tree, across mounts if need be.

use std::fs::{self, DirBuilder, Metadata, OpenOptions, Permissions, ReadDir};
use std::io::{self, ErrorKind};
use std::os::unix::fs::{DirBuilderExt, MetadataExt, OpenOptionsExt, PermissionsExt, lchown, symlink};
use std::path::{Path, PathBuf};

use rustix::fs::{AtFlags, CWD, Timespec, Timestamps, utimensat};
use rustix::io::Errno;
use rustix::rand::{GetRandomFlags, getrandom};

use super::paths::open_regular;
use super::{folders, labels};
use crate::failure::{Context, invalid};
use crate::sys::files::close;

const INTO_ITSELF: &str = "a folder cannot be moved into itself";

pub fn rename(from: &Path, to: &Path) -> io::Result<()> {
    // What cannot work leaves no new parents behind.
    if fs::symlink_metadata(from)?.is_dir() && to != from && to.starts_with(from) {
        return Err(invalid(INTO_ITSELF));
    }
    folders::create_parents(to)?;
    match fs::rename(from, to) {
        Err(error) if error.kind() == ErrorKind::CrossesDevices => move_by_copying(from, to),
        renamed => renamed,
    }
}

/// Neither `from` nor what is at `to` is touched until the copy is whole.
pub fn move_by_copying(from: &Path, to: &Path) -> io::Result<()> {
    let source = fs::symlink_metadata(from)?;
    let copy_path = match fs::symlink_metadata(to) {
        // Two mounts can show one file, and removing the source would then remove the copy.
        Ok(existing) if identity(&existing) == identity(&source) => return Err(invalid("they are the same")),
        Ok(existing) if existing.is_dir() != source.is_dir() => {
            return Err(if existing.is_dir() { Errno::ISDIR } else { Errno::NOTDIR }.into());
        }
        Ok(existing) if existing.is_dir() && fs::read_dir(to)?.next().is_some() => {
            return Err(Errno::NOTEMPTY.into());
        }
        Ok(_) => temporary_sibling(to)?,
        // A rename on an S3 mount would be a second copy.
        Err(_) => to.to_owned(),
    };
    let mut copy = TreeCopy::default();
    let copied = copy
        .run(from, &copy_path)
        .and_then(|()| if copy_path == to { Ok(()) } else { fs::rename(&copy_path, to) });
    if copied.is_err() && copy.has_begun {
        let _ = folders::remove(&copy_path);
    }
    copied?;
    folders::remove(from).cannot("remove the original after copying it")
}

fn temporary_sibling(path: &Path) -> io::Result<PathBuf> {
    let mut random = [0; 8];
    getrandom(&mut random, GetRandomFlags::empty())?;
    Ok(path.with_file_name(format!(".thawbox-{:016x}", u64::from_le_bytes(random))))
}

fn identity(metadata: &Metadata) -> (u64, u64) {
    (metadata.dev(), metadata.ino())
}

#[derive(Default)]
struct TreeCopy {
    /// Whether what is at the destination is this copy's own.
    has_begun: bool,
    /// The identity of the copy's outermost folder.
    root: Option<(u64, u64)>,
    /// The folders under way: what is left of each, its metadata, and where it goes.
    levels: Vec<(ReadDir, Metadata, PathBuf)>,
}

impl TreeCopy {
    fn run(&mut self, from: &Path, to: &Path) -> io::Result<()> {
        self.add(from, to)?;
        while let Some((rest, metadata, folder)) = self.levels.last_mut() {
            if let Some(entry) = rest.next().transpose()? {
                let from = entry.path();
                let to = folder.join(entry.file_name());
                self.add(&from, &to).cannot(format_args!("copy {}", from.display()))?;
            } else {
                copy_metadata(folder, metadata);
                self.levels.pop();
            }
        }
        Ok(())
    }

    fn add(&mut self, from: &Path, to: &Path) -> io::Result<()> {
        let metadata = fs::symlink_metadata(from)?;
        if metadata.is_dir() {
            if self.root == Some(identity(&metadata)) {
                return Err(invalid(INTO_ITSELF));
            }
            DirBuilder::new().mode(0o700).create(to)?;
            self.has_begun = true;
            if self.root.is_none() {
                self.root = Some(identity(&fs::metadata(to)?));
            }
            self.levels.push((fs::read_dir(from)?, metadata, to.to_owned()));
            return Ok(());
        }
        if metadata.is_symlink() {
            symlink(fs::read_link(from)?, to)?;
            self.has_begun = true;
        } else {
            let (mut original, _) = open_regular(from, OpenOptions::new().read(true))?;
            let mut copy = OpenOptions::new().write(true).create_new(true).mode(0o600).open(to)?;
            self.has_begun = true;
            io::copy(&mut original, &mut copy)?;
            let _ = labels::replace(&copy, &labels::read(from));
            close(copy)?;
        }
        copy_metadata(to, &metadata);
        Ok(())
    }
}

/// Keeps the owner, the mode and the times, as far as the user and the file system can.
fn copy_metadata(copy: &Path, original: &Metadata) {
    let has_same_owner = lchown(copy, Some(original.uid()), Some(original.gid())).is_ok();
    if !original.is_symlink() {
        let kept = if has_same_owner { 0o7777 } else { 0o1777 };
        let _ = fs::set_permissions(copy, Permissions::from_mode(original.mode() & kept));
    }
    let times = Timestamps {
        last_access: Timespec { tv_sec: original.atime(), tv_nsec: original.atime_nsec() },
        last_modification: Timespec { tv_sec: original.mtime(), tv_nsec: original.mtime_nsec() },
    };
    let _ = utimensat(CWD, copy, &times, AtFlags::SYMLINK_NOFOLLOW);
}
