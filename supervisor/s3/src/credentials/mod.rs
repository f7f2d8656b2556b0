//! The operator's own credentials, from wherever AWS's tools would take them.

mod cache;
mod sdk;

use std::collections::BTreeMap;
use std::ffi::OsString;
use std::sync::{Arc, Mutex};
use std::{env, path};

use aws_credential_types::Credentials;
pub(crate) use cache::CredentialCache;
pub(crate) use sdk::profile_region;
use serde::{Deserialize, Serialize};

use crate::{Error, lock};

const SECRETS: [&str; 4] =
    ["AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY", "AWS_SESSION_TOKEN", "AWS_CONTAINER_AUTHORIZATION_TOKEN"];
const PATHS: [&str; 6] = [
    "AWS_CA_BUNDLE",
    "AWS_CONFIG_FILE",
    "AWS_CONTAINER_AUTHORIZATION_TOKEN_FILE",
    "AWS_LOGIN_CACHE_DIRECTORY",
    "AWS_SHARED_CREDENTIALS_FILE",
    "AWS_WEB_IDENTITY_TOKEN_FILE",
];
/// How the names of AWS's other settings begin.
const SETTINGS: [&str; 12] = [
    "AWS_CONTAINER_CREDENTIALS_",
    "AWS_DEFAULT_REGION",
    "AWS_EC2_METADATA_",
    "AWS_ENDPOINT_URL",
    "AWS_IGNORE_CONFIGURED_ENDPOINT_URLS",
    "AWS_MAX_ATTEMPTS",
    "AWS_PROFILE",
    "AWS_REGION",
    "AWS_ROLE_ARN",
    "AWS_ROLE_SESSION_NAME",
    "AWS_USE_DUALSTACK_ENDPOINT",
    "AWS_USE_FIPS_ENDPOINT",
];

/// Where the operator's credentials come from. It can be sent to a process that has only [`inherited_variables`], and
/// takes the current credentials along, so that a server's sandboxes do not each ask for their own.
#[derive(Clone, Serialize, Deserialize)]
pub struct CredentialSource {
    secrets: BTreeMap<String, String>,
    cache: Arc<CredentialCache>,
}

/// AWS's variables that hold no secret, for a process that starts in another folder.
pub fn inherited_variables() -> impl Iterator<Item = (OsString, OsString)> {
    env::vars_os().filter_map(|(name, value)| match name.to_str()? {
        text if PATHS.contains(&text) && !value.as_encoded_bytes().starts_with(b"~/") => {
            Some((name, path::absolute(value).ok()?.into()))
        }
        text => PATHS.iter().chain(&SETTINGS).any(|start| text.starts_with(start)).then_some((name, value)),
    })
}

/// A variable of this process. An empty one counts as unset.
pub(crate) fn variable(name: &str) -> Option<String> {
    env::var(name).ok().filter(|value| !value.trim().is_empty())
}

impl CredentialSource {
    /// The source that this process's environment names.
    pub fn from_env() -> Self {
        type Shared = (Vec<(OsString, OsString)>, Arc<CredentialCache>);
        static SHARED: Mutex<Option<Shared>> = Mutex::new(None);
        let settings = Vec::from_iter(inherited_variables());
        let mut shared = lock(&SHARED);
        shared.take_if(|(known, _)| *known != settings);
        Self {
            secrets: SECRETS.into_iter().filter_map(|name| Some((name.into(), variable(name)?))).collect(),
            cache: Arc::clone(&shared.get_or_insert_with(|| (settings, Arc::default())).1),
        }
    }

    /// Whether [`Self::check`] would succeed at once.
    pub fn is_ready(&self) -> bool {
        self.in_variables().or_else(|| self.cache.fresh()).is_some()
    }

    /// Fails unless it has credentials. It may block to get them, but makes no request to the store.
    pub fn check(&self) -> Result<(), Error> {
        self.load().map(drop)
    }

    /// The parts of the credentials so far that no log may show.
    pub fn secret_values(&self) -> Vec<String> {
        let Some(own) = self.in_variables().or_else(|| self.cache.unexpired()) else { return Vec::new() };
        [Some(own.secret_access_key()), own.session_token()].into_iter().flatten().map(Into::into).collect()
    }

    pub(crate) fn load(&self) -> Result<Credentials, Error> {
        let container_token = self.secrets.get("AWS_CONTAINER_AUTHORIZATION_TOKEN").cloned();
        self.in_variables().map_or_else(|| self.cache.get(|| sdk::credentials(container_token)), Ok)
    }

    /// For when they are rejected before their time. Returns whether others could come in their place.
    pub(crate) fn invalidate(&self) -> bool {
        self.cache.invalidate()
    }

    fn in_variables(&self) -> Option<Credentials> {
        let [id, secret, token, _] = SECRETS.map(|name| self.secrets.get(name).cloned());
        Some(Credentials::new(id?, secret?, token, None, "variables"))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn credentials_that_are_due_for_renewal_are_still_kept_out_of_logs() {
        let time = |seconds: u64| serde_json::json!({ "secs_since_epoch": seconds, "nanos_since_epoch": 0 });
        let current = serde_json::json!({ "id": "KEY", "secret": "secret", "expiry": time(1 << 33), "renewal": time(0) });
        let source = serde_json::json!({ "secrets": {}, "cache": { "current": current } });
        let source: CredentialSource = serde_json::from_value(source).unwrap();
        assert!(!source.is_ready());
        assert_eq!(source.secret_values(), ["secret"]);
    }
}
