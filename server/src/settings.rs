//! The `serve` section of a config file.

use std::collections::BTreeMap;
use std::net::{Ipv4Addr, SocketAddr};
use std::path::{Path, PathBuf};
use std::time::Duration;

use serde::{Deserialize, Deserializer, de};
use serde_json::Value;
use thawbox_api::config::file::{as_written_in, read_file, resolve_path};
use thawbox_api::config::{Config, Size, Time, or_empty};

use crate::error::Error;

const DEFAULT_PORT: u16 = 7070;
/// A tenant gets half of it, which has to hold the largest request.
const MIN_REQUEST_MEMORY: u64 = 128 << 20;
/// The most descriptors that Linux gives a process by default.
const MAX_CONNECTIONS: usize = 1 << 20;
const MAX_CLUSTER_SECONDS: u64 = 30 * 24 * 3600;

/// How to serve. `None` stands for a default.
#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
#[non_exhaustive]
pub struct Settings {
    /// Where to listen.
    #[serde(deserialize_with = "address")]
    pub listen: Option<SocketAddr>,
    /// What follows `PORT-ID.` in the host names of sandboxes.
    pub domain: Option<String>,
    /// Makes it speak HTTPS.
    pub tls: Option<Tls>,
    /// Makes it speak HTTPS, with a certificate from an authority of its own.
    pub generate_certificate: bool,
    /// The registries from which builds may pull, as `HOST` or `HOST:PORT`.
    #[serde(deserialize_with = "or_empty")]
    pub registries: Vec<String>,
    /// A file with a line `TENANT KEY` for each key.
    pub keys: Option<PathBuf>,
    /// How many guests to keep ready, by template: an image or a snapshot.
    #[serde(deserialize_with = "or_empty")]
    pub pools: BTreeMap<String, usize>,
    /// What SIGTERM does to the sandboxes that run.
    pub on_shutdown: Option<OnShutdown>,
    /// The most sandboxes that run at once.
    pub max_sandboxes: Option<usize>,
    pub(crate) max_memory: Option<Size>,
    pub(crate) max_connections: Option<usize>,
    pub(crate) max_anonymous_connections: Option<usize>,
    pub(crate) max_request_memory: Option<Size>,
    pub(crate) drain: Option<Time>,
    pub(crate) public_ports: Option<PublicPorts>,
    #[serde(deserialize_with = "or_empty")]
    pub(crate) ceiling: Ceiling,
    #[serde(deserialize_with = "sections")]
    pub(crate) tenants: BTreeMap<String, Tenant>,
    pub(crate) cluster: Option<ClusterSettings>,
}

/// Makes the server one of several in Kubernetes.
#[derive(Clone, Debug, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct ClusterSettings {
    /// Servers with the same one, in one namespace, are a cluster.
    pub name: String,
    /// `s3://BUCKET` or a folder in it.
    pub storage: String,
    /// For how long guests may act while their server cannot reach Kubernetes.
    pub lease: Time,
    pub on_node_loss: OnNodeLoss,
    /// How long after its last use a sandbox gets a checkpoint.
    pub checkpoint_after: Time,
    /// The longest time between two.
    pub checkpoint_interval: Time,
    pub collect_interval: Time,
}

/// What becomes of the sandboxes that were running on a server that is lost.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum OnNodeLoss {
    /// They go back to their last checkpoint or pause.
    Rollback,
    /// They are gone.
    Fail,
}

impl Default for ClusterSettings {
    fn default() -> Self {
        let seconds = |count| Time(Duration::from_secs(count));
        Self {
            name: "thawbox".into(),
            storage: String::new(),
            lease: seconds(30),
            on_node_loss: OnNodeLoss::Rollback,
            checkpoint_after: seconds(10),
            checkpoint_interval: seconds(300),
            collect_interval: seconds(600),
        }
    }
}

