//! Counts the sandboxes that run, or are starting.

use std::collections::BTreeMap;
use std::sync::{Arc, Mutex};

use crate::error::Refusal;
use crate::lock;

type Counts = Mutex<BTreeMap<String, usize>>;

pub struct Seats {
    capacity: usize,
    /// By tenant.
    counts: Arc<Counts>,
}

/// The right to run one sandbox.
pub struct Seat {
    tenant: String,
    counts: Arc<Counts>,
}

impl Seats {
    pub fn new(capacity: usize) -> Self {
        Self { capacity, counts: Arc::default() }
    }

    /// `share` is the most that the tenant may have.
    pub fn take(&self, tenant: &str, share: Option<usize>) -> Result<Seat, Refusal> {
        let mut counts = lock(&self.counts);
        let own = counts.get(tenant).copied().unwrap_or_default();
        if share.is_some_and(|share| own >= share) {
            return Err(Refusal::full(format!("you have {own} sandboxes running, which is your limit")));
        }
        if counts.values().sum::<usize>() >= self.capacity {
            return Err(Refusal::full("the server runs as many sandboxes as it may"));
        }
        counts.insert(tenant.into(), own + 1);
        Ok(Seat { tenant: tenant.into(), counts: self.counts.clone() })
    }

    pub fn are_free(&self) -> bool {
        lock(&self.counts).values().all(|count| *count == 0)
    }
}

impl Drop for Seat {
    fn drop(&mut self) {
        lock(&self.counts).entry(self.tenant.clone()).and_modify(|count| *count -= 1);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_seat_needs_room_both_for_its_tenant_and_on_the_server() {
        let seats = Seats::new(2);
        let first = seats.take("red", Some(1)).unwrap();
        assert!(seats.take("red", Some(1)).is_err());
        let second = seats.take("blue", None).unwrap();
        assert!(seats.take("blue", None).is_err() && !seats.are_free());
        drop((first, second));
        assert!(seats.are_free() && seats.take("red", Some(1)).is_ok());
    }
}
