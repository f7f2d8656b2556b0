//! What the supervisor and the monitor say to each other, over a [link](crate::link) on the monitor's stdio.
//!
//! The supervisor opens [`CONTROL_PORT`] first, and sends [`VERSION`] and then a [`Job`]. It opens
//! [`ACTIVITY_PORT`] second. Every other channel is a vsock connection to or from the guest, with the same port,
//! except for those that the monitor opens to [`CONSOLE_PORT`], [`FAILURE_PORT`] and [`SUPPLY_PORT`].
//! Dropping a vsock channel discards what the guest has no room for.

use std::ffi::OsStr;
use std::ops::Range;
use std::os::unix::ffi::OsStrExt;
use std::path::Path;
use std::time::Duration;

use serde::{Deserialize, Serialize};
use serde_bytes::ByteBuf;

use crate::jail::{Isolation, Jail, Missing};

/// The version of this protocol. Both ends come from one release, so they must match.
pub const VERSION: u16 = 3;
/// Ports from this one up are not vsock ports.
pub const FIRST_RESERVED_PORT: u32 = u32::MAX - 15;
/// Carries the job, then [`Command`]s, and the [`Answer`]s to both.
pub const CONTROL_PORT: u32 = FIRST_RESERVED_PORT;
/// Carries what the guest writes to its serial port. What does not fit is dropped.
pub const CONSOLE_PORT: u32 = FIRST_RESERVED_PORT + 1;
/// Carries one [`Failure`], after which the monitor exits.
pub const FAILURE_PORT: u32 = FIRST_RESERVED_PORT + 2;
/// Carries pairs of a supplied layer's digest and a [`Want`], each of which is answered with a [`Supply`].
pub const SUPPLY_PORT: u32 = FIRST_RESERVED_PORT + 3;
/// Carries [`Activity`] from the monitor. A byte of 0 to it means that none can be recorded, so that it must be
/// refused until a byte of 1.
pub const ACTIVITY_PORT: u32 = FIRST_RESERVED_PORT + 4;
/// The most bytes of a path in an [`Activity`]. A longer one loses its beginning.
pub const MAX_REPORTED_PATH: usize = 4096;
/// How many chunks answer [`Want::Chunks`]. The pager often needs the neighbours, and a round trip costs more.
pub const CHUNKS_AT_ONCE: u64 = 4;

/// What a monitor process is for.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub enum Job {
    /// Tries KVM and the jail, answers [`Answer::Host`] and exits.
    Probe,
    /// Boots a kernel, and answers [`Answer::Started`].
    Boot(Boot),
    /// Restores a snapshot, and answers [`Answer::Started`].
    Restore(Restore),
    /// Checks that this host can run a snapshot, and puts the pages that its clones share in shared memory.
    /// Answers [`Answer::Done`] and exits.
    Stage(Restore),
    /// Removes what was staged for the snapshot with this manifest. Answers [`Answer::Done`] and exits.
    Unstage(ByteBuf),
    /// Checks that this host can run the snapshot with this manifest. Answers [`Answer::Done`] and exits.
    Check(ByteBuf),
}

/// A path as the monitor sees it.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct HostPath(ByteBuf);

impl From<&Path> for HostPath {
    fn from(path: &Path) -> Self {
        Self(ByteBuf::from(path.as_os_str().as_bytes()))
    }
}

impl AsRef<Path> for HostPath {
    fn as_ref(&self) -> &Path {
        Path::new(OsStr::from_bytes(&self.0))
    }
}

/// A machine to start from nothing.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Boot {
    /// The number of vCPUs.
    pub cpus: u8,
    /// Bytes of memory.
    pub memory: u64,
    /// Bytes of disk.
    pub disk: u64,
    /// An uncompressed ELF kernel.
    pub kernel: HostPath,
    /// Its initial file system.
    pub initramfs: HostPath,
    /// Kernel arguments, which follow those that describe the machine.
    pub arguments: String,
    /// The image and the disk.
    pub storage: Storage,
    /// How the monitor confines itself.
    pub confinement: (Jail, Isolation),
}

/// A machine to start from a snapshot.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Restore {
    /// The snapshot's manifest, as it is stored.
    pub manifest: ByteBuf,
    /// Its memory layers, oldest first.
    pub memory_layers: Vec<MemoryLayer>,
    /// The image and the disk.
    pub storage: Storage,
    /// How memory arrives. `None` is userfaultfd where it is permitted, and otherwise a file mapping.
    pub backend: Option<MemoryBackend>,
    /// What to load before the guest runs.
    pub preload: Preload,
    /// How the monitor confines itself.
    pub confinement: (Jail, Isolation),
}

/// Where a layer of a snapshot's memory is.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub enum MemoryLayer {
    /// In a file whose name is its digest.
    File(HostPath),
    /// With the supervisor, which knows it by this digest. See [`SUPPLY_PORT`].
    Supplied([u8; 32]),
}

/// What a monitor needs of a supplied layer.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub enum Want {
    /// The envelope of its index.
    Index,
    /// [`CHUNKS_AT_ONCE`] chunks of packed pages from this one on, or as many as there are.
    Chunks(u64),
    /// Nothing yet, but these chunks are next.
    Soon(Vec<Range<u64>>),
}

/// How many unframed bytes follow this message, or why they cannot be had.
pub type Supply = Result<u64, String>;

