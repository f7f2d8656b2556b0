//! A variable of the host that a sandbox may use without seeing it.

use std::str::FromStr;

use serde::{Deserialize, Serialize};
use thawbox_egress::Rule;

use super::rules::one_or_many;
use crate::Error;

/// As text it is `VAR@HOST[,HOST...]`.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
#[non_exhaustive]
pub struct Secret {
    /// The variable. The guest has a placeholder under the same name.
    pub env: String,
    /// The rules for where it may be sent, which it allows and inspects. The default port is 443.
    #[serde(deserialize_with = "one_or_many")]
    pub hosts: Vec<String>,
}

impl FromStr for Secret {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self, Error> {
        // It is not quoted, because it may be the secret itself.
        let invalid =
            || Error::Invalid("a secret is VAR@HOST: the name of a variable, and where it may go".into());
        let (env, hosts) = text.split_once('@').filter(|(env, _)| is_variable(env)).ok_or_else(invalid)?;
        Ok(Self { env: env.into(), hosts: hosts.split(',').map(Into::into).collect() })
    }
}

impl Secret {
    /// Each with its port.
    pub(crate) fn rules(&self) -> impl Iterator<Item = String> {
        let has_port = |host: &str| host.rsplit(']').next().is_some_and(|end| end.contains(':'));
        self.hosts.iter().map(move |host| if has_port(host) { host.clone() } else { format!("{host}:443") })
    }

    pub(crate) fn destinations(&self) -> Result<Vec<Rule>, Error> {
        if !is_variable(&self.env) {
            return Err(Error::Invalid(
                "a secret's env must be the name of a variable, and not its value".into(),
            ));
        }
        Ok(self.rules().map(|rule| Rule::allowing(&rule)).collect::<Result<_, _>>()?)
    }
}

fn is_variable(name: &str) -> bool {
    name.bytes().all(|byte| byte.is_ascii_alphanumeric() || byte == b'_')
        && name.starts_with(|first: char| !first.is_ascii_digit())
}
