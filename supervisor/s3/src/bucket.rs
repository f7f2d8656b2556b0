//! Requests about single objects.

use std::ops::Range;
use std::sync::Arc;
use std::time::Duration;

use base64::prelude::{BASE64_STANDARD, Engine};
use md5::{Digest, Md5};
use serde::Deserialize;
use ureq::http::{Method, Response, StatusCode};

use crate::response::parse;
use crate::service::{S3Request, encode_path, encode_query};
use crate::session::Session;
use crate::{Error, Role, Scope, Service, listing};

/// A metadata header with a random id, which identifies a write whose response was lost.
const WRITE_ID: &str = "x-amz-meta-thawbox-write";
/// What a copy with another content type keeps of the original, beside `x-amz-meta-*`.
const KEPT_HEADERS: [&str; 5] =
    ["cache-control", "content-disposition", "content-encoding", "content-language", "expires"];

/// A client for one bucket, with one set of credentials. It does not validate keys: the store does.
pub struct Bucket {
    service: Arc<Service>,
    name: String,
    /// Without one, requests are signed with the operator's own credentials.
    session: Option<Session>,
    /// A random prefix of the ids of all writes through this client.
    writer: String,
}

/// What the store knows about an object.
#[derive(Clone, Debug, PartialEq)]
pub struct Object {
    /// Its ETag, without quotes.
    pub version: String,
    /// Its length.
    pub size: u64,
    /// When it was stored, since the Unix epoch.
    pub stored: Duration,
}

/// The condition on a request. If it does not hold, the request fails with status 412, or 404 if the object is
/// gone.
#[derive(Clone, Copy, Debug)]
pub enum Precondition<'a> {
    /// No condition.
    Anything,
    /// The object must not exist: `If-None-Match: *`.
    Absent,
    /// The object must have this ETag: `If-Match`.
    Version(&'a str),
}

impl<'a> Precondition<'a> {
    pub(crate) fn of(version: Option<&'a str>) -> Self {
        version.map_or(Self::Absent, Self::Version)
    }

    pub(crate) fn header(self) -> Option<(&'static str, String)> {
        match self {
            Self::Anything => None,
            Self::Absent => Some(("if-none-match", "*".into())),
            Self::Version(version) => Some(("if-match", format!("\"{version}\""))),
        }
    }
}

/// The body of the response to `CopyObject` or `CompleteMultipartUpload`.
#[derive(Deserialize)]
pub(crate) struct EtagResult {
    #[serde(rename = "ETag")]
    pub tag: String,
}

impl Bucket {
    /// With the operator's own credentials.
    pub fn new(service: Arc<Service>, name: &str) -> Self {
        Self { service, name: name.into(), session: None, writer: format!("{:016x}", fastrand::u64(..)) }
    }

    pub(crate) fn url(&self) -> String {
        self.service.settings.endpoints.bucket_url(&self.name, self.service.home_region())
    }

    /// With credentials of `role` that reach only `scope`. They are fetched when they are first needed.
    pub(crate) fn with_role(service: Arc<Service>, role: Role, scope: &Scope) -> Self {
        Self { session: Some(Session::new(role, scope.clone())), ..Self::new(service, &scope.bucket) }
    }

    /// Gets its role's credentials now, if it has a role.
    pub(crate) fn fetch_credentials(&self) -> Result<(), Error> {
        if let Some(session) = &self.session {
            session.credentials(&self.service)?;
        }
        Ok(())
    }

    /// An object's version and length, if it exists.
    pub fn head(&self, key: &str) -> Result<Option<(String, u64)>, Error> {
        let response = match self.send(&self.call(Method::HEAD, key, &[])) {
            Err(error) if error.is_missing() => return Ok(None),
            response => response?,
        };
        let size = header(&response, "content-length").and_then(|text| text.parse().ok());
        Ok(Some((version_of(&response)?, size.ok_or(Error::Malformed("length"))?)))
    }

