//! Where tenants' secrets and the names of their volumes are kept: in the home folder, or in Kubernetes.

mod folder;

pub use folder::FolderRecords;
use futures_util::future::BoxFuture;
pub use thawbox_cluster::objects::RecordSpec as Record;
use tokio::sync::watch;

use crate::error::ApiError;

/// How many hexadecimal digits follow the kind and a dash in a record's name.
pub const NAME_DIGITS: usize = 32;

/// Reads come from memory.
pub trait RecordStore: Send + Sync {
    /// The name of the record for what `tenant` calls `name`.
    fn name_of(&self, kind: &str, tenant: &str, name: &str) -> String;

    fn get(&self, name: &str) -> Option<Record>;

    /// Each with its name.
    fn list(&self, kind: &str, tenant: &str) -> Vec<(String, Record)>;

    /// Stores or removes a record, unless it is no longer `old`, and says which. A change is durable when this returns,
    /// and every server that answers has it.
    fn replace<'a>(
        &'a self,
        name: &'a str,
        old: Option<&'a Record>,
        new: Option<Record>,
    ) -> BoxFuture<'a, Result<bool, ApiError>>;

    /// Tells of each change.
    fn subscribe(&self) -> watch::Receiver<()>;
}

/// The digits in a record's name.
pub fn digits_of(name: &str) -> &str {
    name.rsplit('-').next().unwrap_or_default()
}
