//! Counts sandboxes and their memory against limits for the server, and one for each tenant.

use std::collections::BTreeMap;
use std::sync::{Arc, Mutex};

use thawbox_protocol::lock;

#[derive(Default)]
struct Counts {
    by_tenant: BTreeMap<String, usize>,
    memory: u64,
}

pub struct Capacity {
    limit: usize,
    max_memory: u64,
    counts: Arc<Mutex<Counts>>,
}

/// The place of one sandbox, which is given back when this is dropped.
pub struct Permit {
    tenant: String,
    memory: u64,
    counts: Arc<Mutex<Counts>>,
}

/// Which limit has been reached.
#[derive(Debug, PartialEq)]
pub enum Full {
    /// The tenant has this many.
    Tenant(usize),
    Server,
    Memory,
}

impl Capacity {
    pub fn new(limit: usize, max_memory: Option<u64>) -> Self {
        Self { limit, max_memory: max_memory.unwrap_or(u64::MAX), counts: Arc::default() }
    }

    /// With only the tenants' limits.
    pub fn unlimited() -> Self {
        Self::new(usize::MAX, None)
    }

    /// For a sandbox with so much `memory`. `share` is the most sandboxes that the tenant may have.
    pub fn take(&self, tenant: &str, share: Option<usize>, memory: u64) -> Result<Permit, Full> {
        let mut counts = lock(&self.counts);
        let own = counts.by_tenant.get(tenant).copied().unwrap_or_default();
        if share.is_some_and(|share| own >= share) {
            return Err(Full::Tenant(own));
        }
        if counts.by_tenant.values().sum::<usize>() >= self.limit {
            return Err(Full::Server);
        }
        if counts.memory + memory > self.max_memory {
            return Err(Full::Memory);
        }
        Ok(self.add(&mut counts, tenant, memory))
    }

    /// For a sandbox that exists already, and so counts even above the limits.
    pub fn force(&self, tenant: &str, memory: u64) -> Permit {
        self.add(&mut lock(&self.counts), tenant, memory)
    }

    pub fn count(&self, tenant: &str) -> usize {
        lock(&self.counts).by_tenant.get(tenant).copied().unwrap_or_default()
    }

    /// What is taken, and the limit.
    pub fn memory(&self) -> (u64, Option<u64>) {
        (lock(&self.counts).memory, Some(self.max_memory).filter(|limit| *limit < u64::MAX))
    }

    fn add(&self, counts: &mut Counts, tenant: &str, memory: u64) -> Permit {
        *counts.by_tenant.entry(tenant.into()).or_default() += 1;
        counts.memory += memory;
        Permit { tenant: tenant.into(), memory, counts: self.counts.clone() }
    }
}

impl Drop for Permit {
    fn drop(&mut self) {
        let mut counts = lock(&self.counts);
        counts.memory -= self.memory;
        if let Some(count) = counts.by_tenant.get_mut(&self.tenant) {
            *count -= 1;
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_permit_needs_room_for_its_tenant_and_on_the_server_unless_it_is_forced() {
        let capacity = Capacity::new(2, Some(10));
        let first = capacity.take("red", Some(1), 6).unwrap();
        assert_eq!(capacity.take("red", Some(1), 1).err(), Some(Full::Tenant(1)));
        assert_eq!(capacity.take("blue", None, 5).err(), Some(Full::Memory));
        let _second = capacity.take("blue", None, 4).unwrap();
        let adopted = capacity.force("red", 6);
        drop(first);
        assert_eq!(capacity.take("blue", None, 0).err(), Some(Full::Server));
        drop(adopted);
        assert!(capacity.take("red", Some(1), 6).is_ok());
    }
}
