//! Starting a VM from a kernel.

use std::fs::{self, File};

use thawbox_pager::{Memory, Pager};
use thawbox_protocol::monitor::{Answer, Boot};
use thawbox_snapshot::VmSize;
use thawbox_store::IoContext;

use crate::arch::{BootFiles, load_linux, reset_vcpus};
use crate::devices::Devices;
use crate::error::Error;
use crate::jail::JailBuilder;
use crate::memory::{AddressSpace, ImageMapping};
use crate::resources::{HostResources, ResourceSpec};
use crate::supervisor::SupervisorLink;
use crate::vm::{Vm, VmBuilder};

/// Returns the running VM, and the answer for the supervisor.
pub fn boot(job: &Boot, supervisor: &SupervisorLink) -> Result<(Vm, Answer), Error> {
    VmSize { cpus: job.cpus, memory: job.memory, disk: job.disk }.check().map_err(Error::VmSize)?;
    let jail = JailBuilder::new(&job.confinement);
    let pager = Pager::new().ok();
    let spec = ResourceSpec {
        jail,
        storage: &job.storage,
        disk_bytes: job.disk,
        image_mapping: ImageMapping::under(&job.confinement.isolation),
    };
    let (HostResources { kvm, image, backends, usage, missing }, files) =
        HostResources::open_and_jail(supervisor, spec, || open_files(job))?;
    let space = AddressSpace::new(Memory::blank(job.memory, pager)?, image.map()?)?;
    let builder = VmBuilder::new(&kvm, space, job.cpus, |fd, io_apic| {
        Devices::new(fd, io_apic, space, &supervisor.mux, backends, None)
    })?;

    let arguments = format!("{} {}", builder.devices.kernel_arguments(), job.arguments);
    reset_vcpus(&kvm, &builder.vcpus, job.cpu_baseline)?;
    load_linux(&builder.vcpus, &space.dma, space.ram_bytes(), files, &arguments)?;
    Ok((builder.start(usage, |_| {})?, Answer::Started { backend: None, missing }))
}

fn open_files(job: &Boot) -> Result<BootFiles, Error> {
    Ok(BootFiles {
        kernel: File::open(&job.kernel).io_context("open", &job.kernel)?,
        initramfs: fs::read(&job.initramfs).io_context("read", &job.initramfs)?,
    })
}
