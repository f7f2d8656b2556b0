//! The server's sandboxes. This process supervises those that run; the command line can pause or remove any.

mod changes;
mod claims;
mod member;
mod pool;
pub mod record;
mod seats;
mod shutdown;
mod starts;

use std::collections::BTreeMap;
use std::convert::Infallible;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex};
use std::time::Duration;

use claims::Claims;
pub use claims::Progress;
use futures_util::future::join_all;
pub use member::{Live, Member};
use pool::Pool;
pub use record::Record;
use record::Rest;
use seats::{Seat, Seats};
use serde_json::json;
pub use starts::Resume;
use thawbox_sandbox::serving::Spare;
use thawbox_sandbox::{Host, OnExpiry, Sandbox, State};
use tokio_util::sync::CancellationToken;

use crate::error::Refusal;
use crate::metrics::Metrics;
use crate::settings::PublicPorts;
use crate::tenants::{DEFAULT, Tenants, Wish};
use crate::{Error, Settings, lock, log};

/// How often paused sandboxes are looked at, in case their time is up.
const REVIEW: Duration = Duration::from_secs(1);
const MAX_POOL: usize = 1024;

pub struct Fleet {
    pub host: Host,
    pub tenants: Tenants,
    pub metrics: Metrics,
    pub public_ports: PublicPorts,
    on_shutdown: OnExpiry,
    members: Mutex<BTreeMap<String, Arc<Member>>>,
    claims: Claims,
    seats: Seats,
    pools: Vec<Pool>,
    is_warm: AtomicBool,
    /// From then on, nothing is started or resumed.
    draining: CancellationToken,
    /// Ends the starts that are still under way.
    closing: CancellationToken,
}

impl Fleet {
    /// Takes over the paused sandboxes that an earlier server has left.
    pub fn open(host: Host, tenants: Tenants, settings: &Settings) -> Result<Arc<Self>, Error> {
        let mut members = BTreeMap::new();
        for (id, json) in host.annotations()? {
            let Some(mut record) =
                serde_json::from_slice::<Record>(&json).ok().filter(|record| record.format == record::FORMAT)
            else {
                log::error("unreadable", json!({ "sandbox": id, "error": "it is left to the command line" }));
                continue;
            };
            let rest = record.rest.get_or_insert(Rest::from_now());
            if rest.is_forced {
                rest.since = record::now();
            }
            members.insert(id.clone(), Member::new(id, record));
        }
        Ok(Arc::new(Self {
            pools: pools(&tenants, settings)?,
            host,
            tenants,
            metrics: Metrics::new(settings.max_sandboxes()),
            public_ports: settings.public_ports(),
            on_shutdown: settings.on_shutdown.unwrap_or(OnExpiry::Pause),
            members: Mutex::new(members),
            claims: Claims::default(),
            seats: Seats::new(settings.max_sandboxes()),
            is_warm: AtomicBool::new(false),
            draining: CancellationToken::new(),
            closing: CancellationToken::new(),
        }))
    }

    /// Builds what a first request would have to wait for, proves that a guest runs, and fills the pools.
    pub async fn warm_up(&self) -> Result<(), Error> {
        let usual = self
            .tenants
            .config(DEFAULT, &Wish::default())
            .map_err(|refusal| Error::Invalid(refusal.message))?;
        for pool in &self.pools {
            pool.fill(&self.host).await?;
        }
        if usual.from.is_none() && !self.pools.iter().any(|pool| pool.has_one_for(&usual)) {
            Spare::start(&self.host, &usual).await?.stop().await;
        }
        self.is_warm.store(true, Ordering::Relaxed);
        Ok(())
    }

    /// Keeps the pools full and removes the paused sandboxes that are due, until the server drains.
    pub async fn keep(self: &Arc<Self>) -> Infallible {
        let review = async {
            loop {
                tokio::time::sleep(REVIEW).await;
                self.remove_expired().await;
            }
        };
        let pools = join_all(self.pools.iter().map(|pool| pool.keep_full(&self.host)));
        tokio::join!(review, pools).0
    }

