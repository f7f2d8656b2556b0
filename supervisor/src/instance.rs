//! A running VM, with the parts that serve it.

use std::collections::BTreeSet;
use std::convert::Infallible;
use std::pin::pin;
use std::sync::atomic::Ordering;
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use serde_json::json;
use thawbox_api::{Cause, EndReason, Error, SandboxSpec};
use thawbox_audit::{END, PAUSE, ROLLBACK, Source};
use thawbox_guest_protocol::agent::Op;
use thawbox_rootfs::ImageConfig;
use thawbox_state::{PauseMeta, SnapshotMeta, SnapshotRecord};
use thawbox_vmm_client::{Error as VmError, SaveKind, Snapshot};
use tokio::sync::oneshot;

use crate::agent::Agent;
use crate::audit::{AuditSink, CommandAudit, VolumeAudit};
use crate::lease::Lease;
use crate::lifecycle::{Guest, PauseRequest};
use crate::metrics::Metrics;
use crate::network::NetworkState;
use crate::s3::S3Mounts;
use crate::{Node, holds};

/// An id that no command has. With it, [`Op::CheckWrites`] reports only the conflicts that nobody has been told of.
const NO_COMMAND: u32 = 0;
/// How long a removal waits to learn a working set.
const LEARN_TIMEOUT: Duration = Duration::from_secs(2);
/// How long a guest may take to write its dirty data to its disk.
const SYNC_TIMEOUT: Duration = Duration::from_secs(600);

/// The image that a sandbox was started from.
pub struct Image {
    pub name: String,
    pub settings: ImageConfig,
}

/// A sandbox from a start or a resume to its next stop.
pub struct Instance {
    pub id: String,
    pub node: Node,
    pub spec: Arc<SandboxSpec>,
    pub image: Image,
    pub agent: Arc<Agent>,
    pub lease: Arc<Lease>,
    pub audit: Arc<AuditSink>,
    pub volumes: Arc<VolumeAudit>,
    pub commands: Arc<CommandAudit>,
    pub network: Arc<NetworkState>,
    pub s3: Arc<S3Mounts>,
    pub metrics: Metrics,
    /// The command with whose end the sandbox is removed.
    pub main_pid: OnceLock<u32>,
}

impl Instance {
    /// Serves the guest's connections, and keeps watch on it.
    pub async fn serve(&self) -> Infallible {
        tokio::select! {
            never = self.agent.ping_while_awaited() => never,
            never = crate::clock::keep_in_step(&self.agent) => never,
            never = self.network.serve(&self.agent, &self.s3, &self.image.settings) => never,
            never = self.volumes.block_while_unaudited() => never,
            never = holds::raise_alerts(&self.agent, &self.audit, self.spec.alerts.interval) => never,
            never = self.metrics.raise_alerts() => never,
            never = self.learn_from_first_command() => never,
        }
    }

    async fn learn_from_first_command(&self) -> Infallible {
        self.commands.first_command_settled().await;
        self.learn().await;
        std::future::pending().await
    }

    async fn learn(&self) {
        if let Err(error) = self.agent.vm.learn().await {
            tracing::warn!(%error, "cannot learn a working set from this start");
        }
    }

    /// Puts on the disk all that a save without the memory must hold. The commands are frozen.
    async fn sync_disk(&self) -> Result<(), Error> {
        if self.spec.machine.volumes.iter().any(|volume| volume.cow) {
            return Err(Error::Invalid(
                "the disk alone cannot be saved, because the changes to a :cow volume would be lost".into(),
            ));
        }
        match self.agent.vm.ask_within(Op::Sync, SYNC_TIMEOUT).await {
            // The agents in older snapshots sync only as a part of this.
            Err(VmError::Refused(_)) => self.agent.vm.ask_within(Op::PrepareSnapshot, SYNC_TIMEOUT).await?,
            synced => synced?,
        };
        Ok(())
    }

    /// A pause keeps its memory, whatever was asked, if that holds unsent writes.
    async fn choose_pause(&self, pause: &PauseRequest) -> Result<SaveKind, Error> {
        let is_configured = pause.cause == Cause::Expired && self.spec.config().pause_memory == Some(false);
        if pause.unsent.is_some() || !(pause.is_disk_only || is_configured) {
            return Ok(SaveKind::Pause);
        }
        match self.sync_disk().await {
            Ok(()) => Ok(SaveKind::DiskPause),
            Err(error) if pause.is_disk_only => Err(error),
            Err(error) => {
                tracing::warn!(%error, "the pause keeps the memory after all");
                Ok(SaveKind::Pause)
            }
        }
    }

    async fn save_vm(&self, kind: SaveKind, captured: oneshot::Sender<()>) -> Result<Snapshot, Error> {
        self.agent.is_stopped.store(true, Ordering::Relaxed);
        let blobs = self.node.home.blobs();
        let (on_capture, is_captured) = oneshot::channel();
        let pass_on = async {
            // It is dropped, and never sent.
            let _ = is_captured.await;
            self.agent.is_stopped.store(kind.is_pause(), Ordering::Relaxed);
            drop(captured);
        };
        let mut saving = pin!(self.agent.vm.save_and_tell(&blobs, kind, on_capture));
        // A save that gives up on a stalled monitor leaves its thread, and so the sender, behind.
        let saved = tokio::select! {
            saved = &mut saving => saved,
            () = pass_on => saving.await,
        };
        if !kind.is_pause() {
            self.agent.is_stopped.store(false, Ordering::Relaxed);
        } else if saved.is_err() {
            self.resume().await;
        }
        Ok(saved?)
    }

