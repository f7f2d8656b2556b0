//! One connection. A client that has shown a key may keep it idle for long, but nobody may be slow to ask.

use std::convert::Infallible;
use std::io;
use std::net::SocketAddr;
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll, ready};
use std::time::Duration;

use axum::body::Body;
use axum::http::StatusCode;
use hyper::server::conn::http1;
use hyper::service::service_fn;
use hyper_util::rt::TokioIo;
use tokio::io::{AsyncRead, AsyncWrite, ReadBuf};
use tokio::sync::{OwnedSemaphorePermit, watch};
use tokio::time::{Sleep, sleep, timeout};

use super::dispatch::Dispatcher;
use super::{Caller, body};

/// For a handshake, and for the head of a request.
pub const HEAD: Duration = Duration::from_secs(5);
/// Longer than clients keep a connection, so that none is closed just as it is used again.
const IDLE: Duration = Duration::from_secs(900);
/// Closing on unread input resets a connection, and its client would never see why it was refused.
const LINGER: Duration = Duration::from_secs(3);
const MAX_HEAD_BYTES: usize = 64 << 10;

#[derive(Clone, Copy, PartialEq)]
enum Phase {
    Head,
    Answering,
    Idle,
    /// It no longer speaks HTTP.
    Upgraded,
}

pub struct Patient<T> {
    stream: T,
    phase: Arc<watch::Sender<Phase>>,
    linger: Option<Pin<Box<Sleep>>>,
    _seat: OwnedSemaphorePermit,
}

/// Enters a phase once a response has been handed over whole.
struct Afterwards(Arc<watch::Sender<Phase>>, Phase);

impl Drop for Afterwards {
    fn drop(&mut self) {
        self.0.send_replace(self.1);
    }
}

impl<T: AsyncRead + AsyncWrite + Send + Unpin + 'static> Patient<T> {
    pub fn new(stream: T, seat: OwnedSemaphorePermit) -> Self {
        Self { stream, phase: Arc::new(watch::Sender::new(Phase::Head)), linger: None, _seat: seat }
    }

    pub async fn serve(self, dispatcher: &Arc<Dispatcher>, peer: SocketAddr) {
        let (phase, mut changes) = (self.phase.clone(), self.phase.subscribe());
        let service = service_fn(|request: hyper::Request<hyper::body::Incoming>| {
            let (phase, dispatcher) = (phase.clone(), dispatcher.clone());
            phase.send_replace(Phase::Answering);
            async move {
                let response = dispatcher.answer(request.map(Body::new), peer).await;
                let next = match response.extensions().get::<Caller>() {
                    _ if response.status() == StatusCode::SWITCHING_PROTOCOLS => Phase::Upgraded,
                    Some(_) => Phase::Idle,
                    None => Phase::Head,
                };
                Ok::<_, Infallible>(body::holding(response, Afterwards(phase, next)))
            }
        });
        let overdue = async {
            loop {
                let patience = match *changes.borrow_and_update() {
                    Phase::Head => HEAD,
                    Phase::Idle => IDLE,
                    Phase::Answering | Phase::Upgraded => Duration::MAX,
                };
                if timeout(patience, changes.changed()).await.is_err() {
                    break;
                }
            }
        };
        let mut builder = http1::Builder::new();
        builder.header_read_timeout(None).max_buf_size(MAX_HEAD_BYTES);
        tokio::select! {
            // An error is the client's, which has been told if it could be.
            _ = builder.serve_connection(TokioIo::new(self), service).with_upgrades() => {}
            () = overdue => {}
        }
    }
}

impl<T: AsyncRead + Unpin> AsyncRead for Patient<T> {
    fn poll_read(
        mut self: Pin<&mut Self>,
        context: &mut Context,
        buffer: &mut ReadBuf,
    ) -> Poll<io::Result<()>> {
        ready!(Pin::new(&mut self.stream).poll_read(context, buffer))?;
        self.phase.send_if_modified(|phase| {
            *phase == Phase::Idle && std::mem::replace(phase, Phase::Head) == Phase::Idle
        });
        Poll::Ready(Ok(()))
    }
}

impl<T: AsyncRead + AsyncWrite + Unpin> AsyncWrite for Patient<T> {
    fn poll_write(mut self: Pin<&mut Self>, context: &mut Context, data: &[u8]) -> Poll<io::Result<usize>> {
        Pin::new(&mut self.stream).poll_write(context, data)
    }

    fn poll_flush(mut self: Pin<&mut Self>, context: &mut Context) -> Poll<io::Result<()>> {
        Pin::new(&mut self.stream).poll_flush(context)
    }

    fn poll_shutdown(mut self: Pin<&mut Self>, context: &mut Context) -> Poll<io::Result<()>> {
        let Self { stream, phase, linger, .. } = &mut *self;
        if linger.is_none() {
            ready!(Pin::new(&mut *stream).poll_shutdown(context))?;
        }
        let (linger, mut scrap) = (linger.get_or_insert_with(|| Box::pin(sleep(LINGER))), [0; 16 << 10]);
        while *phase.borrow() != Phase::Upgraded && linger.as_mut().poll(context).is_pending() {
            let mut buffer = ReadBuf::new(&mut scrap);
            if ready!(Pin::new(&mut *stream).poll_read(context, &mut buffer)).is_err()
                || buffer.filled().is_empty()
            {
                break;
            }
        }
        Poll::Ready(Ok(()))
    }
}
