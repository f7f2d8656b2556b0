//! Creating, resuming and forking.

use std::sync::{Arc, OnceLock};
use std::time::{Duration, Instant};

use serde_json::json;
use thawbox_sandbox::serving::{Term, random_hex};
use thawbox_sandbox::{Config, Error, Host, Sandbox, State};

use super::record::{self, FORMAT};
use super::seats::Seat;
use super::{Fleet, Live, Member, Record};
use crate::error::Refusal;
use crate::log;
use crate::tenants::Wish;

/// The least that a sandbox with a timeout gets when a request resumes it.
const RESUMED_TIMEOUT: u64 = 300;
const TOKEN_BYTES: usize = 24;

/// A start that has been granted.
pub struct Plan {
    record: Record,
    config: Config,
    seat: Seat,
}

/// When a paused sandbox is resumed for a request.
#[derive(Clone, Copy, PartialEq)]
pub enum Resume {
    /// If its client has asked for that, or does not know that it is paused.
    IfItWakesOnUse,
    Always,
}

/// A host whose notices name the sandbox that they are about, once that has an id.
fn reporting(host: &Host) -> (Host, Arc<OnceLock<String>>) {
    let id = Arc::new(OnceLock::<String>::new());
    let known = id.clone();
    let report =
        move |notice: &str| log::warn("notice", json!({ "sandbox": known.get(), "message": notice }));
    (host.clone().with_progress(report), id)
}

impl Fleet {
    /// Makes all the checks that need no waiting, and takes a seat.
    pub fn plan(&self, mut record: Record) -> Result<Plan, Refusal> {
        let config;
        (config, record.size) = self.tenants.grant(&record.tenant, &record.wish)?;
        record.timeout.map_or(Ok(()), |seconds| self.check_timeout(&record.tenant, seconds))?;
        Ok(Plan { seat: self.seat_for_new(&record.tenant)?, record, config })
    }

    pub fn check_timeout(&self, tenant: &str, seconds: u64) -> Result<(), Refusal> {
        match self.tenants.ceiling(tenant).timeout().as_secs() {
            most if seconds > most => {
                Err(Refusal::invalid(format!("a timeout can be at most {most} seconds")))
            }
            _ => Ok(()),
        }
    }

    fn seat(&self, tenant: &str) -> Result<Seat, Refusal> {
        let seat = self.seats.take(tenant, self.tenants.ceiling(tenant).sandboxes);
        // In this order, a shutdown that finds no seat taken has missed no start.
        if self.draining.is_cancelled() { Err(Refusal::draining()) } else { seat }
    }

    fn seat_for_new(&self, tenant: &str) -> Result<Seat, Refusal> {
        let most = self.tenants.ceiling(tenant).paused();
        let is_paused = |member: &Arc<Member>| {
            let record = member.record();
            record.tenant == tenant && record.rest.is_some()
        };
        let paused = Vec::from_iter(self.all().into_iter().filter(is_paused));
        // The command line may have removed some, which only the disk knows.
        if paused.len() > most && paused.iter().filter(|member| self.exists(member)).count() > most {
            return Err(Refusal::full(format!(
                "you have more than {most} paused sandboxes: remove some first"
            )));
        }
        self.seat(tenant)
    }

    pub async fn create(
        self: &Arc<Self>,
        Plan { record, config, seat }: Plan,
    ) -> Result<Arc<Member>, Refusal> {
        let (began, (host, id)) = (Instant::now(), reporting(&self.host));
        let spare = self.pools.iter().find_map(|pool| pool.take(&self.host, &config));
        let source = if spare.is_some() { "pool" } else { "restore" };
        let start = async {
            match spare {
                Some(spare) => host.start_spare(spare, &config).await,
                None => host.start(&config).await,
            }
        };
        let sandbox = self
            .closing
            .run_until_cancelled(start)
            .await
            .ok_or_else(Refusal::draining)?
            .map_err(failed_start)?;
        id.get_or_init(|| sandbox.id().into());
        self.welcome(sandbox, record, seat, (source, began)).await
    }

    /// Starts `count` copies, each of which can fail by itself. They can only read what the original can change.
    pub async fn fork(
        self: &Arc<Self>,
        member: &Arc<Member>,
        count: usize,
        timeout: Option<u64>,
    ) -> Result<Vec<Result<Arc<Member>, Refusal>>, Refusal> {
        let (_turn, live) = self.hold(member).await?;
        let original = member.record().clone();
        timeout.map_or(Ok(()), |seconds| self.check_timeout(&original.tenant, seconds))?;
        let wish = Wish { is_read_only: true, ..original.wish };
        let record = Record { wish, claim: None, timeout, rest: None, ..original };
        let config = self.tenants.config(&record.tenant, &record.wish)?;
        let seats = (0..count).map(|_| self.seat_for_new(&record.tenant)).collect::<Result<Vec<_>, _>>()?;
        let (hosts, ids): (_, Vec<_>) = (0..count).map(|_| reporting(&self.host)).unzip();
        let (began, mut forks) = (Instant::now(), Vec::new());
        let started = self.host.fork_here(&live.sandbox, &config, hosts).await?;
        for ((sandbox, seat), id) in started.into_iter().zip(seats).zip(ids) {
            forks.push(match sandbox.inspect(|sandbox| _ = id.set(sandbox.id().into())) {
                Ok(sandbox) => self.welcome(sandbox, record.clone(), seat, ("fork", began)).await,
                Err(error) => Err(failed_start(error)),
            });
        }
        Ok(forks)
    }

