//! Changes the bytes that are read from a stream.

use std::io;
use std::pin::Pin;
use std::task::{Context, Poll, ready};

use hyper::body::Buf;
use tokio::io::{AsyncRead, AsyncWrite, ReadBuf};

use crate::error::Failure;

pub trait Filter {
    /// Takes from `input`, which is cut anywhere, and appends what is ready to `output`. It may leave some for the
    /// next call, so that `output` stays small.
    fn push(&mut self, input: &mut &[u8], output: &mut Vec<u8>) -> Result<(), Failure>;
}

/// A stream whose reads pass a filter. The filter's [`Failure`] is the inner error of a read's.
pub struct Filtered<S, F> {
    stream: S,
    filter: F,
    unfiltered: Vec<u8>,
    unread: io::Cursor<Vec<u8>>,
}

impl<S, F> Filtered<S, F> {
    pub fn new(stream: S, filter: F) -> Self {
        Self { stream, filter, unfiltered: Vec::new(), unread: io::Cursor::default() }
    }
}

impl<S: AsyncRead + Unpin, F: Filter + Unpin> AsyncRead for Filtered<S, F> {
    fn poll_read(self: Pin<&mut Self>, context: &mut Context, buffer: &mut ReadBuf) -> Poll<io::Result<()>> {
        let Self { stream, filter, unfiltered, unread } = self.get_mut();
        while !unread.has_remaining() {
            let start = buffer.filled().len();
            if unfiltered.is_empty() {
                ready!(Pin::new(&mut *stream).poll_read(context, buffer))?;
            }
            let mut input = if unfiltered.is_empty() { &buffer.filled()[start..] } else { &unfiltered[..] };
            if input.is_empty() {
                return Poll::Ready(Ok(()));
            }
            let mut output = Vec::new();
            let filtered = filter.push(&mut input, &mut output);
            *unfiltered = input.into();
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
