//! What kind of sandbox to start.

mod alerts;
mod audit;
mod file;
mod limits;
mod network;
mod s3;
mod syntax;
mod units;
mod volume;

use std::collections::BTreeMap;
use std::ops::RangeInclusive;
use std::path::PathBuf;
use std::time::Duration;

pub use alerts::Alerts;
pub(crate) use alerts::Thresholds;
pub use audit::Audit;
pub use limits::Limits;
pub use network::{Allow, Egress, Narrow, Network, Port, Secret};
pub use s3::{S3, S3Mount};
pub(crate) use s3::{is_bucket, is_folder};
use serde::{Deserialize, Serialize};
use syntax::{maps_or_flags, or_empty};
use thawbox_snapshot::{BLOCK_PAGES, PAGE, Shape};
pub use units::{Lease, OrNone, Percent, Size, Time};
pub use volume::Volume;

use crate::{Error, Jail, MemoryBackend};

pub(crate) const DEFAULT_IMAGE: &str = "default";
const DEFAULT_SHAPE: Shape = Shape { cpus: 1, memory: 2 << 30, disk: 10 << 30 };
const DEFAULT_LEASE: Duration = Duration::from_secs(600);
const CPUS: RangeInclusive<u32> = 1..=32;
const MEMORY: RangeInclusive<u64> = 64 << 20..=64 << 30;
const MAX_NAME: usize = 64;

/// A sandbox's settings. Each has the name of its key in a config file, and `None` stands for its default.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
#[non_exhaustive]
pub struct Config {
    /// Serves wherever the sandbox's id does.
    pub name: Option<String>,
    /// Whose it is, among the tenants of a server. Only the same can start from its snapshots.
    pub tenant: Option<String>,
    /// Variables for all its commands. Its snapshots keep them, unless they are published.
    #[serde(deserialize_with = "or_empty")]
    pub env: BTreeMap<String, String>,
    /// The image to start from: a stored one, or a registry reference to pull.
    pub image: Option<String>,
    /// A saved snapshot or its `s3://` URL to start from, which decides the image, the size and the kernel.
    pub from: Option<String>,
    /// The number of vCPUs.
    pub cpus: Option<u32>,
    /// The size of memory. Only the pages that are touched cost anything.
    pub memory: Option<Size>,
    /// The size of the writable disk.
    pub disk: Option<Size>,
    /// How long the sandbox lives if it is not used.
    pub lease: Option<Lease>,
    /// How long it lives after each use, at least.
    pub lease_extend: Option<Time>,
    /// What happens when the lease runs out.
    pub on_expiry: Option<OnExpiry>,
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
    /// What is kept of its doings.
    #[serde(deserialize_with = "or_empty")]
    pub audit: Audit,
    /// What its operator wants to hear of.
    #[serde(deserialize_with = "or_empty")]
    pub alerts: Alerts,
    /// Whether a volume may expose the system's folders, the home folder, its keys or thawbox's own files.
    /// A config file cannot set it.
    pub allow_sensitive: Option<bool>,
    /// Whether commands may gain privileges through sudo and other setuid programs.
    pub sudo: Option<bool>,
    /// Whether to boot the kernel, instead of restoring a template.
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
            env: fallback.env.into_iter().chain(self.env).collect(),
            serve: self.serve,
            image: self.image.or(fallback.image),
            from: self.from.or(fallback.from),
            cpus: self.cpus.or(fallback.cpus),
            memory: self.memory.or(fallback.memory),
            disk: self.disk.or(fallback.disk),
            lease: self.lease.or(fallback.lease),
            lease_extend: self.lease_extend.or(fallback.lease_extend),
            on_expiry: self.on_expiry.or(fallback.on_expiry),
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

    /// What a snapshot passes on to the sandboxes that start from it.
    pub(crate) fn heritage(&self) -> Self {
        Self { sudo: self.sudo, env: self.env.clone(), ..Self::default() }
    }

    /// Makes the volumes and S3 mounts read-only through which the guest could change anything outside.
    #[doc(hidden)]
    pub fn forbid_writes(&mut self) {
        for volume in self.volumes.iter_mut().filter(|volume| volume.is_writable()) {
            (volume.read_only, volume.quota) = (true, None);
        }
        self.s3.mounts.iter_mut().for_each(|mount| mount.read_only = true);
    }

