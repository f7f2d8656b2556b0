//! What all virtio devices share: the MMIO transport and the queues.

#[cfg(any(test, fuzzing))]
pub mod driver;
mod queue;
#[cfg(any(test, fuzzing))]
pub mod tests;
mod transport;

use std::task::Context;

pub use queue::{DmaMemory, PendingRequest, Queue, QueueError, Request};
use thawbox_protocol::monitor::Usage;
pub use transport::{ACKNOWLEDGE, NOTIFY, Transport, TransportState, read_register, write_register};

use crate::error::Error;

/// What a device tells its driver about itself.
pub struct DeviceInfo {
    pub id: u32,
    /// Besides those that the transport offers for every device.
    pub features: u64,
    pub queues: usize,
}

pub trait Device: Send {
    fn info(&self) -> DeviceInfo;

    /// Its configuration space, which is read-only.
    fn config(&self) -> Vec<u8>;

    /// Does whatever can be done now. It is called again when the guest notifies a queue, or `context` is woken.
    fn serve(&mut self, queues: &mut [Queue], context: &Context) -> Result<(), QueueError>;

    /// Forgets all work in progress.
    fn reset(&mut self);

    /// What a restored copy needs, besides the transport's registers and the queues.
    fn save(&self) -> Vec<u8>;

    /// Gives a new device what [`Self::save`] returned, which is no more trusted than the guest is.
    fn restore(&mut self, state: &[u8]) -> Result<(), Error>;

    /// Fills in its part of the monitor's resource usage.
    fn measure(&mut self, _: &mut Usage) {}
}
