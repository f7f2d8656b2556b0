//! The table of Intel's MultiProcessor Specification 1.4, from which Linux learns its CPUs and IO-APIC.

use crate::arch::layout::{IO_APIC, LOCAL_APIC, MP_TABLE};

const POINTER_BYTES: u32 = 16;
const HEADER_BYTES: usize = 44;
const REVISION: u8 = 4;
const ISA_IRQS: u8 = 16;

/// The floating pointer and, after it, the configuration table. It fits in 1 KiB for 32 CPUs.
pub fn build(cpus: u8) -> Vec<u8> {
    let io_apic_id = cpus;
    let mut entries = Vec::new();
    for id in 0..cpus {
        // Kind, APIC id, APIC version, "enabled" and "boot processor"; Linux reads nothing else of it.
        entries.push([&[0, id, 0x14, if id == 0 { 0b11 } else { 0b01 }][..], &[0; 16]].concat());
    }
    entries.push([&[1, 0][..], b"ISA   "].concat());
    entries.push([[2, io_apic_id, 0x11, 1], IO_APIC.to_le_bytes()].concat());
    // Kind, type, two bytes of flags (as the bus has it: edge, active high), bus, line, destination, pin.
    entries.extend((0..ISA_IRQS).map(|irq| vec![3, 0, 0, 0, 0, irq, io_apic_id, irq]));
    entries.push(vec![4, 3, 0, 0, 0, 0, 0, 0]); // ExtINT on the boot processor's LINT0
    entries.push(vec![4, 1, 0, 0, 0, 0, 0xff, 1]); // NMI on every LINT1

    let body = entries.concat();
    let mut table = [
        &b"PCMP"[..],
        &((HEADER_BYTES + body.len()) as u16).to_le_bytes(),
        &[REVISION, 0],
        b"THAWBOX MICROVM     ",
        &[0; 6],
        &(entries.len() as u16).to_le_bytes(),
        &LOCAL_APIC.to_le_bytes(),
        &[0; 4],
        &body,
    ]
    .concat();
    table[7] = checksum(&table);

    let table_address = MP_TABLE as u32 + POINTER_BYTES;
    let mut pointer = [&b"_MP_"[..], &table_address.to_le_bytes(), &[1, REVISION], &[0; 6]].concat();
    pointer[10] = checksum(&pointer);
    [pointer, table].concat()
}

/// The byte that makes `bytes` sum to zero.
fn checksum(bytes: &[u8]) -> u8 {
    bytes.iter().fold(0, |sum, byte| sum.wrapping_sub(*byte))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_largest_table_fits_and_sums_to_zero() {
        let bytes = build(*thawbox_snapshot::VmSize::CPUS.end() as u8);
        let (pointer, table) = bytes.split_at(POINTER_BYTES as usize);
        assert!(bytes.len() <= 1024);
        assert_eq!(usize::from(u16::from_le_bytes([table[4], table[5]])), table.len());
        assert_eq!([checksum(pointer), checksum(table)], [0, 0]);
    }
}
