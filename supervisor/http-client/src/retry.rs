//! When to try a request again.

use std::thread;
use std::time::{Duration, Instant, SystemTime};

use ureq::http::HeaderMap;

const FIRST_PAUSE: Duration = Duration::from_millis(100);
const MAX_PAUSE: Duration = Duration::from_secs(2);

/// Exponential backoff with jitter.
pub struct Backoff {
    deadline: Instant,
    attempts_left: u32,
    pause: Duration,
}

impl Backoff {
    /// For up to this many `attempts`, none of which begins later than `limit` from now.
    pub fn new(limit: Duration, attempts: u32) -> Self {
        Self {
            deadline: Instant::now() + limit,
            attempts_left: attempts.saturating_sub(1),
            pause: FIRST_PAUSE,
        }
    }

    /// Waits until the next attempt is due, and at least for `retry_after`. Returns false at once if there is none.
    pub fn wait(&mut self, retry_after: Option<Duration>) -> bool {
        self.next_pause(Instant::now(), retry_after).map(thread::sleep).is_some()
    }

    fn next_pause(&mut self, now: Instant, retry_after: Option<Duration>) -> Option<Duration> {
        self.attempts_left = self.attempts_left.checked_sub(1)?;
        let least = retry_after.unwrap_or_default();
        let left = Some(self.deadline.saturating_duration_since(now)).filter(|left| least < *left)?;
        let pause = self.pause.mul_f32(0.5 + fastrand::f32() / 2.0);
        self.pause = MAX_PAUSE.min(2 * self.pause);
        Some(pause.clamp(least, left))
    }
}

/// How long a response's `Retry-After` asks the client to wait.
pub fn retry_after(headers: &HeaderMap) -> Option<Duration> {
    let text = headers.get("retry-after")?.to_str().ok()?;
    let until_date = || httpdate::parse_http_date(text).ok()?.duration_since(SystemTime::now()).ok();
    text.parse().ok().map(Duration::from_secs).or_else(until_date)
}

#[cfg(test)]
mod tests {
    use super::*;

    const LIMIT: Duration = Duration::from_secs(30);

    /// The pauses between attempts that all fail at once.
    fn pauses(attempts: u32, retry_after: Option<u64>) -> Vec<Duration> {
        let mut backoff = Backoff::new(LIMIT, attempts);
        let mut now = backoff.deadline - LIMIT;
        let next =
            || backoff.next_pause(now, retry_after.map(Duration::from_secs)).inspect(|pause| now += *pause);
        std::iter::from_fn(next).collect()
    }

    #[test]
    fn quick_failures_are_retried_until_the_deadline_or_the_last_attempt() {
        assert_eq!(pauses(u32::MAX, None).iter().sum::<Duration>(), LIMIT);
        assert_eq!([pauses(3, None).len(), pauses(1, None).len()], [2, 0]);
    }

    #[test]
    fn a_server_that_names_a_time_is_left_alone_until_then() {
        assert_eq!(pauses(u32::MAX, Some(12)), [Duration::from_secs(12); 2]);
        assert_eq!(pauses(u32::MAX, Some(3600)), []);
        let read = |text: &str| {
            retry_after(&HeaderMap::from_iter([("retry-after".parse().unwrap(), text.parse().unwrap())]))
        };
        assert_eq!([read("7"), read("soon")], [Some(Duration::from_secs(7)), None]);
        assert!(read(&httpdate::fmt_http_date(SystemTime::now() + 100 * LIMIT)).unwrap() > LIMIT);
    }
}
