//! Fetches manifests and blobs from a registry that follows the OCI distribution specification.

mod auth;
mod blob;
mod challenge;
mod credentials;
mod http;
mod mirrors;
mod prefetch;

use std::collections::BTreeMap;
use std::io::Read;
use std::path::PathBuf;
use std::sync::Mutex;
use std::time::Duration;

use serde_json::Value;
use thawbox_http_client::{Backoff, is_transient, retry_after};
use thawbox_protocol::lock;
use thawbox_protocol::text::printable;
use thawbox_store::Progress;
use ureq::http::StatusCode;

use crate::oci::{OciDigest, Reference};
use blob::BlobReader;
pub use challenge::Challenge;
use http::{Client, HttpResponse, origin_of};
pub use mirrors::{MIRRORS_VARIABLE, mirrors_of};
pub use prefetch::prefetch;

const MANIFEST_TYPES: &str = "application/vnd.oci.image.index.v1+json, \
                              application/vnd.oci.image.manifest.v1+json, \
                              application/vnd.docker.distribution.manifest.list.v2+json, \
                              application/vnd.docker.distribution.manifest.v2+json";
const MAX_ATTEMPTS: u32 = 8;
/// No attempt begins later than this after the first.
const RETRY_DEADLINE: Duration = Duration::from_secs(60);

/// Why a pull from a registry failed.
#[derive(Debug, thiserror::Error)]
#[allow(missing_docs, reason = "the messages say it")]
pub enum RegistryError {
    #[error("cannot reach {}: {}", printable(host), printable(&cause.to_string()))]
    Unreachable { host: String, cause: Box<ureq::Error> },
    #[error("cannot pull {reference}: the registry answered {status}{}{}", printable(detail), hint(*status))]
    Refused { reference: String, status: u16, detail: String, retry_after: Option<Duration> },
    #[error("the registry leads to {} without TLS, which is only allowed between loopback hosts", printable(.0))]
    Insecure(String),
    #[error("the registry leads to a malformed address")]
    BadAddress,
    #[error("the registry redirects more than {0} times")]
    TooManyRedirects(usize),
    #[error("the registry's token service did not answer with a usable token")]
    NoToken,
    #[error("the pull was cancelled")]
    Cancelled,
    #[error("{MIRRORS_VARIABLE} has {0:?}, which is not [REGISTRY=]HOST[:PORT][/PATH]")]
    BadMirror(String),
    #[error("cannot read the credentials in {}: {cause}", path.display())]
    BadCredentials { path: PathBuf, cause: std::io::Error },
}

fn hint(status: u16) -> &'static str {
    match status {
        401 | 403 => "; check the name, and sign in with `docker login` if the image is private",
        404 => "; check the name and the tag",
        429 => {
            "; its limit on pulls is reached, so wait, sign in, or name a mirror in THAWBOX_REGISTRY_MIRRORS"
        }
        _ => "",
    }
}

impl RegistryError {
    /// Waits for the next attempt, and returns whether there is to be one.
    fn wait_to_retry(&self, backoff: &mut Backoff) -> bool {
        match self {
            Self::Unreachable { cause, .. } => is_transient(cause) && backoff.wait(None),
            Self::Refused { status: 408 | 429 | 500 | 502..=504, retry_after, .. } => {
                backoff.wait(*retry_after)
            }
            _ => false,
        }
    }
}

fn new_backoff() -> Backoff {
    Backoff::new(RETRY_DEADLINE, MAX_ATTEMPTS)
}

/// How to sign in to a registry that asks for it.
#[derive(Clone)]
pub enum Login {
    /// With what `docker login` has stored for this user.
    Stored,
    /// Not at all.
    Anonymous,
    /// With this name and password.
    Password(String, String),
}

/// Says whether a pull's result is no longer wanted.
pub type IsCancelled<'a> = &'a (dyn Fn() -> bool + Sync);

/// One repository of a registry.
pub struct Repository<'a> {
    reference: &'a Reference,
    login: &'a Login,
    client: Client,
    /// For each origin, the `Authorization` header that its latest challenge has led to.
    authorizations: Mutex<BTreeMap<String, String>>,
    is_cancelled: IsCancelled<'a>,
    progress: Progress<'a>,
}

impl<'a> Repository<'a> {
    pub fn new(
        reference: &'a Reference,
        login: &'a Login,
        is_cancelled: IsCancelled<'a>,
        progress: Progress<'a>,
    ) -> Self {
        Self {
            reference,
            login,
            client: Client::new(reference.authority()),
            authorizations: Mutex::default(),
            is_cancelled,
            progress,
        }
    }

    /// The manifest or index with this tag or digest.
    pub fn manifest(&self, version: &str) -> Result<impl Read + '_, RegistryError> {
        BlobReader::open(self, format!("manifests/{version}"), MANIFEST_TYPES)
    }

    pub fn blob(&self, digest: &OciDigest) -> Result<impl Read + '_, RegistryError> {
        BlobReader::open(self, format!("blobs/{digest}"), "*/*")
    }

    fn ensure_wanted(&self) -> Result<(), RegistryError> {
        if (self.is_cancelled)() { Err(RegistryError::Cancelled) } else { Ok(()) }
    }

    /// Retries what may pass, as far as `backoff` allows.
    fn fetch(
        &self,
        path: &str,
        headers: &[(&str, &str)],
        backoff: &mut Backoff,
    ) -> Result<HttpResponse, RegistryError> {
        let url = format!("{}/v2/{}/{path}", self.client.origin(), self.reference.repository);
        loop {
            self.ensure_wanted()?;
            match self.attempt(&url, headers) {
                Err(error) if error.wait_to_retry(backoff) => {
                    tracing::debug!(%error, "retrying a request to a registry")
                }
                outcome => return outcome,
            }
        }
    }

    /// Any request may have to sign in, because a token can expire between two layers: to the registry, and to a host that
    /// it redirects to.
    fn attempt(&self, url: &str, headers: &[(&str, &str)]) -> Result<HttpResponse, RegistryError> {
        let get = || self.client.get(url, headers, |origin| lock(&self.authorizations).get(origin).cloned());
        let own = origin_of(url)?;
        let mut reply = get()?;
        let mut tried = Vec::new();
        while reply.response.status() == StatusCode::UNAUTHORIZED
            && tried.len() < 2
            && !tried.contains(&reply.origin)
            && let Some(challenge) = Challenge::best(reply.headers("www-authenticate"))
            && let other_host =
                reply.origin.split_once("://").map(|(_, host)| host).filter(|_| reply.origin != own)
            && let Some(authorization) = self.authenticate(&challenge, other_host)?
        {
            tried.push(reply.origin.clone());
            lock(&self.authorizations).insert(reply.origin, authorization);
            reply = get()?;
        }
        self.require_success(reply)
    }

    fn require_success(&self, reply: HttpResponse) -> Result<HttpResponse, RegistryError> {
        let status = reply.response.status();
        if matches!(status, StatusCode::OK | StatusCode::PARTIAL_CONTENT) {
            return Ok(reply);
        }
        let retry_after = retry_after(reply.response.headers());
        let body = reply.json();
        let message = ["/errors/0/message", "/details"].iter().find_map(|&place| body.pointer(place));
        let detail = message.and_then(Value::as_str).map(|text| format!(" ({text})")).unwrap_or_default();
        Err(RegistryError::Refused {
            reference: self.reference.to_string(),
            status: status.as_u16(),
            detail,
            retry_after,
        })
    }
}
