//! The guest's physical address space and interrupt lines. Saved snapshots depend on all of it.

use std::ops::Range;

use thawbox_snapshot::{BLOCK_PAGES, PAGE};

pub const GDT: u64 = 0x500;
pub const BOOT_PARAMS: u64 = 0x7000;
pub const BOOT_STACK: u64 = 0x8ff0;
/// Three pages: one table for each level above the 2 MiB pages.
pub const PAGE_TABLES: u64 = 0x9000;
pub const KERNEL_ARGUMENTS: u64 = 0x2_0000;
/// The last KiB of base memory, which is one of the places where Linux looks.
pub const MP_TABLE: u64 = 0x9_fc00;
pub const HIGH_MEMORY: u64 = 1 << 20;
/// Addresses below 4 GiB that are kept for devices. Memory that does not fit below continues above.
pub const MMIO_HOLE: Range<u64> = 3 << 30..4 << 30;
/// The virtio devices' registers, a page each.
pub const VIRTIO: u64 = 0xd000_0000;
pub const IO_APIC: u32 = 0xfec0_0000;
pub const LOCAL_APIC: u32 = 0xfee0_0000;
/// Three pages that Intel hosts need for real mode.
pub const TSS: usize = 0xfffb_d000;

pub const SERIAL_IRQ: u32 = 4;
pub const FIRST_VIRTIO_IRQ: u32 = 5;

pub const PAGE_BYTES: u64 = PAGE as u64;
pub const BLOCK_BYTES: u64 = BLOCK_PAGES * PAGE_BYTES;

/// A run of memory pages, and the guest address of the first.
pub struct RamRegion {
    pub pages: Range<u64>,
    pub address: u64,
}

impl RamRegion {
    pub fn bytes(&self) -> u64 {
        (self.pages.end - self.pages.start) * PAGE_BYTES
    }
}

/// Where `pages` of memory appear: in one place, or in two if they straddle the hole.
pub fn ram_regions(pages: Range<u64>) -> impl Iterator<Item = RamRegion> {
    let edge = MMIO_HOLE.start / PAGE_BYTES;
    let below = pages.start..pages.end.min(edge);
    let above = pages.start.max(edge)..pages.end;
    let below = RamRegion { address: below.start * PAGE_BYTES, pages: below };
    let above = RamRegion { address: MMIO_HOLE.end + (above.start - edge) * PAGE_BYTES, pages: above };
    [below, above].into_iter().filter(|region| !region.pages.is_empty())
}

/// The offset in memory of a guest address, unless it is in the hole.
pub fn memory_offset(address: u64) -> Option<u64> {
    match address {
        _ if address < MMIO_HOLE.start => Some(address),
        _ if address < MMIO_HOLE.end => None,
        _ => Some(address - (MMIO_HOLE.end - MMIO_HOLE.start)),
    }
}

/// Where the image appears: on the first whole GiB past memory and the hole.
pub fn image_address(memory_bytes: u64) -> u64 {
    (MMIO_HOLE.end + memory_bytes.saturating_sub(MMIO_HOLE.start)).next_multiple_of(1 << 30)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn memory_continues_above_the_hole_and_the_image_above_that() {
        let bytes = 4 << 30;
        let placed: Vec<_> =
            ram_regions(0..bytes / PAGE_BYTES).map(|region| (region.address, region.bytes())).collect();
        assert_eq!(placed, [(0, 3 << 30), (4 << 30, 1 << 30)]);
        assert_eq!([memory_offset(MMIO_HOLE.start), memory_offset(MMIO_HOLE.end)], [None, Some(3 << 30)]);
        assert_eq!([image_address(64 << 20), image_address(bytes + BLOCK_BYTES)], [4 << 30, 6 << 30]);
    }
}
