//! One connection: a socket and the channel that stands for it.

use std::io::IoSlice;
use std::os::fd::OwnedFd;
use std::os::unix::net::UnixStream;
use std::task::{Context, Poll, Waker};

use rustix::event::epoll::EventFlags;
use rustix::io::Errno;
use rustix::net::{self, RecvFlags, SendAncillaryBuffer, SendFlags, Shutdown};
use thawbox_protocol::mux::{Channel, Side};

use super::{EpollWatch, Guard};

pub(super) struct Connection {
    side: Side,
    socket: OwnedFd,
    channel: Channel,
    watch: EpollWatch,
    waker: Waker,
    /// From the socket to the channel.
    outward: Flow,
    /// From the channel to the socket.
    inward: Inward,
    /// The socket's peer will write nothing further and take nothing more.
    hung_up: bool,
    _guard: Guard,
}

#[derive(PartialEq)]
enum Inward {
    Flowing,
    /// Bytes wait in the channel for room in the socket.
    Blocked,
    Ended,
}

#[derive(Default)]
struct Flow {
    /// Bytes that were read, and for which the destination had no room.
    held: Vec<u8>,
    ended: bool,
}

impl Flow {
    /// Offers the held bytes to `send`, which says how many it took. Returns whether none are left.
    fn release(&mut self, send: impl FnOnce(&[u8]) -> usize) -> bool {
        if !self.held.is_empty() {
            self.held = self.held.split_off(send(&self.held));
        }
        self.held.is_empty()
    }
}

impl Connection {
    pub(super) fn new(
        side: Side,
        socket: UnixStream,
        channel: Channel,
        watch: EpollWatch,
        waker: Waker,
        guard: Guard,
    ) -> Self {
        Self {
            side,
            socket: socket.into(),
            channel,
            watch,
            waker,
            outward: Flow::default(),
            inward: Inward::Flowing,
            hung_up: false,
            _guard: guard,
        }
    }

    /// Moves what can be moved, given what the socket is `ready` for. Returns whether the connection goes on.
    pub(super) fn advance(&mut self, epoll: &OwnedFd, ready: EventFlags, buffer: &mut [u8]) -> bool {
        self.hung_up |= ready.intersects(EventFlags::HUP | EventFlags::ERR);
        // Once this end has finished its half, a peer that merely finishes the other looks gone too, and
        // what it wrote must still arrive. That holds for the socket and the channel alike.
        let socket_gone = self.hung_up && self.inward != Inward::Ended;
        let waker = self.waker.clone();
        let context = Context::from_waker(&waker);

        self.move_inward(&context);
        self.move_outward(&context, ready.contains(EventFlags::IN), buffer);
        let channel_gone = self.channel.poll_closed(&context).is_ready() && !self.outward.ended;
        if channel_gone {
            self.outward = Flow { held: Vec::new(), ended: true };
            let _ = net::shutdown(&self.socket, Shutdown::Read);
        }

        let client_gone = if self.side == Side::Parent { socket_gone } else { channel_gone };
        let over = client_gone || (self.outward.ended && (self.inward == Inward::Ended || self.hung_up));
        let mut interest = EventFlags::empty();
        interest.set(EventFlags::IN, self.outward.held.is_empty() && !self.outward.ended);
        interest.set(EventFlags::OUT, self.inward == Inward::Blocked);
        // Closing is not enough to leave epoll: a child between fork and exec may hold a copy of the socket.
        let watched = !over && !self.hung_up;
        self.watch.set(epoll, &self.socket, watched.then_some(interest)).is_ok() && !over
    }

    fn move_inward(&mut self, context: &Context) {
        let Self { socket, channel, inward, .. } = self;
        while *inward != Inward::Ended {
            *inward = Inward::Flowing;
            let send = |parts: &[IoSlice]| {
                let waiting = parts.iter().map(|part| part.len()).sum();
                let flags = SendFlags::DONTWAIT | SendFlags::NOSIGNAL;
                let sent = match net::sendmsg(&*socket, parts, &mut SendAncillaryBuffer::default(), flags) {
                    Ok(length) => length,
                    Err(Errno::AGAIN) => 0,
                    // Nobody reads any more. Discarding lets the writer get on to read what is coming its way.
                    Err(_) => waiting,
                };
                if sent < waiting {
                    *inward = Inward::Blocked;
                }
                sent
            };
            match channel.poll_consume(context, send) {
                Poll::Pending => return,
                Poll::Ready(_) if *inward == Inward::Blocked => return,
                Poll::Ready(Ok(1..)) => {}
                Poll::Ready(Ok(0) | Err(_)) => {
                    *inward = Inward::Ended;
                    let _ = net::shutdown(&*socket, Shutdown::Write);
                }
            }
        }
    }

    fn move_outward(&mut self, context: &Context, mut readable: bool, buffer: &mut [u8]) {
        let Self { socket, channel, outward, hung_up, .. } = self;
        let send = |data: &[u8]| match channel.poll_send(context, data) {
            Poll::Ready(Ok(length)) => length,
            Poll::Pending | Poll::Ready(Err(_)) => 0,
        };
        // One read for each event, so that connections take turns. After a hang-up there are no more events.
        while !outward.ended && outward.release(send) && (readable || *hung_up) {
            readable = false;
            match net::recv(&*socket, &mut *buffer, RecvFlags::DONTWAIT) {
                Err(Errno::AGAIN) => return,
                Ok((0, _)) | Err(_) => {
                    outward.ended = true;
                    channel.finish();
                }
                Ok((length, _)) => outward.held = buffer[send(&buffer[..length])..length].to_vec(),
            }
        }
    }
}
