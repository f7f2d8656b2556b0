//! All that a request can say about the settings of a sandbox.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};
use thawbox_api::config::{Narrow, OnExpiry};

use crate::volumes::VolumeMount;

/// It is stored with the sandbox, and weighed against the operator's settings again at each resume.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct SandboxRequest {
    pub source: Source,
    pub user: Option<String>,
    pub org: Option<String>,
    /// The only mounts that it wants: `TARGET`, or `TARGET:ro`.
    pub mounts: Option<Vec<String>>,
    /// For a fork, which must not change what its original does.
    pub is_read_only: bool,
    pub cpus: Option<u32>,
    pub memory: Option<u64>,
    pub env: BTreeMap<String, String>,
    pub network: NetworkRules,
    pub on_expiry: Option<OnExpiry>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub pause_memory: Option<bool>,
    /// The tenant's own, beside the operator's.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub volumes: Vec<VolumeMount>,
}

/// What a sandbox starts from.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Source {
    /// What the operator's settings say.
    #[default]
    Configured,
    Image(String),
    /// By the name under which it is stored.
    Snapshot(String),
}

/// Network rules, as E2B has them: all is allowed that is not denied, and allowing wins.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct NetworkRules {
    pub internet: Option<bool>,
    pub allow: Vec<String>,
    pub deny: Vec<String>,
}

impl NetworkRules {
    pub fn narrow(&self) -> Narrow {
        // To E2B's clients, this range is all traffic.
        let translate = |rule: &String| if rule == "0.0.0.0/0" { "*".into() } else { rule.clone() };
        let mut narrow = Narrow::default();
        narrow.except = self.allow.iter().map(translate).collect();
        narrow.deny = self.deny.iter().map(translate).collect();
        narrow.deny.extend((self.internet == Some(false)).then(|| "*".into()));
        narrow
    }
}
