//! What the server knows about a sandbox, and its supervisor does not. It is kept in the sandbox's folder.

use std::collections::{BTreeMap, BTreeSet};

use serde::{Deserialize, Serialize};

use super::pause::PauseTimer;
use crate::secrets::SealedCredentials;
use crate::tenants::SandboxRequest;
use crate::time::UnixMillis;

pub const FORMAT: u32 = 1;

/// A later release can add fields with defaults.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct ServerRecord {
    pub format: u32,
    pub tenant: String,
    /// As its client named it.
    pub template: String,
    #[serde(rename = "wish")]
    pub request: SandboxRequest,
    /// Its vCPUs, and its bytes of memory and of disk.
    pub size: (u32, u64, u64),
    pub metadata: BTreeMap<String, String>,
    #[serde(rename = "claim")]
    pub binding: Option<KeyBinding>,
    /// For its commands and files.
    pub access_token: String,
    /// For its ports.
    pub traffic_token: String,
    /// What the server's key has made those tokens from. The first release drew them at random.
    #[serde(skip_serializing_if = "String::is_empty")]
    pub token_salt: String,
    /// Of the keys that can have read those tokens.
    #[serde(skip_serializing_if = "BTreeSet::is_empty")]
    pub key_fingerprints: BTreeSet<String>,
    pub has_public_ports: bool,
    /// The `Host` header that the guest's servers get.
    pub host_mask: Option<String>,
    /// Whether a request into it resumes it.
    pub resumes_itself: bool,
    /// The seconds that its client last gave it, which each resume gives it again. Without them, it has a lease.
    pub timeout: Option<u64>,
    /// The seconds for which it is kept while it is paused.
    pub retention: Option<u64>,
    /// When it last started or resumed.
    pub started: UnixMillis,
    /// Overrides the timer that follows from its pause record.
    #[serde(rename = "rest")]
    pub pause_timer: Option<PauseTimer>,
    /// The sandbox that its session had before.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub replaced: Option<LostSandbox>,
    /// Once it has had any, it keeps an empty set in their place, so that a supervisor is always told of that.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub credentials: Option<SealedCredentials>,
}

/// A key under which there is at most one sandbox.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct KeyBinding {
    pub key: Key,
    /// A hash of the request. A different request with the same key is refused.
    pub request: String,
}

#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Key {
    Session(String),
    Idempotency(String),
}

/// A session's sandbox that has ended, as the session's client is told of it.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct LostSandbox {
    pub sandbox_id: String,
    /// When its end was noticed, as RFC 3339 writes it.
    pub time: String,
    pub reason: String,
}

impl ServerRecord {
    pub fn key(&self) -> Option<&Key> {
        self.binding.as_ref().map(|binding| &binding.key)
    }

    /// The key of its session, if it has one.
    pub fn session(&self) -> Option<&str> {
        if let Some(Key::Session(key)) = self.key() { Some(key) } else { None }
    }

    pub fn encode(&self) -> Vec<u8> {
        serde_json::to_vec(self).expect("all keys of its maps are strings")
    }
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, json};

    use super::*;

    fn read_and_write_again(fixture: &str) -> ServerRecord {
        let record: ServerRecord = serde_json::from_str(fixture).unwrap();
        let mut stored: Value = fixture.parse().unwrap();
        // Only the first release stored this key.
        stored.as_object_mut().unwrap().remove("deadline");
        assert_eq!(json!(record), stored);
        record
    }

    #[test]
    fn the_fixture_of_the_first_release_is_read_and_written_again() {
        let record = read_and_write_again(include_str!("../../fixtures/served-1.json"));
        assert_eq!((record.format, record.size), (FORMAT, (2, 1 << 30, 1 << 32)));
        assert_eq!(record.key(), Some(&Key::Session("chat".into())));
        assert_eq!(record.pause_timer.unwrap().expiry(record.retention), Some(361_000));
    }

    #[test]
    fn the_fixture_with_the_later_keys_is_read_and_written_again() {
        let record = read_and_write_again(include_str!("../../fixtures/served-1-replaced.json"));
        assert_eq!(record.replaced.unwrap().sandbox_id, "0123456789ab");
        assert_eq!(record.pause_timer.unwrap().applies_to, Some(1500));
    }
}
