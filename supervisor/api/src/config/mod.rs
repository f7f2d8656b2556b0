//! What kind of sandbox to start.

mod alerts;
mod audit;
mod check;
pub mod file;
mod limits;
pub mod network;
pub mod s3;
mod size;
mod syntax;
mod units;
pub mod volume;
pub mod worktree;

use std::collections::BTreeMap;
use std::path::PathBuf;

pub use alerts::{Alerts, Thresholds};
pub use audit::Audit;
use check::check_size;
pub use check::{check_name, check_vm_size};
pub use limits::Limits;
pub use network::{Allow, Egress, Narrow, Network, Port, Secret};
pub use s3::{S3, S3Mount};
use serde::{Deserialize, Serialize};
pub use size::{for_snapshot, vm_size};
use syntax::maps_or_flags;
pub use syntax::or_empty;
pub use thawbox_protocol::monitor::jail::Jail;
pub use thawbox_protocol::monitor::{CpuBaseline, MemoryBackend};
pub use units::{OrNone, Percent, Size, Time};
pub use volume::Volume;

/// The name of the image that thawbox builds itself.
pub const DEFAULT_IMAGE: &str = "default";
/// How the URL of a snapshot in S3 begins.
pub const SNAPSHOT_SCHEME: &str = "s3://";

/// A sandbox's settings. Each has the name of its key in a config file, and `None` stands for its default.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
#[non_exhaustive]
pub struct Config {
    /// Serves wherever the sandbox's id does.
    pub name: Option<String>,
    /// Whose it is, among the tenants of a server. Only the same can start from its snapshots.
    pub tenant: Option<String>,
    /// Labels of your own, which listings show and filter by. Its forks keep them.
    #[serde(deserialize_with = "or_empty", skip_serializing_if = "BTreeMap::is_empty")]
    pub metadata: BTreeMap<String, String>,
    /// Variables for all its commands. Its snapshots keep them, unless they are published.
    #[serde(deserialize_with = "or_empty")]
    pub env: BTreeMap<String, String>,
    /// The image to start from: a stored one, or a registry reference to pull.
    pub image: Option<String>,
    /// A saved snapshot or its `s3://` URL to start from, which decides the image, the size and the kernel.
    pub from: Option<String>,
    /// The number of vCPUs.
    pub cpus: Option<u32>,
    /// The CPU features that a guest gets when it boots, so that its snapshots open on older hosts.
    pub cpu_baseline: Option<CpuBaseline>,
    /// The size of memory. Only the pages that are touched cost anything.
    pub memory: Option<Size>,
    /// The size of the writable disk.
    pub disk: Option<Size>,
    /// How long the sandbox lives if it is not used. With `none` it is for ever.
    pub lease: Option<OrNone<Time>>,
    /// How long it lives after each use, at least.
    pub lease_extend: Option<Time>,
    /// What happens when the lease runs out.
    pub on_expiry: Option<OnExpiry>,
    /// Whether the pause at the end of a lease keeps the memory. If not, the resume is a boot from the disk.
    pub pause_memory: Option<bool>,
    /// The host's folders and files that the guest gets.
    #[serde(deserialize_with = "maps_or_flags")]
    pub volumes: Vec<Volume>,
    /// What the guest may reach, and how it can be reached.
    #[serde(deserialize_with = "or_empty")]
    pub network: Network,
    /// Variables of this process that the guest may send to certain hosts, without seeing them.
    #[serde(deserialize_with = "maps_or_flags")]
    pub secrets: Vec<Secret>,
    /// The S3 store, and the prefixes of it that the guest gets.
    #[serde(deserialize_with = "or_empty")]
    pub s3: S3,
    /// How firmly the monitor is confined. A config file cannot turn it off.
    pub jail: Option<Jail>,
    /// What the monitor may take of the host.
    #[serde(deserialize_with = "or_empty")]
    pub limits: Limits,
    /// Whether the guest shares with other guests the pages of its image and its snapshot that it only reads.
    pub share_pages: Option<bool>,
    /// What its audit log keeps.
    #[serde(deserialize_with = "or_empty")]
    pub audit: Audit,
    /// When alerts are raised, and where they are posted.
    #[serde(deserialize_with = "or_empty")]
    pub alerts: Alerts,
    /// Whether a volume may expose the system's folders, the home folder, its keys or thawbox's own files.
    /// A config file cannot set it.
    pub allow_sensitive: Option<bool>,
    /// Whether commands may gain privileges through sudo and other setuid programs.
    pub sudo: Option<bool>,
    /// Whether to boot the kernel, instead of restoring a base snapshot.
    pub cold: Option<bool>,
    /// An uncompressed ELF kernel to use instead of thawbox's own.
    pub kernel: Option<PathBuf>,
    /// More arguments for the kernel.
    pub kernel_args: Option<String>,
    /// A file to write the serial console to.
    pub console: Option<PathBuf>,
    /// How a restored guest's memory arrives. The default is userfaultfd where that is permitted.
    pub memory_backend: Option<MemoryBackend>,
    /// What runs the VM.
    pub accel: Option<Accel>,
    /// How long a boot may take.
    pub boot_timeout: Option<Time>,
    /// A file may hold a server's settings too.
    #[serde(skip_serializing)]
    pub(crate) serve: file::Unread,
}

