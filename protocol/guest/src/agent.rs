//! What the host and the guest agent say to each other.
//!
//! Each operation has a connection of its own, which starts with one [`Request`]. Saved snapshots hold
//! running agents, so these types only grow: add variants at the end of an enum, and change nothing else.

use std::time::Duration;

use serde::{Deserialize, Serialize};

pub use super::common::{Bytes, Failure, FailureKind, Location};

/// The version of this protocol.
pub const VERSION: u16 = 1;
/// The vsock port on which the agent listens.
pub const PORT: u32 = 1024;
/// The vsock port to which a freshly booted agent connects once, to say that it is listening.
pub const READY_PORT: u32 = 1025;
/// On this vsock port the host sends the sandbox's variables, as a JSON object.
pub const VARIABLES_PORT: u32 = 1028;
/// On this one it sends the destinations that it has lately blocked, as a JSON list.
pub const BLOCKED_PORT: u32 = 1029;
/// With this variable in [`Exec::env`], a timeout kills only the command's first process. The command does not
/// get the variable. An agent that does not know it passes it on, and kills the whole tree.
pub const SPARE_DESCENDANTS: &str = "THAWBOX_SPARE_DESCENDANTS";
/// Run as a command, this is the agent's tool for the steps of a build.
pub const BUILD_TOOL: &str = "/proc/1/exe";
/// The folder on the disk where that tool keeps what a step has mounted, until the step ends.
pub const BUILD_STAGING: &str = "/.thawbox-build";

/// The first message on a connection.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Request {
    /// The sender's [`VERSION`]. It comes first, so that it can be checked before the rest is decoded.
    pub version: u16,
    /// Applied before `op`, unless the one with this id was applied already. The host sends it with every
    /// request, which saves a round trip at start-up.
    pub init: Option<GuestInit>,
    /// What to do.
    pub op: Op,
}

/// What a restored guest needs to be a sandbox of its own. Applying it also thaws frozen commands.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct GuestInit {
    /// Random, and different for each start.
    pub id: u64,
    /// The time since the Unix epoch.
    pub time: Duration,
    /// Reseeds the kernel's random number generator.
    pub entropy: [u8; 32],
    /// The guest's hostname.
    pub hostname: String,
    /// Whether commands may gain privileges through setuid programs such as sudo.
    pub sudo: bool,
    /// The volumes to mount, outer ones first. Any others that the guest has mounted are removed.
    pub mounts: Vec<Mount>,
    /// Who appears to own the files in volumes, as [`Exec::user`].
    pub owner: Option<String>,
    /// The S3 prefixes to mount. Any others that the guest has mounted are removed.
    pub s3_mounts: Vec<S3Mount>,
}

