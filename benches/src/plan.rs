//! What to measure.

use std::path::PathBuf;

use serde::{Deserialize, Serialize};
use thawbox_api::config::is_snapshot_url;
use thawbox_sandbox::{Config, S3, Size, Time};

use crate::Error;

/// Base snapshots have working sets for the first two, and none for the third.
const USUAL_COMMANDS: [&[&str]; 3] = [ECHO, &["python3", "-c", "print('ready')"], UNREHEARSED];
pub(crate) const ECHO: &[&str] = &["echo", "ready"];
pub(crate) const UNREHEARSED: &[&str] = &["git", "--version"];

/// What to measure.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Plan {
    /// The kind of sandbox.
    pub config: Config,
    /// A saved snapshot, in the place of the built-in workload. It is only read.
    pub from: Option<String>,
    /// The scenarios to run.
    pub scenarios: Vec<Scenario>,
    /// How many rounds count, after those that warm up.
    pub runs: usize,
    /// How many sandboxes start at once in [`Scenario::Concurrent`].
    pub concurrency: usize,
    /// The most sandboxes that run at once in [`Scenario::Memory`].
    pub idle: usize,
    /// How many paused sandboxes, and as many snapshots, the larger home folder has in [`Scenario::Stored`].
    pub stored: usize,
    /// How many small files [`Scenario::Shares`] creates and reads.
    pub small_files: usize,
    /// How much the built-in workload holds.
    pub heap: Size,
    /// How much the larger sandbox holds in [`Scenario::Resave`].
    pub resident: Size,
    /// How many copies the larger fork makes in [`Scenario::Fork`].
    pub forks: usize,
    /// A command to time instead of the usual ones, unless it is empty. With [`Self::from`], it is the request.
    pub command: Vec<String>,
    /// Firecracker's program, to compare with.
    pub firecracker: Option<PathBuf>,
    /// A kernel with Firecracker's recommended config, for it to boot in [`Scenario::Cold`].
    pub firecracker_kernel: Option<PathBuf>,
    /// How long Firecracker's guest idles before its snapshot.
    pub firecracker_age: Time,
    /// What to compare with in [`Scenario::Shares`].
    pub qemu: Option<QemuPrograms>,
    /// rclone's program, to compare with in [`Scenario::S3`].
    pub rclone: Option<PathBuf>,
}

/// The programs that share a folder with a guest in the usual way.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct QemuPrograms {
    /// An absolute path, or a name in `PATH`.
    pub qemu: PathBuf,
    /// An absolute path.
    pub virtiofsd: PathBuf,
}

/// One kind of measurement.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Scenario {
    /// A start from the built-in workload's snapshot, beside Firecracker's.
    Workload,
    /// A start from a saved snapshot, beside a default start and a request in a running sandbox.
    Snapshot,
    /// A fork of a sandbox that has started from that snapshot, to a command's first output in each copy.
    Fork,
    /// The same for a resume.
    Resume,
    /// The host's memory for each further sandbox that has started from that snapshot.
    Copies,
    /// A save of 1 MiB of changes, with little and with much memory in use.
    Resave,
    /// A restore through userfaultfd, to the command's first output.
    Warm,
    /// The same, from a mapped file.
    File,
    /// A boot, to the command's first output.
    Cold,
    /// A restore after the snapshot and the image have left the host's memory.
    Uncached,
    /// Many restores at once.
    Concurrent,
    /// Restores with 256 MiB and with 4 GiB of memory.
    Size,
    /// A request to a server with a pool, to the command's first output.
    Pool,
    /// A command's round trip in a running sandbox.
    Exec,
    /// A file's way in and out.
    Stream,
    /// A save after 32 MiB have been dirtied.
    Save,
    /// A removal, until the monitor is gone.
    Teardown,
    /// The host's memory for each idle sandbox.
    Memory,
    /// Operations on one sandbox while few and many are stored, and the tail of an audit log.
    Stored,
    /// Large and small files, written and read in a shared folder.
    Shares,
    /// The same on an S3 mount, and a listing.
    S3,
    /// Throughput and connection latency to a server on loopback.
    Network,
    /// The monitor's own share of a restore, on this machine's `/dev/kvm`.
    Native,
}

