//! This machine, as a place to run sandboxes: one user's folders, and thawbox's programs.

mod accel;
mod sensitive;

use std::env;
use std::fs::File;
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};
use std::sync::Arc;

use sensitive::SensitivePaths;
use thawbox_api::{Config, Error, SandboxSpec};
use thawbox_snapshot::Manifest;
use thawbox_state::{ClusterStore, GarbageCollector, Home, ImageStore, SandboxDirs, SnapshotStore};
use thawbox_store::{Cache, IoContext};
use thawbox_vmm_client::{Reporter, Snapshot, spawn_blocking};

const PROGRAM: &str = "thawbox";
const MONITOR: &str = "thawbox-vmm";
/// The subcommand of a garbage collector in a process of its own.
pub const COLLECT_GARBAGE: &str = "collect-garbage";
/// What a package has built ahead, in the layout of a cache, from the folder above the programs. It is a folder
/// of its own because under `~/.local` its parent is also the user's home for sandboxes.
const SEED: &str = "share/thawbox/seed";
/// What thawbox's own processes take over from their caller's environment, beside `XDG_*`, `*_PROXY` and AWS's settings.
const INHERITED_VARIABLES: [&str; 10] = [
    "DOCKER_CONFIG",
    "HOME",
    "PATH",
    "RUST_BACKTRACE",
    "SSL_CERT_DIR",
    "SSL_CERT_FILE",
    thawbox_emulator::PROFILE_VARIABLE,
    "THAWBOX_LOG",
    thawbox_rootfs::MIRRORS_VARIABLE,
    "TMPDIR",
];

/// This machine, with one user's home and cache folders.
#[derive(Clone)]
pub struct Node {
    /// Holds sandboxes, snapshots and images.
    pub home: Home,
    /// Holds what can be rebuilt.
    pub cache: Cache,
    /// The path of `thawbox-vmm`.
    pub monitor: PathBuf,
    /// Gets a line for a person about each slow or surprising step.
    pub progress: Reporter,
    /// The path of `thawbox`, which runs supervisors and the emulated host's broker.
    program: PathBuf,
    seed: Option<PathBuf>,
}

impl Node {
    /// With the programs that lie beside this one, or else in `PATH`.
    pub fn find() -> Result<Self, Error> {
        let own = env::current_exe().ok().and_then(|program| Some(program.parent()?.to_owned()));
        let path = env::var_os("PATH").unwrap_or_default();
        let mut folders =
            own.into_iter().chain(env::split_paths(&path).filter(|folder| folder.is_absolute()));
        let folder = folders.find(|folder| folder.join(MONITOR).exists());
        Self::with_programs_in(&folder.ok_or_else(|| Error::NotInstalled(MONITOR.into()))?)
    }

    /// With the programs in this folder.
    pub fn with_programs_in(folder: &Path) -> Result<Self, Error> {
        let folder = std::path::absolute(folder).io_context("locate", folder)?;
        Self::with_programs(folder.join(PROGRAM), folder.join(MONITOR))
    }

    /// For the `thawbox` program itself, which stays the same even if its file is replaced.
    pub fn of_this_program() -> Result<Self, Error> {
        let own = Path::new("/proc/self/exe");
        Self::with_programs(own.into(), own.read_link().io_context("read", own)?.with_file_name(MONITOR))
    }

    fn with_programs(program: PathBuf, monitor: PathBuf) -> Result<Self, Error> {
        let seed = monitor.canonicalize().ok().and_then(|file| Some(file.parent()?.parent()?.join(SEED)));
        Ok(Self {
            home: Home::new(&thawbox_store::home_folder()?),
            cache: Cache::new(thawbox_store::cache_folder()?),
            seed: seed.filter(|folder| folder.is_dir()),
            progress: Arc::new(|_| {}),
            program,
            monitor,
        })
    }

    /// With another home folder.
    pub fn with_home(self, folder: &Path) -> Result<Self, Error> {
        Ok(Self { home: Home::new(&std::path::absolute(folder).io_context("locate", folder)?), ..self })
    }

