//! Removes a tree that a guest has made, whatever its depth and its modes.
//!
//! `remove_dir_all` calls itself for each level, so a deep tree would overflow its stack. Here each folder is first
//! moved to the top of a folder that no guest can reach.

use std::ffi::OsStr;
use std::fs::File;
use std::io;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd};
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use rustix::fs::{self, AtFlags, Dir, Mode, OFlags};
use rustix::io::Errno;
use thawbox_api::id::random_hex;

/// A folder on the volumes' file system, with one in it for each removal that is under way.
#[derive(Clone)]
pub struct Trash(pub PathBuf);

impl Trash {
    /// Follows no link. A folder leaves its place in one step, and is emptied afterwards.
    pub fn remove(&self, parent: BorrowedFd, name: &OsStr) -> io::Result<()> {
        match fs::unlinkat(parent, name, AtFlags::empty()) {
            Err(Errno::ISDIR) => {}
            removed => return Ok(removed?),
        }
        let heap = self.0.join(random_hex(16).map_err(io::Error::other)?);
        std::fs::create_dir_all(&heap)?;
        let moved = move_folder(parent, name, &File::open(&heap)?);
        clear(&heap).and(moved)
    }

    /// What an earlier server was removing when it ended.
    pub fn leftovers(&self) -> Vec<PathBuf> {
        std::fs::read_dir(&self.0).into_iter().flatten().flatten().map(|entry| entry.path()).collect()
    }
}

/// Removes `heap`, and the folders that have been moved there.
pub fn clear(heap: &Path) -> io::Result<()> {
    let top = File::open(heap)?;
    while let Some(name) = std::fs::read_dir(heap)?.next().transpose()?.map(|entry| entry.file_name()) {
        let folder = match fs::openat(
            &top,
            &name,
            OFlags::DIRECTORY | OFlags::NOFOLLOW | OFlags::CLOEXEC,
            Mode::empty(),
        ) {
            // A guest has put a file in the folder's place, just as that was moved.
            Err(Errno::NOTDIR | Errno::LOOP) => {
                fs::unlinkat(&top, &name, AtFlags::empty())?;
                continue;
            }
            folder => folder?,
        };
        for entry in Dir::read_from(&folder)? {
            let entry = entry?;
            let child = OsStr::from_bytes(entry.file_name().to_bytes());
            match fs::unlinkat(&folder, child, AtFlags::empty()) {
                _ if child == "." || child == ".." => {}
                Err(Errno::ISDIR) => move_folder(folder.as_fd(), child, &top)?,
                removed => removed?,
            }
        }
        fs::unlinkat(&top, &name, AtFlags::REMOVEDIR)?;
    }
    std::fs::remove_dir(heap)
}

/// Its new name is its inode's number.
fn move_folder(parent: BorrowedFd, name: &OsStr, heap: &File) -> io::Result<()> {
    let flags = OFlags::PATH | OFlags::DIRECTORY | OFlags::NOFOLLOW | OFlags::CLOEXEC;
    let folder = fs::openat(parent, name, flags, Mode::empty())?;
    fs::chmod(proc_path(folder.as_fd()), Mode::RWXU)?;
    Ok(fs::renameat(parent, name, heap, fs::fstat(&folder)?.st_ino.to_string())?)
}

/// A path that leads to `file`, and to nothing else, whatever is renamed meanwhile.
pub fn proc_path(file: BorrowedFd) -> String {
    format!("/proc/self/fd/{}", file.as_raw_fd())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_very_deep_tree_goes_and_what_its_links_lead_to_stays() {
        let home = tempfile::tempdir().unwrap();
        std::fs::create_dir_all(home.path().join("outside/kept")).unwrap();
        let top = File::open(home.path()).unwrap();
        let mut folder = top.as_fd().try_clone_to_owned().unwrap();
        for _ in 0..20_000 {
            fs::mkdirat(&folder, "d", Mode::RWXU).unwrap();
            folder = fs::openat(&folder, "d", OFlags::DIRECTORY, Mode::empty()).unwrap();
        }
        fs::symlinkat(home.path().join("outside"), &folder, "link").unwrap();
        fs::fchmod(&folder, Mode::empty()).unwrap();
        drop(folder);

        let trash = Trash(home.path().join("trash"));
        trash.remove(top.as_fd(), "d".as_ref()).unwrap();
        assert!(!home.path().join("d").exists() && trash.leftovers().is_empty());
        assert!(home.path().join("outside/kept").exists());
    }
}
