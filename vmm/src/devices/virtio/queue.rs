//! A split virtqueue, as a device uses it.

use serde::{Deserialize, Serialize};
use virtio_queue::{DescriptorChain, QueueOwnedT, QueueT, Reader, Writer};
use vm_memory::{Bytes, GuestAddress, GuestMemoryMmap};

pub(super) const MAX_SIZE: u16 = 256;
/// The most requests that one queue yields in one turn, so that a guest cannot keep the event loop to itself.
const MAX_PER_TURN: u16 = MAX_SIZE;
const MAX_PENDING_BUFFERS: usize = 8;

/// Why a device cannot go on with a queue. It stops until the guest resets it.
#[derive(Debug, thiserror::Error)]
pub enum QueueError {
    #[error("a queue is corrupt: {0}")]
    Ring(#[from] virtio_queue::Error),
    #[error("a request's buffers are too short, too long or outside memory")]
    Buffers,
    #[error("its queues have the wrong number, size or address")]
    Layout,
    #[error("a request cannot be kept waiting")]
    CannotWait,
}

/// The guest memory that a device can access.
#[derive(Clone, Copy)]
pub struct DmaMemory {
    pub writable: &'static GuestMemoryMmap,
    pub readable: &'static GuestMemoryMmap,
}

pub struct Queue {
    pub(super) ring: virtio_queue::Queue,
    memory: &'static GuestMemoryMmap,
    readable: &'static GuestMemoryMmap,
    taken: u16,
    completed: bool,
}

/// A chain of the guest's buffers.
pub struct Request {
    chain: DescriptorChain<&'static GuestMemoryMmap>,
    dma: DmaMemory,
}

/// What it takes to answer a request later, even in a restored copy.
#[derive(Clone, Serialize, Deserialize)]
pub struct PendingRequest {
    head: u16,
    /// The guest address and length of each buffer that may be written, unchecked.
    buffers: Vec<(u64, u32)>,
}

#[derive(Serialize, Deserialize)]
pub(super) struct QueueState(#[serde(with = "Fields")] virtio_queue::QueueState);

#[derive(Serialize, Deserialize)]
#[serde(remote = "virtio_queue::QueueState")]
struct Fields {
    max_size: u16,
    next_avail: u16,
    next_used: u16,
    event_idx_enabled: bool,
    size: u16,
    ready: bool,
    desc_table: u64,
    avail_ring: u64,
    used_ring: u64,
}

impl Queue {
    pub(super) fn new(dma: DmaMemory, saved: Option<&QueueState>) -> Result<Self, QueueError> {
        let ring = match saved {
            Some(QueueState(state)) if state.max_size == MAX_SIZE => (*state).try_into()?,
            Some(_) => return Err(QueueError::Layout),
            None => virtio_queue::Queue::new(MAX_SIZE)?,
        };
        Ok(Self { ring, memory: dma.writable, readable: dma.readable, taken: 0, completed: false })
    }

    pub(super) fn save(&self) -> QueueState {
        let Self { ring, memory: _, readable: _, taken: _, completed: _ } = self; // a save falls between turns
        QueueState(ring.state())
    }

    /// Whether the queue is either unused, or lies wholly in memory.
    pub(super) fn is_valid(&self) -> bool {
        !self.ring.ready() || self.ring.is_valid(self.memory)
    }

    /// The next request. After `None`, the device is called again when there is one.
    pub fn take(&mut self) -> Result<Option<Request>, QueueError> {
        let memory = self.memory;
        if !self.ring.ready() || self.taken == MAX_PER_TURN {
            return Ok(None);
        }
        let mut chain = self.ring.iter(memory)?.next();
        // The guest only notifies a queue that the device has found empty.
        if chain.is_none() && self.ring.enable_notification(memory)? {
            chain = self.ring.iter(memory)?.next();
        }
        self.taken += u16::from(chain.is_some());
        Ok(chain.map(|chain| Request { chain, dma: DmaMemory { writable: memory, readable: self.readable } }))
    }

    /// Undoes the last [`Self::take`], so that the next one, or a restored copy, yields the request again.
    pub fn put_back(&mut self, _: Request) {
        self.ring.go_to_previous_position();
    }

    /// Returns a request to the guest, with the number of bytes written into it.
    pub fn complete(&mut self, request: Request, written: usize) -> Result<(), QueueError> {
        self.completed = true;
        Ok(self.ring.add_used(
            self.memory,
            request.chain.head_index(),
            written.try_into().or(Err(QueueError::Buffers))?,
        )?)
    }

    /// Writes as much of `reply` as fits into a request that was set aside, and returns that to the guest.
    pub fn answer(&mut self, pending: PendingRequest, reply: &[u8]) -> Result<(), QueueError> {
        let mut rest = reply;
        for (address, length) in pending.buffers {
            let part = rest.split_off(..rest.len().min(length as usize)).unwrap_or_default();
            self.memory.write_slice(part, GuestAddress(address)).or(Err(QueueError::Buffers))?;
        }
        self.completed = true;
        Ok(self.ring.add_used(self.memory, pending.head, (reply.len() - rest.len()) as u32)?)
    }

    /// Whether the turn ran out before the requests did.
    pub(super) fn wants_another_turn(&self) -> bool {
        self.taken == MAX_PER_TURN
    }

    /// Ends a turn, and tells whether the guest wants an interrupt for it.
    pub(super) fn end_turn(&mut self) -> Result<bool, QueueError> {
        self.taken = 0;
        Ok(std::mem::take(&mut self.completed) && self.ring.needs_notification(self.memory)?)
    }
}

impl Request {
    /// The buffers that the device may read.
    pub fn reader(&self) -> Result<Reader<'static>, QueueError> {
        Ok(Reader::new(self.dma.readable, self.chain.clone())?)
    }

    /// The buffers that the device may write.
    pub fn writer(&self) -> Result<Writer<'static>, QueueError> {
        Ok(Writer::new(self.dma.writable, self.chain.clone())?)
    }

    /// Sets the request aside.
    pub fn into_pending(self) -> PendingRequest {
        let head = self.chain.head_index();
        let buffers = self.chain.writable().take(MAX_PENDING_BUFFERS);
        PendingRequest {
            head,
            buffers: buffers.map(|descriptor| (descriptor.addr().0, descriptor.len())).collect(),
        }
    }

    /// The guest address and length of each buffer, unchecked.
    pub fn buffers(&self) -> impl Iterator<Item = (u64, u32)> {
        self.chain.clone().map(|descriptor| (descriptor.addr().0, descriptor.len()))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_fixtures_of_a_queue_and_a_pending_request_are_read() {
        let QueueState(queue) = postcard::from_bytes(&[16, 2, 3, 0, 8, 1, 4, 5, 6]).unwrap();
        assert_eq!([queue.max_size, queue.next_avail, queue.next_used, queue.size], [16, 2, 3, 8]);
        assert_eq!([queue.event_idx_enabled, queue.ready], [false, true]);
        assert_eq!([queue.desc_table, queue.avail_ring, queue.used_ring], [4, 5, 6]);
        let PendingRequest { head, buffers } = postcard::from_bytes(&[7, 1, 8, 9]).unwrap();
        assert_eq!((head, buffers), (7, vec![(8, 9)]));
    }
}
