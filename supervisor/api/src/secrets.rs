//! The secret values that one sandbox's supervisor needs.

use std::collections::BTreeMap;
use std::env;

use serde::{Deserialize, Serialize};
use thawbox_egress::Secret;
use thawbox_s3::CredentialSource;
use thawbox_vmm_client::spawn_blocking;

use crate::Error;
use crate::config::{self, Config, is_snapshot_url};

/// The caller reads them from its environment and hands them to the supervisor, whose own environment has none.
#[derive(Clone, Default, Serialize, Deserialize)]
pub struct Secrets {
    variables: BTreeMap<String, String>,
    s3: Option<CredentialSource>,
}

impl Secrets {
    /// Those that `config` uses, and no others.
    pub fn from_env(config: &Config) -> Self {
        let read = |secret: &config::Secret| Some((secret.env.clone(), env::var(&secret.env).ok()?));
        let uses_s3 = !config.s3.mounts.is_empty() || config.from.as_deref().is_some_and(is_snapshot_url);
        Self {
            variables: config.secrets.iter().filter_map(read).collect(),
            s3: uses_s3.then(CredentialSource::from_env),
        }
    }

    /// The secrets of `config` with their values, for the egress proxy. Fails if a value is missing.
    pub fn for_proxy(&self, config: &Config) -> Result<Vec<Secret>, Error> {
        let with_value = |secret: &config::Secret| {
            let value = self.variables.get(&secret.env).cloned().unwrap_or_default();
            Ok(Secret::new(&secret.env, value, secret.destinations()?)?)
        };
        config.secrets.iter().map(with_value).collect()
    }

    /// The source of the operator's S3 credentials. Fails if it has none.
    pub async fn s3(&self) -> Result<CredentialSource, Error> {
        let source = self.s3.clone().ok_or(thawbox_s3::Error::NoCredentials("default".into()))?;
        if source.is_ready() {
            return Ok(source);
        }
        Ok(spawn_blocking(move || source.check().map(|()| source)).await?)
    }

    /// The values that no log may show.
    pub fn values(&self) -> Vec<String> {
        self.variables
            .values()
            .cloned()
            .chain(self.s3.iter().flat_map(CredentialSource::secret_values))
            .collect()
    }
}
