//! Where thawbox keeps its files.

use std::env;
use std::fs::{self, DirBuilder, Permissions};
use std::os::unix::fs::{DirBuilderExt, MetadataExt, PermissionsExt};
use std::path::{self, Path, PathBuf};

use crate::{Error, IoContext};

/// The folder for users' data: `THAWBOX_HOME`, or `thawbox` in the XDG data folder.
pub fn home_folder() -> Result<PathBuf, Error> {
    match env::var_os("THAWBOX_HOME").filter(|value| !value.is_empty()) {
        Some(folder) => path::absolute(&folder).io_context("locate", &folder),
        None => xdg_folder("XDG_DATA_HOME", ".local/share"),
    }
}

/// The folder for what can be rebuilt: `thawbox` in the XDG cache folder.
pub fn cache_folder() -> Result<PathBuf, Error> {
    xdg_folder("XDG_CACHE_HOME", ".cache")
}

/// This user's folder in shared memory, which a reboot empties. It is created if need be.
pub fn shared_memory_folder() -> Result<PathBuf, Error> {
    let folder = PathBuf::from(format!("/dev/shm/thawbox-{}", rustix::process::geteuid().as_raw()));
    // Anyone can create names here, so a link is not followed.
    if folder.is_symlink() {
        return Err(Error::NotOurs(folder));
    }
    create_private(&folder)?;
    Ok(folder)
}

fn xdg_folder(variable: &'static str, under_home: &str) -> Result<PathBuf, Error> {
    // The XDG specification says to ignore a relative path.
    let absolute = |name| env::var_os(name).map(PathBuf::from).filter(|path| path.is_absolute());
    let base = absolute(variable).or_else(|| Some(absolute("HOME")?.join(under_home)));
    Ok(base.ok_or(Error::NoFolder(variable))?.join("thawbox"))
}

/// Makes sure that `folder` exists, belongs to this user and has mode 0700.
pub fn create_private(folder: &Path) -> Result<(), Error> {
    let metadata = fs::metadata(folder)
        .or_else(|_| {
            DirBuilder::new().recursive(true).mode(0o700).create(folder).and_then(|()| fs::metadata(folder))
        })
        .io_context("create", folder)?;
    if !metadata.is_dir() || metadata.uid() != rustix::process::geteuid().as_raw() {
        return Err(Error::NotOurs(folder.to_owned()));
    }
    if metadata.mode() & 0o077 != 0 {
        fs::set_permissions(folder, Permissions::from_mode(0o700)).io_context("restrict", folder)?;
    }
    Ok(())
}
