//! The hook through which a guest's requests reach the audit log.

use serde::Serialize;
use thawbox_guest_protocol::s3::{Op, Request};

/// The most characters of the guest's own text in one field.
const MAX_TEXT: usize = 1024;

/// Called before and after each request.
pub trait AuditHook: Send + Sync {
    /// Called before a request is carried out. Returns an id for [`Self::finish`], or `None` to refuse it with EIO.
    fn begin(&self, access: Access) -> Option<u64>;

    /// Called when the request has ended, before the guest gets its reply.
    fn finish(&self, audit_id: u64, error: Option<String>);
}

/// A guest's request, as the audit log records it. Its text is not trusted.
#[derive(Debug, Serialize)]
pub struct Access {
    /// `stat`, `list`, `read`, `write`, `attributes`, `mkdir`, `delete` or `rename`.
    pub op: &'static str,
    /// The mount's bucket, unless the guest named an unknown mount.
    pub bucket: Option<String>,
    /// The object's key, which includes the mount's prefix.
    pub key: String,
    /// The new key, for a rename.
    pub to: Option<String>,
    /// Where a read starts.
    pub offset: Option<u64>,
    /// The length of a read or a write.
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
