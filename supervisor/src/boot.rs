//! Finds the kernel and the image that a VM boots from, and builds them if need be.

use std::sync::Arc;

use thawbox_api::error::host_error;
use thawbox_api::{Error, MachineSpec};
use thawbox_rootfs::ImageConfig;
use thawbox_store::Blob;
use thawbox_vmm_client::{BootSpec, spawn_blocking};

use crate::{Node, images};

/// What `machine` boots from, and how its image wants commands to be run.
pub async fn resolve_boot_inputs(
    node: &Node,
    machine: &MachineSpec,
) -> Result<(BootSpec, ImageConfig), Error> {
    let (image, settings) = images::open(node, &machine.image).await?;
    Ok((boot_spec(node, machine, Arc::new(image)).await?, settings))
}

pub(crate) async fn boot_spec(
    node: &Node,
    machine: &MachineSpec,
    image: Arc<Blob>,
) -> Result<BootSpec, Error> {
    // Somebody who watches a boot wants to see it.
    let verbose = (machine.cold && machine.console.is_some()).then_some("loglevel=7");
    let arguments = [verbose, Node::kernel_args_for(machine.accel), machine.kernel_args.as_deref()];
    Ok(BootSpec {
        size: machine.size,
        cpu_baseline: machine.cpu_baseline,
        kernel: Arc::new(kernel(node, machine).await?),
        image,
        arguments: arguments.into_iter().flatten().collect::<Vec<_>>().join(" "),
        boot_timeout: machine.boot_timeout,
    })
}

async fn kernel(node: &Node, machine: &MachineSpec) -> Result<Blob, Error> {
    if let Some(path) = &machine.kernel {
        return Ok(node.cache.copy_of(path)?);
    }
    let cache = node.seeded_cache();
    if let Some(kernel) = thawbox_kernel::cached(&cache) {
        return Ok(kernel);
    }
    let progress = node.progress.clone();
    spawn_blocking(move || thawbox_kernel::current(&cache, &*progress)).await.map_err(host_error)
}
