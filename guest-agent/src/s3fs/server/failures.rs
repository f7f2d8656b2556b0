//! What is remembered of uploads that have failed, or have met another writer's.

use std::time::{Duration, Instant};

use rustix::io::Errno;

const FIRST_DELAY: Duration = Duration::from_secs(4);
const LONGEST_DELAY: Duration = Duration::from_secs(60);

/// A file's last upload, which failed.
#[derive(Clone, Copy)]
pub struct Failure {
    pub errno: Errno,
    pub time: Instant,
    /// How long after it the next is made.
    pub delay: Duration,
}

impl Failure {
    pub fn after(earlier: Option<&Self>, errno: Errno) -> Self {
        let delay =
            earlier.map_or(FIRST_DELAY, |earlier| (2 * earlier.delay).clamp(FIRST_DELAY, LONGEST_DELAY));
        Self { errno, time: Instant::now(), delay }
    }
}

/// A write that was stored as a conflict copy, since someone else had changed the object.
pub struct Conflict {
    pub path: String,
    /// Where its bytes are.
    pub copy: String,
    pub time: Instant,
    /// Whether the end of some command has reported it.
    pub is_reported: bool,
}
