//! A TCP stream in the frames of [`thawbox_guest_protocol::network`].

use std::io::{self, ErrorKind};
use std::pin::Pin;
use std::task::{Context, Poll, ready};

use thawbox_guest_protocol::network::{FRAME_HEADER, FrameDecoder};
use tokio::io::{AsyncRead, AsyncWrite, ReadBuf};

const MAX_FRAME: usize = 64 << 10;

/// How a guest's agent carries a TCP stream.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Framing {
    /// In frames.
    Framed,
    /// As it is, so that a reset looks like a FIN. The agents in older snapshots know no other way.
    Raw,
}

/// A TCP connection in a guest. Shutting it down is a FIN, and dropping it before that is a reset.
pub struct Tunnel<S> {
    stream: S,
    framing: Framing,
    decoder: FrameDecoder,
    /// The header of the frame that is being written, and how much of it is unwritten.
    header: ([u8; FRAME_HEADER], usize),
    /// How much of that frame's payload is unwritten.
    remaining: usize,
    is_shut_down: bool,
}

impl<S: AsyncRead + AsyncWrite + Unpin> Tunnel<S> {
    /// `stream` leads to the agent, and its request has been answered.
    pub fn new(stream: S, framing: Framing) -> Self {
        Self {
            stream,
            framing,
            decoder: FrameDecoder::default(),
            header: ([0; FRAME_HEADER], 0),
            remaining: 0,
            is_shut_down: false,
        }
    }

    /// For a connection that has ended in both directions: waits until the guest has taken its last bytes.
    pub async fn closed(mut self) {
        if let Err(error) = tokio::io::copy(&mut self.stream, &mut tokio::io::sink()).await {
            tracing::debug!(%error, "a finished connection to the guest did not close cleanly");
        }
    }

    fn begin_frame(&mut self, length: usize) {
        self.header = ((length as u32).to_le_bytes(), FRAME_HEADER);
        self.remaining = length;
    }

    fn poll_write_header(&mut self, context: &mut Context) -> Poll<io::Result<()>> {
        let (header, unwritten) = &mut self.header;
        while *unwritten > 0 {
            let rest = &header[FRAME_HEADER - *unwritten..];
            match ready!(Pin::new(&mut self.stream).poll_write(context, rest))? {
                0 => return Poll::Ready(Err(ErrorKind::WriteZero.into())),
                written => *unwritten -= written,
            }
        }
        Poll::Ready(Ok(()))
    }
}

impl<S: AsyncRead + AsyncWrite + Unpin> AsyncRead for Tunnel<S> {
    fn poll_read(
        mut self: Pin<&mut Self>,
        context: &mut Context,
        buffer: &mut ReadBuf,
    ) -> Poll<io::Result<()>> {
        if self.framing == Framing::Raw {
            return Pin::new(&mut self.stream).poll_read(context, buffer);
        }
        let start = buffer.filled().len();
        while buffer.filled().len() == start && buffer.remaining() > 0 && !self.decoder.has_ended() {
            ready!(Pin::new(&mut self.stream).poll_read(context, buffer))?;
            if buffer.filled().len() == start {
                return Poll::Ready(Err(io::Error::new(ErrorKind::ConnectionReset, "reset by the guest")));
            }
            let length = self.decoder.decode(&mut buffer.filled_mut()[start..]);
            buffer.set_filled(start + length);
        }
        Poll::Ready(Ok(()))
    }
}

impl<S: AsyncRead + AsyncWrite + Unpin> AsyncWrite for Tunnel<S> {
    fn poll_write(mut self: Pin<&mut Self>, context: &mut Context, data: &[u8]) -> Poll<io::Result<usize>> {
        if self.framing == Framing::Raw {
            return Pin::new(&mut self.stream).poll_write(context, data);
        }
        if self.is_shut_down {
            return Poll::Ready(Err(ErrorKind::BrokenPipe.into()));
        }
        if data.is_empty() {
            return Poll::Ready(Ok(0));
        }
        if self.remaining == 0 {
            self.begin_frame(data.len().min(MAX_FRAME));
        }
        ready!(self.poll_write_header(context))?;
        let payload = &data[..data.len().min(self.remaining)];
        let written = ready!(Pin::new(&mut self.stream).poll_write(context, payload))?;
        self.remaining -= written;
        Poll::Ready(Ok(written))
    }

    fn poll_flush(mut self: Pin<&mut Self>, context: &mut Context) -> Poll<io::Result<()>> {
        Pin::new(&mut self.stream).poll_flush(context)
    }

    fn poll_shutdown(mut self: Pin<&mut Self>, context: &mut Context) -> Poll<io::Result<()>> {
        if self.framing == Framing::Raw {
            return Pin::new(&mut self.stream).poll_shutdown(context);
        }
        if self.remaining > 0 {
            return Poll::Ready(Err(io::Error::other("a write was given up halfway")));
        }
        if !self.is_shut_down {
            self.begin_frame(0);
            self.is_shut_down = true;
        }
        self.poll_write_header(context)
    }
}
