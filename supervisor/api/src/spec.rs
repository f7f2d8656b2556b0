//! Settings that have been checked, with their defaults filled in.

use std::path::PathBuf;
use std::time::Duration;

use serde::{Deserialize, Deserializer, Serialize, Serializer, de, ser};
use thawbox_protocol::monitor::jail::{Isolation, Jail};
use thawbox_protocol::monitor::{CpuBaseline, MemoryBackend};
use thawbox_snapshot::VmSize;
use ureq::http::Uri;

use crate::Error;
use crate::config::{Accel, Config, DEFAULT_IMAGE, OnExpiry, Thresholds, Volume, vm_size};

/// All of a sandbox's settings. A start passes this down, and nothing below checks it or applies a default.
#[derive(Clone)]
pub struct SandboxSpec {
    /// What is fixed once its monitor runs.
    pub machine: MachineSpec,
    /// How long it lives.
    pub lease: LeaseSpec,
    /// What its audit log keeps.
    pub audit: AuditSpec,
    /// When alerts are raised.
    pub alerts: Thresholds,
    /// Where they are posted.
    pub webhook: Option<Uri>,
    config: Config,
}

/// The settings that are fixed once a monitor runs. A pooled VM can serve any sandbox whose `MachineSpec` equals its own.
#[derive(Clone, Debug, PartialEq)]
pub struct MachineSpec {
    /// Whose it is. Its pages are shared only with the same tenant's VMs.
    pub tenant: Option<String>,
    /// Its vCPUs, memory and disk.
    pub size: VmSize,
    /// The CPU features that it gets, if it boots.
    pub cpu_baseline: CpuBaseline,
    /// The name of its image.
    pub image: String,
    /// With absolute sources.
    pub volumes: Vec<Volume>,
    /// How firmly the monitor is confined.
    pub jail: Jail,
    /// The monitor's cgroup limits, and whether it shares pages.
    pub isolation: Isolation,
    /// Whether commands may gain privileges.
    pub sudo: bool,
    /// Whether the kernel is booted, in the place of a restore.
    pub cold: bool,
    /// A kernel of the user's own.
    pub kernel: Option<PathBuf>,
    /// More arguments for the kernel.
    pub kernel_args: Option<String>,
    /// The file for the serial console.
    pub console: Option<PathBuf>,
    /// `None` leaves the choice to the monitor.
    pub memory_backend: Option<MemoryBackend>,
    /// Never [`Accel::Auto`].
    pub accel: Accel,
    /// How long a boot may take.
    pub boot_timeout: Duration,
}

/// How long a sandbox lives.
#[derive(Clone, Copy)]
pub struct LeaseSpec {
    /// From its start, unless that is for ever.
    pub initial: Option<Duration>,
    /// After each use, at least.
    pub extension: Duration,
    /// What happens then.
    pub on_expiry: OnExpiry,
}

/// What an audit log keeps.
#[derive(Clone, Copy)]
pub struct AuditSpec {
    /// How long it outlives its sandbox, unless that is for ever.
    pub retention: Option<Duration>,
    /// The bytes from which the sandbox takes no new work.
    pub max_size: u64,
    /// The bytes of each stream of a command.
    pub output: u64,
}

const DEFAULT_LEASE: Duration = Duration::from_secs(600);
const DEFAULT_RETENTION: Duration = Duration::from_secs(30 * 24 * 3600);
const BOOT_TIMEOUT: Duration = Duration::from_secs(30);
const EMULATED_BOOT_TIMEOUT: Duration = Duration::from_secs(300);

impl SandboxSpec {
    /// Checks what a user has asked for. `choose_accel` decides between KVM and emulation.
    pub fn resolve(
        config: &Config,
        choose_accel: impl FnOnce(Accel) -> Result<Accel, Error>,
    ) -> Result<Self, Error> {
        let mut config = config.checked()?;
        config.accel = Some(choose_accel(config.accel.unwrap_or(Accel::Auto))?);
        let size = vm_size(&config);
        Self::from_stored(config, size)
    }

