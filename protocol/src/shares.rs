//! The names on which the monitor's file server and the guest agent agree.

/// The virtio-fs device's tag.
pub const TAG: &str = "shares";
/// A link in its root. Reading it blocks until a request waits for a lock, and then yields `REQUEST:THREAD`
/// for each that does, with spaces between.
pub const WAITING: &str = "waiting";
/// Looking this up in its root, followed by such a `REQUEST`, ends that wait with EINTR.
pub const INTERRUPT_PREFIX: &str = "interrupt-";
