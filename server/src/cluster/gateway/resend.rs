//! A request that can be sent again, for as long as little of its body has been read.

use std::pin::Pin;
use std::sync::{Arc, Mutex};
use std::task::{Context, Poll, ready};

use axum::body::{Body, Bytes};
use axum::extract::Request;
use axum::http::request::Parts;
use axum::http::{HeaderValue, StatusCode, header};
use hyper::body::{Body as HttpBody, Frame, SizeHint};
use thawbox_protocol::lock;
use tokio::sync::Notify;

pub struct Resendable {
    pub head: Parts,
    length: Option<u64>,
    is_empty: bool,
    shared: Arc<Mutex<Recording>>,
}

struct Recording {
    source: Body,
    /// What has been read of it, for as long as that is at most `room` bytes.
    kept: Vec<Bytes>,
    room: usize,
    /// Whether `kept` is all that has been read.
    is_whole: bool,
    has_ended: bool,
    /// The number of the one attempt that may read.
    attempt: u32,
}

impl Resendable {
    /// It can be sent again until more than `room` bytes of its body have been read.
    pub fn new(request: Request, room: usize) -> Self {
        let (head, source) = request.into_parts();
        let length = source.size_hint().exact();
        let is_empty = source.is_end_stream();
        let recording =
            Recording { source, kept: Vec::new(), room, is_whole: true, has_ended: false, attempt: 0 };
        Self { head, length, is_empty, shared: Arc::new(recording.into()) }
    }

    /// The request from its beginning, unless that is lost. Earlier attempts can read no more.
    pub fn attempt(&self) -> Option<Request> {
        self.reader(None).map(|body| Request::from_parts(self.head.clone(), body))
    }

    /// The same for another server. A body that might not fit is sent only once that server has asked for it.
    pub fn attempt_elsewhere(&self) -> Option<Request> {
        let recording = lock(&self.shared);
        let fits = self.length.is_some_and(|length| {
            length <= (recording.room + recording.kept.iter().map(Bytes::len).sum::<usize>()) as u64
        });
        drop(recording);
        if self.is_empty || fits {
            return self.attempt();
        }
        let go_ahead = Arc::new(Notify::new());
        let wait = go_ahead.clone().notified_owned();
        let mut request = Request::from_parts(self.head.clone(), self.reader(Some(Box::pin(wait)))?);
        request.headers_mut().insert(header::EXPECT, HeaderValue::from_static("100-continue"));
        hyper::ext::on_informational(&mut request, move |response| {
            if response.status() == StatusCode::CONTINUE {
                go_ahead.notify_one();
            }
        });
        Some(request)
    }

    fn reader(&self, go_ahead: Option<Pin<Box<dyn Future<Output = ()> + Send>>>) -> Option<Body> {
        let mut recording = lock(&self.shared);
        recording.attempt += 1;
        let reader = Reader {
            shared: self.shared.clone(),
            attempt: recording.attempt,
            next: 0,
            left: self.length,
            go_ahead,
        };
        recording.is_whole.then(|| if self.is_empty { Body::empty() } else { Body::new(reader) })
    }
}

impl Drop for Resendable {
    fn drop(&mut self) {
        lock(&self.shared).room = 0;
    }
}

struct Reader {
    shared: Arc<Mutex<Recording>>,
    attempt: u32,
    /// Its place in what has been kept.
    next: usize,
    left: Option<u64>,
    go_ahead: Option<Pin<Box<dyn Future<Output = ()> + Send>>>,
}

impl HttpBody for Reader {
    type Data = Bytes;
    type Error = axum::Error;

    fn poll_frame(
        mut self: Pin<&mut Self>,
        context: &mut Context,
    ) -> Poll<Option<Result<Frame<Bytes>, axum::Error>>> {
        let Self { shared, attempt, next, left, go_ahead } = &mut *self;
        if let Some(wait) = go_ahead {
            ready!(wait.as_mut().poll(context));
            *go_ahead = None;
        }
        let mut recording = lock(shared);
        if recording.attempt != *attempt {
            return Poll::Ready(Some(Err(axum::Error::new("the request has gone to another server"))));
        }
        let frame = match recording.kept.get(*next) {
            Some(bytes) => Some(Ok(Frame::data(bytes.clone()))),
            None if recording.has_ended => None,
            None => ready!(recording.poll_source(context)),
        };
        *next += 1;
        let length = frame.as_ref().and_then(|frame| frame.as_ref().ok()?.data_ref()).map_or(0, Bytes::len);
        *left = left.map(|left| left.saturating_sub(length as u64));
        Poll::Ready(frame)
    }

    fn size_hint(&self) -> SizeHint {
        self.left.map(SizeHint::with_exact).unwrap_or_default()
    }
}

impl Recording {
    fn poll_source(&mut self, context: &mut Context) -> Poll<Option<Result<Frame<Bytes>, axum::Error>>> {
        let frame = ready!(Pin::new(&mut self.source).poll_frame(context));
        match frame.as_ref().map(|frame| frame.as_ref().ok().and_then(Frame::data_ref)) {
            None => self.has_ended = true,
            Some(Some(bytes)) if self.is_whole && bytes.len() <= self.room => {
                self.room -= bytes.len();
                // A slice would keep all of the connection's buffer.
                self.kept.push(Bytes::copy_from_slice(bytes));
            }
            Some(_) => {
                self.is_whole = false;
                self.kept = Vec::new();
            }
        }
        Poll::Ready(frame)
    }
}

#[cfg(test)]
mod tests {
    use std::convert::Infallible;

    use futures_util::{FutureExt, stream};
    use http_body_util::BodyExt;

    use super::*;

    fn streamed(room: usize) -> Resendable {
        let frames = ["ab", "cd", "ef"].map(Ok::<_, Infallible>);
        Resendable::new(Request::new(Body::from_stream(stream::iter(frames))), room)
    }

    async fn read_all(request: Request) -> Bytes {
        request.into_body().collect().await.unwrap().to_bytes()
    }

    #[tokio::test]
    async fn each_attempt_gets_the_whole_body_until_too_much_has_been_read() {
        let request = streamed(4);
        let mut first = request.attempt().unwrap().into_body();
        assert_eq!(first.frame().await.unwrap().unwrap().into_data().unwrap(), "ab");
        let second = request.attempt().unwrap();
        assert!(first.frame().await.unwrap().is_err());
        assert_eq!(read_all(second).await, "abcdef");
        assert!(request.attempt().is_none());

        let request = streamed(6);
        for _ in 0..2 {
            assert_eq!(read_all(request.attempt().unwrap()).await, "abcdef");
        }
    }

    #[tokio::test]
    async fn a_server_that_does_not_ask_for_a_long_body_gets_none_of_it() {
        let request = streamed(0);
        let mut forwarded = request.attempt_elsewhere().unwrap();
        assert_eq!(forwarded.headers()[header::EXPECT], "100-continue");
        assert!(forwarded.body_mut().frame().now_or_never().is_none());
        assert_eq!(read_all(request.attempt().unwrap()).await, "abcdef");
    }
}
