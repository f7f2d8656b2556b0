//! Moves bytes both ways between a program's TCP connection and a vsock connection, which carries them in the
//! frames of [`thawbox_guest_protocol::network`]. Each side learns whether the other has finished or has been reset.
//!
//! One thread does it all, because a socket reports its reset only once, to whichever call comes first.

use std::io;
use std::net::{Shutdown, TcpStream};
use std::ops::Range;
use std::os::fd::{AsFd, OwnedFd};
use std::thread;
use std::time::{Duration, Instant};

use rustix::buffer::spare_capacity;
use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::io::{Errno, ioctl_fionread, retry_on_intr};
use rustix::net::{self, RecvFlags, SendFlags, sockopt};
use thawbox_guest_protocol::network::{FRAME_HEADER, FrameDecoder};

use super::socket_state::{self, Endpoints, SocketState};
use crate::sys::tcp::unsent_bytes;

const BUFFER: usize = 64 << 10;
/// How long a reset waits behind bytes that their receiver does not take.
const RESET_TIMEOUT: Duration = Duration::from_secs(5);
/// The same for the bytes of a program that has closed cleanly, and whose socket is gone.
const ORPHAN_TIMEOUT: Duration = Duration::from_secs(120);
/// Probes find the sockets that have gone without a reset, and the closed ones in other network namespaces.
const KEEPALIVE: Duration = Duration::from_secs(60);
/// What `poll` cannot report is checked at intervals that double, from the first of these to the second.
const FIRST_CHECK: Duration = Duration::from_millis(2);
const SLOWEST_CHECK: Duration = Duration::from_secs(2);

/// Sets the options that [`join`] needs. A listener passes them on to its connections.
pub fn prepare(socket: impl AsFd) -> io::Result<()> {
    sockopt::set_tcp_nodelay(&socket, true)?;
    sockopt::set_socket_keepalive(&socket, true)?;
    sockopt::set_tcp_keepidle(&socket, KEEPALIVE)?;
    // Closing it is a reset, until its stream is known to be whole.
    Ok(sockopt::set_socket_linger(&socket, Some(Duration::ZERO))?)
}

/// Returns when the connection is over. `program` names the socket at the other end of `local`.
pub fn join(local: TcpStream, host: OwnedFd, program: Endpoints) {
    let mut relay = Relay {
        local,
        host,
        program,
        outbound: Direction::new(),
        inbound: Direction::new(),
        decoder: FrameDecoder::default(),
        has_sent_fin: false,
        local_error: None,
        has_local_hung_up: false,
        has_host_hung_up: false,
        next_check: FIRST_CHECK,
    };
    loop {
        let has_moved = relay.move_outbound() | relay.move_inbound();
        if relay.is_over() || !(has_moved || relay.wait()) {
            return relay.close();
        }
    }
}

struct Relay {
    local: TcpStream,
    host: OwnedFd,
    program: Endpoints,
    /// From the program to the host.
    outbound: Direction,
    inbound: Direction,
    decoder: FrameDecoder,
    /// Whether the program has been given all that the host has sent, and then its end.
    has_sent_fin: bool,
    /// It is `EPIPE` if the program had finished sending before it was reset.
    local_error: Option<Errno>,
    has_local_hung_up: bool,
    /// What the host sent before may still be unread.
    has_host_hung_up: bool,
    next_check: Duration,
}

struct Direction {
    buffer: Vec<u8>,
    /// The part of the buffer that has yet to be written.
    pending: Range<usize>,
    is_source_done: bool,
    is_sink_gone: bool,
}

impl Direction {
    fn new() -> Self {
        Self { buffer: Vec::with_capacity(BUFFER), pending: 0..0, is_source_done: false, is_sink_gone: false }
    }

    fn wants_read(&self) -> bool {
        self.pending.is_empty() && !self.is_source_done && !self.is_sink_gone
    }

    fn wants_write(&self) -> bool {
        !self.pending.is_empty() && !self.is_sink_gone
    }

    fn is_done(&self) -> bool {
        !self.wants_read() && !self.wants_write()
    }

    /// Fills the buffer from `offset` on. `None` if there is nothing to read, or no room for it.
    fn read(&mut self, source: impl AsFd, offset: usize) -> Option<Result<usize, Errno>> {
        if !self.wants_read() {
            return None;
        }
        self.buffer.resize(offset, 0);
        match net::recv(source, spare_capacity(&mut self.buffer), RecvFlags::DONTWAIT) {
            Err(Errno::AGAIN | Errno::INTR) => None,
            read => {
                self.is_source_done = !matches!(read, Ok((1.., _)));
                Some(read.map(|(length, _)| length))
            }
        }
    }

    /// `None` if there is nothing to write, or no room for it.
    fn write(&mut self, sink: impl AsFd) -> Option<Result<(), Errno>> {
        if !self.wants_write() {
            return None;
        }
        match net::send(sink, &self.buffer[self.pending.clone()], SendFlags::DONTWAIT | SendFlags::NOSIGNAL) {
            Err(Errno::AGAIN | Errno::INTR) => None,
            written => {
                self.is_sink_gone = written.is_err();
                Some(written.map(|length| self.pending.start += length))
            }
        }
    }
}

impl Relay {
    /// Says whether anything has happened.
    fn move_outbound(&mut self) -> bool {
        let read = self.outbound.read(&self.local, FRAME_HEADER);
        match read {
            // A socket whose reset has been reported reads as ended.
            Some(Ok(0)) if self.was_reset() => {}
            Some(Ok(length)) => {
                self.outbound.buffer[..FRAME_HEADER].copy_from_slice(&(length as u32).to_le_bytes());
                self.outbound.pending = 0..FRAME_HEADER + length;
            }
            Some(Err(error)) => self.note_local_error(error),
            None => {}
        }
        self.outbound.write(&self.host).is_some() || read.is_some()
    }

