//! A sandbox's supervisor: its tasks, and what the process that runs them can ask of it.

use std::convert::Infallible;
use std::ops::Deref;
use std::sync::Arc;
use std::time::Duration;

use thawbox_api::config::OnExpiry;
use thawbox_api::control::LeaseChange;
use thawbox_api::{Cause, EndReason, Error};
use thawbox_guest_protocol::agent::Op;
use thawbox_vmm_client::{BaseSnapshot, FirstCommand};
use tokio::net::{UnixListener, UnixStream};
use tokio::runtime::Handle;
use tokio::sync::watch;

use crate::agent::LONG_SILENCE;
use crate::instance::Instance;
use crate::lifecycle::Lifecycle;
use crate::network::ACCEPT_RETRY;
use crate::start::{self, IdleVm, StartReport, StartRequest, StartedSandbox};
use crate::{Node, calls, expiry};

/// How long clients get to read what a sandbox that has ended still has for them.
const DRAIN_TIMEOUT: Duration = Duration::from_secs(5);

/// The supervisor of one running sandbox.
pub struct Supervisor {
    /// How the sandbox was started.
    pub start_report: StartReport,
    lifecycle: Arc<Lifecycle<Instance>>,
    /// Where all of its tasks run, whichever runtime a client is on.
    runtime: Handle,
    /// Each connection holds a receiver.
    connections: watch::Sender<()>,
}

/// Dropping it removes the sandbox at once, unless that has ended.
pub struct OwnedSupervisor(Arc<Supervisor>);

impl OwnedSupervisor {
    /// Starts a sandbox that this process supervises. Its guest is woken by the first request to its agent.
    pub async fn start(node: &Node, request: StartRequest, command: &FirstCommand) -> Result<Self, Error> {
        Self::start_with(node, request, None, command).await
    }

    pub(crate) async fn start_with(
        node: &Node,
        request: StartRequest,
        idle: Option<IdleVm>,
        command: &FirstCommand,
    ) -> Result<Self, Error> {
        // The future is large. Every caller would copy it on its stack, whose pages a supervisor then keeps.
        let StartedSandbox { instance, dir, listener, base, report, remove_after } =
            Box::pin(start::start(node, request, idle, command)).await?;
        let lifecycle = Arc::new(Lifecycle::new(instance, node.clone(), dir));
        if let Some(pid) = remove_after {
            expiry::remove_after(&lifecycle, pid);
        }
        let connections = watch::Sender::default();
        let supervisor =
            Arc::new(Supervisor { start_report: report, lifecycle, runtime: Handle::current(), connections });
        tokio::spawn(Arc::clone(&supervisor).run(listener, base));
        Ok(Self(supervisor))
    }
}

impl Deref for OwnedSupervisor {
    type Target = Arc<Supervisor>;

    fn deref(&self) -> &Self::Target {
        &self.0
    }
}

impl Drop for OwnedSupervisor {
    fn drop(&mut self) {
        if self.end_reason().is_none()
            && let Err(error) = self.lifecycle.remove_now(Cause::Dropped)
        {
            tracing::warn!(%error, "cannot remove a sandbox that has been dropped");
        }
    }
}

impl Supervisor {
    /// The sandbox's id.
    pub fn id(&self) -> &str {
        &self.instance().id
    }

    /// Waits until the guest has shown that it runs.
    pub async fn wake(&self) -> Result<(), Error> {
        let Instance { agent, network, .. } = self.instance();
        let woken = async { network.install_ca(agent).await.and(agent.ask(Op::Ping, LONG_SILENCE).await) };
        woken.await.map(drop).or_else(|error| self.lifecycle.check_running().and(Err(error)))
    }

    /// Serves a control connection in a task of its own, which a client that leaves does not cancel.
    pub fn serve_client(&self, connection: UnixStream) {
        let lifecycle = Arc::clone(&self.lifecycle);
        let presence = self.connections.subscribe();
        self.runtime.spawn(async move {
            if let Err(error) = calls::serve(&lifecycle, connection).await {
                tracing::debug!(%error, "a client has left");
            }
            drop(presence);
        });
    }

