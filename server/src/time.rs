//! Times, as records store them and as answers show them.

use std::time::{Duration, SystemTime};

/// Milliseconds since the Unix epoch.
pub type UnixMillis = u64;

/// The end of the year 9999, which is the last that RFC 3339 can write.
const LAST: UnixMillis = 253_402_300_799_999;

pub fn now() -> UnixMillis {
    unix_millis(SystemTime::now())
}

pub fn unix_millis(time: SystemTime) -> UnixMillis {
    time.duration_since(SystemTime::UNIX_EPOCH).unwrap_or_default().as_millis() as u64
}

pub fn after(time: Duration) -> UnixMillis {
    now().saturating_add(time.as_millis().try_into().unwrap_or(u64::MAX))
}

pub fn rfc3339(time: UnixMillis) -> String {
    humantime::format_rfc3339_millis(SystemTime::UNIX_EPOCH + Duration::from_millis(time.min(LAST)))
        .to_string()
}

/// Reads a time in UTC that thawbox has written.
pub fn parse(text: &str) -> Option<UnixMillis> {
    humantime::parse_rfc3339(text).ok().map(unix_millis)
}
