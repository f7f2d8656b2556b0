//! S3 for sandboxes: a blocking client, and the [`Gateway`] that serves a guest's mounts with it.
//!
//! Credentials stay in this crate. No error and no reply holds any.

mod bucket;
mod conditions;
mod credentials;
mod endpoint;
mod error;
#[cfg(any(test, fuzzing))]
pub mod fuzz;
mod gateway;
mod listing;
mod orphans;
mod policy;
mod response;
mod service;
mod session;
mod upload;

pub use bucket::{Bucket, Object, Precondition};
pub use credentials::{CredentialSource, inherited_variables};
pub use endpoint::{Endpoint, Endpoints, is_region, region_in_env, s3_endpoint_in_env, sts_endpoint_in_env};
pub use error::{Error, Refusal};
pub use gateway::{Access, AuditHook, Gateway, Grant};
pub use policy::{SNAPSHOT_FOLDER, Scope};
pub use service::{Service, StoreSettings};
pub use session::Role;
use thawbox_protocol::lock;
pub use upload::Uploader;