/// An operation. Any of them may be answered with [`Reply::Failed`].
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum Op {
    /// Answered with [`Reply::Done`].
    Ping,
    /// Starts a command and answers [`Reply::Started`]. Unless it is detached, the connection is then
    /// attached to it from its first byte, as for [`Op::Attach`].
    Exec(Exec),
    /// Answers [`Reply::Started`], streams output, and ends with [`Reply::Exited`]. The host may send [`Input`].
    Attach {
        /// The command.
        pid: u32,
        /// The offset in stdout from which to read.
        stdout: u64,
        /// The offset in stderr from which to read.
        stderr: u64,
    },
    /// Answered with [`Reply::Processes`].
    List,
    /// Sends a signal, and answers [`Reply::Done`].
    Signal {
        /// The command.
        pid: u32,
        /// A Linux signal number.
        signal: u8,
        /// Which of the command's processes get it. SIGKILL always reaches the whole tree.
        scope: Scope,
    },
    /// Resizes a command's terminal, and answers [`Reply::Done`].
    Resize {
        /// The command.
        pid: u32,
        /// The new size.
        size: TerminalSize,
    },
    /// Answers [`Reply::Done`] once the user is known, receives a file tree in the format of the `transfer`
    /// crate, and answers [`Reply::Done`] again when it is in place.
    Upload(Location),
    /// Answers [`Reply::Done`] once the user is known, then sends a file tree in that format.
    Download(Location),
    /// Stops all commands until [`Op::Thaw`] or a [`GuestInit`], so that none runs in a clone before it is initialised.
    /// Answered with [`Reply::Done`].
    Freeze,
    /// Undoes [`Op::Freeze`], and answers [`Reply::Done`].
    Thaw,
    /// Prepares to be saved as a base snapshot: forgets finished commands, writes dirty data to the disk, and readies
    /// whatever the next command needs. Answered with [`Reply::Done`].
    PrepareSnapshot,
    /// Answers [`Reply::Done`], and starts a program whose stdin and stdout are the rest of this connection. Only the
    /// emulated host's init serves it; an agent answers [`FailureKind::Unsupported`].
    Splice {
        /// The program's absolute path.
        program: Bytes,
    },
    /// Answers [`Reply::Done`], and then sends the [`Change`]s of the copy-on-write mount of this volume.
    Changes(String),
    /// Uploads all unsent writes to S3 mounts, and answers [`Reply::Done`]. A failure lists the files.
    Flush,
    /// As [`Op::ConnectFramed`], without frames. Only the agents in older snapshots serve it.
    Connect(u16),
    /// Adds this certificate, in PEM, to [`crate::network::BUNDLE`], and answers [`Reply::Done`].
    InstallCa(String),
    /// As [`Op::Attach`], but only up to the offset `limit`. It does not hold the command back from there on,
    /// and the rest of each stream counts as dropped when the command ends.
    Observe {
        /// The command.
        pid: u32,
        /// In stdout and in stderr, from where to read.
        offsets: [u64; 2],
        /// Where to stop.
        limit: u64,
    },
    /// Does something to one file or folder. The rest of the connection is as [`crate::files`] says.
    File(crate::files::Request),
    /// Connects to this port on the guest's loopback, and answers [`Reply::Done`]. The rest of the connection leads
    /// there, in the frames of [`crate::network`], and the host sends none of it before the answer.
    ConnectFramed(u16),
    /// For a command that has ended: answers [`Reply::Done`] if what was written to S3 mounts while it ran is
    /// stored. Otherwise it fails with [`FailureKind::Other`] and a warning for the command's user.
    /// For an id that no command has, it reports only the conflicts that have not been reported yet.
    CheckWrites(u32),
    /// Writes all dirty data to the disk, and answers [`Reply::Done`].
    Sync,
    /// Answered with [`Reply::Time`].
    ReadClock,
    /// Adds this many microseconds to the wall clock, gradually if they are few, and answers [`Reply::Done`].
    AdjustClock(i64),
    /// As `Exec`, where `argv` has only the arguments for the image's ENTRYPOINT. The supervisor makes an `Exec` of it.
    ExecEntrypoint(Exec),
    /// As [`Op::Attach`] from the start, but it ends with [`Reply::Done`] once the output so far has been sent.
    Replay(u32),
}

/// A command to start.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Exec {
    /// The program, looked up in the command's `PATH`, and its arguments.
    pub argv: Vec<Bytes>,
    /// Variables set over the defaults (`PATH`, `HOME`, `USER` and so on). Later entries win.
    pub env: Vec<(Bytes, Bytes)>,
    /// The working folder. The default is the user's home, which is also what a relative one starts from.
    pub dir: Option<Bytes>,
    /// `NAME`, `UID`, or either followed by `:GROUP` or `:GID`. The default is `user` where the image has that
    /// account, and otherwise root.
    pub user: Option<String>,
    /// Whether stdin is fed by [`Input`]. If not, it is `/dev/null`, or a terminal on which nobody types.
    pub stdin: bool,
    /// Runs the command on a terminal of this size. All of its output then counts as stdout.
    pub terminal: Option<TerminalSize>,
    /// Kills the command's whole tree if the command is still running after this long.
    pub timeout: Option<Duration>,
    /// How the command relates to the connection that starts it.
    pub attach: AttachMode,
}

/// How a command relates to the connection that starts it.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub enum AttachMode {
    /// The connection reads its output. If the connection ends first, the command carries on.
    #[default]
    Attached,
    /// The connection ends after [`Reply::Started`].
    Detached,
    /// As `Attached`, but if the connection ends first, the command's whole tree is killed.
    Owned,
}

