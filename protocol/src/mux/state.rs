//! The mux's bookkeeping, which does no I/O.

use std::collections::{BTreeMap, VecDeque};
use std::io::{self, IoSlice};
use std::mem;
use std::task::{Poll, Waker, ready};

use super::frame::{Frame, HEADER, violation};
use super::{BULK, MAX_CHANNELS, Side, WIDE_WINDOW, WINDOW};

/// Writers wait while this much output is unsent, whatever credit the peer claims to give.
const OUTPUT_PAUSE: usize = 1 << 20;
/// A peer that provokes this much output without reading it is cut off.
const OUTPUT_LIMIT: usize = 16 << 20;
/// The most channels that this end gives a wide window at once.
pub(super) const MAX_WIDE: usize = 16;

#[derive(Default)]
pub(super) struct State {
    channels: BTreeMap<u32, ChannelState>,
    next_id: u32,
    /// The port and id of each channel that the peer opened and nobody has accepted yet.
    backlog: VecDeque<(u32, u32)>,
    acceptor: Option<Waker>,
    /// The part of the next frame's header that has arrived.
    header: Vec<u8>,
    /// The channel of the data frame that is arriving, and how many of its bytes are still to come.
    body: (u32, usize),
    output: Vec<u8>,
    collector: Option<Waker>,
    to_wake: Vec<Waker>,
    wide_channels: usize,
    closed: bool,
}

#[derive(Default)]
struct ChannelState {
    received: VecDeque<u8>,
    /// Bytes read from `received` that the peer has not been told about.
    consumed: usize,
    /// Bytes sent that the peer has not returned credit for.
    in_flight: usize,
    /// Bytes that have been read in large pieces.
    read_in_bulk: usize,
    last_read: usize,
    /// What this end has added to [`WINDOW`], and what the peer has.
    widened: usize,
    peer_widened: usize,
    finished: bool,
    stopped_reading: bool,
    peer_finished: bool,
    peer_stopped_reading: bool,
    peer_closed: bool,
    reader: Option<Waker>,
    writer: Option<Waker>,
}

impl State {
    pub(super) fn new(side: Side) -> Self {
        Self { next_id: u32::from(side == Side::Child), ..Self::default() }
    }

    pub(super) fn open(&mut self, port: u32) -> io::Result<u32> {
        if self.closed {
            return Err(ended());
        }
        if self.channels.len() >= MAX_CHANNELS {
            return Err(io::Error::other(format!("all {MAX_CHANNELS} connections are in use")));
        }
        let id = self.next_id;
        self.next_id = id.checked_add(2).ok_or_else(|| io::Error::other("connection ids have run out"))?;
        self.channels.insert(id, ChannelState::default());
        self.send(id, Frame::Open(port));
        Ok(id)
    }

    pub(super) fn poll_accept(&mut self, waker: &Waker) -> Poll<Option<(u32, u32)>> {
        if self.backlog.is_empty() && !self.closed {
            self.acceptor = Some(waker.clone());
            return Poll::Pending;
        }
        Poll::Ready(self.backlog.pop_front())
    }

    /// How many bytes can be read now. Zero is the end of the channel.
    pub(super) fn poll_readable(&mut self, id: u32, waker: &Waker) -> Poll<io::Result<usize>> {
        let channel = self.channels.get_mut(&id).ok_or_else(ended)?;
        if !channel.received.is_empty() || channel.peer_finished {
            return Poll::Ready(Ok(channel.received.len()));
        }
        if self.closed {
            return Poll::Ready(Err(ended()));
        }
        channel.reader = Some(waker.clone());
        Poll::Pending
    }

