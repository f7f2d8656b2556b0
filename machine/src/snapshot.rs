//! A snapshot whose files are open, and how it is restored.

use std::sync::Arc;

use thawbox_protocol::agent;
use thawbox_protocol::monitor::{Answer, FailureKind, Job, MemoryBackend, Preload, Restore, Share, Storage};
use thawbox_snapshot::{Layer, Manifest};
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
    pub(crate) memory: Vec<Arc<Blob>>,
    pub(crate) disk: Vec<Arc<Blob>>,
}

impl Snapshot {
    /// Opens the files of `manifest`, and reads through those that have been touched since they were checked.
    pub fn open(manifest: Manifest, blobs: &Blobs) -> Result<Self, Error> {
        if manifest.agent_version > agent::VERSION {
            let (found, known) = (manifest.agent_version.into(), agent::VERSION.into());
            return Err(thawbox_snapshot::Error::Version {
                what: "the snapshot's agent".into(),
                found,
                known,
            }
            .into());
        }
        let open = |layers: &[Digest]| -> Result<Vec<_>, Error> {
            layers.iter().map(|digest| Ok(Arc::new(Layer::open_checked(blobs, digest)?))).collect()
        };
        let image =
            Arc::new(blobs.open_for_mapping(&manifest.image).map_err(thawbox_snapshot::Error::Store)?);
        Ok(Self {
            added_bytes: 0,
            image,
            memory: open(&manifest.memory)?,
            disk: open(&manifest.disk)?,
            manifest,
        })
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
        let job = self.job(platform, backend, preload, &identity.shares);
        let mut stagings = 0;
        loop {
            match Monitor::start(platform, &Job::Restore(job.clone()), console).await {
                Ok((monitor, Answer::Started { backend })) => {
                    return Machine::new(monitor, backend, self.clone(), identity);
                }
                Ok(_) => return Err(Error::Nonsense("monitor")),
                Err(Error::Stopped { kind: FailureKind::NotStaged, .. }) if stagings < MAX_STAGINGS => {
                    stagings += 1;
                    Monitor::errand(platform, &Job::Stage(job.clone())).await?;
                }
                Err(error) => return Err(error),
            }
        }
    }

    /// Does ahead of time what the first restore would.
    pub async fn stage(&self, platform: &Platform, backend: Option<MemoryBackend>) -> Result<(), Error> {
        let job = Job::Stage(self.job(platform, backend, Preload::For(String::new()), &[]));
        Monitor::errand(platform, &job).await.map(drop)
    }

    fn job(
        &self,
        platform: &Platform,
        backend: Option<MemoryBackend>,
        preload: Preload,
        shares: &[Share],
    ) -> Restore {
        Restore {
            manifest: self.manifest.encode().into(),
            memory_layers: self.memory.iter().map(|layer| platform.path_of(layer)).collect(),
            storage: self.storage(platform, shares),
            backend,
            preload,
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
