//! Muxes and channels for threads.

use std::io::{self, Read, Write};
use std::sync::Arc;
use std::task::{Context, Poll, Wake, Waker};
use std::thread::{self, Thread};

use super::{Channel, Mux, Side, Sink, WINDOW};

impl Mux {
    /// A mux whose users write to `writer` on their own threads. One thread must call [`Self::read_from`].
    pub fn blocking(side: Side, writer: impl Write + Send + 'static) -> Self {
        Self::new(side, Some(Sink { writer: Box::new(writer), buffer: Vec::new() }))
    }

    /// Feeds the mux until `reader` ends or the peer breaks the protocol, and then closes it.
    /// It never waits for anything but `reader`.
    pub fn read_from(&self, mut reader: impl Read) -> io::Result<()> {
        let mut buffer = vec![0; WINDOW];
        let result = loop {
            let received = match reader.read(&mut buffer) {
                Ok(0) => break Ok(()),
                Ok(length) => self.feed(&buffer[..length]),
                Err(error) if error.kind() == io::ErrorKind::Interrupted => Ok(()),
                Err(error) => Err(error),
            };
            if received.is_err() {
                break received;
            }
        };
        self.update_quietly(super::State::close);
        result
    }

    /// One step of [`Self::read_from`]: takes in bytes of the stream, cut anywhere. An error must end the mux.
    pub fn feed(&self, bytes: &[u8]) -> io::Result<()> {
        self.update_quietly(|state| state.receive(bytes))
    }
}

impl Read for &Channel {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        wait(|context| self.poll_receive(context, buffer))
    }
}

impl Write for &Channel {
    fn write(&mut self, data: &[u8]) -> io::Result<usize> {
        wait(|context| self.poll_send(context, data))
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

struct Unpark(Thread);

impl Wake for Unpark {
    fn wake(self: Arc<Self>) {
        self.0.unpark();
    }
}

pub(super) fn wait<T>(mut poll: impl FnMut(&Context) -> Poll<T>) -> T {
    thread_local!(static WAKER: Waker = Arc::new(Unpark(thread::current())).into());
    WAKER.with(|waker| {
        loop {
            match poll(&Context::from_waker(waker)) {
                Poll::Ready(value) => return value,
                Poll::Pending => thread::park(),
            }
        }
    })
}
