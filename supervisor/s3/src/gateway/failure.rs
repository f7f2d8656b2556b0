//! Why a guest's request fails.

use rustix::io::Errno;

use crate::Error;

#[derive(Debug, thiserror::Error)]
pub enum Failure {
    /// An ordinary file system error.
    #[error(transparent)]
    Plain(#[from] Errno),
    #[error(transparent)]
    Store(#[from] Error),
}

pub type Result<T> = std::result::Result<T, Failure>;

impl Failure {
    pub fn errno(&self) -> Errno {
        match self {
            Self::Plain(errno) => *errno,
            Self::Store(error) if error.is_conflict() => Errno::STALE,
            Self::Store(error) if error.is_denied() => Errno::ACCESS,
            Self::Store(Error::NoConditionalWrites(_)) => Errno::ROFS,
            Self::Store(Error::TooLarge(_)) => Errno::FBIG,
            Self::Store(_) => Errno::IO,
        }
    }

    /// The store's error, if it is one that the operator may have to fix.
    pub fn reason(&self) -> Option<String> {
        match self {
            Self::Store(error) if !error.is_conflict() => Some(error.to_string()),
            _ => None,
        }
    }
}
