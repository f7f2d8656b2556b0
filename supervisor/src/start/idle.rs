//! A VM that is restored before anybody has asked for it. It has no folder, no audit log and no secrets.

use std::time::{Duration, Instant};

use thawbox_api::config::s3;
use thawbox_api::{Command, Error, MachineSpec, SandboxSpec, start_request};
use thawbox_guest_protocol::agent::{AttachMode, Op, Reply};
use thawbox_protocol::message::asynchronous::receive;
use thawbox_state::{LockedSandboxDir, SnapshotRecord};
use thawbox_vmm_client::{Console, FirstCommand, Vm};

use super::builder::{StartedVm, VmBuilder};
use crate::{Node, defaults};

/// How long a login shell gets. It is killed then, and the VM serves all the same.
const WARMUP_TIMEOUT: Duration = Duration::from_secs(20);

/// A VM that waits to become a sandbox. Dropping it stops the VM.
pub struct IdleVm {
    started: StartedVm,
    machine: MachineSpec,
    /// The saved snapshot that it was restored from. Such a VM waits with its vCPUs stopped.
    saved: Option<SnapshotRecord>,
}

impl IdleVm {
    /// Restores a VM for the sandbox `id`. `spec` is only a machine, with no S3 mounts yet.
    pub async fn start(node: &Node, spec: SandboxSpec, id: &str) -> Result<Self, Error> {
        match spec.config().from.clone() {
            Some(name) => Self::from_snapshot(node, spec, &name, id).await,
            None => Self::from_image(node, spec, id).await,
        }
    }

    async fn from_image(node: &Node, spec: SandboxSpec, id: &str) -> Result<Self, Error> {
        let likely = FirstCommand::program("python3");
        let started = VmBuilder::new(node, &spec, id, &likely)?.start_image(&Console::default()).await?;
        // The pages that a first command would wait for arrive now. An image need not have this shell.
        let shell = Command::new(["/bin/bash", "-l", "-c", "/bin/true; true"]).timeout(WARMUP_TIMEOUT);
        let shell = defaults::apply(&started.settings, start_request(&shell, AttachMode::Owned))?;
        tokio::time::timeout(2 * WARMUP_TIMEOUT, run(&started.vm, shell))
            .await
            .map_err(|_| Error::Overdue)??;
        started.vm.ask(Op::PrepareSnapshot).await?;
        Ok(Self { started, machine: spec.machine, saved: None })
    }

    /// Its agent gets no request, since the first one thaws the user's commands.
    ///
    /// It does not keep the snapshot's files from being collected: they outlast the snapshot's record only as files
    /// that it has open, and without that record it is never assigned. The S3 user is checked at the assignment.
    async fn from_snapshot(node: &Node, spec: SandboxSpec, name: &str, id: &str) -> Result<Self, Error> {
        let _guard = node.gc().guard().await?;
        let record = node.snapshots().load(name)?;
        let SnapshotRecord { manifest, meta } = &record;
        if !meta.is_published && meta.tenant != spec.machine.tenant {
            return Err(Error::OtherUser(name.into()));
        }
        let spec = spec.inherit(&meta.config, manifest.size, &meta.image)?;
        let snapshot = node.open_snapshot(manifest.clone()).await?;
        let unknown = FirstCommand::default();
        let builder = VmBuilder::new(node, &spec, id, &unknown)?;
        let started = builder.start_snapshot(snapshot, meta, &Console::default()).await?;
        // The guest's root may have moved processes out of the cgroup that a save freezes.
        started.vm.monitor.halt().await?;
        Ok(Self { started, machine: spec.machine, saved: Some(record) })
    }

    pub fn vm(&self) -> &Vm {
        &self.started.vm
    }

    /// Whether it will serve `spec`, and its agent has had its first request.
    pub fn is_awake_for(&self, spec: &SandboxSpec) -> bool {
        spec.config().from.is_none() && self.fits(spec, None)
    }

    /// Whether it is what a start with `spec` from `saved` would restore. A snapshot can be replaced at any time.
    pub(super) fn fits(&self, spec: &SandboxSpec, saved: Option<&SnapshotRecord>) -> bool {
        self.machine == spec.machine && self.saved.as_ref() == saved
    }

    pub(super) async fn assign(self, spec: &SandboxSpec, dir: &LockedSandboxDir) -> Result<StartedVm, Error> {
        let mut started = StartedVm { asked: Instant::now(), ..self.started };
        if let Some(base) = &mut started.base {
            base.is_new = false;
        }
        started.vm.set_s3_mounts(s3::for_guest(&spec.config().s3));
        if let Some(record) = &self.saved {
            dir.set_base(record)?;
            started.vm.monitor.resume().await?;
        }
        Ok(started)
    }
}

async fn run(vm: &Vm, command: Op) -> Result<(), Error> {
    let mut guest = vm.request(command).await?;
    while let Ok(Reply::Started { .. } | Reply::Output(..)) = receive(&mut guest).await {}
    Ok(())
}