    /// Why it should get no new work, if so.
    pub fn hindrance(&self) -> Option<&'static str> {
        match (self.draining.is_cancelled(), self.is_warm.load(Ordering::Relaxed)) {
            (true, _) => Some("the server is shutting down"),
            (_, false) => Some("the server is warming up"),
            _ => None,
        }
    }

    pub fn render_metrics(&self) -> String {
        let members = self.all();
        let running = members.iter().filter(|member| member.live().is_some()).count();
        let pooled = self.pools.iter().map(Pool::len).sum();
        self.metrics.render([("running", running), ("paused", members.len() - running), ("pooled", pooled)])
    }

    /// Whoever asks has yet to show that it is theirs.
    pub fn get(&self, id: &str) -> Option<Arc<Member>> {
        let member = lock(&self.members).get(id).cloned()?;
        self.exists(&member).then_some(member)
    }

    pub fn find(&self, tenant: &str, id: &str) -> Result<Arc<Member>, Refusal> {
        self.get(id)
            .filter(|member| member.record().tenant == tenant)
            .ok_or_else(|| Refusal::missing("sandbox", id))
    }

    pub fn all(&self) -> Vec<Arc<Member>> {
        lock(&self.members).values().cloned().collect()
    }

    /// Those of a tenant for which `is_wanted` holds.
    pub fn select(&self, tenant: &str, is_wanted: impl Fn(&Record) -> bool) -> Vec<Arc<Member>> {
        let is_wanted = |record: &Record| record.tenant == tenant && is_wanted(record);
        let mut members = self.all();
        members.retain(|member| is_wanted(&member.record()));
        members.retain(|member| self.exists(member));
        members
    }

    /// Catches up with a stop or a removal, whoever has brought it about.
    fn exists(&self, member: &Member) -> bool {
        // The lock is kept, so that nobody goes on before the seat is free and the record is right.
        let mut slot = lock(&member.live);
        if slot.as_ref().is_some_and(|live| !live.sandbox.has_ended()) {
            return true;
        }
        let (stopped, state) = (slot.take(), self.host.state_of(&member.id));
        if state.is_none() {
            lock(&self.members).remove(&member.id);
        }
        if let Some(live) = stopped {
            lock(&live.seat).take();
            self.note_stop(member, &live.sandbox, state);
        }
        state.is_some()
    }

    fn note_stop(&self, member: &Member, sandbox: &Sandbox, state: Option<State>) {
        let reason = futures_util::FutureExt::now_or_never(sandbox.ended());
        let details = json!({ "sandbox": member.id, "tenant": member.record().tenant, "reason": reason });
        let outcome = match state {
            Some(_) => "paused",
            None if sandbox.has_crashed() => "crashed",
            None => "removed",
        };
        self.metrics.note_stop(outcome);
        (if sandbox.has_crashed() { log::error } else { log::info })(outcome, details);
        let rest = |record: &mut Record| {
            record.rest.get_or_insert(Rest::from_now());
        };
        if let Some(Err(error)) = state.map(|_| member.update(&self.host, rest)) {
            log::error("failure", json!({ "sandbox": member.id, "error": error.to_string() }));
        }
    }

    /// Takes charge of a sandbox that has just started or resumed.
    fn enlist(self: &Arc<Self>, member: &Arc<Member>, sandbox: Sandbox, seat: Option<Seat>) -> Arc<Live> {
        let live = Live::new(sandbox, seat);
        *lock(&member.live) = Some(live.clone());
        lock(&self.members).insert(member.id.clone(), member.clone());
        let (fleet, member, watched) = (self.clone(), member.clone(), live.clone());
        tokio::spawn(async move {
            watched.sandbox.ended().await;
            fleet.exists(&member);
        });
        live
    }
}

fn pools(tenants: &Tenants, settings: &Settings) -> Result<Vec<Pool>, Error> {
    let own = settings.tenants.iter().map(|(name, section)| (name.as_str(), &section.pools));
    let mut pools = Vec::new();
    for (tenant, sizes) in [(DEFAULT, &settings.pools)].into_iter().chain(own) {
        for (template, size) in sizes {
            let invalid =
                |problem: &str| Error::Invalid(format!("there can be no pool of {template:?}: {problem}"));
            let config = tenants
                .templates(tenant)
                .find(template)
                .and_then(|source| tenants.config(tenant, &Wish { source, ..Wish::default() }));
            match config.map_err(|refusal| invalid(&refusal.message))? {
                config if config.from.is_some() => return Err(invalid("it is a snapshot, and not an image")),
                _ if *size > MAX_POOL => return Err(invalid(&format!("a pool holds at most {MAX_POOL}"))),
                config => pools.push(Pool::new(template, config, *size)),
            }
        }
    }
    Ok(pools)
}
