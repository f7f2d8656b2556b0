//! Carries Unix socket connections over one mux, on one thread at each end.
//!
//! Clients connect at the [`Side::Parent`] end and are served at the other. All that a server wrote reaches
//! its client, however slow. What a client wrote is abandoned if it vanishes while the server is not reading,
//! so that the server hears of it at once.

mod connection;
mod disk;
pub mod layout;
#[cfg(test)]
mod tests;
mod wire;

use std::collections::BTreeMap;
use std::fs::File;
use std::io;
use std::mem::{self, MaybeUninit};
use std::os::fd::OwnedFd;
use std::os::unix::net::UnixStream;
use std::sync::{Arc, Mutex};
use std::task::{Context, Poll, Wake, Waker};
use std::thread;
use std::time::Duration;

use self::connection::Connection;
pub use self::disk::DISK_BYTES;
use self::wire::Wire;
use rustix::event::epoll::{self, Event, EventData, EventFlags};
use rustix::event::{EventfdFlags, Timespec, eventfd};
use rustix::io::Errno;
use rustix::net::sockopt::set_socket_send_buffer_size_force;
use thawbox_protocol::lock;
pub use thawbox_protocol::mux::Side;
use thawbox_protocol::mux::{Channel, Mux, WIDE_WINDOW, WINDOW};

/// What an epoll event or a waker stands for. Connections take the numbers after these.
type Token = u64;
const WIRE: Token = 0;
const CLIENT_QUEUE: Token = 1;
const ACCEPT: Token = 2;

/// How long the broker waits for more of a large batch. Each batch costs the emulated host far more than this.
const LINGER: Duration = Duration::from_micros(100);

/// Anything that is to be dropped when a connection ends.
pub type Guard = Box<dyn Send>;

/// One end of the relay. Dropping it ends its connections.
pub struct Relay {
    side: Side,
    mux: Mux,
    wire: Wire,
    epoll: OwnedFd,
    client_queue: Arc<ClientQueue>,
    connections: BTreeMap<Token, Connection>,
    last_token: Token,
    woken: Arc<Mutex<Vec<Token>>>,
    buffer: Vec<u8>,
}

/// Where other threads hand in clients' connections.
pub struct ClientQueue {
    waiting: Mutex<Vec<(UnixStream, Guard)>>,
    wakeup: OwnedFd,
}

impl ClientQueue {
    /// Connects `socket` to the server at the other end.
    pub fn push(&self, socket: UnixStream, guard: Guard) {
        lock(&self.waiting).push((socket, guard));
        // Only a counter that is about to overflow refuses, and then the eventfd is readable already.
        let _ = rustix::io::write(&self.wakeup, &1_u64.to_ne_bytes());
    }
}

impl Relay {
    /// A relay over `stream`, a socket or a virtio-serial port, and a `disk` of [`DISK_BYTES`] that both ends have.
    pub fn new(side: Side, stream: OwnedFd, disk: File) -> io::Result<Self> {
        let epoll = epoll::create(epoll::CreateFlags::CLOEXEC)?;
        let wakeup = eventfd(0, EventfdFlags::CLOEXEC | EventfdFlags::NONBLOCK)?;
        epoll::add(&epoll, &wakeup, EventData::new_u64(CLIENT_QUEUE), EventFlags::IN | EventFlags::ET)?;
        let wire = Wire::new(side, stream, disk)?;
        Ok(Self {
            side,
            mux: Mux::blocking(side, wire.outbox()),
            wire,
            epoll,
            client_queue: Arc::new(ClientQueue { waiting: Mutex::default(), wakeup }),
            connections: BTreeMap::new(),
            last_token: ACCEPT,
            woken: Arc::new(Mutex::new(vec![ACCEPT])),
            buffer: vec![0; WINDOW],
        })
    }

    /// Where to hand in clients.
    pub fn client_queue(&self) -> Arc<ClientQueue> {
        self.client_queue.clone()
    }

    /// Relays until the stream ends. `serve` is given each connection from the other end, and must not block.
    pub fn run(&mut self, mut serve: impl FnMut(OwnedFd)) -> io::Result<()> {
        while !self.poll_once(&mut serve)? || self.wire.receive(&self.mux, &mut self.buffer)? {}
        Ok(())
    }

