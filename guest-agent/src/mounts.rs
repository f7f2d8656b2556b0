//! What mounting a share and mounting an S3 prefix have in common.

use std::fs::{self, File};
use std::io::{self, ErrorKind};
use std::os::fd::OwnedFd;
use std::path::Path;

use rustix::fs::chown;
use rustix::mount::{self, FsMountFlags, FsOpenFlags, MountAttrFlags, MountFlags};

use crate::accounts::Credentials;
use crate::failure::invalid;

/// The root of a new file system that is not attached anywhere yet. An option with no value is a flag.
pub fn new_file_system(kind: &str, options: &[(&str, &str)]) -> io::Result<OwnedFd> {
    let context = mount::fsopen(kind, FsOpenFlags::FSOPEN_CLOEXEC)?;
    options.iter().try_for_each(|(key, value)| match *value {
        "" => mount::fsconfig_set_flag(&context, *key),
        value => mount::fsconfig_set_string(&context, *key, value),
    })?;
    mount::fsconfig_create(&context)?;
    let inert = MountAttrFlags::MOUNT_ATTR_NOSUID | MountAttrFlags::MOUNT_ATTR_NODEV;
    Ok(mount::fsmount(&context, FsMountFlags::FSMOUNT_CLOEXEC, inert)?)
}

/// It has no effect while a file is open for writing. The host refuses the writes all the same.
pub fn set_writable(target: &Path, writable: bool) {
    let access = if writable { MountFlags::empty() } else { MountFlags::RDONLY };
    let _ =
        mount::mount_remount(target, MountFlags::BIND | MountFlags::NOSUID | MountFlags::NODEV | access, "");
}

/// Folders that have to be made on the way belong to the owner, who may want to put other things in them.
pub fn create_mount_point(path: &Path, is_file: bool, owner: &Credentials) -> io::Result<()> {
    match fs::metadata(path) {
        Ok(existing) if existing.is_dir() != is_file => return Ok(()),
        Ok(_) => {
            return Err(invalid(if is_file { "a folder is in the way" } else { "a file is in the way" }));
        }
        Err(error) if error.kind() != ErrorKind::NotFound => return Err(error),
        Err(_) => {}
    }
    path.parent().map_or(Ok(()), |parent| create_mount_point(parent, false, owner))?;
    if is_file { File::create(path).map(drop) } else { fs::create_dir(path) }?;
    Ok(chown(path, Some(owner.uid), Some(owner.gid))?)
}
