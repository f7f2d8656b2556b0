//! What every VM needs of the host. It is opened on the way into the jail, after which nothing can be.

use std::path::Path;

use kvm_ioctls::Kvm;
use thawbox_protocol::monitor::Storage;
use thawbox_protocol::monitor::jail::Missing;

use crate::devices::{DeviceBackends, Fs, Overlay};
use crate::error::Error;
use crate::jail::JailBuilder;
use crate::memory::{Image, ImageMapping};
use crate::supervisor::SupervisorLink;
use crate::usage::UsageReader;
use crate::vm::open_kvm;

/// What to open, and which jail to enter.
pub struct ResourceSpec<'a> {
    pub jail: JailBuilder<'a>,
    pub storage: &'a Storage,
    pub disk_bytes: u64,
    pub image_mapping: ImageMapping,
}

pub struct HostResources {
    pub kvm: Kvm,
    pub image: Image,
    pub backends: DeviceBackends,
    pub usage: UsageReader,
    /// What the jail lacks.
    pub missing: Missing,
}

impl HostResources {
    /// Opens the resources, has `open_others` open whatever else the job needs, and enters the jail.
    pub fn open_and_jail<T>(
        supervisor: &SupervisorLink,
        ResourceSpec { jail, storage, disk_bytes, image_mapping }: ResourceSpec,
        open_others: impl FnOnce() -> Result<T, Error>,
    ) -> Result<(Self, T), Error> {
        let activity = supervisor.activity()?;
        let scratch: &Path = storage.scratch.as_ref();
        let jail = jail.with_volumes(&storage.volumes, scratch)?;
        let others = open_others()?;
        let kvm = open_kvm()?;
        let usage = UsageReader::open()?;
        let image = Image::open(storage.image.as_ref(), image_mapping)?;
        let mut disk = Overlay::open(disk_bytes, &storage.disk_layers, jail.scratch().unwrap_or(scratch))?;
        disk.is_lazy = storage.is_disk_lazy;
        thawbox_pager::pagemap()?;
        let (mut fs, missing) = jail.close(Fs::new)?;
        supervisor.start_reader()?;
        fs.start(activity)?;
        Ok((Self { kvm, image, backends: DeviceBackends { disk, fs }, usage, missing }, others))
    }
}