    /// With another [`Self::progress`].
    pub fn with_progress(self, report: impl Fn(&str) + Send + Sync + 'static) -> Self {
        Self { progress: Arc::new(report), ..self }
    }

    /// Checks `config`, also against this machine, and fills in its defaults.
    pub fn resolve(&self, config: &Config) -> Result<SandboxSpec, Error> {
        let spec = SandboxSpec::resolve(config, |wanted| self.choose_accel(wanted))?;
        if !spec.machine.volumes.is_empty() && config.allow_sensitive != Some(true) {
            self.sensitive_paths().check(&spec.machine.volumes)?;
        }
        Ok(spec)
    }

    pub(crate) fn sensitive_paths(&self) -> SensitivePaths {
        SensitivePaths::new([self.home.path(), self.cache.folder()])
    }

    /// The cache, for the kernels and the default image, which a package holds.
    pub fn seeded_cache(&self) -> Cache {
        self.cache.clone().with_seed(self.seed.clone())
    }

    /// The sandboxes' folders.
    pub fn sandboxes(&self) -> SandboxDirs {
        SandboxDirs::new(&self.home)
    }

    /// The saved snapshots.
    pub fn snapshots(&self) -> SnapshotStore {
        SnapshotStore::new(&self.home)
    }

    /// The imported images.
    pub fn images(&self) -> ImageStore {
        ImageStore::new(&self.home)
    }

    /// The cluster's files, if the home folder is that of a cluster's server.
    pub fn cluster_store(&self) -> Option<ClusterStore> {
        ClusterStore::of(&self.home, &self.cache)
    }

    /// Opens the files of a snapshot that a record in the home folder names. Hold a [`thawbox_state::GcGuard`].
    pub async fn open_snapshot(&self, manifest: Manifest) -> Result<Snapshot, Error> {
        match self.cluster_store() {
            Some(store) => spawn_blocking(move || store.open(manifest)).await,
            None => Ok(Snapshot::open(manifest, &self.home.blobs())?),
        }
    }

    /// The garbage collector.
    pub fn gc(&self) -> GarbageCollector {
        GarbageCollector::new(&self.home)
    }

    /// Collects garbage if there may be any: at once in a small home folder, and otherwise in a process of its own.
    /// So it takes the same short time however much is stored.
    pub fn collect_garbage_soon(&self) {
        let gc = self.gc();
        let collected = match (gc.is_due(), gc.is_quick()) {
            (true, true) => gc.collect_unless_busy(),
            (true, false) => self.spawn_collector(),
            (false, true) => return gc.prune_audit_logs(),
            (false, false) => return,
        };
        if let Err(error) = collected {
            tracing::warn!(%error, "cannot collect garbage");
        }
    }

    /// A collector holds a lock, as its stdin, until it begins. While one does, it will find this garbage too.
    fn spawn_collector(&self) -> Result<(), Error> {
        let path = self.home.path().join("collector.lock");
        let lock = File::create(&path).io_context("create", &path)?;
        if lock.try_lock().is_ok() {
            let mut collector =
                self.command(COLLECT_GARBAGE).stdin(lock).spawn().io_context("run", &self.program)?;
            std::thread::spawn(move || collector.wait());
        }
        Ok(())
    }

    /// `thawbox` with one of its internal subcommands. It gets none of the caller's secrets.
    pub fn command(&self, subcommand: &str) -> Command {
        let is_inherited = |name: &str| {
            INHERITED_VARIABLES.contains(&name)
                || name.starts_with("XDG_")
                || name.to_uppercase().ends_with("_PROXY")
        };
        let mut command = Command::new(&self.program);
        command.arg0(PROGRAM).arg(subcommand).current_dir("/").stdout(Stdio::null()).stderr(Stdio::null());
        command.env_clear().envs(env::vars_os().filter(|(name, _)| name.to_str().is_some_and(is_inherited)));
        command.envs(thawbox_s3::inherited_variables());
        command.env("THAWBOX_HOME", self.home.path());
        command
    }
}
