//! The steps of a boot that any init takes.

use std::ffi::CString;
use std::process::ExitCode;
use std::{fs, io};

use rustix::mount::{self, MountFlags};
use rustix::process;
use rustix::thread::{CapabilitySet, remove_capability_from_bounding_set};

use crate::failure::Context;
pub use crate::sys::interfaces::bring_up_loopback;
use crate::{devices, sys};

/// For a file system that holds neither programs nor devices.
pub const NOSUID_NODEV_NOEXEC: MountFlags =
    MountFlags::NOSUID.union(MountFlags::NODEV).union(MountFlags::NOEXEC);

/// Runs `boot` if this is process 1, and refuses otherwise. `name` introduces the errors.
pub fn run_as_init(name: &str, boot: fn() -> io::Result<()>) -> ExitCode {
    if std::process::id() != 1 {
        eprintln!("{name}: this program is a guest's init, and runs only as process 1");
        return ExitCode::FAILURE;
    }
    // Threads inherit these settings, so they come before the first one.
    sys::memory::tune_allocator(sys::memory::LARGE);
    sys::signals::block_child_signal();
    let restricted = remove_capability_from_bounding_set(CapabilitySet::SYS_BOOT);
    if let Err(error) = restricted.cannot("keep commands from rebooting").and_then(|()| boot()) {
        eprintln!("{name}: {error}");
    }
    // The kernel panics as soon as its first process exits, without waiting for the console.
    let _ = rustix::termios::tcdrain(io::stderr());
    ExitCode::FAILURE
}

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
    mount("proc", "/proc", "proc", NOSUID_NODEV_NOEXEC, "")?;
    mount("sysfs", "/sys", "sysfs", NOSUID_NODEV_NOEXEC, "")?;
    mount_cgroups()
}

pub(crate) fn mount_cgroups() -> io::Result<()> {
    mount("cgroup2", "/sys/fs/cgroup", "cgroup2", NOSUID_NODEV_NOEXEC, "")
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
