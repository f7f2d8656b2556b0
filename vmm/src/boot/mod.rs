//! Starting a machine from nothing, by Linux's 64-bit boot protocol.

mod long_mode;
mod mp_table;

use std::fs::{self, File};
use std::io;
use std::ops::Range;
use std::path::Path;

use linux_loader::loader::bootparam::{boot_e820_entry, boot_params};
use linux_loader::loader::{Elf, KernelLoader};
use thawbox_protocol::link::Link;
use thawbox_protocol::monitor::Boot;
use thawbox_snapshot::{Memory, Shape};
use thawbox_store::IoContext;
use vm_memory::{ByteValued, Bytes, GuestAddress};

use crate::devices::Devices;
use crate::error::{Error, HostContext};
use crate::layout::{self, PAGE_BYTES};
use crate::machine::{Chassis, Machine, open_kvm};
use crate::memory::{AddressSpace, map_image};
use crate::vcpu;

/// x86's `COMMAND_LINE_SIZE`, less the NUL.
const MAX_ARGUMENTS: usize = 2047;
const E820_RAM: u32 = 1;

pub fn boot(job: &Boot, link: &Link) -> Result<Machine, Error> {
    layout::check(&Shape { cpus: job.cpus, memory: job.memory, disk: job.disk })?;
    let space = AddressSpace::new(Memory::blank(job.memory)?, map_image(job.storage.image.as_ref())?)?;
    let kvm = open_kvm()?;
    let attach = |vm: &_| Devices::new(vm, space, link, job.disk, &job.storage, None);
    let (chassis, devices) = Chassis::new(&kvm, space, job.cpus, attach)?;

    let kernel = job.kernel.as_ref();
    let lowest = Some(GuestAddress(layout::HIGH_MEMORY));
    let loaded = Elf::load(&space.dma, None, &mut File::open(kernel).doing("open", kernel)?, lowest);
    let loaded = loaded.map_err(Error::Kernel)?;
    let initramfs = load_initramfs(space, job.initramfs.as_ref(), loaded.kernel_end)?;
    load_arguments(space, &format!("{} {}", devices.kernel_arguments(), job.arguments))?;
    write(space, layout::BOOT_PARAMS, parameters(space, initramfs).as_slice())?;
    write(space, layout::MP_TABLE, &mp_table::build(job.cpus))?;

    vcpu::reset(&kvm, &chassis.vcpus)?;
    // The guest starts the other vCPUs itself.
    long_mode::enter(space, &chassis.vcpus[0], loaded.kernel_load.0)?;
    chassis.start(devices, |_| {})
}

fn write(space: &AddressSpace, address: u64, bytes: &[u8]) -> Result<(), Error> {
    space
        .dma
        .write_slice(bytes, GuestAddress(address))
        .map_err(io::Error::other)
        .host("fill the guest's memory")
}

/// Puts the initramfs at the top of low memory, where it is out of the kernel's way.
fn load_initramfs(space: &AddressSpace, path: &Path, kernel_end: u64) -> Result<Range<u64>, Error> {
    let content = fs::read(path).doing("read", path)?;
    let bytes = content.len() as u64;
    let start = space.ram_bytes().min(layout::HOLE.start).saturating_sub(bytes.next_multiple_of(PAGE_BYTES));
    if start < kernel_end {
        return Err(Error::Shape("less memory than its kernel and initramfs need"));
    }
    write(space, start, &content)?;
    Ok(start..start + bytes)
}

fn load_arguments(space: &AddressSpace, arguments: &str) -> Result<(), Error> {
    if arguments.len() > MAX_ARGUMENTS || arguments.contains('\0') {
        return Err(Error::Arguments(MAX_ARGUMENTS));
    }
    write(space, layout::KERNEL_ARGUMENTS, arguments.as_bytes())
}

/// The "zero page" of Documentation/arch/x86/zero-page.rst.
fn parameters(space: &AddressSpace, initramfs: Range<u64>) -> boot_params {
    let mut parameters = boot_params::default();
    parameters.hdr.boot_flag = 0xaa55;
    parameters.hdr.header = u32::from_le_bytes(*b"HdrS");
    parameters.hdr.type_of_loader = 0xff; // a loader with no assigned id
    parameters.hdr.cmd_line_ptr = layout::KERNEL_ARGUMENTS as u32;
    parameters.hdr.ramdisk_image = initramfs.start as u32;
    parameters.hdr.ramdisk_size = (initramfs.end - initramfs.start) as u32;

    let high = layout::banks(layout::HIGH_MEMORY / PAGE_BYTES..space.ram.mapping().pages());
    let mut map = Vec::from_iter(std::iter::once(0..layout::MP_TABLE));
    map.extend(high.map(|bank| bank.address..bank.address + bank.bytes()));
    parameters.e820_entries = map.len() as u8;
    for (index, range) in map.into_iter().enumerate() {
        parameters.e820_table[index] =
            boot_e820_entry { addr: range.start, size: range.end - range.start, r#type: E820_RAM };
    }
    parameters
}
