//! What a monitor is started to do.

use std::ffi::OsStr;
use std::ops::Range;
use std::os::unix::ffi::OsStrExt;
use std::path::Path;

use serde::{Deserialize, Serialize};
use serde_bytes::ByteBuf;

use super::MemoryPlan;
use super::jail::Confinement;

/// What a monitor process is for. Unless it says otherwise, it answers [`Done`](super::Answer::Done) and exits.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub enum Job {
    /// Tries KVM and the jail, answers [`Answer::Host`](super::Answer::Host) and exits.
    Probe,
    /// Boots a kernel, and answers [`Answer::Started`](super::Answer::Started).
    Boot(Boot),
    /// Restores a snapshot, and answers [`Answer::Started`](super::Answer::Started).
    Restore(Restore),
    /// Answers, and then serves [`Command::Fill`](super::Command::Fill). It runs no guest, and is the only kind of
    /// process that writes to shared copies.
    Fill(MemoryPlan),
    /// Removes the shared copies whose names begin with any of these. Running guests keep their pages.
    Evict {
        /// The beginnings.
        prefixes: Vec<String>,
        /// Whether a copy stays if a guest uses it.
        spares_used: bool,
    },
    /// Checks that this host can run a VM with this saved state.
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
    /// The most that the guest learns of the CPU's features.
    pub cpu_baseline: CpuBaseline,
    /// An uncompressed ELF kernel.
    pub kernel: HostPath,
    /// Its initial file system.
    pub initramfs: HostPath,
    /// Kernel arguments, which follow those that describe the machine.
    pub arguments: String,
    /// The image and the disk.
    pub storage: Storage,
    /// How the monitor confines itself.
    pub confinement: Confinement,
}

/// The CPU features that a guest gets, and that a host must then have to open its snapshots.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub enum CpuBaseline {
    /// Those of the host.
    #[default]
    #[serde(rename = "host")]
    Host,
    /// SSE4.2, as in Nehalem and Bulldozer.
    #[serde(rename = "x86-64-v2")]
    V2,
    /// AVX2, as in Haswell and Zen.
    #[serde(rename = "x86-64-v3")]
    V3,
    /// AVX-512, as in Skylake's Xeons and Zen 4.
    #[serde(rename = "x86-64-v4")]
    V4,
}

impl CpuBaseline {
    /// Its level in the x86-64 psABI.
    pub fn level(self) -> Option<usize> {
        (self != Self::Host).then_some(self as usize + 1)
    }
}

/// A machine to start from a snapshot.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Restore {
    /// The number of vCPUs.
    pub cpus: u8,
    /// Bytes of memory.
    pub memory: u64,
    /// Bytes of disk.
    pub disk: u64,
    /// The saved state of its vCPUs and devices.
    pub vm_state: ByteBuf,
    /// Whether that may have been saved on another kind of host.
    pub checks_host: bool,
    /// Where its memory comes from.
    pub plan: MemoryPlan,
    /// The image and the disk.
    pub storage: Storage,
    /// How memory arrives. `None` is userfaultfd where it is permitted, and otherwise a file mapping.
    pub backend: Option<MemoryBackend>,
    /// What to load before the guest runs.
    pub preload: PageSets,
    /// How exactly the monitor can tell what the guest touches.
    pub tracing: Tracing,
    /// How the monitor confines itself.
    pub confinement: Confinement,
}

/// The files behind a machine's storage devices. A layer's file name is its digest.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Storage {
    /// The read-only image.
    pub image: HostPath,
    /// The disk's layers, oldest first.
    pub disk_layers: Vec<HostPath>,
    /// Whether some of those are sparse copies, which the supervisor fills as the guest reads them.
    pub is_disk_lazy: bool,
    /// A folder in which to keep the guest's writes, in a file with no name.
    pub scratch: HostPath,
    /// The host's folders that the guest may use.
    pub volumes: Vec<VolumeSpec>,
}

/// A folder of the host, and the limits on its use.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct VolumeSpec {
    /// Its name in the root of the virtio-fs device. A restored guest keeps the files that it has open in a
    /// volume of the same name.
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
    /// Through userfaultfd: a block that is not in shared memory yet is read and verified when it is touched.
    Uffd,
    /// Without it: every block is loaded before the guest runs.
    File,
}

/// The pages that a guest touches.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct PageSets {
    /// Memory that it only reads.
    pub read: Vec<Range<u64>>,
    /// Memory that it changes.
    pub written: Vec<Range<u64>>,
    /// Pages of the image.
    pub image: Vec<Range<u64>>,
}

/// How exact the answer to [`WorkingSet`](super::Command::WorkingSet) is. Each costs the guest more than the last.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Tracing {
    /// The neighbours of a page that was read can count as read too.
    Off,
    /// They do not in the image, or in these blocks of memory, which are then not mapped as huge pages.
    Blocks(Vec<Range<u64>>),
    /// There are no huge pages.
    Exact,
}
