//! Takes over sandboxes that have no owner, and hands on those of this server.

use std::collections::HashSet;
use std::hash::{BuildHasher, RandomState};
use std::sync::Arc;
use std::time::{Duration, Instant};

use futures_util::{StreamExt, stream};
use thawbox_cluster::objects::{FORMAT, SandboxSpec, State};
use thawbox_cluster::{AuditSegments, Error, Pins, Stored};
use thawbox_protocol::lock;
use thawbox_state::{SandboxBundle, Status};
use thawbox_vmm_client::spawn_blocking;
use tokio::sync::Semaphore;
use tokio::time::sleep;
use tracing::info;

use super::context::{Context, needs_of};
use super::gate::{Hold, Pass};
use super::ledger::OwnedSandboxes;
use super::owned::{Owned, RETRY_DELAY, bundle_subject};
use super::peers::Call;
use crate::error::{ApiError, Reroute};
use crate::sandboxes::{
    ManagedSandbox, Permits, Resume, SandboxManager, SandboxState, ServerRecord, adoption, shutdown,
};
use crate::settings::OnNodeLoss;

/// In the audit log of a sandbox that was running.
const LOST: &str = "its server was lost";
const STRIPES: usize = 64;
/// How many sandboxes a drain moves at once. The others serve requests meanwhile.
const PARALLEL_MOVES: usize = 8;
/// How long a paused sandbox waits for its other requests before it is handed on.
const REQUEST_GRACE: Duration = Duration::from_secs(10);
const RESUME_TIMEOUT: Duration = Duration::from_secs(120);

pub struct Transfers {
    pub context: Arc<Context>,
    pub manager: Arc<SandboxManager>,
    pub owned: Arc<OwnedSandboxes>,
    /// Whoever takes over a sandbox holds the lock that its id hashes to.
    locks: [tokio::sync::Mutex<()>; STRIPES],
    hasher: RandomState,
}

impl Transfers {
    pub fn new(context: &Arc<Context>, manager: &Arc<SandboxManager>, owned: &Arc<OwnedSandboxes>) -> Self {
        Self {
            context: context.clone(),
            manager: manager.clone(),
            owned: owned.clone(),
            locks: std::array::from_fn(|_| Default::default()),
            hasher: RandomState::new(),
        }
    }

    /// Lets a request into the sandbox `id`, which is taken over if it has no owner. `None` if there is no such sandbox.
    pub async fn enter(self: &Arc<Self>, id: &str) -> Result<Option<(Arc<Owned>, Pass)>, ApiError> {
        let owned = match self.owned.get(id) {
            Some(owned) => Some(owned),
            None => {
                let transfers = self.clone();
                let id = id.to_owned();
                // A client that leaves must not end it halfway.
                let taking = tokio::spawn(async move { transfers.take_over(&id).await });
                taking.await.map_err(|panic| ApiError::logged(&panic))??
            }
        };
        let Some(owned) = owned else { return Ok(None) };
        let pass = owned.gate.enter().await.ok_or_else(ApiError::moved)?;
        Ok(Some((owned, pass)))
    }

    async fn take_over(&self, id: &str) -> Result<Option<Arc<Owned>>, ApiError> {
        let _lock = self.locks[self.hasher.hash_one(id) as usize % STRIPES].lock().await;
        let context = &self.context;
        if let Some(owned) = self.owned.get(id) {
            return Ok(Some(owned));
        }
        let Some(object) = context.sandboxes.fetch(id).await? else { return Ok(None) };
        let is_own = context.is_own(&object.spec.server);
        if !is_own && context.membership.alive(object.spec.server.as_deref()).await?.is_some() {
            return Err(ApiError::moved());
        }
        if self.context.is_draining() {
            return Err(ApiError::draining());
        }
        if object.spec.format > FORMAT {
            return Err(ApiError::conflict(
                "a newer thawbox has stored the sandbox, and no such server has room",
            )
            .for_another_server());
        }
        let was_running = object.spec.state == State::Running;
        if was_running && !is_own && context.membership.may_still_act(object.spec.server.as_deref()) {
            return Err(ApiError::moved());
        }
        // After a restart of its container, or a takeover that has failed halfway, the home folder has at least what
        // S3 has. Otherwise, anything there is of an earlier ownership.
        let is_current = is_own && was_running;
        let sandboxes = context.node.sandboxes();
        if !is_current && let Some((_, Status::Paused)) = sandboxes.get(id)? {
            sandboxes.lock_paused(id)?.delete_folder()?;
        }
        let has_log = is_current && context.node.home.audit_logs().path(id).exists();
        let (bundle, audit) = self.download(&object, has_log).await?;

        let spec = SandboxSpec {
            server: Some(context.membership.id.clone()),
            node: Some(context.own.node.clone()),
            epoch: object.spec.epoch + 1,
            ..object.spec.clone()
        };
        let object = context.sandboxes.update(&object, spec).await?.ok_or_else(ApiError::moved)?;
        let (bundle, _pins) = bundle.unzip();
        let is_given_up = was_running && context.settings.on_node_loss == OnNodeLoss::Fail;
        if !is_current || sandboxes.get(id)?.is_none() {
            match bundle.filter(|_| !is_given_up) {
                Some(bundle) => bundle.install(sandboxes.dir(id), was_running.then_some(LOST))?,
                None => context.node.home.audit_logs().end(id, LOST),
            }
        }
        let sandbox = match sandboxes.get(id)? {
            Some((dir, status)) => {
                adoption::adopt(&self.manager, dir, status, 0).ok_or_else(ApiError::failed)?
            }
            None => {
                let record = ServerRecord { tenant: object.spec.tenant.clone(), ..ServerRecord::default() };
                let sandbox = ManagedSandbox::new(sandboxes.dir(id), record, false, Permits::default());
                self.manager.tracker.set_from_folder(&sandbox);
                sandbox
            }
        };
        let event = if was_running { "recovered" } else { "taken_over" };
        context.count(event);
        info!(sandbox = id, tenant = sandbox.tenant, epoch = object.spec.epoch, "{event}");
        let owned = Owned::new(context, &sandbox, object.spec.epoch, audit);
        *lock(&owned.claim) = object.spec.claim.clone().map(|name| (name, None));
        self.owned.insert(owned.clone());
        Ok(Some(owned))
    }

