//! What a machine is booted from.

use std::io::Write;
use std::sync::Arc;
use std::time::Duration;

use thawbox_initramfs::AGENT_DIGEST;
use thawbox_protocol::agent;
use thawbox_protocol::monitor::{Boot, Job};
use thawbox_snapshot::{Manifest, Shape};
use thawbox_store::{Blob, Cache, Digest, IoContext, Progress};

use crate::blank_disk::blank_disk;
use crate::{Console, Error, Identity, Machine, Monitor, Platform, Snapshot, unblock};

const KERNEL_ARGUMENTS: &[&str] = &[
    // Each byte on the console is an exit.
    "quiet",
    // The guest keeps time by kvm-clock, so there is no need to wake it twice a second to check the TSC.
    "tsc=nowatchdog",
    // No device needs bounce buffers, which would take 64 MiB of a guest with memory above 4 GiB.
    "swiotlb=noforce",
    // The monitor frees memory in blocks of 2 MiB.
    "page_reporting.page_reporting_order=9",
];

/// All that decides what a freshly booted machine holds.
#[derive(Clone)]
pub struct Blueprint {
    /// Its size.
    pub shape: Shape,
    /// Its kernel.
    pub kernel: Arc<Blob>,
    /// Its read-only image.
    pub image: Arc<Blob>,
    /// Kernel arguments, which follow thawbox's own and so override them.
    pub arguments: String,
    /// How long the boot may take.
    pub patience: Duration,
}

impl Blueprint {
    /// The kernel's arguments, except for those that describe the monitor's devices.
    pub fn all_arguments(&self) -> String {
        format!("{} {}", KERNEL_ARGUMENTS.join(" "), self.arguments)
    }

    /// The initial file system, which holds the agent.
    pub fn initramfs(cache: &Cache, progress: Progress) -> Result<Blob, Error> {
        cache.get_or_build("initramfs", &Digest(AGENT_DIGEST), progress, |_| {
            let mut draft = cache.blobs().draft()?;
            draft.write_all(&thawbox_initramfs::archive(&[])).doing("write", cache.blobs().folder())?;
            Ok(cache.blobs().add(draft)?)
        })
    }

    /// Boots a machine, and waits for its agent.
    pub async fn boot(
        &self,
        platform: &Platform,
        identity: &Identity,
        console: &Console,
    ) -> Result<Machine, Error> {
        let machine = self.power_on(platform, identity, console).await?;
        machine.monitor.wait_for_boot(self.patience).await.map(|()| machine)
    }

    /// Starts a machine, and waits for nothing that it does.
    pub async fn power_on(
        &self,
        platform: &Platform,
        identity: &Identity,
        console: &Console,
    ) -> Result<Machine, Error> {
        let (cache, progress, shape) = (platform.cache.clone(), platform.progress.clone(), self.shape);
        let parts = move || {
            Ok::<_, Error>((
                Self::initramfs(&cache, &*progress)?,
                blank_disk(&cache, shape.disk, &*progress)?,
            ))
        };
        let (initramfs, disk) = unblock(parts).await?;
        let unborn = self.unborn(disk);
        let job = Job::Boot(Boot {
            cpus: shape.cpus,
            memory: shape.memory,
            disk: shape.disk,
            kernel: platform.path_of(&self.kernel),
            initramfs: platform.path_of(&initramfs),
            arguments: self.all_arguments(),
            storage: unborn.storage(platform, &identity.shares),
            confinement: (platform.jail, identity.isolation.clone()),
        });
        Machine::new(Monitor::start(platform, &job, console).await?, unborn, identity)
    }

    /// The parent of a booted machine's first save: no memory, and an empty disk.
    fn unborn(&self, disk: Blob) -> Snapshot {
        let manifest = Manifest {
            shape: self.shape,
            image: self.image.digest,
            memory: Vec::new(),
            disk: vec![disk.digest],
            machine: Vec::new(),
            agent_version: agent::VERSION,
            working_sets: Vec::new(),
        };
        Snapshot {
            manifest,
            added_bytes: 0,
            image: self.image.clone(),
            memory: Vec::new(),
            disk: vec![Arc::new(disk)],
        }
    }

    /// Names the template that this would make on `platform`.
    pub(crate) async fn key(&self, platform: &Platform) -> Result<Digest, Error> {
        let Self { shape: Shape { cpus, memory, disk }, kernel, image, arguments: _, patience: _ } = self;
        Ok(Digest::of_parts(&[
            &[*cpus],
            &memory.to_le_bytes(),
            &disk.to_le_bytes(),
            &kernel.digest.0,
            &image.digest.0,
            self.all_arguments().as_bytes(),
            &AGENT_DIGEST,
            &platform.identity().await?.0,
        ]))
    }
}