/// What SIGTERM to the server does to the sandboxes that run.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum OnShutdown {
    /// They are stored, and a request to the next server resumes each.
    Pause,
    /// They are gone.
    Remove,
    /// They run on, and the next server adopts them.
    Keep,
}

/// Two files in PEM.
#[derive(Clone, Debug, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Tls {
    /// The server's certificate, and then its chain.
    pub certificate: PathBuf,
    /// Its private key.
    pub key: PathBuf,
}

/// Whether a guest's ports can be reached without a token.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum PublicPorts {
    ByDefault,
    OnRequest,
    Never,
}

/// What one tenant may have, beside what the settings of a sandbox limit.
#[derive(Clone, Copy, Debug, Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Ceiling {
    pub cpus: Option<u32>,
    pub memory: Option<Size>,
    pub timeout: Option<Time>,
    pub sandboxes: Option<usize>,
    pub paused: Option<usize>,
    pub snapshots: Option<usize>,
    pub requests_per_second: Option<u32>,
    pub builds: Option<usize>,
    pub build_time: Option<Time>,
    pub build_cache: Option<Size>,
    pub secrets: Option<usize>,
    pub volumes: Option<usize>,
    pub volume_size: Option<Size>,
}

/// What is different for one tenant.
#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Tenant {
    #[serde(deserialize_with = "or_empty")]
    pub ceiling: Ceiling,
    #[serde(deserialize_with = "or_empty")]
    pub pools: BTreeMap<String, usize>,
    /// In the place of the server's.
    pub registries: Option<Vec<String>>,
    #[serde(deserialize_with = "or_empty")]
    pub sandbox: Config,
}

#[derive(Default, Deserialize)]
struct File {
    serve: Option<Settings>,
}

impl Settings {
    /// Reads them from a config file. A relative path starts from its folder.
    pub fn load(file: &Path) -> Result<Self, Error> {
        let mut settings = read_file::<File>(file)?.serve.unwrap_or_default();
        let tls = settings.tls.iter_mut().flat_map(|tls| [&mut tls.certificate, &mut tls.key]);
        for path in tls.chain(&mut settings.keys) {
            *path = resolve_path(path, file);
        }
        for tenant in settings.tenants.values_mut() {
            tenant.sandbox = as_written_in(std::mem::take(&mut tenant.sandbox), file)?;
        }
        Ok(settings)
    }

