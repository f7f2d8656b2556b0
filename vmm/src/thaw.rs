//! Starting a machine from a snapshot.

use kvm_ioctls::VcpuFd;
use thawbox_protocol::link::Link;
use thawbox_protocol::monitor::{Answer, MemoryBackend, Preload, Restore};
use thawbox_snapshot::staging::{Extent, Stage, Staged};
use thawbox_snapshot::{Manifest, Memory, Pager, Stack, WorkingSet};

use crate::devices::Devices;
use crate::equipment::Equipment;
use crate::error::Error;
use crate::failure::fail;
use crate::machine::{Chassis, Machine, MachineState, STATE_KIND, create_vm, open_kvm};
use crate::memory::{AddressSpace, Arrival, open_pager};
use crate::supervisor::Supervisor;
use crate::{layout, supply, vcpu};

/// Where a restored guest's memory comes from.
enum Source {
    /// Every page arrives alone, for a recording.
    Paged(Pager, Stack),
    Private(Staged, Pager, Stack),
    Shared(Staged, Option<(Pager, Stack)>),
}

/// Returns the machine, and the answer that tells of it.
pub fn restore(job: &Restore, supervisor: &Supervisor) -> Result<(Machine, Answer), Error> {
    let ((manifest, state), link) = (decode(&job.manifest)?, &supervisor.link);
    let (shape, isolation) = (manifest.shape, &job.confinement.1);
    let pager = choose_pager(job)?;
    let backend = Some(if pager.is_some() { MemoryBackend::Uffd } else { MemoryBackend::File });
    // A mapped image would also map the neighbours of each page, and they would all count as the working set.
    let is_recording = pager.is_some() && matches!(job.preload, Preload::Record);
    let arrival = if is_recording { Arrival::Copied(1) } else { Arrival::under(isolation) };
    // Its folder may have to be made, which the jail would not allow.
    let stage = shared_stage()?;
    let open = || Source::open(job, (&stage, &manifest), pager, link);
    let (Equipment { kvm, image, backing, gauges, missing }, source) =
        Equipment::gather(supervisor, &job.confinement, (&job.storage, shape.disk), arrival, open)?;

    let ram = source.map(shape.memory)?;
    if !matches!(job.preload, Preload::For(_)) {
        ram.refuse_huge_pages();
    }
    let space = AddressSpace::new(ram, image.map()?)?;
    let attach = |vm: &_| Devices::new(vm, space, link, backing, Some(&state.devices));
    let (chassis, devices) = Chassis::new(&kvm, space, shape.cpus, attach)?;
    chassis.restore(&state)?;
    let working_set = match &job.preload {
        Preload::For(program) | Preload::Review(program) => {
            manifest.working_set_for(program).cloned().unwrap_or_default()
        }
        Preload::Record => WorkingSet::default(),
    };
    let machine = chassis.start(devices, gauges, move |vcpu| preload(space, &working_set, vcpu))?;
    Ok((machine, Answer::Started { backend, missing }))
}

/// Does, once for all clones, whatever a restore needs that is slow.
pub fn stage(job: &Restore, link: &Link) -> Result<(), Error> {
    let manifest = check(&job.manifest)?;
    let extent = extent_for(choose_pager(job)?.as_ref());
    Ok(shared_stage()?.prepare(&manifest, extent, &mut supply::stack(&job.memory_layers, link)?)?)
}

/// Fails unless this host can run a snapshot.
pub fn check(manifest: &[u8]) -> Result<Manifest, Error> {
    let (manifest, state) = decode(manifest)?;
    let kvm = open_kvm()?;
    state.vcpus.iter().take(1).try_for_each(|vcpu| vcpu.check_host(&kvm, &create_vm(&kvm)?))?;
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

fn choose_pager(job: &Restore) -> Result<Option<Pager>, Error> {
    Ok(match job.backend {
        Some(MemoryBackend::File) => None,
        None if !job.confinement.1.private_pages => open_pager().ok(),
        _ => Some(open_pager()?),
    })
}

fn extent_for(pager: Option<&Pager>) -> Extent {
    if pager.is_some() { Extent::WorkingSets } else { Extent::Whole }
}

impl Source {
    fn open(
        job: &Restore,
        (stage, manifest): (&Stage, &Manifest),
        pager: Option<Pager>,
        link: &Link,
    ) -> Result<Self, Error> {
        let extent = extent_for(pager.as_ref());
        let staged = || stage.open(manifest, extent).ok_or(Error::NotStaged);
        let stack = || supply::stack(&job.memory_layers, link);
        Ok(match pager {
            Some(pager) if matches!(job.preload, Preload::Record) => Self::Paged(pager, stack()?),
            Some(pager) if job.confinement.1.private_pages => Self::Private(staged()?, pager, stack()?),
            Some(pager) => Self::Shared(staged()?, Some((pager, stack()?))),
            None => Self::Shared(staged()?, None),
        })
    }

    fn map(self, bytes: u64) -> Result<Memory, Error> {
        Ok(match self {
            Self::Paged(pager, stack) => Memory::restore_slowly(bytes, pager, stack, fail),
            Self::Private(staged, pager, stack) => {
                Memory::restore_privately(bytes, &staged, pager, stack, fail)
            }
            Self::Shared(staged, rest) => Memory::restore(bytes, &staged, rest, fail),
        }?)
    }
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
