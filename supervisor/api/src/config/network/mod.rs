//! What a sandbox may reach, and how it can be reached.

mod history;
mod port;
mod rules;
mod secret;

use std::collections::BTreeMap;
use std::net::IpAddr;
use std::path::PathBuf;

use history::History;
pub use history::{keeping_rules_of, with_own_rules};
pub use port::Port;
pub use rules::{Allow, Egress, Narrow};
pub use secret::Secret;
use serde::{Deserialize, Serialize};
use thawbox_egress::{EgressProxy, Limits, Narrowing, Policy, Rule, Settings, Sink, UpstreamProxy};

use super::file::locate;
use super::syntax::or_empty;
use super::{Config, Size};
use crate::Error;

/// A monitor has 1,024 vsock connections in all, and a process often as many descriptors.
const MAX_CONNECTIONS: usize = 768;

/// By default a sandbox reaches nothing, and nothing reaches it.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
#[non_exhaustive]
pub struct Network {
    /// What it may reach.
    #[serde(deserialize_with = "or_empty")]
    pub egress: Egress,
    /// Names with addresses of your choosing, which need not be public. They still have to be allowed.
    #[serde(deserialize_with = "or_empty")]
    pub hosts: BTreeMap<String, IpAddr>,
    /// The host's ports that lead to the guest's.
    #[serde(deserialize_with = "or_empty")]
    pub ports: Vec<Port>,
    /// `http://[USER:PASSWORD@]HOST:PORT` of a proxy to go through. It is trusted to resolve names.
    pub proxy: Option<String>,
    /// The hosts that are dialled directly all the same: names with their subdomains, addresses and ranges.
    #[serde(deserialize_with = "or_empty", skip_serializing_if = "Vec::is_empty")]
    pub no_proxy: Vec<String>,
    /// PEM files of certificates that inspected servers may have as their root, beside this machine's.
    #[serde(deserialize_with = "or_empty")]
    pub roots: Vec<PathBuf>,
    /// The most bytes a second, both ways together.
    pub max_bandwidth: Option<Size>,
    /// The most bytes in all.
    pub max_bytes: Option<Size>,
    /// The most connections out at once.
    pub max_connections: Option<usize>,
    /// Only a sandbox that has been given rules of its own has one, and only its forks inherit it.
    #[serde(skip_serializing_if = "Option::is_none")]
    history: Option<History>,
}

impl Network {
    /// As [`super::Config::or`]. Lists are joined.
    pub(super) fn or(self, fallback: Self) -> Self {
        Self {
            egress: fallback.egress.and(self.egress),
            hosts: fallback.hosts.into_iter().chain(self.hosts).collect(),
            ports: [fallback.ports, self.ports].concat(),
            proxy: self.proxy.or(fallback.proxy),
            no_proxy: [fallback.no_proxy, self.no_proxy].concat(),
            roots: [fallback.roots, self.roots].concat(),
            max_bandwidth: self.max_bandwidth.or(fallback.max_bandwidth),
            max_bytes: self.max_bytes.or(fallback.max_bytes),
            max_connections: self.max_connections.or(fallback.max_connections),
            history: None,
        }
    }

    pub(super) fn checked(&self, secrets: &[Secret]) -> Result<Self, Error> {
        policy(self, secrets)?;
        if self.max_connections > Some(MAX_CONNECTIONS) {
            return Err(Error::Invalid(format!("max_connections can be at most {MAX_CONNECTIONS}")));
        }
        if self.max_bandwidth == Some(Size(0)) {
            return Err(Error::Invalid("a max_bandwidth of 0 would let nothing through".into()));
        }
        let roots = self.roots.iter().map(|path| locate(path)).collect::<Result<_, _>>()?;
        Ok(Self { roots, history: None, ..self.clone() })
    }
}

/// The rules in the form in which they are enforced. A secret's destinations are allowed and inspected.
pub fn policy(network: &Network, secrets: &[Secret]) -> Result<Policy, Error> {
    let mut policy = Policy::default();
    for Allow { host, inspect } in &network.egress.allow {
        policy.allow(Rule::allowing(host)?, *inspect);
    }
    for secret in secrets {
        for rule in secret.destinations()? {
            policy.allow(rule, true);
        }
    }
    for rule in &network.egress.deny {
        policy.deny(Rule::denying(rule)?);
    }
    network.hosts.iter().try_for_each(|(name, address)| policy.add_host(name, *address))?;
    if let Some(Narrow { deny, except }) = &network.egress.narrow {
        let parse = |rules: &[String]| rules.iter().map(|rule| Rule::denying(rule)).collect::<Result<_, _>>();
        policy.narrow(Narrowing { deny: parse(deny)?, except: parse(except)? });
    }
    if let Some(history) = &network.history
        && let Some(ceiling) = history.ceiling(network)?
    {
        policy.limit(ceiling);
    }
    Ok(policy)
}

/// The first of `rules` that asks for hosts which are not allowed. It fails if one of them is no rule.
pub fn first_not_allowed<'a>(
    network: &Network,
    secrets: &[Secret],
    rules: &'a [String],
) -> Result<Option<&'a String>, Error> {
    let policy = policy(network, secrets)?;
    let mut first = None;
    for text in rules {
        let rule = Rule::denying(text).map_err(|cause| Error::Invalid(cause.to_string()))?;
        first = first.or((!policy.covers(&rule)).then_some(text));
    }
    Ok(first)
}

/// The egress proxy of a sandbox with these settings, and the values of their `secrets`. It reports to `sink`.
pub fn proxy(
    config: &Config,
    secrets: Vec<thawbox_egress::Secret>,
    sink: Sink,
) -> Result<EgressProxy, Error> {
    let network = &config.network;
    Ok(EgressProxy::new(Settings {
        policy: policy(network, &config.secrets)?,
        secrets,
        limits: Limits {
            bandwidth: network.max_bandwidth.map(|size| size.0),
            total: network.max_bytes.map(|size| size.0),
            connections: network.max_connections.unwrap_or(MAX_CONNECTIONS),
        },
        proxy: network
            .proxy
            .as_deref()
            .map(str::parse::<UpstreamProxy>)
            .transpose()?
            .map(|proxy| proxy.except(&network.no_proxy)),
        roots: network.roots.clone(),
        sink,
    })?)
}

/// Rules that allow nothing, not even the destinations of `secrets`.
pub fn deny_all(secrets: &[Secret]) -> Egress {
    Egress { deny: secrets.iter().flat_map(Secret::rules).collect(), ..Egress::default() }
}
