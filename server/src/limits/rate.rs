//! A token bucket.

use std::time::{Duration, Instant};

/// A full bucket holds the tokens of this much time.
const BURST: Duration = Duration::from_secs(5);

/// It starts full.
#[derive(Default)]
pub struct TokenBucket {
    /// When it will be full again, if no more tokens are taken.
    full_at: Option<Instant>,
}

impl TokenBucket {
    /// Takes a token, and says whether there was one. `per_second` must not be 0.
    pub fn take(&mut self, per_second: u32, now: Instant) -> bool {
        let full_at = self.full_at.map_or(now, |time| time.max(now)) + Duration::from_secs(1) / per_second;
        let has_token = full_at <= now + BURST;
        if has_token {
            self.full_at = Some(full_at);
        }
        has_token
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_burst_is_followed_by_the_rate_and_a_long_rest_saves_up_one_burst() {
        let mut bucket = TokenBucket::default();
        let began = Instant::now();
        let taken = [0, 0, 500, 3_600_000]
            .map(|ms| (0..1000).filter(|_| bucket.take(10, began + Duration::from_millis(ms))).count());
        assert_eq!(taken, [50, 0, 5, 50]);
    }
}
