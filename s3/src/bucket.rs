//! Requests about single objects.

use std::ops::Range;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use serde::Deserialize;
use ureq::http::{Method, Response, StatusCode};

use crate::service::{Call, encode_path, encode_query, parse};
use crate::session::Session;
use crate::{Error, Role, Scope, Service, credentials};

/// Holds a random value, by which a write whose answer was lost can be recognised.
const WRITE_ID: &str = "x-amz-meta-thawbox-write";

/// A bucket, as one set of credentials sees it. It checks no key: that is for the store.
pub struct Bucket {
    service: Arc<Service>,
    name: String,
    /// Without one, requests are signed with the operator's own credentials.
    session: Option<Session>,
    /// The keys and ids of the uploads that have been begun, and have failed to be aborted.
    pub(crate) abandoned: Mutex<Vec<(String, String)>>,
}

/// What the store knows about an object.
#[derive(Clone, Debug, PartialEq)]
pub(crate) struct Object {
    /// Its ETag, without quotes.
    pub version: String,
    /// Its length.
    pub size: u64,
    /// When it was stored, since the Unix epoch.
    pub stored: Duration,
}

/// What a write must find, or else fail with status 412, or 404 if the object is gone.
#[derive(Clone, Copy, Debug)]
pub enum Expect<'a> {
    /// Whatever is there.
    Anything,
    /// No object.
    Absent,
    /// An object with this version.
    Version(&'a str),
}

impl<'a> Expect<'a> {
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

/// The answer to a copy, or to the end of an upload.
#[derive(Deserialize)]
pub(crate) struct Tagged {
    #[serde(rename = "ETag")]
    pub tag: String,
}

impl Bucket {
    /// With the operator's own credentials.
    pub fn new(service: Arc<Service>, name: &str) -> Self {
        Self { service, name: name.into(), session: None, abandoned: Mutex::default() }
    }

    /// With credentials of `role` that reach only `scope`. They are fetched when they are first needed.
    pub(crate) fn confined(service: Arc<Service>, role: Role, scope: &Scope) -> Self {
        Self { session: Some(Session::new(role, scope.clone())), ..Self::new(service, &scope.bucket) }
    }

    /// Gets its role's credentials now, if it has a role.
    pub(crate) fn fetch_credentials(&self) -> Result<(), Error> {
        self.session.iter().try_for_each(|session| session.credentials(&self.service).map(drop))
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
        let response = self.send(&Call { object_limit: Some(limit), ..self.call(Method::GET, key, &[]) })?;
        let version = version_of(&response)?;
        Ok((response.into_body(), version))
    }

    /// The part of `range` that the object has, which must be at least a byte.
    pub fn read(&self, key: &str, range: Range<u64>, expect: Expect) -> Result<Vec<u8>, Error> {
        let mut call =
            Call { object_limit: Some(range.end - range.start), ..self.call(Method::GET, key, &[]) };
        call.headers.push(("range", format!("bytes={}-{}", range.start, range.end - 1)));
        call.headers.extend(expect.header());
        let response = self.send(&call)?;
        if range.start > 0 && response.status() != StatusCode::PARTIAL_CONTENT {
            return Err(Error::Malformed("range"));
        }
        Ok(response.into_body())
    }

    /// Stores an object in one request, and returns its version.
    pub fn put(&self, key: &str, body: &[u8], expect: Expect) -> Result<String, Error> {
        let id = write_id();
        let headers = expect.header().into_iter().chain([id.clone()]).collect();
        let sent = self.send(&Call { headers, body, ..self.call(Method::PUT, key, &[]) });
        sent.and_then(|response| version_of(&response)).or_else(|error| self.recognise(key, &id.1, error))
    }

    /// A conditional write that is sent again, because its answer was lost, conflicts with itself.
    pub(crate) fn recognise(&self, key: &str, id: &str, error: Error) -> Result<String, Error> {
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
        let headers = vec![
            ("x-amz-copy-source", format!("/{}/{}", self.name, encode_path(from))),
            ("x-amz-copy-source-if-match", format!("\"{version}\"")),
        ];
        let response = self.send(&Call { headers, ..self.call(Method::PUT, to, &[]) })?;
        Ok(unquote(&parse::<Tagged>(response.body(), "answer to a copy")?.tag))
    }

    /// Removes an object, which need not exist.
    pub(crate) fn delete(&self, key: &str) -> Result<(), Error> {
        self.send(&self.call(Method::DELETE, key, &[])).map(drop)
    }

    /// Removes an object unless it has been replaced. Not every store heeds the condition, so this looks first.
    pub(crate) fn delete_version(&self, key: &str, version: &str) -> Result<(), Error> {
        if self.head(key)?.is_none_or(|(current, _)| current != version) {
            return Ok(());
        }
        let headers = Vec::from_iter(Expect::Version(version).header());
        match self.send(&Call { headers, ..self.call(Method::DELETE, key, &[]) }) {
            Err(error) if error.is_conflict() => Ok(()),
            Err(error) if error.status() == Some(501) => self.delete(key),
            outcome => outcome.map(drop),
        }
    }

    pub(crate) fn call(&self, method: Method, key: &str, query: &[(&str, &str)]) -> Call<'static> {
        let mut url = format!("{}/{}", self.service.bucket_url(&self.name), encode_path(key));
        if !query.is_empty() {
            url = format!("{url}?{}", encode_query(query));
        }
        Call::new(method, url)
    }

    pub(crate) fn send(&self, call: &Call) -> Result<Response<Vec<u8>>, Error> {
        #[cfg(any(test, fuzzing))]
        if let Some(store) = &self.service.stand_in {
            return store.answer(call);
        }
        let Some(session) = &self.session else {
            return self.service.send("s3", call, &credentials::load()?);
        };
        let send = || self.service.send("s3", call, &session.credentials(&self.service)?);
        match send() {
            Err(error) if error.has_code(&["ExpiredToken", "InvalidAccessKeyId", "InvalidToken"]) => {
                session.forget();
                send()
            }
            outcome => outcome,
        }
    }
}

pub(crate) fn write_id() -> (&'static str, String) {
    (WRITE_ID, format!("{:032x}", fastrand::u128(..)))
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
