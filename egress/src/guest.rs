//! The guest's end of a connection.

use std::future::poll_fn;
use std::io;
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll, ready};
use std::time::Duration;

use thawbox_protocol::link::Channel;
use tokio::io::{AsyncRead, AsyncWrite, ReadBuf};

/// How long a guest gets to take the last bytes of a connection.
const LINGER: Duration = Duration::from_secs(600);

/// A vsock connection that can be lent out, and closed with care afterwards.
#[derive(Clone)]
pub struct Guest(Arc<Channel>);

impl Guest {
    /// Takes over a channel.
    pub fn new(channel: Channel) -> Self {
        Self(Arc::new(channel))
    }

    /// Whether the guest has sent its last. Only the task that reads may ask.
    pub(crate) fn has_finished(&self, context: &Context) -> bool {
        self.0.poll_finished(context).is_ready()
    }

    /// Waits until the guest has closed its end. Merely dropping this would discard what it has no room for yet.
    pub async fn close(mut self) {
        self.0.finish();
        let closed = async {
            let _ = tokio::io::copy(&mut self, &mut tokio::io::sink()).await;
            poll_fn(|context| self.0.poll_closed(context)).await;
        };
        let _ = tokio::time::timeout(LINGER, closed).await;
    }
}

impl AsyncRead for Guest {
    fn poll_read(self: Pin<&mut Self>, context: &mut Context, buffer: &mut ReadBuf) -> Poll<io::Result<()>> {
        let wanted = ready!(self.0.poll_readable(context))?.min(buffer.remaining());
        let length = ready!(self.0.poll_receive(context, buffer.initialize_unfilled_to(wanted)))?;
        buffer.advance(length);
        Poll::Ready(Ok(()))
    }
}

impl AsyncWrite for Guest {
    fn poll_write(self: Pin<&mut Self>, context: &mut Context, data: &[u8]) -> Poll<io::Result<usize>> {
        self.0.poll_send(context, data)
    }

    fn poll_flush(self: Pin<&mut Self>, _: &mut Context) -> Poll<io::Result<()>> {
        Poll::Ready(Ok(()))
    }

    fn poll_shutdown(self: Pin<&mut Self>, _: &mut Context) -> Poll<io::Result<()>> {
        self.0.finish();
        Poll::Ready(Ok(()))
    }
}
