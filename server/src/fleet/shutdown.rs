//! The server's end.

use std::time::Duration;

use futures_util::{StreamExt, stream};
use serde_json::json;
use thawbox_sandbox::OnExpiry;
use thawbox_sandbox::serving::Term;

use super::record::{self, Rest};
use super::{Fleet, Live, Member};
use crate::{Error, lock, log};

/// How many sandboxes are stored at once.
const AT_ONCE: usize = 8;
/// How often to look whether the starts that were under way have ended.
const RECHECK: Duration = Duration::from_millis(20);
const REASON: &str = "its server was told to end";

impl Fleet {
    /// Refuses to start or resume anything from now on.
    pub fn drain(&self) {
        self.draining.cancel();
    }

    /// Pauses or removes every sandbox that this process supervises.
    pub async fn close(&self) -> Result<(), Error> {
        self.closing.cancel();
        for pool in &self.pools {
            pool.empty().await;
        }
        let mut failures = 0;
        while !self.seats.are_free() {
            let stops = stream::iter(self.all()).map(async |member| self.stop(&member).await);
            failures += stops
                .buffer_unordered(AT_ONCE)
                .filter(|is_clean| std::future::ready(!is_clean))
                .count()
                .await;
            tokio::time::sleep(RECHECK).await;
        }
        if failures > 0 { Err(Error::Unclean(failures)) } else { Ok(()) }
    }

    async fn stop(&self, member: &Member) -> bool {
        let _turn = member.turn.lock().await;
        let Some(live) = member.live().filter(|live| lock(&live.seat).is_some()) else { return true };
        let paused =
            if self.on_shutdown == OnExpiry::Pause { self.suspend(member, &live).await } else { Ok(()) };
        // One that cannot be paused still gets its files to S3.
        let closed = if live.sandbox.has_ended() { Ok(()) } else { live.sandbox.close(REASON).await };
        live.sandbox.finished().await;
        self.exists(member);
        let report = |error: &thawbox_sandbox::Error| {
            log::error("failure", json!({ "sandbox": member.id, "error": error.to_string() }));
        };
        paused.inspect_err(report).and(closed.inspect_err(report)).is_ok()
    }

    async fn suspend(&self, member: &Member, live: &Live) -> Result<(), thawbox_sandbox::Error> {
        let left = match live.sandbox.change_lease(Term::Keep).await {
            Err(_) if live.sandbox.has_ended() => return Ok(()),
            left => left?.map(|time| time.as_millis() as u64),
        };
        // What cannot be uploaded now is only in the snapshot, which then must not expire.
        let flushed = live.sandbox.flush().await;
        let is_kept = flushed.is_err() || live.sandbox.config().await?.on_expiry == Some(OnExpiry::Pause);
        member.update(&self.host, |record| {
            record.rest = Some(Rest { since: record::now(), is_forced: true, left, is_kept })
        })?;
        self.pause_in_turn(member, live).await.and(flushed)
    }
}
