//! Escapes the control and bidirectional characters that the protocol's library leaves in its JSON.

use std::io;
use std::pin::Pin;
use std::task::{Context, Poll, ready};

use thawbox_audit::json;
use tokio::io::AsyncWrite;

/// Takes lines of JSON, and passes each on once it is whole.
pub struct Escaping<W> {
    output: W,
    partial_line: Vec<u8>,
    /// The escaped line, and how much of it `output` has taken.
    line: String,
    written: usize,
}

impl<W: AsyncWrite + Unpin> Escaping<W> {
    pub fn new(output: W) -> Self {
        Self { output, partial_line: Vec::new(), line: String::new(), written: 0 }
    }

    fn poll_drain(&mut self, context: &mut Context) -> Poll<io::Result<()>> {
        while self.written < self.line.len() {
            match ready!(
                Pin::new(&mut self.output).poll_write(context, &self.line.as_bytes()[self.written..])
            )? {
                0 => return Poll::Ready(Err(io::ErrorKind::WriteZero.into())),
                count => self.written += count,
            }
        }
        Poll::Ready(Ok(()))
    }
}

impl<W: AsyncWrite + Unpin> AsyncWrite for Escaping<W> {
    fn poll_write(mut self: Pin<&mut Self>, context: &mut Context, bytes: &[u8]) -> Poll<io::Result<usize>> {
        ready!(self.poll_drain(context))?;
        let end = memchr::memchr(b'\n', bytes);
        self.partial_line.extend_from_slice(&bytes[..end.unwrap_or(bytes.len())]);
        if end.is_some() {
            self.line =
                json::escape(&String::from_utf8_lossy(&std::mem::take(&mut self.partial_line))) + "\n";
            self.written = 0;
        }
        Poll::Ready(Ok(end.map_or(bytes.len(), |end| end + 1)))
    }

    fn poll_flush(mut self: Pin<&mut Self>, context: &mut Context) -> Poll<io::Result<()>> {
        ready!(self.poll_drain(context))?;
        Pin::new(&mut self.output).poll_flush(context)
    }

    fn poll_shutdown(mut self: Pin<&mut Self>, context: &mut Context) -> Poll<io::Result<()>> {
        ready!(self.poll_drain(context))?;
        Pin::new(&mut self.output).poll_shutdown(context)
    }
}

#[cfg(test)]
mod tests {
    use tokio::io::AsyncWriteExt;

    use super::*;

    #[tokio::test]
    async fn lines_are_escaped_however_they_are_cut() {
        for length in [1, 3, 100] {
            let mut escaping = Escaping::new(Vec::new());
            for piece in "\"é\u{202e}\"\n\"\x7f\"\n".as_bytes().chunks(length) {
                escaping.write_all(piece).await.unwrap();
            }
            escaping.flush().await.unwrap();
            assert_eq!(String::from_utf8(escaping.output).unwrap(), "\"é\\u202e\"\n\"\\u007f\"\n");
        }
    }
}
