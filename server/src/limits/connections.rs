//! Counts connections. Each is anonymous until a request on it is admitted, and then counts for that tenant.
//!
//! A tenant's new connection is anonymous too, so new ones are never turned away: an old one makes room.

use std::cmp::Reverse;
use std::collections::{BTreeMap, HashMap};
use std::net::{IpAddr, Ipv6Addr};
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, Mutex};

use prometheus_client::metrics::counter::Counter;
use prometheus_client::metrics::gauge::Gauge;
use tokio::sync::{OwnedSemaphorePermit, Semaphore};
use tokio_util::sync::CancellationToken;

use super::quota::{Permit, Quota};
use thawbox_protocol::lock;

pub struct AnonymousConnections {
    room: Arc<Semaphore>,
    /// By their source, and then by their number, which rises.
    open: Mutex<HashMap<IpAddr, BTreeMap<u64, CancellationToken>>>,
    next_number: AtomicU64,
    gauge: Gauge,
    evictions: Counter,
}

/// One connection's place in the counts.
pub struct ConnectionPermit {
    /// When this is cancelled, the connection must be closed.
    pub evicted: CancellationToken,
    owner: Mutex<Owner>,
}

enum Owner {
    Anonymous(Entry),
    Tenant(Permit),
}

struct Entry {
    connections: Arc<AnonymousConnections>,
    source: IpAddr,
    number: u64,
    _room: OwnedSemaphorePermit,
}

impl AnonymousConnections {
    pub fn new(capacity: usize, gauge: Gauge, evictions: Counter) -> Arc<Self> {
        let room = Arc::new(Semaphore::new(capacity));
        Arc::new(Self { room, open: Mutex::default(), next_number: AtomicU64::default(), gauge, evictions })
    }

    /// If there is no room, evicts a connection and waits until that has been closed.
    pub async fn add(self: &Arc<Self>, peer: IpAddr) -> Arc<ConnectionPermit> {
        if self.room.available_permits() == 0 {
            self.evict();
        }
        let room = self.room.clone().acquire_owned().await.expect("the semaphore is never closed");
        let source = source_of(peer);
        let number = self.next_number.fetch_add(1, Ordering::Relaxed);
        let evicted = CancellationToken::new();
        lock(&self.open).entry(source).or_default().insert(number, evicted.clone());
        self.gauge.inc();
        let entry = Entry { connections: self.clone(), source, number, _room: room };
        Arc::new(ConnectionPermit { evicted, owner: Mutex::new(Owner::Anonymous(entry)) })
    }

    /// Evicts the oldest connection of the source that has the most.
    fn evict(&self) {
        let mut open = lock(&self.open);
        let busiest = open.values_mut().max_by_key(|own| (own.len(), Reverse(own.keys().next().copied())));
        if let Some((_, evicted)) = busiest.and_then(BTreeMap::pop_first) {
            self.evictions.inc();
            evicted.cancel();
        }
    }
}

/// One IPv6 host commonly has a whole /64.
fn source_of(peer: IpAddr) -> IpAddr {
    match peer.to_canonical() {
        IpAddr::V6(address) => Ipv6Addr::from_bits(address.to_bits() >> 64 << 64).into(),
        address => address,
    }
}

impl ConnectionPermit {
    /// Counts the connection for `tenant` from now on, and says whether there was room for it.
    pub(super) fn assign(&self, quota: &Arc<Quota>, tenant: &str) -> bool {
        let mut owner = lock(&self.owner);
        if matches!(&*owner, Owner::Tenant(permit) if permit.is_for(quota, tenant)) {
            return true;
        }
        let mut permit = quota.permit(tenant);
        if !permit.grow(1) || matches!(&*owner, Owner::Anonymous(entry) if !entry.withdraw()) {
            return false;
        }
        *owner = Owner::Tenant(permit);
        true
    }
}

impl Entry {
    /// Keeps it from being evicted. Returns false if it has been already.
    fn withdraw(&self) -> bool {
        let mut open = lock(&self.connections.open);
        let Some(own) = open.get_mut(&self.source) else { return false };
        let was_open = own.remove(&self.number).is_some();
        if own.is_empty() {
            open.remove(&self.source);
        }
        was_open
    }
}

impl Drop for Entry {
    fn drop(&mut self) {
        self.withdraw();
        self.connections.gauge.dec();
    }
}

#[cfg(test)]
mod tests {
    use std::pin::pin;

    use futures_util::FutureExt;

    use super::*;

    #[test]
    fn the_oldest_anonymous_connection_of_the_busiest_source_makes_room() {
        let connections = AnonymousConnections::new(3, Gauge::default(), Counter::default());
        let quota = Quota::new(4, Gauge::default());
        let add = |peer: &str| connections.add(peer.parse().unwrap()).now_or_never().unwrap();
        let with_key = add("2001:db8::1");
        assert!(with_key.assign(&quota, "red") && with_key.assign(&quota, "red"));
        let [lone, older, newer] = ["192.0.2.1", "2001:db8::2", "2001:db8::3"].map(add);

        let mut next = pin!(connections.add("192.0.2.2".parse().unwrap()));
        assert!(next.as_mut().now_or_never().is_none());
        let evicted = [&with_key, &lone, &older, &newer].map(|permit| permit.evicted.is_cancelled());
        assert_eq!(evicted, [false, false, true, false]);
        assert!(!older.assign(&quota, "red"));
        drop(older);
        let next = next.now_or_never().unwrap();

        assert!(next.assign(&quota, "red") && !lone.assign(&quota, "red") && lone.assign(&quota, "blue"));
        drop(newer);
        assert!(lock(&connections.open).is_empty() && connections.gauge.get() == 0);
    }
}
