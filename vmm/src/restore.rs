//! Starting a VM from a snapshot.

use kvm_ioctls::VcpuFd;
use thawbox_pager::{Coverage, Memory, PageSource, Pager, SharedPageCache, StagedFile};
use thawbox_protocol::monitor::{Answer, MemoryBackend, Preload, Restore};
use thawbox_protocol::mux::Mux;
use thawbox_snapshot::{Manifest, Pages, WorkingSet, Workload};

use crate::arch::layout::ram_regions;
use crate::devices::Devices;
use crate::error::Error;
use crate::failure::fail;
use crate::memory::{AddressSpace, ImageMapping, open_pager};
use crate::resources::{HostResources, ResourceSpec};
use crate::supervisor::SupervisorLink;
use crate::vm::{STATE_ENVELOPE, Vm, VmBuilder, VmState, create_vm, open_kvm};
use crate::{remote_layers, vcpu};

/// Where a restored guest's memory comes from.
enum MemorySource {
    /// Every page arrives alone, to record a working set.
    Recording(PageSource),
    /// Every page is a copy that no other clone has.
    Private(StagedFile, PageSource),
    /// Staged pages are shared. Without a pager, all are staged.
    Shared(StagedFile, Option<PageSource>),
}

/// Returns the running VM, and the answer for the supervisor.
pub fn restore(job: &Restore, supervisor: &SupervisorLink) -> Result<(Vm, Answer), Error> {
    let (manifest, state) = decode(&job.manifest)?;
    let size = manifest.size;
    let mux = &supervisor.mux;
    let pager = choose_pager(job)?;
    let backend = Some(if pager.is_some() { MemoryBackend::Uffd } else { MemoryBackend::File });
    // A mapped image would also map the neighbours of each page, and they would all count as the working set.
    let image_mapping = if pager.is_some() && matches!(job.preload, Preload::Record) {
        ImageMapping::Copied(1)
    } else {
        ImageMapping::under(&job.confinement.isolation)
    };
    // Its folder may have to be made, which the jail would not allow.
    let page_cache = page_cache()?;
    let open = || MemorySource::open(job, &manifest, &page_cache, pager, mux);
    let spec = ResourceSpec {
        confinement: &job.confinement,
        storage: &job.storage,
        disk_bytes: size.disk,
        image_mapping,
    };
    let (HostResources { kvm, image, backends, usage, missing }, source) =
        HostResources::open_and_jail(supervisor, spec, open)?;

    let ram = source.map(size.memory)?;
    if !matches!(job.preload, Preload::For { .. }) {
        ram.disable_huge_pages();
    }
    let space = AddressSpace::new(ram, image.map()?)?;
    let builder = VmBuilder::new(&kvm, space, size.cpus, |fd| {
        Devices::new(fd, space, mux, backends, Some(&state.devices))
    })?;
    builder.restore(&state)?;
    let working_set = choose_working_set(&manifest, job.preload.clone()).cloned().unwrap_or_default();
    let vm = builder.start(usage, move |vcpu| preload(space, &working_set, vcpu))?;
    Ok((vm, Answer::Started { backend, missing }))
}

/// Does, once for all clones, whatever a restore needs that is slow.
pub fn stage(job: &Restore, mux: &Mux) -> Result<(), Error> {
    let manifest = check(&job.manifest)?;
    let coverage = coverage_for(choose_pager(job)?.as_ref());
    Ok(page_cache()?.prepare(
        &manifest,
        coverage,
        &mut remote_layers::open_stack(&job.memory_layers, mux)?,
    )?)
}

/// Fails unless this host can run a snapshot.
pub fn check(manifest: &[u8]) -> Result<Manifest, Error> {
    let (manifest, state) = decode(manifest)?;
    let kvm = open_kvm()?;
    if let Some(vcpu) = state.vcpus.first() {
        vcpu.check_host(&kvm, &create_vm(&kvm)?)?;
    }
    Ok(manifest)
}

pub fn unstage(manifest: &[u8]) -> Result<(), Error> {
    page_cache()?.remove(&Manifest::decode(manifest, &"the snapshot")?);
    Ok(())
}

fn decode(manifest: &[u8]) -> Result<(Manifest, VmState), Error> {
    let manifest = Manifest::decode(manifest, &"the snapshot")?;
    manifest.size.check().map_err(Error::VmSize)?;
    let state = STATE_ENVELOPE.unwrap(&manifest.vm_state, &"the snapshot's VM state")?;
    Ok((manifest, state))
}

fn page_cache() -> Result<SharedPageCache, Error> {
    Ok(SharedPageCache::new(thawbox_store::shared_memory_folder()?.join("staged")))
}

fn choose_pager(job: &Restore) -> Result<Option<Pager>, Error> {
    Ok(match job.backend {
        Some(MemoryBackend::File) => None,
        None if !job.confinement.isolation.private_pages => open_pager().ok(),
        _ => Some(open_pager()?),
    })
}

fn coverage_for(pager: Option<&Pager>) -> Coverage {
    if pager.is_some() { Coverage::WorkingSets } else { Coverage::Whole }
}

fn choose_working_set(manifest: &Manifest, preload: Preload) -> Option<&WorkingSet> {
    match preload {
        Preload::For { program, with_mounts } => manifest.working_set_for(&Workload { program, with_mounts }),
        Preload::Review(program) => manifest.working_set_for(&Workload { program, with_mounts: false }),
        Preload::Record => None,
    }
}

impl MemorySource {
    fn open(
        job: &Restore,
        manifest: &Manifest,
        page_cache: &SharedPageCache,
        pager: Option<Pager>,
        mux: &Mux,
    ) -> Result<Self, Error> {
        let coverage = coverage_for(pager.as_ref());
        let staged = || page_cache.open(manifest, coverage).ok_or(Error::NotStaged);
        let source = |pager| {
            remote_layers::open_stack(&job.memory_layers, mux).map(|layers| PageSource {
                pager,
                layers,
                fail,
            })
        };
        Ok(match pager {
            Some(pager) if matches!(job.preload, Preload::Record) => Self::Recording(source(pager)?),
            Some(pager) if job.confinement.isolation.private_pages => {
                Self::Private(staged()?, source(pager)?)
            }
            Some(pager) => Self::Shared(staged()?, Some(source(pager)?)),
            None => Self::Shared(staged()?, None),
        })
    }

    fn map(self, bytes: u64) -> Result<Memory, thawbox_pager::Error> {
        match self {
            Self::Recording(source) => Memory::restore_for_recording(bytes, source),
            Self::Private(staged, source) => Memory::restore_privately(bytes, &staged, source),
            Self::Shared(staged, source) => Memory::restore(bytes, &staged, source),
        }
    }
}

/// Maps the working set in this process and then in the guest, so that touching it causes no exit.
fn preload(space: &AddressSpace, set: &WorkingSet, vcpu: &VcpuFd) {
    let ram = space.ram.mapping();
    for run in set.written.runs() {
        ram.prefault_write(run);
    }
    let touched: Pages = set.read.runs().chain(set.written.runs()).collect();
    let in_ram =
        touched.runs().flat_map(ram_regions).map(|region| region.address..region.address + region.bytes());
    let in_image = set.image.runs().map(|run| space.image_range(run));
    if in_ram.chain(in_image).try_for_each(|range| vcpu::prefault(vcpu, range)).is_err() {
        // Before Linux 6.11 each page still costs an exit, but need not cost a fault on the host as well.
        for run in set.read.runs() {
            ram.prefault_read(run);
        }
    }
}
