//! A connection that is attached to a command. Nothing here blocks.

use std::io;
use std::os::fd::{AsFd, BorrowedFd};

use rustix::event::PollFlags;
use thawbox_protocol::agent::{Bytes, Exit, Reply, Stream};
use thawbox_protocol::message::{self, CHUNK};

use super::Command;
use super::input::Stdin;
use super::output::Output;
use crate::connection::Connection;
use crate::failure::Refusal;

const STREAMS: [Stream; 2] = [Stream::Stdout, Stream::Stderr];
/// Leaves room for the framing, so that a full message fits one vsock packet.
const PIECE: usize = CHUNK - 64;
const HANG_UP: PollFlags = PollFlags::RDHUP.union(PollFlags::HUP).union(PollFlags::ERR);
/// How many messages a client may deliver before the pump's other work gets a turn.
const INPUTS_PER_TURN: usize = 16;

/// After its last reply a client stays until the host hangs up. Closing first could reset a connection on
/// which input is still arriving, and would put the cleaning up ahead of the answer's delivery.
pub struct Client {
    connection: Connection,
    /// Of the next byte to send from stdout and from stderr.
    offsets: [u64; 2],
    /// The offset from which it wants no more.
    limit: u64,
    greeting: Option<Reply>,
    outbox: Vec<u8>,
    owner: bool,
    /// Whether the last reply has been put in the outbox.
    concluded: bool,
    /// Whether the host has sent something malformed, after which only its hanging up matters.
    garbled: bool,
}

impl Client {
    /// Of the output from `limit` on, it is only told how much there was. If an `owner` leaves while the
    /// command runs, the command is killed.
    pub fn new(
        connection: Connection,
        command: &Command,
        offsets: [u64; 2],
        limit: u64,
        owner: bool,
    ) -> Self {
        let (greeting, outbox) = (Some(command.started()), Vec::new());
        Self { connection, offsets, limit, greeting, outbox, owner, concluded: false, garbled: false }
    }

    pub fn is_owner(&self) -> bool {
        self.owner
    }

    /// An offset beyond the end of a stream means "from now on".
    pub fn clamp_offsets(&mut self, outputs: &[Output; 2]) {
        for (offset, output) in self.offsets.iter_mut().zip(outputs) {
            *offset = output.ring.end().min(*offset);
        }
    }

    /// Its place in a stream, while it is reading.
    pub fn offset(&self, stream: usize) -> Option<u64> {
        Some(self.offsets[stream]).filter(|offset| !self.concluded && *offset < self.limit)
    }

    /// The events to wait for. Input waits in the socket while stdin is blocked, but a hang-up is still seen.
    pub fn interest(&self, stdin: &Stdin, outputs: &[Output; 2], exited: bool) -> PollFlags {
        let is_behind = |(offset, output): (&u64, &Output)| *offset < output.ring.end().min(self.limit);
        let behind = self.offsets.iter().zip(outputs).any(is_behind);
        let news = self.greeting.is_some() || behind || exited && outputs.iter().all(Output::is_complete);
        let mut events = PollFlags::RDHUP;
        events.set(PollFlags::IN, self.is_listened_to(stdin));
        events.set(PollFlags::OUT, !self.outbox.is_empty() || news && !self.concluded);
        events
    }

    fn is_listened_to(&self, stdin: &Stdin) -> bool {
        !self.garbled && stdin.blocked().is_none()
    }

    /// Whether it has input to pass on that polling would not announce.
    pub fn is_due(&self, stdin: &Stdin) -> bool {
        self.is_listened_to(stdin) && self.connection.has_read_ahead()
    }

    /// Passes on its input, given the `events` that polling reported. An error means that it has left.
    pub fn listen(&mut self, events: PollFlags, stdin: &mut Stdin) -> io::Result<()> {
        if events.intersects(HANG_UP) {
            while !self.garbled && !stdin.is_overfull() && self.pass_input(stdin)? {}
            return Err(io::ErrorKind::ConnectionReset.into());
        }
        if events.contains(PollFlags::IN) || self.is_due(stdin) {
            for _ in 0..INPUTS_PER_TURN {
                if !self.is_listened_to(stdin) || !self.pass_input(stdin)? {
                    break;
                }
            }
        }
        Ok(())
    }

    /// Passes on one message, and says whether there was one.
    fn pass_input(&mut self, stdin: &mut Stdin) -> io::Result<bool> {
        match self
            .connection
            .try_receive()
            .and_then(|body| body.map(|body| message::decode(&body)).transpose())
        {
            Ok(input) => Ok(input.map(|input| stdin.accept(input)).is_some()),
            Err(error)
                if matches!(error.kind(), io::ErrorKind::InvalidData | io::ErrorKind::InvalidInput) =>
            {
                self.garbled = true;
                if !self.concluded {
                    self.conclude(&Reply::Failed(Refusal::from(error).0))?;
                }
                Ok(false)
            }
            Err(error) => Err(error),
        }
    }

    /// Sends what is new, in one write. An error means that it has left.
    pub fn speak(&mut self, outputs: &[Output; 2], exit: Option<Exit>) -> io::Result<()> {
        if self.outbox.is_empty() && !self.concluded {
            self.compose(outputs, exit)?;
        }
        if !self.outbox.is_empty() {
            let sent = self.connection.try_send(&self.outbox)?;
            self.outbox = self.outbox.split_off(sent);
        }
        Ok(())
    }

    fn compose(&mut self, outputs: &[Output; 2], exit: Option<Exit>) -> io::Result<()> {
        if let Some(greeting) = self.greeting.take() {
            self.queue(&greeting)?;
        }
        let mut all_sent = true;
        for (index, output) in outputs.iter().enumerate() {
            let (stream, ring) = (STREAMS[index], &output.ring);
            let next = match self.offsets[index] < self.limit {
                true => ring.start(),
                false if output.is_complete() => ring.end(),
                false => 0,
            };
            if let dropped @ 1.. = next.saturating_sub(self.offsets[index]) {
                self.queue(&Reply::Dropped(stream, dropped))?;
                self.offsets[index] += dropped;
            }
            if let wanted @ 1.. = self.limit.saturating_sub(self.offsets[index]).min(PIECE as u64)
                && let piece @ [_, ..] = ring.read(self.offsets[index], wanted as usize)
            {
                self.queue(&Reply::Output(stream, Bytes::from(piece)))?;
                self.offsets[index] += piece.len() as u64;
            }
            all_sent &= output.is_complete() && self.offsets[index] == ring.end();
        }
        exit.filter(|_| all_sent).map_or(Ok(()), |exit| self.conclude(&Reply::Exited(exit)))
    }

    fn conclude(&mut self, reply: &Reply) -> io::Result<()> {
        self.concluded = true;
        self.queue(reply)
    }

    fn queue(&mut self, reply: &Reply) -> io::Result<()> {
        message::send(&mut self.outbox, reply)
    }
}

impl AsFd for Client {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.connection.as_fd()
    }
}
