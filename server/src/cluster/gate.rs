//! Counts the requests into one sandbox, and holds new ones back while it is handed on.

use std::time::Instant;

use tokio::sync::watch;
use tokio::time::timeout_at;

#[derive(Clone)]
pub struct Gate(watch::Sender<State>);

#[derive(Clone, Copy)]
struct State {
    phase: Phase,
    requests: usize,
    last_request: Instant,
    /// Of those that went into the guest.
    last_use: Option<Instant>,
}

#[derive(Clone, Copy, PartialEq)]
enum Phase {
    Open,
    Holding,
    /// The sandbox is no longer this server's.
    Closed,
}

/// A request that is under way.
pub struct Pass {
    gate: Gate,
    is_use: bool,
}

/// Holds new requests back. Dropping it lets them in, unless it has been closed.
pub struct Hold(Gate);

impl Gate {
    pub fn new() -> Self {
        Self(watch::Sender::new(State {
            phase: Phase::Open,
            requests: 0,
            last_request: Instant::now(),
            last_use: None,
        }))
    }

    /// Waits out a hold. `None` if the sandbox has left.
    pub async fn enter(&self) -> Option<Pass> {
        let enter = |state: &mut State| {
            state.requests += 1;
            state.note_request(false);
        };
        self.when_open(|_| true, enter).await.then(|| Pass { gate: self.clone(), is_use: false })
    }

    /// Waits until no request is under way, or until the `deadline`, and then holds new ones. `None` if the sandbox
    /// has left.
    pub async fn hold(&self, deadline: Instant) -> Option<Hold> {
        let hold = |state: &mut State| state.phase = Phase::Holding;
        let is_held =
            match timeout_at(deadline.into(), self.when_open(|state| state.requests == 0, hold)).await {
                Ok(is_held) => is_held,
                Err(_) => self.when_open(|_| true, hold).await,
            };
        is_held.then(|| Hold(self.clone()))
    }

    pub fn close(&self) {
        self.0.send_modify(|state| state.phase = Phase::Closed);
    }

    pub async fn closed(&self) {
        // The sender is this value's own.
        let _ = self.0.subscribe().wait_for(|state| state.phase == Phase::Closed).await;
    }

    pub fn last_request(&self) -> Instant {
        self.0.borrow().last_request
    }

    pub fn last_use(&self) -> Option<Instant> {
        self.0.borrow().last_use
    }

    /// Makes `change` as soon as it is open and `is_ready`. Returns false if it closes first.
    async fn when_open(&self, is_ready: impl Fn(&State) -> bool, change: impl Fn(&mut State)) -> bool {
        let mut changes = self.0.subscribe();
        loop {
            let has_changed = self.0.send_if_modified(|state| {
                let is_due = state.phase == Phase::Open && is_ready(state);
                if is_due {
                    change(state);
                }
                is_due
            });
            if has_changed || self.0.borrow().phase == Phase::Closed {
                return has_changed;
            }
            changes.changed().await.expect("the sender is this value's own");
        }
    }
}

impl State {
    fn note_request(&mut self, is_use: bool) {
        self.last_request = Instant::now();
        if is_use {
            self.last_use = Some(self.last_request);
        }
    }
}

impl Pass {
    /// For a request that has gone into the guest.
    pub fn count_as_use(&mut self) {
        self.is_use = true;
        self.gate.0.send_modify(|state| state.note_request(true));
    }
}

impl Drop for Pass {
    fn drop(&mut self) {
        self.gate.0.send_modify(|state| {
            state.requests -= 1;
            state.note_request(self.is_use);
        });
    }
}

impl Hold {
    pub fn close(self) {
        self.0.close();
    }
}

impl Drop for Hold {
    fn drop(&mut self) {
        self.0.0.send_modify(|state| {
            if state.phase == Phase::Holding {
                state.phase = Phase::Open;
            }
        });
    }
}

#[cfg(test)]
mod tests {
    use std::pin::pin;
    use std::time::Duration;

    use futures_util::FutureExt;

    use super::*;

    #[tokio::test]
    async fn a_hold_waits_for_requests_and_then_they_wait_for_it() {
        let gate = Gate::new();
        let far = Instant::now() + Duration::from_secs(3600);
        let first = gate.enter().await.unwrap();
        let mut holding = pin!(gate.hold(far));
        assert!(holding.as_mut().now_or_never().is_none());
        // The first may be waiting for this one.
        drop((gate.enter().await.unwrap(), first));
        let hold = holding.await.unwrap();

        let mut entering = pin!(gate.enter());
        assert!(entering.as_mut().now_or_never().is_none());
        drop(hold);
        let _endless = entering.await.unwrap();

        let hold = gate.hold(Instant::now()).await.unwrap();
        let mut entering = pin!(gate.enter());
        assert!(entering.as_mut().now_or_never().is_none());
        hold.close();
        assert!(entering.await.is_none() && gate.hold(far).await.is_none());
    }
}
