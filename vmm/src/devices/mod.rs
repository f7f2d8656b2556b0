//! Everything that the guest can talk to. The guest is hostile: nothing here trusts a value that it supplies.
#![cfg_attr(fuzzing, allow(unused, reason = "fuzz harnesses need only part of the tests' code"))]

mod balloon;
mod block;
mod fs;
#[cfg(any(test, fuzzing))]
pub mod fuzz;
mod pmem;
mod serial;
mod signals;
mod virtio;
mod vsock;

use std::fmt::Write;
use std::sync::{Arc, Mutex, MutexGuard};

pub use block::Overlay;
pub use fs::Fs;
use kvm_ioctls::{IoEventAddress, NoDatamatch, VmFd};
use serde::{Deserialize, Serialize};
use serial::{Serial, SerialState};
pub use signals::Doorbell;
use signals::interrupt_line;
use thawbox_protocol::link::Link;
use thawbox_protocol::lock;
use thawbox_protocol::monitor::Usage;
use virtio::{Device, Transport, TransportState};

use crate::error::{Error, HostContext};
use crate::layout::{FIRST_VIRTIO_IRQ, PAGE_BYTES, SERIAL_IRQ, VIRTIO};
use crate::memory::AddressSpace;

/// The keyboard controller's command port, of which only the reset line exists.
const RESET_PORT: u16 = 0x64;
const RESET_COMMAND: u8 = 0xfe;

pub struct Devices {
    serial: Mutex<Serial>,
    /// A device's place in this list sets its address and its interrupt line.
    virtio: Vec<Arc<Mutex<Transport>>>,
    disk: Arc<Mutex<Overlay>>,
}

/// What the devices have of the host's files.
pub struct Backing {
    pub disk: Overlay,
    pub fs: Fs,
}

#[derive(Serialize, Deserialize)]
pub struct DevicesState {
    serial: SerialState,
    virtio: Vec<TransportState>,
}

impl Devices {
    /// The devices as at power-on, or as they were saved.
    pub fn new(
        vm: &Arc<VmFd>,
        space: &'static AddressSpace,
        link: &Link,
        Backing { disk, fs }: Backing,
        saved: Option<&DevicesState>,
    ) -> Result<Self, Error> {
        let disk = Arc::new(Mutex::new(disk));
        let list: [Box<dyn Device>; 5] = [
            Box::new(vsock::Vsock::new(link.clone())),
            Box::new(block::Block::new(Arc::clone(&disk))),
            Box::new(balloon::Balloon::new(&space.ram)),
            Box::new(pmem::Pmem { image: space.image_range(0..space.image.pages()) }),
            Box::new(fs),
        ];
        if saved.is_some_and(|saved| saved.virtio.len() != list.len()) {
            return Err(Error::BadState("devices"));
        }
        let reach = virtio::Reach { writable: &space.dma, readable: &space.readable };
        let mut virtio = Vec::new();
        for (slot, device) in list.into_iter().enumerate() {
            let doorbell = Doorbell::new()?;
            let notify = IoEventAddress::Mmio(address_of(slot) + virtio::NOTIFY);
            vm.register_ioevent(doorbell.event(), &notify, NoDatamatch).host("connect a device")?;
            let interrupt = interrupt_line(vm, FIRST_VIRTIO_IRQ + slot as u32);
            let state = saved.map(|saved| &saved.virtio[slot]);
            virtio.push(Arc::new(Mutex::new(Transport::new(device, reach, doorbell, interrupt, state)?)));
        }
        // Acknowledging an interrupt changes nothing, so for the busiest device KVM absorbs the write itself.
        let acknowledge = IoEventAddress::Mmio(address_of(0) + virtio::ACKNOWLEDGE);
        let ignored = Doorbell::new()?;
        vm.register_ioevent(ignored.event(), &acknowledge, NoDatamatch).host("connect a device")?;
        let serial =
            Serial::new(link.clone(), interrupt_line(vm, SERIAL_IRQ), saved.map(|saved| &saved.serial))?;
        Ok(Self { serial: Mutex::new(serial), virtio, disk })
    }

    pub fn save(&self) -> DevicesState {
        let Self { serial, virtio, disk: _ } = self; // the disk is saved as pages
        DevicesState {
            serial: lock(serial).save(),
            virtio: virtio.iter().map(|device| lock(device).save()).collect(),
        }
    }

    pub fn measure(&self, usage: &mut Usage) {
        self.virtio.iter().for_each(|device| lock(device).measure(usage));
    }

    /// Tells Linux where the devices are, and to end the VM when it panics.
    pub fn kernel_arguments(&self) -> String {
        let mut arguments = String::from("console=ttyS0 reboot=k panic=-1");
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
        if let Some((device, offset)) = self.virtio_at(address) {
            virtio::read_register(device, offset, data);
        }
    }

    /// Writes to the image arrive here too, and are dropped.
    pub fn write_mmio(&self, address: u64, data: &[u8]) {
        if let Some((device, offset)) = self.virtio_at(address) {
            virtio::write_register(device, offset, data);
        }
    }

    pub fn read_port(&self, port: u16, data: &mut [u8]) {
        match (serial::register_at(port), data) {
            (Some(register), [byte]) => *byte = lock(&self.serial).read(register),
            // Zero also tells Linux that the keyboard controller is ready for its reset command.
            (_, data) => data.fill(0),
        }
    }

    pub fn write_port(&self, port: u16, data: &[u8]) -> Result<(), Error> {
        match (serial::register_at(port), data) {
            (Some(register), [byte]) => lock(&self.serial).write(register, *byte),
            (None, [RESET_COMMAND]) if port == RESET_PORT => {
                return Err(Error::GuestStopped("panicked or rebooted"));
            }
            _ => {}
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
