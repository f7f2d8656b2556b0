//! Audit logs: a file of JSON Lines for each sandbox, in which every record's hash covers all that came before.

mod folder;
pub mod json;
mod line;
mod reader;
mod redact;
#[cfg(test)]
mod tests;
mod writer;

pub use folder::{Logs, Summary};
pub use line::{Head, Record, Source};
pub use reader::{Reader, Verified};
pub use redact::Redactor;
pub use writer::Log;

/// The version of the format, which the first record of a log states.
pub const FORMAT: u32 = 1;
/// The event of a log's first record.
pub const CREATE: &str = "create";
/// The event of the last record while a sandbox is paused.
pub const PAUSE: &str = "pause";
/// The event that precedes a pause when a crashed sandbox goes back to its last pause.
pub const ROLLBACK: &str = "rollback";
/// The event of the last record once a sandbox is gone.
pub const END: &str = "end";
/// The event that marks a place where records are missing.
const GAP: &str = "gap";
/// The key, in a gap, of the SHA-256 of the torn lines that precede it.
const TORN: &str = "torn";

/// Why a log cannot be used.
#[derive(Debug, thiserror::Error)]
pub enum Error {
    /// Its file cannot be used.
    #[error(transparent)]
    File(#[from] thawbox_store::Error),
    /// It has reached its size limit.
    #[error("it has reached audit.max_size, {0} bytes")]
    Full(u64),
    /// It is no longer in its folder.
    #[error("its file has been removed")]
    Removed,
    /// A later release wrote it.
    #[error("the audit log has format {0}, and needs a newer thawbox")]
    Format(u64),
    /// It is not as it was written.
    #[error("the audit log has been altered or damaged: line {line} {problem}")]
    Broken {
        /// The first line that is wrong, from 1.
        line: u64,
        /// What is wrong with it.
        problem: String,
    },
}
