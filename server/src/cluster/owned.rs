//! A sandbox that this server owns, and the copy of it in Kubernetes and S3 from which another could take over.
//!
//! The object says `running` before the guest runs, and `paused` only once that pause is in S3. So a server that finds
//! the owner gone never takes an old state for the latest.

use std::convert::Infallible;
use std::pin::pin;
use std::sync::atomic::Ordering;
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use futures_util::TryFutureExt;
use futures_util::future::maybe_done;
use thawbox_cluster::objects::{ClaimSpec, FORMAT, SandboxSpec, State};
use thawbox_cluster::{AuditSegments, Error, Seat, Uploaded};
use thawbox_protocol::lock;
use thawbox_state::SandboxBundle;
use thawbox_store::Digest;
use thawbox_vmm_client::spawn_blocking;
use tokio::sync::Semaphore;
use tokio::time::{sleep, timeout};

use super::claims;
use super::context::Context;
use super::gate::Gate;
use super::summary::Summary;
use crate::optional_file;
use crate::sandboxes::{ManagedSandbox, SandboxState};
use crate::settings::OnNodeLoss;

pub const RETRY_DELAY: Duration = Duration::from_secs(2);
/// How often the audit log of a running sandbox is uploaded, if it has grown.
const AUDIT_INTERVAL: Duration = Duration::from_secs(10);
const TICK: Duration = Duration::from_secs(1);

/// So that checkpoints leave most of the host to the guests.
static CHECKPOINTS: Semaphore = Semaphore::const_new(2);
/// After this, a checkpoint no longer keeps others waiting. A guest can make its own slow.
const CHECKPOINT_TURN: Duration = Duration::from_secs(2);

pub struct Owned {
    pub sandbox: Arc<ManagedSandbox>,
    pub gate: Gate,
    /// It is taken and freed under this lock.
    pub seat: tokio::sync::Mutex<Option<Seat>>,
    /// The name of its key's claim, and what that was before this sandbox, if it was bound here.
    pub claim: Mutex<Option<(String, Option<ClaimSpec>)>>,
    context: Arc<Context>,
    epoch: u32,
    /// The latest bundle in S3, with the digest of its content. It is held for the length of a commit.
    bundle: tokio::sync::Mutex<Option<(Digest, Uploaded)>>,
    audit: Arc<Mutex<AuditSegments>>,
    /// Held while the object is read and written.
    writing: tokio::sync::Mutex<()>,
}

/// What the record of the sandbox `id` in S3 is about.
pub fn bundle_subject(id: &str) -> String {
    format!("the bundle of sandbox {id}")
}

impl Owned {
    pub fn new(
        context: &Arc<Context>,
        sandbox: &Arc<ManagedSandbox>,
        epoch: u32,
        audit: AuditSegments,
    ) -> Arc<Self> {
        Arc::new(Self {
            sandbox: sandbox.clone(),
            gate: Gate::new(),
            seat: Default::default(),
            claim: Mutex::default(),
            context: context.clone(),
            epoch,
            bundle: Default::default(),
            audit: Arc::new(audit.into()),
            writing: Default::default(),
        })
    }

    /// Whether `spec` is of this ownership.
    pub fn owns(&self, spec: &SandboxSpec) -> bool {
        self.context.is_own(&spec.server) && spec.epoch == self.epoch
    }

    /// Changes the object. Fails with [`Error::Expelled`] if that is gone, or is another's.
    pub async fn write(&self, change: impl Fn(&mut SandboxSpec) -> Result<(), Error>) -> Result<(), Error> {
        let _writing = self.writing.lock().await;
        let objects = &self.context.sandboxes;
        loop {
            let object = objects
                .get(&self.sandbox.id)
                .filter(|object| self.owns(&object.spec))
                .ok_or(Error::Expelled)?;
            let mut spec = object.spec.clone();
            change(&mut spec)?;
            if spec == object.spec || objects.update(&object, spec).await?.is_some() {
                return Ok(());
            }
        }
    }

    /// Puts in `spec` what the server knows of the sandbox without its pause.
    pub fn describe(&self, summary: &Summary, spec: &mut SandboxSpec) -> Result<(), Error> {
        spec.pauses_on_expiry = self.sandbox.pauses_on_expiry;
        spec.salt.clone_from(&self.sandbox.record().token_salt);
        spec.started = self.sandbox.record().started;
        summary.write_to(&self.context, &self.sandbox.id, spec)
    }