    /// For a process that is about to end: tries until the sandbox has been paused or removed, and does not wait
    /// for its VM to go. It fails only if files have not reached S3.
    pub async fn shut_down(&self, action: OnExpiry, cause: Cause) -> Result<(), Error> {
        let lifecycle = Arc::clone(&self.lifecycle);
        let task = self.runtime.spawn(async move { lifecycle.shut_down(action, cause).await });
        task.await.unwrap_or_else(|error| Err(Error::Supervisor(error.to_string())))
    }

    /// Has a removal or a pause give up its uploads to S3, and keep them in the paused sandbox.
    /// Returns whether writes may be unsent.
    pub fn interrupt_uploads(&self) -> bool {
        self.lifecycle.interrupt_uploads()
    }

    /// Why the sandbox has ended, if it has.
    pub fn end_reason(&self) -> Option<EndReason> {
        self.lifecycle.end_reason()
    }

    /// Waits for the sandbox to end.
    pub async fn ended(&self) -> EndReason {
        self.lifecycle.ended().await
    }

    /// Waits until it has ended, its VM is gone, and its clients have had their answers.
    pub async fn finished(&self) {
        self.ended().await;
        self.instance().agent.vm.monitor.stopped().await;
        let drained = tokio::time::timeout(DRAIN_TIMEOUT, self.connections.closed());
        // A client that is slower than that loses the rest.
        let _ = tokio::join!(drained, self.instance().audit.settle());
    }

    /// How many requests its S3 mounts have made.
    pub fn s3_requests(&self) -> u64 {
        self.instance().s3.gateway.as_ref().map_or(0, |gateway| gateway.requests())
    }

    /// What becomes of the sandbox when this process is told to end, unless its start has said so.
    pub(crate) fn default_on_terminate(&self, was_resumed: bool) -> OnExpiry {
        if was_resumed { OnExpiry::Pause } else { self.instance().spec.lease.on_expiry }
    }

    /// Gives the sandbox a fixed end, in the place of its lease.
    pub(crate) fn set_timeout(&self, timeout: Duration) {
        self.instance().lease.change(LeaseChange::Fixed(timeout));
    }

    fn instance(&self) -> &Instance {
        &self.lifecycle.guest
    }

    /// Runs until the monitor has gone. Unless the sandbox has ended by then, that is a crash.
    async fn run(self: Arc<Self>, listener: UnixListener, base: Option<BaseSnapshot>) {
        let instance = self.instance();
        let record_volumes = async {
            if let Err(error) = instance.volumes.follow().await {
                self.lifecycle.crash(&error.to_string());
            }
            std::future::pending::<Infallible>().await
        };
        let cause = tokio::select! {
            never = self.accept(listener) => match never {},
            never = instance.serve() => match never {},
            never = record_volumes => match never {},
            never = expiry::enforce_lease(&self.lifecycle) => match never {},
            cause = instance.agent.vm.monitor.stopped() => cause,
        };
        if let Some(base) = base.filter(|_| cause.is_bad_snapshot()) {
            base.discard();
        }
        // The kernel kills a monitor that outgrows its cgroup, which then cannot say so.
        let is_suspect = instance.spec.machine.isolation.memory.is_some() && cause.has_vanished();
        self.lifecycle.crash(&format!(
            "{cause}{}",
            if is_suspect { "; it may have outgrown limits.memory" } else { "" }
        ));
    }

    async fn accept(&self, listener: UnixListener) -> Infallible {
        loop {
            match listener.accept().await {
                Ok((connection, _)) => self.serve_client(connection),
                Err(error) => {
                    tracing::warn!(%error, "cannot accept a client until a connection ends");
                    tokio::time::sleep(ACCEPT_RETRY).await;
                }
            }
        }
    }
}
