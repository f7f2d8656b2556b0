//! Starting a VM from a snapshot.

use kvm_ioctls::VcpuFd;
use thawbox_pager::{Loader, Memory, Pager};
use thawbox_protocol::monitor::{Answer, MemoryBackend, Restore, Tracing};
use thawbox_snapshot::{Pages, VmSize, block_pages};

use crate::arch::layout::ram_regions;
use crate::devices::Devices;
use crate::error::Error;
use crate::failure::fail;
use crate::jail::{JailBuilder, Role, SeccompGuard};
use crate::memory::{AddressSpace, ImageMapping};
use crate::resources::{HostResources, ResourceSpec};
use crate::shared_copies::{PageChannel, shared_copies};
use crate::supervisor::SupervisorLink;
use crate::vcpu;
use crate::vm::{STATE_ENVELOPE, Vm, VmBuilder, VmState, open_kvm};

/// Returns the running VM, and the answer for the supervisor.
pub fn restore(job: Restore, supervisor: &SupervisorLink) -> Result<(Vm, Answer), Error> {
    let Restore {
        cpus,
        memory,
        disk,
        vm_state,
        checks_host,
        plan,
        storage,
        backend,
        preload,
        tracing,
        confinement,
    } = job;
    VmSize { cpus, memory, disk }.check().map_err(Error::VmSize)?;
    let state = if checks_host { check(&vm_state)? } else { decode(&vm_state)? };
    let jail = JailBuilder::new(&confinement);
    let pager = match backend {
        Some(MemoryBackend::File) => None,
        None => Pager::new().ok(),
        Some(_) => Some(Pager::new()?),
    };
    let backend = Some(if pager.is_some() { MemoryBackend::Uffd } else { MemoryBackend::File });
    let image_mapping = match (&tracing, &pager) {
        (Tracing::Exact, Some(_)) => ImageMapping::Copied(1),
        _ => ImageMapping::under(&confinement.isolation),
    };
    // The jail would not allow this. A guest whose copies cannot be made gets its pages privately.
    let folder = shared_copies().ok();
    let _ = plan.copies.iter().try_for_each(|name| folder.as_ref()?.create(name).ok());
    let open = || Ok(plan.copies.iter().map(|name| folder.as_ref()?.open(name)).collect());
    let spec = ResourceSpec { jail, storage: &storage, disk_bytes: disk, image_mapping };
    let (HostResources { kvm, image, backends, usage, missing }, copies) =
        HostResources::open_and_jail(supervisor, spec, open)?;

    let image = image.map()?;
    if let Some(pager) = pager
        .as_ref()
        .filter(|_| matches!(tracing, Tracing::Blocks(_)) && !confinement.isolation.private_pages)
    {
        pager.watch(&image, 0..image.pages());
    }
    let ram = Memory::blank(memory, pager)?;
    let written = Pages::from(preload.written);
    let touched = Pages::from(preload.read).union(&written);
    // A few pages of a blank block must not cost a huge one.
    let planned = plan.blocks.iter().map(|block| block.number..block.number + 1).collect();
    for block in touched.blocks().without(&planned).runs().flatten() {
        ram.mapping().use_huge_pages(block_pages(block), false);
    }
    if tracing == Tracing::Exact {
        ram.mapping().use_huge_pages(0..ram.mapping().pages(), false);
    }
    let mut loader =
        Loader::new(ram.clone(), &plan.blocks, copies, PageChannel::new(&supervisor.mux), tracing)?;
    // The patched pages are the guest's latest writes, so it is likely to touch them again.
    let touched = touched.union(&loader.load(touched.blocks().runs().flatten())?);
    let seccomp = SeccompGuard::new(Role::Pager);
    loader.finish(|| seccomp.apply(), fail)?;

    let space = AddressSpace::new(ram, image)?;
    let builder = VmBuilder::new(&kvm, space, cpus, |fd, io_apic| {
        Devices::new(fd, io_apic, space, &supervisor.mux, backends, Some(&state.devices))
    })?;
    builder.restore(&state)?;
    let vm =
        builder.start(usage, move |vcpu| prefault(space, &touched, &written, &preload.image.into(), vcpu))?;
    Ok((vm, Answer::Started { backend, missing }))
}

/// Fails unless this host can run a VM with this saved state.
pub fn check(vm_state: &[u8]) -> Result<VmState, Error> {
    let state = decode(vm_state)?;
    if let Some(vcpu) = state.vcpus.first() {
        vcpu.check_host(&open_kvm()?)?;
    }
    Ok(state)
}

fn decode(vm_state: &[u8]) -> Result<VmState, Error> {
    Ok(STATE_ENVELOPE.unwrap(vm_state, &"the snapshot's VM state")?)
}

/// Maps the working set in this process and then in the guest, so that touching it causes no exit.
fn prefault(space: &AddressSpace, touched: &Pages, written: &Pages, image: &Pages, vcpu: &VcpuFd) {
    let ram = space.ram.mapping();
    for run in written.runs() {
        ram.prefault_write(run);
    }
    let in_ram =
        touched.runs().flat_map(ram_regions).map(|region| region.address..region.address + region.bytes());
    let in_image = image.runs().map(|run| space.image_range(run));
    if in_ram.chain(in_image).try_for_each(|range| vcpu::prefault(vcpu, range)).is_err() {
        // Before Linux 6.11 each page still costs an exit, but need not cost a fault on the host as well.
        for run in touched.without(written).runs() {
            ram.prefault_read(run);
        }
        for run in image.within(0..space.image.pages()) {
            space.image.prefault_read(run);
        }
    }
}