    /// Brings the copy up to date. For a sandbox that is gone, it does not wait for S3.
    pub async fn commit(&self) -> Result<(), Error> {
        if let SandboxState::Gone = self.sandbox.state() {
            return tokio::try_join!(self.free_seat(), self.delete_object()).map(drop);
        }
        let (freed, stored) = tokio::join!(self.free_seat(), self.store());
        stored.and(freed)
    }

    async fn store(&self) -> Result<(), Error> {
        let mut bundle = self.bundle.lock().await;
        let pause = self.sandbox.pause();
        let (has_pause, audited) = tokio::join!(self.upload_bundle(&mut bundle), self.upload_audit());
        let stored_pause = pause.filter(|_| matches!((&has_pause, &audited), (Ok(true), Ok(()))));
        let summary = Summary::of(&self.sandbox).await;
        let change = |spec: &mut SandboxSpec| {
            if let Some((_, uploaded)) = &*bundle {
                spec.bundle = Some(uploaded.name.to_string());
                spec.objects.clone_from(&uploaded.objects);
                spec.format = FORMAT;
            }
            match (self.sandbox.state(), &stored_pause) {
                (SandboxState::Paused(now), Some(stored)) if now.stopped == stored.stopped => {
                    spec.state = if stored.timer.is_forced { State::Moving } else { State::Paused };
                    spec.expires = self.sandbox.expiry().filter(|_| spec.state == State::Paused);
                }
                (SandboxState::Running(_), _) => {
                    spec.state = State::Running;
                    spec.expires = None;
                }
                _ => {}
            }
            self.describe(&summary, spec)
        };
        self.write(change).await?;
        has_pause.and(audited)
    }

    /// Says whether what is now in S3 is a pause, and not only something to go back to.
    async fn upload_bundle(&self, latest: &mut Option<(Digest, Uploaded)>) -> Result<bool, Error> {
        let guard = self.context.node.gc().guard().await?;
        let context = self.context.clone();
        let dir = self.sandbox.dir.clone();
        let known = latest.as_ref().map(|(digest, _)| *digest);
        let upload = move || {
            let Some(bundle) = SandboxBundle::read(&dir)? else { return Ok((false, None)) };
            let digest = bundle.digest();
            if known == Some(digest) {
                return Ok((bundle.is_paused(), None));
            }
            let pins = context.files.pin(&bundle.manifests()?, &[context.node.home.blobs()])?;
            drop(guard);
            let uploaded = context.files.upload(&bundle_subject(&dir.id), &bundle, pins)?;
            Ok::<_, Error>((bundle.is_paused(), Some((digest, uploaded))))
        };
        let (is_paused, new) = spawn_blocking(upload).await?;
        if new.is_some() {
            *latest = new;
        }
        Ok(is_paused)
    }

    async fn upload_audit(&self) -> Result<(), Error> {
        let archive = self.context.audit.clone();
        let segments = self.audit.clone();
        let id = self.sandbox.id.clone();
        let epoch = self.epoch;
        spawn_blocking(move || archive.upload(&id, epoch, &mut lock(&segments))).await
    }

    /// A sandbox that a drain has paused keeps its seat for its next server.
    async fn free_seat(&self) -> Result<(), Error> {
        let mut seat = self.seat.lock().await;
        let is_unneeded = match self.sandbox.state() {
            SandboxState::Paused(pause) => !pause.timer.is_forced,
            state => matches!(state, SandboxState::Gone),
        };
        let has_left =
            self.context.sandboxes.get(&self.sandbox.id).is_some_and(|object| !self.owns(&object.spec));
        match seat.take_if(|_| is_unneeded && !has_left) {
            Some(seat) => self.context.seats.release(&self.sandbox.tenant, seat).await,
            None => Ok(()),
        }
    }

