//! One channel of a link.

use std::io;
use std::sync::Arc;
use std::task::{Context, Poll, ready};

use super::Link;

/// A two-way byte stream, for one reader and one writer at a time. Dropping its last clone closes it,
/// after the peer has read what was written.
#[derive(Clone)]
pub struct Channel(Arc<End>);

struct End {
    link: Link,
    id: u32,
}

impl Channel {
    pub(super) fn new(link: Link, id: u32) -> Self {
        Self(Arc::new(End { link, id }))
    }

    /// How many bytes can be read now. Zero is the end of the stream.
    pub fn poll_readable(&self, context: &Context) -> Poll<io::Result<usize>> {
        self.0.link.update(|state| state.poll_readable(self.0.id, context.waker()))
    }

    /// Reads some bytes. Zero is the end of the stream.
    pub fn poll_receive(&self, context: &Context, buffer: &mut [u8]) -> Poll<io::Result<usize>> {
        self.0.link.update(|state| {
            ready!(state.poll_readable(self.0.id, context.waker()))?;
            Poll::Ready(state.read(self.0.id, buffer))
        })
    }

    /// Writes as much of `data` as the peer has room for.
    pub fn poll_send(&self, context: &Context, data: &[u8]) -> Poll<io::Result<usize>> {
        self.0.link.update(|state| state.poll_write(self.0.id, context.waker(), data))
    }

    /// Ready once the peer has written its last, even if that is unread. It takes the place of the reader.
    pub fn poll_finished(&self, context: &Context) -> Poll<()> {
        self.0.link.update(|state| state.poll_finished(self.0.id, context.waker()))
    }

    /// Ready once the peer has dropped its end, or the link has ended. It takes the place of the writer.
    pub fn poll_closed(&self, context: &Context) -> Poll<()> {
        self.0.link.update(|state| state.poll_closed(self.0.id, context.waker()))
    }

    /// Tells the peer that nothing more will be written.
    pub fn finish(&self) {
        self.0.link.update(|state| state.finish(self.0.id));
    }
}

impl Drop for End {
    fn drop(&mut self) {
        self.link.update(|state| state.remove(self.id));
    }
}
