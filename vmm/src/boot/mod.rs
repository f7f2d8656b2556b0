//! Starting a machine from nothing, by Linux's 64-bit boot protocol.

mod long_mode;
mod mp_table;

use std::fs::{self, File};
use std::io;
use std::ops::Range;

use linux_loader::loader::bootparam::{boot_e820_entry, boot_params};
use linux_loader::loader::{Elf, KernelLoader};
use thawbox_protocol::monitor::{Answer, Boot};
use thawbox_snapshot::{Memory, Shape};
use thawbox_store::IoContext;
use vm_memory::{ByteValued, Bytes, GuestAddress};

use crate::devices::Devices;
use crate::equipment::Equipment;
use crate::error::{Error, HostContext};
use crate::layout::{self, PAGE_BYTES};
use crate::machine::{Chassis, Machine};
use crate::memory::{AddressSpace, Arrival};
use crate::supervisor::Supervisor;
use crate::vcpu;

/// x86's `COMMAND_LINE_SIZE`, less the NUL.
const MAX_ARGUMENTS: usize = 2047;
const E820_RAM: u32 = 1;

/// Returns the machine, and the answer that tells of it.
pub fn boot(job: &Boot, supervisor: &Supervisor) -> Result<(Machine, Answer), Error> {
    layout::check(&Shape { cpus: job.cpus, memory: job.memory, disk: job.disk })?;
    let (kernel, initramfs) = (job.kernel.as_ref(), job.initramfs.as_ref());
    let open =
        || Ok((File::open(kernel).doing("open", kernel)?, fs::read(initramfs).doing("read", initramfs)?));
    let arrival = Arrival::under(&job.confinement.1);
    let (Equipment { kvm, image, backing, gauges, missing }, (mut kernel, initramfs)) =
        Equipment::gather(supervisor, &job.confinement, (&job.storage, job.disk), arrival, open)?;
    let space = AddressSpace::new(Memory::blank(job.memory)?, image.map()?)?;
    let attach = |vm: &_| Devices::new(vm, space, &supervisor.link, backing, None);
    let (chassis, devices) = Chassis::new(&kvm, space, job.cpus, attach)?;

    let lowest = Some(GuestAddress(layout::HIGH_MEMORY));
    let loaded = Elf::load(&space.dma, None, &mut kernel, lowest).map_err(Error::Kernel)?;
    let initramfs = load_initramfs(space, &initramfs, loaded.kernel_end)?;
    load_arguments(space, &format!("{} {}", devices.kernel_arguments(), job.arguments))?;
    write(space, layout::BOOT_PARAMS, parameters(space, initramfs).as_slice())?;
    write(space, layout::MP_TABLE, &mp_table::build(job.cpus))?;

    vcpu::reset(&kvm, &chassis.vcpus)?;
    // The guest starts the other vCPUs itself.
    long_mode::enter(space, &chassis.vcpus[0], loaded.kernel_load.0)?;
    Ok((chassis.start(devices, gauges, |_| {})?, Answer::Started { backend: None, missing }))
}

fn write(space: &AddressSpace, address: u64, bytes: &[u8]) -> Result<(), Error> {
    space
        .dma
        .write_slice(bytes, GuestAddress(address))
        .map_err(io::Error::other)
        .host("fill the guest's memory")
}

/// Puts the initramfs at the top of low memory, where it is out of the kernel's way.
fn load_initramfs(space: &AddressSpace, content: &[u8], kernel_end: u64) -> Result<Range<u64>, Error> {
    let bytes = content.len() as u64;
    let start = space.ram_bytes().min(layout::HOLE.start).saturating_sub(bytes.next_multiple_of(PAGE_BYTES));
    if start < kernel_end {
        return Err(Error::Shape("less memory than its kernel and initramfs need"));
    }
    write(space, start, content)?;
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