    pub(super) fn read(&mut self, id: u32, take: impl FnOnce(&[IoSlice]) -> usize) -> io::Result<usize> {
        let channel = self.channels.get_mut(&id).ok_or_else(ended)?;
        let length = take(&<[_; 2]>::from(channel.received.as_slices()).map(IoSlice::new));
        channel.received.drain(..length);
        channel.consumed += length;
        channel.last_read = length;
        channel.read_in_bulk += if length >= BULK { length } else { 0 };
        // Credit is returned in steps, so that a short exchange needs no credit frames.
        if channel.consumed >= (WINDOW + channel.widened) / 4 {
            let credit = mem::take(&mut channel.consumed);
            if channel.widened == 0 && channel.read_in_bulk > 2 * WINDOW && self.wide_channels < MAX_WIDE {
                channel.widened = WIDE_WINDOW - WINDOW;
                self.wide_channels += 1;
                self.send(id, Frame::Widen);
            }
            self.send(id, Frame::Credit(credit as u32));
        }
        Ok(length)
    }

    pub(super) fn poll_write(&mut self, id: u32, waker: &Waker, data: &[u8]) -> Poll<io::Result<usize>> {
        let length = ready!(self.poll_announce(id, waker, data.len()))?;
        self.output.extend_from_slice(&data[..length]);
        Poll::Ready(Ok(length))
    }

    /// Sends the header of a data frame of up to `wanted` bytes. Its body must be the next thing on the stream.
    pub(super) fn poll_announce(&mut self, id: u32, waker: &Waker, wanted: usize) -> Poll<io::Result<usize>> {
        let channel = self.channels.get_mut(&id).ok_or_else(ended)?;
        if self.closed {
            return Poll::Ready(Err(ended()));
        }
        if channel.peer_stopped_reading || channel.finished {
            return Poll::Ready(Err(io::ErrorKind::BrokenPipe.into()));
        }
        // The answer to a short message follows a transfer, which must not leave an idle channel a large buffer.
        if channel.received.is_empty() && channel.last_read < BULK {
            channel.received.shrink_to(WINDOW);
        }
        let room = WINDOW + channel.peer_widened - channel.in_flight;
        // A wide window is for bytes on their way, and not for a queue that other channels would wait behind.
        let pause = if channel.in_flight < WINDOW { OUTPUT_PAUSE } else { WINDOW };
        if room == 0 || self.output.len() >= pause {
            channel.writer = Some(waker.clone());
            return Poll::Pending;
        }
        let length = wanted.min(room).min(WINDOW);
        channel.in_flight += length;
        self.send(id, Frame::Data(length as u32));
        Poll::Ready(Ok(length))
    }

    pub(super) fn send_window(&self, id: u32) -> usize {
        WINDOW + self.channels.get(&id).map_or(0, |channel| channel.peer_widened)
    }

    pub(super) fn poll_closed(&mut self, id: u32, waker: &Waker) -> Poll<()> {
        match self.channels.get_mut(&id) {
            Some(channel) if !channel.peer_stopped_reading && !self.closed => {
                channel.writer = Some(waker.clone());
                Poll::Pending
            }
            _ => Poll::Ready(()),
        }
    }

    pub(super) fn finish(&mut self, id: u32) {
        if self.channels.get_mut(&id).is_some_and(|channel| !mem::replace(&mut channel.finished, true)) {
            self.send(id, Frame::Finish);
        }
    }

    pub(super) fn stop_reading(&mut self, id: u32) {
        if self.channels.get_mut(&id).is_some_and(|channel| !mem::replace(&mut channel.stopped_reading, true))
        {
            self.send(id, Frame::StopReading);
        }
    }

    pub(super) fn remove(&mut self, id: u32) {
        let Some(channel) = self.channels.remove(&id) else { return };
        self.wide_channels -= usize::from(channel.widened > 0);
        if !channel.peer_closed {
            self.send(id, Frame::Close);
        }
    }

    pub(super) fn close(&mut self) {
        self.closed = true;
        self.to_wake.extend(self.acceptor.take().into_iter().chain(self.collector.take()));
        for channel in self.channels.values_mut() {
            self.to_wake.extend(channel.reader.take().into_iter().chain(channel.writer.take()));
        }
    }

