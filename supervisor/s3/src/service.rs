//! Signed requests, and their retries.

use std::collections::BTreeMap;
use std::path::Path;
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Mutex, OnceLock};
use std::time::{Duration, SystemTime};

use aws_credential_types::Credentials;
use aws_sigv4::http_request::{
    PayloadChecksumKind, PercentEncodingMode, SignableBody, SignableRequest, SigningSettings,
    UriPathNormalizationMode, sign,
};
use aws_sigv4::sign::v4::SigningParams;
use percent_encoding::{AsciiSet, NON_ALPHANUMERIC, utf8_percent_encode};
use thawbox_http_client::{Backoff, HttpClient};
use ureq::http::{self, Method, Response};

use crate::credentials::{profile_region, variable};
use crate::endpoint::{DEFAULT_REGION, is_region};
use crate::{CredentialSource, Endpoints, Error, lock, response};

/// How long a connection may be idle before its request fails.
const IDLE_TIMEOUT: Duration = Duration::from_secs(20);
/// No attempt begins later than this after the first.
const RETRY_DEADLINE: Duration = Duration::from_secs(30);
/// The size limit of a response that is not an object. A full page of the longest keys fits.
const MAX_DOCUMENT: u64 = 8 << 20;

const IN_QUERY: &AsciiSet = &NON_ALPHANUMERIC.remove(b'-').remove(b'.').remove(b'_').remove(b'~');
const IN_PATH: &AsciiSet = &IN_QUERY.remove(b'/');

/// Where a store is, and what it asks of requests.
#[derive(Clone, Debug, Default)]
pub struct StoreSettings {
    /// Its addresses.
    pub endpoints: Endpoints,
    /// The region to try first. The default is the profile's.
    pub region: Option<String>,
    /// The KMS key with which new objects are to be encrypted.
    pub kms_key: Option<String>,
    /// The `sts:ExternalId` that the role's trust policy asks for.
    pub external_id: Option<String>,
    /// Whether the operator agrees to pay for the use of others' buckets.
    pub requester_pays: bool,
}

/// An S3 store and its STS, with a pool of connections. Nothing is done until the first request.
pub struct Service {
    pub(crate) settings: StoreSettings,
    /// The operator's own.
    credentials: CredentialSource,
    home_region: OnceLock<String>,
    /// Those of the buckets that have turned out to be elsewhere.
    regions: Mutex<BTreeMap<String, String>>,
    http: OnceLock<HttpClient>,
    requests: AtomicU64,
    /// Blocks for as long as no request may be sent.
    pub(crate) gate: OnceLock<Box<dyn Fn() + Send + Sync>>,
    /// A fake store that answers every request in tests.
    #[cfg(any(test, fuzzing))]
    pub(crate) fake_store: Option<crate::fuzz::Store>,
}

/// One request, before it is signed.
pub(crate) struct S3Request<'a> {
    /// Without one, it is for STS.
    pub bucket: Option<&'a str>,
    pub method: Method,
    /// The encoded path within the bucket, and the query.
    pub target: String,
    pub headers: Vec<(String, String)>,
    pub body: &'a [u8],
    /// The size limit of the response's body, if that is an object.
    pub object_limit: Option<u64>,
}

impl<'a> S3Request<'a> {
    pub fn new(bucket: Option<&'a str>, method: Method, target: String) -> Self {
        Self { bucket, method, target, headers: Vec::new(), body: &[], object_limit: None }
    }

    pub fn with_headers<N: Into<String>>(mut self, headers: impl IntoIterator<Item = (N, String)>) -> Self {
        self.headers.extend(headers.into_iter().map(|(name, value)| (name.into(), value)));
        self
    }

    fn may_fail_late(&self) -> bool {
        self.method == Method::POST || self.headers.iter().any(|(name, _)| name == "x-amz-copy-source")
    }
}

/// A client that heeds `AWS_CA_BUNDLE`.
pub(crate) fn http_client(timeout: Duration) -> HttpClient {
    HttpClient::with_roots(timeout, variable("AWS_CA_BUNDLE").as_deref().map(Path::new))
}

impl Service {
    /// It signs with the operator's `credentials`, or has them assume a role.
    pub fn new(settings: StoreSettings, credentials: CredentialSource) -> Self {
        Self {
            settings,
            credentials,
            home_region: OnceLock::new(),
            regions: Mutex::default(),
            http: OnceLock::new(),
            requests: 0.into(),
            gate: OnceLock::new(),
            #[cfg(any(test, fuzzing))]
            fake_store: None,
        }
    }

    /// How many requests have been sent, retries included.
    pub fn requests(&self) -> u64 {
        self.requests.load(Ordering::Relaxed)
    }

    pub(crate) fn home_region(&self) -> &str {
        let in_profile = || profile_region().filter(|name| is_region(name));
        self.home_region
            .get_or_init(|| self.settings.region.clone().or_else(in_profile).unwrap_or(DEFAULT_REGION.into()))
    }

    /// As [`Self::send`], with the operator's own credentials.
    pub(crate) fn send_as_operator(&self, call: &S3Request) -> Result<Response<Vec<u8>>, Error> {
        match self.send(call, &self.credentials.load()?) {
            Err(error) if error.rejects_credentials() && self.credentials.invalidate() => {
                self.send(call, &self.credentials.load()?)
            }
            outcome => outcome,
        }
    }

