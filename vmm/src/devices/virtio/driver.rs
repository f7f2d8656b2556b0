//! A guest's driver, for testing devices without KVM. Its numbers come from the virtio 1.2 specification.
//!
//! It notifies a queue only when the device has asked for that, and gives the device a turn only when the
//! doorbell has rung, so a lost wake-up fails a test.

use std::collections::BTreeMap;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::sync::{Arc, Mutex};

use thawbox_protocol::lock;
use virtio_bindings::virtio_mmio::*;
use vm_memory::{Bytes, GuestAddress, GuestMemoryMmap};

use super::{Device, NOTIFY, Transport, read_register, write_register};
use crate::devices::Doorbell;
use crate::error::Error;

/// The status bits ACKNOWLEDGE and DRIVER.
pub const FOUND: u32 = 1 | 2;
pub const DRIVER_OK: u32 = 4;
pub const FEATURES_OK: u32 = 8;
pub const NEEDS_RESET: u32 = 64;
pub const RUNNING: u32 = FOUND | FEATURES_OK | DRIVER_OK;

pub const INDIRECT: u64 = 1 << 28;
pub const EVENT_INDEX: u64 = 1 << 29;
pub const VERSION_1: u64 = 1 << 32;

pub const QUEUE_SIZE: u16 = 256;
/// Memory lies above 4 GiB, so that both halves of every address matter.
pub const MEMORY_START: u64 = 1 << 32;
pub const MEMORY_BYTES: usize = 128 << 20;

const HAS_NEXT: u16 = 1;
const IS_WRITABLE: u16 = 2;
const IS_TABLE: u16 = 4;
/// More turns than this in a row mean that the device is spinning.
const MAX_TURNS: usize = 100;

pub struct Driver {
    pub transport: Mutex<Transport>,
    doorbell: Arc<Doorbell>,
    interrupts: Arc<AtomicUsize>,
    memory: &'static GuestMemoryMmap,
    allocated: u64,
    features: u64,
    pub rings: Vec<Ring>,
    _loan: Option<Loan>,
}

/// Memory of [`MEMORY_BYTES`], which goes to a later driver as it is. A fuzzer makes millions of drivers.
struct Loan(&'static GuestMemoryMmap);

static RETURNED: Mutex<Vec<&GuestMemoryMmap>> = Mutex::new(Vec::new());

impl Drop for Loan {
    fn drop(&mut self) {
        lock(&RETURNED).push(self.0);
    }
}

#[derive(Clone, Default)]
pub struct Ring {
    pub descriptors: u64,
    pub available: u64,
    pub used: u64,
    next_descriptor: u16,
    offered: u16,
    collected: u16,
    /// The writable buffers of each chain that the device holds, by its head.
    pending: BTreeMap<u16, Vec<(u64, usize)>>,
}

/// A chain that the device has returned.
pub struct Used {
    /// How many bytes the device says that it wrote.
    pub written: usize,
    /// All the writable buffers, end to end. They start full of [`UNTOUCHED`].
    pub bytes: Vec<u8>,
}

pub const UNTOUCHED: u8 = 0xee;

/// Guest memory that lasts as long as the process, as a monitor's does.
pub fn memory(bytes: usize) -> &'static GuestMemoryMmap {
    Box::leak(Box::new(GuestMemoryMmap::from_ranges(&[(GuestAddress(MEMORY_START), bytes)]).unwrap()))
}

impl Driver {
    /// `device` as at power-on, or as `saved`, with a driver that knows nothing of it yet.
    pub fn attach(
        device: impl Device + 'static,
        memory: &'static GuestMemoryMmap,
        saved: Option<&[u8]>,
    ) -> Result<Self, Error> {
        let doorbell = Doorbell::new()?;
        let interrupts = Arc::new(AtomicUsize::new(0));
        let count = Arc::clone(&interrupts);
        let interrupt = Box::new(move || _ = count.fetch_add(1, Relaxed));
        let saved = saved.map(postcard::from_bytes).transpose().or(Err(Error::BadState("transport")))?;
        let transport = Transport::new(
            Box::new(device),
            super::DmaMemory { writable: memory, readable: memory },
            Arc::clone(&doorbell),
            interrupt,
            saved.as_ref(),
        )?
        .into();
        let rings = Vec::new();
        Ok(Self { transport, doorbell, interrupts, memory, allocated: 0, features: 0, rings, _loan: None })
    }

    fn with_loan(device: impl Device + 'static, saved: Option<&[u8]>) -> Result<Self, Error> {
        let loan = Loan(lock(&RETURNED).pop().unwrap_or_else(|| memory(MEMORY_BYTES)));
        let driver = Self::attach(device, loan.0, saved)?;
        Ok(Self { _loan: Some(loan), ..driver })
    }

