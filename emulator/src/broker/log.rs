//! What QEMU and the emulated host's console say.

use std::fs::File;
use std::os::unix::fs::FileExt;
use std::path::PathBuf;

use thawbox_protocol::text::printable;
use thawbox_store::IoContext;

use crate::Error;
use crate::broker_dir::remove_file;

/// Enough for a kernel panic and what led to it.
const TAIL_BYTES: u64 = 6000;

/// A file that is removed when dropped.
pub(super) struct Log {
    file: File,
    path: Option<PathBuf>,
}

impl Log {
    pub(super) fn create(path: PathBuf) -> Result<Self, Error> {
        let file =
            File::options().read(true).append(true).create(true).open(&path).io_context("create", &path)?;
        Ok(Self { file, path: Some(path) })
    }

    pub(super) fn file(&self) -> &File {
        &self.file
    }

    /// Leaves the file until the next start or stop, as the only record of a crash.
    pub(super) fn keep(&mut self) {
        self.path = None;
    }

    /// An error that says `what` the emulated host did, and quotes the end of the log.
    pub(super) fn failure(&self, what: String) -> Error {
        let start = self.file.metadata().map_or(0, |metadata| metadata.len().saturating_sub(TAIL_BYTES));
        let mut bytes = vec![0; TAIL_BYTES as usize];
        let length = self.file.read_at(&mut bytes, start).unwrap_or(0);
        let text = String::from_utf8_lossy(&bytes[..length]);
        let whole_lines: Vec<_> = text.lines().skip(usize::from(start > 0)).map(printable).collect();
        let tail = if whole_lines.is_empty() { "(none)".into() } else { whole_lines.join("\n") };
        Error::Failed { what, tail }
    }
}

impl Drop for Log {
    fn drop(&mut self) {
        if let Some(path) = &self.path {
            remove_file(path);
        }
    }
}
