//! Starts supervisors in processes of their own, which outlive their caller.

use std::io;
use std::os::fd::OwnedFd;
use std::sync::Arc;

use thawbox_api::config::DEFAULT_IMAGE;
use thawbox_api::error::system_error;
use thawbox_api::id::new_id;
use thawbox_api::{Error, MachineSpec, SandboxSpec, Secrets};
use thawbox_protocol::message::asynchronous::{receive, send};
use thawbox_state::SnapshotRecord;
use thawbox_store::{Digest, IoContext};
use thawbox_supervisor::process::{SUPERVISE, SpawnReply, SpawnRequest};
use thawbox_supervisor::{Node, StartOptions, StartRequest, StartSource, boot};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::UnixStream;

use crate::Client;

/// Starts the sandbox `id`, and returns once its guest is awake. If this is cancelled, so is the start, unless it
/// has only just succeeded.
pub async fn start(
    node: &Node,
    id: String,
    source: StartSource,
    options: StartOptions,
) -> Result<Client, Error> {
    if let StartSource::New(spec) = &source
        && spec.config().from.is_none()
    {
        // A build takes minutes, and belongs in the process that the user can interrupt.
        boot::resolve_boot_inputs(node, &spec.machine).await?;
    }
    let request = request(node, id, source, options)?;
    SupervisorProcess::spawn(node)?.start(node, request).await
}

/// Adds the secrets that the sandbox needs, from this process's environment.
pub(crate) fn request(
    node: &Node,
    id: String,
    source: StartSource,
    options: StartOptions,
) -> Result<StartRequest, Error> {
    let secrets = match &source {
        StartSource::New(spec) | StartSource::Resume(Some(spec)) => Secrets::from_env(spec.config()),
        StartSource::Fork(record) => Secrets::from_env(&record.meta.config),
        StartSource::Resume(None) => {
            let record = node.sandboxes().find(&id)?.0.paused_record()?;
            Secrets::from_env(&record.ok_or_else(|| Error::NotPaused(id.clone()))?.meta.config)
        }
    };
    Ok(StartRequest { id, source, secrets, options })
}

pub(crate) fn died() -> Error {
    Error::Supervisor("the supervisor died while it was starting the sandbox".into())
}

/// A supervisor that has no sandbox yet. It ends when this is dropped.
struct SupervisorProcess(UnixStream);

impl SupervisorProcess {
    fn spawn(node: &Node) -> Result<Self, Error> {
        let (ours, theirs) = UnixStream::pair().map_err(system_error("create a socket pair"))?;
        let theirs = theirs.into_std().map_err(system_error("create a socket pair"))?;
        let mut command = tokio::process::Command::from(node.command(SUPERVISE));
        // The runtime reaps a child that has been dropped.
        command.stdin(OwnedFd::from(theirs)).spawn().io_context("run", command.as_std().get_program())?;
        Ok(Self(ours))
    }

    async fn ask(&mut self, node: &Node, request: &SpawnRequest) -> Result<(), Error> {
        send(&mut self.0, request).await.map_err(|cause| match cause.kind() {
            io::ErrorKind::InvalidData => Error::System("pass on the sandbox's settings", cause),
            _ => died(),
        })?;
        loop {
            match receive(&mut self.0).await.map_err(|_| died())? {
                SpawnReply::Progress(line) => (node.progress)(&line),
                SpawnReply::Done => return Ok(()),
                SpawnReply::Failed(error) => return Err(error.into()),
            }
        }
    }

    async fn start(mut self, node: &Node, request: StartRequest) -> Result<Client, Error> {
        let id = request.id.clone();
        self.ask(node, &SpawnRequest::Start(request.into())).await?;
        Client::open(node, &id).await
    }
}

/// What a start restores. A pooled VM can serve any start of its own kind.
#[derive(Clone, PartialEq)]
pub struct VmKind {
    machine: MachineSpec,
    origin: Origin,
}

#[derive(Clone, PartialEq)]
enum Origin {
    /// With the digest of an imported one.
    Image(Option<Digest>),
    Snapshot(Arc<SnapshotRecord>),
}

impl VmKind {
    /// That of a start with `spec` at this moment. It changes when the image or the snapshot is replaced.
    pub fn of(node: &Node, spec: &SandboxSpec) -> Result<Self, Error> {
        let Some(name) = &spec.config().from else {
            let origin = Origin::Image(image_of(node, &spec.machine));
            return Ok(Self { machine: spec.machine.clone(), origin });
        };
        let record = node.snapshots().load(name)?;
        let spec = spec.clone().inherit(&record.meta.config, record.manifest.size, &record.meta.image)?;
        Ok(Self { machine: spec.machine, origin: Origin::Snapshot(record.into()) })
    }

    /// False if the snapshot is not for the tenant, the S3 user or the organization of `spec`.
    pub fn may_be_started_by(&self, spec: &SandboxSpec) -> bool {
        match &self.origin {
            Origin::Image(_) => true,
            Origin::Snapshot(record) => record.meta.may_be_started_by(spec.config()),
        }
    }
}

/// A supervisor with a VM that is restored before anybody has asked for it. Dropping it ends both.
pub struct PooledVm {
    id: String,
    process: SupervisorProcess,
}

impl PooledVm {
    /// Restores a VM of the [`VmKind`] of `spec`. The supervisor gets no secret yet.
    pub async fn start(node: &Node, spec: &SandboxSpec) -> Result<Self, Error> {
        if spec.machine.console.is_some() {
            return Err(Error::Invalid("a pooled guest cannot have a console".into()));
        }
        if spec.config().from.is_none() {
            boot::resolve_boot_inputs(node, &spec.machine).await?;
        }
        let id = new_id()?;
        let mut process = SupervisorProcess::spawn(node)?;
        process.ask(node, &SpawnRequest::Pool { id: id.clone(), spec: spec.machine_only()?.into() }).await?;
        Ok(Self { id, process })
    }

    /// The id that its sandbox will have.
    pub fn id(&self) -> &str {
        &self.id
    }

    /// Whether its VM is still there.
    pub fn is_waiting(&self) -> bool {
        // A supervisor that waits sends nothing, unless it is about to end.
        self.process.0.try_read(&mut [0]).is_err_and(|error| error.kind() == io::ErrorKind::WouldBlock)
    }

    /// Makes it a sandbox with settings of its kind. That has all the checks of any other start.
    pub async fn assign(
        self,
        node: &Node,
        spec: SandboxSpec,
        options: StartOptions,
    ) -> Result<Client, Error> {
        let request = request(node, self.id, StartSource::New(spec.into()), options)?;
        self.process.start(node, request).await
    }

    /// Stops the VM, and waits until it is gone.
    pub async fn stop(mut self) {
        // An error says that the supervisor has ended already.
        if self.process.0.shutdown().await.is_ok() {
            let _ = self.process.0.read_to_end(&mut Vec::new()).await;
        }
    }
}

fn image_of(node: &Node, machine: &MachineSpec) -> Option<Digest> {
    let name = Some(machine.image.as_str()).filter(|name| *name != DEFAULT_IMAGE)?;
    Some(node.images().load(name).ok()??.digest)
}
