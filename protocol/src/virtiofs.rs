//! What the monitor's virtio-fs device and the guest agent agree on.

use std::time::Duration;

/// The virtio-fs device's tag.
pub const TAG: &str = "shares";
/// A link in its root. Reading it blocks until a request waits for a lock, and then yields `REQUEST:THREAD`
/// for each that does, with spaces between.
pub const WAITING: &str = "waiting";
/// Looking this up in its root, followed by such a `REQUEST`, ends that wait with EINTR.
pub const INTERRUPT_PREFIX: &str = "interrupt-";
/// How long the guest may cache names and attributes, on virtio-fs and on a copy-on-write mount over it. The monitor
/// moves a restored guest's clock on by this much, so that they have all expired.
pub const CACHE_TIMEOUT: Duration = Duration::from_secs(1);