    /// A copy that is known to be valid, and means the same in any working folder.
    pub(crate) fn checked(&self) -> Result<Self, Error> {
        self.tenant.as_deref().map_or(Ok(()), |tenant| check_name("tenant", tenant))?;
        self.env.iter().try_for_each(|(name, value)| check_variable(name, value))?;
        self.name.as_deref().map_or(Ok(()), |name| check_name("sandbox", name))?;
        if self.name.as_deref().is_some_and(crate::state::is_id) {
            return Err(Error::Invalid(
                "a sandbox's name must not look like an id: 12 hexadecimal digits".into(),
            ));
        }
        if let Some(cpus) = self.cpus.filter(|cpus| !CPUS.contains(cpus)) {
            return Err(Error::Invalid(format!(
                "cpus must be from {} to {}, not {cpus}",
                CPUS.start(),
                CPUS.end()
            )));
        }
        check_size("memory", self.memory, MEMORY)?;
        check_size("disk", self.disk, thawbox_rootfs::DISK_BYTES)?;
        if self.lease == Some(Lease(Some(Duration::ZERO))) {
            return Err(Error::Invalid("a lease of 0 would end at once; for no limit, use `none`".into()));
        }
        if self.cold == Some(true) && self.memory_backend.is_some() {
            return Err(Error::Invalid("a cold start restores nothing, so it has no memory backend".into()));
        }
        if self.share_pages == Some(false) && self.memory_backend == Some(MemoryBackend::File) {
            return Err(Error::Invalid(
                "the file backend always shares pages; share_pages: false needs uffd".into(),
            ));
        }
        self.limits.check(self.shape().cpus)?;
        self.audit.check()?;
        self.alerts.check()?;
        let kernel = self.kernel.as_deref().map(file::locate).transpose()?;
        let volumes = Volume::check_all(&self.volumes)?;
        Ok(Self {
            kernel,
            network: self.network.checked(&self.secrets)?,
            s3: self.s3.checked(&volumes)?,
            volumes,
            console: self.console.as_deref().map(file::locate).transpose()?,
            ..self.clone()
        })
    }

    pub(crate) fn of_shape(Shape { cpus, memory, disk }: Shape) -> Self {
        Self {
            cpus: Some(cpus.into()),
            memory: Some(Size(memory)),
            disk: Some(Size(disk)),
            ..Self::default()
        }
    }

    /// The vCPUs, and the bytes of memory and of disk, that an image is started with.
    #[doc(hidden)]
    pub fn size(&self) -> (u32, u64, u64) {
        let Shape { cpus, memory, disk } = self.shape();
        (cpus.into(), memory, disk)
    }

    /// The size to boot with.
    pub(crate) fn shape(&self) -> Shape {
        self.shape_or(DEFAULT_SHAPE)
    }

    fn shape_or(&self, default: Shape) -> Shape {
        let (page, block) = (PAGE as u64, BLOCK_PAGES * PAGE as u64);
        Shape {
            cpus: self.cpus.map_or(default.cpus, |cpus| cpus as u8),
            memory: self.memory.map_or(default.memory, |size| size.0.next_multiple_of(block)),
            disk: self.disk.map_or(default.disk, |size| size.0.next_multiple_of(page)),
        }
    }

    /// Fails if a setting asks for something that a snapshot of this `shape` and `image` has decided otherwise.
    pub(crate) fn check_against(&self, shape: Shape, image: &str) -> Result<(), Error> {
        self.limits.check(shape.cpus)?;
        let wanted = self.shape_or(shape);
        let conflicts = [
            ("cpus", wanted.cpus != shape.cpus),
            ("memory", wanted.memory != shape.memory),
            ("disk", wanted.disk != shape.disk),
            ("image", self.image.as_ref().is_some_and(|wanted| wanted != image)),
            ("cold", self.cold == Some(true)),
            ("kernel", self.kernel.is_some()),
            ("kernel_args", self.kernel_args.is_some()),
        ];
        conflicts.into_iter().find(|(_, conflicts)| *conflicts).map_or(Ok(()), |(key, _)| {
            Err(Error::Invalid(format!(
                "{key} cannot be changed when starting from a snapshot, which has its own kernel, the image \
                 {image:?}, cpus {}, memory {} and disk {}",
                shape.cpus,
                Size(shape.memory),
                Size(shape.disk),
            )))
        })
    }

