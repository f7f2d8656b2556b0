//! What the servers of a cluster share. Kubernetes records who owns what, and S3 holds the bytes.
//!
//! | Module | Job |
//! |---|---|
//! | `objects`, `collection` | the custom resources, and each server's copy of them |
//! | `membership` | which servers are alive, and until when this one's guests may act |
//! | `seats`, `placement` | the tenants' ceilings; which server gets a sandbox |
//! | `key`, `cipher`, `tls` | all that is derived from the cluster's key |
//! | `store`, `files`, `audit` | encrypted objects in S3: layers, records and audit logs |
//! | `collector` | which of those objects can be deleted |

mod audit;
mod cipher;
mod collection;
mod collector;
mod files;
mod key;
mod membership;
pub mod objects;
pub mod placement;
mod seats;
mod store;
pub mod tls;

pub use audit::{AuditArchive, AuditSegments};
pub use collection::{Change, Collection, Kubernetes, Stored};
pub use collector::Collector;
pub use files::{Files, Pins, Uploaded};
pub use key::MasterKey;
pub use membership::Membership;
pub use seats::{Seat, Seats};
pub use store::EncryptedStore;

/// The target of this crate's events, which are lines of the server's own log.
const LOG: &str = "thawbox_server";

/// Why the cluster cannot do something.
#[derive(Debug, thiserror::Error)]
pub enum Error {
    /// The API server has refused, or cannot be reached.
    #[error("cannot {action} {resource} in Kubernetes: {cause}")]
    Kubernetes {
        /// The verb, as in RBAC.
        action: &'static str,
        /// The plural of the object's kind.
        resource: &'static str,
        /// What has gone wrong.
        cause: String,
    },
    /// S3 has refused, or cannot be reached.
    #[error("cannot use the cluster's store: {0}")]
    Store(#[from] thawbox_s3::Error),
    /// An object in S3 is not what was written.
    #[error("{0} is missing from the cluster's store, or has been changed there")]
    Damaged(String),
    /// The other servers have taken over this one's sandboxes.
    #[error("this server was out of contact for too long, and the others have taken over its sandboxes")]
    Expelled,
    /// Something on this host has failed.
    #[error(transparent)]
    Host(#[from] thawbox_api::Error),
}

impl From<thawbox_store::Error> for Error {
    fn from(error: thawbox_store::Error) -> Self {
        Self::Host(error.into())
    }
}

/// Milliseconds since the Unix epoch.
fn now() -> u64 {
    std::time::SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default().as_millis() as u64
}
