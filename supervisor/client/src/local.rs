//! A sandbox whose supervisor runs in this process, and ends with it.

use std::sync::{Arc, Mutex, mpsc};
use std::thread;

use thawbox_api::config::{Alerts, Network, OnExpiry, OrNone, forbid_writes, s3};
use thawbox_api::error::system_error;
use thawbox_api::id::new_id;
use thawbox_api::{Cause, Error, SandboxSpec};
use thawbox_guest_protocol::agent::Op;
use thawbox_protocol::lock;
use thawbox_state::{SnapshotMeta, SnapshotRecord};
use thawbox_supervisor::{Node, OwnedSupervisor, StartOptions, StartRequest, StartSource, Supervisor};
use thawbox_vmm_client::FirstCommand;
use tokio::runtime::Builder;
use tokio::sync::oneshot;

use crate::{Client, spawn};

/// Dropping it removes the sandbox. With a writable S3 mount, the drop blocks until it is removed or paused.
pub struct LocalSandbox(#[expect(dead_code, reason = "it is only dropped")] Owner);

#[expect(dead_code, reason = "they are only dropped")]
enum Owner {
    CallersRuntime(OwnedSupervisor),
    /// On the caller's runtime, uploads could not go on during a drop, nor after the caller's `main` has returned.
    OwnThread(SupervisorThread),
}

struct SupervisorThread {
    /// The thread hears of the drop as the end of this channel, and the drop of the removal as the end of the next.
    in_use: Option<oneshot::Sender<()>>,
    removed: Mutex<mpsc::Receiver<()>>,
}

impl LocalSandbox {
    /// Starts a sandbox, whose guest is woken by the first request.
    pub async fn start(
        node: &Node,
        spec: SandboxSpec,
        command: FirstCommand,
    ) -> Result<(Client, Self), Error> {
        let needs_thread = s3::is_writable(&spec.config().s3);
        let request =
            spawn::request(node, new_id()?, StartSource::New(spec.into()), StartOptions::default())?;
        Self::supervise(node, request, command, needs_thread).await
    }

    /// Starts a copy of the paused sandbox `id` to read from. Its commands are frozen, it has no network, and it can
    /// change nothing outside. Returns `None` if the sandbox is not paused now.
    pub async fn copy_of_pause(node: &Node, id: &str) -> Result<Option<(Client, Self)>, Error> {
        let _guard = node.gc().guard().await?;
        let Some(mut record) = node.sandboxes().dir(id).paused_record()? else { return Ok(None) };
        // A copy would see the files as S3 has them.
        if record.meta.may_have_unsent() {
            return Err(Error::NotFlushed(format!(
                "sandbox {id} was paused before they could be uploaded, so it cannot be read until `thawbox resume {id}`"
            )));
        }
        record.meta = SnapshotMeta { remove_after: None, has_unsent: None, pause: None, ..record.meta };
        let config = &mut record.meta.config;
        forbid_writes(config);
        config.network = Network::default();
        config.secrets.clear();
        config.alerts = Alerts::default();
        config.lease = Some(OrNone(None));
        let (client, owner) = Self::from_record(node, record, StartOptions::default()).await?;
        client.agent().ask(Op::Freeze).await?;
        Ok(Some((client, owner)))
    }

    /// Starts a sandbox from `record`, with the settings in it, which have no writable S3 mounts.
    pub async fn from_record(
        node: &Node,
        record: SnapshotRecord,
        options: StartOptions,
    ) -> Result<(Client, Self), Error> {
        let request = spawn::request(node, new_id()?, StartSource::Fork(record.into()), options)?;
        Self::supervise(node, request, FirstCommand::default(), false).await
    }

    async fn supervise(
        node: &Node,
        request: StartRequest,
        command: FirstCommand,
        needs_thread: bool,
    ) -> Result<(Client, Self), Error> {
        let (supervisor, owner) = if needs_thread {
            let (supervisor, thread) = SupervisorThread::start(node.clone(), request, command).await?;
            (supervisor, Owner::OwnThread(thread))
        } else {
            let owned = OwnedSupervisor::start(node, request, &command).await?;
            (Arc::clone(&owned), Owner::CallersRuntime(owned))
        };
        Ok((Client::local(node, supervisor), Self(owner)))
    }
}

impl SupervisorThread {
    async fn start(
        node: Node,
        request: StartRequest,
        command: FirstCommand,
    ) -> Result<(Arc<Supervisor>, Self), Error> {
        let (in_use, mut dropped) = oneshot::channel();
        let (report, started) = oneshot::channel();
        let (is_running, removed) = mpsc::channel();
        let work = move || {
            let runtime = match Builder::new_current_thread().enable_all().build() {
                Ok(runtime) => runtime,
                Err(cause) => return drop(report.send(Err(Error::System("start a runtime", cause)))),
            };
            runtime.block_on(async {
                let supervisor = tokio::select! {
                    started = OwnedSupervisor::start(&node, request, &command) => match started {
                        Ok(supervisor) => supervisor,
                        Err(error) => return drop(report.send(Err(error))),
                    },
                    _ = &mut dropped => return,
                };
                // Either fails only because the handle has been dropped.
                let _ = report.send(Ok(Arc::clone(&supervisor)));
                let _ = dropped.await;
                if let Err(error) = supervisor.shut_down(OnExpiry::Remove, Cause::Dropped).await {
                    tracing::warn!(%error, "a sandbox that has been dropped is not removed");
                }
                drop(is_running);
                supervisor.finished().await;
            });
            runtime.shutdown_background();
        };
        thread::Builder::new().spawn(work).map_err(system_error("start a thread"))?;
        let thread = Self { in_use: Some(in_use), removed: Mutex::new(removed) };
        Ok((started.await.map_err(|_| spawn::died())??, thread))
    }
}

impl Drop for SupervisorThread {
    fn drop(&mut self) {
        self.in_use.take();
        // Nothing is ever sent.
        let _ = lock(&self.removed).recv();
    }
}
