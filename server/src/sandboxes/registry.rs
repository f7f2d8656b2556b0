//! Finds sandboxes by id, by key and by expiry, in a time that hardly depends on how many there are.

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::ops::Bound;
use std::sync::{Arc, Mutex};

use thawbox_protocol::lock;

use super::managed::{ManagedSandbox, SandboxState};
use super::record::Key;
use crate::time::UnixMillis;

#[derive(Default)]
pub struct Registry(Mutex<Indexes>);

#[derive(Default)]
struct Indexes {
    by_id: HashMap<String, Arc<ManagedSandbox>>,
    /// Ids, by tenant and key.
    by_key: HashMap<(String, Key), String>,
    /// The ids of the paused sandboxes, each with its entry in `expiries`.
    paused: BTreeMap<String, Option<UnixMillis>>,
    expiries: BTreeSet<(UnixMillis, String)>,
}

impl Registry {
    /// Files a sandbox under its current state. One that is gone is taken out.
    pub fn update(&self, sandbox: &Arc<ManagedSandbox>) {
        let id = &sandbox.id;
        let key = sandbox.record().key().map(|key| (sandbox.tenant.clone(), key.clone()));
        let state = sandbox.state();
        let expiry = sandbox.expiry();
        let mut indexes = lock(&self.0);
        if let Some(Some(earlier)) = indexes.paused.remove(id) {
            indexes.expiries.remove(&(earlier, id.clone()));
        }
        if let SandboxState::Gone = state {
            indexes.by_id.remove(id);
            if let Some(key) = key.filter(|key| indexes.by_key.get(key) == Some(id)) {
                indexes.by_key.remove(&key);
            }
            return;
        }
        if indexes.by_id.insert(id.clone(), sandbox.clone()).is_none() {
            indexes.by_key.extend(key.map(|key| (key, id.clone())));
        }
        if let SandboxState::Paused(_) = state {
            indexes.paused.insert(id.clone(), expiry);
            indexes.expiries.extend(expiry.map(|time| (time, id.clone())));
        }
    }

    pub fn get(&self, id: &str) -> Option<Arc<ManagedSandbox>> {
        lock(&self.0).by_id.get(id).cloned()
    }

    pub fn id_of_key(&self, tenant: &str, key: &Key) -> Option<String> {
        lock(&self.0).by_key.get(&(tenant.into(), key.clone())).cloned()
    }

    pub fn all(&self) -> Vec<Arc<ManagedSandbox>> {
        lock(&self.0).by_id.values().cloned().collect()
    }

    /// How many are running, and how many are paused.
    pub fn counts(&self) -> (usize, usize) {
        let indexes = lock(&self.0);
        (indexes.by_id.len() - indexes.paused.len(), indexes.paused.len())
    }

    /// The paused sandboxes whose time is up.
    pub fn expired(&self, now: UnixMillis) -> Vec<Arc<ManagedSandbox>> {
        let indexes = lock(&self.0);
        let due = indexes.expiries.iter().take_while(|(time, _)| *time <= now);
        due.map(|(_, id)| indexes.by_id[id].clone()).collect()
    }

    /// Up to `count` paused sandboxes whose ids follow `id`, in order.
    pub fn paused_after(&self, id: &str, count: usize) -> Vec<Arc<ManagedSandbox>> {
        let indexes = lock(&self.0);
        let following = indexes.paused.range::<str, _>((Bound::Excluded(id), Bound::Unbounded));
        following.take(count).map(|(id, _)| indexes.by_id[id].clone()).collect()
    }
}