    /// A whole object of at most `limit` bytes, and its version.
    pub fn get(&self, key: &str, limit: u64) -> Result<(Vec<u8>, String), Error> {
        let response =
            self.send(&S3Request { object_limit: Some(limit), ..self.call(Method::GET, key, &[]) })?;
        let version = version_of(&response)?;
        Ok((response.into_body(), version))
    }

    /// The part of `range` that the object has, which must be at least a byte.
    pub fn read(&self, key: &str, range: Range<u64>, precondition: Precondition) -> Result<Vec<u8>, Error> {
        let call =
            S3Request { object_limit: Some(range.end - range.start), ..self.call(Method::GET, key, &[]) };
        let call = call.with_headers([("range", format!("bytes={}-{}", range.start, range.end - 1))]);
        let response = self.send(&call.with_headers(precondition.header()))?;
        if range.start > 0 && response.status() != StatusCode::PARTIAL_CONTENT {
            return Err(Error::Malformed("range"));
        }
        // A store that ignores the condition would mix two versions in one file.
        if let Precondition::Version(version) = precondition
            && header(&response, "etag").is_some_and(|found| unquote(found) != version)
        {
            return Err(Error::Replaced);
        }
        Ok(response.into_body())
    }

    /// Stores an object in one request, and returns its version.
    pub fn put(&self, key: &str, body: &[u8], precondition: Precondition) -> Result<String, Error> {
        let id = self.write_id();
        let call = self.put_call(key, &[], body).with_headers(self.new_object_headers(key));
        let sent = self.send(&call.with_headers(precondition.header()).with_headers([id.clone()]));
        sent.and_then(|response| version_of(&response))
            .or_else(|error| self.recover_own_write(key, &id.1, error))
    }

    /// A bucket with Object Lock takes no content without its checksum.
    pub(crate) fn put_call<'a>(&'a self, key: &str, query: &[(&str, &str)], body: &'a [u8]) -> S3Request<'a> {
        let checksum = ("content-md5", BASE64_STANDARD.encode(Md5::digest(body)));
        S3Request { body, ..self.call(Method::PUT, key, query) }.with_headers([checksum])
    }

    /// The content type that suits `key`, and the encryption that the settings ask for.
    pub(crate) fn new_object_headers(&self, key: &str) -> Vec<(&'static str, String)> {
        let mut headers = vec![("content-type", content_type(key).into())];
        if let Some(kms_key) = &self.service.settings.kms_key {
            headers.push(("x-amz-server-side-encryption", "aws:kms".into()));
            headers.push(("x-amz-server-side-encryption-aws-kms-key-id", kms_key.clone()));
        }
        headers
    }

    pub(crate) fn write_id(&self) -> (&'static str, String) {
        (WRITE_ID, format!("{}{:016x}", self.writer, fastrand::u64(..)))
    }

    /// The object's version, if it exists and was written through this `Bucket`.
    pub(crate) fn own_version(&self, key: &str) -> Result<Option<String>, Error> {
        let response = match self.send(&self.call(Method::HEAD, key, &[])) {
            // AWS answers 403 for a missing object, if the credentials may list only a prefix.
            Err(error) if error.is_missing() || error.is_denied() => return Ok(None),
            response => response?,
        };
        let is_own = header(&response, WRITE_ID).is_some_and(|id| id.starts_with(&self.writer));
        is_own.then(|| version_of(&response)).transpose()
    }

    /// Turns a conflict into a success if the object is the one that the write `id` stored: a conditional write
    /// that is retried after a lost response conflicts with itself.
    pub(crate) fn recover_own_write(&self, key: &str, id: &str, error: Error) -> Result<String, Error> {
        if !error.is_conflict() {
            return Err(error);
        }
        match self.send(&self.call(Method::HEAD, key, &[])) {
            Ok(response) if header(&response, WRITE_ID) == Some(id) => version_of(&response),
            _ => Err(error),
        }
    }

