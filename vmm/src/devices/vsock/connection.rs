//! One vsock connection, joined to one channel of the mux. Each side's flow control drives the other's.

use std::io::{self, Read};
use std::num::Wrapping;
use std::task::{Context, Poll};

use thawbox_protocol::mux::{Channel, WINDOW};

use super::packet::*;

/// What is sent right behind a connection request, before the guest has said how much it can hold. Linux
/// accepts a connection as it reads the request, and holds far more, so this saves every command a round trip.
pub const FIRST_CREDIT: u32 = 16 << 10;

pub struct Connection {
    channel: Channel,
    /// The operation that opens the connection, until it has been sent.
    handshake: Option<u16>,
    /// What waits for room in the channel: at most as much as that has in flight.
    from_guest: Vec<u8>,
    consumed: Wrapping<u32>,
    /// `consumed`, as the guest last heard it.
    reported: Wrapping<u32>,
    credit_requested: bool,
    sent: Wrapping<u32>,
    guest_consumed: Wrapping<u32>,
    guest_buffer: u32,
    guest_shutdown: u32,
    sent_shutdown: bool,
}

impl Connection {
    /// `handshake` is [`REQUEST`] if the host opens it, and [`RESPONSE`] if the guest has.
    pub fn new(channel: Channel, handshake: u16) -> Self {
        Self {
            channel,
            handshake: Some(handshake),
            from_guest: Vec::new(),
            consumed: Wrapping(0),
            reported: Wrapping(0),
            credit_requested: false,
            sent: Wrapping(0),
            guest_consumed: Wrapping(0),
            guest_buffer: FIRST_CREDIT,
            guest_shutdown: 0,
            sent_shutdown: false,
        }
    }

    /// Takes in a packet from the guest. `false` means that the connection is over.
    pub fn receive(&mut self, header: &Header, payload: impl Read) -> bool {
        self.guest_buffer = header.buffer_size.get();
        self.guest_consumed = Wrapping(header.consumed.get());
        match header.operation.get() {
            DATA => return self.receive_data(header.length.get(), payload),
            SHUTDOWN => self.guest_shutdown |= header.flags.get() & (WILL_NOT_RECEIVE | WILL_NOT_SEND),
            CREDIT_REQUEST => self.credit_requested = true,
            REQUEST => return self.handshake == Some(RESPONSE),
            RESPONSE | CREDIT_UPDATE => {}
            _ => return false,
        }
        self.guest_shutdown != WILL_NOT_RECEIVE | WILL_NOT_SEND
    }

    fn receive_data(&mut self, length: u32, mut payload: impl Read) -> bool {
        let held = self.from_guest.len();
        if self.guest_shutdown & WILL_NOT_SEND != 0 || length as usize > self.channel.send_window() - held {
            return false;
        }
        self.from_guest.resize(held + length as usize, 0);
        payload
            .read_exact(&mut self.from_guest[held..])
            .inspect_err(|_| self.from_guest.truncate(held))
            .is_ok()
    }

    /// Passes on what the guest has sent. It is ready when nothing is left that can ever be passed on.
    pub fn flush(&mut self, context: &Context) -> Poll<()> {
        let mut passed = 0;
        while let Some(rest @ [_, ..]) = self.from_guest.get(passed..)
            && let Poll::Ready(sent) = self.channel.poll_send(context, rest)
        {
            passed += sent.unwrap_or(rest.len());
        }
        self.from_guest.drain(..passed);
        self.consumed += passed as u32;
        if !self.from_guest.is_empty() {
            return Poll::Pending;
        }
        // Only the few connections that carry bulk data keep their buffer.
        if self.from_guest.capacity() > 0 && self.channel.send_window() == WINDOW {
            self.from_guest = Vec::new();
        }
        if self.guest_shutdown & WILL_NOT_SEND != 0 {
            self.channel.finish();
        }
        Poll::Ready(())
    }

    /// As [`Self::flush`], once the guest has closed. The supervisor hears of that ahead of the bytes that wait here.
    pub fn drain(&mut self, context: &Context) -> Poll<()> {
        let flushed = self.flush(context);
        if flushed.is_pending() {
            self.channel.stop_reading();
        }
        flushed
    }

    /// The operation to send to the guest next, if any, and the most bytes that go with it.
    pub fn next(&self, context: &Context) -> Option<(u16, usize)> {
        if let Some(handshake) = self.handshake {
            return Some((handshake, 0));
        }
        let credit = match self.guest_shutdown & WILL_NOT_RECEIVE {
            0 => self.guest_buffer.saturating_sub((self.sent - self.guest_consumed).0),
            _ => 0,
        };
        // Linux sends no more than its own buffer holds, if that is smaller.
        let step = (self.guest_buffer.min(self.channel.send_window() as u32) / 4).max(1);
        let owes_credit = self.credit_requested || (self.consumed - self.reported).0 >= step;
        // Asked first, so that whatever was written before the close is seen below.
        let is_closed = self.channel.poll_closed(context).is_ready();
        match self.channel.poll_readable(context) {
            Poll::Ready(Ok(waiting @ 1..)) if credit > 0 => Some((DATA, waiting.min(credit as usize))),
            _ if is_closed => Some((RESET, 0)),
            Poll::Ready(Ok(0)) if !self.sent_shutdown => Some((SHUTDOWN, 0)),
            _ => owes_credit.then_some((CREDIT_UPDATE, 0)),
        }
    }

    /// Fills `payload` as [`Self::next`] announced, and makes the header of its packets, without their length.
    pub fn packet(&mut self, ports: Ports, operation: u16, payload: &mut [u8]) -> io::Result<Header> {
        // These bytes are known to be waiting, so this does not block.
        (&self.channel).read_exact(payload)?;
        self.sent += payload.len() as u32;
        self.handshake = None;
        self.sent_shutdown |= operation == SHUTDOWN;
        self.reported = self.consumed;
        self.credit_requested = false;
        Ok(Header {
            flags: if operation == SHUTDOWN { WILL_NOT_SEND } else { 0 }.into(),
            buffer_size: (self.channel.send_window() as u32).into(),
            consumed: self.consumed.0.into(),
            ..Header::to_guest(ports, operation)
        })
    }
}
