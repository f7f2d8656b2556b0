//! Values that the guest may use and never see.

use base64::prelude::{BASE64_STANDARD, Engine};
use hyper::header::{AUTHORIZATION, HOST, HeaderMap, HeaderValue, PROXY_AUTHORIZATION};

use crate::error::Failure;
use crate::host::Host;
use crate::http::MAX_HEAD_BYTES;
use crate::{Error, Rule};

const PLACEHOLDER_PREFIX: &str = "thawbox-secret-";

/// A value, and the destinations that may be sent it.
pub struct Secret {
    placeholder: String,
    value: String,
    destinations: Vec<Rule>,
}

/// The value of the variable `name` in the guest. It is the same in every sandbox, so it stays valid in snapshots.
pub fn placeholder(name: &str) -> String {
    format!("{PLACEHOLDER_PREFIX}{name}-placeholder")
}

impl Secret {
    /// `name` is the environment variable that holds its placeholder.
    pub fn new(name: &str, value: String, destinations: Vec<Rule>) -> Result<Self, Error> {
        let invalid = |problem| Err(Error::Secret(name.into(), problem));
        if value.is_empty() {
            invalid("its variable is not set, or is empty")
        } else if HeaderValue::from_bytes(value.as_bytes()).is_err() {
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
}

/// Puts the values of `secrets` in the place of their placeholders. What a value itself holds is never replaced.
pub(crate) fn substitute(secrets: &[&Secret], headers: &mut HeaderMap) -> Result<(), Failure> {
    let mut room = MAX_HEAD_BYTES;
    for (name, value) in headers.iter_mut().filter(|(name, _)| *name != HOST) {
        let Ok(text) = str::from_utf8(value.as_bytes()) else { continue };
        let mut filled = fill(secrets, text, &mut room)?;
        if filled.is_none()
            && [AUTHORIZATION, PROXY_AUTHORIZATION].contains(name)
            && let Some(pair) = basic_credentials(text)
        {
            filled = fill(secrets, &pair, &mut room)?
                .map(|pair| format!("Basic {}", BASE64_STANDARD.encode(pair)));
        }
        if let Some(filled) = filled.and_then(|filled| HeaderValue::from_bytes(filled.as_bytes()).ok()) {
            *value = filled;
        }
    }
    Ok(())
}

/// `None` if `text` has no placeholder. The values that it adds are taken from `room`.
fn fill(secrets: &[&Secret], text: &str, room: &mut usize) -> Result<Option<String>, Failure> {
    let mut filled = String::new();
    let mut copied = 0;
    for (start, _) in text.match_indices(PLACEHOLDER_PREFIX) {
        let found = secrets.iter().find(|secret| text[start..].starts_with(&secret.placeholder));
        let Some(secret) = found.filter(|_| start >= copied) else { continue };
        *room = room.checked_sub(secret.value.len()).ok_or(Failure::Limit("secrets in one request"))?;
        filled.extend([&text[copied..start], &secret.value]);
        copied = start + secret.placeholder.len();
    }
    Ok((copied > 0).then(|| filled + &text[copied..]))
}

fn basic_credentials(header: &str) -> Option<String> {
    let (_, token) = header.split_once(' ').filter(|(scheme, _)| scheme.eq_ignore_ascii_case("basic"))?;
    String::from_utf8(BASE64_STANDARD.decode(token.trim()).ok()?).ok()
}