    /// The sandbox's bundle, and what S3 has of its audit log. That is downloaded too, unless this server `has_log`.
    async fn download(
        &self,
        object: &Stored<SandboxSpec>,
        has_log: bool,
    ) -> Result<(Option<(SandboxBundle, Pins)>, AuditSegments), Error> {
        let context = self.context.clone();
        let subject = bundle_subject(&object.name);
        let name = object.spec.bundle.clone();
        let bundle =
            spawn_blocking(move || name.map(|name| context.files.download(&name, &subject)).transpose());
        let archive = self.context.audit.clone();
        let id = object.name.clone();
        let audit = spawn_blocking(move || if has_log { archive.find(&id) } else { archive.download(&id) });
        let (bundle, audit) = tokio::join!(bundle, audit);
        Ok((bundle?, audit?))
    }

    /// For a request that this server has declined: gives up its sandbox, if another server could do better.
    pub async fn decline(self: &Arc<Self>, owned: Arc<Owned>) {
        let Some(object) = self.context.sandboxes.get(&owned.sandbox.id) else { return };
        let others = [self.context.membership.id.clone()].into();
        let has_taker = self.context.place(&needs_of(&object.spec), &others).is_some();
        if self.context.is_draining() || has_taker && owned.sandbox.pause().is_some() {
            let transfers = self.clone();
            let handing = tokio::spawn(async move {
                owned.sandbox.log_failure(transfers.hand_on(&owned, Instant::now() + REQUEST_GRACE).await);
            });
            handing.await.expect("it does not panic");
        }
    }

    /// Leaves a sandbox without an owner, once its requests have ended or the `deadline` has passed. One that is
    /// running stays, except in a drain.
    pub async fn hand_on(&self, owned: &Owned, deadline: Instant) -> Result<(), ApiError> {
        let Some(hold) = owned.gate.hold(deadline).await else { return Ok(()) };
        let sandbox = &owned.sandbox;
        if let SandboxState::Running(running) = self.manager.tracker.settled(sandbox).await? {
            if !self.context.is_draining() {
                return Ok(());
            }
            // A pause that holds unsent writes moves like any other.
            let paused = shutdown::pause(&running.client, &sandbox.dir).await;
            if let SandboxState::Running(_) = self.manager.tracker.reconcile(sandbox) {
                return Ok(paused?);
            }
        }
        // Its object may have been deleted, or an earlier attempt may have landed without an answer.
        let is_own = self.context.sandboxes.get(&sandbox.id).is_some_and(|object| owned.owns(&object.spec));
        if !is_own && sandbox.pause().is_some() {
            self.evict(owned, hold).await;
            return Ok(());
        }
        owned.commit().await?;
        if sandbox.pause().is_some() {
            let give_up = |spec: &mut SandboxSpec| {
                spec.server = None;
                spec.node = None;
                // Only the command line can have resumed it.
                if spec.state == State::Running { Err(Error::Expelled) } else { Ok(()) }
            };
            owned.write(give_up).await?;
            self.evict(owned, hold).await;
            self.context.count("handed_on");
            info!(sandbox = sandbox.id, tenant = sandbox.tenant, "handed_on");
        }
        Ok(())
    }

    /// Forgets a paused sandbox that is no longer this server's.
    pub async fn evict(&self, owned: &Owned, hold: Hold) {
        // Its folder must be gone before it can come back.
        let _lock = self.locks[self.hasher.hash_one(&owned.sandbox.id) as usize % STRIPES].lock().await;
        owned.sandbox.log_failure(self.manager.evict(&owned.sandbox).await);
        hold.close();
        while self.owned.get(&owned.sandbox.id).is_some() {
            sleep(Duration::from_millis(1)).await;
        }
    }

