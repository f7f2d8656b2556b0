//! A mount namespace that holds nothing but the volumes.
//!
//! Landlock does not cover a file's mode or times, nor looking it up. So the monitor opens its own files
//! through read-only mounts, and then moves to a root from which no other file can be named.
#![allow(unsafe_code, reason = "fork, unshare and mount_setattr have no safe binding")]

use std::fs::{self, DirBuilder};
use std::io;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd};
use std::os::unix::fs::DirBuilderExt;
use std::path::{Path, PathBuf};

use rustix::fs::{CWD, Mode};
use rustix::mount::{self, MountFlags, MoveMountFlags, OpenTreeFlags};
use rustix::process::{self, Pid, getegid, geteuid};
use rustix::thread::{UnshareFlags, unshare_unsafe};
use thawbox_protocol::monitor::VolumeSpec;

use super::{cannot, landlock, wait_for};
use crate::error::{Error, HostContext};
use crate::failure::{exit, fail};

/// The new root covers this folder, of which the monitor needs nothing more.
const MOUNT_POINT: &str = "/sys";
/// The file server reaches its files through these.
const PROC_FOLDERS: [&str; 2] = ["proc/self/fd", "proc/self/fdinfo"];
const NO_SUID_DEV_EXEC: u64 = libc::MOUNT_ATTR_NOSUID | libc::MOUNT_ATTR_NODEV | libc::MOUNT_ATTR_NOEXEC;

/// A root that is ready to be moved into.
pub(super) struct MountRoot {
    /// With their folders as they are in it.
    volumes: Vec<VolumeSpec>,
    scratch: (OwnedFd, PathBuf),
}

/// Gives this process mounts of its own. It fails if that is not permitted. There must be one thread.
pub(super) fn unshare() -> io::Result<()> {
    // SAFETY: only the table of descriptors is unsafe to unshare.
    let unshare = |flags| unsafe { unshare_unsafe(flags) };
    if geteuid().is_root() {
        unshare(UnshareFlags::NEWNS).map_err(cannot("make a mount namespace"))?;
    } else {
        let [users, groups] = [geteuid().as_raw(), getegid().as_raw()].map(|id| format!("{id} {id} 1"));
        let maps = [("setgroups", "deny"), ("uid_map", &users), ("gid_map", &groups)];
        let map_ids =
            || maps.iter().try_for_each(|(file, content)| fs::write(format!("/proc/self/{file}"), content));
        // AppArmor lets a process enter a user namespace and then not use it, and there is no way back out.
        try_in_child(|| unshare(UnshareFlags::NEWUSER).map_err(Into::into).and_then(|()| map_ids()))
            .map_err(cannot("use a user namespace"))?;
        unshare(UnshareFlags::NEWUSER | UnshareFlags::NEWNS).map_err(cannot("make a user namespace"))?;
        map_ids().host("use a user namespace").unwrap_or_else(|error| fail(error));
    }
    // Nothing that is mounted here reaches the host.
    mount_setattr(CWD, c"/", 0, libc::MS_SLAVE).map_err(cannot("change mounts, which takes Linux 5.12"))
}

/// Finds out how `steps` would end, without taking them in this process.
fn try_in_child(steps: impl FnOnce() -> io::Result<()>) -> io::Result<()> {
    // SAFETY: this process has one thread.
    let child = match unsafe { libc::fork() } {
        ..0 => return Err(io::Error::last_os_error()),
        pid => Pid::from_raw(pid),
    };
    let Some(child) = child else {
        exit(steps().map_or_else(|error| error.raw_os_error().unwrap_or(libc::EIO), |()| 0))
    };
    match wait_for(child)?.exit_status() {
        Some(0) => Ok(()),
        errno => Err(io::Error::from_raw_os_error(errno.unwrap_or(libc::EPERM))),
    }
}

