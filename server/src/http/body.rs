//! The bodies of requests and responses, and queries.

use std::collections::BTreeMap;
use std::pin::Pin;
use std::task::{Context, Poll, ready};
use std::time::Duration;

use axum::body::{Body, Bytes};
use axum::extract::{FromRequest, FromRequestParts, Request};
use axum::http::StatusCode;
use axum::http::request::Parts;
use axum::response::Response;
use http_body_util::BodyExt;
use hyper::body::{Body as HttpBody, Frame, SizeHint};
use serde::de::DeserializeOwned;

use crate::error::ApiError;
use crate::limits::Reservation;

pub const MAX_JSON: usize = 256 << 10;
/// For a body that is read whole.
pub const TIMEOUT: Duration = Duration::from_secs(10);
/// The most of a response that a connection gets at once. It copies that into a buffer which never shrinks.
const MAX_FRAME: usize = 64 << 10;

/// A JSON object. An empty body is one with no fields.
pub struct Fields<T>(pub T);

impl<T: DeserializeOwned, S: Sync> FromRequest<S> for Fields<T> {
    type Rejection = ApiError;

    async fn from_request(request: Request, _: &S) -> Result<Self, ApiError> {
        parse(&collect(request, MAX_JSON).await?).map(Self)
    }
}

pub fn parse<T: DeserializeOwned>(json: &[u8]) -> Result<T, ApiError> {
    let json = match json.trim_ascii() {
        b"" | b"null" => b"{}",
        object @ [b'{', ..] => object,
        _ => return Err(ApiError::invalid("the body is not a JSON object")),
    };
    let invalid =
        |cause: &dyn std::fmt::Display| ApiError::invalid(format!("the body is not valid: {cause}"));
    let mut input = serde_json::Deserializer::from_slice(json);
    let value = serde_path_to_error::deserialize(&mut input).map_err(|cause| invalid(&cause))?;
    input.end().map(|()| value).map_err(|cause| invalid(&cause))
}

/// Reads a whole JSON body. If its length is announced, one that does not fit is refused before it is read.
pub async fn collect(request: Request, limit: usize) -> Result<Vec<u8>, ApiError> {
    let memory = Reservation::of(request.extensions())?;
    let mut body = request.into_body();
    let mut reserved = 0;
    let mut reserve = |length: usize| {
        if length > limit {
            return Err(too_large(limit));
        }
        if length > reserved {
            memory.grow_for_json(length - reserved)?;
            reserved = length;
        }
        Ok(())
    };
    let read = async {
        let announced = body.size_hint().lower() as usize;
        reserve(announced)?;
        let mut whole = Vec::with_capacity(announced);
        while let Some(frame) = body.frame().await {
            let frame =
                frame.map_err(|cause| ApiError::invalid(format!("the body cannot be read: {cause}")))?;
            let bytes = frame.into_data().unwrap_or_default();
            reserve(whole.len() + bytes.len())?;
            whole.extend_from_slice(&bytes);
        }
        Ok(whole)
    };
    tokio::time::timeout(TIMEOUT, read).await.unwrap_or_else(|_| Err(too_slow()))
}

pub fn too_large(limit: usize) -> ApiError {
    ApiError::new(StatusCode::PAYLOAD_TOO_LARGE, format!("the body can have at most {limit} bytes"))
}

pub fn too_slow() -> ApiError {
    ApiError::new(StatusCode::REQUEST_TIMEOUT, "the body is arriving too slowly")
}

/// Keeps `guard` until the response has been sent, or given up.
pub fn holding(response: Response, guard: impl Send + Unpin + 'static) -> Response {
    response.map(|body| Body::new(Guarded { body, unsent: Bytes::new(), _guard: guard }))
}

struct Guarded<G> {
    body: Body,
    /// The rest of a frame that is longer than [`MAX_FRAME`].
    unsent: Bytes,
    _guard: G,
}

impl<G: Unpin> HttpBody for Guarded<G> {
    type Data = Bytes;
    type Error = axum::Error;

    fn poll_frame(
        mut self: Pin<&mut Self>,
        context: &mut Context,
    ) -> Poll<Option<Result<Frame<Bytes>, axum::Error>>> {
        if self.unsent.is_empty() {
            match ready!(Pin::new(&mut self.body).poll_frame(context)) {
                Some(Ok(frame)) if frame.is_data() => self.unsent = frame.into_data().unwrap_or_default(),
                other => return Poll::Ready(other),
            }
        }
        let length = self.unsent.len().min(MAX_FRAME);
        Poll::Ready(Some(Ok(Frame::data(self.unsent.split_to(length)))))
    }

    fn is_end_stream(&self) -> bool {
        self.unsent.is_empty() && self.body.is_end_stream()
    }

    fn size_hint(&self) -> SizeHint {
        let exact = self.body.size_hint().exact();
        exact
            .map(|length| SizeHint::with_exact(length.saturating_add(self.unsent.len() as u64)))
            .unwrap_or_default()
    }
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

    pub fn number(&mut self, key: &str) -> Result<Option<u64>, ApiError> {
        let parse = |text: String| {
            text.parse().map_err(|_| ApiError::invalid(format!("{key} must be a whole number")))
        };
        self.take(key).map(parse).transpose()
    }

    pub fn flag(&mut self, key: &str) -> Result<Option<bool>, ApiError> {
        let parse = |text: String| {
            text.parse().map_err(|_| ApiError::invalid(format!("{key} must be true or false")))
        };
        self.take(key).map(parse).transpose()
    }

    /// Fails if any has not been taken.
    pub fn finish(&self) -> Result<(), ApiError> {
        match self.0.keys().next() {
            Some(key) => Err(ApiError::unsupported(&format!("the parameter {key:?}"))),
            None => Ok(()),
        }
    }
}

impl<S: Sync> FromRequestParts<S> for Query {
    type Rejection = ApiError;

    async fn from_request_parts(parts: &mut Parts, _: &S) -> Result<Self, ApiError> {
        Ok(Self::of(parts.uri.query()))
    }
}
