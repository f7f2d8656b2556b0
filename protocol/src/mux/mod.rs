//! Many channels over one byte stream, each with its own flow control.
//!
//! A sender may have at most [`WINDOW`] unread bytes on a channel, so whoever reads the stream never waits
//! for a channel's consumer, and a peer that breaks the rule ends the mux instead of filling memory.
//! Channels are polled with wakers, which lets threads, an event loop and tokio share one implementation.

#[cfg(feature = "tokio")]
mod asynchronous;
mod blocking;
mod channel;
mod frame;
mod state;
#[cfg(test)]
mod tests;

use std::io::{self, Write};
use std::sync::{Arc, Mutex};
use std::task::{Context, Poll};

pub use channel::Channel;
use state::State;

use crate::lock;

/// The most bytes that can be in flight on one channel in one direction.
pub const WINDOW: usize = 256 << 10;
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
        if has_output {
            self.flush();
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

    fn flush(&self) {
        let Some(sink) = &self.0.sink else { return };
        let Sink { writer, buffer } = &mut *lock(sink);
        self.update_quietly(|state| state.take_output(buffer));
        if writer.write_all(buffer).is_err() {
            self.update_quietly(State::close);
        }
    }
}