impl MountRoot {
    pub fn build(volumes: &[VolumeSpec], scratch: &Path) -> Result<Self, Error> {
        let folders = landlock::open(volumes)?;
        let build = || {
            let mut trees = Vec::new();
            for (index, folder) in folders.iter().enumerate() {
                let access = if folder.volume.writable { 0 } else { libc::MOUNT_ATTR_RDONLY };
                trees.push((index.to_string(), clone_tree(folder.root.as_fd(), Path::new(""), access)?));
            }
            for path in PROC_FOLDERS {
                trees.push((
                    path.into(),
                    clone_tree(CWD, &Path::new("/").join(path), libc::MOUNT_ATTR_RDONLY)?,
                ));
            }
            let scratch = clone_tree(CWD, scratch, 0)?;
            mount_setattr(CWD, c"/", libc::MOUNT_ATTR_RDONLY, 0)?;
            mount_tmpfs_root(trees).map(|()| scratch)
        };
        let scratch = build().host("set up the jail's mounts")?;
        let moved = |(index, volume): (usize, &VolumeSpec)| VolumeSpec {
            folder: Path::new(&format!("/{index}")).into(),
            ..volume.clone()
        };
        let path = format!("/proc/self/fd/{}", scratch.as_raw_fd()).into();
        Ok(Self { volumes: volumes.iter().enumerate().map(moved).collect(), scratch: (scratch, path) })
    }

    pub fn scratch(&self) -> &Path {
        &self.scratch.1
    }

    /// Returns the volumes.
    pub fn enter(self) -> Result<Vec<VolumeSpec>, Error> {
        process::chroot(MOUNT_POINT).and_then(|()| process::chdir("/")).host("enter the jail's root")?;
        Ok(self.volumes)
    }
}

/// Mounts a read-only root on [`MOUNT_POINT`] that holds `trees`.
fn mount_tmpfs_root(trees: Vec<(String, OwnedFd)>) -> io::Result<()> {
    mount::mount("jail", MOUNT_POINT, "tmpfs", MountFlags::empty(), c"mode=755")?;
    process::umask(Mode::empty());
    for (path, tree) in trees {
        let path = Path::new(MOUNT_POINT).join(path);
        DirBuilder::new().recursive(true).mode(0o755).create(&path)?;
        mount::move_mount(tree, c"", CWD, path, MoveMountFlags::MOVE_MOUNT_F_EMPTY_PATH)?;
    }
    Ok(mount::mount_remount(MOUNT_POINT, MountFlags::BIND | MountFlags::RDONLY, c"")?)
}

/// A detached copy of the mounts at `path`, with more `attributes`.
fn clone_tree(folder: BorrowedFd, path: &Path, attributes: u64) -> io::Result<OwnedFd> {
    let flags = OpenTreeFlags::OPEN_TREE_CLONE | OpenTreeFlags::OPEN_TREE_CLOEXEC;
    let tree =
        mount::open_tree(folder, path, flags | OpenTreeFlags::AT_EMPTY_PATH | OpenTreeFlags::AT_RECURSIVE)?;
    mount_setattr(tree.as_fd(), c"", NO_SUID_DEV_EXEC | attributes, 0).map(|()| tree)
}

/// Sets attributes of a mount, and of all that are beneath it.
fn mount_setattr(
    folder: BorrowedFd,
    path: &std::ffi::CStr,
    attr_set: u64,
    propagation: u64,
) -> io::Result<()> {
    let attributes = libc::mount_attr { attr_set, attr_clr: 0, propagation, userns_fd: 0 };
    let flags = libc::AT_EMPTY_PATH | libc::AT_RECURSIVE;
    let size = size_of_val(&attributes);
    // SAFETY: the kernel only reads the path and the attributes, whose size it is told.
    match unsafe {
        libc::syscall(libc::SYS_mount_setattr, folder.as_raw_fd(), path.as_ptr(), flags, &attributes, size)
    } {
        0 => Ok(()),
        _ => Err(io::Error::last_os_error()),
    }
}
