//! The `serve` section of a config file.

use std::collections::BTreeMap;
use std::net::{Ipv4Addr, SocketAddr};
use std::path::{Path, PathBuf};
use std::time::Duration;

use serde::{Deserialize, Deserializer, de};
use serde_json::Value;
use thawbox_sandbox::serving::or_empty;
use thawbox_sandbox::{Config, OnExpiry, Size, Time};

use crate::Error;

const DEFAULT_PORT: u16 = 7070;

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
    /// A file with a line `TENANT KEY` for each key.
    pub keys: Option<PathBuf>,
    /// How many guests to keep ready, by image.
    #[serde(deserialize_with = "or_empty")]
    pub pools: BTreeMap<String, usize>,
    /// What SIGTERM does to the sandboxes that run.
    pub on_shutdown: Option<OnExpiry>,
    /// The most sandboxes that run at once.
    pub max_sandboxes: Option<usize>,
    pub(crate) drain: Option<Time>,
    pub(crate) public_ports: Option<PublicPorts>,
    #[serde(deserialize_with = "or_empty")]
    pub(crate) ceiling: Ceiling,
    #[serde(deserialize_with = "sections")]
    pub(crate) tenants: BTreeMap<String, Tenant>,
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
}

/// What is different for one tenant.
#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Tenant {
    #[serde(deserialize_with = "or_empty")]
    pub ceiling: Ceiling,
    #[serde(deserialize_with = "or_empty")]
    pub pools: BTreeMap<String, usize>,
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
        let mut settings = Config::read_file::<File>(file)?.serve.unwrap_or_default();
        let tls = settings.tls.iter_mut().flat_map(|tls| [&mut tls.certificate, &mut tls.key]);
        tls.chain(&mut settings.keys).for_each(|path| *path = Config::resolve(path, file));
        for tenant in settings.tenants.values_mut() {
            tenant.sandbox = std::mem::take(&mut tenant.sandbox).as_written_in(file)?;
        }
        Ok(settings)
    }

    /// Reads `ADDRESS:PORT`, or a port on loopback.
    pub fn parse_address(text: &str) -> Result<SocketAddr, &'static str> {
        let port = text.strip_prefix("localhost:").unwrap_or(text);
        let on_loopback = |_| port.parse().map(|port| (Ipv4Addr::LOCALHOST, port).into());
        text.parse().or_else(on_loopback).map_err(|_| "give an IP address and a port, such as 127.0.0.1:7070")
    }

    pub(crate) fn listen(&self) -> SocketAddr {
        self.listen.unwrap_or((Ipv4Addr::LOCALHOST, DEFAULT_PORT).into())
    }

    pub(crate) fn drain(&self) -> Duration {
        self.drain.map_or(Duration::from_secs(10), |time| time.0)
    }

    pub(crate) fn max_sandboxes(&self) -> usize {
        self.max_sandboxes.unwrap_or(64)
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
        }
    }

    pub fn timeout(&self) -> Duration {
        self.timeout.map_or(Duration::from_secs(24 * 3600), |time| time.0)
    }

    pub fn paused(&self) -> usize {
        self.paused.unwrap_or(256)
    }

    pub fn snapshots(&self) -> usize {
        self.snapshots.unwrap_or(64)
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
}