    /// Says whether anything has happened.
    fn move_inbound(&mut self) -> bool {
        let read = self.inbound.read(&self.host, 0);
        if let Some(Ok(length)) = read {
            self.inbound.pending = 0..self.decoder.decode(&mut self.inbound.buffer[..length]);
        }
        let written = self.inbound.write(&self.local);
        if let Some(Err(error)) = written {
            self.note_local_error(error);
        }
        if self.decoder.has_ended() && self.inbound.pending.is_empty() && !self.has_sent_fin {
            // It fails only after a reset, which the next read or poll reports.
            let _ = self.local.shutdown(Shutdown::Write);
            self.has_sent_fin = true;
        }
        read.is_some() || written.is_some()
    }

    fn note_local_error(&mut self, error: Errno) {
        self.local_error.get_or_insert(error);
        self.inbound.is_sink_gone = true;
    }

    fn was_reset(&self) -> bool {
        self.local_error.is_some_and(|error| error != Errno::PIPE)
    }

    fn is_over(&self) -> bool {
        if self.outbound.is_done() {
            return self.has_sent_fin || self.inbound.is_done();
        }
        // A host that is about to remove the sandbox still takes the rest of a stream that is complete.
        self.inbound.is_source_done && !self.has_program_finished()
    }

    /// Whether it has queued its FIN, which may be behind many bytes.
    fn has_program_finished(&self) -> bool {
        let has_fin_arrived = || {
            let mut local = [PollFd::new(&self.local, PollFlags::RDHUP)];
            poll(&mut local, Some(&Timespec::default())) == Ok(1)
        };
        socket_state::look_up(self.program).is_some_and(|state| state != SocketState::Open)
            || has_fin_arrived()
    }

    /// Waits until there may be more to do. `false` means that the connection is over.
    fn wait(&mut self) -> bool {
        let is_half_closed = self.outbound.is_done() && !self.outbound.is_sink_gone;
        let timeout = if is_half_closed {
            if socket_state::look_up(self.program) == Some(SocketState::Closed) {
                return false;
            }
            self.next_check = SLOWEST_CHECK.min(2 * self.next_check);
            Some(self.next_check)
        } else if self.outbound.pending.is_empty() {
            None
        } else if self.outbound.is_sink_gone || self.has_host_hung_up || self.was_reset() {
            Some(RESET_TIMEOUT)
        } else {
            self.local_error.map(|_| ORPHAN_TIMEOUT)
        };
        let Ok([local, host]) = self.poll(timeout) else { return false };
        self.has_local_hung_up |= local.intersects(PollFlags::HUP | PollFlags::ERR);
        self.has_host_hung_up |= host.intersects(PollFlags::RDHUP | PollFlags::HUP | PollFlags::ERR);
        if local.contains(PollFlags::ERR)
            && let Ok(Err(error)) = sockopt::socket_error(&self.local)
        {
            self.note_local_error(error);
        }
        is_half_closed || !(local | host).is_empty()
    }

    /// The events of the local socket, and of the host's.
    fn poll(&self, timeout: Option<Duration>) -> Result<[PollFlags; 2], Errno> {
        let interest = |source: &Direction, sink: &Direction, has_hung_up: bool, hang_up: PollFlags| {
            let mut flags = PollFlags::empty();
            flags.set(PollFlags::IN, source.wants_read());
            flags.set(PollFlags::OUT, sink.wants_write());
            flags.set(hang_up, !has_hung_up);
            flags
        };
        let sockets = [
            (
                self.local.as_fd(),
                interest(&self.outbound, &self.inbound, self.has_local_hung_up, PollFlags::HUP),
            ),
            (
                self.host.as_fd(),
                interest(&self.inbound, &self.outbound, self.has_host_hung_up, PollFlags::RDHUP),
            ),
        ];
        // A socket that has hung up would be reported again and again, even with no flags.
        let watched = sockets.iter().filter(|(_, flags)| !flags.is_empty());
        let mut watched = Vec::from_iter(watched.map(|(socket, flags)| PollFd::new(socket, *flags)));
        let timeout = timeout.and_then(|time| Timespec::try_from(time).ok());
        retry_on_intr(|| poll(&mut watched, timeout.as_ref()))?;
        let mut events = watched.iter().map(PollFd::revents);
        Ok(sockets.map(|(_, flags)| if flags.is_empty() { flags } else { events.next().unwrap_or(flags) }))
    }

    /// A reset discards what has not been sent, so the program first gets the chance to take that.
    fn close(self) {
        let Self { local, host, outbound, has_sent_fin, .. } = self;
        // The caller may have another descriptor for it.
        let _ = net::shutdown(host, net::Shutdown::Both);
        // Bytes from the program that can no longer be delivered call for a reset too.
        let is_clean = || has_sent_fin && outbound.pending.is_empty() && ioctl_fionread(&local) == Ok(0);
        let mut left = usize::MAX;
        let mut since = Instant::now();
        let mut pause = FIRST_CHECK;
        while let Ok(unsent @ 1..) = local.peer_addr().and_then(|_| unsent_bytes(&local)) {
            if unsent < left {
                left = unsent;
                since = Instant::now();
            } else if since.elapsed() > RESET_TIMEOUT && !is_clean() {
                break;
            }
            thread::sleep(pause);
            pause = SLOWEST_CHECK.min(2 * pause);
        }
        if is_clean() {
            let _ = sockopt::set_socket_linger(&local, None);
        }
    }
}
