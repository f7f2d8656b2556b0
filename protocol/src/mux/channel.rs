//! One channel of a mux.

use std::io::{self, IoSlice, Write};
use std::sync::Arc;
use std::task::{Context, Poll};

use super::Mux;

/// A two-way byte stream, for one reader and one writer at a time. Dropping its last clone closes it,
/// after the peer has read what was written.
#[derive(Clone)]
pub struct Channel(Arc<End>);

struct End {
    mux: Mux,
    id: u32,
}

impl Channel {
    pub(super) fn new(mux: Mux, id: u32) -> Self {
        Self(Arc::new(End { mux, id }))
    }

    /// How many bytes can be read now. Zero is the end of the stream.
    pub fn poll_readable(&self, context: &Context) -> Poll<io::Result<usize>> {
        self.0.mux.update(|state| state.poll_readable(self.0.id, context.waker()))
    }

    /// Reads some bytes. Zero is the end of the stream.
    pub fn poll_receive(&self, context: &Context, mut buffer: &mut [u8]) -> Poll<io::Result<usize>> {
        self.poll_consume(context, |parts| buffer.write_vectored(parts).unwrap_or(0))
    }

    /// Shows `take` the waiting bytes, and returns how many it has used. It must not block, or use the mux.
    pub fn poll_consume(
        &self,
        context: &Context,
        take: impl FnOnce(&[IoSlice]) -> usize,
    ) -> Poll<io::Result<usize>> {
        let id = self.0.id;
        self.0.mux.update(|state| state.poll_readable(id, context.waker())?.map(|_| state.read(id, take)))
    }

    /// Writes some of `data`, if the peer has room.
    pub fn poll_send(&self, context: &Context, data: &[u8]) -> Poll<io::Result<usize>> {
        self.0.mux.poll_send(self.0.id, context, data)
    }

    /// The most bytes that the peer lets this end have in flight. It never shrinks.
    pub fn send_window(&self) -> usize {
        self.0.mux.update(|state| state.send_window(self.0.id))
    }

    /// Ready once the peer has stopped reading or dropped its end, or the mux has ended. It takes the place of
    /// the writer.
    pub fn poll_closed(&self, context: &Context) -> Poll<()> {
        self.0.mux.update(|state| state.poll_closed(self.0.id, context.waker()))
    }

    /// Tells the peer that nothing more will be written.
    pub fn finish(&self) {
        self.0.mux.update(|state| state.finish(self.0.id));
    }

    /// Tells the peer that nothing more will be read, so that its writes fail.
    pub fn stop_reading(&self) {
        self.0.mux.update(|state| state.stop_reading(self.0.id));
    }
}

impl Drop for End {
    fn drop(&mut self) {
        self.mux.update(|state| state.remove(self.id));
    }
}
