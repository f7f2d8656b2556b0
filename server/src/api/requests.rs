//! What E2B's clients ask for. A field that cannot be honoured is refused by its name.

use std::collections::BTreeMap;
use std::num::NonZeroU64;

use axum::http::HeaderValue;
use serde::{Deserialize, Serialize};
use serde_json::Value;
use thawbox_sandbox::OnExpiry;

use crate::error::Refusal;
use crate::fleet::{Fleet, Record};
use crate::settings::PublicPorts;
use crate::tenants::{Reach, Wish};

/// In `metadata`, the mounts to keep, with commas between them.
const MOUNTS: &str = "thawbox.mounts";

/// The fields that have no meaning here. Clients send some of them empty, unasked.
#[derive(Default, Serialize, Deserialize)]
pub struct Others(BTreeMap<String, Value>);

impl Others {
    pub fn refuse(&self, within: &str) -> Result<(), Refusal> {
        let is_empty = |value: &Value| match value {
            Value::Array(items) => items.is_empty(),
            Value::Object(fields) => fields.is_empty(),
            other => other.is_null(),
        };
        let asked = self.0.iter().find(|(_, value)| !is_empty(value));
        asked.map_or(Ok(()), |(key, _)| Err(Refusal::unsupported(&format!("`{within}{key}`"))))
    }
}

/// Fails if a client wants a sandbox's disk without its memory.
pub fn refuse_disk_only(field: &str, memory: Option<bool>) -> Result<(), Refusal> {
    match memory {
        Some(false) => Err(Refusal::unsupported(&format!(
            "`{field}: false`: it keeps no file system without its memory"
        ))),
        _ => Ok(()),
    }
}

#[derive(Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct NewSandbox {
    #[serde(rename = "templateID")]
    template: String,
    timeout: Option<u64>,
    cpu_count: Option<u32>,
    #[serde(rename = "memoryMB")]
    memory: Option<u32>,
    auto_pause: Option<bool>,
    auto_pause_memory: Option<bool>,
    auto_resume: Option<AutoResume>,
    paused_retention_seconds: Option<NonZeroU64>,
    /// As at E2B, every sandbox is.
    secure: Option<bool>,
    #[serde(rename = "allow_internet_access")]
    internet: Option<bool>,
    network: Option<Network>,
    metadata: Option<BTreeMap<String, String>>,
    env_vars: Option<BTreeMap<String, String>>,
    #[serde(flatten)]
    others: Others,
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
    #[serde(flatten)]
    others: Others,
}

impl Rules {
    pub fn into_reach(self) -> Result<Reach, Refusal> {
        let Self { allow_out, deny_out, internet, others } = self;
        others.refuse("network.")?;
        Ok(Reach { internet, allow: allow_out.unwrap_or_default(), deny: deny_out.unwrap_or_default() })
    }
}

impl NewSandbox {
    pub fn into_record(self, fleet: &Fleet, tenant: &str) -> Result<Record, Refusal> {
        self.others.refuse("")?;
        refuse_disk_only("autoPauseMemory", self.auto_pause_memory)?;
        let Network { allow_public_traffic, expose_localhost_ports, mask_request_host, rules } =
            self.network.unwrap_or_default();
        if expose_localhost_ports == Some(false) {
            return Err(Refusal::unsupported("`network.exposeLocalhostPorts: false`"));
        }
        if mask_request_host.as_deref().is_some_and(|mask| HeaderValue::from_str(mask).is_err()) {
            return Err(Refusal::invalid("network.maskRequestHost is not a host"));
        }
        let (reach, metadata) = (rules.into_reach()?, self.metadata.unwrap_or_default());
        if let Some(key) = metadata.keys().find(|key| key.starts_with("thawbox.") && *key != MOUNTS) {
            return Err(Refusal::unsupported(&format!("the metadata {key:?}")));
        }
        let label = |key| metadata.get(key).cloned();
        let list = |text: String| {
            text.split(',').map(str::trim).filter(|item| !item.is_empty()).map(Into::into).collect()
        };
        let wish = Wish {
            source: fleet.tenants.templates(tenant).find(&self.template)?,
            user: label("user"),
            org: label("org"),
            mounts: label(MOUNTS).map(list),
            is_read_only: false,
            cpus: self.cpu_count,
            memory: self.memory.map(|mebibytes| u64::from(mebibytes) << 20),
            env: self.env_vars.unwrap_or_default(),
            network: Reach { internet: self.internet.into_iter().chain(reach.internet).min(), ..reach },
            on_expiry: self.auto_pause.map(|pauses| if pauses { OnExpiry::Pause } else { OnExpiry::Remove }),
        };
        Ok(Record {
            tenant: tenant.into(),
            template: self.template,
            wish,
            metadata,
            has_public_ports: has_public_ports(fleet, allow_public_traffic)?,
            host_mask: mask_request_host.filter(|mask| !mask.is_empty()),
            resumes_itself: self.auto_resume.is_some_and(|resume| resume.enabled),
            timeout: self.timeout,
            retention: self.paused_retention_seconds.map(NonZeroU64::get),
            ..Record::default()
        })
    }
}

pub fn has_public_ports(fleet: &Fleet, wanted: Option<bool>) -> Result<bool, Refusal> {
    match (fleet.public_ports, wanted) {
        (PublicPorts::Never, Some(true)) => {
            Err(Refusal::forbidden("the server's settings allow no public traffic"))
        }
        (setting, wanted) => Ok(wanted.unwrap_or(setting == PublicPorts::ByDefault)),
    }
}

/// Tells one request from another that has the same key.
pub fn fingerprint(request: &impl Serialize) -> String {
    blake3::hash(&serde_json::to_vec(request).unwrap_or_default()).to_hex().to_string()
}