    /// How long the lease lasts at first, unless it never ends, and how long after each use.
    pub(crate) fn lease_terms(&self) -> (Option<Duration>, Duration) {
        let first = self.lease.map_or(Some(DEFAULT_LEASE), |lease| lease.0);
        (first, self.lease_extend.map_or(DEFAULT_LEASE.min(first.unwrap_or(DEFAULT_LEASE)), |time| time.0))
    }
}

fn check_size(key: &str, size: Option<Size>, range: RangeInclusive<u64>) -> Result<(), Error> {
    size.filter(|size| !range.contains(&size.0)).map_or(Ok(()), |size| {
        let (least, most) = (Size(*range.start()), Size(*range.end()));
        Err(Error::Invalid(format!("{key} must be from {least} to {most}, not {size}")))
    })
}

fn check_variable(name: &str, value: &str) -> Result<(), Error> {
    if name.is_empty() || name.contains(['=', '\0']) || value.contains('\0') {
        let problem = "it needs a name without `=`, and can hold no NUL";
        return Err(Error::Invalid(format!("the variable {name:?} cannot be set: {problem}")));
    }
    Ok(())
}

/// Names become file names, and appear in listings.
pub(crate) fn check_name(what: &str, name: &str) -> Result<(), Error> {
    let is_plain = name.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"_.-".contains(&byte));
    if is_plain && name.starts_with(char::is_alphanumeric) && name.len() <= MAX_NAME {
        return Ok(());
    }
    Err(Error::Invalid(format!(
        "{name:?} cannot name a {what}: use up to {MAX_NAME} ASCII letters, digits, '_', '.' and '-', \
         with a letter or digit first"
    )))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_name_cannot_be_a_path_a_flag_or_an_id() {
        let named = |name: &str| Config { name: Some(name.into()), ..Config::default() }.checked();
        named("Build_7.x-1").unwrap();
        for name in ["", "..", "a/b", "-rf", "a:b", "é", "a\n", "0123456789ab", &"x".repeat(65)] {
            assert!(named(name).is_err(), "{name:?}");
        }
    }

    #[test]
    fn a_use_never_extends_a_lease_by_more_than_its_length_unless_that_is_asked_for() {
        let terms = |lease: &str, extend: Option<&str>| {
            let (lease, lease_extend) =
                (Some(lease.parse().unwrap()), extend.map(|time| time.parse().unwrap()));
            let (first, extend) = Config { lease, lease_extend, ..Config::default() }.lease_terms();
            (first.map(|time| time.as_secs()), extend.as_secs())
        };
        assert_eq!(terms("5s", None), (Some(5), 5));
        assert_eq!(terms("1h", None), (Some(3600), 600));
        assert_eq!(terms("5s", Some("1m")), (Some(5), 60));
        assert_eq!(terms("none", None).0, None);
    }

    #[test]
    fn a_snapshot_accepts_settings_that_agree_with_it() {
        let shape = Shape { cpus: 2, memory: 102 << 20, disk: 1 << 30 };
        let config = Config { memory: Some(Size(101 << 20)), ..Config::default() };
        config.check_against(shape, DEFAULT_IMAGE).unwrap();
        let error = Config { cpus: Some(1), ..config }.check_against(shape, DEFAULT_IMAGE).unwrap_err();
        assert!(error.to_string().starts_with("cpus cannot be changed"), "{error}");
    }

    #[test]
    fn the_least_number_of_tasks_follows_a_snapshots_vcpus() {
        let config = Config { limits: Limits { tasks: Some(8), ..Limits::default() }, ..Config::default() };
        config.check_against(DEFAULT_SHAPE, DEFAULT_IMAGE).unwrap();
        let error = config.check_against(Shape { cpus: 4, ..DEFAULT_SHAPE }, DEFAULT_IMAGE).unwrap_err();
        assert!(error.to_string().starts_with("limits.tasks must be from 11"), "{error}");
    }
}
