//! Deals with what no request comes for: the sandboxes and claims of servers that have gone, and those that have expired.

use std::collections::{HashMap, HashSet};
use std::convert::Infallible;
use std::sync::Arc;
use std::time::{Duration, Instant};

use futures_util::FutureExt;
use futures_util::future::BoxFuture;
use thawbox_api::Cause;
use thawbox_cluster::objects::{ClaimSpec, FORMAT, Purpose, SandboxSpec, State, TemplateKind};
use thawbox_cluster::{Error, Stored};
use tokio::task::JoinSet;

use super::claims;
use super::context::Context;
use super::owned::Owned;
use super::store_claim;
use super::transfers::Transfers;
use crate::sandboxes::sessions::MEMORY_MILLIS;
use crate::sandboxes::{FAILURE_MEMORY, SandboxState};
use crate::time;

const INTERVAL: Duration = Duration::from_secs(1);
/// How long a chore is left alone after it has been tried.
const RETRY_DELAY: Duration = Duration::from_secs(5);
const MAX_CHORES: usize = 16;
/// A paused sandbox that nobody has asked for this long leaves the node's disk.
const KEEP_PAUSED: Duration = Duration::from_secs(15 * 60);

/// The name of the object that it is about, and the work. Its error is for the log.
type Chore = (String, BoxFuture<'static, Result<(), String>>);

pub async fn run(transfers: Arc<Transfers>) -> Infallible {
    let mut running = JoinSet::new();
    // With the time at which each has ended.
    let mut tried = HashMap::<String, Option<Instant>>::new();
    let mut ticks = tokio::time::interval(INTERVAL);
    let mut waiting = Vec::new();
    loop {
        tokio::select! {
            _ = ticks.tick() => {
                tried.retain(|_, ended| ended.is_none_or(|time| time.elapsed() < RETRY_DELAY));
                waiting = chores(&transfers);
            }
            Some(Ok(name)) = running.join_next() => drop(tried.insert(name, Some(Instant::now()))),
        }
        while running.len() < MAX_CHORES
            && let Some((name, work)) = waiting.pop()
        {
            if tried.contains_key(&name) {
                continue;
            }
            tried.insert(name.clone(), None);
            // A drain ends the janitor, and must not end a resume halfway.
            let work = tokio::spawn(work);
            running.spawn(async move {
                if let Ok(Err(error)) = work.await {
                    tracing::warn!(object = name, error, "failure");
                }
                name
            });
        }
    }
}

fn chores(transfers: &Arc<Transfers>) -> Vec<Chore> {
    let context = &transfers.context;
    let servers = context.membership.servers.filter(|_| true);
    let alive: HashSet<_> = servers.iter().map(|server| &server.name).collect();
    let falls_here = context.membership.chores();
    // What has no owner falls to one of the others.
    let is_for_here =
        |name: &str, owner: &Option<String>| match owner.as_ref().filter(|id| alive.contains(id)) {
            Some(_) => context.is_own(owner),
            None => falls_here(name),
        };
    let now = time::now();
    let mut chores = Vec::<Chore>::new();

    for claim in context.claims.filter(|claim| {
        is_stale(context, &claim.spec, &alive, now) && is_for_here(&claim.name, &claim.spec.server)
    }) {
        chores.push((claim.name.clone(), remove_claim(context.clone(), claim).map(as_text).boxed()));
    }
    if context.claims.get(&store_claim::name(&context.settings)).is_none() {
        let context = context.clone();
        let restore =
            async move { store_claim::create(&context.claims, &context.settings, &context.folder).await };
        chores.push(("store".into(), restore.map(as_text).boxed()));
    }
    let has_users = |monitor: &String| servers.iter().any(|server| server.spec.monitor == *monitor);
    let is_unused = |base: &Stored<_>| {
        let thawbox_cluster::objects::TemplateSpec { kind, monitor, .. } = &base.spec;
        *kind == TemplateKind::Base
            && !has_users(monitor)
            && base.seen.elapsed() > RETRY_DELAY
            && falls_here(&base.name)
    };
    for base in context.templates.filter(is_unused) {
        let context = context.clone();
        chores.push((
            base.name.clone(),
            async move { as_text(context.templates.delete(&base).await.map(drop)) }.boxed(),
        ));
    }
    let owned = transfers.owned.all();
    let owned_ids: HashSet<_> = owned.iter().map(|owned| &owned.sandbox.id).collect();
    for owned in &owned {
        chores.extend(review_owned(transfers, owned).map(|work| (owned.sandbox.id.clone(), work)));
    }
    let is_due = |Stored { name, spec, .. }: &Stored<SandboxSpec>| {
        let is_due = match spec.state {
            State::Moving => true,
            State::Running => !owned_ids.contains(name),
            State::Paused => spec.expires.is_some_and(|time| time <= now) && !owned_ids.contains(name),
        };
        is_due && spec.format <= FORMAT && is_for_here(name, &spec.server)
    };
    // They come last, and so are taken first.
    for object in context.sandboxes.filter(is_due) {
        let transfers = transfers.clone();
        let id = object.name.clone();
        let work = async move {
            match object.spec.state {
                State::Moving => transfers.resume_somewhere(&object.name).await,
                // Its new owner rolls it back or removes it, as a single host would.
                _ => match transfers.enter(&object.name).await {
                    Err(error) if error.reroute.is_none() => Err(error.message),
                    _ => Ok(()),
                },
            }
        };
        chores.push((id, work.boxed()));
    }
    chores
}

fn as_text(outcome: Result<(), impl ToString>) -> Result<(), String> {
    outcome.map_err(|error| error.to_string())
}

/// Whether a claim seems to be of no more use.
fn is_stale(context: &Context, claim: &ClaimSpec, alive: &HashSet<&String>, now: u64) -> bool {
    let is_abandoned = claim.server.as_ref().is_none_or(|id| !alive.contains(id));
    let sandbox = || context.sandboxes.get(claim.sandbox.as_ref()?);
    let is_older = |millis: u64| claim.updated.saturating_add(millis) < now;
    match claim.purpose {
        Purpose::Seat => {
            (is_abandoned || !context.seats.is_used(claim))
                && sandbox().is_none_or(|object| object.spec.state != State::Moving)
        }
        Purpose::Session if claim.sandbox.is_some() => is_older(MEMORY_MILLIS) && sandbox().is_none(),
        Purpose::Session | Purpose::Idempotency => {
            is_older(FAILURE_MEMORY.as_millis() as u64) && sandbox().is_none()
        }
        Purpose::Builds => is_abandoned,
        Purpose::Store => false,
    }
}

/// The copies can lag, so it first asks what it must be sure of.
async fn remove_claim(context: Arc<Context>, claim: Arc<Stored<ClaimSpec>>) -> Result<(), Error> {
    let is_held = !context.is_own(&claim.spec.server)
        && context.membership.alive(claim.spec.server.as_deref()).await?.is_some();
    let is_needed = match (claim.spec.purpose, &claim.spec.sandbox) {
        (Purpose::Seat, Some(id)) => {
            context.sandboxes.fetch(id).await?.is_some_and(|object| object.spec.state == State::Moving)
        }
        _ => claims::sandbox_of(&context, &claim, false).await?.is_some(),
    };
    if !is_held && !is_needed {
        context.claims.delete(&claim).await?;
    }
    Ok(())
}

fn review_owned(
    transfers: &Arc<Transfers>,
    owned: &Arc<Owned>,
) -> Option<BoxFuture<'static, Result<(), String>>> {
    let is_paused = match owned.sandbox.state() {
        SandboxState::Paused(_) => true,
        SandboxState::Running(_) => false,
        _ => return None,
    };
    let object = transfers.context.sandboxes.get(&owned.sandbox.id);
    let is_deleted = object.is_none();
    let is_lost = object.is_some_and(|object| !owned.owns(&object.spec));
    if !(is_deleted || is_lost || is_paused && owned.gate.last_request().elapsed() > KEEP_PAUSED) {
        return None;
    }
    let transfers = transfers.clone();
    let owned = owned.clone();
    Some(Box::pin(async move {
        let remove = async |cause| as_text(transfers.manager.remove(&owned.sandbox, cause).await);
        match (is_deleted, is_lost, is_paused) {
            // The operator has deleted its object.
            (true, ..) => remove(Cause::Requested).await,
            // A write that gave it up has landed, though its answer was lost.
            (_, true, true) => {
                if let Some(hold) = owned.gate.hold(Instant::now()).await {
                    transfers.evict(&owned, hold).await;
                }
                Ok(())
            }
            (_, true, false) => remove(Cause::Discarded).await,
            _ => as_text(transfers.hand_on(&owned, Instant::now() + RETRY_DELAY).await),
        }
    }))
}
