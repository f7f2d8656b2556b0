//! Reads what a store answers.

use aws_credential_types::Credentials;
use serde::Deserialize;
use serde::de::DeserializeOwned;
use thawbox_http_client::retry_after;
use ureq::http::Response;

use crate::endpoint::is_region;
use crate::error::{Error, Refusal};

const MAX_MESSAGE_CHARS: usize = 500;

/// S3's `Error` document, or STS's, which wraps one.
#[derive(Default, Deserialize)]
#[serde(rename_all = "PascalCase")]
struct ErrorDocument {
    code: Option<String>,
    message: Option<String>,
    region: Option<String>,
    error: Option<Box<ErrorDocument>>,
}

/// Why a request with these `credentials` has failed, if it has. One that `may_fail_late`, such as a copy, sends its status
/// first and the outcome in a document after that.
pub(crate) fn refusal(
    response: &Response<Vec<u8>>,
    may_fail_late: bool,
    credentials: &Credentials,
) -> Option<Refusal> {
    let is_success = response.status().is_success();
    if is_success && !may_fail_late {
        return None;
    }
    let document = parse::<ErrorDocument>(response.body(), "error")
        .map(|mut outer| outer.error.take().map_or(outer, |inner| *inner));
    let is_cut = document.is_err();
    let ErrorDocument { code, message, region, .. } = document.unwrap_or_default();
    let status = match code.as_deref() {
        _ if !is_success => response.status().as_u16(),
        None if !is_cut => return None,
        Some("AccessDenied") => 403,
        Some("NoSuchKey" | "NoSuchUpload") => 404,
        Some("ConditionalRequestConflict") => 409,
        Some("PreconditionFailed") => 412,
        _ => 500,
    };
    let in_header = response.headers().get("x-amz-bucket-region").and_then(|name| name.to_str().ok());
    let code = code.unwrap_or(response.status().canonical_reason().unwrap_or_default().into());
    let silence = if is_success { "the answer was cut short" } else { "no reason was given" };
    Some(Refusal {
        status,
        code: redact(code, credentials),
        message: redact(message.unwrap_or(silence.into()), credentials),
        region: in_header.map(Into::into).or(region).filter(|name| is_region(name)),
        retry_after: retry_after(response.headers()),
    })
}

/// A store may quote the request that it refuses.
fn redact(mut text: String, credentials: &Credentials) -> String {
    let secrets = [credentials.access_key_id(), credentials.secret_access_key()];
    for secret in credentials.session_token().into_iter().chain(secrets) {
        text = text.replace(secret, "***");
    }
    printable(&text)
}

pub(crate) fn printable(text: &str) -> String {
    text.chars().map(|next| if next.is_control() { ' ' } else { next }).take(MAX_MESSAGE_CHARS).collect()
}

/// Reads an XML document, which errors call `what`.
pub(crate) fn parse<T: DeserializeOwned>(body: &[u8], what: &'static str) -> Result<T, Error> {
    quick_xml::de::from_reader(body).or(Err(Error::Malformed(what)))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn read(status: u16, body: &str) -> Option<Refusal> {
        let credentials = Credentials::new("KEY", "secret", Some("token".into()), None, "test");
        refusal(&Response::builder().status(status).body(body.into()).unwrap(), true, &credentials)
    }

    #[test]
    fn a_refusal_is_quoted_without_credentials_or_escapes() {
        let body =
            "<ErrorResponse><Error><Code>Bad</Code><Message>KEY\ntoken</Message></Error></ErrorResponse>";
        let Refusal { status, code, message, .. } = read(400, body).unwrap();
        assert_eq!((status, code.as_str(), message.as_str()), (400, "Bad", "*** ***"));
    }

    #[test]
    fn a_failure_after_a_status_of_200_gets_the_status_that_it_stands_for() {
        let status = |body| read(200, body).map(|refusal| refusal.status);
        assert_eq!(status(" \n<CopyObjectResult><ETag>a</ETag></CopyObjectResult>"), None);
        assert_eq!(status("<Error><Code>PreconditionFailed</Code></Error>"), Some(412));
        for body in
            ["<Error><Code>ServiceUnavailable</Code></Error>", "<CopyObjectResult><ETag>a</ETag>", " "]
        {
            assert_eq!(status(body), Some(500), "{body}");
        }
    }
}
