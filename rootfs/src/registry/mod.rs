//! Fetches manifests and blobs from a registry that follows the OCI distribution specification.

mod auth;
mod challenge;
mod credentials;
mod http;

use std::cell::RefCell;
use std::io::Read;
use std::path::PathBuf;

use serde_json::Value;
use thawbox_protocol::text::printable;
use thawbox_store::Progress;
use ureq::http::StatusCode;

use crate::oci::{OciDigest, Reference};
use challenge::Challenge;
use http::{Client, HttpResponse};

const MANIFEST_TYPES: &str = "application/vnd.oci.image.index.v1+json, \
                              application/vnd.oci.image.manifest.v1+json, \
                              application/vnd.docker.distribution.manifest.list.v2+json, \
                              application/vnd.docker.distribution.manifest.v2+json";

/// Why a pull from a registry failed.
#[derive(Debug, thiserror::Error)]
#[allow(missing_docs, reason = "the messages say it")]
pub enum RegistryError {
    #[error("cannot reach {}: {}", printable(host), printable(&cause.to_string()))]
    Unreachable { host: String, cause: Box<ureq::Error> },
    #[error("cannot pull {reference}: the registry answered {status}{}{}", printable(detail), hint(*status))]
    Refused { reference: String, status: u16, detail: String },
    #[error("the registry leads to {} without TLS, which is only allowed between loopback hosts", printable(.0))]
    Insecure(String),
    #[error("the registry leads to a malformed address")]
    BadAddress,
    #[error("the registry redirects more than {0} times")]
    TooManyRedirects(usize),
    #[error("the registry's token service did not answer with a usable token")]
    NoToken,
    #[error("cannot read the credentials in {}: {cause}", path.display())]
    BadCredentials { path: PathBuf, cause: std::io::Error },
}

fn hint(status: u16) -> &'static str {
    match status {
        401 | 403 => "; check the name, and sign in with `docker login` if the image is private",
        404 => "; check the name and the tag",
        _ => "",
    }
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

/// One repository of a registry.
pub struct Repository<'a> {
    reference: &'a Reference,
    login: &'a Login,
    client: Client,
    /// The `Authorization` header obtained for the registry's latest challenge.
    authorization: RefCell<Option<String>>,
    progress: Progress<'a>,
}

impl<'a> Repository<'a> {
    pub fn new(reference: &'a Reference, login: &'a Login, progress: Progress<'a>) -> Self {
        Self {
            reference,
            login,
            client: Client::new(reference.authority()),
            authorization: RefCell::default(),
            progress,
        }
    }

    /// The manifest or index with this tag or digest.
    pub fn manifest(&self, version: &str) -> Result<impl Read + use<>, RegistryError> {
        self.fetch(&format!("manifests/{version}"), MANIFEST_TYPES)
    }

    pub fn blob(&self, digest: &OciDigest) -> Result<impl Read + use<>, RegistryError> {
        self.fetch(&format!("blobs/{digest}"), "*/*")
    }

    /// Any request may have to sign in, because a token can expire between two layers.
    fn fetch(&self, path: &str, accept: &str) -> Result<impl Read + use<>, RegistryError> {
        let url = format!("{}/v2/{}/{path}", self.client.origin(), self.reference.repository);
        let get = || self.client.get(&url, accept, self.authorization.borrow().as_deref());
        let mut reply = get()?;
        // A host that the registry redirects to has no say in where credentials go.
        if reply.response.status() == StatusCode::UNAUTHORIZED
            && !reply.is_cross_origin
            && let Some(challenge) = Challenge::best(reply.headers("www-authenticate"))
            && let Some(authorization) = self.authenticate(&challenge)?
        {
            self.authorization.replace(Some(authorization));
            reply = get()?;
        }
        Ok(self.require_success(reply)?.response.into_body().into_reader())
    }

    fn require_success(&self, reply: HttpResponse) -> Result<HttpResponse, RegistryError> {
        let status = reply.response.status();
        if status == StatusCode::OK {
            return Ok(reply);
        }
        let body = reply.json();
        let message = ["/errors/0/message", "/details"].iter().find_map(|&place| body.pointer(place));
        let detail = message.and_then(Value::as_str).map(|text| format!(" ({text})")).unwrap_or_default();
        Err(RegistryError::Refused { reference: self.reference.to_string(), status: status.as_u16(), detail })
    }
}
