//! How long a sandbox lives without being used.

use std::time::Duration;

use tokio::sync::watch;
use tokio::time::{Instant, timeout_at};

pub struct Lease(watch::Sender<Terms>);

#[derive(Clone, Copy)]
struct Terms {
    end: Option<Instant>,
    extension: Duration,
    users: usize,
}

/// A use that is going on. The lease cannot run out during it, and is extended when it ends.
pub struct Use<'a>(&'a Lease);

impl Lease {
    pub fn new(length: Option<Duration>, extension: Duration) -> Self {
        let end = length.and_then(|length| Instant::now().checked_add(length));
        Self(watch::Sender::new(Terms { end, extension, users: 0 }))
    }

    pub fn start_use(&self) -> Use<'_> {
        self.0.send_modify(|terms| terms.users += 1);
        Use(self)
    }

    /// Notes a use that ended this long ago.
    pub fn note_use(&self, ago: Duration) {
        self.0.send_modify(|terms| {
            let extended = Instant::now().checked_add(terms.extension.saturating_sub(ago));
            terms.end = terms.end.zip(extended).map(|(end, extended)| end.max(extended));
        });
    }

    /// Keeps the lease from running out for at least this long.
    pub fn postpone(&self, time: Duration) {
        self.0.send_modify(|terms| terms.end = terms.end.map(|end| end.max(Instant::now() + time)));
    }

    pub fn remaining(&self) -> Option<Duration> {
        let Terms { end, extension, users } = *self.0.borrow();
        let left = end?.saturating_duration_since(Instant::now());
        Some(if users > 0 { left.max(extension) } else { left })
    }

    pub fn is_due(&self) -> bool {
        let terms = self.0.borrow();
        terms.users == 0 && terms.end.is_some_and(|end| end <= Instant::now())
    }

    pub async fn due(&self) {
        let mut changes = self.0.subscribe();
        while !self.is_due() {
            let Terms { end, users, .. } = *changes.borrow_and_update();
            match end.filter(|_| users == 0) {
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
        let (began, lease) = (Instant::now(), Lease::new(Some(60 * MINUTE), 10 * MINUTE));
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
    async fn no_lease_never_ends() {
        let lease = Lease::new(None, MINUTE);
        drop(lease.start_use());
        assert!(tokio::time::timeout(1000 * MINUTE, lease.due()).await.is_err());
    }
}