/// What happens to a sandbox whose lease runs out.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
#[non_exhaustive]
pub enum OnExpiry {
    /// It is gone.
    Remove,
    /// It is stored, and can be resumed.
    Pause,
}

/// What runs a VM.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
#[non_exhaustive]
pub enum Accel {
    /// `Kvm` where that is usable, and otherwise `Emulated`.
    Auto,
    /// This machine's hardware virtualization.
    Kvm,
    /// The emulated host, which is slow and makes no promise of security.
    Emulated,
}

impl Config {
    /// These settings, with those of `fallback` in the place of each `None`. Its volumes are added, except
    /// where these have one with the same target.
    pub fn or(self, mut fallback: Self) -> Self {
        fallback.volumes.retain(|theirs| self.volumes.iter().all(|ours| ours.target != theirs.target));
        Self {
            volumes: [fallback.volumes, self.volumes].concat(),
            network: self.network.or(fallback.network),
            secrets: [fallback.secrets, self.secrets].concat(),
            s3: self.s3.or(fallback.s3),
            jail: self.jail.or(fallback.jail),
            limits: self.limits.or(fallback.limits),
            share_pages: self.share_pages.or(fallback.share_pages),
            audit: self.audit.or(fallback.audit),
            alerts: self.alerts.or(fallback.alerts),
            allow_sensitive: self.allow_sensitive.or(fallback.allow_sensitive),
            name: self.name.or(fallback.name),
            tenant: self.tenant.or(fallback.tenant),
            metadata: fallback.metadata.into_iter().chain(self.metadata).collect(),
            env: fallback.env.into_iter().chain(self.env).collect(),
            serve: self.serve,
            image: self.image.or(fallback.image),
            from: self.from.or(fallback.from),
            cpus: self.cpus.or(fallback.cpus),
            cpu_baseline: self.cpu_baseline.or(fallback.cpu_baseline),
            memory: self.memory.or(fallback.memory),
            disk: self.disk.or(fallback.disk),
            lease: self.lease.or(fallback.lease),
            lease_extend: self.lease_extend.or(fallback.lease_extend),
            on_expiry: self.on_expiry.or(fallback.on_expiry),
            pause_memory: self.pause_memory.or(fallback.pause_memory),
            sudo: self.sudo.or(fallback.sudo),
            cold: self.cold.or(fallback.cold),
            kernel: self.kernel.or(fallback.kernel),
            kernel_args: self.kernel_args.or(fallback.kernel_args),
            console: self.console.or(fallback.console),
            memory_backend: self.memory_backend.or(fallback.memory_backend),
            accel: self.accel.or(fallback.accel),
            boot_timeout: self.boot_timeout.or(fallback.boot_timeout),
        }
    }
}

/// What a snapshot passes on to the sandboxes that start from it.
pub fn inherited(config: &Config) -> Config {
    Config { sudo: config.sudo, env: config.env.clone(), ..Config::default() }
}

/// Makes the volumes and S3 mounts read-only through which the guest could change anything outside.
pub fn forbid_writes(config: &mut Config) {
    for volume in config.volumes.iter_mut().filter(|volume| volume.is_writable()) {
        volume.read_only = true;
        volume.quota = None;
    }
    for mount in &mut config.s3.mounts {
        mount.read_only = true;
    }
}

/// Whether a value of `from` is a URL, and not the name of a saved snapshot.
pub fn is_snapshot_url(from: &str) -> bool {
    from.starts_with(SNAPSHOT_SCHEME)
}