    async fn delete_object(&self) -> Result<(), Error> {
        let _writing = self.writing.lock().await;
        let Context { sandboxes: objects, .. } = &*self.context;
        let id = &self.sandbox.id;
        if objects.get(id).is_some_and(|object| !self.owns(&object.spec)) {
            return Err(Error::Expelled);
        }
        let claim = lock(&self.claim).clone();
        if let Some((name, before)) = claim {
            let before = before.filter(|_| !self.sandbox.has_run.load(Ordering::Relaxed));
            claims::unbind(&self.context, &name, id, before).await?;
            *lock(&self.claim) = None;
        }
        while let Some(object) = objects.get(id) {
            if !self.owns(&object.spec) {
                return Err(Error::Expelled);
            }
            objects.delete(&object).await?;
        }
        Ok(())
    }

    /// Keeps the copy up to date, until the sandbox has ended or has left.
    pub async fn keep(&self) {
        tokio::select! {
            biased;
            () = self.gate.closed() => {}
            () = self.follow_changes() => {}
            never = self.take_checkpoints() => match never {},
        }
        self.gate.close();
        let log = self.context.node.home.audit_logs().path(&self.sandbox.id);
        self.sandbox.log_failure(optional_file::remove(&log).map(drop));
    }

    async fn follow_changes(&self) {
        let mut changes = self.sandbox.changes();
        let mut has_failed = false;
        let mut has_changed = true;
        loop {
            let state = changes.borrow_and_update().clone();
            let ended = async {
                drop(self.sandbox.changes().wait_for(|state| matches!(state, SandboxState::Gone)).await)
            };
            let outcome = match state {
                SandboxState::Starting | SandboxState::Connecting => Ok(()),
                SandboxState::Gone => match self.commit().and_then(|()| self.upload_audit()).await {
                    Ok(()) | Err(Error::Expelled) => return,
                    failed => failed,
                },
                _ => tokio::select! {
                    outcome = self.update(has_changed || has_failed) => outcome,
                    () = ended => continue,
                },
            };
            if let Err(error) = &outcome {
                self.context.count("commit_failed");
                if !has_failed {
                    tracing::error!(sandbox = self.sandbox.id, %error, "not_stored");
                }
            }
            has_failed = outcome.is_err();
            let wait = match state {
                _ if has_failed => RETRY_DELAY,
                SandboxState::Running(_) => AUDIT_INTERVAL,
                _ => Duration::MAX,
            };
            has_changed = timeout(wait, changes.changed()).await.is_ok();
        }
    }

    /// A sandbox that has only run on, or only started, needs no new bundle.
    async fn update(&self, has_changed: bool) -> Result<(), Error> {
        if has_changed && (self.sandbox.dir.has_last_pause() || self.sandbox.running().is_none()) {
            return self.commit().await;
        }
        let summary = Summary::of(&self.sandbox).await;
        self.write(|spec| self.describe(&summary, spec)).await?;
        if has_changed { Ok(()) } else { self.upload_audit().await }
    }

    async fn take_checkpoints(&self) -> Infallible {
        let settings = &self.context.settings;
        if settings.on_node_loss == OnNodeLoss::Fail {
            return std::future::pending().await;
        }
        loop {
            let is_running = |state: &SandboxState| matches!(state, SandboxState::Running(_));
            drop(self.sandbox.changes().wait_for(is_running).await);
            let mut latest = Instant::now();
            // Of the request that has resumed it, only the end comes later.
            while let Some(running) = self.sandbox.running() {
                let has_rested =
                    |used: Instant| used > latest && used.elapsed() >= settings.checkpoint_after.0;
                if self.gate.last_use().is_some_and(has_rested)
                    || latest.elapsed() >= settings.checkpoint_interval.0
                {
                    let turn = CHECKPOINTS.acquire().await;
                    latest = Instant::now();
                    let mut checkpoint = pin!(maybe_done(running.client.checkpoint()));
                    let _ = timeout(CHECKPOINT_TURN, checkpoint.as_mut()).await;
                    drop(turn);
                    checkpoint.as_mut().await;
                    match checkpoint.take_output().expect("it is done") {
                        Ok(()) => {
                            self.context.count("checkpoint");
                            self.sandbox.note_change();
                        }
                        Err(_) if running.client.has_ended() => {}
                        Err(error) => tracing::warn!(sandbox = self.sandbox.id, %error, "no_checkpoint"),
                    }
                }
                sleep(TICK).await;
            }
        }
    }
}