    /// Takes in bytes from the stream, cut anywhere.
    pub(super) fn receive(&mut self, mut bytes: &[u8]) -> io::Result<()> {
        while !bytes.is_empty() {
            let (id, due) = self.body;
            let wanted = if due > 0 { due } else { HEADER - self.header.len() };
            let (part, rest) = bytes.split_at(wanted.min(bytes.len()));
            bytes = rest;
            if due > 0 {
                self.body.1 -= part.len();
                self.deliver(id, part)?;
                continue;
            }
            self.header.extend_from_slice(part);
            if let Some(header) = self.header.first_chunk() {
                let (id, frame) = Frame::decode(header)?;
                self.header.clear();
                self.apply(id, frame)?;
            }
        }
        if self.output.len() > OUTPUT_LIMIT {
            return Err(violation("has stopped reading"));
        }
        Ok(())
    }

    fn deliver(&mut self, id: u32, data: &[u8]) -> io::Result<()> {
        // Frames for a channel that this end has dropped may still be on their way.
        let Some(channel) = self.channels.get_mut(&id) else { return Ok(()) };
        if channel.received.len() + channel.consumed + data.len() > WINDOW + channel.widened {
            return Err(violation("sent more than its credit"));
        }
        channel.received.extend(data);
        self.to_wake.extend(channel.reader.take());
        Ok(())
    }

    fn apply(&mut self, id: u32, frame: Frame) -> io::Result<()> {
        match (frame, self.channels.get_mut(&id)) {
            (Frame::Open(_), Some(_)) => return Err(violation("opened a channel twice")),
            (Frame::Open(port), None) => self.accept_open(id, port)?,
            (Frame::Data(length), _) => self.body = (id, length as usize),
            (Frame::Credit(bytes), Some(channel)) => {
                let in_flight = channel.in_flight.checked_sub(bytes as usize);
                channel.in_flight = in_flight.ok_or_else(|| violation("returned credit it never had"))?;
                self.to_wake.extend(channel.writer.take());
            }
            (Frame::Finish | Frame::StopReading | Frame::Close, Some(channel)) => {
                channel.peer_finished |= frame != Frame::StopReading;
                channel.peer_stopped_reading |= frame != Frame::Finish;
                channel.peer_closed |= frame == Frame::Close;
                self.to_wake.extend(channel.reader.take().into_iter().chain(channel.writer.take()));
            }
            (Frame::Widen, Some(channel)) => channel.peer_widened = WIDE_WINDOW - WINDOW,
            (_, None) => {}
        }
        Ok(())
    }

    fn accept_open(&mut self, id: u32, port: u32) -> io::Result<()> {
        if id % 2 == self.next_id % 2 {
            return Err(violation("opened a channel with an id that is not its own"));
        }
        if self.channels.len() >= MAX_CHANNELS {
            self.send(id, Frame::Close);
        } else {
            self.channels.insert(id, ChannelState::default());
            self.backlog.push_back((port, id));
            self.to_wake.extend(self.acceptor.take());
        }
        Ok(())
    }

    fn send(&mut self, id: u32, frame: Frame) {
        if !self.closed {
            frame.encode(id, &mut self.output);
            self.to_wake.extend(self.collector.take());
        }
    }

    pub(super) fn has_output(&self) -> bool {
        !self.output.is_empty()
    }

    /// Replaces the contents of `buffer` with the frames to send.
    pub(super) fn take_output(&mut self, buffer: &mut Vec<u8>) {
        if self.output.len() >= WINDOW {
            self.to_wake.extend(self.channels.values_mut().filter_map(|channel| channel.writer.take()));
        }
        buffer.clear();
        mem::swap(buffer, &mut self.output);
    }

    /// Waits for frames to send. `false` means that there will be no more.
    #[cfg(feature = "tokio")]
    pub(super) fn poll_output(&mut self, waker: &Waker, buffer: &mut Vec<u8>) -> Poll<bool> {
        if !self.has_output() && !self.closed {
            self.collector = Some(waker.clone());
            return Poll::Pending;
        }
        self.take_output(buffer);
        Poll::Ready(!buffer.is_empty())
    }

    pub(super) fn take_wakers(&mut self) -> Vec<Waker> {
        mem::take(&mut self.to_wake)
    }
}

fn ended() -> io::Error {
    io::Error::new(io::ErrorKind::ConnectionAborted, "the connection was lost")
}
