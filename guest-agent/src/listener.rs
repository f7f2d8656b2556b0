//! Accepts the host's connections.
//!
//! Idle threads all wait on one epoll set, which wakes a single one, the last to arrive. That thread serves
//! the connection itself while the others keep listening, so a request costs no hand-over between threads.

use std::hint::black_box;
use std::io;
use std::mem::MaybeUninit;
use std::os::fd::{AsFd, OwnedFd};
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};

use rustix::event::epoll::{self, CreateFlags, EventData, EventFlags};
use thawbox_guest_protocol::agent::PORT;

use crate::agent::Agent;
use crate::failure::Context;
use crate::sys::vsock;
use crate::threads;

/// Enough that a command, and a request beside it, need no new thread.
const IDLE_THREADS: usize = 3;
const ONE_CONNECTION: EventFlags = EventFlags::IN.union(EventFlags::ONESHOT);

/// The listening socket and its threads.
pub struct Listener {
    agent: Agent,
    socket: OwnedFd,
    epoll: OwnedFd,
    idle: AtomicUsize,
}

impl Listener {
    pub fn start(agent: Agent) -> io::Result<()> {
        let socket = vsock::listen(PORT).cannot(format_args!("listen on vsock port {PORT}"))?;
        let epoll = epoll::create(CreateFlags::CLOEXEC).cannot("create an epoll set")?;
        epoll::add(&epoll, &socket, EventData::new_u64(0), ONE_CONNECTION).cannot("watch the vsock port")?;
        let listener = Arc::new(Self { agent, socket, epoll, idle: AtomicUsize::new(0) });
        (0..IDLE_THREADS).try_for_each(|_| listener.add_thread())
    }

    fn add_thread(self: &Arc<Self>) -> io::Result<()> {
        self.idle.fetch_add(1, Ordering::SeqCst);
        let listener = self.clone();
        threads::start(move || listener.work()).inspect_err(|_| {
            self.idle.fetch_sub(1, Ordering::SeqCst);
        })
    }

    fn work(self: Arc<Self>) {
        touch_stack();
        loop {
            let Ok(connection) = self.accept() else { continue };
            let was_last = self.idle.fetch_sub(1, Ordering::SeqCst) == 1;
            // Without another listening thread the connection is still served: it may be the one that frees memory.
            if was_last && let Err(error) = self.add_thread() {
                eprintln!("thawbox-agent: {error}");
            }
            self.agent.serve(connection);
            let rejoin = |idle| (idle < IDLE_THREADS).then_some(idle + 1);
            if self.idle.fetch_update(Ordering::SeqCst, Ordering::SeqCst, rejoin).is_err() {
                return;
            }
        }
    }

    fn accept(&self) -> io::Result<OwnedFd> {
        epoll::wait(&self.epoll, &mut [MaybeUninit::uninit()], None)?;
        let connection = vsock::accept_from_host(self.socket.as_fd());
        epoll::modify(&self.epoll, &self.socket, EventData::new_u64(0), ONE_CONNECTION)?;
        connection
    }
}

/// Maps the stack that a request needs, so that no restored guest has to.
#[inline(never)]
fn touch_stack() {
    black_box(&mut [0_u8; 12 << 10]);
}
