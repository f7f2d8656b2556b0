//! Fetches manifests and blobs from a registry that follows the OCI distribution specification.

mod challenge;
mod credentials;
mod http;
mod reference;
mod sign_in;

use std::cell::RefCell;
use std::io::Read;
use std::path::PathBuf;

use serde_json::Value;
use thawbox_store::Progress;
use ureq::http::StatusCode;

use crate::import::Checksum;
use crate::shown;
use challenge::Challenge;
use http::{Answer, Client};
pub use reference::{Reference, is_reference};

const MANIFEST_TYPES: &str = "application/vnd.oci.image.index.v1+json, \
                              application/vnd.oci.image.manifest.v1+json, \
                              application/vnd.docker.distribution.manifest.list.v2+json, \
                              application/vnd.docker.distribution.manifest.v2+json";

/// Why a registry did not hand something over.
#[derive(Debug, thiserror::Error)]
#[allow(missing_docs, reason = "the messages say it")]
pub enum RegistryError {
    #[error("cannot reach {}: {}", shown(host), shown(cause))]
    Unreachable { host: String, cause: Box<ureq::Error> },
    #[error("cannot pull {reference}: the registry answered {status}{}{}", shown(detail), advice(*status))]
    Refused { reference: String, status: u16, detail: String },
    #[error("the registry leads to {} without TLS, which is only allowed between loopback hosts", shown(.0))]
    Insecure(String),
    #[error("the registry leads to a malformed address")]
    BadAddress,
    #[error("the registry redirects more than {} times", http::MAX_REDIRECTS)]
    TooManyRedirects,
    #[error("the registry's token service did not answer with a usable token")]
    NoToken,
    #[error("cannot read the credentials in {}: {cause}", path.display())]
    BadCredentials { path: PathBuf, cause: std::io::Error },
}

fn advice(status: u16) -> &'static str {
    match status {
        401 | 403 => "; check the name, and sign in with `docker login` if the image is private",
        404 => "; check the name and the tag",
        _ => "",
    }
}

/// One repository of a registry.
pub struct Repository<'a> {
    reference: &'a Reference,
    client: Client,
    /// The header that the registry's latest challenge led to.
    authorization: RefCell<Option<String>>,
    progress: Progress<'a>,
}

impl<'a> Repository<'a> {
    pub fn new(reference: &'a Reference, progress: Progress<'a>) -> Self {
        Self {
            reference,
            client: Client::new(reference.authority()),
            authorization: RefCell::default(),
            progress,
        }
    }

    /// The manifest or index with this tag or digest.
    pub fn manifest(&self, version: &str) -> Result<impl Read + use<>, RegistryError> {
        self.fetch(&format!("manifests/{version}"), MANIFEST_TYPES)
    }

    pub fn blob(&self, digest: &Checksum) -> Result<impl Read + use<>, RegistryError> {
        self.fetch(&format!("blobs/{digest}"), "*/*")
    }

    /// Any request may have to sign in, because a token can expire between two layers.
    fn fetch(&self, path: &str, accept: &str) -> Result<impl Read + use<>, RegistryError> {
        let url = format!("{}/v2/{}/{path}", self.client.origin(), self.reference.repository);
        let get = || self.client.get(&url, accept, self.authorization.borrow().as_deref());
        let mut answer = get()?;
        // A host that the registry redirects to has no say in where credentials go.
        if answer.response.status() == StatusCode::UNAUTHORIZED
            && !answer.from_elsewhere
            && let Some(challenge) = Challenge::best(answer.headers("www-authenticate"))
            && let Some(authorization) = self.sign_in(&challenge)?
        {
            self.authorization.replace(Some(authorization));
            answer = get()?;
        }
        Ok(self.accepted(answer)?.response.into_body().into_reader())
    }

    fn accepted(&self, answer: Answer) -> Result<Answer, RegistryError> {
        let status = answer.response.status();
        if status == StatusCode::OK {
            return Ok(answer);
        }
        let body = answer.json();
        let message = ["/errors/0/message", "/details"].iter().find_map(|&place| body.pointer(place));
        let detail = message.and_then(Value::as_str).map(|text| format!(" ({text})")).unwrap_or_default();
        Err(RegistryError::Refused { reference: self.reference.to_string(), status: status.as_u16(), detail })
    }
}
