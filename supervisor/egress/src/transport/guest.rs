//! The guest's end of a connection.

use std::collections::VecDeque;
use std::future::poll_fn;
use std::io::{self, ErrorKind};
use std::mem::MaybeUninit;
use std::pin::Pin;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex};
use std::task::{Context, Poll, ready};

use thawbox_protocol::mux::Channel;
use tokio::io::{AsyncRead, AsyncWrite, ReadBuf};
use tokio::sync::Notify;

use super::Tunnel;
use crate::lock;

/// How far [`GuestStream::ended`] looks past what has been read.
const READ_AHEAD: usize = 16 << 10;

/// A tunnel whose end can be waited for while nobody reads it. Clones refer to the same one, and one task uses them all.
#[derive(Clone)]
pub struct GuestStream(Arc<Shared>);

struct Shared {
    /// With the bytes that have been read ahead.
    tunnel: Mutex<(Tunnel<Channel>, VecDeque<u8>)>,
    is_source_broken: Arc<AtomicBool>,
    fin_sent: Notify,
}

impl GuestStream {
    /// While `is_source_broken`, the guest cannot be sent a FIN.
    pub(super) fn new(tunnel: Tunnel<Channel>, is_source_broken: Arc<AtomicBool>) -> Self {
        let tunnel = Mutex::new((tunnel, VecDeque::new()));
        Self(Arc::new(Shared { tunnel, is_source_broken, fin_sent: Notify::new() }))
    }

    /// Waits for the guest's FIN, which may follow bytes that are still unread. A reset is an error.
    pub(super) async fn ended(&self) -> io::Result<()> {
        poll_fn(|context| {
            let (tunnel, ahead) = &mut *lock(&self.0.tunnel);
            if ahead.len() >= READ_AHEAD {
                return Poll::Pending;
            }
            let mut space = [MaybeUninit::uninit(); READ_AHEAD];
            let mut buffer = ReadBuf::uninit(&mut space);
            ready!(Pin::new(tunnel).poll_read(context, &mut buffer))?;
            if buffer.filled().is_empty() {
                return Poll::Ready(Ok(()));
            }
            ahead.extend(buffer.filled());
            // There may be more, and the reader may be waiting for these bytes.
            context.waker().wake_by_ref();
            Poll::Pending
        })
        .await
    }

    pub(super) async fn fin_sent(&self) {
        self.0.fin_sent.notified().await;
    }
}

impl AsyncRead for GuestStream {
    fn poll_read(self: Pin<&mut Self>, context: &mut Context, buffer: &mut ReadBuf) -> Poll<io::Result<()>> {
        let (tunnel, ahead) = &mut *lock(&self.0.tunnel);
        if ahead.is_empty() {
            return Pin::new(tunnel).poll_read(context, buffer);
        }
        let (first, _) = ahead.as_slices();
        let length = first.len().min(buffer.remaining());
        buffer.put_slice(&first[..length]);
        ahead.drain(..length);
        // There is room to read ahead again.
        context.waker().wake_by_ref();
        Poll::Ready(Ok(()))
    }
}

impl AsyncWrite for GuestStream {
    fn poll_write(self: Pin<&mut Self>, context: &mut Context, data: &[u8]) -> Poll<io::Result<usize>> {
        Pin::new(&mut lock(&self.0.tunnel).0).poll_write(context, data)
    }

    fn poll_flush(self: Pin<&mut Self>, _: &mut Context) -> Poll<io::Result<()>> {
        Poll::Ready(Ok(()))
    }

    fn poll_shutdown(self: Pin<&mut Self>, context: &mut Context) -> Poll<io::Result<()>> {
        if self.0.is_source_broken.load(Ordering::Relaxed) {
            return Poll::Ready(Err(ErrorKind::ConnectionReset.into()));
        }
        ready!(Pin::new(&mut lock(&self.0.tunnel).0).poll_shutdown(context))?;
        self.0.fin_sent.notify_one();
        Poll::Ready(Ok(()))
    }
}