impl Scenario {
    /// Every scenario.
    pub const ALL: [Self; 23] = [
        Self::Workload,
        Self::Snapshot,
        Self::Fork,
        Self::Resume,
        Self::Copies,
        Self::Resave,
        Self::Warm,
        Self::File,
        Self::Cold,
        Self::Uncached,
        Self::Concurrent,
        Self::Size,
        Self::Pool,
        Self::Exec,
        Self::Stream,
        Self::Save,
        Self::Teardown,
        Self::Memory,
        Self::Stored,
        Self::Shares,
        Self::S3,
        Self::Network,
        Self::Native,
    ];

    /// Those that can start from a snapshot of the user's.
    pub const FROM_SNAPSHOT: [Self; 4] = [Self::Snapshot, Self::Fork, Self::Resume, Self::Copies];

    /// Those in which Firecracker restores a guest that has only booted.
    pub(crate) const RESTORED_BY_FIRECRACKER: [Self; 7] =
        [Self::Warm, Self::File, Self::Uncached, Self::Concurrent, Self::Stream, Self::Save, Self::Teardown];

    /// Those in which Firecracker also runs with huge pages.
    pub(crate) const WITH_HUGE_PAGES: [Self; 6] =
        [Self::Workload, Self::Warm, Self::File, Self::Cold, Self::Uncached, Self::Stream];

    pub(crate) fn name(self) -> String {
        format!("{self:?}").to_lowercase()
    }

    /// Whether it moves into the emulated host, if the monitors run there.
    pub(crate) fn runs_beside_monitors(self) -> bool {
        let others = [Self::Resave, Self::Pool, Self::Stored, Self::S3, Self::Network, Self::Native];
        !Self::FROM_SNAPSHOT.contains(&self) && !others.contains(&self)
    }
}

impl Plan {
    pub(crate) fn check(&self) -> Result<(), Error> {
        let Config { name, cold, memory_backend, console, .. } = &self.config;
        let refused = [
            (name.is_some(), "name"),
            (self.from.as_deref().is_some_and(is_snapshot_url), "URL for --from; pull the snapshot first"),
            (
                self.from.is_some()
                    && !self.scenarios.iter().all(|one| Scenario::FROM_SNAPSHOT.contains(one)),
                "--from, except in the scenarios snapshot, fork, resume and copies",
            ),
            (console.is_some(), "console"),
            (*cold == Some(true), "--cold; use --scenario cold"),
            (memory_backend.is_some(), "memory backend; use --scenario warm or file"),
        ];
        match refused.into_iter().find(|(is_set, _)| *is_set) {
            Some((_, setting)) => Err(Error::Setting(setting)),
            None => Ok(()),
        }
    }

    pub(crate) fn wants(&self, scenario: Scenario) -> bool {
        self.scenarios.contains(&scenario)
    }

    pub(crate) fn wants_any(&self, scenarios: &[Scenario]) -> bool {
        scenarios.iter().any(|scenario| self.wants(*scenario))
    }

    /// The settings without S3 mounts, secrets and forwarded ports.
    pub(crate) fn local_config(&self) -> Config {
        let mut config = self.config.clone();
        config.s3 = S3::default();
        config.secrets.clear();
        config.network.ports.clear();
        config
    }

    /// The commands that starts are timed with. Scenarios that need only one take the first.
    pub(crate) fn commands(&self) -> Vec<Vec<String>> {
        if self.command.is_empty() { USUAL_COMMANDS.map(owned).into() } else { vec![self.command.clone()] }
    }
}

pub(crate) fn owned(argv: &[&str]) -> Vec<String> {
    argv.iter().map(|argument| (*argument).to_owned()).collect()
}