    /// Copies one version of an object of up to 5 GiB inside the store, and returns the copy's version.
    pub(crate) fn copy(&self, from: &str, version: &str, to: &str) -> Result<String, Error> {
        let mut call =
            self.call(Method::PUT, to, &[]).with_headers(self.new_object_headers(to)).with_headers([
                ("x-amz-copy-source", format!("/{}/{}", self.name, encode_path(from))),
                ("x-amz-copy-source-if-match", format!("\"{version}\"")),
            ]);
        // Programs write `page.tmp`, and rename it to `page.html`. S3 replaces all of the metadata, or none.
        if content_type(from) != content_type(to) {
            let original = self.send(&self.call(Method::HEAD, from, &[]))?;
            let kept = original.headers().iter().filter_map(|(name, value)| {
                let is_kept =
                    KEPT_HEADERS.contains(&name.as_str()) || name.as_str().starts_with("x-amz-meta-");
                Some((name.as_str(), value.to_str().ok().filter(|_| is_kept)?.into()))
            });
            call = call.with_headers(kept.chain([("x-amz-metadata-directive", "REPLACE".into())]));
        }
        let response = self.send(&call)?;
        Ok(unquote(&parse::<EtagResult>(response.body(), "answer to a copy")?.tag))
    }

    /// All objects under `prefix`, by the rest of their keys.
    pub fn list(&self, prefix: &str) -> Result<Vec<(String, Object)>, Error> {
        let mut objects = Vec::new();
        let keep = |key, object| {
            objects.push((key, object));
            true
        };
        listing::walk(self, prefix, keep).map(|()| objects)
    }

    /// Removes an object, which need not exist.
    pub fn delete(&self, key: &str) -> Result<(), Error> {
        self.send(&self.call(Method::DELETE, key, &[])).map(drop)
    }

    /// Removes an object unless it has been replaced. Not every store heeds the condition, so this looks first.
    pub(crate) fn delete_version(&self, key: &str, version: &str) -> Result<(), Error> {
        if self.head(key)?.is_none_or(|(current, _)| current != version) {
            return Ok(());
        }
        match self
            .send(&self.call(Method::DELETE, key, &[]).with_headers(Precondition::Version(version).header()))
        {
            Err(error) if error.is_conflict() => Ok(()),
            Err(error) if error.status() == Some(501) => self.delete(key),
            outcome => outcome.map(drop),
        }
    }

    /// Aborts a multipart upload, which need not exist.
    pub(crate) fn abort_upload(&self, key: &str, id: &str) -> Result<(), Error> {
        match self.send(&self.call(Method::DELETE, key, &[("uploadId", id)])) {
            Err(error) if error.is_missing() => Ok(()),
            outcome => outcome.map(drop),
        }
    }

    pub(crate) fn call(&self, method: Method, key: &str, query: &[(&str, &str)]) -> S3Request<'_> {
        let mut target = format!("/{}", encode_path(key));
        if !query.is_empty() {
            target = format!("{target}?{}", encode_query(query));
        }
        let payer = self.service.settings.requester_pays.then(|| ("x-amz-request-payer", "requester".into()));
        S3Request::new(Some(&self.name), method, target).with_headers(payer)
    }

    pub(crate) fn send(&self, call: &S3Request) -> Result<Response<Vec<u8>>, Error> {
        #[cfg(any(test, fuzzing))]
        if let Some(store) = &self.service.fake_store {
            return store.answer(call);
        }
        match &self.session {
            Some(session) => session.send(&self.service, call),
            None => self.service.send_as_operator(call),
        }
    }
}

fn content_type(key: &str) -> &'static str {
    let extension = key.rsplit_once('.').map_or("", |(_, extension)| extension);
    mime_guess::from_ext(extension).first_raw().unwrap_or("application/octet-stream")
}

pub(crate) fn version_of(response: &Response<Vec<u8>>) -> Result<String, Error> {
    header(response, "etag").map(unquote).ok_or(Error::Malformed("ETag"))
}

pub(crate) fn unquote(tag: &str) -> String {
    tag.trim_matches('"').into()
}

fn header<'a>(response: &'a Response<Vec<u8>>, name: &str) -> Option<&'a str> {
    response.headers().get(name)?.to_str().ok()
}
