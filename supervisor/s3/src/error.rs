//! What can go wrong.

use std::io;
use std::path::PathBuf;
use std::time::Duration;

/// Why a request failed.
#[derive(Debug, thiserror::Error)]
pub enum Error {
    /// The address of a service is not valid.
    #[error("{0:?} is not an S3 endpoint: give http://HOST[:PORT] or https://HOST[:PORT]")]
    BadEndpoint(String),
    /// There is nothing to sign with.
    #[error(
        "S3 needs credentials: set AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY, set up the profile {0:?} in ~/.aws, \
         or give this instance, task or pod a role"
    )]
    NoCredentials(String),
    /// Their source is set up, and has failed.
    #[error("cannot get the S3 credentials: {0}")]
    Credentials(String),
    /// A file of profiles exists, but cannot be read.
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
    #[error("{host} answered {} {}: {}", refusal.status, refusal.code, refusal.message)]
    Refused {
        /// The service.
        host: String,
        /// What it said.
        refusal: Box<Refusal>,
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

/// An error that a service has answered with.
#[derive(Debug, Default)]
pub struct Refusal {
    /// The HTTP status, or the one that a late failure stands for.
    pub(crate) status: u16,
    /// Such as `AccessDenied`.
    pub(crate) code: String,
    /// The service's message, made safe to print.
    pub(crate) message: String,
    /// Where it says that the bucket is.
    pub(crate) region: Option<String>,
    pub(crate) retry_after: Option<Duration>,
}

impl Error {
    /// Whether the object does not exist.
    pub fn is_missing(&self) -> bool {
        self.status() == Some(404) && !self.has_code(&["NoSuchBucket"])
    }

    /// Whether the object is not what the request expected it to be.
    pub(crate) fn is_conflict(&self) -> bool {
        self.status() == Some(412)
            || self.has_code(&["ConditionalRequestConflict"])
            || self.is_missing()
            || matches!(self, Self::Replaced)
    }

    /// Whether the credentials do not allow the request.
    pub(crate) fn is_denied(&self) -> bool {
        match self {
            Self::Role { cause, .. } => cause.is_denied(),
            other => other.status() == Some(403),
        }
    }

    /// Whether the credentials have expired or been withdrawn.
    pub(crate) fn rejects_credentials(&self) -> bool {
        self.has_code(&[
            "ExpiredToken",
            "InvalidAccessKeyId",
            "InvalidClientTokenId",
            "InvalidToken",
            "SignatureDoesNotMatch",
        ])
    }

    pub(crate) fn refusal(&self) -> Option<&Refusal> {
        if let Self::Refused { refusal, .. } = self { Some(refusal) } else { None }
    }

    pub(crate) fn status(&self) -> Option<u16> {
        self.refusal().map(|refusal| refusal.status)
    }

    fn has_code(&self, codes: &[&str]) -> bool {
        self.refusal().is_some_and(|refusal| codes.contains(&refusal.code.as_str()))
    }

    /// Whether the same request may succeed later.
    pub(crate) fn is_transient(&self) -> bool {
        matches!(self, Self::Unreachable { cause, .. } if thawbox_http_client::is_transient(cause))
            || matches!(self.status(), Some(408 | 429 | 500 | 502..=599))
            || self.has_code(&[
                "BadDigest",
                "ConditionalRequestConflict",
                "IncompleteBody",
                "InternalError",
                "RequestTimeout",
                "SlowDown",
                "Throttling",
            ])
    }
}
