//! Starting a VM from a snapshot.

use thawbox_protocol::monitor::jail::Confinement;
use thawbox_protocol::monitor::{
    self, FailureKind, Job, MemoryBackend, Preload, Restore, Storage, VolumeSpec,
};
use thawbox_snapshot::Manifest;

use crate::snapshot::check_agent;
use crate::{Console, Error, InstanceConfig, MemoryLayer, Monitor, MonitorLauncher, Snapshot, Vm};

/// Staged pages can be evicted between their staging and their use, but hardly this often.
const MAX_STAGINGS: usize = 4;

impl Snapshot {
    /// Fails if `launcher` could not run the snapshot of `manifest`. It needs none of the snapshot's files.
    pub async fn check(manifest: &Manifest, launcher: &MonitorLauncher) -> Result<(), Error> {
        check_agent(manifest)?;
        Monitor::run_oneshot(launcher, &Job::Check(manifest.encode().into())).await.map(drop)
    }

    /// Starts a clone. `backend` is as in [`Restore::backend`].
    pub async fn restore(
        &self,
        launcher: &MonitorLauncher,
        backend: Option<MemoryBackend>,
        preload: Preload,
        instance: &InstanceConfig,
        console: &Console,
    ) -> Result<Vm, Error> {
        let job = self.job(launcher, backend, preload, instance);
        let mut stagings = 0;
        loop {
            match Monitor::start_from(launcher, &Job::Restore(job.clone()), console, Some(self)).await {
                Ok((monitor, answer)) => return Vm::new(monitor, answer, self.clone(), instance),
                Err(Error::Stopped { kind: FailureKind::NotStaged, .. }) if stagings < MAX_STAGINGS => {
                    stagings += 1;
                    self.stage(launcher, backend).await?;
                }
                Err(error) => return Err(error),
            }
        }
    }

    /// Does ahead of time what the first restore would.
    pub async fn stage(
        &self,
        launcher: &MonitorLauncher,
        backend: Option<MemoryBackend>,
    ) -> Result<(), Error> {
        let preload = Preload::For { program: String::new(), with_mounts: false };
        let job = Job::Stage(self.job(launcher, backend, preload, &InstanceConfig::default()));
        Monitor::start_from(launcher, &job, &Console::default(), Some(self)).await.map(drop)
    }

    fn job(
        &self,
        launcher: &MonitorLauncher,
        backend: Option<MemoryBackend>,
        preload: Preload,
        instance: &InstanceConfig,
    ) -> Restore {
        let locate = |layer: &MemoryLayer| match layer {
            MemoryLayer::Whole(blob) => monitor::MemoryLayer::File(launcher.path_of(blob)),
            MemoryLayer::Partial(partial) => monitor::MemoryLayer::Remote(partial.digest().0),
        };
        Restore {
            manifest: self.manifest.encode().into(),
            memory_layers: self.memory.iter().map(locate).collect(),
            storage: self.storage(launcher, &instance.volumes),
            backend,
            preload,
            confinement: Confinement { jail: launcher.jail, isolation: instance.isolation.clone() },
        }
    }

    pub(crate) fn storage(&self, launcher: &MonitorLauncher, volumes: &[VolumeSpec]) -> Storage {
        Storage {
            image: launcher.path_of(&self.image),
            disk_layers: self.disk.iter().map(|layer| launcher.path_of(layer)).collect(),
            scratch: launcher.scratch(),
            volumes: volumes.into(),
        }
    }
}