    pub fn new(device: impl Device + 'static) -> Self {
        Self::with_loan(device, None).unwrap()
    }

    /// `device`, running with every feature that it offers.
    pub fn start(device: impl Device + 'static) -> Self {
        let mut driver = Self::new(device);
        driver.initialize(driver.offered_features());
        driver
    }

    /// Resets the device and brings it up, as in section 3.1.1.
    pub fn initialize(&mut self, features: u64) {
        assert!(self.negotiate(features));
        self.set_up_queues();
        self.write(VIRTIO_MMIO_STATUS, RUNNING);
        assert_eq!(self.status(), RUNNING);
        self.run();
    }

    pub fn read(&self, register: u32) -> u32 {
        let mut word = [0; 4];
        read_register(&self.transport, register.into(), &mut word);
        u32::from_le_bytes(word)
    }

    pub fn write(&self, register: u32, value: u32) {
        write_register(&self.transport, register.into(), &value.to_le_bytes());
    }

    /// Writes a pair of registers, of which `low` is the first.
    pub fn write_address(&self, low: u32, address: u64) {
        self.write(low, address as u32);
        self.write(low + 4, (address >> 32) as u32);
    }

    pub fn status(&self) -> u32 {
        self.read(VIRTIO_MMIO_STATUS)
    }

    pub fn config(&self, offset: u32) -> u32 {
        self.read(VIRTIO_MMIO_CONFIG + offset)
    }

    pub fn offered_features(&self) -> u64 {
        let word = |index| {
            self.write(VIRTIO_MMIO_DEVICE_FEATURES_SEL, index);
            u64::from(self.read(VIRTIO_MMIO_DEVICE_FEATURES))
        };
        word(0) | word(1) << 32
    }

    /// Resets the device, and tells whether it agrees to `features`.
    pub fn negotiate(&mut self, features: u64) -> bool {
        self.features = features;
        self.write(VIRTIO_MMIO_STATUS, 0);
        self.write(VIRTIO_MMIO_STATUS, FOUND);
        for index in [1, 0] {
            self.write(VIRTIO_MMIO_DRIVER_FEATURES_SEL, index);
            self.write(VIRTIO_MMIO_DRIVER_FEATURES, (features >> (32 * index)) as u32);
        }
        self.write(VIRTIO_MMIO_STATUS, FOUND | FEATURES_OK);
        self.status() & FEATURES_OK != 0
    }

    /// Gives new rings to every queue that the device has.
    pub fn set_up_queues(&mut self) {
        self.rings.clear();
        loop {
            self.write(VIRTIO_MMIO_QUEUE_SEL, self.rings.len() as u32);
            if self.read(VIRTIO_MMIO_QUEUE_NUM_MAX) == 0 {
                return;
            }
            assert_eq!(self.read(VIRTIO_MMIO_QUEUE_READY), 0);
            let [descriptors, available, used] = [(); 3].map(|()| self.allocate(&[0; 4096]));
            self.write(VIRTIO_MMIO_QUEUE_NUM, QUEUE_SIZE.into());
            self.write_address(VIRTIO_MMIO_QUEUE_DESC_LOW, descriptors);
            self.write_address(VIRTIO_MMIO_QUEUE_AVAIL_LOW, available);
            self.write_address(VIRTIO_MMIO_QUEUE_USED_LOW, used);
            self.write(VIRTIO_MMIO_QUEUE_READY, 1);
            self.rings.push(Ring { descriptors, available, used, ..Ring::default() });
        }
    }

    /// Adds a chain with these contents, and then writable buffers of these lengths. The device does not run.
    pub fn offer(&mut self, queue: usize, readable: &[&[u8]], writable: &[usize]) {
        let mut chain: Vec<_> = readable.iter().map(|data| (self.allocate(data), data.len(), 0)).collect();
        let outputs: Vec<_> =
            writable.iter().map(|&len| (self.allocate(&vec![UNTOUCHED; len]), len)).collect();
        chain.extend(outputs.iter().map(|&(address, len)| (address, len, IS_WRITABLE)));
        if self.features & INDIRECT != 0 && chain.len() > 1 {
            let table = self.allocate(&vec![0; 16 * chain.len()]);
            self.write_chain(table, 0, &chain);
            chain = vec![(table, 16 * chain.len(), IS_TABLE)];
        }
        let Ring { descriptors, available, used, next_descriptor: head, offered, .. } = self.rings[queue];
        self.write_chain(descriptors, head, &chain);
        self.poke(available + 4 + 2 * u64::from(offered % QUEUE_SIZE), &head.to_le_bytes());
        self.poke(available + 2, &offered.wrapping_add(1).to_le_bytes());

        let ring = &mut self.rings[queue];
        assert!(ring.pending.insert(head, outputs).is_none(), "the queue is full");
        ring.next_descriptor = (head + chain.len() as u16) % QUEUE_SIZE;
        ring.offered = offered.wrapping_add(1);
        let is_wanted = match self.features & EVENT_INDEX {
            0 => self.peek::<u16>(used) & 1 == 0,
            _ => self.peek::<u16>(used + 4 + 8 * u64::from(QUEUE_SIZE)) == offered,
        };
        if is_wanted {
            self.write(NOTIFY as u32, queue as u32);
        }
    }

