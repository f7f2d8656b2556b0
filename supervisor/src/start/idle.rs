//! A VM that is restored before anybody has asked for it. It has no folder, no audit log and no secrets.

use std::time::{Duration, Instant};

use thawbox_api::config::s3;
use thawbox_api::{Command, Error, SandboxSpec};
use thawbox_protocol::guest::agent::{AttachMode, Exec, Op, Reply};
use thawbox_protocol::message::asynchronous::receive;
use thawbox_vmm_client::{Console, FirstCommand, Vm};

use super::builder::{StartedVm, VmBuilder};
use crate::{Node, defaults};

/// How long a login shell gets. It is killed then, and the VM serves all the same.
const WARMUP_TIMEOUT: Duration = Duration::from_secs(20);

/// A VM that waits to become a sandbox. Dropping it stops the VM.
pub struct IdleVm(StartedVm);

impl IdleVm {
    /// Restores a VM for the sandbox `id`. `spec` is only a machine, with no S3 mounts yet.
    pub async fn start(node: &Node, spec: &SandboxSpec, id: &str) -> Result<Self, Error> {
        let likely = FirstCommand::program("python3");
        let started = VmBuilder::new(node, spec, id, &likely)?.start_image(&Console::default()).await?;
        // The pages that a first command would wait for arrive now. An image need not have this shell.
        let shell = Command::new(["/bin/bash", "-l", "-c", "/bin/true; true"]).timeout(WARMUP_TIMEOUT);
        let shell = defaults::apply(
            &started.settings,
            Op::Exec(Exec { attach: AttachMode::Owned, ..shell.as_ref().clone() }),
        )?;
        tokio::time::timeout(2 * WARMUP_TIMEOUT, run(&started.vm, shell))
            .await
            .map_err(|_| Error::Overdue)??;
        started.vm.ask(Op::PrepareSnapshot).await?;
        Ok(Self(started))
    }

    pub fn vm(&self) -> &Vm {
        &self.0.vm
    }

    pub(super) fn assign(self, spec: &SandboxSpec) -> StartedVm {
        let mut started = StartedVm { asked: Instant::now(), ..self.0 };
        if let Some(base) = &mut started.base {
            base.is_new = false;
        }
        started.vm.set_s3_mounts(s3::for_guest(&spec.config().s3));
        started
    }
}

async fn run(vm: &Vm, command: Op) -> Result<(), Error> {
    let mut guest = vm.request(command).await?;
    while let Ok(Reply::Started { .. } | Reply::Output(..)) = receive(&mut guest).await {}
    Ok(())
}