    /// `commands` were running when the VM was captured.
    fn record(
        &self,
        snapshot: Snapshot,
        commands: BTreeSet<u32>,
        pause: Option<&PauseRequest>,
    ) -> SnapshotRecord {
        let config = self.network.config();
        let meta = SnapshotMeta {
            created: thawbox_state::now(),
            image: self.image.name.clone(),
            settings: self.image.settings.clone(),
            size: snapshot.added_bytes,
            network: self.network.proxy.export_state(),
            has_own_rules: self.network.has_own_rules(),
            commands,
            // Whoever resumes it for its unsent files must not see it removed for its command's end again.
            remove_after: pause.filter(|pause| !pause.replaces_removal).and(self.main_pid.get().copied()),
            has_unsent: pause.map(|pause| pause.unsent.is_some()),
            pause: pause.map(|pause| PauseMeta {
                cause: pause.cause,
                lease_left_ms: self.lease.remaining().map(|left| left.as_millis() as u64),
                replaces_removal: pause.replaces_removal,
                is_unfrozen: !self.agent.is_frozen(),
                is_checkpoint: false,
            }),
            sandbox: Some(self.id.clone()),
            tenant: config.tenant.clone(),
            is_published: false,
            s3_user: config.s3.user.clone(),
            s3_org: config.s3.org.clone(),
            origin: Some(snapshot.origin),
            build: None,
            config,
        };
        SnapshotRecord { manifest: snapshot.manifest, meta }.without_unsaved_memory()
    }
}

impl Guest for Instance {
    async fn prepare_save(&self) -> Result<(), Error> {
        self.agent.vm.fetch_remote_layers().await?;
        let _guard = self.node.gc().guard().await?;
        Ok(self.agent.vm.adopt_parent(&self.node.home.blobs()).await?)
    }

    async fn freeze(&self) -> Result<(), Error> {
        self.agent.freeze().await
    }

    async fn thaw(&self) -> Result<(), Error> {
        self.agent.thaw().await
    }

    fn is_hung(&self) -> bool {
        self.agent.check_responsive().is_err()
    }

    fn may_have_unsent(&self) -> bool {
        self.s3.may_have_unsent()
    }

    async fn flush(&self) -> Result<(), String> {
        self.s3.flush().await
    }

    async fn report_lost_writes(&self) {
        if let Some(warning) = self.s3.check_writes(NO_COMMAND).await {
            self.audit.alert(Source::Supervisor, "unsent", &warning);
        }
    }

    async fn save(&self, kind: SaveKind, captured: oneshot::Sender<()>) -> Result<SnapshotRecord, Error> {
        if !kind.has_memory() {
            self.sync_disk().await?;
        }
        let commands = self.commands.running();
        let record = self.record(self.save_vm(kind, captured).await?, commands, None);
        self.audit.record(Source::Supervisor, "save", json!({ "bytes": record.meta.size }));
        Ok(record)
    }

    async fn save_for_pause(&self, pause: PauseRequest) -> Result<SnapshotRecord, Error> {
        if let Some(files) = &pause.unsent {
            let message = format!("pausing sandbox {} with files that have not reached S3: {files}", self.id);
            self.audit.alert(Source::Supervisor, "unsent", &message);
        }
        // A pause resets the connections. So that one which fails does not, nearly all of it is stored before that.
        let kind = self.choose_pause(&pause).await?;
        if self.network.has_connections() {
            let first = if kind.has_memory() { SaveKind::Snapshot } else { SaveKind::Disk };
            self.save_vm(first, oneshot::channel().0).await?;
        }
        self.network.drain().await;
        // It must not run again, or it could confirm an upload that the snapshot does not hold.
        let snapshot = self.save_vm(kind, oneshot::channel().0).await?;
        Ok(self.record(snapshot, self.commands.running(), Some(&pause)))
    }

    async fn resume(&self) {
        if let Err(error) = self.agent.vm.monitor.resume().await {
            tracing::warn!(%error, "cannot let the guest run again after a failed pause");
        }
        self.agent.is_stopped.store(false, Ordering::Relaxed);
    }

    async fn halt(&self) {
        // A sandbox is often removed as soon as its only command has ended.
        if self.commands.has_any_ended() && tokio::time::timeout(LEARN_TIMEOUT, self.learn()).await.is_err() {
            tracing::warn!("the monitor has not said what its guest has touched");
        }
        self.network.drain().await;
        self.metrics.halt_and_review().await;
        self.audit.settle().await;
    }

    fn stop(&self, reason: &EndReason) {
        self.agent.vm.monitor.kill();
        self.volumes.catch_up();
        self.network.record_unfinished();
        if !matches!(reason, EndReason::Paused(_) | EndReason::Unsent(_)) {
            self.commands.abandon_all();
        }
        if let EndReason::RolledBack(rollback) = reason {
            self.audit.record(Source::Supervisor, ROLLBACK, json!(rollback));
        }
        if reason.is_paused() {
            self.audit.close(PAUSE, json!({}));
        } else {
            self.audit.close(END, json!({ "reason": reason.to_string() }));
        }
    }

    fn update_last_pause(&self, meta: &mut SnapshotMeta) {
        self.network.update_last_pause(meta);
    }

    fn alert(&self, error: &Error) {
        tracing::error!(%error, "the sandbox could not be stopped, and runs on");
        match error {
            Error::Unsent(unsent) => self.audit.alert(Source::Supervisor, "unsent", &unsent.to_string()),
            error => {
                let message = format!("sandbox {} runs on, because it could not be paused: {error}", self.id);
                self.audit.alert(Source::Supervisor, "pause_failed", &message);
            }
        }
    }
}
