//! Whose a sandbox is, and what it came from.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};
use serde_json::Value;
use thawbox_api::Config;

/// What listings show of a sandbox, beside its name and its size.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
#[expect(missing_docs, reason = "each field is described in `SandboxInfo`")]
pub struct Labels {
    pub template: Option<String>,
    pub session: Option<String>,
    pub user: Option<String>,
    pub org: Option<String>,
    pub metadata: BTreeMap<String, String>,
}

impl Labels {
    /// Those that a sandbox's settings give it.
    pub fn of(Config { from, s3, metadata, .. }: &Config) -> Self {
        Self {
            template: from.clone(),
            session: None,
            user: s3.user.clone(),
            org: s3.org.clone(),
            metadata: metadata.clone(),
        }
    }

    pub(crate) fn is_empty(&self) -> bool {
        *self == Self::default()
    }

    /// Those in a server's record of a sandbox.
    pub(crate) fn of_server_record(json: &[u8]) -> Option<Self> {
        let mut record: Value = serde_json::from_slice(json).ok()?;
        let metadata = serde_json::from_value(record.get_mut("metadata")?.take()).ok()?;
        let text = |pointer| Some(record.pointer(pointer)?.as_str()?.to_owned());
        Some(Self {
            template: text("/template"),
            session: text("/claim/key/session"),
            user: text("/wish/user"),
            org: text("/wish/org"),
            metadata,
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_labels_are_found_in_a_servers_record_of_the_first_release() {
        let labels =
            Labels::of_server_record(include_bytes!("../../../server/fixtures/served-1.json")).unwrap();
        assert_eq!(labels.session.as_deref(), Some("chat"));
        assert!(labels.template.is_some() && labels.user.is_some() && !labels.metadata.is_empty());
    }
}