    /// For a fork or a resumed sandbox of this `size`. `config` was checked when the sandbox was created, and is
    /// not checked again, since a volume's source may have gone.
    pub fn from_stored(config: Config, size: VmSize) -> Result<Self, Error> {
        let accel = config.accel.unwrap_or(Accel::Kvm);
        let boot_timeout = if accel == Accel::Emulated { EMULATED_BOOT_TIMEOUT } else { BOOT_TIMEOUT };
        let machine = MachineSpec {
            tenant: config.tenant.clone(),
            size,
            cpu_baseline: config.cpu_baseline.unwrap_or_default(),
            image: config.image.clone().unwrap_or(DEFAULT_IMAGE.into()),
            volumes: config.volumes.clone(),
            jail: config.jail.unwrap_or_default(),
            isolation: Isolation {
                private_pages: config.share_pages == Some(false),
                ..config.limits.isolation()
            },
            sudo: config.sudo.unwrap_or(true),
            cold: config.cold.unwrap_or(false),
            kernel: config.kernel.clone(),
            kernel_args: config.kernel_args.clone(),
            console: config.console.clone(),
            memory_backend: config.memory_backend,
            accel,
            boot_timeout: config.boot_timeout.map_or(boot_timeout, |time| time.0),
        };
        let initial = config.lease.map_or(Some(DEFAULT_LEASE), |lease| Some(lease.0?.0));
        let usual_extension = DEFAULT_LEASE.min(initial.unwrap_or(DEFAULT_LEASE));
        let lease = LeaseSpec {
            initial,
            extension: config.lease_extend.map_or(usual_extension, |time| time.0),
            on_expiry: config.on_expiry.unwrap_or(OnExpiry::Remove),
        };
        let audit = AuditSpec {
            retention: config.audit.retention.map_or(Some(DEFAULT_RETENTION), |time| Some(time.0?.0)),
            max_size: config.audit.max_size.map_or(1 << 30, |size| size.0),
            output: config.audit.output.map_or(4 << 10, |size| size.0),
        };
        Ok(Self {
            machine,
            lease,
            audit,
            alerts: config.alerts.thresholds(),
            webhook: config.alerts.webhook()?,
            config,
        })
    }

    /// For a start from a snapshot of this `size` and `image`, which passes on the settings `inherited`. Fails if a
    /// setting asks for something that the snapshot has decided otherwise.
    pub fn inherit(self, inherited: &Config, size: VmSize, image: &str) -> Result<Self, Error> {
        self.config.check_against(size, image)?;
        Self::from_stored(self.config.or(inherited.clone()), size)
    }

    /// The same machine from the same image or snapshot, with nothing that is particular to a sandbox.
    pub fn machine_only(&self) -> Result<Self, Error> {
        let all = self.config.clone();
        let config = Config {
            tenant: all.tenant,
            from: all.from,
            cpu_baseline: all.cpu_baseline,
            image: all.image,
            volumes: all.volumes,
            jail: all.jail,
            limits: all.limits,
            share_pages: all.share_pages,
            sudo: all.sudo,
            cold: all.cold,
            kernel: all.kernel,
            kernel_args: all.kernel_args,
            console: all.console,
            memory_backend: all.memory_backend,
            accel: all.accel,
            boot_timeout: all.boot_timeout,
            ..Config::default()
        };
        let spec = Self::from_stored(config, self.machine.size)?;
        assert_eq!(spec.machine, self.machine, "a setting of the machine is missing above");
        Ok(spec)
    }

    /// The settings in the form in which they are stored and shown.
    pub fn config(&self) -> &Config {
        &self.config
    }
}

/// It is passed to a supervisor's process as its config, in JSON.
impl Serialize for SandboxSpec {
    fn serialize<S: Serializer>(&self, output: S) -> Result<S::Ok, S::Error> {
        (serde_json::to_string(&self.config).map_err(ser::Error::custom)?, self.machine.size)
            .serialize(output)
    }
}

impl<'de> Deserialize<'de> for SandboxSpec {
    fn deserialize<D: Deserializer<'de>>(input: D) -> Result<Self, D::Error> {
        let (json, size) = <(String, VmSize)>::deserialize(input)?;
        Self::from_stored(serde_json::from_str(&json).map_err(de::Error::custom)?, size)
            .map_err(de::Error::custom)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn resolve(json: &str) -> SandboxSpec {
        SandboxSpec::resolve(&serde_json::from_str(json).unwrap(), |_| Ok(Accel::Kvm)).unwrap()
    }

    #[test]
    fn a_use_never_extends_a_lease_by_more_than_its_length_unless_that_is_asked_for() {
        let seconds = |json| {
            let LeaseSpec { initial, extension, .. } = resolve(json).lease;
            (initial.map(|time| time.as_secs()), extension.as_secs())
        };
        assert_eq!(seconds(r#"{"lease": "5s"}"#), (Some(5), 5));
        assert_eq!(seconds(r#"{"lease": "1h"}"#), (Some(3600), 600));
        assert_eq!(seconds(r#"{"lease": "5s", "lease_extend": "1m"}"#), (Some(5), 60));
        assert_eq!(seconds(r#"{"lease": "none"}"#).0, None);
    }

    #[test]
    fn a_default_that_is_spelled_out_gives_the_same_machine() {
        let usual = resolve("{}").machine;
        assert_eq!(resolve(r#"{"image": "default", "sudo": true, "cpus": 1, "name": "a"}"#).machine, usual);
        assert_ne!(resolve(r#"{"sudo": false}"#).machine, usual);
    }

    #[test]
    fn a_machine_is_one_tenants_and_has_none_of_a_sandboxs_variables() {
        let spec = resolve(r#"{"tenant": "red", "env": {"A": "1"}}"#).machine_only().unwrap();
        assert_eq!(spec.config().tenant.as_deref(), Some("red"));
        assert!(spec.config().env.is_empty());
        assert_ne!(spec.machine, resolve(r#"{"tenant": "blue"}"#).machine);
    }
}
