//! Virtio over MMIO, version 2 (section 4.2 of the virtio 1.2 specification).

use std::sync::{Arc, Mutex};
use std::task::{Context, Waker};

use event_manager::{EventOps, Events, MutEventSubscriber};
use serde::{Deserialize, Serialize};
use thawbox_protocol::lock;
use thawbox_protocol::monitor::Usage;
use virtio_bindings::virtio_config::{
    VIRTIO_CONFIG_S_DRIVER_OK as DRIVER_OK, VIRTIO_CONFIG_S_FEATURES_OK as FEATURES_OK,
    VIRTIO_CONFIG_S_NEEDS_RESET as NEEDS_RESET, VIRTIO_F_VERSION_1,
};
use virtio_bindings::virtio_mmio::*;
use virtio_bindings::virtio_ring::{VIRTIO_RING_F_EVENT_IDX, VIRTIO_RING_F_INDIRECT_DESC};
use virtio_queue::QueueT;

use super::queue::{MAX_SIZE, QueueState};
use super::{Device, DmaMemory, Queue, QueueError};
use crate::devices::irq::{Doorbell, Interrupt};
use crate::error::Error;
use crate::log;

/// The register that the guest writes when it has added to a queue.
pub const NOTIFY: u64 = VIRTIO_MMIO_QUEUE_NOTIFY as u64;
/// The register that it writes when it has handled an interrupt.
pub const ACKNOWLEDGE: u64 = VIRTIO_MMIO_INTERRUPT_ACK as u64;
const VERSION_1: u64 = 1 << VIRTIO_F_VERSION_1;
const EVENT_INDEX: u64 = 1 << VIRTIO_RING_F_EVENT_IDX;
const COMMON_FEATURES: u64 = VERSION_1 | EVENT_INDEX | 1 << VIRTIO_RING_F_INDIRECT_DESC;

/// A device, with the registers and queues through which the guest drives it.
pub struct Transport {
    device: Box<dyn Device>,
    registers: Registers,
    queues: Vec<Queue>,
    doorbell: Arc<Doorbell>,
    waker: Waker,
    interrupt: Interrupt,
}

#[derive(Clone, Copy, Default, Serialize, Deserialize)]
struct Registers {
    status: u32,
    accepted_features: u64,
    offered_word: u32,
    accepted_word: u32,
    selected_queue: u32,
}

#[derive(Serialize, Deserialize)]
pub struct TransportState {
    device_id: u32,
    registers: Registers,
    queues: Vec<QueueState>,
    #[serde(with = "serde_bytes")]
    device: Vec<u8>,
}

impl TransportState {
    /// The device's own state, if it is of this type.
    pub fn device(&self, id: u32) -> Option<&[u8]> {
        (self.device_id == id).then_some(&self.device)
    }
}

/// Fills `data`, which starts as zeros, from the register at `offset`.
pub fn read_register(transport: &Mutex<Transport>, offset: u64, data: &mut [u8]) {
    if let Some(start) = offset.checked_sub(VIRTIO_MMIO_CONFIG.into()) {
        let config = lock(transport).device.config();
        for (to, from) in data.iter_mut().zip(config.iter().skip(start as usize)) {
            *to = *from;
        }
    } else if let Ok(word) = <&mut [u8; 4]>::try_from(data) {
        *word = match offset as u32 {
            // Used buffers are the only cause of an interrupt, so a busy device need not be waited for.
            VIRTIO_MMIO_INTERRUPT_STATUS => VIRTIO_MMIO_INT_VRING,
            register => lock(transport).read(register),
        }
        .to_le_bytes();
    }
}

/// Writes `data` to the register at `offset`.
pub fn write_register(transport: &Mutex<Transport>, offset: u64, data: &[u8]) {
    if let Ok(word) = data.try_into()
        && offset != ACKNOWLEDGE
    {
        lock(transport).write(offset as u32, u32::from_le_bytes(word));
    }
}