    /// Does what is ready to be done, or else waits. Returns whether the wire has input.
    fn poll_once(&mut self, serve: &mut impl FnMut(OwnedFd)) -> io::Result<bool> {
        let woken = mem::take(&mut *lock(&self.woken));
        for token in woken {
            match token {
                ACCEPT => self.accept(serve),
                _ => self.advance(token, EventFlags::empty()),
            }
        }
        let is_collecting = self.wire.flush(&self.epoll)?;
        if is_collecting && self.side == Side::Parent {
            thread::sleep(LINGER);
        }

        let timeout = (is_collecting || !lock(&self.woken).is_empty()).then(Timespec::default);
        let mut events = [MaybeUninit::uninit(); 64];
        let (events, _) = match epoll::wait(&self.epoll, &mut events, timeout.as_ref()) {
            Err(Errno::INTR) => return Ok(false),
            events => events?,
        };
        let mut has_input = false;
        for &mut Event { flags, data, .. } in events {
            match data.u64() {
                WIRE => has_input = flags != EventFlags::OUT,
                CLIENT_QUEUE => self.open(),
                token => self.advance(token, flags),
            }
        }
        Ok(has_input)
    }

    /// A connection for which there is no channel is dropped, which its client sees as its end.
    fn open(&mut self) {
        let waiting = mem::take(&mut *lock(&self.client_queue.waiting));
        for (socket, guard) in waiting {
            if let Ok(channel) = self.mux.open(0) {
                self.add_connection(socket, channel, guard, EventFlags::IN);
            }
        }
    }

    fn accept(&mut self, serve: &mut impl FnMut(OwnedFd)) {
        let waker = self.waker(ACCEPT);
        while let Poll::Ready(Some((_, channel))) = self.mux.poll_accept(&Context::from_waker(&waker)) {
            if let Ok((ours, theirs)) = UnixStream::pair() {
                for socket in [&ours, &theirs] {
                    // Each wait for room is two context switches. Only root may ask for this much.
                    let _ = set_socket_send_buffer_size_force(socket, WIDE_WINDOW);
                }
                // The request goes in first, so that the server finds it without waiting.
                self.add_connection(ours, channel, Box::new(()), EventFlags::empty());
                serve(theirs.into());
            }
        }
    }

    fn add_connection(&mut self, socket: UnixStream, channel: Channel, guard: Guard, ready: EventFlags) {
        self.last_token += 1;
        let token = self.last_token;
        let connection =
            Connection::new(self.side, socket, channel, EpollWatch::new(token), self.waker(token), guard);
        self.connections.insert(token, connection);
        self.advance(token, ready);
    }

    fn advance(&mut self, token: Token, ready: EventFlags) {
        let Some(connection) = self.connections.get_mut(&token) else { return };
        if !connection.advance(&self.epoll, ready, &mut self.buffer) {
            self.connections.remove(&token);
        }
    }

    fn waker(&self, token: Token) -> Waker {
        Arc::new(Enqueue { token, woken: self.woken.clone() }).into()
    }
}

/// Only the relay's own thread uses the mux, so a waker need not interrupt its wait.
struct Enqueue {
    token: Token,
    woken: Arc<Mutex<Vec<Token>>>,
}

impl Wake for Enqueue {
    fn wake(self: Arc<Self>) {
        lock(&self.woken).push(self.token);
    }
}

/// What epoll is watching a descriptor for. `None` silences hang-ups too.
struct EpollWatch {
    token: Token,
    interest: Option<EventFlags>,
}

impl EpollWatch {
    fn new(token: Token) -> Self {
        Self { token, interest: None }
    }

    fn set(&mut self, epoll: &OwnedFd, source: &OwnedFd, interest: Option<EventFlags>) -> io::Result<()> {
        let data = EventData::new_u64(self.token);
        match (mem::replace(&mut self.interest, interest), interest) {
            (None, Some(new)) => epoll::add(epoll, source, data, new)?,
            (Some(old), Some(new)) if old != new => epoll::modify(epoll, source, data, new)?,
            (Some(_), None) => epoll::delete(epoll, source)?,
            _ => {}
        }
        Ok(())
    }
}
