//! What the supervisor and the monitor say to each other, over a [mux](crate::mux) on the monitor's stdio.
//!
//! The supervisor opens [`CONTROL_PORT`] first, and sends [`VERSION`] and then a [`Job`]. It opens
//! [`ACTIVITY_PORT`] second. Every other channel is a vsock connection to or from the guest, with the same port,
//! except for those that the monitor opens to [`CONSOLE_PORT`], [`FAILURE_PORT`], [`PAGE_PORT`],
//! [`DISK_HOLD_PORT`] and [`LOG_PORT`]. Dropping a vsock channel discards what the guest has no room for.

mod command;
pub mod jail;
mod job;
mod pages;

pub use command::{Answer, Command, Counters, Space, Usage};
pub use job::{
    Boot, CpuBaseline, HostPath, Job, MemoryBackend, PageSets, Restore, Storage, Tracing, VolumeSpec,
};
pub use pages::{BlockChanges, BlockPart, BlockPlan, MemoryPlan, PageRequest, PageResponse};
use serde::{Deserialize, Serialize};
use serde_bytes::ByteBuf;

/// The version of this protocol. Both ends come from one release, so they must match.
pub const VERSION: u16 = 7;
/// Ports from this one up are not vsock ports.
pub const FIRST_RESERVED_PORT: u32 = u32::MAX - 15;
/// Carries the job, then [`Command`]s, and the [`Answer`]s to both.
pub const CONTROL_PORT: u32 = FIRST_RESERVED_PORT;
/// Carries what the guest writes to its serial port. What does not fit is dropped.
pub const CONSOLE_PORT: u32 = FIRST_RESERVED_PORT + 1;
/// Carries one [`Failure`], after which the monitor exits.
pub const FAILURE_PORT: u32 = FIRST_RESERVED_PORT + 2;
/// Carries [`PageRequest`]s, and the answers to them.
pub const PAGE_PORT: u32 = FIRST_RESERVED_PORT + 3;
/// Carries [`Activity`] from the monitor. A byte of 0 to it means that none can be recorded, so that it must be
/// refused until a byte of 1.
pub const ACTIVITY_PORT: u32 = FIRST_RESERVED_PORT + 4;
/// Carries a [`DiskHold`] from the monitor whenever that changes. Any byte to it has a held request tried again.
pub const DISK_HOLD_PORT: u32 = FIRST_RESERVED_PORT + 5;
/// Carries the monitor's diagnostics, as lines of text. What does not fit is dropped.
pub const LOG_PORT: u32 = FIRST_RESERVED_PORT + 6;
/// The most bytes of a line on [`LOG_PORT`], with its newline.
pub const MAX_LOG_LINE: usize = 512;
/// The most bytes of a path in an [`Activity`]. A longer one loses its beginning.
pub const MAX_REPORTED_PATH: usize = 4096;

/// What the disk's next request waits for, if anything. The disk serves no other until that one succeeds.
pub type DiskHold = Option<DiskWait>;

/// Why a request to the disk cannot be carried out yet.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub enum DiskWait {
    /// The host refuses a write with this errno, for lack of room.
    Room(i32),
    /// The block with this page has not arrived in the disk's layers.
    Page(u64),
}

/// Something that a guest has asked of a volume.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Activity {
    /// The volume's name.
    pub volume: String,
    /// What was asked.
    pub op: FsOp,
    /// Of what, from the volume's folder.
    pub path: ByteBuf,
    /// The new name of a rename or a hard link, or the text of a symbolic link.
    pub to: Option<ByteBuf>,
    /// Why it failed, if it did.
    pub errno: Option<i32>,
}

/// What can be asked of a volume.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum FsOp {
    /// To open a file for reading.
    Read,
    /// To open it for writing, or for both.
    Write,
    /// To make a file.
    Create,
    /// To set a file's length.
    Truncate,
    /// To set its mode.
    Chmod,
    /// To move a file or a folder.
    Rename,
    /// To remove one.
    Delete,
    /// To make a folder.
    Mkdir,
    /// To give a file another name.
    Link,
    /// To make a symbolic link.
    Symlink,
}

/// Why a monitor is about to exit.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Failure {
    /// The class of failure.
    pub kind: FailureKind,
    /// The action, its object and the cause, for a person.
    pub message: String,
}

/// The classes of failure that the supervisor tells apart.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum FailureKind {
    /// None of the below.
    Other,
    /// The snapshot is damaged, or was made for another host or version.
    BadSnapshot,
    /// The guest panicked, rebooted or crashed.
    GuestStopped,
    /// The monitor has exited without sending a failure. Only the supervisor reports this.
    Vanished,
}
