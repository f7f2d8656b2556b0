//! How long a sandbox lives without being used.

use std::time::Duration;

use tokio::sync::watch;
use tokio::time::{Instant, timeout_at};

use crate::control::Term;

pub struct Lease(watch::Sender<Terms>);

#[derive(Clone, Copy)]
struct Terms {
    end: Option<Instant>,
    extension: Duration,
    users: usize,
    /// Whether uses count for nothing.
    is_fixed: bool,
    /// Whether it has run out, and the sandbox is being removed or paused.
    is_expiring: bool,
    /// How many pauses and removals are under way, for whatever reason.
    departures: usize,
}

impl Terms {
    /// The end, unless a use holds it off.
    fn due(&self) -> Option<Instant> {
        self.end.filter(|_| self.users == 0 || self.is_fixed)
    }

    fn is_due(&self) -> bool {
        self.due().is_some_and(|end| end <= Instant::now())
    }

    /// A guest that is leaving would take a request, and never answer it. A mere look need not wait for that.
    fn holds_up(&self, term: Term) -> bool {
        self.is_expiring || self.departures > 0 && !matches!(term, Term::Keep)
    }

    fn last(&mut self, time: Duration) {
        self.end = self.end.zip(Instant::now().checked_add(time)).map(|(end, later)| end.max(later));
    }
}

/// A use that is going on. The lease cannot run out during it, and is extended when it ends.
pub struct Use<'a>(&'a Lease);

/// A pause or a removal that is going on. The sandbox may outlive it.
pub struct Departure<'a>(&'a Lease);

impl Lease {
    pub fn new(length: Option<Duration>, extension: Duration) -> Self {
        let end = length.and_then(|length| Instant::now().checked_add(length));
        let terms = Terms { end, extension, users: 0, is_fixed: false, is_expiring: false, departures: 0 };
        Self(watch::Sender::new(terms))
    }

    pub fn start_departure(&self) -> Departure<'_> {
        self.0.send_modify(|terms| terms.departures += 1);
        Departure(self)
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
                terms.last(time);
            }
        });
    }

    /// Waits while the sandbox is leaving, which it may outlive, and then changes the lease.
    pub async fn change(&self, term: Term) {
        let apply = |terms: &mut Terms| {
            match term {
                _ if terms.holds_up(term) => return false,
                Term::Use if !terms.is_fixed => terms.last(terms.extension),
                Term::Keep | Term::Use => {}
                Term::AtLeast(time) => terms.last(time),
                Term::Fixed(time) => (terms.end, terms.is_fixed) = (Instant::now().checked_add(time), true),
            }
            true
        };
        while !self.0.send_if_modified(apply) {
            let _ = self.0.subscribe().wait_for(|terms| !terms.holds_up(term)).await;
        }
    }

    pub fn remaining(&self) -> Option<Duration> {
        let terms = *self.0.borrow();
        let left = terms.end?.saturating_duration_since(Instant::now());
        Some(if terms.due().is_none() { left.max(terms.extension) } else { left })
    }

    pub fn is_fixed(&self) -> bool {
        self.0.borrow().is_fixed
    }

    /// If it is due, it is expiring from now until [`Self::reprieve`].
    pub fn expire(&self) -> bool {
        self.0.send_if_modified(|terms| {
            terms.is_expiring = terms.is_due();
            terms.is_expiring
        })
    }

    pub fn reprieve(&self, time: Duration) {
        self.0.send_modify(|terms| {
            terms.is_expiring = false;
            terms.last(time);
        });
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

impl Drop for Departure<'_> {
    fn drop(&mut self) {
        self.0.0.send_modify(|terms| terms.departures -= 1);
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
    async fn a_fixed_end_comes_even_during_a_use() {
        let (began, lease) = (Instant::now(), Lease::new(None, 10 * MINUTE));
        let _use = lease.start_use();
        for term in [Term::Fixed(MINUTE), Term::AtLeast(2 * MINUTE), Term::AtLeast(MINUTE), Term::Use] {
            lease.change(term).await;
        }
        drop(lease.start_use());
        lease.due().await;
        assert!(began.elapsed() == 2 * MINUTE && lease.expire());
        assert!(tokio::time::timeout(MINUTE, lease.change(Term::Use)).await.is_err());
    }

    #[tokio::test(start_paused = true)]
    async fn a_use_waits_for_the_outcome_of_a_pause_and_a_look_does_not() {
        let (began, lease) = (Instant::now(), Lease::new(None, MINUTE));
        let departure = lease.start_departure();
        let failing_pause = async {
            tokio::time::sleep(MINUTE).await;
            drop(departure);
        };
        let timed = async |term| {
            lease.change(term).await;
            began.elapsed()
        };
        let times = tokio::join!(timed(Term::Keep), timed(Term::Use), failing_pause);
        assert_eq!(times, (Duration::ZERO, MINUTE, ()));
    }

    #[tokio::test(start_paused = true)]
    async fn no_lease_never_ends() {
        let lease = Lease::new(None, MINUTE);
        drop(lease.start_use());
        assert!(tokio::time::timeout(1000 * MINUTE, lease.due()).await.is_err());
    }
}
