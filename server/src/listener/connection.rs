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

#[derive(Clone, Copy, PartialEq)]
enum Phase {
    Head,
    Answering,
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
}

/// Enters a phase once a response has been handed over whole.
struct PhaseGuard(Arc<watch::Sender<Phase>>, Phase);

impl Drop for PhaseGuard {
    fn drop(&mut self) {
        self.0.send_replace(self.1);
    }
}

impl<T: AsyncRead + AsyncWrite + Send + Unpin + 'static> TimedConnection<T> {
    pub fn new(stream: T, permit: Arc<ConnectionPermit>) -> Self {
        let phase = Arc::new(watch::Sender::new(Phase::Head));
        Self { stream, phase, linger: None, permit, flush_hooks: FlushHooks::default() }
    }

    /// `socket` is the one beneath its stream.
    pub async fn serve(self, router: &Arc<Router>, peer: SocketAddr, socket: Socket) {
        let phase = self.phase.clone();
        let mut changes = self.phase.subscribe();
        let permit = self.permit.clone();
        let flush_hooks = self.flush_hooks.clone();
        let service = service_fn(|mut request: hyper::Request<hyper::body::Incoming>| {
            request.extensions_mut().insert(permit.clone());
            request.extensions_mut().insert(flush_hooks.clone());
            let phase = phase.clone();
            let router = router.clone();
            let socket = socket.clone();
            phase.send_replace(Phase::Answering);
            async move {
                let response = router.answer(request.map(Body::new), peer, socket).await;
                let next = match response.extensions().get::<Caller>() {
                    _ if response.status() == StatusCode::SWITCHING_PROTOCOLS => Phase::Upgraded,
                    Some(_) => Phase::Idle,
                    None => Phase::Head,
                };
                Ok::<_, Infallible>(body::holding(response, PhaseGuard(phase, next)))
            }
        });
        let overdue = async {
            loop {
                let time_left = match *changes.borrow_and_update() {
                    Phase::Head => HEAD_TIMEOUT,
                    Phase::Idle => IDLE_TIMEOUT,
                    Phase::Answering | Phase::Upgraded => Duration::MAX,
                };
                if timeout(time_left, changes.changed()).await.is_err() {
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

impl<T: AsyncRead + Unpin> AsyncRead for TimedConnection<T> {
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
