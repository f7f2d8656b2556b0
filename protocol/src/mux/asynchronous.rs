//! Muxes and channels for tokio.

use std::future::poll_fn;
use std::io;
use std::pin::Pin;
use std::task::{Context, Poll};

use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt, ReadBuf};

use super::{Channel, Mux, Side, WINDOW};

impl Mux {
    /// A mux that moves no bytes until a task runs [`Self::drive`].
    pub fn asynchronous(side: Side) -> Self {
        Self::new(side, None)
    }

    /// Carries the mux until `reader` ends, the peer breaks the protocol or [`Self::close`] is called.
    pub async fn drive(
        &self,
        mut reader: impl AsyncRead + Unpin,
        mut writer: impl AsyncWrite + Unpin,
    ) -> io::Result<()> {
        let inbound = async {
            let mut buffer = Vec::with_capacity(WINDOW);
            while reader.read_buf(&mut buffer).await? > 0 {
                self.update(|state| state.receive(&buffer))?;
                buffer.clear();
            }
            Ok(())
        };
        let outbound = async {
            let mut buffer = Vec::new();
            while poll_fn(|context| self.update(|state| state.poll_output(context.waker(), &mut buffer)))
                .await
            {
                // A peer that has stopped reading may have sent a last message, so only the reader ends the mux.
                let _ = writer.write_all(&buffer).await;
            }
            Ok(())
        };
        let result = tokio::select! {
            result = inbound => result,
            result = outbound => result,
        };
        self.close();
        result
    }

    /// Waits for [`Self::poll_accept`].
    pub async fn accept(&self) -> Option<(u32, Channel)> {
        poll_fn(|context| self.poll_accept(context)).await
    }
}

impl AsyncRead for Channel {
    fn poll_read(self: Pin<&mut Self>, context: &mut Context, buffer: &mut ReadBuf) -> Poll<io::Result<()>> {
        let put = |part: &io::IoSlice| {
            let length = part.len().min(buffer.remaining());
            buffer.put_slice(&part[..length]);
            length
        };
        self.poll_consume(context, |parts| parts.iter().map(put).sum()).map_ok(drop)
    }
}

impl AsyncWrite for Channel {
    fn poll_write(self: Pin<&mut Self>, context: &mut Context, data: &[u8]) -> Poll<io::Result<usize>> {
        self.poll_send(context, data)
    }

    fn poll_flush(self: Pin<&mut Self>, _: &mut Context) -> Poll<io::Result<()>> {
        Poll::Ready(Ok(()))
    }

    fn poll_shutdown(self: Pin<&mut Self>, _: &mut Context) -> Poll<io::Result<()>> {
        self.finish();
        Poll::Ready(Ok(()))
    }
}
