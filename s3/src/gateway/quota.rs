//! Counts what a mount holds.

use std::sync::Mutex;
use std::time::{Duration, Instant};

use rustix::io::Errno;

use super::failure::Result;
use crate::{Bucket, lock};

/// What each key costs beside its bytes, so that empty objects are not free.
const KEY_COST: u64 = 1024;
/// Others write there too, so the count is taken again this often.
const REMEASURE: Duration = Duration::from_secs(60);

pub struct Quota {
    limit: Option<u64>,
    count: Mutex<Count>,
}

#[derive(Default)]
struct Count {
    stored: u64,
    /// For uploads that are under way.
    reserved: u64,
    measured: Option<Instant>,
}

pub fn cost(size: u64) -> u64 {
    size.saturating_add(KEY_COST)
}

impl Quota {
    pub fn new(limit: Option<u64>) -> Self {
        Self { limit, count: Mutex::default() }
    }

    pub fn exists(&self) -> bool {
        self.limit.is_some()
    }

    /// `None` until it has been measured, and while it is being measured.
    pub fn used(&self) -> Option<u64> {
        let count = self.count.try_lock().ok()?;
        count.measured.map(|_| count.stored)
    }

    /// Runs `store`, which puts something that costs `new` in the place of something that costs `old`.
    pub fn spend<T>(
        &self,
        bucket: &Bucket,
        prefix: &str,
        (old, new): (u64, u64),
        store: impl FnOnce() -> Result<T>,
    ) -> Result<T> {
        let Some(limit) = self.limit else { return store() };
        let growth = new.saturating_sub(old);
        let mut count = lock(&self.count);
        if count.measured.is_none_or(|time| time.elapsed() > REMEASURE) {
            let mut total = 0_u64;
            bucket.walk(prefix, |_, object| {
                total = total.saturating_add(cost(object.size));
                true
            })?;
            (count.stored, count.measured) = (total, Some(Instant::now()));
        }
        if growth > limit.saturating_sub(count.stored.saturating_add(count.reserved)) {
            return Err(Errno::DQUOT.into());
        }
        count.reserved += growth;
        drop(count);
        let outcome = store();
        let mut count = lock(&self.count);
        count.reserved -= growth;
        match outcome {
            Ok(_) => count.stored = count.stored.saturating_add(new).saturating_sub(old),
            // Some of it may have been stored all the same.
            Err(_) => count.measured = None,
        }
        outcome
    }

    pub fn charge(&self, cost: u64) {
        let mut count = lock(&self.count);
        count.stored = count.stored.saturating_add(cost);
    }

    /// Has the next write measure the mount again.
    pub fn forget(&self) {
        lock(&self.count).measured = None;
    }

    pub fn refund(&self, cost: u64) {
        let mut count = lock(&self.count);
        count.stored = count.stored.saturating_sub(cost);
    }
}
