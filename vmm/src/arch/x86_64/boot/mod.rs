//! Loading Linux, by its 64-bit boot protocol.

mod long_mode;
mod mp_table;

use std::fs::File;
use std::io;
use std::ops::Range;

use kvm_ioctls::VcpuFd;
use linux_loader::loader::bootparam::{boot_e820_entry, boot_params};
use linux_loader::loader::{Elf, KernelLoader};
use vm_memory::{ByteValued, Bytes, GuestAddress, GuestMemoryMmap};

use super::layout::{self, PAGE_BYTES};
use crate::error::{Error, HostContext};

/// x86's `COMMAND_LINE_SIZE`, less the NUL.
const MAX_ARGUMENTS: usize = 2047;
const E820_RAM: u32 = 1;

pub struct BootFiles {
    /// An uncompressed ELF file.
    pub kernel: File,
    pub initramfs: Vec<u8>,
}

/// Puts the kernel and what it expects in `memory`, which has `ram_bytes`, and points the first vCPU at it.
pub fn load_linux(
    vcpus: &[VcpuFd],
    memory: &GuestMemoryMmap,
    ram_bytes: u64,
    mut files: BootFiles,
    arguments: &str,
) -> Result<(), Error> {
    let lowest = Some(GuestAddress(layout::HIGH_MEMORY));
    let loaded = Elf::load(memory, None, &mut files.kernel, lowest).map_err(Error::Kernel)?;
    let initramfs = load_initramfs(memory, loaded.kernel_end..ram_bytes, &files.initramfs)?;
    load_arguments(memory, arguments)?;
    write(memory, layout::BOOT_PARAMS, zero_page(ram_bytes, initramfs).as_slice())?;
    write(memory, layout::MP_TABLE, &mp_table::build(vcpus.len() as u8))?;

    // The guest starts the other vCPUs itself.
    long_mode::enter(memory, &vcpus[0], loaded.kernel_load.0)
}

fn write(memory: &GuestMemoryMmap, address: u64, bytes: &[u8]) -> Result<(), Error> {
    memory.write_slice(bytes, GuestAddress(address)).map_err(io::Error::other).host("fill the guest's memory")
}

/// Puts the initramfs at the top of low memory, where it is out of the kernel's way.
fn load_initramfs(memory: &GuestMemoryMmap, free: Range<u64>, content: &[u8]) -> Result<Range<u64>, Error> {
    let bytes = content.len() as u64;
    let start = free.end.min(layout::MMIO_HOLE.start).saturating_sub(bytes.next_multiple_of(PAGE_BYTES));
    if start < free.start {
        return Err(Error::VmSize("less memory than its kernel and initramfs need"));
    }
    write(memory, start, content)?;
    Ok(start..start + bytes)
}

fn load_arguments(memory: &GuestMemoryMmap, arguments: &str) -> Result<(), Error> {
    if arguments.len() > MAX_ARGUMENTS || arguments.contains('\0') {
        return Err(Error::Arguments(MAX_ARGUMENTS));
    }
    write(memory, layout::KERNEL_ARGUMENTS, arguments.as_bytes())
}

/// The "zero page" of Documentation/arch/x86/zero-page.rst.
fn zero_page(ram_bytes: u64, initramfs: Range<u64>) -> boot_params {
    let mut parameters = boot_params::default();
    parameters.hdr.boot_flag = 0xaa55;
    parameters.hdr.header = u32::from_le_bytes(*b"HdrS");
    parameters.hdr.type_of_loader = 0xff; // a loader with no assigned id
    parameters.hdr.cmd_line_ptr = layout::KERNEL_ARGUMENTS as u32;
    parameters.hdr.ramdisk_image = initramfs.start as u32;
    parameters.hdr.ramdisk_size = (initramfs.end - initramfs.start) as u32;

    let high = layout::ram_regions(layout::HIGH_MEMORY / PAGE_BYTES..ram_bytes / PAGE_BYTES);
    let mut map = Vec::from_iter(std::iter::once(0..layout::MP_TABLE));
    map.extend(high.map(|region| region.address..region.address + region.bytes()));
    parameters.e820_entries = map.len() as u8;
    for (index, range) in map.into_iter().enumerate() {
        parameters.e820_table[index] =
            boot_e820_entry { addr: range.start, size: range.end - range.start, r#type: E820_RAM };
    }
    parameters
}
