//! What a server's client has the supervisor add to its sandbox's requests.

use std::collections::BTreeMap;
use std::fmt;

use serde::{Deserialize, Serialize};
use thawbox_egress::{Credentials, Header, HeaderRule, Secret};

use crate::{Error, config};

/// Unlike the secrets in a sandbox's settings, these allow no destination. A supervisor has them only in its memory.
#[derive(Clone, Default, PartialEq, Serialize, Deserialize)]
pub struct ClientSecrets {
    /// The guest sends their placeholders.
    pub variables: Vec<VariableSecret>,
    /// The headers that are set, by the rule for their hosts.
    pub headers: BTreeMap<String, Vec<Header>>,
}

/// A [`config::Secret`] with its value.
#[derive(Clone, PartialEq, Serialize, Deserialize)]
pub struct VariableSecret {
    /// The variable that holds its placeholder.
    pub env: String,
    /// The rules for where it may be sent. The default port is 443.
    pub hosts: Vec<String>,
    /// What takes the placeholder's place.
    pub value: String,
}

impl ClientSecrets {
    /// Fails if a host, a name or a value is not valid. No error quotes a value.
    pub fn for_proxy(&self) -> Result<Credentials, Error> {
        let secret = |VariableSecret { env, hosts, value }: &VariableSecret| {
            let destinations = config::Secret { env: env.clone(), hosts: hosts.clone() }.destinations()?;
            Ok::<_, Error>(Secret::new(env, value.clone(), destinations)?)
        };
        let rules = self.headers.iter().map(|(hosts, headers)| HeaderRule::new(hosts, headers));
        Ok(Credentials {
            secrets: self.variables.iter().map(secret).collect::<Result<_, _>>()?,
            rules: rules.collect::<Result<_, _>>()?,
        })
    }

    /// What no log may show. Of a header that is the last word, which follows any scheme such as `Bearer`.
    pub fn values(&self) -> impl Iterator<Item = &str> {
        let headers = self.headers.values().flatten();
        let last_words = headers.filter_map(|header| header.value.as_deref()?.split_whitespace().next_back());
        self.variables.iter().map(|secret| secret.value.as_str()).chain(last_words)
    }
}

/// It shows no value.
impl fmt::Debug for ClientSecrets {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        formatter.debug_struct("ClientSecrets").finish_non_exhaustive()
    }
}
