//! The host's TCP socket of a connection.

use std::io::{self, ErrorKind};
use std::pin::Pin;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};
use std::task::{Context, Poll, ready};
use std::time::Duration;

use rustix::io::Errno;
use rustix::net::{Shutdown, shutdown, sockopt};
use tokio::io::{AsyncRead, AsyncWrite, Interest, ReadBuf};
use tokio::net::TcpStream;
use tokio::sync::Notify;

/// The silence before each keepalive probe. It is within the idle limit of any cloud's NAT, and a guest's own
/// probes end inside the guest.
const KEEPALIVE: Duration = Duration::from_secs(60);

/// A TCP socket that remembers how its peer has ended. Clones refer to the same one, for one reader and one writer
/// at a time.
#[derive(Clone)]
pub struct Socket(Arc<Shared>);

struct Shared {
    stream: TcpStream,
    sent: AtomicU64,
    is_write_pending: AtomicBool,
    has_received_fin: AtomicBool,
    /// Whether the incoming stream has been cut short. The system reports that only once.
    is_broken: Arc<AtomicBool>,
    has_sent_fin: AtomicBool,
    fin_sent: Notify,
}

impl Socket {
    /// Turns on keepalive probes, and turns off Nagle's algorithm.
    pub fn new(stream: TcpStream) -> Self {
        // A connection works without these, and one that is broken shows it at the first read.
        let tuned = stream.set_nodelay(true).and_then(|()| {
            sockopt::set_socket_keepalive(&stream, true)?;
            sockopt::set_tcp_keepidle(&stream, KEEPALIVE)?;
            Ok(sockopt::set_tcp_keepintvl(&stream, KEEPALIVE)?)
        });
        if let Err(error) = tuned {
            tracing::debug!(%error, "cannot set a TCP socket's options");
        }
        Self(Arc::new(Shared {
            stream,
            sent: AtomicU64::new(0),
            is_write_pending: AtomicBool::new(false),
            has_received_fin: AtomicBool::new(false),
            is_broken: Arc::default(),
            has_sent_fin: AtomicBool::new(false),
            fin_sent: Notify::new(),
        }))
    }

    /// From now until it is shut down, closing it is a reset, even if that happens because this process is killed.
    pub fn reset_on_close(&self) {
        // Linux never refuses it for a TCP socket.
        let _ = sockopt::set_socket_linger(&self.0.stream, Some(Duration::ZERO));
    }

    /// Waits until the system has found the peer gone. What the peer sent before may still be unread.
    pub async fn failed(&self) {
        let _ = self.0.stream.ready(Interest::ERROR).await;
    }

    /// Ends the outgoing stream as a whole one, which the system goes on delivering after the socket is closed.
    pub(crate) fn send_fin(&self) -> io::Result<()> {
        if self.0.has_sent_fin.swap(true, Ordering::Relaxed) {
            return Ok(());
        }
        self.0.fin_sent.notify_one();
        sockopt::set_socket_linger(&self.0.stream, None)?;
        match shutdown(&self.0.stream, Shutdown::Write) {
            // The peer has gone. A read will tell how, after what it has sent.
            Err(Errno::NOTCONN) => Ok(()),
            outcome => Ok(outcome?),
        }
    }

    pub(super) async fn fin_sent(&self) {
        self.0.fin_sent.notified().await;
    }

    pub(crate) fn has_received_fin(&self) -> bool {
        self.0.has_received_fin.load(Ordering::Relaxed)
    }

    /// From now on, the end of the incoming stream is not passed on as a FIN.
    pub(crate) fn mark_broken(&self) {
        self.0.is_broken.store(true, Ordering::Relaxed);
    }

    pub(super) fn broken_flag(&self) -> Arc<AtomicBool> {
        self.0.is_broken.clone()
    }

    pub(super) fn bytes_sent(&self) -> u64 {
        self.0.sent.load(Ordering::Relaxed)
    }

    /// Marks a write as pending while the rate limiter still delays it.
    pub(crate) fn note_write_pending(&self) {
        self.0.is_write_pending.store(true, Ordering::Relaxed);
    }

    pub(super) fn is_write_pending(&self) -> bool {
        self.0.is_write_pending.load(Ordering::Relaxed)
    }
}

impl AsyncRead for Socket {
    fn poll_read(self: Pin<&mut Self>, context: &mut Context, buffer: &mut ReadBuf) -> Poll<io::Result<()>> {
        while buffer.remaining() > 0 {
            ready!(self.0.stream.poll_read_ready(context))?;
            match self.0.stream.try_read_buf(buffer) {
                Ok(0) if self.0.is_broken.load(Ordering::Relaxed) => {
                    return Poll::Ready(Err(ErrorKind::ConnectionReset.into()));
                }
                Ok(length) => {
                    self.0.has_received_fin.store(length == 0, Ordering::Relaxed);
                    break;
                }
                Err(error) if error.kind() == ErrorKind::WouldBlock => {}
                Err(error) => {
                    self.mark_broken();
                    return Poll::Ready(Err(error));
                }
            }
        }
        Poll::Ready(Ok(()))
    }
}

impl AsyncWrite for Socket {
    fn poll_write(self: Pin<&mut Self>, context: &mut Context, data: &[u8]) -> Poll<io::Result<usize>> {
        self.note_write_pending();
        let written = loop {
            ready!(self.0.stream.poll_write_ready(context))?;
            match self.0.stream.try_write(data) {
                Err(error) if error.kind() == ErrorKind::WouldBlock => {}
                written => break written,
            }
        };
        self.0.is_write_pending.store(false, Ordering::Relaxed);
        match &written {
            Ok(length) => _ = self.0.sent.fetch_add(*length as u64, Ordering::Relaxed),
            // Linux says this if the peer's FIN came before its reset.
            Err(error) if error.kind() == ErrorKind::BrokenPipe => {}
            Err(_) => self.mark_broken(),
        }
        Poll::Ready(written)
    }

    fn poll_flush(self: Pin<&mut Self>, _: &mut Context) -> Poll<io::Result<()>> {
        Poll::Ready(Ok(()))
    }

    fn poll_shutdown(self: Pin<&mut Self>, _: &mut Context) -> Poll<io::Result<()>> {
        Poll::Ready(self.send_fin())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test]
    async fn a_socket_has_keepalive() {
        let listener = std::net::TcpListener::bind("127.0.0.1:0").unwrap();
        let socket = Socket::new(TcpStream::connect(listener.local_addr().unwrap()).await.unwrap());
        let stream = &socket.0.stream;
        assert!(sockopt::socket_keepalive(stream).unwrap());
        assert_eq!([sockopt::tcp_keepidle(stream), sockopt::tcp_keepintvl(stream)], [Ok(KEEPALIVE); 2]);
    }
}