impl Transport {
    /// `device` as at power-on, or as it was saved.
    pub fn new(
        mut device: Box<dyn Device>,
        dma: DmaMemory,
        doorbell: Arc<Doorbell>,
        interrupt: Interrupt,
        saved: Option<&TransportState>,
    ) -> Result<Self, Error> {
        let info = device.info();
        let invalid = || Error::BadState("virtio devices");
        if let Some(saved) = saved {
            if saved.device_id != info.id || saved.queues.len() != info.queues {
                return Err(invalid());
            }
            device.restore(&saved.device)?;
            // The guest may have added requests whose notification the original never heard.
            doorbell.ring();
        }
        let queues = (0..info.queues).map(|index| Queue::new(dma, saved.map(|saved| &saved.queues[index])));
        let queues = queues.collect::<Result<_, _>>().map_err(|_| invalid())?;
        let registers = saved.map(|saved| saved.registers).unwrap_or_default();
        let waker = Waker::from(Arc::clone(&doorbell));
        let transport = Self { device, registers, queues, doorbell, waker, interrupt };
        if transport.is_live() && !transport.queues.iter().all(Queue::is_valid) {
            return Err(invalid());
        }
        Ok(transport)
    }

    pub fn save(&self) -> TransportState {
        let Self { device, registers, queues, doorbell: _, waker: _, interrupt: _ } = self;
        TransportState {
            device_id: device.info().id,
            registers: *registers,
            queues: queues.iter().map(Queue::save).collect(),
            device: device.save(),
        }
    }

    pub fn measure(&mut self, usage: &mut Usage) {
        self.device.measure(usage);
    }

    /// Gives the device a turn.
    pub fn serve(&mut self) {
        if self.is_live()
            && let Err(error) = self.take_turn()
        {
            self.log_stop(&error);
            self.registers.status |= NEEDS_RESET;
            self.device.reset();
        }
    }

    fn log_stop(&self, error: &QueueError) {
        log::warn(format_args!("the virtio device of type {} has stopped: {error}", self.device.info().id));
    }

    fn take_turn(&mut self) -> Result<(), QueueError> {
        self.device.serve(&mut self.queues, &Context::from_waker(&self.waker))?;
        if self.queues.iter().any(Queue::wants_another_turn) {
            self.doorbell.ring();
        }
        let mut wanted = false;
        for queue in &mut self.queues {
            wanted |= queue.end_turn()?;
        }
        if wanted {
            (self.interrupt)();
        }
        Ok(())
    }

    fn is_live(&self) -> bool {
        self.registers.status & (DRIVER_OK | NEEDS_RESET) == DRIVER_OK
    }

    fn offered_features(&self) -> u64 {
        COMMON_FEATURES | self.device.info().features
    }

    fn read(&self, register: u32) -> u32 {
        let queue = self.queues.get(self.registers.selected_queue as usize);
        match register {
            VIRTIO_MMIO_MAGIC_VALUE => u32::from_le_bytes(*b"virt"),
            VIRTIO_MMIO_VERSION => 2,
            VIRTIO_MMIO_DEVICE_ID => self.device.info().id,
            VIRTIO_MMIO_DEVICE_FEATURES if self.registers.offered_word < 2 => {
                (self.offered_features() >> (32 * self.registers.offered_word)) as u32
            }
            VIRTIO_MMIO_QUEUE_NUM_MAX => queue.map_or(0, |_| MAX_SIZE.into()),
            VIRTIO_MMIO_QUEUE_READY => queue.is_some_and(|queue| queue.ring.ready()).into(),
            VIRTIO_MMIO_STATUS => self.registers.status,
            // All ones says that there is no shared memory region.
            VIRTIO_MMIO_SHM_LEN_LOW | VIRTIO_MMIO_SHM_LEN_HIGH => u32::MAX,
            _ => 0,
        }
    }

