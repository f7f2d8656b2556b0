//! Starts monitors, wherever they run.

use std::path::{Path, PathBuf};
use std::pin::Pin;
use std::sync::Arc;

use thawbox_protocol::monitor::jail::Jail;
use thawbox_protocol::monitor::{HostPath, Job};
use thawbox_store::{Blob, Cache, Digest};
use tokio::net::UnixStream;
use tokio::process::Child;

use crate::{Error, Fence, Reporter};

/// What a [`MonitorHost`]'s asynchronous methods return.
pub type HostFuture<'a, T> = Pin<Box<dyn Future<Output = Result<T, Error>> + Send + 'a>>;
/// A monitor's stdin and stdout, and the process if that is a child of this one.
pub type SpawnedMonitor = (UnixStream, Option<Child>);

/// A machine with KVM on which monitors run: [this one](crate::NativeHost), or an emulated one.
pub trait MonitorHost: Send + Sync {
    /// Where a monitor finds the file at `path`, which never changes.
    fn immutable_path(&self, path: &Path) -> PathBuf;

    /// Where a monitor keeps its guest's writes.
    fn scratch_folder<'a>(&self, cache: &'a Cache) -> &'a Path;

    /// Changes with the CPU that guests see.
    fn cpu_identity<'a>(&'a self, progress: &'a Reporter) -> HostFuture<'a, Digest>;

    /// Whether a monitor could be started without first starting the machine.
    fn is_running(&self) -> bool;

    /// Starts the launcher's monitor, with access to the files of `job`. Dropping the result kills it.
    fn spawn<'a>(&'a self, launcher: &'a MonitorLauncher, job: &'a Job) -> HostFuture<'a, SpawnedMonitor>;
}

/// Which monitor to run, where, and how.
#[derive(Clone)]
pub struct MonitorLauncher {
    /// Holds what can be rebuilt.
    pub cache: Cache,
    /// The path of `thawbox-vmm`.
    pub monitor: PathBuf,
    /// Where it runs.
    pub host: Arc<dyn MonitorHost>,
    /// How firmly monitors that run a guest are confined.
    pub jail: Jail,
    /// Hears about slow steps.
    pub progress: Reporter,
    /// On a server of a cluster, until when its guests may act.
    pub fence: Option<Fence>,
}

impl MonitorLauncher {
    /// How a monitor finds a file that never changes.
    pub fn path_of(&self, blob: &Blob) -> HostPath {
        self.host.immutable_path(&blob.path).as_path().into()
    }

    /// Where a monitor keeps its guest's writes.
    pub fn scratch(&self) -> HostPath {
        self.host.scratch_folder(&self.cache).into()
    }

    /// Changes with the monitor's program, and with the CPU that guests see.
    pub async fn identity(&self) -> Result<Digest, Error> {
        let cpu = self.host.cpu_identity(&self.progress).await?;
        Ok(Digest::of_parts(&[&cpu.0, &self.cache.copy_of(&self.monitor)?.digest.0]))
    }

    pub(crate) async fn spawn(&self, job: &Job) -> Result<SpawnedMonitor, Error> {
        self.host.spawn(self, job).await
    }
}