/// The files behind a machine's storage devices. A layer's file name is its digest.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Storage {
    /// The read-only image.
    pub image: HostPath,
    /// The disk's layers, oldest first.
    pub disk_layers: Vec<HostPath>,
    /// A folder in which to keep the guest's writes, in a file with no name.
    pub scratch: HostPath,
    /// The host's folders that the guest may use.
    pub shares: Vec<Share>,
}

/// A folder of the host, and the limits on its use.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Share {
    /// Its name in the root of the virtio-fs device. A restored guest keeps the files that it has open in a
    /// share of the same name.
    pub name: String,
    /// An absolute path with no symbolic link in it.
    pub folder: HostPath,
    /// If only one file in the folder is shared, its name.
    pub file: Option<ByteBuf>,
    /// Whether the guest may change anything.
    pub writable: bool,
    /// The most bytes that it may hold.
    pub quota: Option<u64>,
    /// Relative paths that the guest can neither see nor create, with no `.` or `..` in them.
    pub hidden: Vec<HostPath>,
    /// The same kind of paths, which it can read but not change.
    pub read_only: Vec<HostPath>,
}

/// How a restored guest's memory arrives.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
#[non_exhaustive]
pub enum MemoryBackend {
    /// Through userfaultfd: pages away from the working set are read and verified when they are touched.
    Uffd,
    /// From a private mapping of a file into which all pages have been staged.
    File,
}

/// What to load before a restored guest runs.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub enum Preload {
    /// The working set that was recorded for this program, or else the general one.
    For(String),
    /// Nothing, so that [`Command::WorkingSet`] can tell what the guest touches.
    Record,
    /// As `For`, but with no huge pages, so that [`Command::WorkingSet`] can tell what else the guest writes.
    Review(String),
}

/// An order to a running monitor.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub enum Command {
    /// Stops the guest and its devices until [`Command::Resume`]. It has no answer.
    Pause,
    /// Lets the guest run. It has no answer.
    Resume,
    /// Sends how a paused machine differs from its last kept save, or else from how it started:
    /// [`Answer::Pages`] and [`Answer::Zeros`] in rising order for each space, and then [`Answer::State`].
    Save,
    /// Says that the last save was stored, and is the parent of the next. It has no answer.
    Keep,
    /// Answered by a paused machine with [`Answer::Counters`].
    Counters,
    /// Answered by a paused machine with [`Answer::WorkingSet`].
    WorkingSet,
    /// Moves a paused machine's clock on, so that its timers fire. It has no answer.
    SkipTime(Duration),
    /// Answered with [`Answer::Usage`], whether or not the machine is paused.
    Usage,
    /// Pauses the machine unless it is paused, and is then answered as [`Command::Usage`] is.
    Halt,
}

/// What the monitor sends on the control channel.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub enum Answer {
    /// The job is done.
    Done,
    /// KVM works here.
    Host {
        /// Why userfaultfd cannot be used, if it cannot.
        userfaultfd_refusal: Option<String>,
        /// The layers that a jail would lack.
        missing: Missing,
    },
    /// The guest is running.
    Started {
        /// How its memory arrives, if it was restored.
        backend: Option<MemoryBackend>,
        /// The layers that its jail needs and lacks.
        missing: Missing,
    },
    /// The new content of consecutive pages follows this message, unframed.
    Pages(Space, Range<u64>),
    /// These pages now hold only zeros.
    Zeros(Space, Range<u64>),
    /// The state of the vCPUs and devices, which ends a save.
    State(ByteBuf),
    /// What the guest has cost so far.
    Counters(Counters),
    /// The pages that the guest has touched since it was restored.
    WorkingSet {
        /// Memory that it only read.
        read: Vec<Range<u64>>,
        /// Memory that it changed.
        written: Vec<Range<u64>>,
        /// Pages of the image.
        image: Vec<Range<u64>>,
    },
    /// What the sandbox has taken of the host.
    Usage(Usage),
}

/// What a monitor has taken of the host since it started. None of it is the guest's word.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Usage {
    /// Its process id.
    pub pid: u32,
    /// Processor time, of the guest and the monitor together.
    pub cpu: Duration,
    /// Bytes of memory that it shares with nobody.
    pub memory: u64,
    /// Bytes of the disk that hold data, those from a snapshot included.
    pub disk: u64,
    /// Bytes that the guest has read from its disk, and written to it.
    pub disk_io: [u64; 2],
    /// The same for its shares.
    pub share_io: [u64; 2],
    /// What each share holds whose quota has been measured, by name.
    pub quotas: Vec<(String, u64)>,
}

/// Something that a guest has asked of a share.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Activity {
    /// The share's name.
    pub share: String,
    /// What was asked.
    pub act: Act,
    /// Of what, from the share's folder.
    pub path: ByteBuf,
    /// The new name of a rename or a hard link, or the text of a symbolic link.
    pub to: Option<ByteBuf>,
    /// Why it failed, if it did.
    pub errno: Option<i32>,
}

/// What can be asked of a share.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Act {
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

/// Something made of pages.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Space {
    /// The guest's memory.
    Memory,
    /// Its writable disk.
    Disk,
}

/// Events since the monitor started, summed over vCPUs.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Counters {
    /// Times that the guest left guest mode.
    pub exits: u64,
    /// Those of them that were page faults.
    pub page_faults: u64,
    /// Faults that were served through userfaultfd.
    pub pager_faults: u64,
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
    /// The snapshot needs [`Job::Stage`] first.
    NotStaged,
    /// The snapshot is damaged, or was made for another host or version.
    BadSnapshot,
    /// The guest panicked, rebooted or crashed.
    GuestStopped,
    /// The monitor is gone without a word. It is the supervisor that says so.
    Vanished,
}
