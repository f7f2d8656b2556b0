//! Enforces a mount's quota.
//!
//! A store does not say whether a deletion has removed anything, so two that race both seem to free the room.
//! Room that has been freed is therefore used only once the mount has been measured again.

use std::sync::Mutex;
use std::time::{Duration, Instant};

use rustix::io::Errno;

use super::failure::Result;
use crate::{Bucket, listing, lock};

/// What each key costs beside its bytes, so that empty objects are not free.
const KEY_COST: u64 = 1024;
/// Others write there too, so the count is taken again this often.
const REMEASURE: Duration = Duration::from_secs(60);

pub struct Quota {
    limit: Option<u64>,
    /// It is locked while the mount is measured.
    count: Mutex<Count>,
    /// The latest usage, for readers that must not wait for a measurement.
    used: Mutex<Option<u64>>,
}

#[derive(Default)]
struct Count {
    /// What was measured, and all that has been added since.
    upper_bound: u64,
    /// How much of that seems to have been removed.
    freed: u64,
    /// For uploads that are under way.
    reserved: u64,
    measured: Option<Instant>,
}

pub fn cost(size: u64) -> u64 {
    size.saturating_add(KEY_COST)
}

impl Quota {
    pub fn new(limit: Option<u64>) -> Self {
        Self { limit, count: Mutex::default(), used: Mutex::default() }
    }

    pub fn exists(&self) -> bool {
        self.limit.is_some()
    }

    /// `None` until it has first been measured.
    pub fn used(&self) -> Option<u64> {
        *lock(&self.used)
    }

    /// Runs `store`, which puts something that costs `new` in the place of something that costs `old`.
    pub fn spend<T>(
        &self,
        bucket: &Bucket,
        prefix: &str,
        old: u64,
        new: u64,
        store: impl FnOnce() -> Result<T>,
    ) -> Result<T> {
        let Some(limit) = self.limit else { return store() };
        let growth = new.saturating_sub(old);
        let fits =
            |count: &Count| growth <= limit.saturating_sub(count.upper_bound.saturating_add(count.reserved));
        self.update(|count| -> Result<()> {
            if count.measured.is_none_or(|time| time.elapsed() > REMEASURE)
                || (count.freed > 0 && !fits(count))
            {
                count.upper_bound = measure(bucket, prefix)?;
                count.freed = 0;
                count.measured = Some(Instant::now());
            }
            if !fits(count) {
                return Err(Errno::DQUOT.into());
            }
            count.reserved += growth;
            Ok(())
        })?;
        let outcome = store();
        self.update(|count| {
            count.reserved -= growth;
            match outcome {
                Ok(_) => count.adjust(growth, old.saturating_sub(new)),
                // Some of it may have been stored all the same.
                Err(_) => count.measured = None,
            }
        });
        outcome
    }

    /// Counts a change that needed no reservation.
    pub fn adjust(&self, added: u64, freed: u64) {
        self.update(|count| count.adjust(added, freed));
    }

    /// Has the next write measure the mount again.
    pub fn invalidate(&self) {
        lock(&self.count).measured = None;
    }

    fn update<T>(&self, change: impl FnOnce(&mut Count) -> T) -> T {
        let mut count = lock(&self.count);
        let result = change(&mut count);
        if count.measured.is_some() {
            *lock(&self.used) = Some(count.upper_bound.saturating_sub(count.freed));
        }
        result
    }
}

impl Count {
    fn adjust(&mut self, added: u64, freed: u64) {
        self.upper_bound = self.upper_bound.saturating_add(added);
        self.freed = self.freed.saturating_add(freed);
    }
}

fn measure(bucket: &Bucket, prefix: &str) -> Result<u64> {
    let mut total = 0_u64;
    listing::walk(bucket, prefix, |_, object| {
        total = total.saturating_add(cost(object.size));
        true
    })?;
    Ok(total)
}

#[cfg(test)]
mod tests {
    use std::sync::Arc;

    use super::*;
    use crate::fuzz::Store;
    use crate::{Precondition, Service};

    #[test]
    fn deletions_that_race_free_their_room_once_and_the_figure_outlasts_a_failure() {
        let mut service = Service::new(Default::default(), crate::CredentialSource::from_env());
        service.fake_store = Some(Store(Mutex::default()));
        let bucket = Bucket::new(Arc::new(service), "bucket");
        let quota = Quota::new(Some(2 * cost(1)));
        let write = |name| {
            let put = || Ok(bucket.put(&format!("users/al/{name}"), b"x", Precondition::Absent)?);
            quota.spend(&bucket, "users/al/", 0, cost(1), put).map(drop).map_err(|failure| failure.errno())
        };
        assert_eq!(quota.used(), None);
        assert_eq!(["a", "b", "c"].map(write), [Ok(()), Ok(()), Err(Errno::DQUOT)]);
        for _ in 0..2 {
            bucket.delete("users/al/a").unwrap();
            quota.adjust(0, cost(1));
        }
        assert_eq!(["c", "d"].map(write), [Ok(()), Err(Errno::DQUOT)]);

        bucket.delete("users/al/c").unwrap();
        quota.adjust(0, cost(1));
        assert_eq!((write("b"), quota.used()), (Err(Errno::STALE), Some(cost(1))));
    }
}