    fn write(&mut self, register: u32, value: u32) {
        let registers = &mut self.registers;
        match register {
            VIRTIO_MMIO_DEVICE_FEATURES_SEL => registers.offered_word = value,
            VIRTIO_MMIO_DRIVER_FEATURES_SEL => registers.accepted_word = value,
            VIRTIO_MMIO_DRIVER_FEATURES
                if registers.status & FEATURES_OK == 0 && registers.accepted_word < 2 =>
            {
                let shift = 32 * registers.accepted_word;
                registers.accepted_features &= !(u64::from(u32::MAX) << shift);
                registers.accepted_features |= u64::from(value) << shift;
            }
            VIRTIO_MMIO_QUEUE_SEL => registers.selected_queue = value,
            VIRTIO_MMIO_QUEUE_NOTIFY => self.doorbell.ring(),
            VIRTIO_MMIO_STATUS => self.set_status(value),
            // A queue's settings were checked when the driver finished, and are frozen from then on.
            _ if registers.status & DRIVER_OK == 0 => self.configure_queue(register, value),
            _ => {}
        }
    }

    fn configure_queue(&mut self, register: u32, value: u32) {
        let Some(Queue { ring, .. }) = self.queues.get_mut(self.registers.selected_queue as usize) else {
            return;
        };
        match register {
            VIRTIO_MMIO_QUEUE_NUM => ring.set_size(value.try_into().unwrap_or(0)),
            VIRTIO_MMIO_QUEUE_READY => ring.set_ready(value == 1),
            VIRTIO_MMIO_QUEUE_DESC_LOW => ring.set_desc_table_address(Some(value), None),
            VIRTIO_MMIO_QUEUE_DESC_HIGH => ring.set_desc_table_address(None, Some(value)),
            VIRTIO_MMIO_QUEUE_AVAIL_LOW => ring.set_avail_ring_address(Some(value), None),
            VIRTIO_MMIO_QUEUE_AVAIL_HIGH => ring.set_avail_ring_address(None, Some(value)),
            VIRTIO_MMIO_QUEUE_USED_LOW => ring.set_used_ring_address(Some(value), None),
            VIRTIO_MMIO_QUEUE_USED_HIGH => ring.set_used_ring_address(None, Some(value)),
            _ => {}
        }
    }

    /// Zero resets the device. Otherwise bits can only be added, and only if their conditions hold.
    fn set_status(&mut self, value: u32) {
        if value == 0 {
            self.registers = Registers::default();
            for queue in &mut self.queues {
                queue.ring.reset();
            }
            return self.device.reset();
        }
        let before = self.registers.status;
        let features = self.registers.accepted_features;
        let mut status = before | value;
        if features & VERSION_1 == 0 || features & !self.offered_features() != 0 {
            status &= !(FEATURES_OK | DRIVER_OK);
        }
        if status & !before & DRIVER_OK != 0 {
            for queue in &mut self.queues {
                queue.ring.set_event_idx(features & EVENT_INDEX != 0);
            }
            if status & FEATURES_OK == 0 || !self.queues.iter().all(Queue::is_valid) {
                self.log_stop(&QueueError::Layout);
                status |= NEEDS_RESET;
            }
            self.doorbell.ring();
        }
        self.registers.status = status;
    }
}

impl MutEventSubscriber for Transport {
    fn init(&mut self, operations: &mut EventOps) {
        self.doorbell.subscribe(operations);
    }

    fn process(&mut self, _: Events, _: &mut EventOps) {
        self.serve();
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_fixture_has_five_running_devices() {
        let devices = crate::vm::tests::fixture().devices.virtio;
        let kinds = devices.iter().map(|device| (device.device_id, device.queues.len()));
        assert!(kinds.eq([(19, 3), (2, 1), (5, 3), (27, 1), (26, 2)]));
        let Registers { status, accepted_features, selected_queue, .. } = devices[0].registers;
        assert_eq!((status, accepted_features, selected_queue), (15, COMMON_FEATURES, 2));
    }
}
