//! The steps of a boot that a sandbox and the emulated host have in common.

use std::ffi::CString;
use std::{fs, io};

use rustix::mount::{self, MountFlags};
use rustix::process;

use crate::devices;
use crate::failure::Context;
pub use crate::sys::interfaces::bring_up_loopback;

/// For a file system that holds neither programs nor devices.
pub const INERT: MountFlags = MountFlags::NOSUID.union(MountFlags::NODEV).union(MountFlags::NOEXEC);

/// Mounts a file system of type `kind`, and first creates `target` if it is missing.
pub fn mount(source: &str, target: &str, kind: &str, flags: MountFlags, options: &str) -> io::Result<()> {
    fs::create_dir_all(target).cannot(format_args!("create the mount point {target}"))?;
    mount::mount(source, target, kind, flags, CString::new(options)?.as_c_str())
        .cannot(format_args!("mount {source} ({kind}) on {target}"))
}

/// Mounts `/dev`. Every mount of it shows the same files.
pub fn mount_devices() -> io::Result<()> {
    mount("devtmpfs", "/dev", "devtmpfs", MountFlags::NOSUID, "")
}

/// Mounts and fills `/dev`, and mounts `/dev/pts`, `/proc`, `/sys` and `/sys/fs/cgroup`.
pub fn mount_kernel_filesystems() -> io::Result<()> {
    mount_devices()?;
    devices::populate()?;
    let terminals = "gid=5,mode=0620,ptmxmode=0666";
    mount("devpts", "/dev/pts", "devpts", MountFlags::NOSUID | MountFlags::NOEXEC, terminals)?;
    mount("proc", "/proc", "proc", INERT, "")?;
    mount("sysfs", "/sys", "sysfs", INERT, "")?;
    mount("cgroup2", "/sys/fs/cgroup", "cgroup2", INERT, "")
}

/// Makes the mount at `new_root` the root. It has to cover the initramfs: after a bare `chroot`, the kernel
/// would refuse to create user namespaces.
pub fn switch_root(new_root: &str) -> io::Result<()> {
    process::chdir(new_root)
        .and_then(|()| mount::mount_move(".", "/"))
        .and_then(|()| process::chroot("."))
        .and_then(|()| process::chdir("/"))
        .cannot(format_args!("make {new_root} the root"))
}