    /// Sends a request, follows its bucket to another region, and retries transient failures.
    pub(crate) fn send(
        &self,
        call: &S3Request,
        credentials: &Credentials,
    ) -> Result<Response<Vec<u8>>, Error> {
        let attempts = variable("AWS_MAX_ATTEMPTS").and_then(|text| text.parse().ok());
        let mut backoff = Backoff::new(RETRY_DEADLINE, attempts.unwrap_or(u32::MAX));
        let known = call.bucket.and_then(|bucket| lock(&self.regions).get(bucket).cloned());
        let mut region = known.unwrap_or_else(|| self.home_region().into());
        let mut has_moved = false;
        loop {
            let error = match self.attempt(call, &region, credentials) {
                Ok(response) => return Ok(response),
                Err(error) => error,
            };
            if !has_moved
                && let Some(bucket) = call.bucket
                && let Some(found) = self.find_region(call, &error, &region, credentials)
            {
                lock(&self.regions).insert(bucket.into(), found.clone());
                region = found;
                has_moved = true;
                continue;
            }
            // A multipart upload that has lost a race can only be begun again.
            let is_lost = call.method == Method::POST && error.is_conflict();
            if is_lost
                || !error.is_transient()
                || !backoff.wait(error.refusal().and_then(|refusal| refusal.retry_after))
            {
                return Err(error);
            }
            tracing::debug!(%error, "retrying an S3 request");
        }
    }

    /// The bucket's region, if `error` comes of that not being the one that was `tried`.
    fn find_region(
        &self,
        call: &S3Request,
        error: &Error,
        tried: &str,
        credentials: &Credentials,
    ) -> Option<String> {
        let refusal = error.refusal().filter(|refusal| matches!(refusal.status, 301 | 307 | 400))?;
        if !self.settings.endpoints.serves_other_regions() {
            return None;
        }
        // An answer to HEAD has no body, and only the bucket's own is sure to have the header.
        let ask_bucket = || {
            let head = S3Request::new(call.bucket, Method::HEAD, "/".into());
            (call.method == Method::HEAD)
                .then(|| self.attempt(&head, tried, credentials))?
                .err()?
                .refusal()?
                .region
                .clone()
        };
        refusal.region.clone().or_else(ask_bucket).filter(|found| found != tried)
    }

    fn attempt(
        &self,
        call: &S3Request,
        region: &str,
        credentials: &Credentials,
    ) -> Result<Response<Vec<u8>>, Error> {
        if let Some(gate) = self.gate.get() {
            gate();
        }
        let request = self.signed(call, region, credentials).ok_or(Error::Unsignable)?;
        let host = request.uri().authority().map(ToString::to_string).unwrap_or_default();
        let unreachable = |cause| match cause {
            ureq::Error::BodyExceedsLimit(limit) => Error::TooLarge(limit - 1),
            cause => Error::Unreachable { host: host.clone(), cause: Box::new(cause) },
        };
        let agent = self
            .http
            .get_or_init(|| http_client(IDLE_TIMEOUT))
            .agent_for(request.uri())
            .map_err(unreachable)?;
        self.requests.fetch_add(1, Ordering::Relaxed);
        let sent = match call.method {
            Method::PUT | Method::POST => agent.run(request.map(|()| call.body)),
            _ => agent.run(request),
        };
        let (head, mut body) = sent.map_err(unreachable)?.into_parts();
        let object_limit = call.object_limit.filter(|_| head.status.is_success());
        let limit = object_limit.unwrap_or(MAX_DOCUMENT) + 1;
        let response =
            Response::from_parts(head, body.with_config().limit(limit).read_to_vec().map_err(unreachable)?);
        let refusal = response::refusal(&response, call.may_fail_late(), credentials);
        refusal.map_or(Ok(response), |refusal| Err(Error::Refused { host, refusal: Box::new(refusal) }))
    }

    fn signed(&self, call: &S3Request, region: &str, credentials: &Credentials) -> Option<http::Request<()>> {
        let (api, base) = match call.bucket {
            Some(bucket) => ("s3", self.settings.endpoints.bucket_url(bucket, region)),
            None => ("sts", self.settings.endpoints.sts_origin(region)),
        };
        let url = base + &call.target;
        let mut settings = SigningSettings::default();
        settings.percent_encoding_mode = PercentEncodingMode::Single;
        settings.uri_path_normalization_mode = UriPathNormalizationMode::Disabled;
        settings.payload_checksum_kind = PayloadChecksumKind::XAmzSha256;
        let identity = credentials.clone().into();
        let parameters = SigningParams::builder().identity(&identity).region(region).name(api);
        let parameters = parameters.time(SystemTime::now()).settings(settings).build().ok()?.into();
        let headers = || call.headers.iter().map(|(name, value)| (name.as_str(), value.as_str()));
        let body = SignableBody::Bytes(call.body);
        let signable = SignableRequest::new(call.method.as_str(), url.as_str(), headers(), body).ok()?;
        let (signature, _) = sign(signable, &parameters).ok()?.into_parts();
        let mut request = http::Request::builder().method(call.method.clone()).uri(&url);
        for (name, value) in headers().chain(signature.headers()) {
            request = request.header(name, value);
        }
        request.body(()).ok()
    }
}

pub(crate) fn encode_path(path: &str) -> String {
    utf8_percent_encode(path, IN_PATH).to_string()
}

pub(crate) fn encode_query(pairs: &[(&str, &str)]) -> String {
    let encode = |(name, value): &(&str, &str)| format!("{name}={}", utf8_percent_encode(value, IN_QUERY));
    pairs.iter().map(encode).collect::<Vec<_>>().join("&")
}
