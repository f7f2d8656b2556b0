//! A split virtqueue, as a device uses it.

use serde::{Deserialize, Serialize};
use virtio_queue::{DescriptorChain, QueueOwnedT, QueueT, Reader, Writer};
use vm_memory::{Bytes, GuestAddress, GuestMemoryMmap};

pub(super) const MAX_SIZE: u16 = 256;
/// The most requests that one queue yields in one turn, so that a guest cannot keep the event loop to itself.
const TURN: u16 = MAX_SIZE;
const MAX_RECEIPT_BUFFERS: usize = 8;

/// The guest has corrupted a queue. The device stops until it is reset.
#[derive(Debug)]
pub struct Broken;

impl From<virtio_queue::Error> for Broken {
    fn from(_: virtio_queue::Error) -> Self {
        Self
    }
}

/// What a device can reach.
#[derive(Clone, Copy)]
pub struct Reach {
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
    reach: Reach,
}

/// What it takes to answer a request later, even in a restored copy.
#[derive(Clone, Serialize, Deserialize)]
pub struct Receipt {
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
    pub(super) fn new(reach: Reach, saved: Option<&QueueState>) -> Result<Self, Broken> {
        let ring = match saved {
            Some(QueueState(state)) if state.max_size == MAX_SIZE => (*state).try_into()?,
            Some(_) => return Err(Broken),
            None => virtio_queue::Queue::new(MAX_SIZE)?,
        };
        Ok(Self { ring, memory: reach.writable, readable: reach.readable, taken: 0, completed: false })
    }

    pub(super) fn save(&self) -> QueueState {
        let Self { ring, memory: _, readable: _, taken: _, completed: _ } = self; // a save falls between turns
        QueueState(ring.state())
    }

    /// Whether the queue is either unused, or lies wholly in memory.
    pub(super) fn is_sound(&self) -> bool {
        !self.ring.ready() || self.ring.is_valid(self.memory)
    }

    /// The next request. After `None`, the device is called again when there is one.
    pub fn take(&mut self) -> Result<Option<Request>, Broken> {
        let memory = self.memory;
        if !self.ring.ready() || self.taken == TURN {
            return Ok(None);
        }
        let mut chain = self.ring.iter(memory)?.next();
        // The guest only notifies a queue that the device has found empty.
        if chain.is_none() && self.ring.enable_notification(memory)? {
            chain = self.ring.iter(memory)?.next();
        }
        self.taken += u16::from(chain.is_some());
        Ok(chain.map(|chain| Request { chain, reach: Reach { writable: memory, readable: self.readable } }))
    }

    /// Returns a request to the guest, with the number of bytes written into it.
    pub fn complete(&mut self, request: Request, written: usize) -> Result<(), Broken> {
        self.completed = true;
        Ok(self.ring.add_used(
            self.memory,
            request.chain.head_index(),
            written.try_into().or(Err(Broken))?,
        )?)
    }

    /// Writes as much of `reply` as fits into a request that was set aside, and returns that to the guest.
    pub fn answer(&mut self, receipt: Receipt, reply: &[u8]) -> Result<(), Broken> {
        let mut rest = reply;
        for (address, length) in receipt.buffers {
            let part = rest.split_off(..rest.len().min(length as usize)).unwrap_or_default();
            self.memory.write_slice(part, GuestAddress(address)).or(Err(Broken))?;
        }
        self.completed = true;
        Ok(self.ring.add_used(self.memory, receipt.head, (reply.len() - rest.len()) as u32)?)
    }

    /// Whether the turn ran out before the requests did.
    pub(super) fn wants_another_turn(&self) -> bool {
        self.taken == TURN
    }

    /// Ends a turn, and tells whether the guest wants an interrupt for it.
    pub(super) fn end_turn(&mut self) -> Result<bool, Broken> {
        self.taken = 0;
        Ok(std::mem::take(&mut self.completed) && self.ring.needs_notification(self.memory)?)
    }
}

impl Request {
    /// The buffers that the device may read.
    pub fn reader(&self) -> Result<Reader<'static>, Broken> {
        Ok(Reader::new(self.reach.readable, self.chain.clone())?)
    }

    /// The buffers that the device may write.
    pub fn writer(&self) -> Result<Writer<'static>, Broken> {
        Ok(Writer::new(self.reach.writable, self.chain.clone())?)
    }

    /// Sets the request aside.
    pub fn into_receipt(self) -> Receipt {
        let head = self.chain.head_index();
        let buffers = self.chain.writable().take(MAX_RECEIPT_BUFFERS);
        Receipt { head, buffers: buffers.map(|descriptor| (descriptor.addr().0, descriptor.len())).collect() }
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
    fn the_fixtures_of_a_queue_and_a_receipt_are_read() {
        let QueueState(queue) = postcard::from_bytes(&[16, 2, 3, 0, 8, 1, 4, 5, 6]).unwrap();
        assert_eq!([queue.max_size, queue.next_avail, queue.next_used, queue.size], [16, 2, 3, 8]);
        assert_eq!([queue.event_idx_enabled, queue.ready], [false, true]);
        assert_eq!([queue.desc_table, queue.avail_ring, queue.used_ring], [4, 5, 6]);
        let Receipt { head, buffers } = postcard::from_bytes(&[7, 1, 8, 9]).unwrap();
        assert_eq!((head, buffers), (7, vec![(8, 9)]));
    }
}
