//! Counts the bytes to and from servers, and limits their rate.

use std::io;
use std::pin::Pin;
use std::sync::{Arc, Mutex};
use std::task::{Context, Poll, ready};
use std::time::Duration;

use tokio::io::{AsyncRead, AsyncWrite, ReadBuf};
use tokio::time::{Instant, Sleep, sleep_until};

use crate::error::Failure;
use crate::event::PendingEvent;
use crate::lock;
use crate::transport::Socket;

/// A sandbox that has been idle may send this much of its bandwidth at once.
const BURST: Duration = Duration::from_millis(100);
const MAX_STEP: u64 = 64 << 10;
/// Indexes into the arrays that have an element for each direction.
const READ: usize = 0;
const WRITE: usize = 1;

/// Limits on all of a sandbox's connections together, counting both directions.
#[derive(Clone, Copy, Debug)]
pub struct Limits {
    /// Bytes a second.
    pub bandwidth: Option<u64>,
    /// Bytes in all.
    pub total: Option<u64>,
    /// How many may be open at once.
    pub connections: usize,
}

pub(crate) struct Meter {
    limits: Limits,
    /// The bytes used so far, and the time at which the bandwidth limit allows more.
    used: Mutex<(u64, Instant)>,
    /// The bytes read and written since this process took the sandbox over.
    bytes_transferred: Mutex<[u64; 2]>,
}

/// A connection to a server, whose bytes are counted and rate-limited.
pub(crate) struct Metered {
    stream: Socket,
    meter: Arc<Meter>,
    record: Arc<PendingEvent>,
    /// The rate limiter's timers, for reading and for writing.
    timers: [Pin<Box<Sleep>>; 2],
}

impl Meter {
    pub fn new(limits: Limits, used: u64) -> Self {
        Self { limits, used: Mutex::new((used, Instant::now())), bytes_transferred: Mutex::default() }
    }

    pub fn used(&self) -> u64 {
        lock(&self.used).0
    }

    pub fn bytes_transferred(&self) -> [u64; 2] {
        *lock(&self.bytes_transferred)
    }

    /// How many bytes may go in one step.
    pub fn allowance(&self) -> Result<usize, Failure> {
        let left = self.limits.total.map_or(u64::MAX, |total| total.saturating_sub(self.used()));
        let step = self.limits.bandwidth.map_or(MAX_STEP, |rate| (rate / 20).clamp(1, MAX_STEP));
        if left == 0 { Err(Failure::Limit("bytes")) } else { Ok(left.min(step) as usize) }
    }

    fn charge(&self, direction: usize, bytes: usize) {
        lock(&self.bytes_transferred)[direction] += bytes as u64;
        let (used, ready_at) = &mut *lock(&self.used);
        *used += bytes as u64;
        if let Some(rate) = self.limits.bandwidth {
            let earliest = Instant::now().checked_sub(BURST).unwrap_or(*ready_at);
            *ready_at = earliest.max(*ready_at) + Duration::from_secs_f64(bytes as f64 / rate.max(1) as f64);
        }
    }
}

impl Metered {
    pub fn new(stream: Socket, meter: Arc<Meter>, record: Arc<PendingEvent>) -> Self {
        let timers = [(); 2].map(|()| Box::pin(sleep_until(Instant::now())));
        Self { stream, meter, record, timers }
    }

    fn poll_allowance(&mut self, direction: usize, context: &mut Context) -> Poll<io::Result<usize>> {
        loop {
            let ready_at = lock(&self.meter.used).1;
            if ready_at <= Instant::now() {
                let allowance = self.meter.allowance().inspect_err(|failure| {
                    self.record.fail(failure);
                    self.stream.mark_broken();
                });
                return Poll::Ready(allowance.map_err(io::Error::other));
            }
            self.timers[direction].as_mut().reset(ready_at);
            ready!(self.timers[direction].as_mut().poll(context));
        }
    }
}

impl AsyncRead for Metered {
    fn poll_read(
        mut self: Pin<&mut Self>,
        context: &mut Context,
        buffer: &mut ReadBuf,
    ) -> Poll<io::Result<()>> {
        let allowance = ready!(self.poll_allowance(READ, context))?.min(buffer.remaining());
        let mut part = ReadBuf::new(buffer.initialize_unfilled_to(allowance));
        ready!(Pin::new(&mut self.stream).poll_read(context, &mut part))?;
        let length = part.filled().len();
        buffer.advance(length);
        self.meter.charge(READ, length);
        self.record.update(|event| event.received += length as u64);
        Poll::Ready(Ok(()))
    }
}

impl AsyncWrite for Metered {
    fn poll_write(mut self: Pin<&mut Self>, context: &mut Context, data: &[u8]) -> Poll<io::Result<usize>> {
        self.stream.note_write_pending();
        let allowance = ready!(self.poll_allowance(WRITE, context))?.min(data.len());
        let length = ready!(Pin::new(&mut self.stream).poll_write(context, &data[..allowance]))?;
        self.meter.charge(WRITE, length);
        self.record.update(|event| event.sent += length as u64);
        Poll::Ready(Ok(length))
    }

    fn poll_flush(self: Pin<&mut Self>, _: &mut Context) -> Poll<io::Result<()>> {
        Poll::Ready(Ok(()))
    }

    fn poll_shutdown(mut self: Pin<&mut Self>, context: &mut Context) -> Poll<io::Result<()>> {
        Pin::new(&mut self.stream).poll_shutdown(context)
    }
}
