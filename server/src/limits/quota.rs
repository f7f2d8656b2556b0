//! An amount that tenants share. Each may hold half of what the others leave, so there is room for the next.

use std::collections::BTreeMap;
use std::sync::{Arc, Mutex};

use prometheus_client::metrics::gauge::Gauge;

use thawbox_protocol::lock;

pub struct Quota {
    capacity: usize,
    /// By tenant.
    used: Mutex<BTreeMap<Arc<str>, usize>>,
    gauge: Gauge,
}

/// A part of a quota, which is given back when this is dropped.
pub struct Permit {
    quota: Arc<Quota>,
    tenant: Arc<str>,
    amount: usize,
}

impl Quota {
    /// `gauge` shows how much all tenants hold.
    pub fn new(capacity: usize, gauge: Gauge) -> Arc<Self> {
        Arc::new(Self { capacity, used: Mutex::default(), gauge })
    }

    /// A permit that holds nothing yet.
    pub fn permit(self: &Arc<Self>, tenant: &str) -> Permit {
        Permit { quota: self.clone(), tenant: tenant.into(), amount: 0 }
    }
}

impl Permit {
    /// Takes `amount` more, and says whether the tenant had room for it.
    #[must_use]
    pub fn grow(&mut self, amount: usize) -> bool {
        let mut used = lock(&self.quota.used);
        let total: usize = used.values().sum();
        let own = used.entry(self.tenant.clone()).or_default();
        if own.saturating_add(amount) > (self.quota.capacity - (total - *own)) / 2 {
            return false;
        }
        *own += amount;
        self.amount += amount;
        self.quota.gauge.inc_by(amount as i64);
        true
    }

    /// Another permit of the same tenant and quota, which holds nothing yet.
    pub fn sibling(&self) -> Self {
        self.quota.permit(&self.tenant)
    }

    pub fn is_for(&self, quota: &Arc<Quota>, tenant: &str) -> bool {
        Arc::ptr_eq(&self.quota, quota) && *self.tenant == *tenant
    }
}

impl Drop for Permit {
    fn drop(&mut self) {
        if let Some(own) = lock(&self.quota.used).get_mut(&self.tenant) {
            *own -= self.amount;
        }
        self.quota.gauge.dec_by(self.amount as i64);
    }
}

#[cfg(test)]
mod tests {
    use std::thread;

    use super::*;

    #[test]
    fn however_many_threads_race_a_tenant_gets_half_of_what_the_others_leave() {
        let gauge = Gauge::default();
        let quota = Quota::new(8000, gauge.clone());
        let take_all = |tenant| {
            let take = || {
                let mut permit = quota.permit(tenant);
                while permit.grow(1) {}
                permit
            };
            thread::scope(|scope| [(); 4].map(|()| scope.spawn(take)).map(|thread| thread.join().unwrap()))
        };
        let total = |permits: &[Permit]| permits.iter().map(|permit| permit.amount).sum::<usize>();
        let [red, blue, green] = ["red", "blue", "green"].map(take_all);
        assert_eq!(([total(&red), total(&blue), total(&green)], gauge.get()), ([4000, 2000, 1000], 7000));
        assert!(!quota.permit("other").grow(usize::MAX));
        drop((red, blue, green));
        assert_eq!((gauge.get(), total(&take_all("green"))), (0, 4000));
    }
}
