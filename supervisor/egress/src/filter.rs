//! Changes the bytes that are read from a stream.

use std::io;
use std::pin::Pin;
use std::task::{Context, Poll, ready};

use hyper::body::Buf;
use tokio::io::{AsyncRead, AsyncWrite, ReadBuf};

use crate::error::Failure;

pub trait Filter {
    /// Takes the next `input`, which is cut anywhere, and appends what is ready to `output`.
    fn push(&mut self, input: &[u8], output: &mut Vec<u8>) -> Result<(), Failure>;
}

/// A stream whose reads pass a filter. The filter's [`Failure`] is the inner error of a read's.
pub struct Filtered<S, F> {
    stream: S,
    filter: F,
    unread: io::Cursor<Vec<u8>>,
}

impl<S, F> Filtered<S, F> {
    pub fn new(stream: S, filter: F) -> Self {
        Self { stream, filter, unread: io::Cursor::default() }
    }
}

impl<S: AsyncRead + Unpin, F: Filter + Unpin> AsyncRead for Filtered<S, F> {
    fn poll_read(self: Pin<&mut Self>, context: &mut Context, buffer: &mut ReadBuf) -> Poll<io::Result<()>> {
        let Self { stream, filter, unread } = self.get_mut();
        while !unread.has_remaining() {
            let start = buffer.filled().len();
            ready!(Pin::new(&mut *stream).poll_read(context, buffer))?;
            if buffer.filled().len() == start {
                return Poll::Ready(Ok(()));
            }
            let mut output = Vec::new();
            let filtered = filter.push(&buffer.filled()[start..], &mut output);
            buffer.set_filled(start);
            filtered.map_err(io::Error::other)?;
            *unread = io::Cursor::new(output);
        }
        Pin::new(unread).poll_read(context, buffer)
    }
}

impl<S: AsyncWrite + Unpin, F: Unpin> AsyncWrite for Filtered<S, F> {
    fn poll_write(mut self: Pin<&mut Self>, context: &mut Context, data: &[u8]) -> Poll<io::Result<usize>> {
        Pin::new(&mut self.stream).poll_write(context, data)
    }

    fn poll_flush(mut self: Pin<&mut Self>, context: &mut Context) -> Poll<io::Result<()>> {
        Pin::new(&mut self.stream).poll_flush(context)
    }

    fn poll_shutdown(mut self: Pin<&mut Self>, context: &mut Context) -> Poll<io::Result<()>> {
        Pin::new(&mut self.stream).poll_shutdown(context)
    }
}
