//! S3 for sandboxes: a blocking client, and the [`Gateway`] that serves a guest's mounts with it.
//!
//! Credentials stay in this crate. No error and no reply holds any.

mod bucket;
mod credentials;
mod error;
#[cfg(any(test, fuzzing))]
pub mod fuzz;
mod gateway;
mod listing;
mod policy;
mod service;
mod session;
mod upload;

use bucket::Object;
pub use bucket::{Bucket, Expect};
pub use credentials::{check_credentials, secret_values};
pub use error::Error;
pub use gateway::{Access, Gateway, Grant, Witness};
pub use policy::{SNAPSHOT_FOLDER, Scope};
pub use service::{Endpoint, Service};
pub use session::Role;
use thawbox_protocol::lock;
