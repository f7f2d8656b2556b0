//! What can go wrong.

use std::io;
use std::path::PathBuf;

/// Why a request failed.
#[derive(Debug, thiserror::Error)]
pub enum Error {
    /// The address of a service is not valid.
    #[error("{0:?} is not an S3 endpoint: give http://HOST[:PORT] or https://HOST[:PORT]")]
    BadEndpoint(String),
    /// There is nothing to sign with.
    #[error(
        "S3 needs credentials: set AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY, or give the profile {0:?} \
         an access key in ~/.aws/credentials"
    )]
    NoCredentials(String),
    /// The shared credentials file exists, but cannot be read or parsed.
    #[error("cannot read the S3 credentials in {0:?}: {1}")]
    CredentialsFile(PathBuf, io::Error),
    /// The credentials or the request hold something that HTTP cannot carry.
    #[error("cannot sign a request for S3: a credential or a name holds a control character")]
    Unsignable,
    /// No response came, even after retries.
    #[error("cannot reach {host}: {cause}")]
    Unreachable {
        /// The service.
        host: String,
        /// The last failure.
        cause: Box<ureq::Error>,
    },
    /// The service answered with an error.
    #[error("{host} answered {status} {code}: {message}")]
    Refused {
        /// The service.
        host: String,
        /// The HTTP status.
        status: u16,
        /// Such as `AccessDenied`.
        code: String,
        /// The service's message, made safe to print.
        message: String,
    },
    /// STS gave no credentials.
    #[error("cannot assume the role {role:?}: {cause}")]
    Role {
        /// Its ARN.
        role: String,
        /// Why not.
        cause: Box<Error>,
    },
    /// The service's answer makes no sense.
    #[error("the store sent a malformed {0}")]
    Malformed(&'static str),
    /// The store does not refuse a write that has this header and should be refused.
    #[error(
        "the store does not honour {0} on writes, so one writer could erase another's file unseen; its mounts \
         can only be read, and writing needs a store with conditional writes"
    )]
    NoConditionalWrites(&'static str),
    /// The store sent another version of an object than the one that was asked for.
    #[error("an object was replaced while it was being read")]
    Replaced,
    /// An object is larger than this many bytes, which is the limit for its kind.
    #[error("an object exceeds the limit of {0} bytes")]
    TooLarge(u64),
    /// What was to be uploaded could not be read.
    #[error("cannot read what is to be uploaded: {0}")]
    Source(io::Error),
}

impl Error {
    /// Whether the object does not exist.
    pub fn is_missing(&self) -> bool {
        matches!(self, Self::Refused { status: 404, code, .. } if code != "NoSuchBucket")
    }

    /// Whether the object is not what the request expected it to be.
    pub(crate) fn is_conflict(&self) -> bool {
        self.status() == Some(412) || self.is_missing() || matches!(self, Self::Replaced)
    }

    /// Whether the credentials do not allow the request.
    pub(crate) fn is_denied(&self) -> bool {
        match self {
            Self::Role { cause, .. } => cause.is_denied(),
            other => other.status() == Some(403),
        }
    }

    pub(crate) fn status(&self) -> Option<u16> {
        if let Self::Refused { status, .. } = self { Some(*status) } else { None }
    }

    pub(crate) fn has_code(&self, codes: &[&str]) -> bool {
        matches!(self, Self::Refused { code, .. } if codes.contains(&code.as_str()))
    }

    /// Whether the same request may succeed later.
    pub(crate) fn is_transient(&self) -> bool {
        matches!(self, Self::Unreachable { .. })
            || matches!(self.status(), Some(408 | 429 | 500 | 502..=599))
            || self.has_code(&[
                "ConditionalRequestConflict",
                "IncompleteBody",
                "InternalError",
                "RequestTimeout",
                "SlowDown",
                "Throttling",
            ])
    }
}
