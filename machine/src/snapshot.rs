//! A snapshot whose files are open, and how it is restored.

use std::sync::Arc;

use thawbox_protocol::agent;
use thawbox_protocol::monitor::{self, FailureKind, Job, MemoryBackend, Preload, Restore, Share, Storage};
use thawbox_snapshot::{Layer, Manifest, Partial};
use thawbox_store::{Blob, Blobs, Digest};

use crate::{Console, Error, Identity, Machine, Monitor, Platform};

/// Staged pages can be evicted between their staging and their use, but hardly this often.
const MAX_STAGINGS: usize = 4;

/// A snapshot whose files are open, so that a machine that it started can be saved even if they are removed.
#[derive(Clone)]
pub struct Snapshot {
    /// What it consists of.
    pub manifest: Manifest,
    /// The size of the layers that it added to its parent's, if it has just been saved.
    pub added_bytes: u64,
    pub(crate) image: Arc<Blob>,
    pub(crate) memory: Vec<MemoryLayer>,
    pub(crate) disk: Vec<Arc<Blob>>,
}

/// A layer of a snapshot's memory.
#[derive(Clone)]
pub enum MemoryLayer {
    /// A file, which the monitor reads.
    Whole(Arc<Blob>),
    /// It arrives as the monitor asks for it.
    Partial(Arc<Partial>),
}

impl MemoryLayer {
    /// Its file, which is made in `blobs` if there is none.
    pub(crate) fn whole(&self, blobs: &Blobs) -> Result<Arc<Blob>, Error> {
        match self {
            Self::Whole(blob) => Ok(Arc::clone(blob)),
            Self::Partial(partial) => Ok(Arc::new(partial.finish(blobs)?)),
        }
    }
}

impl Snapshot {
    /// Opens the files of `manifest`, and reads through those that have been touched since they were checked.
    pub fn open(manifest: Manifest, blobs: &Blobs) -> Result<Self, Error> {
        let open = |layers: &[Digest]| -> Result<Vec<_>, Error> {
            layers.iter().map(|digest| Ok(Arc::new(Layer::open_checked(blobs, digest)?))).collect()
        };
        let image = blobs.open_for_mapping(&manifest.image).map_err(thawbox_snapshot::Error::Store)?;
        let memory = open(&manifest.memory)?.into_iter().map(MemoryLayer::Whole).collect();
        let disk = open(&manifest.disk)?;
        Self::of(manifest, Arc::new(image), memory, disk)
    }

    /// The snapshot of `manifest`, whose files the caller has opened and checked.
    pub fn of(
        manifest: Manifest,
        image: Arc<Blob>,
        memory: Vec<MemoryLayer>,
        disk: Vec<Arc<Blob>>,
    ) -> Result<Self, Error> {
        check_agent(&manifest)?;
        Ok(Self { manifest, added_bytes: 0, image, memory, disk })
    }

    /// Fails if `platform` could not run the snapshot of `manifest`. It needs none of the snapshot's files.
    pub async fn check(manifest: &Manifest, platform: &Platform) -> Result<(), Error> {
        check_agent(manifest)?;
        Monitor::errand(platform, &Job::Check(manifest.encode().into())).await.map(drop)
    }

    /// Starts a clone. `backend` is as in [`Restore::backend`].
    pub async fn restore(
        &self,
        platform: &Platform,
        backend: Option<MemoryBackend>,
        preload: Preload,
        identity: &Identity,
        console: &Console,
    ) -> Result<Machine, Error> {
        let job = self.job(platform, backend, preload, identity);
        let mut stagings = 0;
        loop {
            match Monitor::start_supplied(platform, &Job::Restore(job.clone()), console, self.partials())
                .await
            {
                Ok(started) => return Machine::new(started, self.clone(), identity),
                Err(Error::Stopped { kind: FailureKind::NotStaged, .. }) if stagings < MAX_STAGINGS => {
                    stagings += 1;
                    self.stage(platform, backend).await?;
                }
                Err(error) => return Err(error),
            }
        }
    }

    /// Does ahead of time what the first restore would.
    pub async fn stage(&self, platform: &Platform, backend: Option<MemoryBackend>) -> Result<(), Error> {
        let job = Job::Stage(self.job(platform, backend, Preload::For(String::new()), &Identity::default()));
        Monitor::start_supplied(platform, &job, &Console::default(), self.partials()).await.map(drop)
    }

    /// The memory layers that have not arrived whole.
    pub(crate) fn partials(&self) -> Vec<Arc<Partial>> {
        let partial = |layer: &MemoryLayer| match layer {
            MemoryLayer::Whole(_) => None,
            MemoryLayer::Partial(partial) => Some(Arc::clone(partial)),
        };
        self.memory.iter().filter_map(partial).collect()
    }

    fn job(
        &self,
        platform: &Platform,
        backend: Option<MemoryBackend>,
        preload: Preload,
        identity: &Identity,
    ) -> Restore {
        let locate = |layer: &MemoryLayer| match layer {
            MemoryLayer::Whole(blob) => monitor::MemoryLayer::File(platform.path_of(blob)),
            MemoryLayer::Partial(partial) => monitor::MemoryLayer::Supplied(partial.digest().0),
        };
        Restore {
            manifest: self.manifest.encode().into(),
            memory_layers: self.memory.iter().map(locate).collect(),
            storage: self.storage(platform, &identity.shares),
            backend,
            preload,
            confinement: (platform.jail, identity.isolation.clone()),
        }
    }

    pub(crate) fn storage(&self, platform: &Platform, shares: &[Share]) -> Storage {
        Storage {
            image: platform.path_of(&self.image),
            disk_layers: self.disk.iter().map(|layer| platform.path_of(layer)).collect(),
            scratch: platform.scratch(),
            shares: shares.into(),
        }
    }
}

fn check_agent(manifest: &Manifest) -> Result<(), Error> {
    if manifest.agent_version > agent::VERSION {
        let (found, known) = (manifest.agent_version.into(), agent::VERSION.into());
        let what = "the snapshot's agent".into();
        return Err(thawbox_snapshot::Error::Version { what, found, known }.into());
    }
    Ok(())
}
