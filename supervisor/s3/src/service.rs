//! Signed requests, and their retries.

use std::str::FromStr;
use std::sync::OnceLock;
use std::sync::atomic::{AtomicU64, Ordering};
use std::thread;
use std::time::{Duration, Instant, SystemTime};

use aws_credential_types::Credentials;
use aws_sigv4::http_request::{
    PayloadChecksumKind, PercentEncodingMode, SignableBody, SignableRequest, SigningSettings,
    UriPathNormalizationMode, sign,
};
use aws_sigv4::sign::v4::SigningParams;
use percent_encoding::{AsciiSet, NON_ALPHANUMERIC, utf8_percent_encode};
use serde::Deserialize;
use serde::de::DeserializeOwned;
use thawbox_http_client::HttpClient;
use ureq::http::{self, Method, Response, Uri};

use crate::CredentialSource;
use crate::Error;

/// How long a connection may be idle before its request fails.
const IDLE_TIMEOUT: Duration = Duration::from_secs(20);
const MAX_ATTEMPTS: u32 = 8;
/// No attempt begins later than this after the first.
const RETRY_DEADLINE: Duration = Duration::from_secs(30);
const FIRST_BACKOFF: Duration = Duration::from_millis(100);
const MAX_BACKOFF: Duration = Duration::from_secs(2);
/// The size limit of a response that is not an object. A full page of the longest keys fits.
const MAX_DOCUMENT: u64 = 8 << 20;
const MAX_MESSAGE_CHARS: usize = 300;

const IN_QUERY: &AsciiSet = &NON_ALPHANUMERIC.remove(b'-').remove(b'.').remove(b'_').remove(b'~');
const IN_PATH: &AsciiSet = &IN_QUERY.remove(b'/');

/// `SCHEME://HOST[:PORT]`, without a port that the scheme implies.
#[derive(Clone, Debug)]
pub struct Endpoint(String);

impl FromStr for Endpoint {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self, Error> {
        let origin = |uri: Uri| {
            let scheme = uri.scheme_str()?;
            let authority = uri.authority()?.as_str();
            let implied = [("http", ":80"), ("https", ":443")].into_iter().find(|pair| pair.0 == scheme)?.1;
            let is_bare = uri.path() == "/" && uri.query().is_none() && !authority.contains('@');
            is_bare.then(|| format!("{scheme}://{}", authority.strip_suffix(implied).unwrap_or(authority)))
        };
        // What comes before an `@` may be a password.
        let without_password = || text.rsplit('@').next().unwrap_or_default().to_owned();
        text.parse().ok().and_then(origin).map(Self).ok_or_else(|| Error::BadEndpoint(without_password()))
    }
}

/// An S3 store and its STS, with a pool of connections. Nothing is done until the first request.
pub struct Service {
    endpoint: Option<Endpoint>,
    sts_endpoint: Option<Endpoint>,
    region: String,
    /// The operator's own.
    pub(crate) credentials: CredentialSource,
    http: OnceLock<HttpClient>,
    requests: AtomicU64,
    /// A fake store that answers every request in tests.
    #[cfg(any(test, fuzzing))]
    pub(crate) fake_store: Option<crate::fuzz::Store>,
}

/// One request, before it is signed.
pub(crate) struct S3Request<'a> {
    pub method: Method,
    pub url: String,
    pub headers: Vec<(&'static str, String)>,
    pub body: &'a [u8],
    /// The size limit of the response's body, if that is an object.
    pub object_limit: Option<u64>,
}

impl S3Request<'_> {
    pub fn new(method: Method, url: String) -> Self {
        Self { method, url, headers: Vec::new(), body: &[], object_limit: None }
    }
}

impl Service {
    /// Without an `endpoint` it is AWS. STS is at the same place, unless `sts_endpoint` says otherwise.
    pub fn new(endpoint: Option<Endpoint>, sts_endpoint: Option<Endpoint>, region: &str) -> Self {
        let sts_endpoint = sts_endpoint.or(endpoint.clone());
        Self {
            endpoint,
            sts_endpoint,
            region: region.into(),
            credentials: CredentialSource::from_env(),
            http: OnceLock::new(),
            requests: 0.into(),
            #[cfg(any(test, fuzzing))]
            fake_store: None,
        }
    }

