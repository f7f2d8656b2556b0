//! The commands to a running monitor, and its answers.

use std::ops::Range;
use std::time::Duration;

use serde::{Deserialize, Serialize};
use serde_bytes::ByteBuf;

use super::{MemoryBackend, PageSets};
use crate::monitor::jail::Missing;

/// A command to a running monitor.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub enum Command {
    /// Stops the guest and its devices until [`Command::Resume`]. It has no answer.
    Pause,
    /// Lets the guest run, if it is paused. It has no answer.
    Resume,
    /// Pauses the machine, and sends how it differs from its last committed save, or else from how it started:
    /// [`Answer::Pages`] and [`Answer::Zeros`] in rising order for each space, and then [`Answer::Done`].
    /// Among them comes [`Answer::State`], as soon as all that is left to send has been copied.
    Save {
        /// Whether the guest runs again from then on.
        resumes: bool,
        /// The most pages that are copied. What does not fit is sent while the guest is paused.
        buffer_pages: u64,
        /// Without it, only the disk is sent.
        with_memory: bool,
    },
    /// Says that the last save was stored, and is the parent of the next. It has no answer.
    CommitSave {
        /// As in that save.
        with_memory: bool,
    },
    /// Answered with [`Answer::Counters`]. A guest that is running is paused for a moment.
    Counters,
    /// Answered with [`Answer::WorkingSet`].
    WorkingSet,
    /// Moves a paused machine's clock on, so that its timers fire. It has no answer.
    SkipTime(Duration),
    /// Answered with [`Answer::Usage`], whether or not the machine is paused.
    Usage,
    /// Pauses the machine unless it is paused, and is then answered as [`Command::Usage`] is.
    Halt,
    /// Has a [filler](super::Job::Fill) try to share the bases of these blocks. Answered with [`Answer::Done`].
    Fill(Vec<u64>),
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
    /// The state of the vCPUs and devices.
    State(ByteBuf),
    /// What the guest has cost so far.
    Counters(Counters),
    /// The pages that the guest has touched since it was restored.
    WorkingSet(PageSets),
    /// What the sandbox has taken of the host.
    Usage(Usage),
}

/// What a monitor has taken of the host since it started. None of it is reported by the guest.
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
    /// Those of them that are in its own file.
    pub own_disk: u64,
    /// Bytes that the guest has read from its disk, and written to it.
    pub disk_io: [u64; 2],
    /// The same for its volumes.
    pub volume_io: [u64; 2],
    /// What each volume holds whose quota has been measured, by name.
    pub quotas: Vec<(String, u64)>,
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
