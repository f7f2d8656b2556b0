//! Counts and paces the bytes to and from servers.

use std::io;
use std::pin::Pin;
use std::sync::{Arc, Mutex};
use std::task::{Context, Poll, ready};
use std::time::Duration;

use thawbox_protocol::link::Channel;
use tokio::io::{AsyncRead, AsyncWrite, ReadBuf};
use tokio::net::TcpStream;
use tokio::time::{Instant, Sleep, sleep, sleep_until};

use crate::error::Failure;
use crate::event::Record;
use crate::lock;

/// A sandbox that has been idle may send this much of its bandwidth at once.
const BURST: Duration = Duration::from_millis(100);
/// With no write for this long, all that a guest has sent before its end has been passed on.
const QUIET: Duration = Duration::from_secs(1);
const MAX_STEP: u64 = 64 << 10;

/// For all of a sandbox's connections together, and both directions.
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
    /// The bytes so far, and when the bandwidth will have paid for them.
    used: Mutex<(u64, Instant)>,
    /// Read and written by this process.
    moved: Mutex<[u64; 2]>,
}

/// A connection to a server.
pub(crate) struct Metered {
    stream: TcpStream,
    meter: Arc<Meter>,
    record: Arc<Record>,
    /// For reading and for writing.
    pauses: [Pin<Box<Sleep>>; 2],
    hang_up: Option<HangUp>,
}

/// Passes on that the guest has finished, which hyper does not.
struct HangUp {
    guest: Channel,
    /// It runs once the guest has finished, from the last write.
    quiet: Option<Pin<Box<Sleep>>>,
    is_write_pending: bool,
}

impl Meter {
    pub fn new(limits: Limits, used: u64) -> Self {
        Self { limits, used: Mutex::new((used, Instant::now())), moved: Mutex::default() }
    }

    pub fn used(&self) -> u64 {
        lock(&self.used).0
    }

    pub fn moved(&self) -> [u64; 2] {
        *lock(&self.moved)
    }

    /// How many bytes may go in one step.
    pub fn allowance(&self) -> Result<usize, Failure> {
        let left = self.limits.total.map_or(u64::MAX, |total| total.saturating_sub(self.used()));
        let step = self.limits.bandwidth.map_or(MAX_STEP, |rate| (rate / 20).clamp(1, MAX_STEP));
        if left == 0 { Err(Failure::Limit("bytes")) } else { Ok(left.min(step) as usize) }
    }

    fn charge(&self, direction: usize, bytes: usize) {
        lock(&self.moved)[direction] += bytes as u64;
        let (used, paid) = &mut *lock(&self.used);
        *used += bytes as u64;
        if let Some(rate) = self.limits.bandwidth {
            let earliest = Instant::now().checked_sub(BURST).unwrap_or(*paid);
            *paid = earliest.max(*paid) + Duration::from_secs_f64(bytes as f64 / rate.max(1) as f64);
        }
    }
}

impl Metered {
    pub fn new(stream: TcpStream, meter: Arc<Meter>, record: Arc<Record>) -> Self {
        let pauses = [(); 2].map(|()| Box::pin(sleep_until(Instant::now())));
        Self { stream, meter, record, pauses, hang_up: None }
    }

    /// The server is then told of the guest's end while it is being waited for, and can give up on a request.
    pub fn ending_with(self, guest: Channel) -> Self {
        Self { hang_up: Some(HangUp { guest, quiet: None, is_write_pending: false }), ..self }
    }

    fn pass_on_end(&mut self, context: &mut Context) {
        let is_due = |HangUp { guest, quiet, is_write_pending }: &mut HangUp| {
            !*is_write_pending
                && guest.poll_finished(context).is_ready()
                && quiet.get_or_insert_with(|| Box::pin(sleep(QUIET))).as_mut().poll(context).is_ready()
        };
        if self.hang_up.take_if(is_due).is_some() {
            // It never has to wait, and a read will show if it has failed.
            let _ = Pin::new(&mut self.stream).poll_shutdown(context);
        }
    }

    fn note_write(&mut self, is_pending: bool, context: &mut Context) {
        if let Some(hang_up) = &mut self.hang_up {
            (hang_up.quiet, hang_up.is_write_pending) = (None, is_pending);
        }
        self.pass_on_end(context);
    }

    fn poll_turn(&mut self, direction: usize, context: &mut Context) -> Poll<io::Result<usize>> {
        loop {
            let paid = lock(&self.meter.used).1;
            if paid <= Instant::now() {
                let allowance = self.meter.allowance().inspect_err(|failure| self.record.fail(failure));
                return Poll::Ready(allowance.map_err(io::Error::other));
            }
            self.pauses[direction].as_mut().reset(paid);
            ready!(self.pauses[direction].as_mut().poll(context));
        }
    }
}

impl AsyncRead for Metered {
    fn poll_read(
        mut self: Pin<&mut Self>,
        context: &mut Context,
        buffer: &mut ReadBuf,
    ) -> Poll<io::Result<()>> {
        self.pass_on_end(context);
        let allowance = ready!(self.poll_turn(0, context))?.min(buffer.remaining());
        let mut part = ReadBuf::new(buffer.initialize_unfilled_to(allowance));
        ready!(Pin::new(&mut self.stream).poll_read(context, &mut part))?;
        let length = part.filled().len();
        buffer.advance(length);
        self.meter.charge(0, length);
        self.record.note(|event| event.received += length as u64);
        Poll::Ready(Ok(()))
    }
}

impl AsyncWrite for Metered {
    fn poll_write(mut self: Pin<&mut Self>, context: &mut Context, data: &[u8]) -> Poll<io::Result<usize>> {
        self.note_write(true, context);
        let allowance = ready!(self.poll_turn(1, context))?.min(data.len());
        let length = ready!(Pin::new(&mut self.stream).poll_write(context, &data[..allowance]))?;
        self.meter.charge(1, length);
        self.note_write(false, context);
        self.record.note(|event| event.sent += length as u64);
        Poll::Ready(Ok(length))
    }

    fn poll_flush(self: Pin<&mut Self>, _: &mut Context) -> Poll<io::Result<()>> {
        Poll::Ready(Ok(()))
    }

    fn poll_shutdown(mut self: Pin<&mut Self>, context: &mut Context) -> Poll<io::Result<()>> {
        Pin::new(&mut self.stream).poll_shutdown(context)
    }
}
