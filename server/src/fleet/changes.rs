//! What can be done to a sandbox that exists.

use std::sync::Arc;
use std::time::Duration;

use serde_json::json;
use thawbox_sandbox::serving::Term;
use thawbox_sandbox::{Error, State};

use super::record::{self, Moment};
use super::{Fleet, Live, Member, Resume};
use crate::error::Refusal;
use crate::log;
use crate::tenants::{Reach, Wish};

impl Fleet {
    /// Resumes it if need be, and says whether that was so. It lasts at least `timeout` seconds from now.
    pub async fn connect(
        self: &Arc<Self>,
        member: &Arc<Member>,
        timeout: Option<u64>,
    ) -> Result<bool, Refusal> {
        let tenant = member.record().tenant.clone();
        timeout.map_or(Ok(()), |seconds| self.check_timeout(&tenant, seconds))?;
        let _turn = member.turn.lock().await;
        let woken = self.wake_in_turn(member, Resume::Always, timeout).await?;
        let (live, was_paused) = woken.ok_or_else(|| Refusal::missing("sandbox", &member.id))?;
        if let Some(time) = timeout.map(Duration::from_secs) {
            live.sandbox.change_lease(Term::AtLeast(time)).await?;
            member.update(&self.host, |record| {
                record.deadline = record.deadline.map(|end| end.max(record::after(time)))
            })?;
        }
        Ok(was_paused)
    }

    /// It ends this many seconds from now, whatever it is doing then.
    pub async fn set_timeout(self: &Arc<Self>, member: &Arc<Member>, seconds: u64) -> Result<(), Refusal> {
        let (tenant, time) = (member.record().tenant.clone(), Duration::from_secs(seconds));
        self.check_timeout(&tenant, seconds)?;
        let (_turn, live) = self.hold(member).await?;
        member.update(&self.host, |record| {
            (record.timeout, record.deadline) = (Some(seconds), Some(record::after(time)))
        })?;
        match live.sandbox.change_lease(Term::Fixed(time)).await {
            Err(error) if seconds > 0 => Err(error.into()),
            _ => Ok(()),
        }
    }

    /// When it will stop running, unless it has. One with no lease gets the last moment that there is.
    pub async fn end_of(self: &Arc<Self>, member: &Arc<Member>) -> Option<Moment> {
        if member.live().is_none() && self.host.state_of(&member.id) == Some(State::Running) {
            self.wake(member, Resume::IfItWakesOnUse).await.ok()?;
        }
        let left = member.live()?.sandbox.change_lease(Term::Keep).await.ok()?;
        Some(member.record().deadline.or(left.map(record::after)).unwrap_or(Moment::MAX))
    }

    pub async fn set_reach(self: &Arc<Self>, member: &Arc<Member>, network: Reach) -> Result<(), Refusal> {
        let record = member.record().clone();
        self.tenants.check_reach(&record.tenant, &network)?;
        let wish = Wish { network, ..record.wish };
        let (_turn, live) = self.hold(member).await?;
        live.sandbox.set_narrow(wish.network.narrow()).await?;
        Ok(member.update(&self.host, |record| record.wish = wish)?)
    }

    /// Saves it under a name of its tenant's, in the place of any that has that name.
    pub async fn save(self: &Arc<Self>, member: &Arc<Member>, name: &str) -> Result<(), Refusal> {
        let tenant = member.record().tenant.clone();
        let (templates, most) = (self.tenants.templates(&tenant), self.tenants.ceiling(&tenant).snapshots());
        let stored = templates.claim(name)?;
        let (_turn, live) = self.hold(member).await?;
        if templates.own(name).is_none() && templates.all_own()?.len() >= most {
            return Err(Refusal::forbidden(format!(
                "you may have at most {most} snapshots: delete one first"
            )));
        }
        Ok(self.host.save(&live.sandbox, &stored, true).await?)
    }

    pub async fn pause(self: &Arc<Self>, member: &Arc<Member>) -> Result<(), Refusal> {
        let _turn = member.turn.lock().await;
        let is_forced = member.record().rest.is_some_and(|rest| rest.is_forced);
        if self.host.state_of(&member.id) == Some(State::Paused) {
            if !is_forced {
                return Err(Refusal::conflict("the sandbox is paused already"));
            }
            let rest = record::Rest::from_now();
            return Ok(member.update(&self.host, |record| record.rest = Some(rest))?);
        }
        // Its lease may pause it meanwhile.
        let Some((live, _)) = self.wake_in_turn(member, Resume::IfItWakesOnUse, None).await? else {
            return Ok(());
        };
        Ok(self.pause_in_turn(member, &live).await?)
    }

    pub(super) async fn pause_in_turn(&self, member: &Member, live: &Live) -> Result<(), Error> {
        let paused = live.sandbox.pause().await;
        if paused.is_ok() {
            live.sandbox.ended().await;
        }
        self.exists(member);
        paused.or_else(|error| {
            if self.host.state_of(&member.id) == Some(State::Paused) { Ok(()) } else { Err(error) }
        })
    }

    pub async fn remove(&self, member: &Member) -> Result<(), Refusal> {
        let _turn = member.turn.lock().await;
        if !self.exists(member) {
            return Err(Refusal::missing("sandbox", &member.id));
        }
        Ok(self.remove_in_turn(member, "it was removed").await?)
    }

    pub(super) async fn remove_in_turn(&self, member: &Member, reason: &str) -> Result<(), Error> {
        let mut removed = Ok(());
        if let Some(live) = member.live() {
            removed = live.sandbox.close(reason).await;
        }
        // It is paused, though perhaps only since a moment ago.
        if self.exists(member) && member.live().is_none() {
            removed = self.host.remove(&member.id).await;
            log::info(
                "removed",
                json!({ "sandbox": member.id, "tenant": member.record().tenant, "reason": reason }),
            );
            self.exists(member);
        }
        removed
    }

    pub(super) async fn remove_expired(&self) {
        let is_due = |member: &Member| member.record().expiry().is_some_and(|end| end <= record::now());
        for member in self.all().into_iter().filter(|member| is_due(member)) {
            let Ok(_turn) = member.turn.try_lock() else { continue };
            if is_due(&member)
                && self.exists(&member)
                && self.host.state_of(&member.id) == Some(State::Paused)
                && let Err(error) = self.remove_in_turn(&member, "its time ran out while it was paused").await
            {
                log::error("failure", json!({ "sandbox": member.id, "error": error.to_string() }));
            }
        }
    }
}
