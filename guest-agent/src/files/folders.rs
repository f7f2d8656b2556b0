//! Lists, creates and removes folders. Nothing here recurses: process 1 must not run out of stack.

use std::ffi::{CString, OsString};
use std::fs::{self, DirBuilder};
use std::io::{self, ErrorKind};
use std::os::fd::BorrowedFd;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::DirBuilderExt;
use std::path::Path;

use rustix::fs::{AtFlags, CWD, Dir, Mode, OFlags, openat, unlinkat};
use rustix::io::Errno;
use thawbox_guest_protocol::files::{Info, MAX_ENTRIES};

use super::info::describe_known;
use super::paths::is_missing;
use crate::accounts::Names;
use crate::failure::invalid;

/// How deep a removal goes. Each level holds a descriptor and a buffer.
const MAX_DEPTH: usize = 2048;

/// Passes the entries to `send`, sorted by name, with each folder directly followed by its contents.
pub fn list(
    root: &Path,
    depth: u32,
    names: &Names,
    mut send: impl FnMut(Box<Info>) -> io::Result<()>,
) -> io::Result<()> {
    let mut room = MAX_ENTRIES;
    let mut levels = vec![(root.to_owned(), sorted_names(root, &mut room)?.into_iter())];
    while let Some((folder, rest)) = levels.last_mut().filter(|_| depth > 0) {
        let Some(path) = rest.next().map(|name| folder.join(name)) else {
            levels.pop();
            continue;
        };
        let Some(metadata) = if_visible(fs::symlink_metadata(&path))? else { continue };
        send(describe_known(&path, &metadata, names))?;
        if metadata.is_dir() && levels.len() < depth as usize {
            let contents = if_visible(sorted_names(&path, &mut room))?;
            levels.push((path, contents.unwrap_or_default().into_iter()));
        }
    }
    Ok(())
}

fn sorted_names(folder: &Path, room: &mut usize) -> io::Result<Vec<OsString>> {
    let mut names = Vec::new();
    for entry in fs::read_dir(folder)? {
        let too_many = || invalid(format!("it has more than {MAX_ENTRIES} entries at that depth"));
        *room = room.checked_sub(1).ok_or_else(too_many)?;
        names.push(entry?.file_name());
    }
    names.sort_unstable();
    Ok(names)
}

/// Passes over what has gone in the meantime, and what the user may not see.
pub fn if_visible<T>(result: io::Result<T>) -> io::Result<Option<T>> {
    match result {
        Err(error) if is_missing(&error) || error.kind() == ErrorKind::PermissionDenied => Ok(None),
        result => result.map(Some),
    }
}

pub fn create(path: &Path) -> io::Result<()> {
    create_parents(path)?;
    match DirBuilder::new().mode(0o755).create(path) {
        Err(error) if error.kind() == ErrorKind::AlreadyExists && !path.is_dir() => Err(Errno::NOTDIR.into()),
        created => created,
    }
}

pub fn create_parents(path: &Path) -> io::Result<()> {
    let missing: Vec<_> = path.ancestors().skip(1).take_while(|folder| !folder.is_dir()).collect();
    missing.into_iter().rev().try_for_each(|folder| match DirBuilder::new().mode(0o755).create(folder) {
        // Somebody else may be creating the same parents.
        Err(_) if folder.is_dir() => Ok(()),
        Err(error) if error.kind() == ErrorKind::AlreadyExists => Err(Errno::NOTDIR.into()),
        created => created,
    })
}

/// Removes whatever is at `path`, and follows no link on the way down.
pub fn remove(path: &Path) -> io::Result<()> {
    let mut levels: Vec<(Dir, CString)> = Vec::new();
    let mut next = Some(CString::new(path.as_os_str().as_bytes())?);
    loop {
        if let Some(name) = next.take() {
            let opened = remove_or_open(innermost(&levels)?, &name)?;
            levels.extend(opened.map(|folder| (folder, name)));
            if levels.len() > MAX_DEPTH {
                return Err(invalid(format!("it has more than {MAX_DEPTH} levels")));
            }
        }
        let Some((folder, _)) = levels.last_mut() else { return Ok(()) };
        if let Some(entry) = folder.read().transpose()? {
            next = Some(entry.file_name().to_owned()).filter(|name| !matches!(name.to_bytes(), b"." | b".."));
        } else if let Some((_, name)) = levels.pop() {
            match unlinkat(innermost(&levels)?, &name, AtFlags::REMOVEDIR) {
                Ok(()) | Err(Errno::NOENT) => {}
                Err(error) => return Err(error.into()),
            }
        }
    }
}

fn innermost(levels: &[(Dir, CString)]) -> rustix::io::Result<BorrowedFd<'_>> {
    levels.last().map_or(Ok(CWD), |(folder, _)| folder.fd())
}

/// Opens `name` if it is a folder, which has to be emptied first, and otherwise removes it.
fn remove_or_open(parent: BorrowedFd, name: &CString) -> rustix::io::Result<Option<Dir>> {
    match openat(parent, name, OFlags::DIRECTORY | OFlags::NOFOLLOW | OFlags::CLOEXEC, Mode::empty()) {
        Ok(folder) => Dir::new(folder).map(Some),
        Err(Errno::NOENT) => Ok(None),
        Err(Errno::NOTDIR | Errno::LOOP) => match unlinkat(parent, name, AtFlags::empty()) {
            Ok(()) | Err(Errno::NOENT | Errno::NOTDIR) => Ok(None),
            Err(error) => Err(error),
        },
        // An empty folder can be removed without being read.
        Err(error) => unlinkat(parent, name, AtFlags::REMOVEDIR).map(|()| None).map_err(|_| error),
    }
}
