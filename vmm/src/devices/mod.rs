//! Everything that the guest can talk to. The guest is hostile: nothing here trusts a value that it supplies.
#![cfg_attr(fuzzing, allow(unused, reason = "fuzz harnesses need only part of the tests' code"))]

mod balloon;
mod block;
mod fs;
#[cfg(any(test, fuzzing))]
pub mod fuzz;
mod irq;
mod pmem;
mod serial;
mod virtio;
mod vsock;

use std::fmt::Write;
use std::sync::{Arc, Mutex, MutexGuard};
use std::time::Duration;

pub use block::Overlay;
pub use fs::Fs;
pub use irq::Doorbell;
use irq::interrupt_line;
use kvm_ioctls::{IoEventAddress, NoDatamatch, VmFd};
use serde::{Deserialize, Serialize};
use serial::{Serial, SerialState};
use thawbox_protocol::lock;
use thawbox_protocol::monitor::Usage;
use thawbox_protocol::mux::Mux;
use virtio::{Device, Transport, TransportState};
use virtio_bindings::virtio_ids::VIRTIO_ID_FS;

use crate::arch::layout::{FIRST_VIRTIO_IRQ, PAGE_BYTES, SERIAL_IRQ, VIRTIO};
use crate::arch::{IoApic, ports};
use crate::error::{Error, HostContext};
use crate::memory::AddressSpace;

pub struct Devices {
    pub io_apic: Arc<IoApic>,
    serial: Mutex<Serial>,
    /// A device's place in this list sets its address and its interrupt line.
    virtio: Vec<Arc<Mutex<Transport>>>,
    disk: Arc<Mutex<Overlay>>,
}

/// The host's files behind the devices.
pub struct DeviceBackends {
    pub disk: Overlay,
    pub fs: Fs,
}

#[derive(Serialize, Deserialize)]
pub struct DevicesState {
    serial: SerialState,
    virtio: Vec<TransportState>,
}

impl DevicesState {
    /// For how much longer, by its own clock, the saved guest may use what it has cached of its volumes.
    pub fn cache_timeout(&self) -> Duration {
        let saved = self.virtio.iter().find_map(|transport| transport.device(VIRTIO_ID_FS));
        saved.map_or(Duration::ZERO, Fs::cache_timeout)
    }
}

impl Devices {
    /// The devices as at power-on, or as they were saved.
    pub fn new(
        vm: &VmFd,
        io_apic: Arc<IoApic>,
        space: &'static AddressSpace,
        mux: &Mux,
        DeviceBackends { disk, fs }: DeviceBackends,
        saved: Option<&DevicesState>,
    ) -> Result<Self, Error> {
        let disk = Arc::new(Mutex::new(disk));
        let list: [Box<dyn Device>; 5] = [
            Box::new(vsock::Vsock::new(mux.clone())),
            Box::new(block::Block::new(Arc::clone(&disk), mux.clone())),
            Box::new(balloon::Balloon::new(&space.ram)),
            Box::new(pmem::Pmem { image: space.image_range(0..space.image.pages()) }),
            Box::new(fs),
        ];
        if saved.is_some_and(|saved| saved.virtio.len() != list.len()) {
            return Err(Error::BadState("devices"));
        }
        let dma = virtio::DmaMemory { writable: &space.dma, readable: &space.readable };
        let mut virtio = Vec::new();
        for (slot, device) in list.into_iter().enumerate() {
            let doorbell = Doorbell::new()?;
            let notify = IoEventAddress::Mmio(address_of(slot) + virtio::NOTIFY);
            vm.register_ioevent(doorbell.event(), &notify, NoDatamatch).host("connect a device")?;
            let interrupt = interrupt_line(&io_apic, FIRST_VIRTIO_IRQ + slot as u32);
            let state = saved.map(|saved| &saved.virtio[slot]);
            virtio.push(Arc::new(Mutex::new(Transport::new(device, dma, doorbell, interrupt, state)?)));
        }
        // Acknowledging an interrupt changes nothing, so for the busiest device KVM absorbs the write itself.
        let acknowledge = IoEventAddress::Mmio(address_of(0) + virtio::ACKNOWLEDGE);
        let ignored = Doorbell::new()?;
        vm.register_ioevent(ignored.event(), &acknowledge, NoDatamatch).host("connect a device")?;
        let serial =
            Serial::new(mux.clone(), interrupt_line(&io_apic, SERIAL_IRQ), saved.map(|saved| &saved.serial))?;
        Ok(Self { io_apic, serial: Mutex::new(serial), virtio, disk })
    }

    pub fn save(&self) -> DevicesState {
        // The IO-APIC is saved with the chipset, and the disk as pages.
        let Self { io_apic: _, serial, virtio, disk: _ } = self;
        DevicesState {
            serial: lock(serial).save(),
            virtio: virtio.iter().map(|device| lock(device).save()).collect(),
        }
    }

    pub fn measure(&self, usage: &mut Usage) {
        for device in &self.virtio {
            lock(device).measure(usage);
        }
    }

    /// Tells Linux where the devices are, and to end the VM when it panics.
    pub fn kernel_arguments(&self) -> String {
        let mut arguments = String::from(ports::KERNEL_ARGUMENTS);
        for (slot, irq) in (0..self.virtio.len()).zip(FIRST_VIRTIO_IRQ..) {
            let _ = write!(arguments, " virtio_mmio.device=4K@{:#x}:{irq}", address_of(slot));
        }
        arguments
    }

    pub fn virtio(&self) -> &[Arc<Mutex<Transport>>] {
        &self.virtio
    }

    pub fn disk(&self) -> MutexGuard<'_, Overlay> {
        lock(&self.disk)
    }

    pub fn read_mmio(&self, address: u64, data: &mut [u8]) {
        data.fill(0);
        match self.virtio_at(address) {
            Some((device, offset)) => virtio::read_register(device, offset, data),
            None => self.io_apic.read(address, data),
        }
    }

    /// Writes to the image arrive here too, and are dropped.
    pub fn write_mmio(&self, address: u64, data: &[u8]) {
        match self.virtio_at(address) {
            Some((device, offset)) => virtio::write_register(device, offset, data),
            None => self.io_apic.write(address, data),
        }
    }

    pub fn read_port(&self, port: u16, data: &mut [u8]) {
        match (ports::serial_register(port), data) {
            (Some(register), [byte]) => *byte = lock(&self.serial).read(register),
            // Zero also tells Linux that the keyboard controller is ready for its reset command.
            (_, data) => data.fill(0),
        }
    }

    pub fn write_port(&self, port: u16, data: &[u8]) -> Result<(), Error> {
        if ports::is_reset(port, data) {
            return Err(Error::GuestStopped("panicked or rebooted"));
        }
        if let (Some(register), [byte]) = (ports::serial_register(port), data) {
            lock(&self.serial).write(register, *byte);
        }
        Ok(())
    }

    fn virtio_at(&self, address: u64) -> Option<(&Mutex<Transport>, u64)> {
        let offset = address.checked_sub(VIRTIO)?;
        Some((self.virtio.get((offset / PAGE_BYTES) as usize)?, offset % PAGE_BYTES))
    }
}

fn address_of(slot: usize) -> u64 {
    VIRTIO + slot as u64 * PAGE_BYTES
}
