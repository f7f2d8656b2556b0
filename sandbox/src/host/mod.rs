//! This machine, as a place to run sandboxes.

mod audit;
mod doctor;
mod images;
mod parts;
mod sandboxes;
mod sensitive;
mod setup;
mod snapshots;
mod travel;

use std::env;
use std::path::{Path, PathBuf};
use std::sync::Arc;

pub use audit::{AuditReader, AuditVerdict};
pub use doctor::{Check, Health};
pub use images::ImageInfo;
pub use sandboxes::{SandboxInfo, State};
pub use snapshots::SnapshotInfo;
use thawbox_machine::{Reporter, unblock};
use thawbox_protocol::agent::Tie;
use thawbox_store::{Cache, IoContext};

use crate::client::Route;
use crate::state::{Library, Registry};
use crate::{Command, Error, Process};

const PROGRAM: &str = "thawbox";
const MONITOR: &str = "thawbox-vmm";
/// What a package has built ahead, in the layout of a cache, from the folder above the programs. It is a folder
/// of its own because under `~/.local` its parent is also the user's home for sandboxes.
const SEED: &str = "share/thawbox/seed";

/// This machine, with one user's state and cache folders.
#[derive(Clone)]
pub struct Host {
    pub(crate) home: PathBuf,
    pub(crate) cache: Cache,
    /// Runs detached supervisors, and the emulated host's broker.
    pub(crate) program: PathBuf,
    monitor: PathBuf,
    seed: Option<PathBuf>,
    pub(crate) progress: Reporter,
    /// Whether a removal waits for all saves to end, so that its files are gone when it returns.
    pub(crate) is_thorough: bool,
}

impl Host {
    /// Uses `THAWBOX_HOME` or the XDG data folder, the XDG cache folder, and the `thawbox` and `thawbox-vmm`
    /// that lie beside this program or else in `PATH`. They must be of the same release as this library.
    pub fn new() -> Result<Self, Error> {
        let own = env::current_exe().ok().and_then(|program| Some(program.parent()?.to_owned()));
        let path = env::var_os("PATH").unwrap_or_default();
        let mut folders =
            own.into_iter().chain(env::split_paths(&path).filter(|folder| folder.is_absolute()));
        let folder = folders.find(|folder| folder.join(MONITOR).exists());
        Self::with_programs_in(&folder.ok_or_else(|| Error::NotInstalled(MONITOR.into()))?)
    }

    /// As [`Self::new`], with the `thawbox` and `thawbox-vmm` in this folder.
    pub fn with_programs_in(folder: &Path) -> Result<Self, Error> {
        let folder = std::path::absolute(folder).doing("locate", folder)?;
        Self::with_programs(folder.join(PROGRAM), folder.join(MONITOR))
    }

    /// For the `thawbox` program itself, which stays the same even if its file is replaced.
    #[doc(hidden)]
    pub fn of_this_program() -> Result<Self, Error> {
        let own = Path::new("/proc/self/exe");
        Self::with_programs(own.into(), own.read_link().doing("read", own)?.with_file_name(MONITOR))
    }

    fn with_programs(program: PathBuf, monitor: PathBuf) -> Result<Self, Error> {
        let (home, cache) = (thawbox_store::home_folder()?, Cache::new(thawbox_store::cache_folder()?));
        let seed = monitor.canonicalize().ok().and_then(|file| Some(file.parent()?.parent()?.join(SEED)));
        let seed = seed.filter(|folder| folder.is_dir());
        Ok(Self { home, cache, program, monitor, seed, progress: Arc::new(|_| {}), is_thorough: true })
    }

    /// Keeps sandboxes and snapshots in this folder instead.
    pub fn with_home(self, folder: &Path) -> Result<Self, Error> {
        Ok(Self { home: std::path::absolute(folder).doing("locate", folder)?, ..self })
    }

    /// The folder for sandboxes, snapshots and images.
    pub fn home(&self) -> &Path {
        &self.home
    }

    /// Has `report` called with a line for a person about each slow or surprising step.
    pub fn with_progress(self, report: impl Fn(&str) + Send + Sync + 'static) -> Self {
        Self { progress: Arc::new(report), ..self }
    }

    /// Runs a command on the emulated host, which sees this machine's files. Dropping it kills the command.
    #[doc(hidden)]
    pub async fn emulate(&self, command: &Command) -> Result<Process, Error> {
        let route = Route::Emulator(self.emulator(), self.progress.clone());
        Process::open(&route, command.op(Tie::Owned), command.time_limit()).await
    }

    /// Whether the emulated host is running.
    #[doc(hidden)]
    pub fn is_emulating(&self) -> bool {
        self.emulator().is_running()
    }

    /// Stops the emulated host, with all the sandboxes on it.
    #[doc(hidden)]
    pub async fn stop_emulating(&self) -> Result<(), Error> {
        Ok(self.emulator().stop().await?)
    }

    /// What `thawbox emulate --broker` does.
    #[doc(hidden)]
    pub async fn run_broker(cache: PathBuf) -> Result<(), Error> {
        Ok(thawbox_emulator::run_broker(Cache::new(cache)).await?)
    }

    /// What `thawbox supervise` does.
    #[doc(hidden)]
    pub async fn supervise(self, stop: impl Future) -> Result<(), Error> {
        crate::supervisor::detached::supervise(self, stop).await
    }

    /// The cache, for the kernels and the default image, which a package holds.
    fn seeded_cache(&self) -> Cache {
        self.cache.clone().with_seed(self.seed.clone())
    }

    pub(crate) fn registry(&self) -> Registry {
        Registry::new(&self.home)
    }

    /// Removes the files that nothing needs.
    pub(crate) async fn collect(&self) -> Result<(), Error> {
        let library = self.library();
        if self.is_thorough {
            return unblock(move || library.collect()).await;
        }
        unblock(move || library.collect_unless_busy()).await;
        Ok(())
    }

    pub(crate) fn library(&self) -> Library {
        Library::new(&self.home)
    }
}
