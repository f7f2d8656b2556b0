//! A connection that is attached to a command. Nothing here blocks.

use std::io;
use std::os::fd::{AsFd, BorrowedFd};

use rustix::event::PollFlags;
use thawbox_guest_protocol::agent::{Bytes, Exit, Reply, Stream};
use thawbox_protocol::message::{self, CHUNK};

use super::Command;
use super::input::Stdin;
use super::output::Output;
use crate::connection::Connection;
use crate::failure::RequestError;

const STREAMS: [Stream; 2] = [Stream::Stdout, Stream::Stderr];
/// Leaves room for the framing, so that a full message fits one vsock packet.
const MAX_OUTPUT_BYTES: usize = CHUNK - 64;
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
    /// For one that wants only the output so far: where the streams ended when it came.
    ends: Option<[u64; 2]>,
    started_reply: Option<Reply>,
    outbox: Vec<u8>,
    owner: bool,
    /// Whether the last reply has been put in the outbox.
    has_final_reply: bool,
    /// Whether the host has sent something malformed, after which only its hanging up matters.
    sent_malformed: bool,
}

impl Client {
    /// Output from `limit` on is not sent, only counted. If an `owner` leaves while the
    /// command runs, the command is killed.
    pub fn new(
        connection: Connection,
        command: &Command,
        offsets: [u64; 2],
        limit: u64,
        owner: bool,
    ) -> Self {
        let started_reply = Some(command.started());
        let outbox = Vec::new();
        Self {
            connection,
            offsets,
            limit,
            ends: None,
            started_reply,
            outbox,
            owner,
            has_final_reply: false,
            sent_malformed: false,
        }
    }

    /// It does not wait for more output, or for the command's end.
    pub fn only_so_far(self) -> Self {
        Self { ends: Some([0; 2]), ..self }
    }

    pub fn is_owner(&self) -> bool {
        self.owner
    }

    /// An offset beyond the end of a stream means "from now on".
    pub fn clamp_offsets(&mut self, outputs: &[Output; 2]) {
        for (offset, output) in self.offsets.iter_mut().zip(outputs) {
            *offset = output.ring.end().min(*offset);
        }
        self.ends = self.ends.map(|_| outputs.each_ref().map(|output| output.ring.end()));
    }

    /// Its place in a stream, while it is reading.
    pub fn offset(&self, stream: usize) -> Option<u64> {
        Some(self.offsets[stream]).filter(|offset| !self.has_final_reply && *offset < self.limit)
    }

    /// The events to wait for. Input waits in the socket while stdin is blocked, but a hang-up is still seen.
    pub fn interest(&self, stdin: &Stdin, outputs: &[Output; 2], exited: bool) -> PollFlags {
        let is_behind = |(offset, output): (&u64, &Output)| *offset < output.ring.end().min(self.limit);
        let behind = self.offsets.iter().zip(outputs).any(is_behind);
        let has_output =
            self.started_reply.is_some() || behind || exited && outputs.iter().all(Output::is_complete);
        let mut events = PollFlags::RDHUP;
        events.set(PollFlags::IN, self.accepts_input(stdin));
        events.set(PollFlags::OUT, !self.outbox.is_empty() || has_output && !self.has_final_reply);
        events
    }

    fn accepts_input(&self, stdin: &Stdin) -> bool {
        !self.sent_malformed && stdin.blocked().is_none()
    }

    /// Whether it has input to pass on that polling would not announce.
    pub fn is_due(&self, stdin: &Stdin) -> bool {
        self.accepts_input(stdin) && self.connection.has_read_ahead()
    }

    /// Passes on its input, given the `events` that polling reported. An error means that it has left.
    pub fn receive_input(&mut self, events: PollFlags, stdin: &mut Stdin) -> io::Result<()> {
        if events.intersects(HANG_UP) {
            while !self.sent_malformed && !stdin.is_overfull() && self.pass_input(stdin)? {}
            return Err(io::ErrorKind::ConnectionReset.into());
        }
        if events.contains(PollFlags::IN) || self.is_due(stdin) {
            for _ in 0..INPUTS_PER_TURN {
                if !self.accepts_input(stdin) || !self.pass_input(stdin)? {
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
                self.sent_malformed = true;
                if !self.has_final_reply {
                    self.queue_final(&Reply::Failed(RequestError::from(error).0))?;
                }
                Ok(false)
            }
            Err(error) => Err(error),
        }
    }

    /// Sends what is new, in one write. An error means that it has left.
    pub fn send_output(&mut self, outputs: &[Output; 2], exit: Option<Exit>) -> io::Result<()> {
        if self.outbox.is_empty() && !self.has_final_reply {
            self.fill_outbox(outputs, exit)?;
        }
        if !self.outbox.is_empty() {
            let sent = self.connection.try_send(&self.outbox)?;
            self.outbox = self.outbox.split_off(sent);
        }
        Ok(())
    }

    fn fill_outbox(&mut self, outputs: &[Output; 2], exit: Option<Exit>) -> io::Result<()> {
        if let Some(started_reply) = self.started_reply.take() {
            self.queue(&started_reply)?;
        }
        let mut all_sent = true;
        for (index, output) in outputs.iter().enumerate() {
            let stream = STREAMS[index];
            let ring = &output.ring;
            let next = if self.offsets[index] < self.limit {
                ring.start()
            } else if output.is_complete() {
                ring.end()
            } else {
                0
            };
            if let dropped @ 1.. = next.saturating_sub(self.offsets[index]) {
                self.queue(&Reply::Dropped(stream, dropped))?;
                self.offsets[index] += dropped;
            }
            if let wanted @ 1.. = self.limit.saturating_sub(self.offsets[index]).min(MAX_OUTPUT_BYTES as u64)
                && let piece @ [_, ..] = ring.read(self.offsets[index], wanted as usize)
            {
                self.queue(&Reply::Output(stream, Bytes::from(piece)))?;
                self.offsets[index] += piece.len() as u64;
            }
            all_sent &= output.is_complete() && self.offsets[index] == ring.end();
        }
        if self.ends.is_some_and(|ends| self.offsets.iter().zip(ends).all(|(offset, end)| *offset >= end)) {
            self.queue_final(&Reply::Done)?;
        } else if all_sent && let Some(exit) = exit {
            self.queue_final(&Reply::Exited(exit))?;
        }
        Ok(())
    }

    fn queue_final(&mut self, reply: &Reply) -> io::Result<()> {
        self.has_final_reply = true;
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
