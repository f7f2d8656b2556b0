//! Errors that name what was being done.

use std::fmt::Display;
use std::io;

use thawbox_guest_protocol::agent::{Failure, FailureKind};

/// Adds the action to an error from the system.
pub trait Context<T> {
    /// Turns the error into "cannot `action`: cause", of the same kind.
    fn cannot(self, action: impl Display) -> io::Result<T>;
}

impl<T, E: Into<io::Error>> Context<T> for Result<T, E> {
    fn cannot(self, action: impl Display) -> io::Result<T> {
        self.map_err(|error| {
            let error = error.into();
            io::Error::new(error.kind(), format!("cannot {action}: {error}"))
        })
    }
}

/// Why a request has failed: a [`Failure`] to which `?` can convert.
#[derive(Debug)]
pub struct RequestError(pub Failure);

impl RequestError {
    pub fn new(kind: FailureKind, message: impl Into<String>) -> Self {
        Self(Failure { kind, message: message.into() })
    }
}

impl From<io::Error> for RequestError {
    fn from(error: io::Error) -> Self {
        let full = error.kind() == io::ErrorKind::StorageFull;
        Self::new(if full { FailureKind::DiskFull } else { FailureKind::Other }, error.to_string())
    }
}

/// An error in what the host asked for.
pub fn invalid(message: impl Into<String>) -> io::Error {
    io::Error::new(io::ErrorKind::InvalidInput, message.into())
}

/// For an operation or a version that this agent does not serve.
pub fn unsupported(message: impl Into<String>) -> RequestError {
    RequestError::new(FailureKind::Unsupported, message)
}
