//! What a client wants added to one sandbox's requests.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};
use thawbox_api::{ClientSecrets, VariableSecret};
use thawbox_egress::Header;

use super::{RANDOM_PREFIX, Vault, check_value};
use crate::error::ApiError;

/// How a stored secret's placeholder begins. It ends with a brace.
pub const REFERENCE: &str = "${e2b.secrets.";
/// Of headers and variables together.
const MAX_VALUES: usize = 256;
/// With the longest values, they still fit in one message to a supervisor.
const MAX_REFERENCES: usize = 64;

/// Each value is literal text, in which there may be placeholders of stored secrets.
#[derive(Clone, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Credentials {
    pub variables: Vec<VariableSecret>,
    /// Names and values, by host. Of two with one name, the later counts.
    pub headers: BTreeMap<String, Vec<(String, String)>>,
}

/// [`Credentials`] as a sandbox's record has them.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct SealedCredentials {
    /// The names of the headers, by host, which answers show.
    pub headers: BTreeMap<String, Vec<String>>,
    sealed: String,
}

impl Credentials {
    fn values(&self) -> impl Iterator<Item = &str> {
        let of_headers = self.headers.values().flatten().map(|(_, value)| value.as_str());
        self.variables.iter().map(|secret| secret.value.as_str()).chain(of_headers)
    }
}

impl Vault {
    /// Fails if `credentials` cannot be used, or refer to a secret that the tenant does not have.
    pub fn check(&self, tenant: &str, credentials: &Credentials) -> Result<(), ApiError> {
        let references: usize = credentials.values().map(|value| value.matches(REFERENCE).count()).sum();
        if credentials.values().count().max(credentials.headers.len()) > MAX_VALUES
            || references > MAX_REFERENCES
        {
            return Err(ApiError::invalid(format!(
                "a sandbox can have at most {MAX_VALUES} secrets and headers, with {MAX_REFERENCES} placeholders"
            )));
        }
        for value in credentials.values() {
            if value.contains("${e2b.identity.") {
                return Err(ApiError::unsupported("identity tokens"));
            }
            self.fill(tenant, value)?;
        }
        let invalid = |error: thawbox_api::Error| ApiError::invalid(error.to_string());
        self.resolve(tenant, credentials).for_proxy().map(drop).map_err(invalid)
    }

    pub fn seal_credentials(
        &self,
        tenant: &str,
        credentials: &Credentials,
    ) -> Result<SealedCredentials, ApiError> {
        let names = |(host, headers): (&String, &Vec<(String, String)>)| {
            (host.clone(), headers.iter().map(|(name, _)| name.clone()).collect())
        };
        Ok(SealedCredentials {
            headers: credentials.headers.iter().map(names).collect(),
            sealed: self.seal(&subject_of(tenant), credentials)?,
        })
    }

    /// Those that an earlier key has encrypted count as none.
    pub fn open_credentials(&self, tenant: &str, sealed: Option<&SealedCredentials>) -> Credentials {
        sealed.and_then(|credentials| self.open(&subject_of(tenant), &credentials.sealed)).unwrap_or_default()
    }

    /// What a supervisor gets: the latest values. Whatever needs a secret that has been deleted is not sent.
    pub fn resolve(&self, tenant: &str, Credentials { variables, headers }: &Credentials) -> ClientSecrets {
        let variable = |secret: &VariableSecret| {
            Some(VariableSecret { value: self.fill(tenant, &secret.value).ok()?, ..secret.clone() })
        };
        let is_randomized = |value: &&String| value.contains(&format!("{REFERENCE}{RANDOM_PREFIX}"));
        let header = |(name, value): &(String, String)| Header {
            name: name.clone(),
            value: self.fill(tenant, value).ok(),
            expected: Some(value).filter(is_randomized).map(|value| value.trim().into()),
        };
        ClientSecrets {
            variables: variables.iter().filter_map(variable).collect(),
            headers: headers
                .iter()
                .map(|(host, headers)| (host.clone(), headers.iter().map(header).collect()))
                .collect(),
        }
    }

    /// The same for any request with these `credentials`, and of no use for guessing them.
    pub fn fingerprint(&self, credentials: &Credentials) -> String {
        let json = serde_json::to_string(credentials).expect("all keys of its maps are strings");
        blake3::Hash::from(self.key.derive(&["credentials", &json])).to_hex().to_string()
    }

    /// Puts the secrets' values in the place of their placeholders.
    fn fill(&self, tenant: &str, text: &str) -> Result<String, ApiError> {
        let text = check_value(text)?;
        let mut parts = text.split(REFERENCE);
        let mut filled = parts.next().unwrap_or_default().to_owned();
        for part in parts {
            let unclosed = || ApiError::invalid("a secret's placeholder has no closing brace");
            let (reference, rest) = part.split_once('}').ok_or_else(unclosed)?;
            let secret = self.referred_to(tenant, reference).ok_or_else(|| {
                ApiError::invalid(format!("you have no secret with the placeholder {REFERENCE}{reference}}}"))
            })?;
            filled.extend([&secret.value, rest]);
        }
        Ok(filled)
    }
}

fn subject_of(tenant: &str) -> String {
    format!("the credentials of a sandbox of {tenant}")
}
