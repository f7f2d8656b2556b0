//! A command's stdin, and the bytes that it has not taken yet.

use std::collections::VecDeque;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::sync::Arc;

use rustix::io::Errno;
use rustix::termios::{self, LocalModes, SpecialCodeIndex};
use thawbox_guest_protocol::agent::Input;

/// How much is kept of what connections sent before they vanished. A live one is simply not read.
const MAX_BACKLOG: usize = 1 << 20;

/// The agent's end of stdin. When closed, it discards its input.
#[derive(Default)]
pub struct Stdin {
    sink: Option<Arc<OwnedFd>>,
    terminal: bool,
    backlog: VecDeque<u8>,
    closing: bool,
    mid_line: bool,
}

impl Stdin {
    /// `sink` must not block.
    pub fn new(sink: Arc<OwnedFd>, terminal: bool) -> Self {
        Self { sink: Some(sink), terminal, ..Self::default() }
    }

    /// The descriptor on which to wait for room, if bytes are waiting.
    pub fn blocked(&self) -> Option<BorrowedFd<'_>> {
        self.sink.as_ref().filter(|_| !self.backlog.is_empty()).map(AsFd::as_fd)
    }

    pub fn is_overfull(&self) -> bool {
        self.backlog.len() >= MAX_BACKLOG
    }

    pub fn accept(&mut self, input: Input) {
        let Some(sink) = self.sink.as_ref().filter(|_| !self.closing) else { return };
        match input {
            Input::Stdin(bytes) => {
                self.mid_line = bytes.last().map_or(self.mid_line, |last| !b"\r\n".contains(last));
                self.backlog.extend(bytes.as_slice());
            }
            Input::CloseStdin if self.terminal => {
                if let Ok(modes) = termios::tcgetattr(sink) {
                    // In the middle of a line, the first of these only ends the line.
                    let twice = self.mid_line && modes.local_modes.contains(LocalModes::ICANON);
                    let end_of_file = modes.special_codes[SpecialCodeIndex::VEOF];
                    self.backlog.extend(std::iter::repeat_n(end_of_file, 1 + usize::from(twice)));
                    self.mid_line = false;
                }
            }
            Input::CloseStdin => self.closing = true,
        }
        self.flush();
    }

    /// Writes as much as the command has room for.
    pub fn flush(&mut self) {
        while let Some(sink) = self.blocked() {
            match rustix::io::write(sink, self.backlog.as_slices().0) {
                Ok(0) | Err(Errno::AGAIN | Errno::INTR) => return,
                Ok(count) => drop(self.backlog.drain(..count)),
                Err(_) => *self = Self::default(),
            }
        }
        if self.closing {
            *self = Self::default();
        }
    }
}

#[cfg(test)]
mod tests {
    use rustix::pipe::{PipeFlags, pipe_with};

    use super::*;

    #[test]
    fn the_end_comes_after_all_that_was_waiting() {
        let (reader, writer) = pipe_with(PipeFlags::NONBLOCK).unwrap();
        let mut stdin = Stdin::new(Arc::new(writer), false);
        let sent: Vec<u8> = (0..300_000).map(|offset| (offset % 251) as u8).collect();
        stdin.accept(Input::Stdin(sent.clone().into()));
        stdin.accept(Input::CloseStdin);
        stdin.accept(Input::Stdin(b"too late".to_vec().into()));
        assert!(stdin.blocked().is_some());

        let mut received = Vec::new();
        let mut buffer = [0; 5000];
        while let count @ 1.. = rustix::io::read(&reader, &mut buffer).unwrap() {
            received.extend_from_slice(&buffer[..count]);
            stdin.flush();
        }
        assert!(received == sent);
    }
}
