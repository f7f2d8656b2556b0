//! Firecracker, with thawbox's kernel, image, agent and size, and with the fastest settings that it has.

mod agent;
mod pager;
mod probe;
mod process;
mod snapshot;

use std::path::{Path, PathBuf};
use std::process::Stdio;
use std::time::Instant;
use std::{fs, io};

pub use probe::ProbePeer;
use process::{Process, ProcessDir};
use serde_json::json;
use snapshot::PeerSnapshot;
use thawbox_guest_protocol::agent::READY_PORT;
use thawbox_store::IoContext;
use thawbox_vmm_client::{BootSpec, MonitorLauncher, WARMUP_COMMANDS};
use tokio::net::UnixListener;
use tokio::time::timeout;

use crate::plan::owned;
use crate::report::{Sample, Subject};
use crate::{Error, Plan, Scenario, workload};

pub const HUGE_PAGE: u64 = 2 << 20;
const FREE_HUGE_PAGES: &str = "/sys/kernel/mm/hugepages/hugepages-2048kB/free_hugepages";
/// What Firecracker gives a kernel by default, for the devices that its recommended config looks for.
const DEFAULT_ARGUMENTS: &str = "nomodule 8250.nr_uarts=0 i8042.noaux i8042.nomux i8042.dumbkbd";
const DISK: &str = "disk";
const VSOCK: &str = "vsock";
/// The id with which the agent is woken before a snapshot. A restore has another.
const BOOT_INIT: u64 = 0;

/// What backs a guest's memory.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Pages {
    /// Transparent huge pages for a boot, and a mapped file for a restore.
    Ordinary,
    /// The host's reserved huge pages, which a restore fills through userfaultfd.
    Huge,
}

impl Pages {
    /// Those that this host has for a guest with so much memory.
    pub fn available(memory: u64) -> Vec<Self> {
        let free = fs::read_to_string(FREE_HUGE_PAGES).ok().and_then(|text| text.trim().parse().ok());
        if free >= Some(memory / HUGE_PAGE) { vec![Self::Ordinary, Self::Huge] } else { vec![Self::Ordinary] }
    }

    pub fn subject(self) -> Subject {
        match self {
            Self::Ordinary => Subject::Firecracker,
            Self::Huge => Subject::FirecrackerHugePages,
        }
    }
}

/// What Firecracker boots from.
#[derive(Clone)]
pub struct Peer {
    program: PathBuf,
    parent: PathBuf,
    boot_spec: BootSpec,
    initramfs: PathBuf,
}

/// The snapshots that a plan needs.
#[derive(Default)]
pub struct PeerSnapshots {
    /// It is prepared as thawbox's base snapshot is.
    pub base: Option<PeerSnapshot>,
    /// The same guest, once it runs the built-in server.
    pub workload: Option<PeerSnapshot>,
}

impl Peer {
    pub fn new(
        program: &Path,
        launcher: &MonitorLauncher,
        boot_spec: BootSpec,
        parent: &Path,
    ) -> Result<Self, Error> {
        let initramfs = BootSpec::initramfs(&launcher.cache, &*launcher.progress)?.path;
        Ok(Self { program: program.into(), parent: parent.into(), boot_spec, initramfs })
    }

    pub async fn prepare(&self, plan: &Plan, progress: &dyn Fn(&str)) -> Result<PeerSnapshots, Error> {
        let mut snapshots = PeerSnapshots::default();
        let needs_base = plan.wants_any(&Scenario::RESTORED_BY_FIRECRACKER);
        if !needs_base && !plan.wants(Scenario::Workload) {
            return Ok(snapshots);
        }
        progress(&format!("letting Firecracker's guest age for {}", plan.firecracker_age));
        let (mut process, _) = self.boot(None, Pages::Ordinary).await?;
        for (_, argv) in WARMUP_COMMANDS {
            // As for a base snapshot, the image need not have the program.
            let _ = agent::run(&process, &owned(argv), BOOT_INIT).await;
        }
        agent::prepare_snapshot(&process, BOOT_INIT).await?;
        tokio::time::sleep(plan.firecracker_age.0).await;
        agent::prepare_snapshot(&process, BOOT_INIT).await?;
        if needs_base {
            snapshots.base = Some(PeerSnapshot::take(self, &mut process).await?);
        }
        if plan.wants(Scenario::Workload) {
            agent::start_server(&process, plan.heap, BOOT_INIT).await?;
            agent::run(&process, &owned(workload::REQUEST), BOOT_INIT).await?;
            snapshots.workload = Some(PeerSnapshot::take(self, &mut process).await?);
        }
        process.end().await.map(|()| snapshots)
    }

    /// `kernel` is one with Firecracker's recommended config, in the place of thawbox's.
    pub async fn time_boot(
        &self,
        kernel: Option<&Path>,
        pages: Pages,
        argv: &[String],
    ) -> Result<[Sample; 1], Error> {
        let (mut process, began) = self.boot(kernel, pages).await?;
        let sample = agent::time_command(&process, argv, began).await?;
        process.end().await.map(|()| [sample])
    }

    /// Returns once the agent has called, with the time of the spawn.
    async fn boot(&self, kernel: Option<&Path>, pages: Pages) -> Result<(Process, Instant), Error> {
        let Self { program, parent, boot_spec, initramfs } = self;
        let dir = ProcessDir::new(parent)?;
        thawbox_rootfs::format_disk(&dir.path(DISK), boot_spec.size.disk)?;
        let devices = if kernel.is_some() { DEFAULT_ARGUMENTS } else { "console=ttyS0" };
        dir.configure(&json!({
            "boot-source": {
                "kernel_image_path": kernel.unwrap_or(&boot_spec.kernel.path),
                "initrd_path": initramfs,
                "boot_args": format!("{devices} reboot=k panic=-1 {}", boot_spec.all_arguments()),
            },
            "machine-config": {
                "vcpu_count": boot_spec.size.cpus,
                "mem_size_mib": boot_spec.size.memory >> 20,
                "huge_pages": if pages == Pages::Huge { "2M" } else { "Transparent" },
            },
            "drives": [{ "drive_id": DISK, "path_on_host": DISK, "is_root_device": false, "is_read_only": false }],
            "pmem": [{ "id": "image", "path_on_host": boot_spec.image.path, "read_only": true }],
            "vsock": { "guest_cid": 3, "uds_path": VSOCK },
        }))?;
        let ready = dir.socket(&format!("{VSOCK}_{READY_PORT}"));
        let ready = UnixListener::bind(&ready).io_context("listen on", &ready)?;
        let began = Instant::now();
        let mut process = dir.spawn(program, Stdio::null())?;
        let called = tokio::select! {
            called = timeout(boot_spec.boot_timeout, ready.accept()) => called.unwrap_or_else(|late| Err(late.into())),
            status = process.child.wait() => status.and_then(|status| Err(io::Error::other(status.to_string()))),
        };
        process.explain(called)?;
        Ok((process, began))
    }
}
