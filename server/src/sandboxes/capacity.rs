//! Counts sandboxes against a limit for the server, and one for each tenant.

use std::collections::BTreeMap;
use std::sync::{Arc, Mutex};

use thawbox_protocol::lock;

/// By tenant.
type Counts = Mutex<BTreeMap<String, usize>>;

pub struct Capacity {
    limit: usize,
    counts: Arc<Counts>,
}

/// The place of one sandbox, which is given back when this is dropped.
pub struct Permit {
    tenant: String,
    counts: Arc<Counts>,
}

/// Which limit has been reached.
#[derive(Debug, PartialEq)]
pub enum Full {
    /// The tenant has this many.
    Tenant(usize),
    Server,
}

impl Capacity {
    pub fn new(limit: usize) -> Self {
        Self { limit, counts: Arc::default() }
    }

    /// `share` is the most that the tenant may have.
    pub fn take(&self, tenant: &str, share: Option<usize>) -> Result<Permit, Full> {
        let mut counts = lock(&self.counts);
        let own = counts.get(tenant).copied().unwrap_or_default();
        if share.is_some_and(|share| own >= share) {
            return Err(Full::Tenant(own));
        }
        if counts.values().sum::<usize>() >= self.limit {
            return Err(Full::Server);
        }
        counts.insert(tenant.into(), own + 1);
        Ok(Permit { tenant: tenant.into(), counts: self.counts.clone() })
    }

    /// For a sandbox that exists already, and so counts even above the limits.
    pub fn force(&self, tenant: &str) -> Permit {
        *lock(&self.counts).entry(tenant.into()).or_default() += 1;
        Permit { tenant: tenant.into(), counts: self.counts.clone() }
    }

    pub fn count(&self, tenant: &str) -> usize {
        lock(&self.counts).get(tenant).copied().unwrap_or_default()
    }
}

impl Drop for Permit {
    fn drop(&mut self) {
        if let Some(count) = lock(&self.counts).get_mut(&self.tenant) {
            *count -= 1;
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_permit_needs_room_for_its_tenant_and_on_the_server_unless_it_is_forced() {
        let capacity = Capacity::new(2);
        let first = capacity.take("red", Some(1)).unwrap();
        assert_eq!(capacity.take("red", Some(1)).err(), Some(Full::Tenant(1)));
        let _second = capacity.take("blue", None).unwrap();
        let adopted = capacity.force("red");
        drop(first);
        assert_eq!(capacity.take("blue", None).err(), Some(Full::Server));
        drop(adopted);
        assert!(capacity.take("red", Some(1)).is_ok());
    }
}
