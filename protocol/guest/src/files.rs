//! Operations on one file or folder of a guest, which [`Op::File`](crate::agent::Op::File) asks for.
//!
//! After the request, both sides send [`Message`]s. As in [`crate::agent`], these types only grow.

use std::io::{self, ErrorKind};

use serde::{Deserialize, Serialize};

use super::common::{Bytes, Failure, Location};

/// The longest body of a [`Message`].
pub const MAX_MESSAGE: usize = 64 << 10;
/// The most entries in a listing.
pub const MAX_ENTRIES: usize = 100_000;
/// The most changes that wait for a [`Message::Poll`].
pub const MAX_CHANGES: usize = 65_536;
/// The most labels of a file.
pub const MAX_LABELS: usize = 256;
/// The most bytes in all the keys and values of a file's labels.
pub const MAX_LABEL_BYTES: usize = 32 << 10;

/// What to do, to which path, and as whom.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Request {
    /// Its path may also start from `~`, the user's home. `.` and `..` are resolved by the text alone.
    pub location: Location,
    /// Whether permission bits are ignored, if the sandbox allows sudo. What is created is still the user's.
    pub privileged: bool,
    /// What to do.
    pub action: Action,
}

impl Request {
    /// Whether the connection lasts for as long as the host likes, mostly idle.
    pub fn is_watch(&self) -> bool {
        matches!(self.action, Action::Watch(_))
    }
}

/// An operation. [`Message::Failed`] may take the place of any answer, and ends the connection.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum Action {
    /// Answered with [`Message::Info`].
    Stat,
    /// Answered with a [`Message::Info`] for each entry down to this depth, and [`Message::End`].
    List(u32),
    /// Creates a folder and its parents. Answered with [`Message::Info`].
    CreateDir,
    /// Moves to this path. Answered with [`Message::Info`].
    Rename(Bytes),
    /// Removes a whole tree. Answered with [`Message::End`].
    Remove,
    /// Answered with [`Message::Info`], any number of [`Message::Data`], and [`Message::End`].
    Read,
    /// Writes a file that has these labels. Without waiting, the host sends any number of [`Message::Data`]
    /// and [`Message::End`], which is answered with [`Message::Info`].
    Write(Vec<(String, String)>),
    /// Answered with [`Message::End`] once the folder is watched. The host then sends [`Message::Poll`]s.
    Watch(Watch),
}

/// How to watch a folder.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Watch {
    /// Whether the folders inside it are watched too, including later ones.
    pub recursive: bool,
    /// Whether each change describes its file, if that still exists.
    pub with_info: bool,
    /// Whether volumes and S3 mounts may be watched, where only the guest's own changes are seen.
    pub allow_remote: bool,
}

/// What either side sends after the request.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum Message {
    /// The agent did not get as far as the request. These are the bytes of [`crate::agent::Reply::Failed`].
    Refused(Failure),
    /// The operation failed.
    Failed(Fault),
    /// Describes a file.
    Info(Box<Info>),
    /// This many bytes of a file follow, unframed: at most `thawbox_protocol::message::CHUNK`.
    Data(u32),
    /// That was all.
    End,
    /// Answered with a [`Message::Change`] for everything that has happened, and [`Message::End`].
    Poll {
        /// Whether to put the answer off until there is a change, or another poll.
        wait: bool,
    },
    /// Something has happened in a watched folder.
    Change {
        /// The path, from that folder.
        name: Bytes,
        /// What has happened to it.
        kind: ChangeKind,
        /// What is there now.
        info: Option<Box<Info>>,
    },
}

/// What is at a path.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Info {
    /// Absolute, without `.` and `..`.
    pub path: Bytes,
    /// For a link, that of its target.
    pub kind: Kind,
    /// Its length.
    pub size: u64,
    /// The permission bits; for a link, those of its target.
    pub mode: u32,
    /// The owner's name, or else id.
    pub owner: String,
    /// The group's name, or else id.
    pub group: String,
    /// The seconds since the Unix epoch, and the nanoseconds after those.
    pub modified: (i64, u32),
    /// Where it leads, if it is a link.
    pub link_target: Option<Bytes>,
    /// The extended attributes `user.e2b.KEY`, by key.
    pub labels: Vec<(String, String)>,
}

/// The kinds of thing that a path can lead to.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Kind {
    /// A regular file.
    File,
    /// A folder.
    Folder,
    /// A symbolic link that leads nowhere.
    Link,
    /// A device, a FIFO or a socket.
    Other,
}

/// What can happen to a path.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum ChangeKind {
    /// It was created, or something was moved there.
    Create,
    /// Its content changed.
    Write,
    /// It was removed.
    Remove,
    /// It was moved away.
    Rename,
    /// Its mode, owner, times or extended attributes changed.
    Chmod,
}

/// An [`io::Error`] on the wire.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Fault {
    /// An index into `KINDS`.
    kind: u8,
    /// The action, its path and the cause, for a person.
    pub message: String,
}

const KINDS: [ErrorKind; 19] = [
    ErrorKind::Other,
    ErrorKind::NotFound,
    ErrorKind::PermissionDenied,
    ErrorKind::AlreadyExists,
    ErrorKind::InvalidInput,
    ErrorKind::NotADirectory,
    ErrorKind::IsADirectory,
    ErrorKind::DirectoryNotEmpty,
    ErrorKind::ReadOnlyFilesystem,
    ErrorKind::StorageFull,
    ErrorKind::QuotaExceeded,
    ErrorKind::FileTooLarge,
    ErrorKind::ResourceBusy,
    ErrorKind::ExecutableFileBusy,
    ErrorKind::CrossesDevices,
    ErrorKind::TooManyLinks,
    ErrorKind::InvalidFilename,
    ErrorKind::Unsupported,
    ErrorKind::OutOfMemory,
];

impl Fault {
    /// The error's kind, if it is one that files can have.
    pub fn kind(&self) -> ErrorKind {
        KINDS.get(usize::from(self.kind)).copied().unwrap_or(ErrorKind::Other)
    }
}

impl From<io::Error> for Fault {
    fn from(error: io::Error) -> Self {
        let kind = KINDS.iter().position(|kind| *kind == error.kind()).unwrap_or_default() as u8;
        // A path that is too long must not make its error too long to send.
        Self { kind, message: error.to_string().chars().take(MAX_MESSAGE / 8).collect() }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::agent::{FailureKind, Reply};
    use thawbox_protocol::message::encode;

    #[test]
    fn an_agent_that_knows_no_files_is_understood() {
        let failure = Failure { kind: FailureKind::Unsupported, message: "unknown request".into() };
        assert_eq!(
            encode(&Reply::Failed(failure.clone())).unwrap(),
            encode(&Message::Refused(failure)).unwrap()
        );
    }

    #[test]
    fn unknown_kinds_of_error_become_other() {
        assert_eq!(Fault::from(io::Error::from(ErrorKind::StorageFull)).kind(), ErrorKind::StorageFull);
        assert_eq!(Fault::from(io::Error::from(ErrorKind::BrokenPipe)).kind(), ErrorKind::Other);
        assert_eq!(Fault { kind: 200, message: String::new() }.kind(), ErrorKind::Other);
    }
}
