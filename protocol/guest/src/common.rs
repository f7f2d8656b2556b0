//! The types that operations on commands and on files both use.

use serde::{Deserialize, Serialize};
/// Bytes that need not be UTF-8: arguments, paths and output.
pub use serde_bytes::ByteBuf as Bytes;

/// A path in the guest, and the user whose permissions apply to it and who owns what is created.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Location {
    /// A relative path starts from the user's home.
    pub path: Bytes,
    /// As [`Exec::user`](super::agent::Exec::user).
    pub user: Option<String>,
}

/// Why an operation failed.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Failure {
    /// The class of failure.
    pub kind: FailureKind,
    /// The action, its object and the cause, for a person.
    pub message: String,
}

/// The classes of failure that callers tell apart.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum FailureKind {
    /// None of the below.
    Other,
    /// The program to run does not exist.
    ProgramNotFound,
    /// The program exists but cannot be run.
    NotExecutable,
    /// No command has that id.
    NoSuchProcess,
    /// The disk is full.
    DiskFull,
    /// The agent does not know this protocol version or operation.
    Unsupported,
}