    /// Gives the device turns for as long as its doorbell rings.
    pub fn run(&self) {
        for _ in 0..MAX_TURNS {
            if self.doorbell.event().read().is_err() {
                return;
            }
            self.turn();
        }
        panic!("the device never comes to rest");
    }

    /// Gives the device one turn, whether or not it has asked for one.
    pub fn turn(&self) {
        lock(&self.transport).serve();
    }

    /// Runs the device, takes the next chain that it has returned, and asks for an interrupt for the one after.
    pub fn collect(&mut self, queue: usize) -> Option<Used> {
        self.run();
        let Ring { available, used, collected, .. } = self.rings[queue];
        if self.peek::<u16>(used + 2) == collected {
            return None;
        }
        let [head, written] = self.peek::<[u32; 2]>(used + 4 + 8 * u64::from(collected % QUEUE_SIZE));
        self.poke(available + 4 + 2 * u64::from(QUEUE_SIZE), &collected.wrapping_add(1).to_le_bytes());
        let ring = &mut self.rings[queue];
        ring.collected = collected.wrapping_add(1);
        let mut bytes = Vec::new();
        for (address, len) in ring.pending.remove(&(head as u16)).expect("a chain that the device holds") {
            self.memory.write_all_volatile_to(GuestAddress(address), &mut bytes, len).unwrap();
        }
        Some(Used { written: written as usize, bytes })
    }

    /// Lets the memory of past requests be used again, unless the device still holds one.
    pub fn recycle(&mut self) {
        if self.rings.iter().all(|ring| ring.pending.is_empty()) {
            self.allocated = self.rings.last().map_or(0, |ring| ring.used + 4096 - MEMORY_START);
        }
    }

    /// How many interrupts there have been since the last call.
    pub fn interrupts(&self) -> usize {
        self.interrupts.swap(0, Relaxed)
    }

    pub fn save(&self) -> Vec<u8> {
        postcard::to_stdvec(&lock(&self.transport).save()).unwrap()
    }

    /// A copy of this guest and its memory, in which `device` is restored from this one's saved state.
    pub fn fork(&self, device: impl Device + 'static) -> Self {
        self.fork_from(device, &self.save()).unwrap()
    }

    /// As [`Self::fork`], from any state.
    pub fn fork_from(&self, device: impl Device + 'static, saved: &[u8]) -> Result<Self, Error> {
        let mut bytes = vec![0; self.allocated as usize];
        self.memory.read_slice(&mut bytes, GuestAddress(MEMORY_START)).unwrap();
        let copy = Self::with_loan(device, Some(saved))?;
        copy.poke(MEMORY_START, &bytes);
        Ok(Self { allocated: self.allocated, features: self.features, rings: self.rings.clone(), ..copy })
    }

    pub fn poke(&self, address: u64, data: &[u8]) {
        self.memory.write_slice(data, GuestAddress(address)).unwrap();
    }

    fn peek<T: vm_memory::ByteValued>(&self, address: u64) -> T {
        self.memory.read_obj(GuestAddress(address)).unwrap()
    }

    /// Puts `data` in memory that is not used again until [`Self::recycle`].
    fn allocate(&mut self, data: &[u8]) -> u64 {
        let address = MEMORY_START + self.allocated;
        self.allocated += data.len().next_multiple_of(16) as u64;
        self.poke(address, data);
        address
    }

    fn write_chain(&self, table: u64, head: u16, chain: &[(u64, usize, u16)]) {
        for (index, &(address, len, flags)) in (head..).zip(chain) {
            let is_last = usize::from(index - head) + 1 == chain.len();
            let entry = table + 16 * u64::from(index % QUEUE_SIZE);
            self.poke(entry, &address.to_le_bytes());
            self.poke(entry + 8, &(len as u32).to_le_bytes());
            self.poke(entry + 12, &if is_last { flags } else { flags | HAS_NEXT }.to_le_bytes());
            self.poke(entry + 14, &((index + 1) % QUEUE_SIZE).to_le_bytes());
        }
    }
}
