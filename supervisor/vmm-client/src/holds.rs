//! Holds: times when a guest has to wait for the host, and loses nothing by waiting.

use std::future::pending;
use std::time::Duration;

use tokio::sync::watch;
use tokio::time::{Instant, timeout_at};

use crate::Error;

/// How long callers wait for a hold to end. The hold itself has no limit.
pub(crate) const CALLER_TIMEOUT: Duration = Duration::from_secs(120);

/// One reason for which a guest can be held. Clones share the state.
#[derive(Clone, Default)]
pub struct Hold(watch::Sender<Option<Held>>);

#[derive(Clone)]
struct Held {
    message: String,
    since: Instant,
}

/// Every reason for which a guest can be held.
#[derive(Clone, Default)]
pub struct Holds {
    /// The host has no room for the guest's next write to its disk.
    pub disk: Hold,
    /// A page of its memory or of its disk cannot be downloaded.
    pub memory: Hold,
    /// Its server has lost contact with its cluster.
    pub fence: Hold,
}

impl Hold {
    /// Begins a hold, or gives a new cause to the one that is under way.
    pub(crate) fn begin(&self, message: String) {
        self.0.send_modify(|held| {
            let since = held.as_ref().map_or_else(Instant::now, |held| held.since);
            *held = Some(Held { message, since });
        });
    }

    pub(crate) fn end(&self) {
        self.0.send_if_modified(|held| held.take().is_some());
    }

    /// Whether the guest is held.
    pub fn is_held(&self) -> bool {
        self.0.borrow().is_some()
    }

    /// Waits until the guest is held, and says why it is.
    pub async fn begun(&self) -> String {
        self.wait_until_held().await.message
    }

    /// Waits until the guest is not held.
    pub async fn ended(&self) {
        // It cannot fail, since `self` holds the sender.
        let _ = self.0.subscribe().wait_for(Option::is_none).await;
    }

    fn current(&self) -> Option<Held> {
        self.0.borrow().clone()
    }

    async fn wait_until_held(&self) -> Held {
        let found = self.0.subscribe().wait_for(Option::is_some).await.ok().and_then(|held| held.clone());
        match found {
            Some(held) => held,
            None => pending().await,
        }
    }

    async fn wait_out(&self) -> Result<(), Error> {
        let Some(Held { message, since }) = self.current() else { return Ok(()) };
        timeout_at(since + CALLER_TIMEOUT, self.ended()).await.map_err(|_| Error::Held(message))
    }

    async fn timed_out(&self) -> Error {
        loop {
            self.wait_until_held().await;
            if let Err(error) = self.wait_out().await {
                return error;
            }
        }
    }
}

impl Holds {
    /// Why the guest is held, if it is.
    pub fn cause(&self) -> Option<Error> {
        let Self { disk, memory, fence } = self;
        [disk, memory, fence].into_iter().find_map(Hold::current).map(|held| Error::Held(held.message))
    }

    /// Waits for the end of the holds that are under way. Fails once one has lasted too long for a caller to wait.
    pub async fn wait_out(&self) -> Result<(), Error> {
        self.disk.wait_out().await?;
        self.memory.wait_out().await?;
        self.fence.wait_out().await
    }

    /// Waits until some hold has lasted too long for a caller to wait.
    pub async fn timed_out(&self) -> Error {
        tokio::select! {
            error = self.disk.timed_out() => error,
            error = self.memory.timed_out() => error,
            error = self.fence.timed_out() => error,
        }
    }
}

#[cfg(test)]
mod tests {
    use tokio::time::sleep;

    use super::*;

    #[tokio::test(start_paused = true)]
    async fn a_caller_waits_through_a_short_hold_and_is_told_the_cause_of_a_long_one() {
        let holds = Holds::default();
        let began = Instant::now();
        let host = async {
            holds.memory.begin("short".into());
            sleep(CALLER_TIMEOUT / 2).await;
            holds.memory.end();
            sleep(CALLER_TIMEOUT).await;
            holds.disk.begin("long".into());
            sleep(CALLER_TIMEOUT / 2).await;
            holds.disk.begin("long".into());
        };
        let ((), error) = tokio::join!(host, holds.timed_out());
        assert_eq!((error.to_string(), began.elapsed()), ("long".into(), CALLER_TIMEOUT * 5 / 2));

        assert!(holds.wait_out().await.is_err());
        assert_eq!(began.elapsed(), CALLER_TIMEOUT * 5 / 2);
        holds.disk.end();
        holds.wait_out().await.unwrap();
    }
}
