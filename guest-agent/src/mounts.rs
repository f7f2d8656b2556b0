//! What mounting a volume and mounting an S3 prefix have in common.

use std::fs::{self, File};
use std::io::{self, ErrorKind};
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::path::Path;

use rustix::fs::{AtFlags, CWD, Mode, OFlags, StatxFlags, chown, mkdirat, openat, statx};
use rustix::io::Errno;
use rustix::mount::{self, FsMountFlags, FsOpenFlags, MountAttrFlags, MountFlags, MoveMountFlags};

use crate::accounts::Credentials;
use crate::failure::invalid;

/// A device's major and minor number.
pub type Device = (u32, u32);

/// The root of a new file system that is not attached anywhere yet. An option with no value is a flag.
pub fn new_file_system(kind: &str, options: &[(&str, &str)]) -> io::Result<OwnedFd> {
    let context = mount::fsopen(kind, FsOpenFlags::FSOPEN_CLOEXEC)?;
    options.iter().try_for_each(|(key, value)| match *value {
        "" => mount::fsconfig_set_flag(&context, *key),
        value => mount::fsconfig_set_string(&context, *key, value),
    })?;
    mount::fsconfig_create(&context)?;
    let attributes = MountAttrFlags::MOUNT_ATTR_NOSUID | MountAttrFlags::MOUNT_ATTR_NODEV;
    Ok(mount::fsmount(&context, FsMountFlags::FSMOUNT_CLOEXEC, attributes)?)
}

/// It has no effect while a file is open for writing. The host refuses the writes all the same.
pub fn set_writable(target: &Path, writable: bool) {
    let access = if writable { MountFlags::empty() } else { MountFlags::RDONLY };
    let _ =
        mount::mount_remount(target, MountFlags::BIND | MountFlags::NOSUID | MountFlags::NODEV | access, "");
}

/// Asks no server, so it works before a FUSE file system has one.
pub fn device_of(mount: impl AsFd) -> io::Result<Device> {
    let stat = statx(mount, c"", AtFlags::EMPTY_PATH | AtFlags::STATX_DONT_SYNC, StatxFlags::empty())?;
    Ok((stat.stx_dev_major, stat.stx_dev_minor))
}

/// If it fails, reads are only slower.
pub fn set_read_ahead((major, minor): Device, kibibytes: u32) {
    let _ = fs::write(format!("/sys/class/bdi/{major}:{minor}/read_ahead_kb"), kibibytes.to_string());
}

/// Opens a folder, which is made if it is missing.
pub fn open_or_create_folder(parent: BorrowedFd, name: &str) -> io::Result<OwnedFd> {
    match mkdirat(parent, name, Mode::from_raw_mode(0o755)) {
        Ok(()) | Err(Errno::EXIST) => {
            Ok(openat(parent, name, OFlags::DIRECTORY | OFlags::CLOEXEC, Mode::empty())?)
        }
        Err(errno) => Err(errno.into()),
    }
}

/// Attaches a detached mount to the folder `name` in `parent`.
pub fn attach_in(mount: &OwnedFd, parent: BorrowedFd, name: &str) -> io::Result<()> {
    let flags = MoveMountFlags::MOVE_MOUNT_F_EMPTY_PATH | MoveMountFlags::MOVE_MOUNT_T_EMPTY_PATH;
    Ok(mount::move_mount(mount, c"", open_or_create_folder(parent, name)?, c"", flags)?)
}

/// Attaches a detached mount at `target`, which is created if it is missing.
pub fn attach_at(mount: &OwnedFd, target: &Path, is_file: bool, owner: &Credentials) -> io::Result<()> {
    create_mount_point(target, is_file, owner)?;
    let flags = MoveMountFlags::MOVE_MOUNT_F_EMPTY_PATH | MoveMountFlags::MOVE_MOUNT_T_SYMLINKS;
    Ok(mount::move_mount(mount, c"", CWD, target, flags)?)
}

/// Folders that have to be made on the way belong to the owner, who may want to put other things in them.
fn create_mount_point(path: &Path, is_file: bool, owner: &Credentials) -> io::Result<()> {
    match fs::metadata(path) {
        Ok(existing) if existing.is_dir() != is_file => return Ok(()),
        Ok(_) => {
            return Err(invalid(if is_file { "a folder is in the way" } else { "a file is in the way" }));
        }
        Err(error) if error.kind() != ErrorKind::NotFound => return Err(error),
        Err(_) => {}
    }
    if let Some(parent) = path.parent() {
        create_mount_point(parent, false, owner)?;
    }
    if is_file { File::create(path).map(drop) } else { fs::create_dir(path) }?;
    Ok(chown(path, Some(owner.uid), Some(owner.gid))?)
}
