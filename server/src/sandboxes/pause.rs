//! What a pause means to the server: whether a request wakes the sandbox, and when it is removed.

use serde::{Deserialize, Serialize};
use thawbox_api::config::OnExpiry;
use thawbox_api::{Cause, Rollback};
use thawbox_state::{PauseMeta, SandboxDir, SnapshotMeta};

use crate::time::{self, UnixMillis};

const FIRST_RETRY_MILLIS: u64 = 10 * 60_000;
const LONGEST_RETRY_MILLIS: u64 = 6 * 3_600_000;

/// A paused sandbox, as its folder describes it.
#[derive(Clone, Debug, PartialEq)]
pub struct PauseInfo {
    /// When it stopped running: at its pause, or at the crash after which it went back to that.
    pub stopped: UnixMillis,
    pub timer: PauseTimer,
    pub rollback: Option<Rollback>,
    /// Whether its resume is a boot.
    pub is_disk_only: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct PauseTimer {
    pub since: UnixMillis,
    /// Whether a shutdown paused it, which its client knows nothing of.
    pub is_forced: bool,
    /// If so, the milliseconds for which it would have run on. If not, those until a failed removal is tried again.
    pub left: Option<u64>,
    /// Whether it stays after them.
    pub is_kept: bool,
    /// The [`PauseInfo::stopped`] that a stored timer is for. The first release did not say.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub applies_to: Option<UnixMillis>,
}

impl PauseInfo {
    /// `stored` is the timer in the server's record, which may be of an earlier pause.
    pub fn read(dir: &SandboxDir, stored: Option<PauseTimer>) -> Self {
        match dir.paused_record() {
            Ok(Some(record)) => {
                let is_disk_only = record.manifest.is_disk_only();
                return Self { is_disk_only, ..Self::new(&record.meta, dir.rollback(), stored) };
            }
            // It is being resumed or removed just now.
            Ok(None) => {}
            Err(error) => tracing::debug!(sandbox = dir.id, %error, "unreadable"),
        }
        // A resume reports the error, and nothing is removed on a guess.
        Self {
            stopped: 0,
            timer: PauseTimer { left: None, ..PauseTimer::kept(0) },
            rollback: dir.rollback(),
            is_disk_only: false,
        }
    }

    fn new(meta: &SnapshotMeta, rollback: Option<Rollback>, stored: Option<PauseTimer>) -> Self {
        let stopped = rollback.as_ref().map_or(&meta.created, |rollback| &rollback.noticed_at);
        let stopped = time::parse(stopped).unwrap_or_else(time::now);
        let is_of_first_release = meta.pause.is_none() && rollback.is_none();
        let applies =
            |timer: &PauseTimer| timer.applies_to.map_or(is_of_first_release, |time| time == stopped);
        let implied = match meta.pause {
            // Nobody has asked that it is kept beyond its time.
            Some(PauseMeta { is_checkpoint: true, lease_left_ms: Some(left), .. })
                if meta.config.on_expiry != Some(OnExpiry::Pause) =>
            {
                PauseTimer {
                    left: Some(left.max(FIRST_RETRY_MILLIS)),
                    is_kept: false,
                    ..PauseTimer::kept(stopped)
                }
            }
            _ if rollback.is_some() => PauseTimer::kept(stopped),
            Some(PauseMeta { replaces_removal: true, .. }) => PauseTimer::kept(stopped).next_retry(stopped),
            Some(PauseMeta { cause: Cause::ServerShutdown | Cause::Terminated, lease_left_ms, .. }) => {
                PauseTimer {
                    is_forced: true,
                    left: lease_left_ms,
                    // Unsent writes are only in the pause, which then must not expire.
                    is_kept: meta.config.on_expiry == Some(OnExpiry::Pause) || meta.may_have_unsent(),
                    ..PauseTimer::kept(stopped)
                }
            }
            _ => PauseTimer::kept(stopped),
        };
        Self { stopped, timer: stored.filter(applies).unwrap_or(implied), rollback, is_disk_only: false }
    }
}

impl PauseTimer {
    /// For a pause that somebody has asked for, or that a lease has brought about.
    pub fn kept(since: UnixMillis) -> Self {
        Self { since, is_forced: false, left: Some(0), is_kept: true, applies_to: None }
    }

    /// For a pause in the place of a removal, because writes have not reached S3. The removal is tried again at its end.
    /// The guest runs during each attempt and can make it fail, so each wait is twice as long as the one before.
    pub fn next_retry(self, now: UnixMillis) -> Self {
        let waited = self.left.filter(|_| !self.is_forced).unwrap_or(0);
        let left = waited.saturating_mul(2).clamp(FIRST_RETRY_MILLIS, LONGEST_RETRY_MILLIS);
        Self { left: Some(left), is_kept: false, ..Self::kept(now) }
    }

