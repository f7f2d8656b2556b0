//! The Connect protocol with its JSON codec, which is what E2B's clients use.

use std::convert::Infallible;
use std::time::Duration;

use axum::body::{Body, BodyDataStream, Bytes};
use axum::extract::{FromRequest, Request};
use axum::http::{HeaderMap, StatusCode, header};
use axum::response::{IntoResponse, Response};
use futures_util::{StreamExt, stream};
use serde::de::{DeserializeOwned, IgnoredAny};
use serde_json::{Value, json};
use thawbox_audit::json::to_line;
use tokio::sync::mpsc;
use tokio::time::{Instant, timeout, timeout_at};

use super::Guest;
use crate::error::ApiError;
use crate::http::{FlushHook, FlushHooks, body};
use crate::json::Json;
use crate::limits::Reservation;

const UNARY: &str = "application/json";
const STREAMING: &str = "application/connect+json";
/// Room for the longest command line that Linux takes.
const MAX_MESSAGE: usize = 2 << 20;
/// A flag byte, and the length of the message in four.
const PREFIX: usize = 5;
const END_OF_STREAM: u8 = 2;
const KEEPALIVE: Duration = Duration::from_secs(50);
/// How long a client's stream may be silent. It has a keepalive of its own.
const SILENCE_TIMEOUT: Duration = Duration::from_secs(120);

/// An error, in the protocol's terms.
pub struct Failure(ApiError);

pub type Answer = Result<Json<Value>, Failure>;

impl<E: Into<ApiError>> From<E> for Failure {
    fn from(error: E) -> Self {
        Self(error.into())
    }
}

impl Failure {
    fn encode(&self) -> (StatusCode, Value) {
        if let Some(cause) = &self.0.not_running {
            let ApiError { status, message, .. } = cause.bad_gateway();
            return (status, json!({ "code": "unavailable", "message": message }));
        }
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
        if self.0.not_running.is_some() {
            return self.0.into_response();
        }
        let (status, error) = self.encode();
        (status, Json(error)).into_response()
    }
}

pub fn out_of_time() -> Failure {
    ApiError::new(StatusCode::GATEWAY_TIMEOUT, "the time is up").into()
}

/// The message of a call that has one answer.
pub struct Unary<T, const LIMIT: usize = { body::MAX_JSON }>(pub T);

impl<T: DeserializeOwned, S: Sync, const LIMIT: usize> FromRequest<S> for Unary<T, LIMIT> {
    type Rejection = Failure;

    async fn from_request(request: Request, _: &S) -> Result<Self, Failure> {
        check_codec(request.headers(), UNARY)?;
        Ok(Self(body::parse(&body::collect(request, LIMIT).await?)?))
    }
}

/// The messages that a client streams.
pub struct Messages {
    input: BodyDataStream,
    unread: Vec<u8>,
    memory: Reservation,
    /// The length of the longest message so far, for which `memory` has room.
    longest: usize,
}

/// A call that has one message, and a stream for its answer. Some clients stop sending as soon as the answer
/// begins, so all of the request has been read.
pub struct Call<T>(pub T, pub StreamResponder);

/// The way to answer with a stream.
pub struct StreamResponder {
    /// How long the client gives the call.
    pub limit: Option<Duration>,
    keepalive: Duration,
    flush_hooks: FlushHooks,
}

impl<S: Sync> FromRequest<S> for Messages {
    type Rejection = Failure;

    async fn from_request(request: Request, _: &S) -> Result<Self, Failure> {
        check_codec(request.headers(), STREAMING)?;
        let memory = Reservation::of(request.extensions())?;
        Ok(Self { input: request.into_body().into_data_stream(), unread: Vec::new(), memory, longest: 0 })
    }
}

impl<T: DeserializeOwned + Send, S: Sync> FromRequest<S> for Call<T> {
    type Rejection = Response;

