//! One of a command's output streams, on its way from a pipe or a terminal into a ring.

use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::sync::Arc;

use rustix::buffer::spare_capacity;
use rustix::io::Errno;
use thawbox_protocol::message::CHUNK;

use super::ring::Ring;

/// How far the ring may get ahead of its slowest reader. The rest of it keeps what that reader was sent, so
/// that it loses nothing if its connection breaks and it attaches again.
const READ_AHEAD: u64 = 2 * CHUNK as u64;
/// More than the kernel buffers for a terminal. Unlike a pipe, a terminal cannot say how much it holds.
const TERMINAL_BACKLOG: usize = 256 << 10;

/// A stream. Once the command has exited, only what it had written by then is kept.
#[derive(Default)]
pub struct Output {
    pub ring: Ring,
    source: Option<Arc<OwnedFd>>,
    /// After the command's exit: at most this many bytes that are still in the source belong to it.
    remaining: Option<usize>,
}

impl Output {
    /// `source` must not block.
    pub fn new(source: Arc<OwnedFd>) -> Self {
        Self { ring: Ring::default(), source: Some(source), remaining: None }
    }

    pub fn is_open(&self) -> bool {
        self.source.is_some()
    }

    /// Whether the command has exited, and the ring has had all that it wrote.
    pub fn is_complete(&self) -> bool {
        self.remaining == Some(0)
    }

    /// Notes that the command has exited.
    pub fn mark_exited(&mut self, terminal: bool) {
        self.remaining = Some(match &self.source {
            None => 0,
            Some(_) if terminal => TERMINAL_BACKLOG,
            Some(pipe) => rustix::io::ioctl_fionread(pipe).map_or(usize::MAX, |bytes| bytes as usize),
        });
    }

    /// How much may be read now, given the offset of the slowest reader.
    fn room(&self, slowest: Option<u64>) -> usize {
        if self.is_complete() {
            return CHUNK;
        }
        let unread = slowest.map_or(0, |offset| self.ring.end() - offset);
        (READ_AHEAD.saturating_sub(unread) as usize).min(CHUNK).min(self.remaining.unwrap_or(usize::MAX))
    }

    /// The source, if there is room for what it may have.
    pub fn wanted(&self, slowest: Option<u64>) -> Option<BorrowedFd<'_>> {
        self.source.as_ref().filter(|_| self.room(slowest) > 0).map(AsFd::as_fd)
    }

    /// Whether to read without waiting, because finding nothing would complete the stream.
    pub fn is_due(&self, slowest: Option<u64>) -> bool {
        self.remaining.is_some_and(|remaining| remaining > 0) && self.room(slowest) > 0
    }

    /// Reads once. What background processes write to a complete stream is discarded, so they never block.
    pub fn pull(&mut self, slowest: Option<u64>) {
        let Some(source) = self.wanted(slowest) else { return };
        // Left uninitialised, so that only the pages that are filled are touched.
        let mut bytes = Vec::with_capacity(self.room(slowest));
        match rustix::io::read(source, spare_capacity(&mut bytes)) {
            Err(Errno::INTR) => {}
            Err(Errno::AGAIN) => self.remaining = self.remaining.and(Some(0)),
            // A terminal reports its end as EIO.
            Ok(0) | Err(_) => {
                self.source = None;
                self.remaining = self.remaining.and(Some(0));
            }
            Ok(_) if self.is_complete() => {}
            Ok(count) => {
                self.ring.push(&bytes);
                self.remaining = self.remaining.map(|remaining| remaining.saturating_sub(count));
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use rustix::pipe::{PipeFlags, pipe_with};

    use super::*;

    fn piped() -> (Output, impl Fn(&[u8])) {
        let (reader, writer) = pipe_with(PipeFlags::NONBLOCK).unwrap();
        let write = move |bytes: &[u8]| assert_eq!(rustix::io::write(&writer, bytes), Ok(bytes.len()));
        (Output::new(Arc::new(reader)), write)
    }

    #[test]
    fn what_is_written_after_the_exit_is_drained_but_not_kept() {
        let (mut output, write) = piped();
        write(b"before");
        output.mark_exited(false);
        write(b"after");
        assert!(output.is_due(None) && !output.is_complete());
        output.pull(None);
        assert!(output.is_complete());
        output.pull(None);
        assert_eq!(rustix::io::ioctl_fionread(output.wanted(None).unwrap()), Ok(0));
        assert_eq!(output.ring.read(0, 100), b"before");
    }

    #[test]
    fn only_a_reader_holds_the_stream_back() {
        let (mut output, write) = piped();
        while output.ring.end() < READ_AHEAD {
            write(&[0; 4096]);
            output.pull(Some(0));
        }
        assert!(output.wanted(Some(0)).is_none());
        assert!(output.wanted(Some(1)).is_some() && output.wanted(None).is_some());
    }
}