    /// If this fails, the sandbox is dropped, and gone.
    async fn welcome(
        self: &Arc<Self>,
        sandbox: Sandbox,
        record: Record,
        seat: Seat,
        start: (&'static str, Instant),
    ) -> Result<Arc<Member>, Refusal> {
        let (access_token, traffic_token) = (random_hex(TOKEN_BYTES)?, random_hex(TOKEN_BYTES)?);
        let timeout = record.timeout.map(Duration::from_secs);
        let member = Member::new(
            sandbox.id().into(),
            Record { format: FORMAT, access_token, traffic_token, ..record },
        );
        self.begin_run(&member, &sandbox, timeout, start).await.map_err(failed_start)?;
        self.enlist(&member, sandbox, Some(seat));
        Ok(member)
    }

    async fn begin_run(
        &self,
        member: &Member,
        sandbox: &Sandbox,
        timeout: Option<Duration>,
        (source, began): (&'static str, Instant),
    ) -> Result<(), Error> {
        let stored = member.update(&self.host, |record| {
            (record.started, record.deadline, record.rest) =
                (record::now(), timeout.map(record::after), None);
        });
        if let Some(timeout) = timeout {
            sandbox.change_lease(Term::Fixed(timeout)).await?;
        }
        self.metrics.note_start(source, began.elapsed());
        let ms = began.elapsed().as_millis() as u64;
        log::info(
            "started",
            json!({ "sandbox": member.id, "tenant": member.record().tenant, "source": source, "ms": ms }),
        );
        stored
    }

    /// Counts as a use, and returns its VM unless it stays paused.
    pub async fn wake(
        self: &Arc<Self>,
        member: &Arc<Member>,
        resume: Resume,
    ) -> Result<Option<Arc<Live>>, Refusal> {
        // While it is being paused or removed, this waits for the outcome.
        if let Some(live) = member.live()
            && live.sandbox.change_lease(Term::Use).await.is_ok()
        {
            return Ok(Some(live));
        }
        let _turn = member.turn.lock().await;
        Ok(self.wake_in_turn(member, resume, None).await?.map(|(live, _)| live))
    }

    /// As [`Self::wake`], for a change that nothing else may come between. A paused one is a conflict.
    pub(super) async fn hold<'a>(
        self: &Arc<Self>,
        member: &'a Arc<Member>,
    ) -> Result<(tokio::sync::MutexGuard<'a, ()>, Arc<Live>), Refusal> {
        let turn = member.turn.lock().await;
        let woken = self.wake_in_turn(member, Resume::IfItWakesOnUse, None).await?;
        Ok((turn, woken.ok_or_else(|| Refusal::conflict("the sandbox is paused: connect to it first"))?.0))
    }

    /// Also says whether it had to be resumed. If so it gets `timeout`, unless it has a lease.
    pub(super) async fn wake_in_turn(
        self: &Arc<Self>,
        member: &Arc<Member>,
        resume: Resume,
        timeout: Option<u64>,
    ) -> Result<Option<(Arc<Live>, bool)>, Refusal> {
        if let Some(live) = member.live() {
            match live.sandbox.change_lease(Term::Use).await {
                Ok(_) => return Ok(Some((live, false))),
                Err(error) if !live.sandbox.has_ended() => return Err(error.into()),
                Err(_) => {}
            }
        }
        if !self.exists(member) {
            return Err(Refusal::missing("sandbox", &member.id));
        }
        if self.host.state_of(&member.id) == Some(State::Running) {
            // The command line has resumed it, and has given it a supervisor and a lease.
            let sandbox = self.host.open(&member.id).await?;
            member.update(&self.host, |record| (record.deadline, record.rest) = (None, None))?;
            return Ok(Some((self.enlist(member, sandbox, None), false)));
        }
        let record = member.record().clone();
        if resume != Resume::Always && !record.wakes_on_use() {
            return Ok(None);
        }
        let (config, seat) = (self.tenants.config(&record.tenant, &record.wish)?, self.seat(&record.tenant)?);
        let (began, (host, id)) = (Instant::now(), reporting(&self.host));
        id.get_or_init(|| member.id.clone());
        let sandbox = host.resume_here(&member.id, &config).await.map_err(failed_start)?;
        // From here on it is the only copy, and must not be dropped.
        let timeout = self.resumed_timeout(&record, timeout);
        if let Err(error) = self.begin_run(member, &sandbox, timeout, ("resume", began)).await {
            log::error("failure", json!({ "sandbox": member.id, "error": error.to_string() }));
        }
        Ok(Some((self.enlist(member, sandbox, Some(seat)), true)))
    }

    fn resumed_timeout(&self, record: &Record, wanted: Option<u64>) -> Option<Duration> {
        let usual = Duration::from_secs(record.timeout?.max(RESUMED_TIMEOUT));
        let wanted = wanted.map(Duration::from_secs);
        let left =
            record.rest.and_then(|rest| rest.due()?.checked_sub(record::now())).filter(|left| *left > 0);
        let left = left.map(Duration::from_millis);
        Some(wanted.max(left).unwrap_or(usual).min(self.tenants.ceiling(&record.tenant).timeout()))
    }
}

/// A guest that fails while it starts is the server's failure, and no sandbox that the client has named.
fn failed_start(error: Error) -> Refusal {
    match error {
        Error::Stopped(..) | Error::Guest(_) => Error::Supervisor(error.to_string()).into(),
        error => error.into(),
    }
}