    async fn from_request(request: Request, state: &S) -> Result<Self, Response> {
        let responder = StreamResponder::of(&request);
        let mut messages =
            Messages::from_request(request, state).await.map_err(IntoResponse::into_response)?;
        let read = async {
            match (messages.next().await?, messages.next::<IgnoredAny>().await?) {
                (Some(message), None) => Ok(Self(message, responder?)),
                _ => Err(ApiError::invalid("the request must have one message").into()),
            }
        };
        let call = timeout(body::TIMEOUT, read).await.unwrap_or_else(|_| Err(body::too_slow().into()));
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
pub struct Sink(mpsc::Sender<(Bytes, Option<FlushHook>)>);

impl Sink {
    /// Waits while the client is not reading.
    pub async fn send(&self, message: &Value) {
        self.push(envelope(0, message), None).await;
    }

    /// As [`Self::send`]. `on_sent` is called once the message has left the server, and never if it does not.
    pub async fn send_then(&self, message: &Value, on_sent: impl FnOnce() + Send + 'static) {
        self.push(envelope(0, message), Some(Box::new(on_sent))).await;
    }

    async fn push(&self, frame: Bytes, hook: Option<FlushHook>) {
        // It fails only if the client has left, and the work is then about to be dropped.
        let _ = self.0.send((frame, hook)).await;
    }
}

impl Messages {
    pub async fn next<T: DeserializeOwned>(&mut self) -> Result<Option<T>, Failure> {
        loop {
            if let Some(([flags, length @ ..], rest)) = self.unread.split_first_chunk::<PREFIX>() {
                let length = u32::from_be_bytes(*length) as usize;
                if *flags != 0 || length > MAX_MESSAGE {
                    return Err(ApiError::invalid(format!(
                        "a message must be uncompressed, and at most {MAX_MESSAGE} bytes"
                    ))
                    .into());
                }
                if length > self.longest {
                    self.memory.grow_for_json(length - self.longest)?;
                    self.longest = length;
                }
                if let Some(message) = rest.get(..length).map(body::parse) {
                    self.unread = self.unread.split_off(PREFIX + length);
                    return Ok(Some(message?));
                }
            }
            match timeout(SILENCE_TIMEOUT, self.input.next()).await.map_err(|_| body::too_slow())? {
                Some(Ok(bytes)) => self.unread.extend(bytes),
                None if self.unread.is_empty() => return Ok(None),
                _ => return Err(ApiError::invalid("the request ends within a message").into()),
            }
        }
    }
}

impl StreamResponder {
    fn of(request: &Request) -> Result<Self, ApiError> {
        let headers = request.headers();
        let flush_hooks = request.extensions().get().cloned().ok_or_else(ApiError::failed)?;
        let number = |name: &str| {
            let text = headers.get(name).map(|value| value.to_str().unwrap_or_default());
            let number = text.map(|text| text.parse().ok().filter(|_| text.len() <= 10));
            let invalid = || ApiError::invalid(format!("{name} is not a number of up to 10 digits"));
            number.map(|number| number.ok_or_else(invalid)).transpose()
        };
        let limit = number("connect-timeout-ms")?.filter(|ms| *ms > 0).map(Duration::from_millis);
        let keepalive = number("keepalive-ping-interval")?.map(|seconds| Duration::from_secs(seconds.max(1)));
        Ok(Self { limit, keepalive: keepalive.unwrap_or(KEEPALIVE), flush_hooks })
    }

    /// Answers with what `work` sends, and with `keepalive` while it sends nothing. The answer ends with
    /// `work`, or at the limit.
    pub fn answer<F: Future<Output = Result<(), Failure>> + Send + 'static>(
        self,
        guest: Guest,
        keepalive: Value,
        work: impl FnOnce(Guest, Sink) -> F,
    ) -> Response {
        let (sender, receiver) = mpsc::channel(2);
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
                Err(failure) => json!({ "error": failure.encode().1 }),
            };
            Sink(sender).push(envelope(END_OF_STREAM, &last), None).await;
        });
        // No keepalive may come before the first message.
        let frames = stream::unfold((receiver, Duration::MAX, None), move |(mut receiver, silence, hook)| {
            let keepalive = (envelope(0, &keepalive), None);
            let flush_hooks = self.flush_hooks.clone();
            async move {
                // The connection asks for a frame only once it has had all of the one before.
                if let Some(hook) = hook {
                    flush_hooks.run_after_flush(hook).await;
                }
                let (frame, hook) = timeout(silence, receiver.recv()).await.unwrap_or(Some(keepalive))?;
                Some((frame, (receiver, self.keepalive, hook)))
            }
        });
        ([(header::CONTENT_TYPE, STREAMING)], Body::from_stream(frames.map(Ok::<_, Infallible>)))
            .into_response()
    }
}

fn check_codec(headers: &HeaderMap, wanted: &str) -> Result<(), ApiError> {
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
    Err(ApiError::new(StatusCode::UNSUPPORTED_MEDIA_TYPE, message))
}

fn envelope(flags: u8, message: &Value) -> Bytes {
    let json = to_line(message);
    [&[flags][..], &(json.len() as u32).to_be_bytes(), json.as_bytes()].concat().into()
}
