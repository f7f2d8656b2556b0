//! The Connect protocol with its JSON codec, which is what E2B's clients use.

use std::convert::Infallible;
use std::time::Duration;

use axum::Json;
use axum::body::{Body, BodyDataStream, Bytes};
use axum::extract::{FromRequest, Request};
use axum::http::{HeaderMap, StatusCode, header};
use axum::response::{IntoResponse, Response};
use futures_util::{StreamExt, stream};
use serde::de::{DeserializeOwned, IgnoredAny};
use serde_json::{Value, json};
use tokio::sync::mpsc;
use tokio::time::{Instant, timeout, timeout_at};

use super::Guest;
use crate::error::Refusal;
use crate::http::body;

const UNARY: &str = "application/json";
const STREAMING: &str = "application/connect+json";
/// Room for the longest command line that Linux takes.
const MAX_MESSAGE: usize = 2 << 20;
/// A flag byte, and the length of the message in four.
const PREFIX: usize = 5;
const END_OF_STREAM: u8 = 2;
/// Clients, and programs that use them, look for these words.
const STOPPED: &str =
    "The sandbox was not found: the sandbox was killed or reached its end of life, or is paused";
const KEEPALIVE: Duration = Duration::from_secs(50);
/// How long a client's stream may be silent. It has a keepalive of its own.
const SILENCE: Duration = Duration::from_secs(120);

/// A refusal, in the protocol's terms.
pub struct Failure(Refusal);

pub type Answer = Result<Json<Value>, Failure>;

impl<E: Into<Refusal>> From<E> for Failure {
    fn from(error: E) -> Self {
        Self(error.into())
    }
}

impl Failure {
    fn encode(&self) -> (StatusCode, Value) {
        let (status, code) = match self.0.status.as_u16() {
            400 | 413 => (StatusCode::BAD_REQUEST, "invalid_argument"),
            403 => (StatusCode::FORBIDDEN, "permission_denied"),
            404 => (StatusCode::NOT_FOUND, "not_found"),
            408 | 504 => (StatusCode::GATEWAY_TIMEOUT, "deadline_exceeded"),
            409 => (StatusCode::CONFLICT, "already_exists"),
            412 => (StatusCode::BAD_REQUEST, "failed_precondition"),
            415 => (StatusCode::UNSUPPORTED_MEDIA_TYPE, "unimplemented"),
            429 | 507 => (StatusCode::TOO_MANY_REQUESTS, "resource_exhausted"),
            _ => (StatusCode::INTERNAL_SERVER_ERROR, "internal"),
        };
        (status, json!({ "code": code, "message": self.0.message }))
    }
}

impl IntoResponse for Failure {
    fn into_response(self) -> Response {
        let (status, error) = self.encode();
        (status, Json(error)).into_response()
    }
}

pub fn out_of_time() -> Failure {
    Refusal::new(StatusCode::GATEWAY_TIMEOUT, "the time is up").into()
}

/// The message of a call that has one answer.
pub struct Unary<T, const LIMIT: usize = { body::MAX_JSON }>(pub T);

impl<T: DeserializeOwned, S: Sync, const LIMIT: usize> FromRequest<S> for Unary<T, LIMIT> {
    type Rejection = Failure;

    async fn from_request(request: Request, _: &S) -> Result<Self, Failure> {
        check_codec(request.headers(), UNARY)?;
        Ok(Self(body::parse(&body::collect(request.into_body(), LIMIT).await?)?))
    }
}

/// The messages that a client streams.
pub struct Messages {
    input: BodyDataStream,
    unread: Vec<u8>,
}

/// A call that has one message, and a stream for its answer. Some clients stop sending as soon as the answer
/// begins, so all of the request has been read.
pub struct Call<T>(pub T, pub Outlet);

/// The way to answer with a stream.
pub struct Outlet {
    /// How long the client gives the call.
    pub limit: Option<Duration>,
    keepalive: Duration,
}

impl<S: Sync> FromRequest<S> for Messages {
    type Rejection = Failure;

    async fn from_request(request: Request, _: &S) -> Result<Self, Failure> {
        check_codec(request.headers(), STREAMING)?;
        Ok(Self { input: request.into_body().into_data_stream(), unread: Vec::new() })
    }
}

impl<T: DeserializeOwned + Send, S: Sync> FromRequest<S> for Call<T> {
    type Rejection = Response;

    async fn from_request(request: Request, state: &S) -> Result<Self, Response> {
        let outlet = Outlet::of(request.headers());
        let mut messages =
            Messages::from_request(request, state).await.map_err(IntoResponse::into_response)?;
        let read = async {
            match (messages.next().await?, messages.next::<IgnoredAny>().await?) {
                (Some(message), None) => Ok(Self(message, outlet?)),
                _ => Err(Refusal::invalid("the request must have one message").into()),
            }
        };
        let call = timeout(body::PATIENCE, read).await.unwrap_or_else(|_| Err(body::too_slow().into()));
        call.map_err(|failure| conclusion(Err(failure)))
    }
}