    /// How many requests have been sent, retries included.
    pub fn requests(&self) -> u64 {
        self.requests.load(Ordering::Relaxed)
    }

    /// Takes the operator's credentials from `credentials`, and not from this process's environment.
    pub fn with_credentials(self, credentials: CredentialSource) -> Self {
        Self { credentials, ..self }
    }

    pub(crate) fn bucket_url(&self, bucket: &str) -> String {
        match &self.endpoint {
            Some(Endpoint(origin)) => format!("{origin}/{bucket}"),
            // AWS's certificate covers only one label before its own name.
            None if bucket.contains('.') => format!("https://s3.{}/{bucket}", self.aws_domain()),
            None => format!("https://{bucket}.s3.{}", self.aws_domain()),
        }
    }

    pub(crate) fn sts_url(&self) -> String {
        match &self.sts_endpoint {
            Some(Endpoint(origin)) => format!("{origin}/"),
            None => format!("https://sts.{}/", self.aws_domain()),
        }
    }

    fn aws_domain(&self) -> String {
        format!("{}.amazonaws.com{}", self.region, if self.region.starts_with("cn-") { ".cn" } else { "" })
    }

    /// Sends a request to the `api` `s3` or `sts`, and retries transient failures with exponential backoff.
    pub(crate) fn send(
        &self,
        api: &str,
        call: &S3Request,
        credentials: &Credentials,
    ) -> Result<Response<Vec<u8>>, Error> {
        let began = Instant::now();
        let mut backoff = FIRST_BACKOFF;
        let mut attempts = 1;
        loop {
            match self.attempt(api, call, credentials) {
                Err(error)
                    if error.is_transient()
                        && attempts < MAX_ATTEMPTS
                        && began.elapsed() < RETRY_DEADLINE =>
                {
                    tracing::debug!(%error, attempts, "retrying an S3 request");
                    thread::sleep(backoff.mul_f32(0.5 + fastrand::f32() / 2.0));
                    backoff = MAX_BACKOFF.min(2 * backoff);
                    attempts += 1;
                }
                outcome => return outcome,
            }
        }
    }

    fn attempt(
        &self,
        api: &str,
        call: &S3Request,
        credentials: &Credentials,
    ) -> Result<Response<Vec<u8>>, Error> {
        let request = self.signed(api, call, credentials).ok_or(Error::Unsignable)?;
        let host = request.uri().authority().map(ToString::to_string).unwrap_or_default();
        let agent = self.http.get_or_init(|| HttpClient::new(IDLE_TIMEOUT)).agent_for(request.uri());
        let unreachable = |cause| match cause {
            ureq::Error::BodyExceedsLimit(limit) => Error::TooLarge(limit - 1),
            cause => Error::Unreachable { host: host.clone(), cause: Box::new(cause) },
        };
        self.requests.fetch_add(1, Ordering::Relaxed);
        let sent = match call.method {
            Method::PUT | Method::POST => agent.run(request.map(|()| call.body)),
            _ => agent.run(request),
        };
        let (head, mut body) = sent.map_err(unreachable)?.into_parts();
        let object_limit = call.object_limit.filter(|_| head.status.is_success());
        let limit = object_limit.unwrap_or(MAX_DOCUMENT) + 1;
        let body = body.with_config().limit(limit).read_to_vec().map_err(unreachable)?;
        // A copy, or the end of an upload, can fail after its status has been sent.
        let may_fail_late = matches!(call.method, Method::PUT | Method::POST);
        let error_response =
            (may_fail_late || !head.status.is_success()).then(|| ErrorResponse::of(&body)).flatten();
        if head.status.is_success() && error_response.is_none() {
            return Ok(Response::from_parts(head, body));
        }
        let reason = head.status.canonical_reason().unwrap_or_default();
        let (code, message) = error_response.unwrap_or((reason.into(), "no reason was given".into()));
        let code = redact(code, credentials);
        let message = redact(message, credentials);
        Err(Error::Refused { host, status: head.status.as_u16(), code, message })
    }