    /// Reads `ADDRESS:PORT`, or a port on loopback.
    pub fn parse_address(text: &str) -> Result<SocketAddr, &'static str> {
        let port = text.strip_prefix("localhost:").unwrap_or(text);
        let on_loopback = |_| port.parse().map(|port| (Ipv4Addr::LOCALHOST, port).into());
        text.parse().or_else(on_loopback).map_err(|_| "give an IP address and a port, such as 127.0.0.1:7070")
    }

    /// Fails if a value cannot work.
    pub(crate) fn check(&self) -> Result<(), Error> {
        let invalid = |problem: String| Err(Error::Invalid(format!("serve.{problem}")));
        if self.max_sandboxes() == 0 {
            return invalid("max_sandboxes must be at least 1".into());
        }
        for (key, count, least) in [
            ("max_connections", self.max_connections(), 2),
            ("max_anonymous_connections", self.max_anonymous_connections(), 1),
        ] {
            if !(least..=MAX_CONNECTIONS).contains(&count) {
                return invalid(format!("{key} must be from {least} to {MAX_CONNECTIONS}, not {count}"));
            }
        }
        if let Some(size) = self.max_request_memory.filter(|size| size.0 < MIN_REQUEST_MEMORY) {
            let least = Size(MIN_REQUEST_MEMORY);
            return invalid(format!("max_request_memory must be at least {least}, not {size}"));
        }
        let is_in_host = |next: char| next.is_alphanumeric() || "-_.:".contains(next);
        if let Some(domain) = &self.domain
            && (domain.is_empty() || !domain.chars().all(is_in_host))
        {
            return invalid(format!("domain must be a host name, with or without a port, not {domain:?}"));
        }
        if self.generate_certificate && self.tls.is_some() {
            return invalid("generate_certificate cannot be used beside a certificate of your own".into());
        }
        let own_registries = self.tenants.values().filter_map(|tenant| tenant.registries.as_ref());
        for host in own_registries.chain([&self.registries]).flatten() {
            if thawbox_rootfs::registry_of(&format!("{host}/a/b"))
                .is_none_or(|known| !known.eq_ignore_ascii_case(host))
            {
                return invalid(format!(
                    "registries must be hosts such as docker.io or localhost:5000, not {host:?}"
                ));
            }
        }
        if let Some(cluster) = &self.cluster {
            if self.on_shutdown() != OnShutdown::Pause {
                return invalid(
                    "on_shutdown must be pause in a cluster, whose servers hand their sandboxes on".into(),
                );
            }
            for (key, time, least) in [
                ("lease", cluster.lease, 6),
                ("checkpoint_after", cluster.checkpoint_after, 1),
                ("checkpoint_interval", cluster.checkpoint_interval, 1),
                ("collect_interval", cluster.collect_interval, 1),
            ] {
                if !(least..=MAX_CLUSTER_SECONDS).contains(&time.0.as_secs()) {
                    return invalid(format!("cluster.{key} must be from {least}s to 30d, not {time}"));
                }
            }
        }
        let own = self.tenants.iter().map(|(name, tenant)| (format!("tenants.{name}."), tenant.ceiling));
        for (section, ceiling) in [(String::new(), self.ceiling)].into_iter().chain(own) {
            if ceiling.requests_per_second() == 0 {
                return invalid(format!("{section}ceiling.requests_per_second must be at least 1"));
            }
            if ceiling.timeout().as_secs() == 0 {
                return invalid(format!("{section}ceiling.timeout must be at least 1s"));
            }
        }
        Ok(())
    }

    pub(crate) fn listen(&self) -> SocketAddr {
        self.listen.unwrap_or((Ipv4Addr::LOCALHOST, DEFAULT_PORT).into())
    }

    pub(crate) fn on_shutdown(&self) -> OnShutdown {
        self.on_shutdown.unwrap_or(OnShutdown::Pause)
    }

    pub(crate) fn drain(&self) -> Duration {
        self.drain.map_or(Duration::from_secs(10), |time| time.0)
    }

    pub(crate) fn max_sandboxes(&self) -> usize {
        self.max_sandboxes.unwrap_or(64)
    }

    pub(crate) fn max_memory(&self) -> Option<u64> {
        self.max_memory.map(|size| size.0)
    }

    pub(crate) fn max_connections(&self) -> usize {
        self.max_connections.unwrap_or(self.max_sandboxes().saturating_mul(128).clamp(8192, MAX_CONNECTIONS))
    }

    pub(crate) fn max_anonymous_connections(&self) -> usize {
        self.max_anonymous_connections.unwrap_or(1024)
    }

    pub(crate) fn max_request_memory(&self) -> usize {
        let default = self.max_sandboxes().saturating_mul(16 << 20).max(1 << 30);
        self.max_request_memory.map_or(default, |size| size.0 as usize)
    }

    pub(crate) fn public_ports(&self) -> PublicPorts {
        let is_exposed = !self.listen().ip().is_loopback();
        self.public_ports.unwrap_or(if is_exposed { PublicPorts::OnRequest } else { PublicPorts::ByDefault })
    }
}

impl Ceiling {
    pub fn or(self, fallback: Self) -> Self {
        Self {
            cpus: self.cpus.or(fallback.cpus),
            memory: self.memory.or(fallback.memory),
            timeout: self.timeout.or(fallback.timeout),
            sandboxes: self.sandboxes.or(fallback.sandboxes),
            paused: self.paused.or(fallback.paused),
            snapshots: self.snapshots.or(fallback.snapshots),
            requests_per_second: self.requests_per_second.or(fallback.requests_per_second),
            builds: self.builds.or(fallback.builds),
            build_time: self.build_time.or(fallback.build_time),
            build_cache: self.build_cache.or(fallback.build_cache),
            secrets: self.secrets.or(fallback.secrets),
            volumes: self.volumes.or(fallback.volumes),
            volume_size: self.volume_size.or(fallback.volume_size),
        }
    }

