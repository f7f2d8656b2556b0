//! Many channels over one byte stream, each with its own flow control.
//!
//! A sender may have at most [`WINDOW`] unread bytes on a channel, so whoever reads the stream never waits
//! for a channel's consumer, and a peer that breaks the rule ends the mux instead of filling memory.
//! The receiver raises that to [`WIDE_WINDOW`] for a few channels that it reads in bulk.
//! Channels are polled with wakers, which lets threads, an event loop and tokio share one implementation.

#[cfg(feature = "tokio")]
mod asynchronous;
mod blocking;
mod channel;
mod frame;
mod state;
#[cfg(test)]
mod tests;

use std::io::{self, IoSlice, Write};
use std::sync::{Arc, Mutex};
use std::task::{Context, Poll, ready};

pub use channel::Channel;
use state::State;

use crate::lock;

/// The most bytes that can be in flight on one channel in one direction, at first.
pub const WINDOW: usize = 256 << 10;
/// The same, once the receiver has widened it.
pub const WIDE_WINDOW: usize = 1 << 20;
/// From this size, data is passed on where it lies instead of being copied.
const BULK: usize = 16 << 10;
/// The most channels that can be open at once.
pub const MAX_CHANNELS: usize = 4096;

/// Which end of the stream this is. The two must differ, so that they pick different channel ids.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Side {
    /// The end that started the other.
    Parent,
    /// The end that was started.
    Child,
}

/// One end of a mux. Clones refer to the same end.
#[derive(Clone)]
pub struct Mux(Arc<Shared>);

struct Shared {
    state: Mutex<State>,
    /// Where a blocking mux writes. Without one, a task collects the outgoing frames.
    sink: Option<Mutex<Sink>>,
}

struct Sink {
    writer: Box<dyn Write + Send>,
    buffer: Vec<u8>,
}

impl Mux {
    fn new(side: Side, sink: Option<Sink>) -> Self {
        Self(Arc::new(Shared { state: Mutex::new(State::new(side)), sink: sink.map(Mutex::new) }))
    }

    /// Opens a channel to `port`. It can be written at once; if the peer refuses it, it reads as ended.
    pub fn open(&self, port: u32) -> io::Result<Channel> {
        let id = self.update(|state| state.open(port))?;
        Ok(Channel::new(self.clone(), id))
    }

    /// Takes the next channel that the peer opened, with its port. `None` means that the mux has ended.
    pub fn poll_accept(&self, context: &Context) -> Poll<Option<(u32, Channel)>> {
        let accepted = self.update(|state| state.poll_accept(context.waker()));
        accepted.map(|next| next.map(|(port, id)| (port, Channel::new(self.clone(), id))))
    }

    /// Ends the mux. Channels yield what they have received, and then fail.
    pub fn close(&self) {
        self.update(State::close);
    }

    /// Changes the state, then wakes and writes whatever the change calls for, outside the lock.
    fn update<T>(&self, change: impl FnOnce(&mut State) -> T) -> T {
        let (result, has_output) = self.update_quietly(|state| (change(state), state.has_output()));
        if has_output && let Some(sink) = &self.0.sink {
            let sink = &mut *lock(sink);
            self.update_quietly(|state| state.take_output(&mut sink.buffer));
            self.write(sink, &[]);
        }
        result
    }

    /// As [`Self::update`], but never writes, so it never blocks.
    fn update_quietly<T>(&self, change: impl FnOnce(&mut State) -> T) -> T {
        let mut state = lock(&self.0.state);
        let result = change(&mut state);
        let to_wake = state.take_wakers();
        drop(state);
        for waker in to_wake {
            waker.wake();
        }
        result
    }

    fn poll_send(&self, id: u32, context: &Context, data: &[u8]) -> Poll<io::Result<usize>> {
        let Some(sink) = self.0.sink.as_ref().filter(|_| data.len() >= BULK) else {
            return self.update(|state| state.poll_write(id, context.waker(), data));
        };
        let sink = &mut *lock(sink);
        let length = ready!(self.update_quietly(|state| {
            let announced = state.poll_announce(id, context.waker(), data.len());
            announced.map(|length| length.inspect(|_| state.take_output(&mut sink.buffer)))
        }))?;
        self.write(sink, &data[..length]);
        Poll::Ready(Ok(length))
    }

    /// Writes the frames in the sink's buffer, and the `body` of the last.
    fn write(&self, Sink { writer, buffer }: &mut Sink, body: &[u8]) {
        let both = [IoSlice::new(buffer), IoSlice::new(body)];
        // If this write fails for good, so does `write_all` below.
        let written = if body.is_empty() { 0 } else { writer.write_vectored(&both).unwrap_or(0) };
        let rest = [&buffer[written.min(buffer.len())..], &body[written.saturating_sub(buffer.len())..]];
        if rest.iter().any(|part| writer.write_all(part).is_err()) {
            self.update_quietly(State::close);
        }
    }
}
