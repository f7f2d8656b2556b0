//! Boots a sandbox, from the initramfs to a listening agent.

use std::fs::{self, Permissions};
use std::io::{self, ErrorKind};
use std::os::fd::OwnedFd;
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};
use std::thread;
use std::time::{Duration, Instant};

use rustix::mount::{MountFlags, mount_bind};
use thawbox_guest_protocol::agent::READY_PORT;

use crate::agent::Agent;
use crate::failure::Context;
use crate::listener::Listener;
use crate::s3fs::S3Mounts;
use crate::system::{self, NOSUID_NODEV_NOEXEC, mount};
use crate::volumes::Volumes;
use crate::{etc_files, limits, network, sys};

const IMAGE: &str = "/dev/pmem0";
const DISK: &str = "/dev/vda";
/// Where container engines keep their layers. They stack those with overlayfs, whose writable layer cannot be on
/// another overlay, such as the root.
const CONTAINER_STORES: [&str; 4] =
    ["/var/lib/buildkit", "/var/lib/containerd", "/var/lib/containers/storage", "/var/lib/docker"];
/// How long a device may take to appear. The kernel probes some in the background.
const DEVICE_TIMEOUT: Duration = Duration::from_secs(20);

/// Returns only if the boot fails.
pub fn run() -> io::Result<()> {
    system::mount_devices()?;
    mount_root("/merged")?;
    for store in CONTAINER_STORES {
        warn(mount_from_disk("/merged", store));
    }
    let disk = || fs::File::open("/disk").map(OwnedFd::from).cannot("open the disk");
    let volumes = Volumes::new(disk()?);
    let s3_mounts = S3Mounts::new(disk()?);
    system::switch_root("/merged")?;
    system::mount_kernel_filesystems()?;
    mount_scratch_space()?;
    system::bring_up_loopback()?;
    limits::set_sysctls()?;
    warn(etc_files::complete_hosts());
    // A short command then runs to its end before the agent looks, and one packet reports all about it.
    sys::scheduling::stop_preempting()?;

    let agent = Agent::start(volumes, s3_mounts)?;
    // A kernel without tunnels still runs commands.
    if let Err(error) = network::start() {
        eprintln!("thawbox-agent: there will be no network: {error}");
    }
    warn(network::info_server::start());
    Listener::start(agent)?;
    // The attempt alone tells the host that the agent listens.
    let _ = sys::vsock::connect_to_host(READY_PORT);
    loop {
        thread::park();
    }
}

fn mount_root(target: &str) -> io::Result<()> {
    mount_device(DISK, "/disk", "ext4", MountFlags::NOATIME, "noinit_itable,discard")?;
    create_folder("/disk/upper", 0o755)?;
    create_folder("/disk/work", 0o700)?;
    mount_device(IMAGE, "/image", "erofs", MountFlags::RDONLY, "dax=always")?;
    // With `xino`, files and folders all report the same device, as `du -x` and `find -xdev` expect.
    let layers = "lowerdir=/image,upperdir=/disk/upper,workdir=/disk/work,redirect_dir=on,xino=on";
    mount("overlay", target, "overlay", MountFlags::NOATIME, layers)
}

/// Mounts a folder of the disk itself on `path` below `root`, unless that would hide files.
fn mount_from_disk(root: &str, path: &str) -> io::Result<()> {
    let source = format!("/disk/direct{path}");
    let target = PathBuf::from(format!("{root}{path}"));
    let has_files = fs::read_dir(&target).is_ok_and(|mut entries| entries.next().is_some());
    // An absolute link would lead out of `root`.
    if has_files || target.ancestors().any(Path::is_symlink) {
        return Ok(());
    }
    fs::create_dir_all(&source)
        .and_then(|()| fs::create_dir_all(&target))
        .and_then(|()| Ok(mount_bind(&source, &target)?))
        .cannot(format_args!("mount the disk on {path}"))
}

/// For a step without which commands still run.
fn warn(result: io::Result<()>) {
    if let Err(error) = result {
        eprintln!("thawbox-agent: {error}");
    }
}

fn mount_device(device: &str, target: &str, kind: &str, flags: MountFlags, options: &str) -> io::Result<()> {
    let deadline = Instant::now() + DEVICE_TIMEOUT;
    // The node is created a moment before the device can be opened.
    while let Err(error) = fs::File::open(device) {
        if Instant::now() > deadline {
            return Err(error).cannot(format_args!("open {device}"));
        }
        thread::sleep(Duration::from_millis(1));
    }
    mount(device, target, kind, flags, options)
}

fn mount_scratch_space() -> io::Result<()> {
    let flags = MountFlags::NOSUID | MountFlags::NODEV;
    mount("tmpfs", "/dev/shm", "tmpfs", flags, "mode=1777,size=50%")?;
    mount("tmpfs", "/run", "tmpfs", flags, "mode=0755,size=10%")?;
    create_folder("/run/lock", 0o1777)?;
    create_folder("/tmp", 0o1777)?;
    if Path::new("/proc/sys/fs/mqueue").exists() {
        mount("mqueue", "/dev/mqueue", "mqueue", NOSUID_NODEV_NOEXEC, "")?;
    }
    Ok(())
}

/// Leaves an existing folder as it is.
fn create_folder(path: &str, mode: u32) -> io::Result<()> {
    match fs::create_dir(path) {
        Err(error) if error.kind() == ErrorKind::AlreadyExists => Ok(()),
        created => created
            .and_then(|()| fs::set_permissions(path, Permissions::from_mode(mode)))
            .cannot(format_args!("create {path}")),
    }
}
