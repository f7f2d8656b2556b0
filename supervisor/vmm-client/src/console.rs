//! What a guest writes to its serial port.

use std::collections::VecDeque;
use std::fs::File;
use std::io::Write;
use std::sync::{Arc, Mutex};

use thawbox_protocol::lock;
use thawbox_protocol::mux::Channel;
use thawbox_protocol::text::printable;
use tokio::io::AsyncReadExt;
use tracing::warn;

use crate::spawn_blocking;

const TAIL_BYTES: usize = 8 << 10;
const TAIL_LINES: usize = 40;
/// A guest cannot fill the host's disk through its console.
const MAX_FILE_BYTES: usize = 16 << 20;

/// Keeps the end of a guest's console for error messages, and can copy all of it to a file.
#[derive(Clone, Default)]
pub struct Console {
    tail: Arc<Mutex<VecDeque<u8>>>,
    file: Option<Arc<File>>,
}

impl Console {
    /// A console that is copied to `file`.
    pub fn writing_to(file: File) -> Self {
        Self { file: Some(Arc::new(file)), ..Self::default() }
    }

    /// The console of another guest, which shares the file.
    pub(crate) fn for_another_guest(&self) -> Self {
        Self { file: self.file.clone(), ..Self::default() }
    }

    pub(crate) async fn record(self, mut channel: Channel) {
        let mut buffer = vec![0; TAIL_BYTES];
        let mut room = MAX_FILE_BYTES;
        while let Ok(length @ 1..) = channel.read(&mut buffer).await {
            self.remember(&buffer[..length]);
            if let Some(file) = self.file.clone().filter(|_| room > 0) {
                let text = buffer[..length.min(room)].to_vec();
                room -= text.len();
                // A console that cannot be written is no reason to stop a sandbox.
                if let Err(error) = spawn_blocking(move || (&*file).write_all(&text)).await {
                    warn!(%error, "cannot write the guest's console to its file, so the rest is left out");
                    room = 0;
                }
            }
        }
    }

    fn remember(&self, bytes: &[u8]) {
        let mut tail = lock(&self.tail);
        tail.extend(bytes);
        let excess = tail.len().saturating_sub(TAIL_BYTES);
        tail.drain(..excess);
    }

    /// The last lines, safe to print, as the end of a sentence about what went wrong.
    pub(crate) fn tail(&self) -> String {
        let text = String::from_utf8_lossy(lock(&self.tail).make_contiguous()).into_owned();
        let mut lines: Vec<_> =
            text.lines().rev().take(TAIL_LINES).map(str::trim_end).map(printable).collect();
        lines.reverse();
        if lines.is_empty() {
            return ", and wrote nothing to its console".to_owned();
        }
        format!(". The end of its console:\n  | {}", lines.join("\n  | "))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_the_end_of_a_flood_is_kept_and_it_is_escaped() {
        let console = Console::default();
        for number in 0..100_000 {
            console.remember(format!("{number}\x1b\r\n").as_bytes());
        }
        assert_eq!(lock(&console.tail).len(), TAIL_BYTES);
        let tail = console.tail();
        assert_eq!(tail.lines().count(), 1 + TAIL_LINES);
        assert!(tail.ends_with(r"  | 99999\u{1b}"), "{tail}");
    }
}
