//! Values that the guest may use and never see.

use base64::prelude::{BASE64_STANDARD, Engine};
use hyper::header::{AUTHORIZATION, HOST, HeaderMap, HeaderValue, PROXY_AUTHORIZATION};

use crate::host::Host;
use crate::{Error, Rule};

/// A value, and the destinations that may be sent it.
pub struct Secret {
    placeholder: String,
    value: String,
    destinations: Vec<Rule>,
}

/// The value of the variable `name` in the guest. It is the same in every sandbox, so it stays valid in snapshots.
pub fn placeholder(name: &str) -> String {
    format!("thawbox-secret-{name}-placeholder")
}

impl Secret {
    /// `name` is the environment variable that holds its placeholder.
    pub fn new(name: &str, value: String, destinations: Vec<Rule>) -> Result<Self, Error> {
        let invalid = |problem| Err(Error::Secret(name.into(), problem));
        if value.is_empty() {
            invalid("its variable is not set, or is empty")
        } else if HeaderValue::from_str(&value).is_err() {
            invalid("its value has a line break or a control character")
        } else if destinations.is_empty() {
            invalid("it needs a destination")
        } else if destinations.iter().any(Rule::is_for_any_host) {
            invalid("it cannot be sent to every host")
        } else {
            Ok(Self { placeholder: placeholder(name), value, destinations })
        }
    }

    pub(crate) fn is_for(&self, host: &Host, port: u16) -> bool {
        self.destinations.iter().any(|rule| rule.matches_as_named(host, port))
    }

    /// Puts the value in the place of each placeholder.
    pub(crate) fn substitute(&self, headers: &mut HeaderMap) {
        let replace = |text: &str| {
            text.contains(&self.placeholder).then(|| text.replace(&self.placeholder, &self.value))
        };
        let in_basic = |text: &str| {
            let (_, token) =
                text.split_once(' ').filter(|(scheme, _)| scheme.eq_ignore_ascii_case("basic"))?;
            let pair = String::from_utf8(BASE64_STANDARD.decode(token.trim()).ok()?).ok()?;
            Some(format!("Basic {}", BASE64_STANDARD.encode(replace(&pair)?)))
        };
        for (name, value) in headers.iter_mut().filter(|(name, _)| *name != HOST) {
            let has_credentials = [AUTHORIZATION, PROXY_AUTHORIZATION].contains(name);
            let text = str::from_utf8(value.as_bytes()).ok();
            let filled =
                text.and_then(|text| replace(text).or_else(|| in_basic(text).filter(|_| has_credentials)));
            if let Some(filled) = filled.and_then(|filled| HeaderValue::try_from(filled).ok()) {
                *value = filled;
            }
        }
    }
}
