//! Guests that are restored ahead of their use. One that has been taken never comes back.
//!
//! A guest is restored for one tenant, with whose other guests it shares pages, and with its volumes, which its
//! monitor opens before it enters its jail. So a pool consists of shares, each for one tenant and one set of volumes.

mod history;
mod share;
mod sizes;

use std::convert::Infallible;
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use futures_util::StreamExt;
use futures_util::future::join_all;
use futures_util::stream::FuturesUnordered;
use history::History;
use serde_json::{Value, json};
use share::Share;
use thawbox_api::SandboxSpec;
use thawbox_client::spawn::{PooledVm, VmKind};
use thawbox_protocol::lock;
use thawbox_supervisor::Node;
use tokio::sync::Notify;
use tokio::time::timeout;

use super::ServerRecord;
use crate::error::Error;
use crate::metrics::PoolReading;
use crate::settings::Settings;
use crate::tenants::{DEFAULT, SandboxRequest, Tenants, canonical};

const MAX_POOL: usize = 1024;
/// A pool can have this many shares, or one for each of its guests if that is more.
const MAX_SHARES: usize = 8;
/// So that one tenant cannot take all shares by asking for different volumes.
const MAX_SHARES_OF_TENANT: usize = 3;
/// How often the pools are checked, in case a guest has died or a template has changed.
const CHECK_INTERVAL: Duration = Duration::from_secs(1);

pub struct Pools {
    node: Node,
    tenants: Arc<Tenants>,
    /// The tenants' own come first.
    pools: Vec<Pool>,
}

struct Pool {
    /// Each tenant gets what this name means to it.
    template: String,
    /// `None` for a pool that serves every tenant that has none of its own.
    tenant: Option<String>,
    size: usize,
    shares: Mutex<Vec<Arc<Share>>>,
    used: Notify,
    history: Mutex<History>,
}

impl Pools {
    pub fn new(node: &Node, tenants: &Arc<Tenants>, settings: &Settings) -> Result<Self, Error> {
        let own = settings.tenants.iter().map(|(name, section)| (Some(name), &section.pools));
        let mut pools = Vec::new();
        for (tenant, sizes) in own.chain([(None, &settings.pools)]) {
            for (template, &size) in sizes {
                let invalid = |problem: &str| {
                    Error::Invalid(format!("there can be no pool of {template:?}: {problem}"))
                };
                // A snapshot may be saved later, but not under any name.
                if tenants.templates(tenant.map_or(DEFAULT, String::as_str)).find(template).is_err()
                    && node.snapshots().check_name_free(canonical(template), true).is_err()
                {
                    return Err(invalid("no image has that name, and no snapshot can have it"));
                }
                if size > MAX_POOL {
                    return Err(invalid(&format!("a pool holds at most {MAX_POOL}")));
                }
                pools.extend((size > 0).then(|| Pool {
                    template: template.clone(),
                    tenant: tenant.cloned(),
                    size,
                    shares: Mutex::default(),
                    used: Notify::new(),
                    history: Mutex::default(),
                }));
            }
        }
        Ok(Self { node: node.clone(), tenants: tenants.clone(), pools })
    }

    /// Fills the pools. If none has the usual kind of guest, it starts one of those and stops it again.
    pub async fn warm_up(&self) -> Result<(), Error> {
        let usual = self.tenants.spec(DEFAULT, &SandboxRequest::default());
        let usual = usual.map_err(|error| Error::Invalid(error.message))?;
        for pool in &self.pools {
            for share in self.review(pool) {
                share.fill_first(&self.node).await?;
            }
        }
        if usual.config().from.is_none() {
            let kind = VmKind::of(&self.node, &usual)?;
            if !self.shares().any(|share| share.is_of(&kind)) {
                PooledVm::start(&self.node, &usual).await?.stop().await;
            }
        }
        Ok(())
    }

