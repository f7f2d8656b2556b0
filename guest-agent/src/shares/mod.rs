//! Mounts the host's shares where they were asked for.
//!
//! The virtio-fs device is mounted once, outside the guest's root, and each share is bound from there.

mod changes;
mod interrupts;

use std::ffi::OsStr;
use std::fs;
use std::io::{self, Write};
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd};
use std::os::unix::ffi::OsStrExt;
use std::path::Path;
use std::sync::{Arc, Mutex};

use rustix::fs::{AtFlags, CWD, Mode, OFlags, chownat, fstat, major, minor, mkdirat, openat};
use rustix::io::Errno;
use rustix::mount::{self, MoveMountFlags, OpenTreeFlags, UnmountFlags};
use thawbox_protocol::agent::{Mount, MountMode};
use thawbox_protocol::lock;
use thawbox_protocol::shares::TAG;

use crate::accounts::Credentials;
use crate::failure::{Context, invalid};
use crate::mounts::{create_mount_point, new_file_system, set_writable};
use crate::threads;

const FOLDER: OFlags = OFlags::DIRECTORY.union(OFlags::CLOEXEC);
const READ_AHEAD_KIB: &str = "1024";

pub struct Shares {
    /// The root of the writable disk, which commands cannot reach by any path.
    disk: OwnedFd,
    state: Mutex<State>,
}

#[derive(Default)]
struct State {
    device: Option<Arc<OwnedFd>>,
    is_watched: bool,
    mounted: Vec<Mount>,
}

impl Shares {
    pub fn new(disk: OwnedFd) -> Self {
        Self { disk, state: Mutex::default() }
    }

    /// Mounts the device ahead of time, so that no clone of a template has to.
    pub fn prepare(&self) -> io::Result<()> {
        self.device(&mut lock(&self.state)).map(drop)
    }

    /// Makes `wanted` the mounts. One that is there already stays, so that its files remain open.
    pub fn apply(&self, wanted: &[Mount], owner: impl FnOnce() -> io::Result<Credentials>) -> io::Result<()> {
        let mut state = lock(&self.state);
        let is_same = |old: &Mount, new: &Mount| (&old.share, &old.target) == (&new.share, &new.target);
        let stays = |old: &Mount| wanted.iter().any(|new| is_same(old, new));
        // A mount goes with the one that it is on, and one that a new mount would cover has to be made again.
        let new = wanted.iter().filter(|new| !state.mounted.iter().any(|old| is_same(old, new)));
        let changed: Vec<_> = state.mounted.iter().filter(|old| !stays(old)).chain(new).cloned().collect();
        let goes = |old: &mut Mount| changed.iter().any(|other| target(old).starts_with(target(other)));
        for old in Vec::from_iter(state.mounted.extract_if(.., goes)).iter().rev() {
            // Root may have done it already.
            let _ = mount::unmount(target(old), UnmountFlags::DETACH);
        }
        if wanted.is_empty() {
            return Ok(());
        }
        let (device, owner) = (self.device(&mut state)?, owner()?);
        chownat(&device, c"", Some(owner.uid), Some(owner.gid), AtFlags::EMPTY_PATH)
            .cannot("set the owner of shares")?;
        if !state.is_watched {
            interrupts::start(device.clone())?;
            state.is_watched = true;
        }
        for new in wanted {
            let old = state
                .mounted
                .iter()
                .position(|old| is_same(old, new))
                .map(|index| state.mounted.remove(index));
            if old.is_none() {
                self.attach(device.as_fd(), new, &owner)
                    .cannot(format_args!("mount a share on {}", target(new).display()))?;
            }
            if old.map_or(MountMode::Writable, |old| old.mode) != new.mode
                && new.mode != MountMode::CopyOnWrite
            {
                set_writable(target(new), new.mode != MountMode::ReadOnly);
            }
            state.mounted.push(new.clone());
        }
        Ok(())
    }

