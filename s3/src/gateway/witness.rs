//! Whoever keeps the record of a guest's requests.

use serde::Serialize;
use thawbox_protocol::objects::{Op, Request};

/// The most characters of the guest's own text in one field.
const MAX_TEXT: usize = 1024;

/// Hears of each request.
pub trait Witness: Send + Sync {
    /// A request is about to be carried out, unless this returns no ticket for it.
    fn begin(&self, access: Access) -> Option<u64>;

    /// It is over, with this error if it has failed. The guest has yet to hear of that.
    fn finish(&self, ticket: u64, error: Option<String>);
}

/// A request of the guest's. Its text may hold anything.
#[derive(Debug, Serialize)]
pub struct Access {
    /// `stat`, `list`, `read`, `write`, `attributes`, `mkdir`, `delete` or `rename`.
    pub op: &'static str,
    /// Of its mount. There is none if the mount is unknown.
    pub bucket: Option<String>,
    /// With the mount's prefix.
    pub key: String,
    /// Of a rename.
    pub to: Option<String>,
    /// Of a read.
    pub offset: Option<u64>,
    /// Of a read or a write.
    pub bytes: Option<u64>,
    /// Why it failed.
    pub error: Option<String>,
}

impl Access {
    pub(super) fn of(Request { path, op, .. }: &Request, scope: Option<&crate::Scope>) -> Self {
        let key = |path: &str| {
            scope
                .map_or("", |scope| &scope.prefix)
                .chars()
                .chain(path.chars().take(MAX_TEXT))
                .collect::<String>()
        };
        let (op, to, offset, bytes) = match op {
            Op::Find | Op::Refresh => ("stat", None, None, None),
            Op::List { .. } => ("list", None, None, None),
            Op::Read { offset, length, .. } => ("read", None, Some(*offset), Some((*length).into())),
            Op::Write { size, .. } => ("write", None, None, Some(*size)),
            Op::Describe { .. } => ("attributes", None, None, None),
            Op::MakeFolder => ("mkdir", None, None, None),
            Op::Remove | Op::RemoveFolder => ("delete", None, None, None),
            Op::Rename(to) => ("rename", Some(key(to)), None, None),
        };
        let bucket = scope.map(|scope| scope.bucket.clone());
        Self { op, bucket, key: key(path), to, offset, bytes, error: None }
    }
}
