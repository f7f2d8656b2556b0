//! Makes and attaches mounts, through descriptors.
#![allow(unsafe_code, reason = "unshare and mount_setattr have no safe binding")]

use std::fs::{self, File};
use std::os::fd::{AsFd, AsRawFd, OwnedFd};
use std::path::{Path, PathBuf};
use std::{io, panic, thread};

use rustix::fs::{CWD, Mode, OFlags, ResolveFlags, openat2};
use rustix::io::Errno;
use rustix::mount::{self, FsMountFlags, FsOpenFlags, MountAttrFlags, MoveMountFlags, OpenTreeFlags};
use rustix::thread::{LinkNameSpaceType, UnshareFlags, move_into_link_name_space, unshare_unsafe};

/// The attributes of a mount that holds programs for QEMU to run.
pub(super) const PROGRAMS: u64 = libc::MOUNT_ATTR_RDONLY | libc::MOUNT_ATTR_NOSUID | libc::MOUNT_ATTR_NODEV;
pub(super) const WRITABLE: u64 = libc::MOUNT_ATTR_NOSUID | libc::MOUNT_ATTR_NODEV | libc::MOUNT_ATTR_NOEXEC;
pub(super) const READ_ONLY: u64 = WRITABLE | libc::MOUNT_ATTR_RDONLY;

/// Runs `work` on a thread that has its own copy of the real machine's mounts, as they are now. Without root,
/// only the mounts of such a copy can be cloned.
pub(super) fn in_new_namespace<T: Send>(work: impl FnOnce() -> io::Result<T> + Send) -> io::Result<T> {
    on_own_thread(|| unshare(UnshareFlags::NEWNS).and_then(|()| work()))
}

/// Runs `work` on a thread in this mount namespace.
pub(super) fn in_namespace<T: Send>(namespace: &OwnedFd, work: impl FnOnce() -> T + Send) -> io::Result<T> {
    on_own_thread(|| enter(namespace).map(|()| work()))
}

/// The thread has a root and a working folder of its own, without which it could not change its namespace.
fn on_own_thread<T: Send>(work: impl FnOnce() -> io::Result<T> + Send) -> io::Result<T> {
    thread::scope(|scope| {
        let thread =
            thread::Builder::new().spawn_scoped(scope, || unshare(UnshareFlags::FS).and_then(|()| work()))?;
        thread.join().unwrap_or_else(|panic| panic::resume_unwind(panic))
    })
}

/// Moves the calling thread to a mount namespace.
pub(super) fn enter(namespace: &OwnedFd) -> io::Result<()> {
    Ok(move_into_link_name_space(namespace.as_fd(), Some(LinkNameSpaceType::Mount))?)
}

/// Gives the calling thread new namespaces.
pub(super) fn unshare(namespaces: UnshareFlags) -> io::Result<()> {
    // SAFETY: only the table of descriptors is unsafe to unshare.
    Ok(unsafe { unshare_unsafe(namespaces.difference(UnshareFlags::FILES)) }?)
}

/// Opens `path` as a path only. It follows no link, since a guest with a writable volume can make them.
pub(super) fn locate(folder: impl AsFd, path: &Path) -> Result<OwnedFd, Errno> {
    openat2(folder, path, OFlags::PATH | OFlags::CLOEXEC, Mode::empty(), ResolveFlags::NO_SYMLINKS)
}

/// A path that leads to `folder`, even if that is in no mount namespace.
pub(super) fn path_of(folder: impl AsFd) -> PathBuf {
    format!("/proc/self/fd/{}", folder.as_fd().as_raw_fd()).into()
}

/// A detached copy of the mounts at `path`, with more `attributes`.
pub(super) fn bind(path: &Path, attributes: u64) -> io::Result<OwnedFd> {
    bind_file(locate(CWD, path)?, attributes)
}

/// As [`bind`], for a file or a folder that is open.
pub(super) fn bind_file(file: impl AsFd, attributes: u64) -> io::Result<OwnedFd> {
    let flags = OpenTreeFlags::OPEN_TREE_CLONE | OpenTreeFlags::OPEN_TREE_CLOEXEC;
    let tree =
        mount::open_tree(file, c"", flags | OpenTreeFlags::AT_EMPTY_PATH | OpenTreeFlags::AT_RECURSIVE)?;
    restrict(&tree, attributes).map(|()| tree)
}

/// An empty, detached file system in memory.
pub(super) fn tmpfs() -> io::Result<OwnedFd> {
    let context = mount::fsopen(c"tmpfs", FsOpenFlags::FSOPEN_CLOEXEC)?;
    mount::fsconfig_set_string(&context, c"mode", c"755")?;
    mount::fsconfig_create(&context)?;
    Ok(mount::fsmount(&context, FsMountFlags::FSMOUNT_CLOEXEC, MountAttrFlags::empty())?)
}

/// Adds attributes to a mount and to all beneath it. It also makes them private, so that nothing which is
/// mounted on them appears on the real machine.
pub(super) fn restrict(tree: impl AsFd, attr_set: u64) -> io::Result<()> {
    let attributes = libc::mount_attr { attr_set, attr_clr: 0, propagation: libc::MS_PRIVATE, userns_fd: 0 };
    let tree = tree.as_fd().as_raw_fd();
    let flags = libc::AT_EMPTY_PATH | libc::AT_RECURSIVE;
    let size = size_of_val(&attributes);
    // SAFETY: the kernel only reads the path and the attributes, whose size it is told.
    match unsafe { libc::syscall(libc::SYS_mount_setattr, tree, c"".as_ptr(), flags, &attributes, size) } {
        0 => Ok(()),
        _ => Err(io::Error::last_os_error()),
    }
}

/// Mounts `tree` on `path`, which starts from `folder`.
pub(super) fn attach(tree: impl AsFd, folder: impl AsFd, path: impl AsRef<Path>) -> io::Result<()> {
    let flags = MoveMountFlags::MOVE_MOUNT_F_EMPTY_PATH | MoveMountFlags::MOVE_MOUNT_T_EMPTY_PATH;
    Ok(mount::move_mount(tree, c"", locate(folder, path.as_ref())?, c"", flags)?)
}

/// Creates an empty folder or file, and the folders above it.
pub(super) fn create_mount_point(path: &Path, is_folder: bool) -> io::Result<()> {
    if is_folder {
        return fs::create_dir_all(path);
    }
    create_parents(path)?;
    File::create(path).map(drop)
}

pub(super) fn create_parents(path: &Path) -> io::Result<()> {
    fs::create_dir_all(path.parent().unwrap_or(path))
}

/// Where the absolute `path` is in a tree that has `base` at `place`.
pub(super) fn rebase(path: &Path, base: impl AsRef<Path>, place: impl AsRef<Path>) -> PathBuf {
    // Joining an empty path would add a slash, with which no file can be named.
    place.as_ref().iter().chain(path.iter().skip(base.as_ref().iter().count())).collect()
}
