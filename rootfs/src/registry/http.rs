//! HTTP with the rules for where requests and credentials may go.

use std::io::Read;
use std::time::Duration;

use serde_json::Value;
use thawbox_http_client::{HttpClient, is_loopback};
use ureq::Body;
use ureq::http::{Response, StatusCode, Uri};
use url::Url;

use super::RegistryError;

const MAX_REDIRECTS: usize = 10;
const IDLE_TIMEOUT: Duration = Duration::from_secs(60);
/// The size limit of a token's or an error's JSON.
const MAX_JSON_BYTES: u64 = 1 << 20;

/// A client for one registry and the hosts that it refers to.
pub struct Client {
    origin: String,
    registry_is_loopback: bool,
    http: HttpClient,
}

pub struct HttpResponse {
    pub response: Response<Body>,
    /// The `SCHEME://HOST[:PORT]` that has answered, after any redirects.
    pub origin: String,
}

impl HttpResponse {
    pub fn headers(&self, name: &str) -> impl Iterator<Item = &str> {
        self.response.headers().get_all(name).into_iter().filter_map(|value| value.to_str().ok())
    }

    /// Null if the body is anything else.
    pub fn json(self) -> Value {
        serde_json::from_reader(self.response.into_body().into_reader().take(MAX_JSON_BYTES))
            .unwrap_or_default()
    }
}

impl Client {
    /// For a registry on loopback, finds out whether it speaks TLS.
    pub fn new(authority: &str) -> Self {
        let http = HttpClient::new(IDLE_TIMEOUT);
        let probe = format!("http://{authority}/v2/").parse().ok().filter(is_loopback);
        let registry_is_loopback = probe.is_some();
        // A TLS server answers plain HTTP with this status, or hangs up.
        let is_plain = probe
            .and_then(|uri| http.without_proxy().get(&uri).call().ok())
            .is_some_and(|response| response.status() != StatusCode::BAD_REQUEST);
        let origin = format!("{}://{authority}", if is_plain { "http" } else { "https" });
        Self { origin, registry_is_loopback, http }
    }

    /// The registry's `SCHEME://AUTHORITY`.
    pub fn origin(&self) -> &str {
        &self.origin
    }

    /// Follows redirects. Each origin on the way gets only the `authorization` that is meant for it.
    pub fn get(
        &self,
        url: &str,
        headers: &[(&str, &str)],
        authorization: impl Fn(&str) -> Option<String>,
    ) -> Result<HttpResponse, RegistryError> {
        let mut url = Url::parse(url).or(Err(RegistryError::BadAddress))?;
        for _ in 0..=MAX_REDIRECTS {
            let uri = check_url(url.as_str(), self.registry_is_loopback)?;
            let origin = url.origin().ascii_serialization();
            let authorization = authorization(&origin);
            let mut request = self.http.agent_for(&uri).map_err(unreachable(&uri))?.get(&uri);
            for (name, value) in
                headers.iter().copied().chain(authorization.as_deref().map(|value| ("authorization", value)))
            {
                request = request.header(name, value);
            }
            let reply = HttpResponse { response: request.call().map_err(unreachable(&uri))?, origin };
            let location = reply.headers("location").next().map(|location| url.join(location));
            let Some(next) = location.filter(|_| reply.response.status().is_redirection()) else {
                return Ok(reply);
            };
            url = next.or(Err(RegistryError::BadAddress))?;
        }
        Err(RegistryError::TooManyRedirects(MAX_REDIRECTS))
    }

    /// Follows no redirect, because the form holds a secret.
    pub fn post_form(&self, url: &str, form: &str) -> Result<HttpResponse, RegistryError> {
        let uri = check_url(url, self.registry_is_loopback)?;
        let request = self
            .http
            .agent_for(&uri)
            .map_err(unreachable(&uri))?
            .post(&uri)
            .content_type("application/x-www-form-urlencoded");
        Ok(HttpResponse { response: request.send(form).map_err(unreachable(&uri))?, origin: origin_of(url)? })
    }
}

/// In the form of [`HttpResponse::origin`].
pub fn origin_of(url: &str) -> Result<String, RegistryError> {
    Ok(Url::parse(url).or(Err(RegistryError::BadAddress))?.origin().ascii_serialization())
}

/// Names only the host, since the rest of a signed URL is a secret.
fn unreachable(uri: &Uri) -> impl FnOnce(ureq::Error) -> RegistryError {
    |cause| RegistryError::Unreachable { host: authority(uri).to_owned(), cause: Box::new(cause) }
}

fn authority(uri: &Uri) -> &str {
    uri.authority().map_or("", |authority| authority.as_str())
}

/// Parses a URL, and allows plain HTTP only from a loopback registry to a loopback host.
fn check_url(url: &str, registry_is_loopback: bool) -> Result<Uri, RegistryError> {
    let uri =
        url.parse().ok().filter(|uri| !authority(uri).contains('@')).ok_or(RegistryError::BadAddress)?;
    match uri.scheme_str() {
        Some("https") => Ok(uri),
        Some("http") if registry_is_loopback && is_loopback(&uri) => Ok(uri),
        Some("http") => Err(RegistryError::Insecure(authority(&uri).to_owned())),
        _ => Err(RegistryError::BadAddress),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn plain_http_is_only_for_loopback_hosts_of_a_loopback_registry() {
        for url in ["http://localhost:1/", "http://127.0.0.2/", "http://[::1]:1/"] {
            assert!(check_url(url, true).is_ok() && check_url(url, false).is_err(), "{url}");
        }
        for url in
            ["http://a.example/", "http://localhost.example/", "http://10.0.0.1/", "ftp://localhost/", "/a"]
        {
            assert!(check_url(url, true).is_err(), "{url}");
        }
        assert!(check_url("https://localhost@a.example/", true).is_err());
        assert!(check_url("https://a.example/", false).is_ok());
    }
}
