//! How long a sandbox lives without being used.

use std::time::Duration;

use thawbox_api::control::LeaseChange;
use tokio::sync::watch;
use tokio::time::{Instant, timeout_at};

pub struct Lease(watch::Sender<Terms>);

#[derive(Clone, Copy)]
struct Terms {
    end: Option<Instant>,
    extension: Duration,
    users: usize,
    /// Whether uses count for nothing.
    is_fixed: bool,
}

impl Terms {
    /// The end, unless a use holds it off.
    fn due(&self) -> Option<Instant> {
        self.end.filter(|_| self.users == 0 || self.is_fixed)
    }

    fn is_due(&self) -> bool {
        self.due().is_some_and(|end| end <= Instant::now())
    }

    fn extend_to(&mut self, time: Duration) {
        self.end = self.end.zip(Instant::now().checked_add(time)).map(|(end, later)| end.max(later));
    }
}

/// A use that is going on. The lease cannot run out during it, and is extended when it ends.
pub struct Use<'a>(&'a Lease);

impl Lease {
    pub fn new(length: Option<Duration>, extension: Duration) -> Self {
        let end = length.and_then(|length| Instant::now().checked_add(length));
        Self(watch::Sender::new(Terms { end, extension, users: 0, is_fixed: false }))
    }

    pub fn start_use(&self) -> Use<'_> {
        self.0.send_modify(|terms| terms.users += 1);
        Use(self)
    }

    /// Notes a use that ended this long ago.
    pub fn note_use(&self, ago: Duration) {
        let extension = self.0.borrow().extension;
        self.postpone(extension.saturating_sub(ago));
    }

    /// Keeps the lease from running out for at least this long, unless it is fixed.
    pub fn postpone(&self, time: Duration) {
        self.0.send_modify(|terms| {
            if !terms.is_fixed {
                terms.extend_to(time);
            }
        });
    }

    pub fn change(&self, change: LeaseChange) {
        self.0.send_modify(|terms| match change {
            LeaseChange::Use if !terms.is_fixed => terms.extend_to(terms.extension),
            LeaseChange::Keep | LeaseChange::Use => {}
            LeaseChange::AtLeast(time) => terms.extend_to(time),
            LeaseChange::Fixed(time) => {
                terms.end = Instant::now().checked_add(time);
                terms.is_fixed = true;
            }
        });
    }

    pub fn remaining(&self) -> Option<Duration> {
        let terms = *self.0.borrow();
        let left = terms.end?.saturating_duration_since(Instant::now());
        Some(if terms.due().is_none() { left.max(terms.extension) } else { left })
    }

    pub fn is_fixed(&self) -> bool {
        self.0.borrow().is_fixed
    }

    pub fn is_due(&self) -> bool {
        self.0.borrow().is_due()
    }

    /// Keeps it from running out for this long, even if it is fixed.
    pub fn retry_after(&self, time: Duration) {
        self.change(LeaseChange::AtLeast(time));
    }

    pub async fn due(&self) {
        let mut changes = self.0.subscribe();
        loop {
            let terms = *changes.borrow_and_update();
            match terms.due() {
                _ if terms.is_due() => return,
                Some(end) => drop(timeout_at(end, changes.changed()).await),
                None => drop(changes.changed().await),
            }
        }
    }

    /// Waits until no use is going on.
    pub async fn idle(&self) {
        let _ = self.0.subscribe().wait_for(|terms| terms.users == 0).await;
    }
}

impl Drop for Use<'_> {
    fn drop(&mut self) {
        self.0.note_use(Duration::ZERO);
        self.0.0.send_modify(|terms| terms.users -= 1);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const MINUTE: Duration = Duration::from_secs(60);

    #[tokio::test(start_paused = true)]
    async fn a_use_moves_the_end_later_and_never_earlier() {
        let began = Instant::now();
        let lease = Lease::new(Some(60 * MINUTE), 10 * MINUTE);
        drop(lease.start_use());
        assert_eq!(lease.remaining(), Some(60 * MINUTE));
        let long_use = async {
            let _use = lease.start_use();
            tokio::time::sleep(90 * MINUTE).await;
        };
        tokio::join!(long_use, lease.due());
        assert_eq!(began.elapsed(), 100 * MINUTE);
        lease.note_use(4 * MINUTE);
        assert_eq!(lease.remaining(), Some(6 * MINUTE));
    }

    #[tokio::test(start_paused = true)]
    async fn a_fixed_end_comes_even_during_a_use() {
        let began = Instant::now();
        let lease = Lease::new(None, 10 * MINUTE);
        let _use = lease.start_use();
        for change in [
            LeaseChange::Fixed(MINUTE),
            LeaseChange::AtLeast(2 * MINUTE),
            LeaseChange::AtLeast(MINUTE),
            LeaseChange::Use,
        ] {
            lease.change(change);
        }
        drop(lease.start_use());
        lease.due().await;
        assert!(began.elapsed() == 2 * MINUTE && lease.is_due());
    }

    #[tokio::test(start_paused = true)]
    async fn no_lease_never_ends() {
        let lease = Lease::new(None, MINUTE);
        drop(lease.start_use());
        assert!(tokio::time::timeout(1000 * MINUTE, lease.due()).await.is_err());
    }
}
