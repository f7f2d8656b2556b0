//! What E2B's clients ask for. A field that cannot be honoured is refused by its name.

use std::collections::BTreeMap;
use std::num::NonZeroU64;

use axum::http::HeaderValue;
use serde::{Deserialize, Serialize};
use serde_json::Value;
use thawbox_api::config::OnExpiry;
use thawbox_client::snapshots::Contents;

use super::views::REDACTED;
use crate::error::ApiError;
use crate::sandboxes::ServerRecord;
use crate::secrets::{Credentials, SealedCredentials, Vault};
use crate::settings::PublicPorts;
use crate::state::Server;
use crate::tenants::{NetworkRules, SandboxRequest};
use crate::volumes::VolumeMount;

/// In `metadata`, the mounts to keep, with commas between them.
pub const MOUNTS: &str = "thawbox.mounts";
/// The most keys in `metadata`, and in `envVars`. Both stay in memory for as long as the sandbox exists.
const MAX_KEYS: usize = 2048;

/// The fields that have no meaning here. Clients send some of them empty, unasked.
#[derive(Default, Serialize, Deserialize)]
pub struct UnknownFields(BTreeMap<String, Value>);

impl UnknownFields {
    pub fn refuse(&self, within: &str) -> Result<(), ApiError> {
        let is_empty = |value: &Value| match value {
            Value::Array(items) => items.is_empty(),
            Value::Object(fields) => fields.is_empty(),
            other => other.is_null(),
        };
        match self.0.iter().find(|(_, value)| !is_empty(value)) {
            Some((key, _)) => Err(ApiError::unsupported(&format!("`{within}{key}`"))),
            None => Ok(()),
        }
    }
}

/// What the field `memory` asks for.
pub fn contents(memory: Option<bool>) -> Contents {
    if memory == Some(false) { Contents::Disk } else { Contents::Whole }
}

#[derive(Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct NewSandbox {
    #[serde(rename = "templateID")]
    pub template: String,
    timeout: Option<u64>,
    cpu_count: Option<u32>,
    #[serde(rename = "memoryMB")]
    memory: Option<u32>,
    auto_pause: Option<bool>,
    auto_pause_memory: Option<bool>,
    auto_resume: Option<AutoResume>,
    paused_retention_seconds: Option<NonZeroU64>,
    /// Ignored: as at E2B, every sandbox is secure.
    secure: Option<bool>,
    #[serde(rename = "allow_internet_access")]
    internet: Option<bool>,
    network: Option<Network>,
    metadata: Option<BTreeMap<String, String>>,
    env_vars: Option<BTreeMap<String, String>>,
    #[serde(skip_serializing_if = "Option::is_none")]
    volume_mounts: Option<Vec<WantedVolume>>,
    #[serde(flatten)]
    unknown: UnknownFields,
}

#[derive(Clone, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct WantedVolume {
    name: String,
    path: String,
}

/// `network.rules`: a list for each host.
#[derive(Default, Deserialize)]
pub struct HeaderRules(pub Option<BTreeMap<String, Vec<HeaderRule>>>);

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub struct HeaderRule {
    transform: Option<Transform>,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct Transform {
    headers: Option<BTreeMap<String, String>>,
}

impl HeaderRules {
    pub fn credentials(&self) -> Credentials {
        let mut credentials = Credentials::default();
        for (host, rules) in self.0.iter().flatten() {
            let headers = rules.iter().filter_map(|rule| rule.transform.as_ref()?.headers.clone()).flatten();
            credentials.headers.entry(host.to_lowercase()).or_default().extend(headers);
        }
        credentials
    }
}

#[derive(Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
struct AutoResume {
    enabled: bool,
}

#[derive(Default, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
struct Network {
    allow_public_traffic: Option<bool>,
    expose_localhost_ports: Option<bool>,
    mask_request_host: Option<String>,
    #[serde(flatten)]
    rules: Rules,
}

#[derive(Default, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Rules {
    allow_out: Option<Vec<String>>,
    deny_out: Option<Vec<String>>,
    #[serde(rename = "allow_internet_access")]
    internet: Option<bool>,
    #[serde(rename = "rules", default, skip_serializing)]
    pub headers: HeaderRules,
    #[serde(flatten)]
    unknown: UnknownFields,
}

impl Rules {
    pub fn into_network(self) -> Result<NetworkRules, ApiError> {
        let Self { allow_out, deny_out, internet, headers: _, unknown } = self;
        unknown.refuse("network.")?;
        Ok(NetworkRules {
            internet,
            allow: allow_out.unwrap_or_default(),
            deny: deny_out.unwrap_or_default(),
        })
    }
}

impl NewSandbox {
    /// As [`fingerprint`], which must not be of use for guessing a header's value.
    pub fn fingerprint(&self, vault: &Vault) -> String {
        match self.network.as_ref().filter(|network| network.rules.headers.0.is_some()) {
            Some(network) => fingerprint(&(self, vault.fingerprint(&network.rules.headers.credentials()))),
            None => fingerprint(self),
        }
    }

