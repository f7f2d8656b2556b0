//! The IO-APIC, which turns a device's interrupt into a message to a local APIC (Intel's 82093AA datasheet).
//!
//! KVM has one too, but creating it begins an SRCU grace period, for which an Intel host's first vCPU then waits.
//! Every line is edge-triggered, so nothing is ever pending here.

use std::sync::{Arc, Mutex};

use kvm_bindings::{KVM_IRQCHIP_IOAPIC, kvm_msi};
use kvm_ioctls::VmFd;
use thawbox_protocol::lock;
use zerocopy::{FromBytes, FromZeros, Immutable, IntoBytes};

use super::layout::{IO_APIC, LOCAL_APIC};

pub const LINES: usize = 24;
/// The addresses of the register that selects another, and of the window on that.
const SELECT: u64 = IO_APIC as u64;
const WINDOW: u64 = SELECT + 0x10;
const VERSION: u32 = 0x11 | (LINES as u32 - 1) << 16;
const FIRST_ENTRY: u32 = 0x10;
const MASKED: u32 = 1 << 16;
const LOGICAL_DESTINATION: u32 = 1 << 11;
const VECTOR_AND_DELIVERY_MODE: u32 = 0x7ff;
/// Delivery status and remote IRR, which stay clear.
const READ_ONLY: u32 = 1 << 12 | 1 << 14;

pub struct IoApic {
    vm: Arc<VmFd>,
    registers: Mutex<Registers>,
}

/// In the layout of KVM's `kvm_irqchip`, which is how snapshots hold them.
#[derive(FromBytes, Immutable, IntoBytes)]
#[repr(C)]
pub struct Registers {
    chip: u32,
    unused: [u32; 3],
    selected: u32,
    id: u32,
    more_unused: [u32; 2],
    /// Each line's redirection entry, low half first.
    entries: [[u32; 2]; LINES],
}

impl IoApic {
    /// As at power-on.
    pub fn new(vm: Arc<VmFd>) -> Self {
        Self { vm, registers: Mutex::new(Registers::new()) }
    }

    /// An irqfd would be no faster, and could still be holding an interrupt when the VM is saved.
    pub fn raise(&self, line: u32) {
        let message = lock(&self.registers).message(line);
        // It fails if the guest has named no processor.
        let _ = message.map(|message| self.vm.signal_msi(message));
    }

    /// Leaves `data` as it is, unless the address is one of the IO-APIC's.
    pub fn read(&self, address: u64, data: &mut [u8]) {
        if let (SELECT | WINDOW, Ok(data)) = (address, <&mut [u8; 4]>::try_from(data)) {
            *data = lock(&self.registers).read(address).to_le_bytes();
        }
    }

    pub fn write(&self, address: u64, data: &[u8]) {
        if let (SELECT | WINDOW, Ok(data)) = (address, data.try_into()) {
            lock(&self.registers).write(address, u32::from_le_bytes(data));
        }
    }

    pub fn save(&self) -> Vec<u8> {
        lock(&self.registers).as_bytes().to_vec()
    }

    pub fn restore(&self, saved: Registers) {
        *lock(&self.registers) = saved;
    }
}

impl Registers {
    fn new() -> Self {
        Self { chip: KVM_IRQCHIP_IOAPIC, entries: [[MASKED, 0]; LINES], ..Self::new_zeroed() }
    }

    /// `None` if it is another chip that was `saved`.
    pub fn decode(saved: &[u8]) -> Option<Self> {
        Some(Self::read_from_prefix(saved).ok()?.0).filter(|registers| registers.chip == KVM_IRQCHIP_IOAPIC)
    }

    fn selected_half(&mut self) -> Option<&mut u32> {
        self.entries.as_flattened_mut().get_mut(self.selected.checked_sub(FIRST_ENTRY)? as usize)
    }

    fn read(&mut self, address: u64) -> u32 {
        match (address, self.selected) {
            (SELECT, selected) => selected,
            (_, 0 | 2) => self.id << 24,
            (_, 1) => VERSION,
            _ => self.selected_half().map_or(0, |half| *half),
        }
    }

    fn write(&mut self, address: u64, value: u32) {
        if address == SELECT {
            self.selected = value & 0xff;
        } else if self.selected == 0 {
            self.id = value >> 24 & 0xf;
        } else if let Some(half) = self.selected_half() {
            *half = value & !READ_ONLY;
        }
    }

    fn message(&self, line: u32) -> Option<kvm_msi> {
        let [low, high] = *self.entries.get(line as usize).filter(|[low, _]| low & MASKED == 0)?;
        let address_lo = LOCAL_APIC | (high >> 24) << 12 | u32::from(low & LOGICAL_DESTINATION != 0) << 2;
        Some(kvm_msi { address_lo, data: low & VECTOR_AND_DELIVERY_MODE, ..kvm_msi::default() })
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::arch::layout::FIRST_VIRTIO_IRQ;

    fn set(registers: &mut Registers, register: u32, value: u32) {
        registers.write(SELECT, register);
        registers.write(WINDOW, value);
    }

    #[test]
    fn a_line_is_silent_until_it_is_unmasked_and_then_goes_where_its_entry_says() {
        let mut registers = Registers::new();
        set(&mut registers, FIRST_ENTRY + 11, 3 << 24);
        assert_eq!(registers.message(5), None);
        set(&mut registers, FIRST_ENTRY + 10, READ_ONLY | LOGICAL_DESTINATION | 0x122);
        assert_eq!(registers.read(WINDOW), LOGICAL_DESTINATION | 0x122);
        let message = registers.message(5).unwrap();
        assert_eq!((message.address_lo, message.data), (0xfee0_3004, 0x122));
    }

    #[test]
    fn no_register_outside_the_table_can_be_changed() {
        let mut registers = Registers::new();
        for register in (1..FIRST_ENTRY).chain(FIRST_ENTRY + 2 * LINES as u32..0x100) {
            set(&mut registers, register, !0);
            assert_eq!(registers.read(WINDOW), if register == 1 { 0x17_0011 } else { 0 });
        }
        assert_eq!((registers.entries, registers.message(LINES as u32)), (Registers::new().entries, None));
    }

    #[test]
    fn the_fixtures_io_apic_is_read_as_kvm_saved_it() {
        let registers = crate::vm::tests::fixture().chipset.io_apic().unwrap();
        assert_eq!(registers.message(0), None);
        let message = registers.message(FIRST_VIRTIO_IRQ).unwrap();
        assert!(message.address_lo & !0xffff == LOCAL_APIC && message.data & 0xff >= 0x20, "{message:x?}");
    }
}
