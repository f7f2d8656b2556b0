//! What a monitor is started to do.

use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;
use std::path::Path;

use serde::{Deserialize, Serialize};
use serde_bytes::ByteBuf;

use crate::monitor::jail::Confinement;

/// What a monitor process is for. Unless it says otherwise, it answers [`Done`](super::Answer::Done) and exits.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub enum Job {
    /// Tries KVM and the jail, answers [`Answer::Host`](super::Answer::Host) and exits.
    Probe,
    /// Boots a kernel, and answers [`Answer::Started`](super::Answer::Started).
    Boot(Boot),
    /// Restores a snapshot, and answers [`Answer::Started`](super::Answer::Started).
    Restore(Restore),
    /// Checks that this host can run a snapshot, and puts the pages that its clones share in shared memory.
    Stage(Restore),
    /// Removes what was staged for the snapshot with this manifest.
    Unstage(ByteBuf),
    /// Checks that this host can run the snapshot with this manifest.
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
    pub confinement: Confinement,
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
    pub confinement: Confinement,
}

/// Where a layer of a snapshot's memory is.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub enum MemoryLayer {
    /// In a file whose name is its digest.
    File(HostPath),
    /// With the supervisor, which knows it by this digest. See [`LAYER_PORT`](super::LAYER_PORT).
    Remote([u8; 32]),
}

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
    /// Through userfaultfd: pages away from the working set are read and verified when they are touched.
    Uffd,
    /// From a private mapping of a file into which all pages have been staged.
    File,
}

/// What to load before a restored guest runs.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub enum Preload {
    /// The recorded working set that best suits this start.
    For {
        /// The name of the first program that will run. It is empty if that is not known.
        program: String,
        /// Whether the guest first mounts a volume or an S3 prefix, or installs a CA certificate.
        with_mounts: bool,
    },
    /// Nothing, so that [`WorkingSet`](super::Command::WorkingSet) can tell what the guest touches.
    Record,
    /// As `For` this program without mounts, but with no huge pages, so that it can tell what else the guest writes.
    Review(String),
}
