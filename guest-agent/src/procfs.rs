//! Finds the files that processes have open. Errors are ignored, since a process can exit meanwhile.

use std::fs;
use std::path::{Path, PathBuf};

use rustix::fs::{AtFlags, CWD, Statx, StatxFlags, statx};

use crate::mounts::Device;

/// Each process's folder in `/proc`.
pub fn processes() -> impl Iterator<Item = PathBuf> {
    let is_process = |path: &PathBuf| {
        path.file_name().is_some_and(|name| name.as_encoded_bytes().iter().all(u8::is_ascii_digit))
    };
    entries(Path::new("/proc")).filter(is_process)
}

/// The link for each descriptor of each process.
pub fn descriptors() -> impl Iterator<Item = PathBuf> {
    processes().flat_map(|process| entries(&process.join("fd")))
}

/// The type and inode of the file that `link` leads to, if that is on `device`. This asks no file system's server,
/// which could be the caller or a frozen command.
pub fn stat_on(device: Device, link: &Path) -> Option<Statx> {
    let stat = statx(CWD, link, AtFlags::STATX_DONT_SYNC, StatxFlags::TYPE | StatxFlags::INO).ok()?;
    ((stat.stx_dev_major, stat.stx_dev_minor) == device).then_some(stat)
}

fn entries(folder: &Path) -> impl Iterator<Item = PathBuf> + use<> {
    fs::read_dir(folder).into_iter().flatten().flatten().map(|entry| entry.path())
}