    pub fn readings(&self) -> Vec<PoolReading> {
        let read = |pool: &Pool| {
            let shares = lock(&pool.shares);
            PoolReading {
                template: pool.template.clone(),
                tenant: pool.tenant.clone(),
                waiting: shares.iter().map(|share| share.count()).sum(),
                size: shares.iter().map(|share| share.size()).sum::<usize>().max(pool.size),
                requests: lock(&pool.history).counts,
            }
        };
        self.pools.iter().map(read).collect()
    }

    /// The tenant's part of each pool that serves it.
    pub fn views(&self, tenant: &str) -> Vec<Value> {
        let serves = |pool: &&Pool| {
            self.pool_of(tenant, &pool.template).is_some_and(|first| std::ptr::eq(first, *pool))
        };
        let view = |pool: &Pool| {
            let mut shares = lock(&pool.shares).clone();
            shares.retain(|share| share.tenant == tenant);
            json!({
                "template": pool.template,
                "server": null,
                "size": shares.iter().map(|share| share.size()).sum::<usize>(),
                "waiting": shares.iter().map(|share| share.count()).sum::<usize>(),
                "problem": shares.iter().find_map(|share| share.problem()),
                "starts": lock(&pool.history).of(tenant),
            })
        };
        self.pools.iter().filter(serves).map(view).collect()
    }

    /// A new sandbox has started, which took this long.
    pub fn note_start(&self, record: &ServerRecord, from_pool: bool, duration: Duration) {
        if let Some(pool) = self.pool_of(&record.tenant, &record.template) {
            lock(&pool.history).add(&record.tenant, from_pool, duration);
        }
    }

    /// The templates of which a guest is waiting.
    pub fn warm_templates(&self) -> Vec<String> {
        let is_warm = |pool: &&Pool| lock(&pool.shares).iter().any(|share| share.count() > 0);
        self.pools.iter().filter(is_warm).map(|pool| canonical(&pool.template).into()).collect()
    }

    /// A guest for the new sandbox of `record`, whose settings are `spec`.
    pub fn take(&self, record: &ServerRecord, spec: &SandboxSpec) -> Option<PooledVm> {
        if self.pools.is_empty() {
            return None;
        }
        // The start itself reports why it cannot succeed, and uses up no guest.
        let kind = VmKind::of(&self.node, spec).ok().filter(|kind| kind.may_be_started_by(spec))?;
        let mut own = self.shares().filter(|share| share.tenant == record.tenant);
        let guest = own.find_map(|share| share.take(&kind));
        if guest.is_none() {
            self.note_miss(record, spec);
        }
        guest
    }

    /// Returns only if there is no pool.
    pub async fn keep_full(&self) {
        join_all(self.pools.iter().map(|pool| self.keep_one_full(pool))).await;
    }

    pub async fn empty(&self) {
        join_all(self.shares().flat_map(|share| share.take_all()).map(PooledVm::stop)).await;
    }

    fn shares(&self) -> impl Iterator<Item = Arc<Share>> {
        self.pools.iter().flat_map(|pool| lock(&pool.shares).clone())
    }

    fn pool_of(&self, tenant: &str, template: &str) -> Option<&Pool> {
        self.pools.iter().find(|pool| {
            pool.tenant.as_ref().is_none_or(|owner| owner == tenant)
                && canonical(&pool.template) == canonical(template)
        })
    }

    /// Has the template's pool keep guests for the next such request, if it has room for them.
    fn note_miss(&self, ServerRecord { tenant, template, request, .. }: &ServerRecord, spec: &SandboxSpec) {
        let Some(pool) = self.pool_of(tenant, template) else { return };
        // The user and the organization decide which mounts there are to choose from.
        let SandboxRequest { source, user, org, mounts, .. } = request.clone();
        let usual = SandboxRequest { source, user, org, mounts, ..SandboxRequest::default() };
        if !self.tenants.grant(tenant, &usual).is_ok_and(|(usual, _)| usual.machine == spec.machine) {
            return;
        }
        let volumes = &spec.machine.volumes;
        let mut shares = lock(&pool.shares);
        let known = shares.iter().find(|share| share.tenant == *tenant && share.volumes == *volumes);
        if let Some(share) = known {
            share.note_use();
        } else if pool.make_room(&mut shares, tenant) {
            let share = Share::new(&pool.template, tenant, usual, volumes.clone());
            share.note_use();
            shares.push(share);
        }
        pool.used.notify_one();
    }

