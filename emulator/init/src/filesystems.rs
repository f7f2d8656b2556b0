//! The emulated host's file systems. Mount points of its own are under `/dev`, so none is a real folder.

use std::fs::{self, Permissions};
use std::os::unix::fs::PermissionsExt;
use std::{env, io};

use rustix::mount::{MountFlags, mount_bind, mount_bind_recursive};
use rustix::thread::{UnshareFlags, unshare_unsafe};
use thawbox_agent::Context;
use thawbox_agent::system::{self, mount};
use thawbox_relay::layout::{
    CONFINED_ROOT, CONFINED_VARIABLE, IMMUTABLE_FOLDER, IMMUTABLE_TAG, ROOT_TAG, SCRATCH_FOLDER,
};

const NEW_ROOT: &str = "/dev/thawbox/root";
/// The largest messages that the virtio transport allows, and no round trips for extended attributes.
const COMMON_OPTIONS: &str = "trans=virtio,version=9p2000.L,msize=512000,noxattr";
/// Reads and writes go straight to the real file. Pages are cached only for mappings, while those last.
/// A new file goes to whoever makes it, if QEMU runs as root: a jailed monitor could not use one of root's.
const UNCACHED: &str = "cache=mmap,directio,access=user";
const CACHED: &str = "cache=loose,ignoreqv,access=any";

/// Mounts the real machine's files through the first device that is free. If none is, the error is `EBUSY`.
fn mount_new_root() -> io::Result<()> {
    mount_real_files(ROOT_TAG, NEW_ROOT, MountFlags::empty(), UNCACHED)
}

fn mount_real_files(tag: &str, target: &str, flags: MountFlags, options: &str) -> io::Result<()> {
    mount(tag, target, "9p", flags, &format!("{COMMON_OPTIONS},{options}"))?;
    if env::var_os(CONFINED_VARIABLE).is_some() {
        mount_bind(format!("{target}/{CONFINED_ROOT}"), target).cannot("bind the granted files")?;
    }
    Ok(())
}

/// Gives this thread, and the command that it starts, a mount of the real machine's files that nobody has used.
/// Its device is free again when the last of them has ended.
///
/// Even uncached, 9p never looks a name up again while its file is in use, and keeps that file's mapped
/// pages. On a shared mount, a program rebuilt while the old one still runs would start as the old one.
#[allow(unsafe_code, reason = "unshare has no safe binding")]
pub fn enter_private_mount() -> io::Result<()> {
    // SAFETY: only the table of descriptors is unsafe to unshare, and it stays shared.
    unsafe { unshare_unsafe(UnshareFlags::FS | UnshareFlags::NEWNS) }?;
    match mount_new_root() {
        // Every device is taken, so the first mount has to do.
        Err(error) if error.kind() == io::ErrorKind::ResourceBusy => return Ok(()),
        mounted => mounted?,
    }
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
    mount_real_files(IMMUTABLE_TAG, IMMUTABLE_FOLDER, MountFlags::RDONLY, CACHED)?;
    mount(
        "/dev/vda",
        SCRATCH_FOLDER,
        "ext4",
        MountFlags::NOATIME,
        "discard,noinit_itable,no_prefetch_block_bitmaps",
    )?;
    fs::set_permissions(SCRATCH_FOLDER, Permissions::from_mode(0o1777)).cannot("open up the scratch folder")
}
