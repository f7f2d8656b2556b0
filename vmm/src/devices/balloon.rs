//! virtio-balloon, only for free-page reporting: memory that the guest frees goes back to the host.

use std::task::Context;

use thawbox_pager::Memory;
use virtio_bindings::virtio_ids::VIRTIO_ID_BALLOON;

use super::virtio::{Device, DeviceInfo, Queue, QueueError};
use crate::arch::layout::{PAGE_BYTES, memory_offset};
use crate::error::Error;
use crate::failure::fail;

const FEATURE_REPORTING: u64 = 1 << 5;

pub struct Balloon {
    ram: &'static Memory,
}

impl Balloon {
    pub fn new(ram: &'static Memory) -> Self {
        Self { ram }
    }

    fn discard(&self, address: u64, bytes: u32) {
        let Some(start) = memory_offset(address) else { return };
        let pages = start.div_ceil(PAGE_BYTES)..start.saturating_add(bytes.into()) / PAGE_BYTES;
        // A failure may leave a gap in the guest's memory, so the VM cannot go on.
        self.ram.discard(pages).unwrap_or_else(|error| fail(error));
    }
}

impl Device for Balloon {
    fn info(&self) -> DeviceInfo {
        DeviceInfo { id: VIRTIO_ID_BALLOON, features: FEATURE_REPORTING, queues: 3 }
    }

    /// A target size of zero, so the guest never inflates or deflates.
    fn config(&self) -> Vec<u8> {
        Vec::new()
    }

    fn serve(&mut self, queues: &mut [Queue], _: &Context) -> Result<(), QueueError> {
        let [_inflate, _deflate, reports] = queues else { return Err(QueueError::Layout) };
        while let Some(report) = reports.take()? {
            for (address, bytes) in report.buffers() {
                self.discard(address, bytes);
            }
            reports.complete(report, 0)?;
        }
        Ok(())
    }

    fn reset(&mut self) {}

    fn save(&self) -> Vec<u8> {
        let Self { ram: _ } = self;
        Vec::new()
    }

    fn restore(&mut self, _: &[u8]) -> Result<(), Error> {
        Ok(())
    }
}