    fn signed(&self, api: &str, call: &S3Request, credentials: &Credentials) -> Option<http::Request<()>> {
        let mut settings = SigningSettings::default();
        settings.percent_encoding_mode = PercentEncodingMode::Single;
        settings.uri_path_normalization_mode = UriPathNormalizationMode::Disabled;
        settings.payload_checksum_kind = PayloadChecksumKind::XAmzSha256;
        let identity = credentials.clone().into();
        let parameters = SigningParams::builder().identity(&identity).region(&self.region).name(api);
        let parameters = parameters.time(SystemTime::now()).settings(settings).build().ok()?.into();
        let headers = || call.headers.iter().map(|(name, value)| (*name, value.as_str()));
        let body = SignableBody::Bytes(call.body);
        let signable = SignableRequest::new(call.method.as_str(), call.url.as_str(), headers(), body).ok()?;
        let (signature, _) = sign(signable, &parameters).ok()?.into_parts();
        let mut request = http::Request::builder().method(call.method.clone()).uri(&call.url);
        for (name, value) in headers().chain(signature.headers()) {
            request = request.header(name, value);
        }
        request.body(()).ok()
    }
}

/// S3's `Error` document, or STS's, which wraps one.
#[derive(Deserialize)]
#[serde(rename_all = "PascalCase")]
struct ErrorResponse {
    code: Option<String>,
    message: Option<String>,
    error: Option<Box<ErrorResponse>>,
}

impl ErrorResponse {
    fn of(body: &[u8]) -> Option<(String, String)> {
        let outer: Self = parse(body, "error").ok()?;
        let Self { code, message, .. } = if let Some(inner) = outer.error { *inner } else { outer };
        Some((code?, message.unwrap_or_default()))
    }
}

/// A store may quote the request that it refuses.
fn redact(mut text: String, credentials: &Credentials) -> String {
    let secrets = [credentials.access_key_id(), credentials.secret_access_key()];
    for secret in credentials.session_token().into_iter().chain(secrets) {
        text = text.replace(secret, "***");
    }
    text.chars().map(|next| if next.is_control() { ' ' } else { next }).take(MAX_MESSAGE_CHARS).collect()
}

/// Reads an XML document, which errors call `what`.
pub(crate) fn parse<T: DeserializeOwned>(body: &[u8], what: &'static str) -> Result<T, Error> {
    quick_xml::de::from_reader(body).or(Err(Error::Malformed(what)))
}

pub(crate) fn encode_path(path: &str) -> String {
    utf8_percent_encode(path, IN_PATH).to_string()
}

pub(crate) fn encode_query(pairs: &[(&str, &str)]) -> String {
    let encode = |(name, value): &(&str, &str)| format!("{name}={}", utf8_percent_encode(value, IN_QUERY));
    pairs.iter().map(encode).collect::<Vec<_>>().join("&")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_endpoint_is_an_origin_and_an_error_shows_no_password() {
        assert_eq!("https://store.example:443/".parse::<Endpoint>().unwrap().0, "https://store.example");
        for text in ["store:9000", "ftp://store", "http://store/path", "http://me:hunter2@store", ""] {
            let error = text.parse::<Endpoint>().unwrap_err().to_string();
            assert!(error.contains("not an S3 endpoint") && !error.contains("hunter2"), "{error}");
        }
    }

    #[test]
    fn aws_is_addressed_by_bucket_and_region() {
        let service = Service::new(None, None, "eu-west-1");
        assert_eq!(service.bucket_url("agents"), "https://agents.s3.eu-west-1.amazonaws.com");
        assert_eq!(service.bucket_url("a.b"), "https://s3.eu-west-1.amazonaws.com/a.b");
        assert_eq!(service.sts_url(), "https://sts.eu-west-1.amazonaws.com/");
    }

    #[test]
    fn a_refusal_is_quoted_without_credentials_or_escapes() {
        let body =
            b"<ErrorResponse><Error><Code>Bad</Code><Message>KEY\ntoken</Message></Error></ErrorResponse>";
        let (code, message) = ErrorResponse::of(body).unwrap();
        let credentials = Credentials::new("KEY", "secret", Some("token".into()), None, "test");
        assert_eq!((code.as_str(), redact(message, &credentials).as_str()), ("Bad", "*** ***"));
    }
}
