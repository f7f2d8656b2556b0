//! Guests that are restored ahead of their use. One that has been taken never comes back.

use std::collections::VecDeque;
use std::convert::Infallible;
use std::sync::Mutex;
use std::time::{Duration, Instant};

use futures_util::future::join_all;
use thawbox_api::SandboxSpec;
use thawbox_client::spawn::PooledVm;
use thawbox_protocol::lock;
use thawbox_supervisor::Node;
use tokio::sync::Notify;
use tokio::time::{sleep, timeout};

use crate::error::Error;
use crate::settings::Settings;
use crate::tenants::{DEFAULT, SandboxRequest, Tenants};

const MAX_POOL: usize = 1024;
/// How often the guests are checked, in case one has died.
const CHECK_INTERVAL: Duration = Duration::from_secs(1);
const RETRY_DELAY: Duration = Duration::from_secs(5);
const MAX_REFILL_DELAY: Duration = Duration::from_millis(500);

pub struct Pools {
    node: Node,
    pools: Vec<Pool>,
}

struct Pool {
    template: String,
    spec: SandboxSpec,
    size: usize,
    guests: Mutex<VecDeque<PooledVm>>,
    taken: Notify,
    /// How long its last guest took to start.
    start_time: Mutex<Duration>,
}

impl Pools {
    pub fn new(node: &Node, tenants: &Tenants, settings: &Settings) -> Result<Self, Error> {
        let own = settings.tenants.iter().map(|(name, section)| (name.as_str(), &section.pools));
        let mut pools = Vec::new();
        for (tenant, sizes) in [(DEFAULT, &settings.pools)].into_iter().chain(own) {
            for (template, &size) in sizes {
                let invalid = |problem: &str| {
                    Error::Invalid(format!("there can be no pool of {template:?}: {problem}"))
                };
                let source = tenants.templates(tenant).find(template);
                let spec = source
                    .and_then(|source| tenants.spec(tenant, &SandboxRequest { source, ..Default::default() }))
                    .map_err(|error| invalid(&error.message))?;
                if spec.config().from.is_some() {
                    return Err(invalid("it is a snapshot, and not an image"));
                }
                if size > MAX_POOL {
                    return Err(invalid(&format!("a pool holds at most {MAX_POOL}")));
                }
                pools.push(Pool {
                    template: template.clone(),
                    spec,
                    size,
                    guests: Mutex::default(),
                    taken: Notify::new(),
                    start_time: Mutex::default(),
                });
            }
        }
        Ok(Self { node: node.clone(), pools })
    }

    /// Fills the pools. If none has the usual kind of guest, it starts one of those and stops it again.
    pub async fn warm_up(&self, tenants: &Tenants) -> Result<(), Error> {
        let usual = tenants.spec(DEFAULT, &SandboxRequest::default());
        let usual = usual.map_err(|error| Error::Invalid(error.message))?;
        for pool in &self.pools {
            pool.fill(&self.node).await?;
        }
        let is_pooled = self.pools.iter().any(|pool| pool.size > 0 && pool.spec.machine == usual.machine);
        if usual.config().from.is_none() && !is_pooled {
            PooledVm::start(&self.node, &usual).await?.stop().await;
        }
        Ok(())
    }

    pub fn count(&self) -> usize {
        self.pools.iter().map(|pool| lock(&pool.guests).len()).sum()
    }

    pub fn take(&self, spec: &SandboxSpec) -> Option<PooledVm> {
        self.pools.iter().find_map(|pool| {
            let mut guests = lock(&pool.guests);
            let index = guests.iter().position(|guest| guest.fits(spec) && guest.is_usable(&self.node))?;
            pool.taken.notify_one();
            guests.remove(index)
        })
    }

    /// Returns only if there is no pool.
    pub async fn keep_full(&self) {
        join_all(self.pools.iter().map(|pool| pool.keep_full(&self.node))).await;
    }

    pub async fn empty(&self) {
        let guests = self.pools.iter().flat_map(|pool| std::mem::take(&mut *lock(&pool.guests)));
        join_all(guests.map(PooledVm::stop)).await;
    }
}

impl Pool {
    async fn fill(&self, node: &Node) -> Result<(), thawbox_api::Error> {
        lock(&self.guests).retain(|guest| guest.is_usable(node));
        while lock(&self.guests).len() < self.size {
            let began = Instant::now();
            let guest = PooledVm::start(node, &self.spec).await?;
            lock(&self.guests).push_back(guest);
            *lock(&self.start_time) = began.elapsed();
        }
        Ok(())
    }

    async fn keep_full(&self, node: &Node) -> Infallible {
        loop {
            if timeout(CHECK_INTERVAL, self.taken.notified()).await.is_ok() {
                // The new sandbox's first command gets the CPU first. The slower the host, the longer that takes.
                let delay = MAX_REFILL_DELAY.min(*lock(&self.start_time));
                sleep(delay).await;
            }
            if let Err(error) = self.fill(node).await {
                tracing::error!(template = self.template, %error, "pool_short");
                sleep(RETRY_DELAY).await;
            }
        }
    }
}