    /// Resumes a sandbox that is moving, on this server. Says whether another should be asked.
    pub async fn resume_here(self: &Arc<Self>, id: &str) -> Result<bool, ApiError> {
        let (owned, pass) = match self.enter(id).await {
            Ok(Some(entered)) => entered,
            Ok(None) => return Ok(false),
            Err(error) => return error.reroute.map(|reroute| reroute == Reroute::Declined).ok_or(error),
        };
        if !owned.sandbox.pause().is_some_and(|pause| pause.timer.is_forced) {
            return Ok(false);
        }
        match self.manager.wake(&owned.sandbox, Resume::OnUse).await {
            Err(error) if error.reroute == Some(Reroute::Declined) => {
                drop(pass);
                self.decline(owned).await;
                Ok(true)
            }
            woken => woken.map(|_| false),
        }
    }

    /// Has the best server with room resume a sandbox that is moving. With none, it stays as it is.
    pub async fn resume_somewhere(self: &Arc<Self>, id: &str) -> Result<(), String> {
        let context = &self.context;
        let mut declined = HashSet::new();
        let taker = |declined: &_| context.place(&needs_of(&context.sandboxes.get(id)?.spec), declined);
        if self.owned.get(id).is_some() && taker(&declined).is_some() {
            if !self.resume_here(id).await.map_err(|error| error.message)? {
                return Ok(());
            }
            declined.insert(context.membership.id.clone());
        }
        while let Some(server) = taker(&declined) {
            let was_declined = if server.name == context.membership.id {
                self.resume_here(id).await.map_err(|error| error.message)?
            } else {
                context.peers.call(&server, Call::Resume(id.into()), RESUME_TIMEOUT).await?
            };
            if !was_declined {
                break;
            }
            declined.insert(server.name.clone());
        }
        Ok(())
    }

    /// Moves the running sandboxes, and makes sure that S3 has all of the paused ones. It keeps trying until then.
    /// Returns the holds on those, which must last until the server has left.
    pub async fn drain(self: &Arc<Self>, grace: Duration) -> Vec<Hold> {
        let deadline = Instant::now() + grace;
        let turns = Semaphore::new(PARALLEL_MOVES);
        let mut holds = Vec::new();
        let mut sealed = HashSet::new();
        loop {
            // A takeover that has begun ends first, and none begins any more.
            for lock in &self.locks {
                drop(lock.lock().await);
            }
            let mut left = self.owned.all();
            left.retain(|owned| !sealed.contains(&owned.sandbox.id));
            if left.is_empty() {
                return holds;
            }
            let is_moving =
                |owned: &Arc<Owned>| owned.sandbox.pause().is_none_or(|pause| pause.timer.is_forced);
            let (moving, paused): (Vec<_>, Vec<_>) = left.into_iter().partition(is_moving);
            let is_last_round = moving.is_empty();
            futures_util::future::join_all(moving.iter().map(|owned| self.move_out(owned, deadline, &turns)))
                .await;
            // Until now, the paused ones could still be listed, removed and handed on.
            if is_last_round {
                let seals = stream::iter(paused).map(|owned| async move { (seal(&owned).await, owned) });
                for (hold, owned) in seals.buffer_unordered(PARALLEL_MOVES).collect::<Vec<_>>().await {
                    if let Some(hold) = hold {
                        holds.push(hold);
                        sealed.insert(owned.sandbox.id.clone());
                    }
                }
            }
            sleep(Duration::from_millis(10)).await;
        }
    }

    async fn move_out(self: &Arc<Self>, owned: &Owned, deadline: Instant, turns: &Semaphore) {
        let sandbox = &owned.sandbox;
        if let SandboxState::Gone = sandbox.state() {
            // The end of its audit log is on its way.
            return owned.gate.closed().await;
        }
        // One that is busy does not keep an idle one waiting.
        drop(owned.gate.hold(deadline).await);
        let _turn = turns.acquire().await;
        match self.hand_on(owned, deadline).await {
            Ok(()) => sandbox.log_failure(self.resume_somewhere(&sandbox.id).await),
            Err(error) => {
                sandbox.log_failure(Err(error));
                sleep(RETRY_DELAY).await;
            }
        }
    }
}

/// Holds back the requests of a paused sandbox, if S3 has all of it.
async fn seal(owned: &Owned) -> Option<Hold> {
    let hold = owned.gate.hold(Instant::now() + REQUEST_GRACE).await?;
    match owned.commit().await {
        Ok(()) | Err(Error::Expelled) => owned.sandbox.pause().map(|_| hold),
        Err(error) => {
            owned.sandbox.log_failure(Err(error));
            sleep(RETRY_DELAY).await;
            None
        }
    }
}
