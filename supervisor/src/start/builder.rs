//! From a [`MachineSpec`] to a running VM.

use std::time::Instant;

use rustix::process::{Gid, getegid, geteuid, getgroups};
use thawbox_api::config::volume::{self, Volume};
use thawbox_api::config::{DEFAULT_IMAGE, s3};
use thawbox_api::{Error, MachineSpec, SandboxSpec};
use thawbox_protocol::monitor::jail::{Account, Isolation};
use thawbox_rootfs::ImageConfig;
use thawbox_state::{CacheLock, SnapshotMeta};
use thawbox_vmm_client::{
    BaseSnapshot, Console, FirstCommand, InstanceConfig, MonitorLauncher, Preload, Snapshot, Vm,
};

use crate::Node;
use crate::boot::{boot_spec, resolve_boot_inputs};

/// Every group but the user's first has this id in QEMU's user namespace. The real machine still checks the real ones.
const UNMAPPED_GROUP: u32 = 65534;

pub struct VmBuilder<'a> {
    pub launcher: MonitorLauncher,
    node: &'a Node,
    spec: &'a SandboxSpec,
    id: &'a str,
    command: &'a FirstCommand,
}

pub struct StartedVm {
    pub vm: Vm,
    /// What it was restored from, unless that was a saved snapshot.
    pub base: Option<BaseSnapshot>,
    /// When its monitor was asked for.
    pub asked: Instant,
    /// How its image wants commands to be run.
    pub settings: ImageConfig,
}

impl<'a> VmBuilder<'a> {
    pub fn new(
        node: &'a Node,
        spec: &'a SandboxSpec,
        id: &'a str,
        command: &'a FirstCommand,
    ) -> Result<Self, Error> {
        // A stored sandbox may ask for a KVM that is no longer there.
        let mut launcher = node.launcher(node.choose_accel(spec.machine.accel)?)?;
        launcher.jail = spec.machine.jail;
        Ok(Self { launcher, node, spec, id, command })
    }

    /// Starts from an image: by restoring its base snapshot, which is built if need be, or by a cold boot.
    pub async fn start_image(&self, console: &Console) -> Result<StartedVm, Error> {
        let machine = &self.spec.machine;
        let _caches = CacheLock::shared(&self.node.cache).await?;
        // An imported image must not be collected before the monitor has opened it.
        let _guard = if machine.image == DEFAULT_IMAGE { None } else { Some(self.node.gc().guard().await?) };
        let (boot, settings) = resolve_boot_inputs(self.node, machine).await?;
        let instance = self.instance_config(&settings);
        if machine.cold {
            let asked = Instant::now();
            let vm = boot.boot(&self.launcher, &instance, console).await?;
            return Ok(StartedVm { vm, base: None, asked, settings });
        }
        let mut may_rebuild = true;
        loop {
            let base = BaseSnapshot::provide(&self.launcher, &boot, console).await?;
            let asked = Instant::now();
            match self.restore(&base.snapshot, &instance, console).await {
                Ok(vm) => return Ok(StartedVm { vm, base: Some(base), asked, settings }),
                Err(error) if error.is_bad_snapshot() && may_rebuild => {
                    (self.node.progress)(&format!("discarding a base snapshot: {error}"));
                    base.discard();
                    may_rebuild = false;
                }
                Err(error) => return Err(error.into()),
            }
        }
    }

    /// Starts from a saved snapshot, a fork's save or a pause.
    pub async fn start_snapshot(
        &self,
        snapshot: Snapshot,
        SnapshotMeta { settings, origin, pause, .. }: &SnapshotMeta,
        console: &Console,
    ) -> Result<StartedVm, Error> {
        let _caches = CacheLock::shared(&self.node.cache).await?;
        let asked = Instant::now();
        let snapshot = match origin {
            Some(origin) => snapshot.grown_from(*origin, pause.is_some()),
            None => snapshot,
        };
        let instance = self.instance_config(settings);
        let vm = if snapshot.manifest.is_disk_only() {
            let boot = boot_spec(self.node, &self.spec.machine, snapshot.image()).await?;
            boot.boot_disk(&snapshot, &self.launcher, &instance, console).await?
        } else {
            self.restore(&snapshot, &instance, console).await?
        };
        Ok(StartedVm { vm, base: None, asked, settings: settings.clone() })
    }

    async fn restore(
        &self,
        snapshot: &Snapshot,
        instance: &InstanceConfig,
        console: &Console,
    ) -> Result<Vm, thawbox_vmm_client::Error> {
        let has_mounts = !instance.mounts.is_empty() || !instance.s3_mounts.is_empty();
        let with_mounts = has_mounts || !self.spec.config().secrets.is_empty();
        let preload = Preload::For { command: self.command.clone(), with_mounts };
        snapshot.restore(&self.launcher, self.spec.machine.memory_backend, preload, instance, console).await
    }

    fn instance_config(&self, image: &ImageConfig) -> InstanceConfig {
        let MachineSpec { volumes, sudo, .. } = &self.spec.machine;
        // Only a fork or a resumed sandbox can find a source gone. Its mount stays, and gives ESTALE.
        let is_there = |Volume { source, target, .. }: &&Volume| {
            let is_there = source.canonicalize().is_ok_and(|real| real == *source);
            if !is_there {
                (self.node.progress)(&format!("{source:?} is gone, so {target:?} cannot be used"));
            }
            is_there
        };
        InstanceConfig {
            hostname: self.id.into(),
            sudo: *sudo,
            volumes: volumes.iter().filter(is_there).map(volume::spec).collect(),
            mounts: volumes.iter().map(volume::mount).collect(),
            s3_mounts: s3::for_guest(&self.spec.config().s3),
            owner: image.user.clone(),
            isolation: self.isolation(),
            tenant: self.spec.machine.tenant.clone(),
        }
    }

    fn isolation(&self) -> Isolation {
        let MachineSpec { volumes, isolation, .. } = &self.spec.machine;
        let is_pinned = |volume: &&Volume| match volume::folder_and_file(volume) {
            (folder, Some(_)) => self.node.sensitive_paths().are_exposed_by(folder),
            (_, None) => false,
        };
        Isolation {
            pinned: volumes.iter().filter(is_pinned).map(volume::volume_name).collect(),
            // On the emulated host every monitor starts as root, whoever has asked for it.
            account: (!geteuid().is_root()).then(|| Account {
                uid: geteuid().as_raw(),
                gid: getegid().as_raw(),
                groups: getgroups().into_iter().flatten().map(Gid::as_raw).chain([UNMAPPED_GROUP]).collect(),
            }),
            ..isolation.clone()
        }
    }
}
