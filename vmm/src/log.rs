//! Diagnostics, which go to the supervisor since a jailed monitor has no stderr.
//!
//! A guest can cause most of them, so they are rate-limited. Logging needs only the system calls that every thread
//! has, and costs nothing until the first line.

use std::fmt::Display;
use std::mem;
use std::sync::{Mutex, OnceLock};
use std::task::{Context, Waker};
use std::time::{Duration, Instant};

use thawbox_protocol::lock;
use thawbox_protocol::monitor::{LOG_PORT, MAX_LOG_LINE};
use thawbox_protocol::mux::{Channel, Mux};

/// At most this many lines are sent in each [`INTERVAL`].
const BURST: u32 = 10;
const INTERVAL: Duration = Duration::from_secs(10);

static LOG: OnceLock<Mutex<Log>> = OnceLock::new();

/// Sends later warnings to the other end of `mux`.
pub fn send_to(mux: Mux) {
    LOG.get_or_init(|| Mutex::new(Log::new(mux)));
}

/// Reports a problem that the monitor survives. One that it does not survive ends it with a failure instead.
pub fn warn(message: impl Display) {
    if let Some(log) = LOG.get() {
        lock(log).write(&message, Instant::now());
    }
}

struct Log {
    mux: Mux,
    /// It is opened for the first line.
    channel: Option<Channel>,
    interval_end: Option<Instant>,
    /// Lines sent in the current interval.
    sent: u32,
    /// Lines dropped since the last one that was sent.
    dropped: u64,
}

impl Log {
    fn new(mux: Mux) -> Self {
        Self { mux, channel: None, interval_end: None, sent: 0, dropped: 0 }
    }

    fn write(&mut self, message: &dyn Display, now: Instant) {
        if self.interval_end.is_none_or(|end| now >= end) {
            self.interval_end = Some(now + INTERVAL);
            self.sent = 0;
        }
        if self.sent == BURST {
            self.dropped += 1;
            return;
        }
        self.sent += 1;
        let text = match mem::take(&mut self.dropped) {
            0 => message.to_string(),
            count => format!("({count} lines dropped) {message}"),
        };
        let mut line = text.replace('\n', " ").into_bytes();
        line.truncate(MAX_LOG_LINE - 1);
        line.push(b'\n');
        self.channel = self.channel.take().or_else(|| self.mux.open(LOG_PORT).ok());
        if let Some(channel) = &self.channel {
            // It never waits for room. A supervisor that has stopped reading loses the line.
            let _ = channel.poll_send(&Context::from_waker(Waker::noop()), &line);
        }
    }
}

#[cfg(test)]
mod tests {
    use std::task::Poll;

    use thawbox_test_support::{Wire, now};

    use super::*;

    #[test]
    fn a_flood_is_limited_and_counted_and_a_long_message_is_one_short_line() {
        let wire = Wire::default();
        let mut log = Log::new(wire.child.clone());
        assert!(wire.parent.poll_accept(&now()).is_pending(), "a start must not pay for the log");
        let start = Instant::now();
        for _ in 0..BURST + 5 {
            log.write(&"flood", start);
        }
        log.write(&"a\nb".repeat(MAX_LOG_LINE), start + INTERVAL);
        drop(log);

        let Poll::Ready(Some((LOG_PORT, channel))) = wire.parent.poll_accept(&now()) else {
            panic!("no log")
        };
        let text = std::io::read_to_string(&channel).unwrap();
        let last = text.strip_prefix(&"flood\n".repeat(BURST as usize)).unwrap();
        assert!(last.starts_with("(5 lines dropped) a ba b"), "{last}");
        assert_eq!(last.find('\n'), Some(MAX_LOG_LINE - 1));
    }
}
