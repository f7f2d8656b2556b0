//! What a VM is booted from.

use std::io::Write;
use std::sync::Arc;
use std::time::Duration;

use thawbox_chain::StoredLayer;
use thawbox_guest_protocol::agent;
use thawbox_initramfs::AGENT_DIGEST;
use thawbox_protocol::monitor::jail::Confinement;
use thawbox_protocol::monitor::{Boot, CpuBaseline, Job};
use thawbox_snapshot::{Manifest, VmSize};
use thawbox_store::{Blob, Cache, Digest, IoContext, Progress};

use crate::blank_disk::blank_disk;
use crate::snapshot::{Origin, SnapshotKind};
use crate::{Console, Error, InstanceConfig, Monitor, MonitorLauncher, Snapshot, Vm, spawn_blocking};

const KERNEL_ARGUMENTS: &[&str] = &[
    // Each byte on the console is an exit.
    "quiet",
    // The guest keeps time by kvm-clock, so there is no need to wake it twice a second to check the TSC.
    "tsc=nowatchdog",
    // No device needs bounce buffers, which would take 64 MiB of a guest with memory above 4 GiB.
    "swiotlb=noforce",
    // With one vCPU, Linux would remove 7,000 lock prefixes from its code, and switch address spaces twice for each.
    "noreplace-smp",
    // Programs can still make dummy interfaces, but the boot need not.
    "dummy.numdummies=0",
    // The monitor frees memory in blocks of 2 MiB.
    "page_reporting.page_reporting_order=9",
];

/// All that decides what a freshly booted VM holds.
#[derive(Clone)]
pub struct BootSpec {
    /// Its size.
    pub size: VmSize,
    /// The CPU features that it gets.
    pub cpu_baseline: CpuBaseline,
    /// Its kernel.
    pub kernel: Arc<Blob>,
    /// Its read-only image.
    pub image: Arc<Blob>,
    /// Kernel arguments, which follow thawbox's own and so override them.
    pub arguments: String,
    /// How long the boot may take.
    pub boot_timeout: Duration,
}

impl BootSpec {
    /// The kernel's arguments, except for those that describe the monitor's devices.
    pub fn all_arguments(&self) -> String {
        format!("{} {}", KERNEL_ARGUMENTS.join(" "), self.arguments)
    }

    /// The initial file system, which holds the agent.
    pub fn initramfs(cache: &Cache, progress: Progress) -> Result<Blob, Error> {
        cache.get_or_build("initramfs", &Digest(AGENT_DIGEST), progress, |_| {
            let mut file = cache.blobs().new_file()?;
            file.write_all(&thawbox_initramfs::archive(thawbox_initramfs::AGENT, &[]))
                .io_context("write", cache.blobs().folder())?;
            Ok(cache.blobs().add(file)?)
        })
    }

    /// Boots a VM, and waits for its agent.
    pub async fn boot(
        &self,
        launcher: &MonitorLauncher,
        instance: &InstanceConfig,
        console: &Console,
    ) -> Result<Vm, Error> {
        let vm = self.power_on(launcher, instance, console).await?;
        vm.monitor.wait_for_boot(self.boot_timeout).await?;
        Ok(vm)
    }

    /// As [`Self::boot`], with the disk of `saved` in the place of an empty one.
    pub async fn boot_disk(
        &self,
        saved: &Snapshot,
        launcher: &MonitorLauncher,
        instance: &InstanceConfig,
        console: &Console,
    ) -> Result<Vm, Error> {
        let vm = self.start(Some(saved), launcher, instance, console).await?;
        vm.monitor.wait_for_boot(self.boot_timeout).await?;
        Ok(vm)
    }

    /// Starts a VM, and waits for nothing that it does.
    pub async fn power_on(
        &self,
        launcher: &MonitorLauncher,
        instance: &InstanceConfig,
        console: &Console,
    ) -> Result<Vm, Error> {
        self.start(None, launcher, instance, console).await
    }

    async fn start(
        &self,
        saved: Option<&Snapshot>,
        launcher: &MonitorLauncher,
        instance: &InstanceConfig,
        console: &Console,
    ) -> Result<Vm, Error> {
        let cache = launcher.cache.clone();
        let progress = launcher.progress.clone();
        let size = self.size;
        let parts = move || {
            Ok::<_, Error>((Self::initramfs(&cache, &*progress)?, blank_disk(&cache, size.disk, &*progress)?))
        };
        let (initramfs, disk) = spawn_blocking(parts).await?;
        let mut parent = match saved.filter(|saved| !saved.disk.is_empty()) {
            Some(saved) => saved.clone(),
            None => self.empty_parent(disk),
        };
        parent.manifest.agent_version = agent::VERSION;
        let job = Job::Boot(Boot {
            cpus: size.cpus,
            memory: size.memory,
            disk: size.disk,
            cpu_baseline: self.cpu_baseline,
            kernel: launcher.path_of(&self.kernel),
            initramfs: launcher.path_of(&initramfs),
            arguments: self.all_arguments(),
            storage: parent.storage(launcher, instance).await?,
            confinement: Confinement { jail: launcher.jail, isolation: instance.isolation.clone() },
        });
        let (monitor, answer) =
            Monitor::start_with(launcher, &job, console, None, parent.lazy_disk()?).await?;
        Vm::new(monitor, answer, parent, instance)
    }

    /// The parent of a booted VM's first save: no memory, and an empty disk.
    fn empty_parent(&self, disk: Blob) -> Snapshot {
        let blank = Manifest::of_image(self.size, self.image.digest, agent::VERSION);
        let manifest = Manifest { disk: vec![disk.digest], ..blank };
        Snapshot {
            origin: Origin::whole(&manifest),
            kind: SnapshotKind::Stored,
            manifest,
            added_bytes: 0,
            image: self.image.clone(),
            memory: Vec::new(),
            disk: vec![StoredLayer::Whole(disk.into())],
        }
    }

    /// The cache key of the base snapshot that this would make with `launcher`.
    pub(crate) async fn key(&self, launcher: &MonitorLauncher) -> Result<Digest, Error> {
        let Self {
            size: VmSize { cpus, memory, disk },
            cpu_baseline,
            kernel,
            image,
            arguments: _,
            boot_timeout: _,
        } = self;
        Ok(Digest::of_parts(&[
            &[*cpus, *cpu_baseline as u8],
            &memory.to_le_bytes(),
            &disk.to_le_bytes(),
            &kernel.digest.0,
            &image.digest.0,
            self.all_arguments().as_bytes(),
            &AGENT_DIGEST,
            &launcher.identity().await?.0,
        ]))
    }
}