    /// Leaves out the time since a server `last_ran`, and keeps the time that had passed before that.
    pub fn without_downtime(self, last_ran: UnixMillis, now: UnixMillis) -> Self {
        Self { since: now.saturating_sub(last_ran.saturating_sub(self.since)), ..self }
    }

    /// From when the sandbox counts as paused.
    pub fn due(&self) -> Option<UnixMillis> {
        Some(self.since.saturating_add(self.left?))
    }

    /// When it is removed, with a `retention` of so many seconds.
    pub fn expiry(&self, retention: Option<u64>) -> Option<UnixMillis> {
        let seconds = if self.is_kept { retention? } else { 0 };
        Some(self.due()?.saturating_add(seconds.saturating_mul(1000)))
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    const FORCED: PauseTimer =
        PauseTimer { since: 1000, is_forced: true, left: Some(500), is_kept: false, applies_to: None };

    fn paused_by(cause: Option<Cause>) -> SnapshotMeta {
        let pause = cause.map(|cause| PauseMeta {
            cause,
            lease_left_ms: Some(500),
            replaces_removal: false,
            is_unfrozen: false,
            is_checkpoint: false,
        });
        let meta = json!({
            "created": time::rfc3339(1000), "image": "default", "size": 0, "config": {}, "commands": [], "pause": pause
        });
        serde_json::from_value(meta).unwrap()
    }

    #[test]
    fn only_a_shutdown_forces_a_pause_and_a_rollback_undoes_that() {
        let timer = |cause, rollback| PauseInfo::new(&paused_by(Some(cause)), rollback, None).timer;
        assert_eq!([timer(Cause::ServerShutdown, None), timer(Cause::Terminated, None)], [FORCED; 2]);
        assert_eq!([timer(Cause::Requested, None), timer(Cause::Expired, None)], [PauseTimer::kept(1000); 2]);
        let rollback = Rollback::new(time::rfc3339(1000), time::rfc3339(9000), "a crash".into());
        assert_eq!(timer(Cause::ServerShutdown, Some(rollback)), PauseTimer::kept(9000));
    }

    #[test]
    fn a_sandbox_that_has_gone_back_to_a_checkpoint_is_kept_only_if_its_timeout_would_have_kept_it() {
        let mut meta = paused_by(Some(Cause::Requested));
        meta.pause = meta.pause.map(|pause| PauseMeta { is_checkpoint: true, ..pause });
        let rollback = Rollback::new(time::rfc3339(1000), time::rfc3339(9000), "a crash".into());
        let expiry =
            |meta: &SnapshotMeta| PauseInfo::new(meta, Some(rollback.clone()), None).timer.expiry(None);
        assert_eq!(expiry(&meta), Some(9000 + FIRST_RETRY_MILLIS));
        meta.config.on_expiry = Some(OnExpiry::Pause);
        assert_eq!(expiry(&meta), None);
    }

    #[test]
    fn a_stored_timer_counts_only_for_its_own_pause() {
        let is_used = |cause, applies_to| {
            PauseInfo::new(&paused_by(cause), None, Some(PauseTimer { applies_to, ..FORCED })).timer.is_forced
        };
        assert!(is_used(None, None), "the first release stored the cause nowhere else");
        assert!(is_used(Some(Cause::Requested), Some(1000)));
        assert!(!is_used(Some(Cause::Requested), None) && !is_used(Some(Cause::Requested), Some(999)));
    }

    #[test]
    fn a_restart_stops_the_clock_and_does_not_turn_it_back() {
        let first = FORCED.without_downtime(900, 5000);
        assert_eq!(first.due(), Some(5500));
        assert_eq!(first.without_downtime(5200, 9000).due(), Some(9300));
    }

    #[test]
    fn a_removal_that_keeps_failing_is_tried_ever_less_often() {
        let timers = std::iter::successors(Some(FORCED), |last| Some(last.next_retry(0)));
        let minutes = Vec::from_iter(timers.skip(1).take(8).map(|timer| timer.left.unwrap() / 60_000));
        assert_eq!(minutes, [10, 20, 40, 80, 160, 320, 360, 360]);
    }

    #[test]
    fn retention_counts_from_when_a_sandbox_would_have_been_paused_anyway() {
        let kept = PauseTimer { is_kept: true, ..FORCED };
        assert_eq!([FORCED.expiry(Some(7)), kept.expiry(Some(7))], [Some(1500), Some(8500)]);
        assert_eq!([kept.expiry(None), PauseTimer { left: None, ..FORCED }.expiry(Some(7))], [None, None]);
    }
}
