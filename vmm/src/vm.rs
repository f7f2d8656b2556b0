//! The whole VM: how it is put together, paused and saved.

use std::sync::Arc;
use std::time::Duration;

use kvm_ioctls::{Kvm, VcpuFd, VmFd};
use serde::{Deserialize, Serialize};
use thawbox_protocol::monitor::Counters;
use thawbox_snapshot::Envelope;

use crate::arch::{self, ChipsetState, IoApic, VcpuState};
use crate::devices::{Devices, DevicesState};
use crate::error::{Error, HostContext};

use crate::memory::AddressSpace;
use crate::usage::UsageReader;
use crate::vcpu::Vcpus;

pub const STATE_ENVELOPE: Envelope = Envelope { name: "VM state", magic: *b"THAWMACH", version: 1 };

/// A VM whose vCPUs have not run yet.
pub struct VmBuilder {
    fd: Arc<VmFd>,
    space: &'static AddressSpace,
    pub devices: Devices,
    pub vcpus: Vec<VcpuFd>,
}

/// A VM that has started.
pub struct Vm {
    fd: Arc<VmFd>,
    pub space: &'static AddressSpace,
    pub devices: Arc<Devices>,
    pub vcpus: Vcpus,
    pub usage: UsageReader,
}

/// All of a VM but its memory and its disk.
#[derive(Serialize, Deserialize)]
pub struct VmState {
    pub vcpus: Vec<VcpuState>,
    pub chipset: ChipsetState,
    pub devices: DevicesState,
}

pub fn open_kvm() -> Result<Kvm, Error> {
    Kvm::new().host("open /dev/kvm")
}

pub fn create_vm(kvm: &Kvm) -> Result<VmFd, Error> {
    kvm.create_vm().host("create a VM")
}

impl VmBuilder {
    /// The order matters. Connecting a device begins an SRCU grace period, and a new memory slot would wait for that.
    /// On Intel, the first vCPU adds a slot too.
    pub fn new(
        kvm: &Kvm,
        space: &'static AddressSpace,
        cpus: u8,
        create_devices: impl FnOnce(&VmFd, Arc<IoApic>) -> Result<Devices, Error>,
    ) -> Result<Self, Error> {
        let fd = Arc::new(create_vm(kvm)?);
        arch::prepare_vm(&fd)?;
        space.register(&fd)?;
        let vcpus =
            (0..cpus).map(|id| fd.create_vcpu(id.into())).collect::<Result<_, _>>().host("create a vCPU")?;
        let devices = create_devices(&fd, Arc::new(IoApic::new(Arc::clone(&fd))))?;
        Ok(Self { fd, space, devices, vcpus })
    }

    pub fn restore(&self, state: &VmState) -> Result<(), Error> {
        let VmState { vcpus, chipset, devices } = state;
        if vcpus.len() != self.vcpus.len() {
            return Err(Error::BadState("vCPUs"));
        }
        self.vcpus.iter().zip(vcpus).try_for_each(|(vcpu, state)| state.restore(vcpu))?;
        // The host may have changed the volumes since the save, and virtio-fs has no way to say so. Linux drops
        // its cached names and attributes only when they time out, so the clock skips to that moment.
        chipset.restore(&self.fd, &self.devices.io_apic, &self.vcpus, devices.cache_timeout())
    }

    /// Runs the vCPUs. The first one's thread calls `prepare` before it enters the guest.
    pub fn start(
        self,
        usage: UsageReader,
        prepare: impl FnOnce(&VcpuFd) + Send + 'static,
    ) -> Result<Vm, Error> {
        let Self { fd, space, devices, vcpus } = self;
        let devices = Arc::new(devices);
        Ok(Vm { vcpus: Vcpus::start(vcpus, &devices, prepare)?, fd, space, devices, usage })
    }
}

impl Vm {
    /// The vCPUs must be paused, and the devices idle.
    pub fn save(&self) -> Result<Vec<u8>, Error> {
        let Self { fd, space: _, devices, vcpus, usage: _ } = self;
        Ok(STATE_ENVELOPE.wrap(&VmState {
            devices: devices.save(),
            vcpus: vcpus.save()?,
            chipset: ChipsetState::save(fd, &devices.io_apic)?,
        }))
    }

    /// The vCPUs must be paused.
    pub fn skip_time(&self, time: Duration) -> Result<(), Error> {
        arch::advance_clock(&self.fd, time)?;
        self.vcpus.expire_timers()
    }

    /// The vCPUs must be paused.
    pub fn counters(&self) -> Result<Counters, Error> {
        let [exits, page_faults] = self.vcpus.statistics(["exits", "pf_taken"])?;
        Ok(Counters { exits, page_faults, pager_faults: self.space.ram.faults() })
    }
}

#[cfg(test)]
pub mod tests {
    use super::*;

    const STORED: &[u8] = include_bytes!("../fixtures/machine-1");

    /// The state of a real base snapshot. Each part of the VM tests its own part of it.
    pub fn fixture() -> VmState {
        STATE_ENVELOPE.unwrap(STORED, &"the fixture").unwrap()
    }

    #[test]
    fn the_fixture_is_read_and_written_again() {
        let state = fixture();
        assert_eq!(state.vcpus.len(), 1);
        assert!(STATE_ENVELOPE.wrap(&state) == STORED);
    }

    #[test]
    fn a_start_from_a_base_snapshot_skips_no_time() {
        assert_eq!(fixture().devices.cache_timeout(), Duration::ZERO);
    }
}
