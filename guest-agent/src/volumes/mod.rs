//! Mounts the host's volumes where they were asked for.
//!
//! The virtio-fs device is mounted once, outside the guest's root, and each volume is bound from there.

mod cow;
mod interrupts;
mod page_cache;

use std::collections::BTreeMap;
use std::ffi::OsStr;
use std::io::{self, Read, Write};
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::os::unix::ffi::OsStrExt;
use std::path::Path;
use std::sync::{Arc, Mutex};

use cow::Overlay;
pub use cow::is_copy_on_write;
use rustix::fs::{AtFlags, Mode, OFlags, chownat, openat};
use rustix::mount::{self, OpenTreeFlags, UnmountFlags};
use thawbox_guest_protocol::agent::{Mount, MountMode};
use thawbox_protocol::lock;
use thawbox_protocol::virtiofs::TAG;

use crate::accounts::Credentials;
use crate::failure::{Context, invalid};
use crate::mounts::{self, set_writable};

const FOLDER: OFlags = OFlags::DIRECTORY.union(OFlags::PATH).union(OFlags::CLOEXEC);
const READ_AHEAD_KIB: u32 = 1024;

pub struct Volumes {
    /// The root of the writable disk, which commands cannot reach by any path.
    disk: OwnedFd,
    state: Mutex<State>,
}

#[derive(Default)]
struct State {
    device: Option<Arc<OwnedFd>>,
    has_interrupt_thread: bool,
    mounted: Vec<Mount>,
    /// For each volume that has ever been mounted copy-on-write.
    overlays: BTreeMap<String, Arc<Overlay>>,
}

impl Volumes {
    pub fn new(disk: OwnedFd) -> Self {
        Self { disk, state: Mutex::default() }
    }

    /// Mounts the device ahead of time, so that no restored guest has to.
    pub fn prepare(&self) -> io::Result<()> {
        self.device(&mut lock(&self.state)).map(drop)
    }

    /// Makes `wanted` the mounts. One that is there already stays, so that its files remain open.
    pub fn apply(&self, wanted: &[Mount], owner: impl FnOnce() -> io::Result<Credentials>) -> io::Result<()> {
        let mut state = lock(&self.state);
        let is_same = |old: &Mount, new: &Mount| (&old.volume, &old.target) == (&new.volume, &new.target);
        let is_wanted = |old: &Mount| wanted.iter().any(|new| is_same(old, new));
        // A mount goes with the one that it is on, and one that a new mount would cover has to be made again.
        let new = wanted.iter().filter(|new| !state.mounted.iter().any(|old| is_same(old, new)));
        let changed: Vec<_> =
            state.mounted.iter().filter(|old| !is_wanted(old)).chain(new).cloned().collect();
        let is_removed = |old: &mut Mount| changed.iter().any(|other| target(old).starts_with(target(other)));
        for old in Vec::from_iter(state.mounted.extract_if(.., is_removed)).iter().rev() {
            // Root may have done it already.
            let _ = mount::unmount(target(old), UnmountFlags::DETACH);
        }
        if wanted.is_empty() {
            for overlay in state.overlays.values() {
                overlay.invalidate();
            }
            return Ok(());
        }
        if let Some(device) = state.device.as_ref().filter(|_| !state.mounted.is_empty()) {
            page_cache::discard(device.as_fd());
        }
        let device = self.device(&mut state)?;
        let owner = owner()?;
        chownat(&device, c"", Some(owner.uid), Some(owner.gid), AtFlags::EMPTY_PATH)
            .cannot("set the owner of volumes")?;
        if !state.has_interrupt_thread {
            interrupts::start(device.clone())?;
            state.has_interrupt_thread = true;
        }
        let kept = Vec::from_iter(state.overlays.values().cloned());
        for new in wanted {
            let old = state
                .mounted
                .iter()
                .position(|old| is_same(old, new))
                .map(|index| state.mounted.remove(index));
            if old.is_none() {
                self.attach(&mut state, device.as_fd(), new, &owner)
                    .cannot(format_args!("mount a volume on {}", target(new).display()))?;
            }
            if old.map_or(MountMode::Writable, |old| old.mode) != new.mode
                && new.mode != MountMode::CopyOnWrite
            {
                set_writable(target(new), new.mode != MountMode::ReadOnly);
            }
            state.mounted.push(new.clone());
        }
        for overlay in &kept {
            overlay.invalidate();
        }
        Ok(())
    }

    /// Sends the host what has been written through mappings, before a save.
    pub fn write_back(&self) {
        let state = lock(&self.state);
        if let Some(device) = state.device.as_ref().filter(|_| !state.mounted.is_empty()) {
            page_cache::write_back(device.as_fd());
        }
    }

    /// Sends what has been written over a volume. `begin` is called once that is known to be possible.
    pub fn send_changes<W: Read + Write>(
        &self,
        volume: &str,
        output: &mut W,
        begin: impl FnOnce(&mut W) -> io::Result<()>,
    ) -> io::Result<()> {
        let overlay = lock(&self.state).overlays.get(volume).cloned();
        let overlay = overlay.ok_or_else(|| invalid("that folder is not mounted copy-on-write"))?;
        begin(output)?;
        overlay.send_changes(output)
    }

    fn device(&self, state: &mut State) -> io::Result<Arc<OwnedFd>> {
        if let Some(device) = &state.device {
            return Ok(device.clone());
        }
        let device = mounts::new_file_system("virtiofs", &[("source", TAG)]).cannot("mount virtio-fs")?;
        mounts::attach_in(&device, self.disk.as_fd(), TAG).cannot("mount virtio-fs")?;
        mounts::set_read_ahead(mounts::device_of(&device)?, READ_AHEAD_KIB);
        Ok(state.device.insert(Arc::new(device)).clone())
    }

    fn attach(
        &self,
        state: &mut State,
        device: BorrowedFd,
        wanted: &Mount,
        owner: &Credentials,
    ) -> io::Result<()> {
        let mut source = openat(device, wanted.volume.as_str(), FOLDER, Mode::empty())?;
        if wanted.mode == MountMode::CopyOnWrite {
            source = self.overlay(state, wanted, source, owner)?;
        }
        let name = wanted.file.as_ref().map_or(&b"."[..], |name| name);
        let tree = mount::open_tree(
            &source,
            name,
            OpenTreeFlags::OPEN_TREE_CLONE | OpenTreeFlags::OPEN_TREE_CLOEXEC,
        )?;
        mounts::attach_at(&tree, target(wanted), wanted.file.is_some(), owner)
    }

    /// Lays a folder of the disk over a volume. The writes of an earlier mount of that volume are still there.
    fn overlay(
        &self,
        state: &mut State,
        wanted: &Mount,
        volume: OwnedFd,
        owner: &Credentials,
    ) -> io::Result<OwnedFd> {
        if let Some(overlay) = state.overlays.get(&wanted.volume) {
            overlay.reconnect(volume);
            return overlay.root.try_clone();
        }
        let disk_folder = mounts::open_or_create_folder(self.disk.as_fd(), &wanted.volume)?;
        let overlay = Overlay::mount(disk_folder.as_fd(), volume, wanted.file.is_some(), owner)?;
        state.overlays.entry(wanted.volume.clone()).or_insert(Arc::new(overlay)).root.try_clone()
    }
}

fn target(mount: &Mount) -> &Path {
    Path::new(OsStr::from_bytes(&mount.target))
}
