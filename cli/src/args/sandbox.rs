//! The flags that describe a sandbox.

use std::path::PathBuf;

use clap::Args;
use serde::de::DeserializeOwned;
use serde::de::value::{Error, StrDeserializer};
use thawbox_sandbox::{
    Accel, Config, CpuBaseline, Jail, MemoryBackend, OnExpiry, OrNone, Size, Time, Volume,
};

use super::network::NetworkOptions;
use super::s3::MountOptions;

#[derive(Args)]
#[command(next_help_heading = "Sandbox options")]
pub struct SandboxOptions {
    /// A YAML or JSON file of settings, which flags override
    #[arg(long, value_name = "FILE")]
    pub config: Option<PathBuf>,
    /// A name that serves wherever the id does
    #[arg(long)]
    name: Option<String>,
    /// Whose it is, among the tenants of a server; needed to start from their snapshots
    #[arg(long, value_name = "NAME")]
    tenant: Option<String>,
    /// A label that `ls` shows and filters by
    #[arg(long, value_name = "KEY=VALUE", value_parser = label)]
    metadata: Vec<(String, String)>,
    /// A stored image, or a registry reference to pull [default: default]
    #[arg(long, value_name = "NAME")]
    image: Option<String>,
    /// A saved snapshot to start from, or the s3:// URL of one that was pushed
    #[arg(long, value_name = "SNAPSHOT")]
    from: Option<String>,
    /// vCPUs, from 1 to 32 [default: 1]
    #[arg(long, value_name = "N")]
    cpus: Option<u32>,
    /// Hide newer CPU features, so that its snapshots open on older hosts [default: host]
    #[arg(long, value_name = "host|x86-64-v2|x86-64-v3|x86-64-v4", value_parser = word::<CpuBaseline>)]
    cpu_baseline: Option<CpuBaseline>,
    /// From 64MiB to 64GiB; only touched pages cost anything [default: 2GiB]
    #[arg(long, short, value_name = "SIZE")]
    memory: Option<Size>,
    /// The writable disk, from 16MiB to 1TiB [default: 10GiB]
    #[arg(long, value_name = "SIZE")]
    disk: Option<Size>,
    /// How long the sandbox lives unused [default: 10m]
    #[arg(long, value_name = "TIME|none")]
    lease: Option<OrNone<Time>>,
    /// How long it lives after each use, at least [default: 10m, or the lease if that is shorter]
    #[arg(long, value_name = "TIME")]
    lease_extend: Option<Time>,
    /// What happens when the lease runs out [default: remove]
    #[arg(long, value_name = "remove|pause", value_parser = word::<OnExpiry>)]
    on_expiry: Option<OnExpiry>,
    /// Share a folder or a file; with :cow, writes stay in the sandbox
    #[arg(short = 'v', long = "volume", value_name = "HOST:GUEST[:ro|:cow]")]
    volumes: Vec<Volume>,
    /// Share even the system's folders, the home folder, its keys or thawbox's own files
    #[arg(long)]
    allow_sensitive: bool,
    /// Keep commands from gaining privileges through sudo or any other setuid program
    #[arg(long)]
    no_sudo: bool,
    /// How firmly the monitor is confined; strict fails if the host lacks a layer [default: on]
    #[arg(long, value_name = "on|strict|off", value_parser = word::<Jail>)]
    jail: Option<Jail>,
    /// The most of the host's CPUs that it may use, such as 0.5
    #[arg(long, value_name = "CPUS")]
    cpu_limit: Option<f64>,
    /// The most of the host's memory; a sandbox that needs more is killed
    #[arg(long, value_name = "SIZE")]
    memory_limit: Option<Size>,
    /// Share no page of memory or of the image with another sandbox
    #[arg(long)]
    no_shared_pages: bool,
    /// Boot the kernel instead of restoring a base snapshot
    #[arg(long)]
    cold: bool,
    /// An uncompressed ELF kernel to use instead of thawbox's own
    #[arg(long, value_name = "FILE")]
    kernel: Option<PathBuf>,
    /// More arguments for the kernel
    #[arg(long, value_name = "TEXT", allow_hyphen_values = true)]
    kernel_args: Option<String>,
    /// Write the serial console to this file; with --cold, it shows the whole boot
    #[arg(long, value_name = "FILE")]
    console: Option<PathBuf>,
    /// How long a boot may take [default: 30s, or 5m under emulation]
    #[arg(long, value_name = "TIME")]
    boot_timeout: Option<Time>,
    /// How restored memory arrives [default: uffd where it is permitted]
    #[arg(long, value_name = "uffd|file", value_parser = word::<MemoryBackend>)]
    memory_backend: Option<MemoryBackend>,
    /// What runs the VM [default: auto]
    #[arg(long, value_name = "auto|kvm|emulated", value_parser = word::<Accel>)]
    accel: Option<Accel>,
    #[command(flatten)]
    pub network: NetworkOptions,
    #[command(flatten)]
    s3: MountOptions,
}

impl SandboxOptions {
    pub fn into_config(self) -> anyhow::Result<Config> {
        let mut flags = Config::default();
        Self {
            name: flags.name,
            tenant: flags.tenant,
            image: flags.image,
            from: flags.from,
            cpus: flags.cpus,
            cpu_baseline: flags.cpu_baseline,
            memory: flags.memory,
            disk: flags.disk,
            lease: flags.lease,
            lease_extend: flags.lease_extend,
            on_expiry: flags.on_expiry,
            kernel: flags.kernel,
            kernel_args: flags.kernel_args,
            console: flags.console,
            boot_timeout: flags.boot_timeout,
            memory_backend: flags.memory_backend,
            accel: flags.accel,
            volumes: flags.volumes,
            jail: flags.jail,
            cpu_limit: flags.limits.cpu,
            memory_limit: flags.limits.memory,
            metadata: _,
            no_shared_pages: _,
            allow_sensitive: _,
            config: _,
            s3: _,
            network: _,
            no_sudo: _,
            cold: _,
        } = self;
        flags.sudo = self.no_sudo.then_some(false);
        flags.cold = self.cold.then_some(true);
        flags.metadata = self.metadata.into_iter().collect();
        flags.allow_sensitive = self.allow_sensitive.then_some(true);
        flags.share_pages = self.no_shared_pages.then_some(false);
        self.network.apply(&mut flags)?;
        flags.s3 = self.s3.into_settings();
        Ok(flags.or(self.config.as_deref().map(Config::load).transpose()?.unwrap_or_default()))
    }
}

fn label(text: &str) -> Result<(String, String), &'static str> {
    text.split_once('=').map(|(key, value)| (key.into(), value.into())).ok_or("write KEY=VALUE")
}

/// Reads a flag's value as a config file's would be.
pub fn word<T: DeserializeOwned>(text: &str) -> Result<T, Error> {
    T::deserialize(StrDeserializer::new(text))
}