/// A stream of one message, or of none and a failure.
pub fn conclusion(outcome: Result<Value, Failure>) -> Response {
    let frames = match outcome {
        Ok(message) => [envelope(0, &message), envelope(END_OF_STREAM, &json!({}))].concat().into(),
        Err(failure) => envelope(END_OF_STREAM, &json!({ "error": failure.encode().1 })),
    };
    ([(header::CONTENT_TYPE, STREAMING)], frames).into_response()
}

/// Where the messages of an answer go.
pub struct Sink(mpsc::Sender<Bytes>);

impl Sink {
    /// Waits while the client is not reading.
    pub async fn send(&self, message: &Value) {
        // The work is dropped as soon as it is known that the client has left.
        let _ = self.0.send(envelope(0, message)).await;
    }
}

impl Messages {
    pub async fn next<T: DeserializeOwned>(&mut self) -> Result<Option<T>, Failure> {
        loop {
            if let Some(([flags, length @ ..], rest)) = self.unread.split_first_chunk::<PREFIX>() {
                let length = u32::from_be_bytes(*length) as usize;
                if *flags != 0 || length > MAX_MESSAGE {
                    return Err(Refusal::invalid(format!(
                        "a message must be uncompressed, and at most {MAX_MESSAGE} bytes"
                    ))
                    .into());
                }
                if let Some(message) = rest.get(..length).map(body::parse) {
                    self.unread = self.unread.split_off(PREFIX + length);
                    return Ok(Some(message?));
                }
            }
            match timeout(SILENCE, self.input.next()).await.map_err(|_| body::too_slow())? {
                Some(Ok(bytes)) => self.unread.extend(bytes),
                None if self.unread.is_empty() => return Ok(None),
                _ => return Err(Refusal::invalid("the request ends within a message").into()),
            }
        }
    }
}

impl Outlet {
    fn of(headers: &HeaderMap) -> Result<Self, Refusal> {
        let number = |name: &str| {
            let text = headers.get(name).map(|value| value.to_str().unwrap_or_default());
            let number = text.map(|text| text.parse().ok().filter(|_| text.len() <= 10));
            let invalid = || Refusal::invalid(format!("{name} is not a number of up to 10 digits"));
            number.map(|number| number.ok_or_else(invalid)).transpose()
        };
        let limit = number("connect-timeout-ms")?.filter(|ms| *ms > 0).map(Duration::from_millis);
        let keepalive = number("keepalive-ping-interval")?.map(|seconds| Duration::from_secs(seconds.max(1)));
        Ok(Self { limit, keepalive: keepalive.unwrap_or(KEEPALIVE) })
    }

    /// Answers with what `work` sends, and with `keepalive` while it sends nothing. The answer ends with
    /// `work`, or at the limit.
    pub fn answer<F: Future<Output = Result<(), Failure>> + Send + 'static>(
        self,
        guest: Guest,
        keepalive: Value,
        work: impl FnOnce(Guest, Sink) -> F,
    ) -> Response {
        let ((sender, receiver), interval, live) = (mpsc::channel(2), self.keepalive, guest.live.clone());
        let work = work(guest, Sink(sender.clone()));
        let deadline = self.limit.and_then(|time| Instant::now().checked_add(time));
        tokio::spawn(async move {
            let timed = async {
                match deadline {
                    Some(deadline) => timeout_at(deadline, work).await.unwrap_or_else(|_| Err(out_of_time())),
                    None => work.await,
                }
            };
            let outcome = tokio::select! {
                outcome = timed => outcome,
                () = sender.closed() => return,
            };
            let last = match outcome {
                Ok(()) => json!({}),
                Err(_) if live.sandbox.has_ended() => {
                    json!({ "error": { "code": "unavailable", "message": STOPPED } })
                }
                Err(failure) => json!({ "error": failure.encode().1 }),
            };
            drop(live);
            let _ = sender.send(envelope(END_OF_STREAM, &last)).await;
        });
        // No keepalive may come before the first message.
        let frames = stream::unfold((receiver, Duration::MAX), move |(mut receiver, patience)| {
            let keepalive = envelope(0, &keepalive);
            async move {
                Some((
                    timeout(patience, receiver.recv()).await.unwrap_or(Some(keepalive))?,
                    (receiver, interval),
                ))
            }
        });
        ([(header::CONTENT_TYPE, STREAMING)], Body::from_stream(frames.map(Ok::<_, Infallible>)))
            .into_response()
    }
}

fn check_codec(headers: &HeaderMap, wanted: &str) -> Result<(), Refusal> {
    let text = |name| headers.get(name).map(|value| value.to_str().unwrap_or_default());
    let is_plain = ["content-encoding", "connect-content-encoding"]
        .iter()
        .all(|name| text(*name).is_none_or(|coding| coding == "identity"));
    if is_plain
        && text("content-type")
            .and_then(|kind| kind.split(';').next())
            .is_some_and(|kind| kind.trim() == wanted)
    {
        return Ok(());
    }
    let message = format!("thawbox does not support binary or compressed messages: send {wanted}");
    Err(Refusal::new(StatusCode::UNSUPPORTED_MEDIA_TYPE, message))
}

fn envelope(flags: u8, message: &Value) -> Bytes {
    let json = message.to_string();
    [&[flags][..], &(json.len() as u32).to_be_bytes(), json.as_bytes()].concat().into()
}
