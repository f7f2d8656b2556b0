//! What every machine needs of the host. It is opened on the way into the jail, after which nothing can be.

use std::path::Path;

use kvm_ioctls::Kvm;
use thawbox_protocol::jail::{Isolation, Jail, Missing};
use thawbox_protocol::monitor::Storage;

use crate::devices::{Backing, Fs, Overlay};
use crate::error::Error;
use crate::jail::Cell;
use crate::machine::open_kvm;
use crate::memory::{Arrival, Image};
use crate::supervisor::Supervisor;
use crate::usage::Gauges;

pub struct Equipment {
    pub kvm: Kvm,
    pub image: Image,
    pub backing: Backing,
    pub gauges: Gauges,
    /// What the jail lacks.
    pub missing: Missing,
}

impl Equipment {
    /// Opens it, has `open` open whatever else the job needs, and enters the jail.
    pub fn gather<T>(
        supervisor: &Supervisor,
        confinement: &(Jail, Isolation),
        (storage, disk_bytes): (&Storage, u64),
        image: Arrival,
        open: impl FnOnce() -> Result<T, Error>,
    ) -> Result<(Self, T), Error> {
        let (activity, scratch): (_, &Path) = (supervisor.activity()?, storage.scratch.as_ref());
        let cell = Cell::enter(confinement, &storage.shares, scratch)?;
        let (opened, kvm, gauges) = (open()?, open_kvm()?, Gauges::open()?);
        let image = Image::open(storage.image.as_ref(), image)?;
        let disk = Overlay::open(disk_bytes, &storage.disk_layers, cell.scratch().unwrap_or(scratch))?;
        thawbox_snapshot::pagemap()?;
        let (mut fs, missing) = cell.close(Fs::new)?;
        supervisor.listen()?;
        fs.attend(activity)?;
        Ok((Self { kvm, image, backing: Backing { disk, fs }, gauges, missing }, opened))
    }
}