    async fn keep_one_full(&self, pool: &Pool) -> Infallible {
        let mut fillers = FuturesUnordered::new();
        loop {
            let new = self.review(pool).into_iter().filter(|share| share.claim());
            fillers.extend(new.map(|share| async move { share.keep_full(&self.node).await }));
            tokio::select! {
                _ = timeout(CHECK_INTERVAL, pool.used.notified()) => {}
                Some(()) = fillers.next() => {}
            }
        }
    }

    /// Brings a pool's shares up to date with the keys, the templates and their use, and returns them.
    fn review(&self, pool: &Pool) -> Vec<Arc<Share>> {
        let shares = self.review_tenants(pool);
        let demands = Vec::from_iter(shares.iter().map(|share| share.review(&self.node, &self.tenants)));
        for (share, size) in shares.iter().zip(sizes::divide(pool.size, &demands)) {
            share.resize(size);
        }
        shares
    }

    /// Takes the shares from tenants that have lost their keys. While there is room, any other gets one unasked.
    fn review_tenants(&self, pool: &Pool) -> Vec<Arc<Share>> {
        let mut served = pool.tenant.clone().map_or_else(|| self.tenants.names(), |own| [own].into());
        served.retain(|tenant| {
            self.pool_of(tenant, &pool.template).is_some_and(|first| first.tenant == pool.tenant)
        });
        let mut shares = lock(&pool.shares);
        for share in shares.extract_if(.., |share| !served.contains(&share.tenant)) {
            share.close();
        }
        for share in shares.iter() {
            served.remove(&share.tenant);
        }
        for tenant in served.into_iter().take(pool.max_shares() - shares.len()) {
            let request = SandboxRequest::default();
            let volumes = self.tenants.spec(&tenant, &request).map(|spec| spec.machine.volumes);
            shares.push(Share::new(&pool.template, &tenant, request, volumes.unwrap_or_default()));
        }
        shares.clone()
    }
}

impl Pool {
    fn max_shares(&self) -> usize {
        self.size.max(MAX_SHARES)
    }

    /// Says whether `tenant` can get another share. For that, it closes none that is in use.
    fn make_room(&self, shares: &mut Vec<Arc<Share>>, tenant: &str) -> bool {
        let is_at_limit =
            shares.iter().filter(|share| share.tenant == tenant).count() >= MAX_SHARES_OF_TENANT;
        if !is_at_limit && shares.len() < self.max_shares() {
            return true;
        }
        let candidates =
            shares.iter().enumerate().filter(|(_, share)| !is_at_limit || share.tenant == tenant);
        let oldest = candidates.map(|(index, share)| (share.last_use(), index)).min();
        let unused = oldest.filter(|(last_use, _)| !sizes::is_recent(*last_use, Instant::now()));
        unused.map(|(_, index)| shares.remove(index).close()).is_some()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_new_share_takes_the_place_only_of_one_that_is_not_in_use() {
        let pool = Pool {
            template: "base".into(),
            tenant: None,
            size: 1,
            shares: Mutex::default(),
            used: Notify::new(),
            history: Mutex::default(),
        };
        let share = |tenant: &str| Share::new("base", tenant, SandboxRequest::default(), Vec::new());
        let mut shares = Vec::from(["red", "red", "red", "idle", "a", "b", "c", "d"].map(share));
        for share in shares.iter().filter(|share| share.tenant != "idle") {
            share.note_use();
        }
        assert!(!pool.make_room(&mut shares, "red"), "it has its most");
        assert!(pool.make_room(&mut shares, "blue"));
        assert!(shares.len() == 7 && shares.iter().all(|share| share.tenant != "idle"));
        shares.push(share("blue"));
        shares[7].note_use();
        assert!(!pool.make_room(&mut shares, "green"));
    }
}
