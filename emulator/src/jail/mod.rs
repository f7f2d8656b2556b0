//! Confines the QEMU that runs sandboxes, so that a guest which takes it over reaches only what was granted.
//!
//! QEMU has a mount namespace whose root holds the system's programs and the [`Exports`], an empty network
//! namespace, and a list of system calls.
#![allow(unsafe_code, reason = "QEMU enters the jail between fork and exec")]

mod exports;
mod mounts;
mod plan;
mod privileges;
mod seccomp;
mod system;

use std::fs::{self, File};
use std::io;
use std::os::fd::OwnedFd;
use std::os::unix::process::CommandExt;
use std::path::Path;
use std::process::Command;

pub(crate) use exports::Exports;
use mounts::{PROGRAMS, READ_ONLY, create_mount_point, path_of, rebase};
pub(crate) use privileges::{allow_mounts, namespace_error};
use rustix::fs::{CWD, Mode, OFlags};
use rustix::mount::{UnmountFlags, unmount};
use rustix::process::{chroot, fchdir, pivot_root, umask};
use rustix::thread::UnshareFlags;
use seccomp::Filter;

/// The folder that QEMU serves, by its path in the jail.
pub(crate) const EXPORT: &str = "/export";
/// What is mounted there. QEMU reports inode generations only if the folder that it serves is on a disk's file
/// system, and without them no open file outlasts a pause. So the exports cover a folder in this one, which the
/// Filesystem Hierarchy Standard requires: see [`thawbox_relay::layout::CONFINED_ROOT`].
const EXPORT_SOURCE: &str = "/usr/share";
const EXPORTS_PLACE: &str = "export/misc";
/// QEMU opens the files that it is handed, and changes modes, through this folder.
const DESCRIPTORS: &str = "proc/self/fd";

/// A mount namespace that is ready for QEMU.
pub(crate) struct Jail {
    namespace: OwnedFd,
    root: OwnedFd,
}

impl Jail {
    /// Builds one for the QEMU at this path, which has no link in it. Its exports are still empty.
    pub(crate) fn build(qemu: &Path) -> io::Result<(Self, Exports)> {
        // Monitors that are not root must be able to enter the folders above their volumes.
        umask(Mode::WGRP | Mode::WOTH);
        mounts::in_new_namespace(|| {
            mounts::restrict(mounts::locate(CWD, "/".as_ref())?, 0)?;
            let namespace = OwnedFd::from(File::open("/proc/thread-self/ns/mnt")?);
            let root = mount_root(qemu)?;
            let exports = Exports::create(namespace.try_clone()?, &root, EXPORTS_PLACE.as_ref())?;
            mounts::restrict(&root, PROGRAMS)?;
            // The old root lands on top of the new one, and takes the real machine's mounts with it.
            fchdir(&root)?;
            pivot_root(".", ".")?;
            unmount(".", UnmountFlags::DETACH)?;
            Ok((Self { namespace, root }, exports))
        })
    }

    /// Has `command` start in the jail.
    pub(crate) fn confine(self, command: &mut Command) -> io::Result<()> {
        let mut filter = Filter::new()?;
        let steps = move || {
            self.enter()?;
            privileges::drop_privileges()?;
            filter.apply()
        };
        // SAFETY: the steps only make system calls; they neither allocate nor take a lock.
        unsafe { command.pre_exec(steps) };
        Ok(())
    }

    fn enter(&self) -> io::Result<()> {
        mounts::unshare(UnshareFlags::NEWNS | UnshareFlags::NEWNET | UnshareFlags::NEWIPC)?;
        let descriptors = rustix::fs::open(c"/proc/self/fd", OFlags::PATH | OFlags::CLOEXEC, Mode::empty())?;
        let descriptors = mounts::bind_file(descriptors, READ_ONLY)?;
        mounts::enter(&self.namespace)?;
        mounts::attach(descriptors, &self.root, DESCRIPTORS)?;
        // If thawbox runs in a chroot, the namespace's own root is not the jail's.
        fchdir(&self.root)?;
        Ok(chroot(c".")?)
    }
}

/// Mounts the future root, on a folder that the calling thread has no more use for.
fn mount_root(qemu: &Path) -> io::Result<OwnedFd> {
    let root = mounts::tmpfs()?;
    system::prepare_root(&path_of(&root))?;
    fs::create_dir_all(path_of(&root).join(DESCRIPTORS))?;
    let mut trees =
        vec![(rebase(EXPORT.as_ref(), "/", "."), true, mounts::bind(EXPORT_SOURCE.as_ref(), READ_ONLY)?)];
    for path in system::paths().chain(system::paths_of_qemu(qemu)) {
        trees.push((rebase(&path, "/", "."), path.is_dir(), mounts::bind(&path, PROGRAMS)?));
    }
    for (place, is_folder, _) in &trees {
        create_mount_point(&path_of(&root).join(place), *is_folder)?;
    }
    mounts::attach(&root, CWD, "/sys")?;
    for (place, _, tree) in trees {
        mounts::attach(tree, &root, place)?;
    }
    Ok(root)
}
