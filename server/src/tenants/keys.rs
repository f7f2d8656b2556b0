//! API keys, and the tenants that they belong to.

use std::collections::{BTreeSet, HashMap};
use std::env;
use std::path::Path;

use thawbox_api::config::file::read_text;

use super::DEFAULT;
use crate::error::Error;

const VARIABLE: &str = "THAWBOX_API_KEY";
const MIN_KEY: usize = 16;
const MAX_TENANT: usize = 23;
const FINGERPRINT_DIGITS: usize = 16;

/// Only hashes are kept, so the time that a look-up takes says nothing about a key.
#[derive(Debug, Default)]
pub struct Keys(HashMap<blake3::Hash, String>);

impl Keys {
    /// The one in the environment, and those in `file`.
    pub fn load(file: Option<&Path>) -> Result<Self, Error> {
        let mut keys = Self::default();
        if let Some(key) = env::var_os(VARIABLE).filter(|key| !key.is_empty()) {
            let added = keys.add(DEFAULT, key.to_string_lossy().trim());
            added.map_err(|problem| Error::Invalid(format!("{VARIABLE}: {problem}")))?;
        }
        if let Some(path) = file {
            let added = keys.add_lines(&read_text(path)?);
            added.map_err(|problem| Error::Invalid(format!("{path:?}, {problem}")))?;
        }
        if keys.0.is_empty() {
            return Err(Error::Invalid(format!(
                "a server needs a key: set {VARIABLE}, for instance to e2b_$(openssl rand -hex 20), or pass \
                 --keys with a file that has a line `TENANT KEY`"
            )));
        }
        Ok(keys)
    }

    /// No problem quotes the line, whose words may be in the wrong order.
    fn add_lines(&mut self, text: &str) -> Result<(), String> {
        for (number, line) in (1..).zip(text.lines()) {
            let words: Vec<_> = line.split_whitespace().take_while(|word| !word.starts_with('#')).collect();
            let added = match words[..] {
                [] => Ok(()),
                [tenant, key] => check_tenant(tenant).and_then(|()| self.add(tenant, key)),
                _ => Err("a line is a tenant's name, a space and a key".into()),
            };
            added.map_err(|problem| format!("line {number}: {problem}"))?;
        }
        Ok(())
    }

    fn add(&mut self, tenant: &str, key: &str) -> Result<(), String> {
        if key.starts_with(['"', '\'']) {
            return Err("a key is written without quotes".into());
        }
        if key.len() < MIN_KEY || !key.bytes().all(|byte| byte.is_ascii_graphic()) {
            return Err(format!("a key needs at least {MIN_KEY} characters, of ASCII with no spaces"));
        }
        match self.0.insert(blake3::hash(key.as_bytes()), tenant.into()) {
            Some(other) if other != tenant => Err(format!("the tenant {other:?} has that key too")),
            _ => Ok(()),
        }
    }

    pub fn tenant(&self, key: &[u8]) -> Option<&str> {
        self.0.get(&blake3::hash(key)).map(String::as_str)
    }

    /// A short hash of each of the tenant's keys. With another `salt`, they are all different.
    pub fn fingerprints(&self, tenant: &str, salt: &str) -> BTreeSet<String> {
        let fingerprint = |key: &blake3::Hash| blake3::keyed_hash(key.as_bytes(), salt.as_bytes()).to_hex();
        self.of(tenant).map(|key| fingerprint(key)[..FINGERPRINT_DIGITS].to_owned()).collect()
    }

    /// The hashes of the tenant's keys.
    pub fn of(&self, tenant: &str) -> impl Iterator<Item = &blake3::Hash> {
        self.0.iter().filter(move |(_, owner)| *owner == tenant).map(|(key, _)| key)
    }

    pub fn tenants(&self) -> BTreeSet<&str> {
        self.0.values().map(String::as_str).collect()
    }
}

/// It follows from the hash of a key, so every server gives the same, and none has to store it.
pub fn volume_token(key: &blake3::Hash, id: &str) -> String {
    blake3::keyed_hash(key.as_bytes(), format!("the token of volume {id}").as_bytes()).to_hex().to_string()
}

/// It becomes part of S3 keys and of snapshots' names, where a dot follows it.
pub fn check_tenant(name: &str) -> Result<(), String> {
    let is_plain = |byte: u8| byte.is_ascii_lowercase() || byte.is_ascii_digit() || b"-_".contains(&byte);
    if name.bytes().all(is_plain) && name.starts_with(char::is_alphanumeric) && name.len() <= MAX_TENANT {
        return Ok(());
    }
    Err(format!("a tenant's name is up to {MAX_TENANT} of a-z, 0-9, - and _, with a letter or digit first"))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_file_gives_each_key_one_tenant_and_a_mistake_quotes_no_key() {
        let mut keys = Keys::default();
        keys.add_lines("# keys\r\n\r\nred\te2b_0123456789abcdef # old\r\n red e2b_fedcba9876543210").unwrap();
        assert_eq!(keys.tenant(b"e2b_0123456789abcdef"), Some("red"));
        assert_eq!((keys.tenant(b"e2b_fedcba9876543210"), keys.tenant(b"red")), (Some("red"), None));
        for (line, cause) in [
            ("blue e2b_0123456789abcdef", "has that key too"),
            ("e2b_0123456789abcdef", "a tenant's name, a space"),
            ("a.b e2b_0123456789abcde0", "a-z"),
            ("blue 'e2b_0123456789abcde0'", "without quotes"),
            ("blue e2b_0123", "at least 16"),
        ] {
            let problem = keys.add_lines(&format!("\n{line}")).unwrap_err();
            assert!(problem.starts_with("line 2: ") && problem.contains(cause) && !problem.contains("0123"));
        }
    }
}
