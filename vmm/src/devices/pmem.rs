//! virtio-pmem (section 5.19 of the virtio 1.2 specification), which only tells the guest where its image is.

use std::io::Write;
use std::ops::Range;
use std::task::Context;

use virtio_bindings::virtio_ids::VIRTIO_ID_PMEM;

use super::virtio::{Device, DeviceInfo, Queue, QueueError};
use crate::error::Error;

pub struct Pmem {
    /// Guest addresses, which KVM maps read-only.
    pub image: Range<u64>,
}

impl Device for Pmem {
    fn info(&self) -> DeviceInfo {
        DeviceInfo { id: VIRTIO_ID_PMEM, features: 0, queues: 1 }
    }

    fn config(&self) -> Vec<u8> {
        [self.image.start, self.image.end - self.image.start].map(u64::to_le_bytes).concat()
    }

    /// The only request is a flush, and nothing is ever written.
    fn serve(&mut self, queues: &mut [Queue], _: &Context) -> Result<(), QueueError> {
        let [queue] = queues else { return Err(QueueError::Layout) };
        while let Some(request) = queue.take()? {
            let written = request.writer()?.write(&0_u32.to_le_bytes()).or(Err(QueueError::Buffers))?;
            queue.complete(request, written)?;
        }
        Ok(())
    }

    fn reset(&mut self) {}

    fn save(&self) -> Vec<u8> {
        let Self { image: _ } = self; // it follows from the size of memory and of the image
        Vec::new()
    }

    fn restore(&mut self, _: &[u8]) -> Result<(), Error> {
        Ok(())
    }
}
