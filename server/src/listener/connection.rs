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
use hyper::server::conn::{http1, http2};
use hyper::service::service_fn;
use hyper_util::rt::{TokioExecutor, TokioIo};
use thawbox_egress::transport::Socket;
use tokio::io::{AsyncRead, AsyncWrite, ReadBuf};
use tokio::sync::watch;
use tokio::time::{Sleep, sleep, timeout};

use crate::http::{Caller, FlushHooks, body};
use crate::limits::ConnectionPermit;
use crate::router::Router;

/// For a handshake, and for the head of a request.
pub const HEAD_TIMEOUT: Duration = Duration::from_secs(5);
/// Longer than clients keep a connection, so that none is closed just as it is used again.
const IDLE_TIMEOUT: Duration = Duration::from_secs(900);
/// Closing on unread input resets a connection, and its client would never see why it was refused.
const LINGER: Duration = Duration::from_secs(3);
const MAX_HEAD_BYTES: usize = 64 << 10;

/// For HTTP/2. A client that needs more opens another connection, or waits.
const MAX_STREAMS: u32 = 4096;
/// How much of one request's body can wait to be read, and of all bodies on a connection.
const STREAM_WINDOW: u32 = 256 << 10;
const CONNECTION_WINDOW: u32 = 16 << 20;

#[derive(Clone, Copy, PartialEq)]
enum Phase {
    Head,
    /// So many requests are under way. Says whether an earlier one has shown a key.
    Answering(usize, bool),
    Idle,
    /// It no longer speaks HTTP.
    Upgraded,
}

pub struct TimedConnection<T> {
    stream: T,
    phase: Arc<watch::Sender<Phase>>,
    linger: Option<Pin<Box<Sleep>>>,
    permit: Arc<ConnectionPermit>,
    flush_hooks: FlushHooks,
    is_http2: bool,
}

/// Enters a phase once the last response has been handed over whole, or its request has been given up.
struct PhaseGuard(Arc<watch::Sender<Phase>>, Phase);

impl Drop for PhaseGuard {
    fn drop(&mut self) {
        self.0.send_modify(|phase| {
            *phase = match (*phase, self.1) {
                (Phase::Answering(count @ 2.., is_known), next) => {
                    Phase::Answering(count - 1, is_known || next == Phase::Idle)
                }
                (Phase::Answering(_, true), Phase::Head) => Phase::Idle,
                (_, next) => next,
            };
        });
    }
}

impl<T: AsyncRead + AsyncWrite + Send + Unpin + 'static> TimedConnection<T> {
    pub fn new(stream: T, permit: Arc<ConnectionPermit>) -> Self {
        let phase = Arc::new(watch::Sender::new(Phase::Head));
        Self { stream, phase, linger: None, permit, flush_hooks: FlushHooks::default(), is_http2: false }
    }

    /// `socket` is the one beneath its stream.
    pub async fn serve(mut self, router: &Arc<Router>, peer: SocketAddr, socket: Socket, is_http2: bool) {
        self.is_http2 = is_http2;
        let phase = self.phase.clone();
        let mut changes = self.phase.subscribe();
        let permit = self.permit.clone();
        // Flow control can hold back a stream whatever is flushed, so there the hooks run at once.
        let flush_hooks = if is_http2 { FlushHooks::immediate() } else { self.flush_hooks.clone() };
        let service = service_fn(|mut request: hyper::Request<hyper::body::Incoming>| {
            request.extensions_mut().insert(permit.clone());
            request.extensions_mut().insert(flush_hooks.clone());
            let router = router.clone();
            let socket = socket.clone();
            phase.send_modify(|phase| {
                *phase = match *phase {
                    Phase::Answering(count, is_known) => Phase::Answering(count + 1, is_known),
                    other => Phase::Answering(1, is_http2 && other == Phase::Idle),
                };
            });
            let mut guard = PhaseGuard(phase.clone(), Phase::Head);
            async move {
                let is_peer = router.is_for_peers();
                let response = router.answer(request.map(Body::new), peer, socket).await;
                guard.1 = match response.extensions().get::<Caller>() {
                    _ if response.status() == StatusCode::SWITCHING_PROTOCOLS => Phase::Upgraded,
                    Some(_) => Phase::Idle,
                    None if is_peer => Phase::Idle,
                    None => Phase::Head,
                };
                Ok::<_, Infallible>(body::holding(response, guard))
            }
        });
        let overdue = async {
            loop {
                let time_left = match *changes.borrow_and_update() {
                    Phase::Head => HEAD_TIMEOUT,
                    Phase::Idle => IDLE_TIMEOUT,
                    Phase::Answering(..) | Phase::Upgraded => Duration::MAX,
                };
                if timeout(time_left, changes.changed()).await.is_err() {
                    break;
                }
            }
        };
        let stream = TokioIo::new(self);
        let exchange = async {
            if is_http2 {
                let mut builder = http2::Builder::new(TokioExecutor::new());
                builder.max_concurrent_streams(MAX_STREAMS).max_header_list_size(MAX_HEAD_BYTES as u32);
                builder
                    .initial_stream_window_size(STREAM_WINDOW)
                    .initial_connection_window_size(CONNECTION_WINDOW);
                builder.max_send_buf_size(MAX_HEAD_BYTES).serve_connection(stream, service).await
            } else {
                let mut builder = http1::Builder::new();
                builder.header_read_timeout(None).max_buf_size(MAX_HEAD_BYTES);
                builder.serve_connection(stream, service).with_upgrades().await
            }
        };
        tokio::select! {
            // An error is the client's, which has been told if it could be.
            _ = exchange => {}
            () = overdue => {}
        }
    }
}

impl<T: AsyncRead + Unpin> AsyncRead for TimedConnection<T> {
    fn poll_read(
        mut self: Pin<&mut Self>,
        context: &mut Context,
        buffer: &mut ReadBuf,
    ) -> Poll<io::Result<()>> {
        ready!(Pin::new(&mut self.stream).poll_read(context, buffer))?;
        // HTTP/2 has frames that are no request.
        self.phase.send_if_modified(|phase| {
            !self.is_http2 && *phase == Phase::Idle && std::mem::replace(phase, Phase::Head) == Phase::Idle
        });
        Poll::Ready(Ok(()))
    }
}

impl<T: AsyncRead + AsyncWrite + Unpin> AsyncWrite for TimedConnection<T> {
    fn poll_write(mut self: Pin<&mut Self>, context: &mut Context, data: &[u8]) -> Poll<io::Result<usize>> {
        Pin::new(&mut self.stream).poll_write(context, data)
    }

    fn poll_flush(mut self: Pin<&mut Self>, context: &mut Context) -> Poll<io::Result<()>> {
        ready!(Pin::new(&mut self.stream).poll_flush(context))?;
        self.flush_hooks.note_flush();
        Poll::Ready(Ok(()))
    }

    fn poll_shutdown(mut self: Pin<&mut Self>, context: &mut Context) -> Poll<io::Result<()>> {
        let Self { stream, phase, linger, .. } = &mut *self;
        if linger.is_none() {
            ready!(Pin::new(&mut *stream).poll_shutdown(context))?;
        }
        let linger = linger.get_or_insert_with(|| Box::pin(sleep(LINGER)));
        let mut scrap = [0; 16 << 10];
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
