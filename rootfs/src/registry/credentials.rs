//! Finds what `docker login` has stored.

use std::collections::BTreeMap;
use std::io::{self, Write};
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};
use std::{env, fs};

use base64::prelude::{BASE64_STANDARD, Engine};
use serde::Deserialize;
use thawbox_protocol::text::printable;
use thawbox_store::Progress;

use super::RegistryError;
use crate::oci::DEFAULT_REGISTRY;

/// The name under which Docker files the default registry.
const DEFAULT_SERVER: &str = "https://index.docker.io/v1/";

pub enum Credentials {
    /// `USER:PASSWORD`.
    Password(Vec<u8>),
    /// Docker calls it an identity token.
    RefreshToken(String),
}

impl Credentials {
    /// As the value of an `Authorization` header.
    pub fn basic(&self) -> Option<String> {
        let Self::Password(pair) = self else { return None };
        Some(format!("Basic {}", BASE64_STANDARD.encode(pair)))
    }
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct Config {
    auths: Option<BTreeMap<String, AuthEntry>>,
    cred_helpers: Option<BTreeMap<String, String>>,
    creds_store: Option<String>,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct AuthEntry {
    auth: String,
    username: String,
    password: String,
    identitytoken: String,
}

pub fn find(registry: &str, progress: Progress) -> Result<Option<Credentials>, RegistryError> {
    let folder = env::var_os("DOCKER_CONFIG").filter(|folder| !folder.is_empty()).map(PathBuf::from);
    let Some(folder) = folder.or_else(|| Some(env::home_dir()?.join(".docker"))) else { return Ok(None) };
    let path = folder.join("config.json");
    find_in(&path, registry, progress).map_err(|cause| RegistryError::BadCredentials { path, cause })
}

fn find_in(path: &Path, registry: &str, progress: Progress) -> io::Result<Option<Credentials>> {
    let text = match fs::read(path) {
        Err(cause) if cause.kind() == io::ErrorKind::NotFound => return Ok(None),
        Ok(text) if text.trim_ascii().is_empty() => return Ok(None),
        text => text?,
    };
    // The parser's own message could quote a secret.
    let malformed =
        |cause: serde_json::Error| io::Error::other(format!("line {} is malformed", cause.line()));
    let Config { auths, cred_helpers, creds_store } = serde_json::from_slice(&text).map_err(malformed)?;
    if let Some(helper) = entry_for(registry, cred_helpers).or(creds_store).filter(|name| !name.is_empty()) {
        let program = format!("docker-credential-{helper}");
        match run_helper(&program, if registry == DEFAULT_REGISTRY { DEFAULT_SERVER } else { registry }) {
            Ok(Some(credentials)) => return Ok(Some(credentials)),
            Ok(None) => {}
            // A public image needs none of its secrets.
            Err(cause) => progress(&printable(&format!("going on without {program}: {cause}"))),
        }
    }
    let AuthEntry { auth, username, password, identitytoken } =
        entry_for(registry, auths).unwrap_or_default();
    Ok(if !identitytoken.is_empty() {
        Some(Credentials::RefreshToken(identitytoken))
    } else if !auth.is_empty() {
        let pair =
            BASE64_STANDARD.decode(auth).map_err(|_| io::Error::other("an `auth` value is not base64"))?;
        Some(Credentials::Password(pair))
    } else {
        (!username.is_empty()).then(|| Credentials::Password(format!("{username}:{password}").into()))
    })
}

/// A key is a host, or a URL on that host.
fn entry_for<T>(registry: &str, entries: Option<BTreeMap<String, T>>) -> Option<T> {
    let mut entries = entries?;
    let names_registry = |key: &str| {
        let host = key.split_once("://").map_or(key, |(_, rest)| rest).split('/').next().unwrap_or_default();
        host.eq_ignore_ascii_case(registry) || (registry, host) == (DEFAULT_REGISTRY, "index.docker.io")
    };
    entries.remove(registry).or_else(|| Some(entries.into_iter().find(|(key, _)| names_registry(key))?.1))
}

fn run_helper(program: &str, server: &str) -> io::Result<Option<Credentials>> {
    #[derive(Deserialize)]
    #[serde(rename_all = "PascalCase")]
    struct Reply {
        username: String,
        secret: String,
    }

    if program.contains('/') {
        return Err(io::Error::other("a helper's name cannot hold a slash"));
    }
    let mut command = Command::new(program);
    let helper =
        command.arg("get").stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::null()).spawn()?;
    // If it has exited without reading, its status says more than a broken pipe.
    if let Some(mut stdin) = helper.stdin.as_ref()
        && let Err(error) = stdin.write_all(server.as_bytes())
    {
        tracing::debug!(%error, program, "cannot write to a credential helper");
    }
    let output = helper.wait_with_output()?;
    if !output.status.success() {
        let has_none = output.stdout.starts_with(b"credentials not found");
        return if has_none { Ok(None) } else { Err(io::Error::other(output.status.to_string())) };
    }
    let Reply { username, secret } =
        serde_json::from_slice(&output.stdout).map_err(|_| io::Error::other("its answer is malformed"))?;
    Ok((!secret.is_empty()).then(|| match &*username {
        "<token>" => Credentials::RefreshToken(secret),
        _ => Credentials::Password(format!("{username}:{secret}").into()),
    }))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_entry_serves_only_its_own_host_and_port() {
        let keys = [DEFAULT_SERVER, "https://a.example/v2/", "b.example:5000"];
        let find = |registry| entry_for(registry, Some(keys.map(|key| (key.to_owned(), key)).into()));
        assert_eq!(["docker.io", "a.example", "b.example:5000"].map(find), keys.map(Some));
        assert_eq!(["a.example:5000", "b.example", "example"].map(find), [None; 3]);
    }
}
