//! What KVM emulates for the whole VM: the PICs, the IO-APIC and kvm-clock.
//!
//! There is no PIT, since the guest has kvm-clock and the local APIC's timer.

use std::time::Duration;

use kvm_bindings::{
    KVM_IRQCHIP_IOAPIC, KVM_IRQCHIP_PIC_MASTER, KVM_IRQCHIP_PIC_SLAVE, kvm_clock_data, kvm_irqchip,
};
use kvm_ioctls::{VcpuFd, VmFd};
use serde::{Deserialize, Serialize};

use super::layout;
use super::vcpu::expire_timer;
use crate::error::{Error, HostContext};

const IRQCHIPS: [u32; 3] = [KVM_IRQCHIP_PIC_MASTER, KVM_IRQCHIP_PIC_SLAVE, KVM_IRQCHIP_IOAPIC];

#[derive(Serialize, Deserialize)]
pub struct ChipsetState {
    /// The guest's monotonic clock in nanoseconds. It stands still between a save and a restore.
    clock: u64,
    irqchips: Vec<kvm_irqchip>,
}

impl ChipsetState {
    pub fn save(vm: &VmFd) -> Result<Self, Error> {
        let irqchip = |chip_id| {
            let mut chip = kvm_irqchip { chip_id, ..Default::default() };
            vm.get_irqchip(&mut chip).map(|()| chip).host("save the interrupt controllers")
        };
        Ok(Self {
            clock: read_clock(vm)?,
            irqchips: IRQCHIPS.into_iter().map(irqchip).collect::<Result<_, _>>()?,
        })
    }

    /// Restores the state, with the clock `skipped` ahead. The `vcpus` must have been restored.
    pub fn restore(&self, vm: &VmFd, vcpus: &[VcpuFd], skipped: Duration) -> Result<(), Error> {
        let Self { clock, irqchips } = self;
        set_clock(vm, *clock, skipped)?;
        if !skipped.is_zero() {
            // Linux counts timeouts in ticks, which it brings up to date in the timer's interrupt.
            vcpus.iter().try_for_each(expire_timer)?;
        }
        irqchips.iter().try_for_each(|chip| vm.set_irqchip(chip)).host("restore the interrupt controllers")
    }
}

pub fn reserve_tss(vm: &VmFd) -> Result<(), Error> {
    vm.set_tss_address(layout::TSS).host("place the task state segment")
}

pub fn create_irqchip(vm: &VmFd) -> Result<(), Error> {
    vm.create_irq_chip().host("create the interrupt controllers")
}

pub fn advance_clock(vm: &VmFd, time: Duration) -> Result<(), Error> {
    set_clock(vm, read_clock(vm)?, time)
}

fn read_clock(vm: &VmFd) -> Result<u64, Error> {
    Ok(vm.get_clock().host("read the guest's clock")?.clock)
}

fn set_clock(vm: &VmFd, nanoseconds: u64, skipped: Duration) -> Result<(), Error> {
    let clock = nanoseconds.saturating_add(skipped.as_nanos() as u64);
    vm.set_clock(&kvm_clock_data { clock, ..Default::default() }).host("set the guest's clock")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_fixture_has_its_clock_and_each_interrupt_controller() {
        let ChipsetState { clock, irqchips } = crate::vm::tests::fixture().chipset;
        assert_eq!(clock, 63_512_870_967);
        assert!(irqchips.iter().map(|chip| chip.chip_id).eq(IRQCHIPS));
    }
}
