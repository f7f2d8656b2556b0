//! Starting a machine from a snapshot.

use std::os::unix::fs::FileExt;
use std::path::Path;
use std::sync::Arc;

use kvm_ioctls::VcpuFd;
use thawbox_protocol::link::Link;
use thawbox_protocol::monitor::{MemoryBackend, Preload, Restore};
use thawbox_snapshot::staging::{Extent, Stage};
use thawbox_snapshot::{Manifest, Mapping, Memory, PAGE, Pager, WorkingSet};
use thawbox_store::IoContext;

use crate::devices::Devices;
use crate::error::Error;
use crate::failure::fail;
use crate::layout::{self, PAGE_BYTES};
use crate::machine::{Chassis, Machine, MachineState, STATE_KIND, open_kvm};
use crate::memory::{AddressSpace, map_image, open_image};
use crate::{supply, vcpu};

pub fn restore(job: &Restore, link: &Link) -> Result<(Machine, MemoryBackend), Error> {
    let (manifest, state) = decode(&job.manifest)?;
    let pager = choose_pager(job.backend)?;
    let backend = if pager.is_some() { MemoryBackend::Uffd } else { MemoryBackend::File };
    let space = map_memory(job, &manifest, pager, link)?;
    let attach =
        |vm: &_| Devices::new(vm, space, link, manifest.shape.disk, &job.storage, Some(&state.devices));
    let (chassis, devices) = Chassis::new(&open_kvm()?, space, manifest.shape.cpus, attach)?;
    chassis.restore(&state)?;
    let working_set = match &job.preload {
        Preload::For(program) | Preload::Review(program) => {
            manifest.working_set_for(program).cloned().unwrap_or_default()
        }
        Preload::Record => WorkingSet::default(),
    };
    Ok((chassis.start(devices, move |vcpu| preload(space, &working_set, vcpu))?, backend))
}

/// Does, once for all clones, whatever a restore needs that is slow.
pub fn stage(job: &Restore, link: &Link) -> Result<(), Error> {
    let manifest = check(&job.manifest)?;
    let extent = extent_for(choose_pager(job.backend)?.as_ref());
    Ok(shared_stage()?.prepare(&manifest, extent, &mut supply::stack(&job.memory_layers, link)?)?)
}

/// Fails unless this host can run a snapshot.
pub fn check(manifest: &[u8]) -> Result<Manifest, Error> {
    let (manifest, state) = decode(manifest)?;
    let kvm = open_kvm()?;
    state.vcpus.iter().take(1).try_for_each(|vcpu| vcpu.check_host(&kvm))?;
    Ok(manifest)
}

pub fn unstage(manifest: &[u8]) -> Result<(), Error> {
    shared_stage()?.remove(&Manifest::decode(manifest, &"the snapshot")?);
    Ok(())
}

fn decode(manifest: &[u8]) -> Result<(Manifest, MachineState), Error> {
    let manifest = Manifest::decode(manifest, &"the snapshot")?;
    layout::check(&manifest.shape)?;
    let state = STATE_KIND.unwrap(&manifest.machine, &"the snapshot's machine state")?;
    Ok((manifest, state))
}

fn shared_stage() -> Result<Stage, Error> {
    Ok(Stage::new(thawbox_store::shared_memory_folder()?.join("staged")))
}

fn choose_pager(backend: Option<MemoryBackend>) -> Result<Option<Pager>, Error> {
    Ok(match backend {
        Some(MemoryBackend::Uffd) => Some(Pager::new()?),
        Some(MemoryBackend::File) => None,
        None => Pager::new().ok(),
    })
}

fn extent_for(pager: Option<&Pager>) -> Extent {
    if pager.is_some() { Extent::WorkingSets } else { Extent::Whole }
}

fn map_memory(
    job: &Restore,
    manifest: &Manifest,
    pager: Option<Pager>,
    link: &Link,
) -> Result<&'static AddressSpace, Error> {
    let (bytes, image) = (manifest.shape.memory, job.storage.image.as_ref());
    let stack = || supply::stack(&job.memory_layers, link);
    match pager {
        Some(pager) if matches!(job.preload, Preload::Record) => {
            let ram = Memory::restore_slowly(bytes, pager, stack()?, fail)?;
            AddressSpace::new(ram, page_image(image)?)
        }
        pager => {
            let staged =
                shared_stage()?.open(manifest, extent_for(pager.as_ref())).ok_or(Error::NotStaged)?;
            let source = pager.map(|pager| stack().map(|stack| (pager, stack)));
            let ram = Memory::restore(bytes, &staged, source.transpose()?, fail)?;
            if !matches!(job.preload, Preload::For(_)) {
                ram.refuse_huge_pages();
            }
            AddressSpace::new(ram, map_image(image)?)
        }
    }
}

/// Brings the image in page by page. A mapped file would also map the neighbours of each page that is
/// touched, and they would all count as the working set.
fn page_image(path: &Path) -> Result<Arc<Mapping>, Error> {
    let (file, mapping) = open_image(path)?;
    let (path, mut content) = (path.to_owned(), [0; PAGE]);
    let all = std::iter::once(0..mapping.pages());
    Pager::new()?.start(
        Arc::clone(&mapping),
        all,
        move |fault| {
            file.read_exact_at(&mut content, fault.page * PAGE_BYTES).doing("read", &path)?;
            fault.fill(fault.page, &content).map(drop)
        },
        fail,
    )?;
    Ok(mapping)
}

/// Maps the working set in this process and then in the guest, so that touching it causes no exit.
fn preload(space: &AddressSpace, set: &WorkingSet, vcpu: &VcpuFd) {
    let ram = space.ram.mapping();
    set.written.runs().for_each(|run| ram.copy_ahead(run));
    let touched: thawbox_snapshot::Pages = set.read.runs().chain(set.written.runs()).collect();
    let in_ram = touched.runs().flat_map(layout::banks).map(|bank| bank.address..bank.address + bank.bytes());
    let in_image = set.image.runs().map(|run| space.image_range(run));
    if in_ram.chain(in_image).try_for_each(|range| vcpu::map_ahead(vcpu, range)).is_err() {
        // Before Linux 6.11 each page still costs an exit, but need not cost a fault on the host as well.
        set.read.runs().for_each(|run| ram.map_ahead(run));
    }
}
