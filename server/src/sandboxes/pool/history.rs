//! The starts of a pool's template.

use std::collections::{BTreeMap, VecDeque};
use std::time::Duration;

use serde::Serialize;

use crate::time;

/// How many of each tenant's are remembered.
const MAX_STARTS: usize = 100;

#[derive(Default)]
pub struct History {
    /// The starts that the pool has had a guest for, and those that it has not.
    pub counts: [u64; 2],
    by_tenant: BTreeMap<String, VecDeque<Start>>,
}

#[derive(Clone, Serialize)]
pub struct Start {
    time: String,
    ms: f64,
    from_pool: bool,
}

impl History {
    pub fn add(&mut self, tenant: &str, from_pool: bool, duration: Duration) {
        self.counts[usize::from(!from_pool)] += 1;
        let starts = self.by_tenant.entry(tenant.into()).or_default();
        if starts.len() == MAX_STARTS {
            starts.pop_front();
        }
        starts.push_back(Start {
            time: time::rfc3339(time::now()),
            ms: duration.as_micros() as f64 / 1e3,
            from_pool,
        });
    }

    /// Oldest first.
    pub fn of(&self, tenant: &str) -> Vec<Start> {
        self.by_tenant.get(tenant).into_iter().flatten().cloned().collect()
    }
}
