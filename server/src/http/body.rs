//! The bodies of requests and responses, and queries.

use std::collections::BTreeMap;
use std::time::Duration;

use axum::body::{Body, Bytes};
use axum::extract::{FromRequest, FromRequestParts, Request};
use axum::http::StatusCode;
use axum::http::request::Parts;
use axum::response::Response;
use http_body_util::{BodyExt, LengthLimitError, Limited};
use hyper::body::Body as _;
use serde::de::DeserializeOwned;

use crate::error::Refusal;

pub const MAX_JSON: usize = 256 << 10;
/// For a body that is read whole.
pub const PATIENCE: Duration = Duration::from_secs(10);

/// A JSON object. An empty body is one with no fields.
pub struct Fields<T>(pub T);

impl<T: DeserializeOwned, S: Sync> FromRequest<S> for Fields<T> {
    type Rejection = Refusal;

    async fn from_request(request: Request, _: &S) -> Result<Self, Refusal> {
        parse(&collect(request.into_body(), MAX_JSON).await?).map(Self)
    }
}

pub fn parse<T: DeserializeOwned>(json: &[u8]) -> Result<T, Refusal> {
    let json = match json.trim_ascii() {
        b"" | b"null" => b"{}",
        object @ [b'{', ..] => object,
        _ => return Err(Refusal::invalid("the body is not a JSON object")),
    };
    let invalid = |cause: &dyn std::fmt::Display| Refusal::invalid(format!("the body is not valid: {cause}"));
    let mut input = serde_json::Deserializer::from_slice(json);
    let value = serde_path_to_error::deserialize(&mut input).map_err(|cause| invalid(&cause))?;
    input.end().map(|()| value).map_err(|cause| invalid(&cause))
}

pub async fn collect(body: Body, limit: usize) -> Result<Bytes, Refusal> {
    let too_large =
        || Refusal::new(StatusCode::PAYLOAD_TOO_LARGE, format!("the body can have at most {limit} bytes"));
    if body.size_hint().lower() > limit as u64 {
        return Err(too_large());
    }
    match tokio::time::timeout(PATIENCE, Limited::new(body, limit).collect()).await {
        Ok(Ok(whole)) => Ok(whole.to_bytes()),
        Ok(Err(cause)) if cause.is::<LengthLimitError>() => Err(too_large()),
        Ok(Err(cause)) => Err(Refusal::invalid(format!("the body cannot be read: {cause}"))),
        Err(_) => Err(too_slow()),
    }
}

pub fn too_slow() -> Refusal {
    Refusal::new(StatusCode::REQUEST_TIMEOUT, "the body is arriving too slowly")
}

/// Keeps `guard` until the response has been sent, or given up.
pub fn holding(response: Response, guard: impl Send + Sync + 'static) -> Response {
    response.map(|body| {
        Body::new(body.map_err(move |error| {
            let _ = &guard;
            error
        }))
    })
}

/// The parameters in a URL. One that is repeated has its values joined by commas.
pub struct Query(BTreeMap<String, String>);

impl Query {
    pub fn of(text: Option<&str>) -> Self {
        let mut parameters = BTreeMap::<_, String>::new();
        for (key, value) in form_urlencoded::parse(text.unwrap_or_default().as_bytes()) {
            parameters
                .entry(key.into_owned())
                .and_modify(|all| *all += &format!(",{value}"))
                .or_insert(value.into());
        }
        Self(parameters)
    }

    /// An empty one counts as absent.
    pub fn take(&mut self, key: &str) -> Option<String> {
        self.0.remove(key).filter(|value| !value.is_empty())
    }

    pub fn number(&mut self, key: &str) -> Result<Option<u64>, Refusal> {
        let parse = |text: String| {
            text.parse().map_err(|_| Refusal::invalid(format!("{key} must be a whole number")))
        };
        self.take(key).map(parse).transpose()
    }

    /// Fails if any has not been taken.
    pub fn finish(self) -> Result<(), Refusal> {
        self.0
            .keys()
            .next()
            .map_or(Ok(()), |key| Err(Refusal::unsupported(&format!("the parameter {key:?}"))))
    }
}

impl<S: Sync> FromRequestParts<S> for Query {
    type Rejection = Refusal;

    async fn from_request_parts(parts: &mut Parts, _: &S) -> Result<Self, Refusal> {
        Ok(Self::of(parts.uri.query()))
    }
}
