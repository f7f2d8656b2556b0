//! The emulated host's file systems. Mount points of its own are under `/dev`, so none is a real folder.

use std::fs::{self, Permissions};
use std::io;
use std::os::unix::fs::PermissionsExt;

use rustix::mount::{MountFlags, mount_bind_recursive};

use super::relay::layout::{IMMUTABLE_FOLDER, IMMUTABLE_TAG, ROOT_TAG, SCRATCH_FOLDER};
use crate::failure::Context;
use crate::system::{self, mount};

const NEW_ROOT: &str = "/dev/thawbox/root";
/// The largest messages that the virtio transport allows, and no round trips for extended attributes.
const COMMON_OPTIONS: &str = "trans=virtio,version=9p2000.L,msize=512000,noxattr";
/// Reads and writes go straight to the real file. Pages are cached only for mappings, while those last.
/// A new file goes to whoever makes it, if QEMU runs as root: a jailed monitor could not use one of root's.
const UNCACHED: &str = "cache=mmap,directio,access=user";
const CACHED: &str = "cache=loose,ignoreqv,access=any";

/// Mounts the real machine's files through the first device that is free. If none is, the error is `EBUSY`.
fn mount_new_root() -> io::Result<()> {
    mount(ROOT_TAG, NEW_ROOT, "9p", MountFlags::empty(), &format!("{COMMON_OPTIONS},{UNCACHED}"))
}

/// Replaces the root with a fresh mount of the same files.
pub fn cover_root() -> io::Result<()> {
    mount_new_root()?;
    for folder in ["/dev", "/proc", "/sys"] {
        mount_bind_recursive(folder, format!("{NEW_ROOT}{folder}")).cannot(format_args!("bind {folder}"))?;
    }
    system::switch_root(NEW_ROOT)
}

/// Leaves the initramfs for the real machine's files, and mounts the rest.
pub fn mount_all() -> io::Result<()> {
    mount_new_root()?;
    system::switch_root(NEW_ROOT)?;
    system::mount_kernel_filesystems()?;
    mount("tmpfs", "/dev/shm", "tmpfs", MountFlags::NOSUID | MountFlags::NODEV, "size=90%")?;
    mount(IMMUTABLE_TAG, IMMUTABLE_FOLDER, "9p", MountFlags::RDONLY, &format!("{COMMON_OPTIONS},{CACHED}"))?;
    mount(
        "/dev/vda",
        SCRATCH_FOLDER,
        "ext4",
        MountFlags::NOATIME,
        "discard,noinit_itable,no_prefetch_block_bitmaps",
    )?;
    fs::set_permissions(SCRATCH_FOLDER, Permissions::from_mode(0o1777)).cannot("open up the scratch folder")
}
