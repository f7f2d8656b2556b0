//! The processor state in which Linux expects its 64-bit entry point to be called.

use kvm_bindings::{kvm_dtable, kvm_regs, kvm_segment};
use kvm_ioctls::VcpuFd;
use vm_memory::GuestMemoryMmap;

use super::write;
use crate::arch::layout::{BLOCK_BYTES, BOOT_PARAMS, BOOT_STACK, GDT, PAGE_BYTES, PAGE_TABLES};
use crate::error::{Error, HostContext};

/// The boot protocol wants flat code at selector 0x10 and flat data at 0x18.
const DESCRIPTORS: [u64; 4] = [0, 0, 0x00af_9b00_0000_ffff, 0x00cf_9300_0000_ffff];
const PRESENT_WRITABLE: u64 = 0b11;
const LARGE_PAGE: u64 = 1 << 7;
const CR0_PROTECTED_PAGED: u64 = 1 | 1 << 4 | 1 << 31;
const CR4_PAE: u64 = 1 << 5;
const EFER_LONG_MODE: u64 = 1 << 8 | 1 << 10;
const RFLAGS_RESERVED: u64 = 1 << 1;

/// Points `vcpu` at `entry`, with the first GiB mapped to itself.
pub fn enter(memory: &GuestMemoryMmap, vcpu: &VcpuFd, entry: u64) -> Result<(), Error> {
    let table = |level: u64| PAGE_TABLES + level * PAGE_BYTES;
    let large_pages =
        (0..512).flat_map(|index| ((index * BLOCK_BYTES) | LARGE_PAGE | PRESENT_WRITABLE).to_le_bytes());
    write(memory, table(0), &(table(1) | PRESENT_WRITABLE).to_le_bytes())?;
    write(memory, table(1), &(table(2) | PRESENT_WRITABLE).to_le_bytes())?;
    write(memory, table(2), &large_pages.collect::<Vec<_>>())?;
    write(memory, GDT, DESCRIPTORS.map(u64::to_le_bytes).as_flattened())?;

    let flat = kvm_segment { limit: u32::MAX, present: 1, s: 1, g: 1, ..Default::default() };
    let data = kvm_segment { selector: 0x18, type_: 0x3, db: 1, ..flat };
    let mut special = vcpu.get_sregs().host("read a vCPU's registers")?;
    special.cs = kvm_segment { selector: 0x10, type_: 0xb, l: 1, ..flat };
    [special.ds, special.es, special.fs, special.gs, special.ss] = [data; 5];
    // Intel refuses to enter long mode unless the task register holds a busy 64-bit TSS.
    special.tr.type_ = 0xb;
    special.gdt = kvm_dtable { base: GDT, limit: size_of_val(&DESCRIPTORS) as u16 - 1, ..Default::default() };
    special.cr0 = CR0_PROTECTED_PAGED;
    special.cr3 = PAGE_TABLES;
    special.cr4 = CR4_PAE;
    special.efer = EFER_LONG_MODE;
    vcpu.set_sregs(&special).host("set a vCPU's registers")?;

    let general = kvm_regs {
        rip: entry,
        rsi: BOOT_PARAMS,
        rsp: BOOT_STACK,
        rflags: RFLAGS_RESERVED,
        ..Default::default()
    };
    vcpu.set_regs(&general).host("set a vCPU's registers")
}
