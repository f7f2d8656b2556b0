//! What the whole VM has one of: the IO-APIC and kvm-clock.
//!
//! There is no PIC, and no PIT, since the guest has kvm-clock and the local APIC's timer.

use std::time::Duration;

use kvm_bindings::{KVM_CAP_SPLIT_IRQCHIP, kvm_clock_data, kvm_enable_cap};
use kvm_ioctls::{VcpuFd, VmFd};
use serde::{Deserialize, Serialize};
use serde_bytes::ByteBuf;

use super::io_apic::{self, IoApic, Registers};
use super::layout;
use super::vcpu::expire_timer;
use crate::error::{Error, HostContext};

#[derive(Serialize, Deserialize)]
pub struct ChipsetState {
    /// The guest's monotonic clock in nanoseconds. It stands still between a save and a restore.
    clock: u64,
    /// The IO-APIC. Older snapshots also have two PICs, which their guests have masked.
    irqchips: Vec<ByteBuf>,
}

impl ChipsetState {
    pub fn save(vm: &VmFd, io_apic: &IoApic) -> Result<Self, Error> {
        Ok(Self { clock: read_clock(vm)?, irqchips: vec![io_apic.save().into()] })
    }

    pub(super) fn io_apic(&self) -> Result<Registers, Error> {
        self.irqchips.iter().find_map(|chip| Registers::decode(chip)).ok_or(Error::BadState("IO-APIC"))
    }

    /// Restores the state, with the clock `skipped` ahead. The `vcpus` must have been restored.
    pub fn restore(
        &self,
        vm: &VmFd,
        io_apic: &IoApic,
        vcpus: &[VcpuFd],
        skipped: Duration,
    ) -> Result<(), Error> {
        set_clock(vm, self.clock, skipped)?;
        if !skipped.is_zero() {
            // Linux counts timeouts in ticks, which it brings up to date in the timer's interrupt.
            vcpus.iter().try_for_each(expire_timer)?;
        }
        io_apic.restore(self.io_apic()?);
        Ok(())
    }
}

/// For before the first vCPU, which gets its local APIC from KVM.
pub fn prepare_vm(vm: &VmFd) -> Result<(), Error> {
    vm.set_tss_address(layout::TSS).host("place the task state segment")?;
    let args = [io_apic::LINES as u64, 0, 0, 0];
    let split = kvm_enable_cap { cap: KVM_CAP_SPLIT_IRQCHIP, args, ..Default::default() };
    vm.enable_cap(&split).host("enable the local APICs")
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
    #[test]
    fn the_fixture_has_its_clock() {
        assert_eq!(crate::vm::tests::fixture().chipset.clock, 63_512_870_967);
    }
}
