//! What the guest's file servers ask of the supervisor's S3 gateway.
//!
//! A connection carries one [`Request`] and its [`Reply`] at a time. Paths are relative to the mount, and the
//! mount itself is the empty path. As with [`crate::agent`], these types only grow.

use std::time::Duration;

use serde::{Deserialize, Serialize};

/// The host's vsock port.
pub const PORT: u32 = 1026;
/// The most that one [`Op::Read`] may ask for.
pub const MAX_READ: u32 = 4 << 20;
/// The most bytes in a file's name.
pub const MAX_NAME: usize = 255;
/// Names that begin with this belong to thawbox. A guest can neither see nor create them.
pub const RESERVED: &str = ".thawbox-";

/// What the guest sends.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Request {
    /// The name of an [`crate::agent::S3Mount`].
    pub mount: String,
    /// What the operation is about.
    pub path: String,
    /// What to do.
    pub op: Op,
}

/// An operation. Any of them may be answered with [`Reply::Failed`].
#[derive(Clone, Debug, Serialize, Deserialize)]
pub enum Op {
    /// Answered with [`Reply::Found`], from a recent listing if there is one.
    Find,
    /// As `Find`, for a file, but asks the store in any case.
    Refresh,
    /// Answered with [`Reply::Page`].
    List {
        /// Empty, or what the last page gave as `next`.
        after: String,
    },
    /// Answered with [`Reply::Done`], followed by exactly `length` bytes, unframed.
    Read {
        /// If the file no longer has this version, the failure is ESTALE.
        version: String,
        /// Where to begin.
        offset: u64,
        /// It must not reach past the end.
        length: u32,
    },
    /// Followed by `size` bytes, unframed, and answered with [`Reply::Stored`].
    Write {
        /// The version that it replaces, or none for a new file. If the store has another, the failure is ESTALE.
        base: Option<String>,
        /// The file's length.
        size: u64,
        /// What to keep with it.
        attributes: Attributes,
    },
    /// Sets a file's attributes, and answers [`Reply::Done`].
    Describe {
        /// The version that they are about.
        version: String,
        /// All of them.
        attributes: Attributes,
    },
    /// Answered with [`Reply::Done`].
    MakeFolder,
    /// Removes a file, and answers [`Reply::Done`].
    Remove,
    /// Removes an empty folder, and answers [`Reply::Done`].
    RemoveFolder,
    /// Moves a file or a folder to this path, and answers [`Reply::Renamed`].
    Rename(String),
}

/// What the host sends.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub enum Reply {
    /// The operation failed. The connection can be used again.
    Failed {
        /// Linux's number for the cause.
        errno: i32,
        /// For a person, where the number does not say it all.
        reason: Option<String>,
    },
    /// The operation succeeded.
    Done,
    /// What is at the path, and how long that may be believed.
    Found(Entry, Duration),
    /// Part of a folder.
    Page {
        /// Names, and what has them.
        entries: Vec<(String, Entry)>,
        /// Where the next page begins, if there is one.
        next: Option<String>,
        /// How long this may be believed.
        validity: Duration,
    },
    /// The file's new version.
    Stored(String),
    /// The old and the new version of each file whose version the move has changed.
    Renamed(Vec<(String, String)>),
}

/// A file or a folder.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum Entry {
    /// Some key begins with its path and a slash.
    Folder,
    /// An object.
    File {
        /// Its ETag.
        version: String,
        /// Its length.
        size: u64,
        /// When it was stored, since the Unix epoch.
        stored: Duration,
        /// What is kept with it.
        attributes: Attributes,
    },
}

/// What S3 itself does not know about a file.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Attributes {
    /// Whether it may be run.
    pub executable: bool,
    /// Whether it is a symbolic link, whose target is its content.
    pub link: bool,
    /// A time of modification that was set on purpose, since the Unix epoch.
    pub modified: Option<Duration>,
}
