//! What a transfer carried.

use std::path::Path;

use thawbox_protocol::text::printable_path;

const MAX_LISTED: usize = 20;

/// What a transfer carried.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Summary {
    /// How many files and links were copied.
    pub files: u64,
    /// The size of those files.
    pub bytes: u64,
    /// How many sockets, devices and FIFOs were left out.
    pub skipped_count: u64,
    /// The first 20 of those, as paths at this end that are safe to print.
    pub skipped: Vec<String>,
}

impl Summary {
    pub(crate) fn skip(&mut self, path: &Path) {
        self.skipped_count += 1;
        if self.skipped.len() < MAX_LISTED {
            self.skipped.push(printable_path(path));
        }
    }
}
