//! Confines the monitor, so that a guest which takes it over has gained nothing.
//!
//! The monitor enters a [`JailBuilder`], opens what it needs, and closes the jail while it still has one thread.
//! Each thread then applies its own seccomp filter, and no vCPU runs until all have.

mod cgroup;
mod identity;
mod landlock;
mod mounts;
mod seccomp;
mod threads;

use std::io;
use std::path::Path;

use mounts::MountRoot;
use rustix::io::retry_on_intr;
use rustix::process::{Pid, WaitOptions, WaitStatus, waitpid};
pub use seccomp::Role;
use seccomp::VolumeAccess;
use thawbox_protocol::monitor::VolumeSpec;
use thawbox_protocol::monitor::jail::{Confinement, Isolation, Jail, JailFeature, Missing};
pub use threads::{SeccompGuard, wait_until_filtered};

use crate::error::{Error, HostContext};

/// A jail that is still open.
pub struct JailBuilder<'a> {
    jail: Jail,
    isolation: &'a Isolation,
    volumes: &'a [VolumeSpec],
    mount_root: Option<MountRoot>,
    missing: Missing,
}

impl<'a> JailBuilder<'a> {
    /// Joins the cgroup, which may take a new process. So it comes before all that belongs to one, such as a userfaultfd.
    pub fn new(Confinement { jail, isolation }: &'a Confinement) -> Self {
        let mut builder =
            Self { jail: *jail, isolation, volumes: &[], mount_root: None, missing: Vec::new() };
        builder.record(JailFeature::Cgroup, cgroup::join(isolation));
        builder
    }

    /// With any `volumes`, every file that is opened from here on is on a read-only mount, unless that is through
    /// [`Self::scratch`].
    pub fn with_volumes(mut self, volumes: &'a [VolumeSpec], scratch: &Path) -> Result<Self, Error> {
        self.volumes = volumes;
        // Without volumes, no thread has a system call that takes a path.
        if self.jail != Jail::Off
            && !volumes.is_empty()
            && self.record(JailFeature::Mounts, mounts::unshare())
        {
            self.mount_root = Some(MountRoot::build(volumes, scratch)?);
        }
        Ok(self)
    }

    /// A writable path to the scratch folder, if its own path has become read-only.
    pub fn scratch(&self) -> Option<&Path> {
        self.mount_root.as_ref().map(MountRoot::scratch)
    }

    /// Has `open` open the volumes where they now are, and gives up everything else. There must be one thread.
    pub fn close<T>(
        mut self,
        open: impl FnOnce(&[VolumeSpec]) -> Result<T, Error>,
    ) -> Result<(T, Missing), Error> {
        let volumes = match self.mount_root.take() {
            Some(root) => root.enter()?,
            None => self.volumes.to_vec(),
        };
        let opened = open(&volumes)?;
        if self.jail != Jail::Off {
            identity::forbid_new_privileges().host("give up new privileges")?;
            let folders = landlock::open(&volumes)?;
            let pinned = |volume: &VolumeSpec| {
                self.jail == Jail::Strict || self.isolation.pinned.contains(&volume.name)
            };
            self.record(JailFeature::Landlock, landlock::restrict(&folders, pinned));
            let owner = identity::drop_privileges(&folders, self.isolation.account.as_ref())?;
            self.record(JailFeature::Identity, identity::check());
            if let Some((index, uid)) = owner.and_then(|uid| Some((landlock::first_unusable(&folders)?, uid)))
            {
                return Err(Error::OtherOwner(self.volumes[index].folder.as_ref().into(), uid));
            }
            if self.record(JailFeature::Seccomp, threads::check_support()) {
                threads::require_filters(VolumeAccess::of(&volumes));
            }
        }
        cgroup::die_with_waiter()?;
        match self.missing.first().filter(|_| self.jail == Jail::Strict) {
            Some((layer, cause)) => Err(Error::Unconfined(*layer, cause.clone())),
            None => Ok((opened, self.missing)),
        }
    }

    /// Records why `layer` is missing, if it is. Returns whether it is in force.
    fn record(&mut self, layer: JailFeature, outcome: io::Result<()>) -> bool {
        outcome.map_err(|cause| self.missing.push((layer, cause.to_string()))).is_ok()
    }
}

/// Readies a process that has only just started. Whoever started it may have leaked descriptors.
pub fn prepare() {
    identity::close_inherited();
    seccomp::keep_one_arena();
}

/// Enters a jail for good, and tells which layers a sandbox would lack. There must be one thread.
pub fn probe() -> Result<Missing, Error> {
    let confinement = Confinement { jail: Jail::On, isolation: Isolation::default() };
    let mut builder = JailBuilder::new(&confinement);
    builder.record(JailFeature::Cgroup, cgroup::check());
    if builder.record(JailFeature::Mounts, mounts::unshare()) {
        builder.mount_root = Some(MountRoot::build(&[], Path::new("/dev"))?);
    }
    let ((), missing) = builder.close(|_| Ok(()))?;
    SeccompGuard::new(Role::Main).apply();
    Ok(missing)
}

/// Waits for a child of this process to end.
fn wait_for(child: Pid) -> io::Result<WaitStatus> {
    let ended = retry_on_intr(|| waitpid(Some(child), WaitOptions::empty()))?;
    Ok(ended.ok_or(io::ErrorKind::WouldBlock)?.1)
}

/// Puts what was being done before the cause of a missing layer.
fn cannot<E: Into<io::Error>>(action: impl std::fmt::Display) -> impl FnOnce(E) -> io::Error {
    move |cause| io::Error::other(format!("cannot {action}: {}", cause.into()))
}