    pub fn into_record(self, server: &Server, tenant: &str) -> Result<ServerRecord, ApiError> {
        self.unknown.refuse("")?;
        let resumes_itself = self.auto_resume.is_some_and(|resume| resume.enabled);
        if resumes_itself && self.auto_pause_memory == Some(false) {
            return Err(ApiError::invalid("autoResume needs a pause that keeps the memory"));
        }
        let Network { allow_public_traffic, expose_localhost_ports, mask_request_host, rules } =
            self.network.unwrap_or_default();
        if expose_localhost_ports == Some(false) {
            return Err(ApiError::unsupported("`network.exposeLocalhostPorts: false`"));
        }
        if mask_request_host.as_deref().is_some_and(|mask| HeaderValue::from_str(mask).is_err()) {
            return Err(ApiError::invalid("network.maskRequestHost is not a host"));
        }
        let metadata = self.metadata.unwrap_or_default();
        let env = self.env_vars.unwrap_or_default();
        check_labels(&metadata, &env)?;
        let credentials = seal_credentials(server, tenant, &rules.headers.credentials())?;
        let rules = rules.into_network()?;
        let label = |key| metadata.get(key).cloned();
        let list = |text: String| {
            text.split(',').map(str::trim).filter(|item| !item.is_empty()).map(Into::into).collect()
        };
        let request = SandboxRequest {
            source: server.tenants.templates(tenant).find(&self.template)?,
            user: label("user"),
            org: label("org"),
            mounts: label(MOUNTS).map(list),
            is_read_only: false,
            cpus: self.cpu_count,
            memory: self.memory.map(|mebibytes| u64::from(mebibytes) << 20),
            env,
            network: NetworkRules {
                internet: self.internet.into_iter().chain(rules.internet).min(),
                ..rules
            },
            on_expiry: self.auto_pause.map(|pauses| if pauses { OnExpiry::Pause } else { OnExpiry::Remove }),
            pause_memory: self.auto_pause_memory,
            volumes: find_volumes(server, tenant, self.volume_mounts)?,
        };
        Ok(ServerRecord {
            tenant: tenant.into(),
            template: self.template,
            request,
            metadata,
            has_public_ports: has_public_ports(server, allow_public_traffic)?,
            host_mask: mask_request_host.filter(|mask| !mask.is_empty()),
            resumes_itself,
            credentials,
            timeout: self.timeout,
            retention: self.paused_retention_seconds.map(NonZeroU64::get),
            ..ServerRecord::default()
        })
    }
}

pub fn check_labels(
    metadata: &BTreeMap<String, String>,
    env: &BTreeMap<String, String>,
) -> Result<(), ApiError> {
    for (field, map) in [("metadata", metadata), ("envVars", env)] {
        if map.len() > MAX_KEYS {
            return Err(ApiError::invalid(format!("{field} can have at most {MAX_KEYS} keys")));
        }
    }
    match metadata.keys().find(|key| key.starts_with("thawbox.") && *key != MOUNTS) {
        Some(key) => Err(ApiError::unsupported(&format!("the metadata {key:?}"))),
        None => Ok(()),
    }
}

pub fn check_credentials(server: &Server, tenant: &str, credentials: &Credentials) -> Result<(), ApiError> {
    if credentials.headers.values().flatten().any(|(_, value)| value == REDACTED) {
        return Err(ApiError::invalid(format!(
            "{REDACTED} is what answers show for a header's value: send the value itself"
        )));
    }
    server.vault.check(tenant, credentials)
}

/// Checks those of a new sandbox, and returns them as its record has them.
pub fn seal_credentials(
    server: &Server,
    tenant: &str,
    credentials: &Credentials,
) -> Result<Option<SealedCredentials>, ApiError> {
    check_credentials(server, tenant, credentials)?;
    (*credentials != Credentials::default())
        .then(|| server.vault.seal_credentials(tenant, credentials))
        .transpose()
}

pub fn find_volumes(
    server: &Server,
    tenant: &str,
    wanted: Option<Vec<WantedVolume>>,
) -> Result<Vec<VolumeMount>, ApiError> {
    wanted
        .into_iter()
        .flatten()
        .map(|WantedVolume { name, path }| server.volumes.mount(tenant, name, path))
        .collect()
}

pub fn has_public_ports(server: &Server, wanted: Option<bool>) -> Result<bool, ApiError> {
    match (server.public_ports, wanted) {
        (PublicPorts::Never, Some(true)) => {
            Err(ApiError::forbidden("the server's settings allow no public traffic"))
        }
        (setting, wanted) => Ok(wanted.unwrap_or(setting == PublicPorts::ByDefault)),
    }
}

/// Tells one request from another that has the same key.
pub fn fingerprint(request: &impl Serialize) -> String {
    blake3::hash(&serde_json::to_vec(request).unwrap_or_default()).to_hex().to_string()
}