    pub fn timeout(&self) -> Duration {
        self.timeout.map_or(Duration::from_secs(24 * 3600), |time| time.0)
    }

    pub fn snapshots(&self) -> usize {
        self.snapshots.unwrap_or(64)
    }

    pub fn builds(&self) -> usize {
        self.builds.unwrap_or(4)
    }

    pub fn build_time(&self) -> Duration {
        self.build_time.map_or(Duration::from_secs(3600), |time| time.0)
    }

    pub fn build_cache(&self) -> u64 {
        self.build_cache.map_or(thawbox_builder::DEFAULT_CACHE_BYTES, |size| size.0)
    }

    pub fn secrets(&self) -> usize {
        self.secrets.unwrap_or(4096)
    }

    pub fn volumes(&self) -> usize {
        self.volumes.unwrap_or(1024)
    }

    pub fn volume_size(&self) -> u64 {
        self.volume_size.map_or(10 << 30, |size| size.0)
    }

    pub fn requests_per_second(&self) -> u32 {
        self.requests_per_second.unwrap_or(10_000)
    }
}

fn address<'de, D: Deserializer<'de>>(input: D) -> Result<Option<SocketAddr>, D::Error> {
    let text = |value: Value| value.as_str().map_or_else(|| value.to_string(), str::to_owned);
    let value = Option::deserialize(input)?;
    value.map(|value| Settings::parse_address(&text(value))).transpose().map_err(de::Error::custom)
}

fn sections<'de, D: Deserializer<'de>>(input: D) -> Result<BTreeMap<String, Tenant>, D::Error> {
    let sections: BTreeMap<_, Option<_>> = or_empty(input)?;
    Ok(sections.into_iter().map(|(name, section)| (name, section.unwrap_or_default())).collect())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_file_may_give_a_bare_port_and_leave_sections_empty() {
        let file = tempfile::NamedTempFile::new().unwrap();
        std::fs::write(&file, "serve:\n  listen: 8080\n  pools:\n  ceiling:\n  tenants:\n    red:\n")
            .unwrap();
        let settings = Settings::load(file.path()).unwrap();
        assert_eq!(settings.listen(), "127.0.0.1:8080".parse().unwrap());
        assert!(settings.pools.is_empty() && settings.tenants.contains_key("red"));
    }

    #[test]
    fn a_value_that_cannot_work_is_refused_by_its_key() {
        Settings::default().check().unwrap();
        for (json, key) in [
            (r#"{"max_sandboxes": 0}"#, "serve.max_sandboxes"),
            (r#"{"max_connections": 1}"#, "serve.max_connections"),
            (r#"{"max_anonymous_connections": 9999999999}"#, "serve.max_anonymous_connections"),
            (r#"{"max_request_memory": 512}"#, "serve.max_request_memory"),
            (r#"{"cluster": {"lease": "1s"}}"#, "serve.cluster.lease"),
            (r#"{"cluster": {}, "on_shutdown": "keep"}"#, "serve.on_shutdown"),
            (r#"{"domain": "https://example.org"}"#, "serve.domain"),
            (r#"{"ceiling": {"timeout": "500ms"}}"#, "serve.ceiling.timeout"),
            (
                r#"{"tenants": {"red": {"ceiling": {"requests_per_second": 0}}}}"#,
                "serve.tenants.red.ceiling.req",
            ),
        ] {
            let message = serde_json::from_str::<Settings>(json).unwrap().check().unwrap_err().to_string();
            assert!(message.starts_with(key), "{message}");
        }
    }
}