/// A terminal's size in characters.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct TerminalSize {
    /// Its height.
    pub rows: u16,
    /// Its width.
    pub columns: u16,
}

/// The processes that a signal reaches.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Scope {
    /// The command's process group, as with Ctrl-C at a terminal.
    Group,
    /// Every process that descends from the command, in whatever session.
    Tree,
}

/// What the host sends on an attached connection. Signals use their own, so that unread input cannot delay them.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum Input {
    /// Bytes for the command's stdin. They are discarded if it is closed.
    Stdin(Bytes),
    /// The end of stdin. On a terminal, its end-of-file character.
    CloseStdin,
}

/// What the agent sends.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum Reply {
    /// The operation failed, and the connection ends.
    Failed(Failure),
    /// The operation succeeded.
    Done,
    /// The command exists.
    Started {
        /// The id of its first process in the guest, which also names the command.
        pid: u32,
        /// Whether it runs on a terminal.
        terminal: bool,
    },
    /// The next bytes of one of the command's streams.
    Output(Stream, Bytes),
    /// This many bytes of the stream were dropped at this point, because nobody was attached.
    Dropped(Stream, u64),
    /// The command has ended, and everything that it wrote has been sent.
    Exited(Exit),
    /// Running and recently finished commands, oldest first.
    Processes(Vec<ProcessInfo>),
    /// The guest's wall clock, since the Unix epoch.
    Time(Duration),
}

/// One of a command's output streams.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Stream {
    /// Standard output, or everything written to the terminal.
    Stdout,
    /// Standard error.
    Stderr,
}

/// How a command ended.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Exit {
    /// The status of its first process.
    pub status: Status,
    /// Whether it was killed because its timeout passed.
    pub timed_out: bool,
    /// How many of its processes the guest's kernel killed for lack of memory.
    pub oom_kills: u32,
}

/// A process's wait status.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Status {
    /// It exited with this code.
    Code(u8),
    /// This signal killed it.
    Signal(u8),
}

/// A command that the agent knows.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct ProcessInfo {
    /// Its id.
    pub pid: u32,
    /// Its arguments, cut short if they are long.
    pub argv: Vec<Bytes>,
    /// The name of the user who runs it, or the uid if it has none.
    pub user: String,
    /// How long ago it started.
    pub age: Duration,
    /// How it ended and how long ago, unless it is still running.
    pub ended: Option<(Exit, Duration)>,
}

/// A volume, and where it appears in the guest.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Mount {
    /// The volume's name in the root of the virtio-fs device.
    pub volume: String,
    /// For a single file, its name in the volume.
    pub file: Option<Bytes>,
    /// An absolute path.
    pub target: Bytes,
    /// What happens to writes.
    pub mode: MountMode,
}

/// An S3 prefix, and where it appears in the guest.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct S3Mount {
    /// What [`crate::s3::Request`] calls it.
    pub name: String,
    /// An absolute path.
    pub target: Bytes,
    /// Whether the host takes writes.
    pub writable: bool,
}

/// What happens to writes under a mount. The host enforces it too.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum MountMode {
    /// They reach the host.
    Writable,
    /// They fail.
    ReadOnly,
    /// They land on the guest's disk.
    CopyOnWrite,
}

/// How a copy-on-write mount may differ from its volume. Paths are relative to the volume, and each folder
/// comes before what it holds. What is not mentioned is as in the volume.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum Change {
    /// Whatever the volume has at this path is gone, except for what later changes put back.
    Cleared(Bytes),
    /// A regular file is at this path, in the place of whatever was. `size` bytes follow this message, unframed.
    File {
        /// Where it is.
        path: Bytes,
        /// Whether its owner may run it.
        executable: bool,
        /// Its length.
        size: u64,
    },
    /// A symbolic link is at this path, in the place of whatever was.
    Link {
        /// Where it is.
        path: Bytes,
        /// What it points to.
        target: Bytes,
    },
    /// The agent gave up, for this reason.
    Failed(String),
    /// That was all.
    End,
    /// The only change that an agent sends if it records originals. [`crate::volumes::Report`] says what follows.
    Listing,
}