    /// Sends what has been written over a share. `begin` is called once that is known to be possible.
    pub fn send_changes<W: Write + Send>(
        &self,
        share: &str,
        output: &mut W,
        begin: impl FnOnce(&mut W) -> io::Result<()>,
    ) -> io::Result<()> {
        if !lock(&self.state)
            .mounted
            .iter()
            .any(|mount| mount.share == share && mount.mode == MountMode::CopyOnWrite)
        {
            return Err(invalid("that folder is not mounted copy-on-write"));
        }
        let open = |name| {
            openat(&self.disk, format!("{share}/{name}"), FOLDER, Mode::empty()).cannot("open the changes")
        };
        let (upper, merged) = (open("upper")?, open("merged")?);
        begin(output)?;
        threads::aside(|| changes::send_changes(upper.as_fd(), merged.as_fd(), output))
    }

    fn device(&self, state: &mut State) -> io::Result<Arc<OwnedFd>> {
        if let Some(device) = &state.device {
            return Ok(device.clone());
        }
        let device =
            mount_new(self.disk.as_fd(), TAG, "virtiofs", &[("source", TAG)]).cannot("mount virtio-fs")?;
        let number = fstat(&device)?.st_dev;
        // Without it, reads are only slower.
        let _ = fs::write(
            format!("/sys/class/bdi/{}:{}/read_ahead_kb", major(number), minor(number)),
            READ_AHEAD_KIB,
        );
        Ok(state.device.insert(Arc::new(device)).clone())
    }

    fn attach(&self, device: BorrowedFd, wanted: &Mount, owner: &Credentials) -> io::Result<()> {
        let mut source = openat(device, wanted.share.as_str(), FOLDER | OFlags::PATH, Mode::empty())?;
        if wanted.mode == MountMode::CopyOnWrite {
            source = self.overlay(&wanted.share, source.as_fd(), owner)?;
        }
        let name = wanted.file.as_ref().map_or(&b"."[..], |name| name);
        let tree = mount::open_tree(
            &source,
            name,
            OpenTreeFlags::OPEN_TREE_CLONE | OpenTreeFlags::OPEN_TREE_CLOEXEC,
        )?;
        create_mount_point(target(wanted), wanted.file.is_some(), owner)?;
        let flags = MoveMountFlags::MOVE_MOUNT_F_EMPTY_PATH | MoveMountFlags::MOVE_MOUNT_T_SYMLINKS;
        Ok(mount::move_mount(&tree, c"", CWD, target(wanted), flags)?)
    }

    /// Lays a folder of the disk over a share. The writes of an earlier mount of that share are still there.
    fn overlay(&self, share: &str, lower: BorrowedFd, owner: &Credentials) -> io::Result<OwnedFd> {
        let base = folder(self.disk.as_fd(), share)?;
        let (upper, work) = (folder(base.as_fd(), "upper")?, folder(base.as_fd(), "work")?);
        rustix::fs::fchown(&upper, Some(owner.uid), Some(owner.gid))?;
        let _ = mount::unmount(format!("{}/merged", alias(base.as_fd())), UnmountFlags::DETACH);
        let [lower, upper, work] = [lower, upper.as_fd(), work.as_fd()].map(alias);
        let options = [
            ("lowerdir", &*lower),
            ("upperdir", &upper),
            ("workdir", &work),
            ("redirect_dir", "on"),
            ("xino", "off"),
        ];
        mount_new(base.as_fd(), "merged", "overlay", &options)
    }
}

fn target(mount: &Mount) -> &Path {
    Path::new(OsStr::from_bytes(&mount.target))
}

fn alias(file: BorrowedFd) -> String {
    format!("/proc/self/fd/{}", file.as_raw_fd())
}

/// Opens a folder, which is made if it is missing.
fn folder(parent: BorrowedFd, name: &str) -> io::Result<OwnedFd> {
    match mkdirat(parent, name, Mode::from_raw_mode(0o755)) {
        Ok(()) | Err(Errno::EXIST) => Ok(openat(parent, name, FOLDER, Mode::empty())?),
        Err(errno) => Err(errno.into()),
    }
}

/// Mounts a new file system on `name` in `parent`, and returns its root.
fn mount_new(parent: BorrowedFd, name: &str, kind: &str, options: &[(&str, &str)]) -> io::Result<OwnedFd> {
    let root = new_file_system(kind, options)?;
    let flags = MoveMountFlags::MOVE_MOUNT_F_EMPTY_PATH | MoveMountFlags::MOVE_MOUNT_T_EMPTY_PATH;
    mount::move_mount(&root, c"", folder(parent, name)?, c"", flags)?;
    Ok(root)
}
