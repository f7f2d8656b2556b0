//! Sessions and idempotency keys: however many requests race for a key, they get one sandbox.

use std::collections::HashMap;
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use axum::http::StatusCode;
use tokio::sync::watch;

use super::record::{Claim, Key};
use super::starts::Plan;
use super::{Fleet, Member, Record, Resume};
use crate::error::Refusal;
use crate::lock;

/// For how long a client that did not wait can learn why its session failed, and for how many.
const MEMORY: Duration = Duration::from_secs(600);
const MAX_REMEMBERED: usize = 4096;

/// The attempts that are under way or have lately failed, by tenant and key.
pub type Claims = Mutex<HashMap<(String, Key), Attempt>>;

pub struct Attempt {
    request: String,
    began: Instant,
    progress: watch::Receiver<Progress>,
}

/// How far a key's sandbox has come.
#[derive(Clone)]
pub enum Progress {
    /// With the one that is being readied again, if there is one.
    Starting(Option<Arc<Member>>),
    Done(Arc<Member>),
    Failed(Refusal),
}

enum Work {
    Create(Box<Plan>),
    Renew(Arc<Member>, Box<Record>),
}

impl Progress {
    pub async fn outcome(mut progress: watch::Receiver<Self>) -> Result<Arc<Member>, Refusal> {
        match progress.wait_for(|progress| !matches!(progress, Self::Starting(_))).await.as_deref() {
            Ok(Self::Done(member)) => Ok(member.clone()),
            Ok(Self::Failed(refusal)) => Err(refusal.clone()),
            _ => Err(Refusal::draining()),
        }
    }
}

impl Fleet {
    /// Sets about readying the sandbox of `claim`. `describe` gives the record of a new one.
    pub fn claim(
        self: &Arc<Self>,
        tenant: &str,
        claim: Claim,
        describe: impl FnOnce() -> Result<Record, Refusal>,
    ) -> Result<watch::Receiver<Progress>, Refusal> {
        let check = |request: &str| match request == claim.request {
            true => Ok(()),
            false => Err(Refusal::conflict(
                "that key is in use for a sandbox with another user, org, template or setting",
            )),
        };
        let (mut attempts, name) = (lock(&self.claims), (tenant.to_owned(), claim.key.clone()));
        let is_pending = |attempt: &Attempt| matches!(*attempt.progress.borrow(), Progress::Starting(_));
        if let Some(attempt) = attempts.get(&name).filter(|attempt| is_pending(attempt)) {
            return check(&attempt.request).map(|()| attempt.progress.clone());
        }
        let (work, known) = match self.claimant(tenant, &claim.key) {
            Some(member) => {
                let record = member.record().clone();
                check(record.claim.as_ref().map_or("", |claim| &claim.request))?;
                // A template that has gone since does not matter to a sandbox that is still there.
                let record = describe().map_or(record, |new| Record { claim: Some(claim.clone()), ..new });
                (Work::Renew(member.clone(), record.into()), Some(member))
            }
            None => {
                (Work::Create(self.plan(Record { claim: Some(claim.clone()), ..describe()? })?.into()), None)
            }
        };
        let is_crowded = attempts.len() >= MAX_REMEMBERED;
        attempts.retain(|_, attempt| is_pending(attempt) || !is_crowded && attempt.began.elapsed() < MEMORY);
        let (publish, progress) = watch::channel(Progress::Starting(known));
        attempts.insert(
            name.clone(),
            Attempt { request: claim.request, began: Instant::now(), progress: progress.clone() },
        );

        let fleet = self.clone();
        tokio::spawn(async move {
            let outcome = fleet.ready(work).await;
            let mut attempts = lock(&fleet.claims);
            if outcome.is_ok() {
                attempts.remove(&name);
            }
            publish.send_replace(outcome.map_or_else(Progress::Failed, Progress::Done));
        });
        Ok(progress)
    }

    async fn ready(self: &Arc<Self>, work: Work) -> Result<Arc<Member>, Refusal> {
        let plan = match work {
            Work::Create(plan) => *plan,
            Work::Renew(member, record) => match self.wake(&member, Resume::Always).await {
                Ok(Some(live)) => return Ok(live.sandbox.fetch_credentials().await.map(|()| member)?),
                Err(refusal) if refusal.status != StatusCode::NOT_FOUND => return Err(refusal),
                // It has ended just now.
                _ => self.plan(*record)?,
            },
        };
        let member = self.create(plan).await?;
        let is_session = matches!(member.record().claim, Some(Claim { key: Key::Session(_), .. }));
        if let Some(live) = member.live().filter(|_| is_session)
            && let Err(error) = live.sandbox.fetch_credentials().await
        {
            let _ = self.remove(&member).await;
            return Err(error.into());
        }
        Ok(member)
    }

    /// It starts nothing, and is no use of the lease.
    pub fn progress_of(&self, tenant: &str, key: &Key) -> Option<Progress> {
        let attempts = lock(&self.claims);
        let attempt =
            attempts.get(&(tenant.into(), key.clone())).filter(|attempt| attempt.began.elapsed() < MEMORY);
        match (attempt.map(|attempt| attempt.progress.borrow().clone()), self.claimant(tenant, key)) {
            (Some(Progress::Failed(_)) | None, Some(member)) => Some(Progress::Done(member)),
            (progress, _) => progress,
        }
    }

    /// Removes a key's sandbox, once that has started. Says whether the key was known.
    pub async fn release(&self, tenant: &str, key: &Key) -> Result<bool, Refusal> {
        let name = (tenant.to_owned(), key.clone());
        let attempt = lock(&self.claims).get(&name).map(|attempt| attempt.progress.clone());
        let was_known = attempt.is_some();
        if let Some(progress) = attempt
            && Progress::outcome(progress).await.is_err()
        {
            lock(&self.claims).retain(|other, attempt| {
                *other != name || matches!(*attempt.progress.borrow(), Progress::Starting(_))
            });
        }
        match self.claimant(tenant, key) {
            Some(member) => self.remove(&member).await.map(|()| true),
            None => Ok(was_known),
        }
    }

    fn claimant(&self, tenant: &str, key: &Key) -> Option<Arc<Member>> {
        self.select(tenant, |record| record.claim.as_ref().is_some_and(|claim| claim.key == *key)).pop()
    }
}
