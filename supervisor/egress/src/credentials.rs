//! What a server's client has the proxy add to a sandbox's requests. None of it allows a destination.

use std::fmt;

use hyper::header::{HeaderMap, HeaderName, HeaderValue};
use serde::{Deserialize, Serialize};

use crate::error::Failure;
use crate::host::Host;
use crate::http::MAX_HEAD_BYTES;
use crate::secret::substitute;
use crate::{Error, Rule, Secret};

/// The headers that are about one connection, and that HTTP/2 therefore forbids.
pub(crate) const CONNECTION_HEADERS: [&str; 5] =
    ["connection", "keep-alive", "proxy-connection", "transfer-encoding", "upgrade"];
/// The other headers that decide which host a request is for, or where it ends.
const FRAMING_HEADERS: [&str; 5] = ["content-length", "host", "http2-settings", "te", "trailer"];

/// A client's secrets and header rules. TLS to their hosts is inspected.
#[derive(Default)]
pub struct Credentials {
    /// Substituted for their placeholders.
    pub secrets: Vec<Secret>,
    /// Only the most specific one that matches a request applies.
    pub rules: Vec<HeaderRule>,
}

/// What a rule does to one header.
#[derive(Clone, PartialEq, Serialize, Deserialize)]
pub struct Header {
    /// In any case.
    pub name: String,
    /// It replaces what the guest has sent. `None` removes the header.
    pub value: Option<String>,
    /// If the guest has not sent the header with exactly this value, it is removed.
    pub expected: Option<String>,
}

/// The headers that are set on each request to some hosts.
pub struct HeaderRule {
    hosts: Rule,
    headers: Vec<(HeaderName, Option<HeaderValue>, Option<String>)>,
}

impl HeaderRule {
    /// `hosts` is a rule that may leave out its port. No error quotes a value.
    pub fn new(hosts: &str, headers: &[Header]) -> Result<Self, Error> {
        let rule = Rule::denying(hosts)?;
        if !rule.is_for_names() && rule.only_host().is_none() {
            return Err(Error::Rule(hosts.into(), "headers cannot be sent to every host, or to a range"));
        }
        let parse = |Header { name, value, expected }: &Header| {
            let invalid = |problem| Error::Header(hosts.into(), problem);
            let name =
                HeaderName::try_from(name).map_err(|_| invalid("a name is not valid in HTTP".into()))?;
            if CONNECTION_HEADERS.iter().chain(&FRAMING_HEADERS).any(|reserved| name == *reserved) {
                return Err(invalid(format!("{name} says where a request goes or ends, and cannot be set")));
            }
            let value = value.as_ref().map(|value| HeaderValue::from_bytes(value.as_bytes())).transpose();
            let value =
                value.map_err(|_| invalid(format!("{name} has a line break or a control character")))?;
            Ok((name, value, expected.clone()))
        };
        Ok(Self { hosts: rule, headers: headers.iter().map(parse).collect::<Result<_, _>>()? })
    }

    fn apply(&self, headers: &mut HeaderMap) {
        for (name, value, expected) in &self.headers {
            let is_wanted =
                expected.as_ref().is_none_or(|expected| headers.get_all(name).iter().eq([expected]));
            match value.as_ref().filter(|_| is_wanted) {
                Some(value) => headers.insert(name, value.clone()),
                None => headers.remove(name),
            };
        }
    }
}

impl Credentials {
    pub(crate) fn is_empty(&self) -> bool {
        self.secrets.is_empty() && self.rules.is_empty()
    }

    pub(crate) fn are_for(&self, host: &Host, port: u16) -> bool {
        self.rule_for(host, port).is_some() || self.secrets.iter().any(|secret| secret.is_for(host, port))
    }

    /// Changes the headers of a request to this destination. `operators` are the secrets of the sandbox's settings.
    pub(crate) fn apply(
        &self,
        operators: &[Secret],
        host: &Host,
        port: u16,
        headers: &mut HeaderMap,
    ) -> Result<(), Failure> {
        let secrets = operators.iter().chain(&self.secrets).filter(|secret| secret.is_for(host, port));
        substitute(&Vec::from_iter(secrets), headers)?;
        if let Some(rule) = self.rule_for(host, port) {
            if rule.headers.iter().flat_map(|(_, value, _)| value).map(HeaderValue::len).sum::<usize>()
                > MAX_HEAD_BYTES
            {
                return Err(Failure::Limit("secrets in one request"));
            }
            rule.apply(headers);
        }
        Ok(())
    }

    fn rule_for(&self, host: &Host, port: u16) -> Option<&HeaderRule> {
        let matching = self.rules.iter().filter(|rule| rule.hosts.matches_as_named(host, port));
        matching.max_by_key(|rule| rule.hosts.specificity())
    }
}

/// It shows no value.
impl fmt::Debug for Credentials {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        formatter.debug_struct("Credentials").finish_non_exhaustive()
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::Policy;

    fn rule(hosts: &str, name: &str, value: &str) -> Result<HeaderRule, Error> {
        HeaderRule::new(hosts, &[Header { name: name.into(), value: Some(value.into()), expected: None }])
    }

    fn credentials() -> Credentials {
        let rules = [("*.example", "a", "any"), ("*.x.example", "b", "x"), ("API.x.example", "a", "api")];
        let rules = rules.map(|(hosts, name, value)| rule(hosts, name, value).unwrap());
        Credentials { secrets: Vec::new(), rules: rules.into() }
    }

    #[test]
    fn the_exact_name_wins_then_the_longest_suffix_and_nothing_is_merged() {
        for (host, expected) in [
            ("api.x.example", r#"{"a": "api"}"#),
            ("deep.other.x.example", r#"{"a": "own", "b": "x"}"#),
            ("x.example", r#"{"a": "any"}"#),
            ("example", r#"{"a": "own"}"#),
        ] {
            let mut headers = HeaderMap::new();
            headers.insert("a", HeaderValue::from_static("own"));
            credentials().apply(&[], &Host::parse(host).unwrap(), 443, &mut headers).unwrap();
            assert_eq!(format!("{headers:?}"), expected, "{host}");
        }
    }

    #[test]
    fn a_rule_has_its_host_inspected_and_allows_nothing() {
        let mut policy = Policy::default();
        policy.allow(Rule::allowing("api.x.example:443").unwrap(), false);
        policy.set_credentials(credentials().into());
        let check = |host, port| policy.check(&Host::parse(host).unwrap(), port);
        assert!(check("api.x.example", 443).unwrap().inspects);
        assert!(check("api.x.example", 8443).is_err() && check("other.example", 443).is_err());
    }

    #[test]
    fn a_value_need_not_be_ascii() {
        let mut headers = HeaderMap::new();
        rule("a.example", "a", "café").unwrap().apply(&mut headers);
        assert_eq!(headers["a"].as_bytes(), "café".as_bytes());
    }

    #[test]
    fn a_rule_cannot_redirect_or_split_a_request() {
        for (hosts, name, value) in [
            ("*", "a", "hidden"),
            ("0.0.0.0/0", "a", "hidden"),
            ("a.example", "Host", "hidden"),
            ("a.example", "Content-Length", "hidden"),
            ("a.example", "Transfer-Encoding", "hidden"),
            ("a.example", "Bearer hidden", "a"),
            ("a.example", "a", "hidden\r\nb: c"),
        ] {
            assert!(!rule(hosts, name, value).err().unwrap().to_string().contains("hidden"));
        }
    }
}
