//! One connection from the host, and the bytes that have been read from it but not used yet.

use std::io::{self, ErrorKind, Read, Write};
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::sync::atomic::{AtomicUsize, Ordering};

use rustix::buffer::spare_capacity;
use rustix::io::{Errno, retry_on_intr};
use rustix::net::{self, RecvFlags, SendFlags, Shutdown};
use thawbox_guest_protocol::agent::Reply;
use thawbox_protocol::message::{self, MAX_BODY};
use thawbox_protocol::mux::{WIDE_WINDOW, WINDOW};

use crate::failure::{RequestError, invalid};
use crate::sys::vsock;

const PREFIX: usize = size_of::<u32>();
/// The least that a read asks for: more than a usual request.
const READ_BYTES: usize = 2048;
/// How many connections at once can have a large socket buffer, which comes out of the agent's small reserve.
const MAX_WIDE: usize = 2;

static WIDE_CONNECTIONS: AtomicUsize = AtomicUsize::new(0);

/// A blocking stream socket, which can also be used without blocking.
pub struct Connection {
    socket: OwnedFd,
    inbox: Vec<u8>,
    /// How many bytes have been read or written as a stream.
    streamed: usize,
    wide: Option<WidePermit>,
}

/// One of [`MAX_WIDE`].
struct WidePermit;

impl WidePermit {
    fn acquire() -> Option<Self> {
        let add = |count| (count < MAX_WIDE).then_some(count + 1);
        WIDE_CONNECTIONS.fetch_update(Ordering::Relaxed, Ordering::Relaxed, add).ok().map(|_| Self)
    }
}

impl Drop for WidePermit {
    fn drop(&mut self) {
        WIDE_CONNECTIONS.fetch_sub(1, Ordering::Relaxed);
    }
}

impl Connection {
    pub fn new(socket: OwnedFd) -> Self {
        Self { socket, inbox: Vec::new(), streamed: 0, wide: None }
    }

    /// Counts `length` and returns it. A long stream gets a larger buffer, so that it waits for credit less often.
    fn count(&mut self, length: usize) -> usize {
        self.streamed = self.streamed.saturating_add(length);
        if self.streamed > WINDOW && self.wide.is_none() {
            self.wide = WidePermit::acquire();
            if self.wide.is_some() {
                // Any socket but a vsock refuses, and keeps its buffer.
                let _ = vsock::set_buffer_size(self.socket.as_fd(), WIDE_WINDOW as u64);
            }
        }
        length
    }

    /// Waits for the next message's body. It may read ahead.
    pub fn receive(&mut self) -> io::Result<Vec<u8>> {
        self.receive_with(RecvFlags::empty())
    }

    /// The next message's body, if all of it has arrived.
    pub fn try_receive(&mut self) -> io::Result<Option<Vec<u8>>> {
        match self.receive_with(RecvFlags::DONTWAIT) {
            Err(error) if error.kind() == ErrorKind::WouldBlock => Ok(None),
            body => body.map(Some),
        }
    }

    /// Whether [`Self::try_receive`] has an answer that polling the socket would not announce.
    pub fn has_read_ahead(&self) -> bool {
        !self.missing().is_ok_and(|missing| missing > 0)
    }

    fn receive_with(&mut self, flags: RecvFlags) -> io::Result<Vec<u8>> {
        while let missing @ 1.. = self.missing()? {
            self.inbox.reserve_exact(missing.max(READ_BYTES));
            if retry_on_intr(|| net::recv(&self.socket, spare_capacity(&mut self.inbox), flags))?.0 == 0 {
                return Err(ErrorKind::UnexpectedEof.into());
            }
        }
        let rest = self.inbox.split_off(self.message_length()?);
        let mut body = std::mem::replace(&mut self.inbox, rest);
        body.drain(..PREFIX);
        Ok(body)
    }

    /// How many more bytes the first message needs, as far as is known.
    fn missing(&self) -> io::Result<usize> {
        Ok(self.message_length()?.saturating_sub(self.inbox.len()))
    }

    fn message_length(&self) -> io::Result<usize> {
        match self.inbox.first_chunk().map_or(0, |prefix| u32::from_le_bytes(*prefix) as usize) {
            body @ ..=MAX_BODY => Ok(PREFIX + body),
            body => Err(invalid(format!("a message of {body} bytes exceeds the limit of {MAX_BODY}"))),
        }
    }

    pub fn send(&mut self, reply: &Reply) -> io::Result<()> {
        message::send(self, reply)
    }

    /// Sends as many of `bytes` as fit at once, and says how many that was.
    pub fn try_send(&self, bytes: &[u8]) -> io::Result<usize> {
        match net::send(&self.socket, bytes, SendFlags::DONTWAIT | SendFlags::NOSIGNAL) {
            Err(Errno::AGAIN | Errno::INTR) => Ok(0),
            sent => Ok(sent?),
        }
    }

    /// Reports a failure, and lingers.
    pub fn fail(mut self, error: RequestError) {
        if self.send(&Reply::Failed(error.0)).is_ok() {
            self.linger();
        }
    }

    /// Discards what the host sends until it hangs up. Closing with unread input would reset the connection,
    /// and the host might never see what was sent last.
    pub fn linger(&mut self) {
        if net::shutdown(&self.socket, Shutdown::Write).is_ok() {
            let _ = io::copy(self, &mut io::sink());
        }
    }
}

impl AsFd for Connection {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.socket.as_fd()
    }
}

impl Read for Connection {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        if self.inbox.is_empty() {
            return Ok(self.count(rustix::io::read(&self.socket, buffer)?));
        }
        let count = self.inbox.as_slice().read(buffer)?;
        self.inbox.drain(..count);
        Ok(count)
    }
}

impl Write for Connection {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        Ok(self.count(net::send(&self.socket, bytes, SendFlags::NOSIGNAL)?))
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use std::os::unix::net::UnixStream;

    use super::*;

    fn pair() -> (UnixStream, Connection) {
        let (host, guest) = UnixStream::pair().unwrap();
        (host, Connection::new(guest.into()))
    }

    #[test]
    fn a_message_that_arrives_in_pieces_is_held_until_it_is_whole() {
        let (mut host, mut connection) = pair();
        for byte in b"\x02\0\0\0hi" {
            assert_eq!(connection.try_receive().unwrap(), None);
            assert!(!connection.has_read_ahead());
            host.write_all(&[*byte]).unwrap();
        }
        assert_eq!(connection.try_receive().unwrap().unwrap(), b"hi");
    }

    #[test]
    fn bytes_that_were_read_ahead_are_not_lost() {
        let (mut host, mut connection) = pair();
        host.write_all(b"\x01\0\0\0a\x01\0\0\0braw bytes").unwrap();
        drop(host);
        assert_eq!(connection.receive().unwrap(), b"a");
        assert!(connection.has_read_ahead());
        assert_eq!(connection.receive().unwrap(), b"b");
        assert_eq!(io::read_to_string(connection).unwrap(), "raw bytes");
    }

    #[test]
    fn an_oversized_message_is_refused_without_waiting_for_it() {
        let (mut host, mut connection) = pair();
        host.write_all(&[0xff; 4]).unwrap();
        assert!(connection.receive().unwrap_err().to_string().contains("exceeds the limit"));
    }
}
