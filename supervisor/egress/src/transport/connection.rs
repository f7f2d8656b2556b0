//! The life of one connection: it lasts until both ends have finished, or either has gone.

use std::future::{pending, poll_fn};
use std::io::{self, ErrorKind};
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::Duration;

use thawbox_protocol::mux::Channel;
use tokio::io::AsyncReadExt;
use tokio::sync::watch;
use tokio::time::{sleep, timeout};

use super::{Framing, GuestStream, RESET_TIMEOUT, Socket, Tunnel, relay, stalled};

/// How long the last bytes of a guest that has closed its end wait for a peer that takes none.
const ORPHAN_TIMEOUT: Duration = Duration::from_secs(120);
/// With no write for this long, all that a guest has sent before its FIN has been passed on.
const QUIET: Duration = Duration::from_secs(1);
/// The longest that [`Connections::drain`] takes.
const DRAIN_TIMEOUT: Duration = Duration::from_secs(60);
/// How often a connection that is being drained reports its progress.
const PROGRESS_INTERVAL: Duration = Duration::from_millis(500);

/// All the connections of one sandbox, in and out.
#[derive(Default)]
pub struct Connections {
    /// Each framed connection holds a receiver, and starts to drain when this is signalled.
    drains: watch::Sender<()>,
    progress: Arc<AtomicU64>,
}

/// A guest's TCP connection, joined to a socket of the host. Dropping it resets whichever has not been sent a FIN.
pub struct Connection {
    pub(crate) guest: GuestStream,
    pub(crate) socket: Socket,
    channel: Channel,
    drains: Option<watch::Receiver<()>>,
    progress: Arc<AtomicU64>,
}

impl Connections {
    /// `channel` leads to the agent, and its request has been answered.
    pub fn join(&self, channel: Channel, framing: Framing, socket: Socket) -> Connection {
        socket.reset_on_close();
        let guest = GuestStream::new(Tunnel::new(channel.clone(), framing), socket.broken_flag());
        let drains = (framing == Framing::Framed).then(|| self.drains.subscribe());
        Connection { guest, socket, channel, drains, progress: self.progress.clone() }
    }

    /// Whether [`Self::drain`] would end any connection.
    pub fn any_open(&self) -> bool {
        self.drains.receiver_count() > 0
    }

    /// For a sandbox that is about to stop. Delivers the rest of each stream that a program has finished sending, and
    /// resets the others.
    pub async fn drain(&self) {
        self.drains.send_replace(());
        tokio::select! {
            biased;
            _ = timeout(DRAIN_TIMEOUT, self.drains.closed()) => {}
            () = stalled(RESET_TIMEOUT, || self.progress.load(Ordering::Relaxed)) => {}
        }
    }
}

impl Connection {
    /// Copies bytes both ways, and then closes.
    pub async fn relay(self) {
        if let Err(error) = self.carry(relay(self.guest.clone(), self.socket.clone())).await {
            tracing::debug!(%error, "a relayed connection was reset");
        }
        self.close().await;
    }

    /// Runs `work`, which moves the bytes. It ends early once one end has gone, and nothing is left to pass on.
    pub(crate) async fn carry<E: From<io::Error>>(
        &self,
        work: impl Future<Output = Result<(), E>>,
    ) -> Result<(), E> {
        let peer_gone = async {
            self.guest.fin_sent().await;
            self.socket.failed().await;
        };
        tokio::select! {
            biased;
            outcome = work => outcome,
            outcome = self.guest_gone() => Ok(outcome?),
            () = peer_gone => Err(io::Error::from(ErrorKind::ConnectionReset).into()),
            never = self.drain_when_asked() => never,
        }
    }

    async fn guest_gone(&self) -> io::Result<()> {
        poll_fn(|context| self.channel.poll_closed(context)).await;
        tokio::select! {
            () = self.socket.fin_sent() => Ok(()),
            () = stalled(ORPHAN_TIMEOUT, || self.socket.bytes_sent()) => {
                Err(io::Error::new(ErrorKind::TimedOut, "the guest has closed it, and the peer does not read"))
            }
        }
    }

    /// The agent closes a connection whose host has finished, once it has sent the rest of a complete stream.
    async fn drain_when_asked<T>(&self) -> T {
        let Some(mut drains) = self.drains.clone() else { return pending().await };
        if drains.changed().await.is_err() {
            return pending().await;
        }
        self.channel.finish();
        loop {
            let before = self.socket.bytes_sent();
            sleep(PROGRESS_INTERVAL).await;
            self.progress.fetch_add(self.socket.bytes_sent() - before, Ordering::Relaxed);
        }
    }

    /// Passes on the guest's FIN or reset for a relay that does not read while it waits for an answer, as hyper does
    /// not. The server can then give up on the request. Returns only after a reset.
    pub(crate) async fn forward_guest_close(&self) -> io::Error {
        if let Err(error) = self.guest.ended().await {
            return error;
        }
        loop {
            stalled(QUIET, || self.socket.bytes_sent()).await;
            if !self.socket.is_write_pending() {
                if let Err(error) = self.socket.send_fin() {
                    // The relay's next read fails too, and ends the connection.
                    tracing::debug!(%error, "cannot forward a guest's FIN");
                }
                return pending().await;
            }
        }
    }

    /// Closes the socket at once. The future then waits until the guest has taken its last bytes, which the monitor
    /// would discard if the channel were dropped.
    pub(crate) fn close(self) -> impl Future<Output = ()> {
        let Self { mut guest, channel, .. } = self;
        channel.finish();
        async move {
            // A program that goes on writing would otherwise never hear that nobody reads.
            let still_writes = async {
                match guest.read(&mut [0]).await {
                    Ok(1..) => sleep(RESET_TIMEOUT).await,
                    _ => pending().await,
                }
            };
            tokio::select! {
                biased;
                () = poll_fn(|context| channel.poll_closed(context)) => {}
                () = still_writes => {}
            }
        }
    }
}
