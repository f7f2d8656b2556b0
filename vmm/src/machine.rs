//! The whole machine: how it is put together, paused and saved.

use std::sync::Arc;
use std::time::Duration;

use kvm_bindings::{
    KVM_IRQCHIP_IOAPIC, KVM_IRQCHIP_PIC_MASTER, KVM_IRQCHIP_PIC_SLAVE, kvm_clock_data, kvm_irqchip,
};
use kvm_ioctls::{Kvm, VcpuFd, VmFd};
use serde::{Deserialize, Serialize};
use thawbox_protocol::monitor::Counters;
use thawbox_snapshot::Kind;

use crate::devices::{Devices, DevicesState};
use crate::error::{Error, HostContext};
use crate::layout;
use crate::memory::AddressSpace;
use crate::usage::Gauges;
use crate::vcpu::{VcpuState, Vcpus};

pub const STATE_KIND: Kind = Kind { name: "machine state", magic: *b"THAWMACH", version: 1 };
const IRQCHIPS: [u32; 3] = [KVM_IRQCHIP_PIC_MASTER, KVM_IRQCHIP_PIC_SLAVE, KVM_IRQCHIP_IOAPIC];

/// A machine whose vCPUs have not run yet.
pub struct Chassis {
    pub vm: Arc<VmFd>,
    pub space: &'static AddressSpace,
    pub vcpus: Vec<VcpuFd>,
}

/// A machine that has started.
pub struct Machine {
    vm: Arc<VmFd>,
    pub space: &'static AddressSpace,
    pub devices: Arc<Devices>,
    pub vcpus: Vcpus,
    pub gauges: Gauges,
}

/// All of a machine but its memory and its disk.
#[derive(Serialize, Deserialize)]
pub struct MachineState {
    pub vcpus: Vec<VcpuState>,
    /// The guest's monotonic clock in nanoseconds. It stands still between a save and a restore.
    clock: u64,
    irqchips: Vec<kvm_irqchip>,
    pub devices: DevicesState,
}

pub fn open_kvm() -> Result<Kvm, Error> {
    Kvm::new().host("open /dev/kvm")
}

pub fn create_vm(kvm: &Kvm) -> Result<VmFd, Error> {
    kvm.create_vm().host("create a VM")
}

impl Chassis {
    /// The order matters: a memory slot that is added after the irqchip waits for a grace period.
    /// There is no PIT, since the guest has kvm-clock and the local APIC's timer.
    pub fn new<T>(
        kvm: &Kvm,
        space: &'static AddressSpace,
        cpus: u8,
        attach: impl FnOnce(&Arc<VmFd>) -> Result<T, Error>,
    ) -> Result<(Self, T), Error> {
        let vm = Arc::new(create_vm(kvm)?);
        vm.set_tss_address(layout::TSS).host("place the task state segment")?;
        space.register(&vm)?;
        let attached = attach(&vm)?;
        vm.create_irq_chip().host("create the interrupt controllers")?;
        let vcpus =
            (0..cpus).map(|id| vm.create_vcpu(id.into())).collect::<Result<_, _>>().host("create a vCPU")?;
        Ok((Self { vm, space, vcpus }, attached))
    }

    pub fn restore(&self, state: &MachineState) -> Result<(), Error> {
        let MachineState { vcpus, clock, irqchips, devices: _ } = state;
        if vcpus.len() != self.vcpus.len() {
            return Err(Error::BadState("vCPUs"));
        }
        self.vcpus.iter().zip(vcpus).try_for_each(|(vcpu, state)| state.restore(vcpu))?;
        self.vm
            .set_clock(&kvm_clock_data { clock: *clock, ..Default::default() })
            .host("set the guest's clock")?;
        irqchips
            .iter()
            .try_for_each(|chip| self.vm.set_irqchip(chip))
            .host("restore the interrupt controllers")
    }

    /// Runs the vCPUs. The first one's thread calls `prepare` before it enters the guest.
    pub fn start(
        self,
        devices: Devices,
        gauges: Gauges,
        prepare: impl FnOnce(&VcpuFd) + Send + 'static,
    ) -> Result<Machine, Error> {
        let Self { vm, space, vcpus } = self;
        let devices = Arc::new(devices);
        Ok(Machine { vcpus: Vcpus::start(vcpus, &devices, prepare)?, vm, space, devices, gauges })
    }
}

impl Machine {
    /// The vCPUs must be paused, and the devices idle.
    pub fn save(&self) -> Result<Vec<u8>, Error> {
        let Self { vm, space: _, devices, vcpus, gauges: _ } = self;
        let irqchip = |chip_id| {
            let mut chip = kvm_irqchip { chip_id, ..Default::default() };
            vm.get_irqchip(&mut chip).map(|()| chip).host("save the interrupt controllers")
        };
        Ok(STATE_KIND.wrap(&MachineState {
            devices: devices.save(),
            vcpus: vcpus.save()?,
            clock: vm.get_clock().host("read the guest's clock")?.clock,
            irqchips: IRQCHIPS.into_iter().map(irqchip).collect::<Result<_, _>>()?,
        }))
    }

    /// The vCPUs must be paused.
    pub fn skip_time(&self, time: Duration) -> Result<(), Error> {
        let clock =
            self.vm.get_clock().host("read the guest's clock")?.clock.saturating_add(time.as_nanos() as u64);
        self.vm.set_clock(&kvm_clock_data { clock, ..Default::default() }).host("set the guest's clock")?;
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

    /// The state of a real template. Each part of the machine tests its own share of it.
    pub fn fixture() -> MachineState {
        STATE_KIND.unwrap(STORED, &"the fixture").unwrap()
    }

    #[test]
    fn the_fixture_is_read_and_written_again() {
        let state = fixture();
        assert_eq!((state.vcpus.len(), state.clock), (1, 63_512_870_967));
        assert!(state.irqchips.iter().map(|chip| chip.chip_id).eq(IRQCHIPS));
        assert!(STATE_KIND.wrap(&state) == STORED);
    }
}
