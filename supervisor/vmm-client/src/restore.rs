//! Starting a VM from a snapshot.

use std::sync::Arc;

use thawbox_chain::{BlockSource, Sharing, StoredLayer};
use thawbox_protocol::monitor::jail::Confinement;
use thawbox_protocol::monitor::{Job, MemoryBackend, PageSets, Restore, Storage, Tracing};
use thawbox_snapshot::{Manifest, PAGE, VmSize, WorkingSet, Workload};
use thawbox_store::Digest;

use crate::page_server::{PageClient, PageServer};
use crate::snapshot::{SnapshotKind, check_agent};
use crate::tenant_image::tenant_image;
use crate::working_sets::{self, FirstCommand, Lesson};
use crate::{Console, Error, Hold, InstanceConfig, Monitor, MonitorLauncher, Snapshot, Vm, spawn_blocking};

/// What to load before a restored guest runs.
#[derive(Clone, Debug)]
pub enum Preload {
    /// The working set that best suits this start, which may also be learned from it.
    For {
        /// What it will run first.
        command: FirstCommand,
        /// Whether the guest first mounts a volume or an S3 prefix, or installs a CA certificate.
        with_mounts: bool,
    },
    /// Nothing, so that [`Vm::working_set`] can tell what the guest touches.
    Record,
    /// The manifest's set for this program, so that [`Vm::working_set`] can tell what else the guest writes.
    Review(String),
}

impl Snapshot {
    /// Fails if `launcher` could not run the snapshot of `manifest`. It needs none of the snapshot's files.
    pub async fn check(manifest: &Manifest, launcher: &MonitorLauncher) -> Result<(), Error> {
        if manifest.is_disk_only() {
            return Ok(());
        }
        check_agent(manifest)?;
        Monitor::run_oneshot(launcher, &Job::Check(manifest.vm_state.clone().into())).await.map(drop)
    }

    /// Frees every tenant's shared copy of these layers of memory, once the guests that use it have ended.
    pub async fn evict(layers: &[Digest], launcher: &MonitorLauncher) -> Result<(), Error> {
        let prefixes = layers.iter().map(Digest::to_string).collect();
        Monitor::run_oneshot(launcher, &Job::Evict { prefixes, spares_used: false }).await.map(drop)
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
        let tenant = instance.tenant.as_deref();
        let (set, lesson, tracing) = match preload {
            Preload::For { command, with_mounts } => {
                let (set, lesson) =
                    working_sets::choose(&launcher.cache, self, tenant, &command, with_mounts);
                // A guest that shares no pages has only private ones, so nothing shows which it has read.
                let lesson = lesson.filter(|_| !instance.isolation.private_pages);
                let tracing = lesson.as_ref().map_or(Tracing::Off, Lesson::tracing);
                (set, lesson, tracing)
            }
            Preload::Record => (WorkingSet::default(), None, Tracing::Exact),
            Preload::Review(program) => {
                let set = self.manifest.working_set_for(&Workload { program, with_mounts: false });
                (set.cloned().unwrap_or_default(), None, Tracing::Exact)
            }
        };
        let size @ VmSize { cpus, memory, disk } = self.manifest.size;
        size.check()
            .map_err(|_| thawbox_snapshot::Error::damaged("the snapshot", "no VM can have its size"))?;
        let sharing = if instance.isolation.private_pages {
            Sharing::default()
        } else {
            Sharing { layers: self.origin.memory, dense_blocks: self.kind == SnapshotKind::Fork, tenant }
        };
        let source = BlockSource::new(&self.memory, memory, sharing)?;
        let [read, written] =
            [&set.read, &set.written].map(|pages| pages.within(0..memory / PAGE as u64).collect());
        let job = Job::Restore(Restore {
            cpus,
            memory,
            disk,
            vm_state: self.manifest.vm_state.clone().into(),
            checks_host: self.kind != SnapshotKind::Base,
            plan: source.plan().clone(),
            storage: self.storage(launcher, instance).await?,
            backend,
            preload: PageSets { read, written, image: set.image.runs().collect() },
            tracing,
            confinement: Confinement { jail: launcher.jail, isolation: instance.isolation.clone() },
        });
        let server = Arc::new(PageServer {
            source,
            snapshot: self.clone(),
            launcher: launcher.clone(),
            hold: Hold::default(),
            bytes_copied: Arc::new((set.written.count() * PAGE as u64).into()),
        });
        let bytes_copied = Arc::clone(&server.bytes_copied);
        let (monitor, answer) =
            Monitor::start_with(launcher, &job, console, Some(PageClient::Guest(server)), self.lazy_disk()?)
                .await?;
        Ok(Vm::new(monitor, answer, self.clone(), instance)?.restored(lesson, bytes_copied))
    }

    pub(crate) async fn storage(
        &self,
        launcher: &MonitorLauncher,
        instance: &InstanceConfig,
    ) -> Result<Storage, Error> {
        let image = match instance.tenant.clone().filter(|_| !instance.isolation.private_pages) {
            None => launcher.path_of(&self.image),
            Some(tenant) => {
                let MonitorLauncher { cache, progress, .. } = launcher.clone();
                let image = Arc::clone(&self.image);
                launcher.path_of(
                    &spawn_blocking(move || tenant_image(&cache, &image, &tenant, &*progress)).await?,
                )
            }
        };
        let path_of = |layer: &StoredLayer| match layer {
            StoredLayer::Whole(blob) => launcher.path_of(blob),
            StoredLayer::Partial(partial) => partial.copy().path.as_path().into(),
        };
        Ok(Storage {
            image,
            disk_layers: self.disk.iter().map(path_of).collect(),
            is_disk_lazy: self.disk.iter().any(StoredLayer::is_partial),
            scratch: launcher.scratch(),
            volumes: instance.volumes.clone(),
        })
    }
}
