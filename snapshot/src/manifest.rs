//! The small file that ties a snapshot together.

use std::fmt::Display;

use serde::{Deserialize, Serialize};
use thawbox_store::Digest;

use crate::envelope::Envelope;
use crate::{Error, PAGE, Pages, VmSize};

const ENVELOPE: Envelope = Envelope { name: "snapshot", magic: *b"THAWSNAP", version: 1 };

/// A saved VM.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Manifest {
    /// Its size.
    pub size: VmSize,
    /// Its read-only image.
    pub image: Digest,
    /// The layers of its memory, oldest first.
    pub memory: Vec<Digest>,
    /// The layers of its disk, oldest first.
    pub disk: Vec<Digest>,
    /// The state of its vCPUs and devices, which only the monitor reads. It is empty if only the disk was saved.
    #[serde(with = "serde_bytes")]
    pub vm_state: Vec<u8>,
    /// The version of the protocol that its guest agent speaks.
    pub agent_version: u16,
    /// What a start is expected to touch. The first is the general one.
    pub working_sets: Vec<WorkingSet>,
}

/// The pages that a restored guest touched on its way to running one program.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct WorkingSet {
    /// The starts that it suits.
    pub workload: Workload,
    /// Memory that the guest only read, which clones share.
    pub read: Pages,
    /// Memory that it changed, of which each clone needs a copy.
    pub written: Pages,
    /// Pages of the image.
    pub image: Pages,
}

/// What a guest does first after a restore.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(from = "String", into = "String")]
pub struct Workload {
    /// The name of the program that it runs. In a [`WorkingSet`] it is a prefix, and empty for the general set.
    pub program: String,
    /// Whether it first mounts a volume or an S3 prefix, or installs a CA certificate.
    pub with_mounts: bool,
}

/// A [`Workload`] is stored as its program, with this in front if it has mounts.
const WITH_MOUNTS: &str = "/";

impl From<String> for Workload {
    fn from(stored: String) -> Self {
        match stored.strip_prefix(WITH_MOUNTS) {
            Some(program) => Self { program: program.into(), with_mounts: true },
            None => Self { program: stored, with_mounts: false },
        }
    }
}

impl From<Workload> for String {
    fn from(Workload { program, with_mounts }: Workload) -> Self {
        if with_mounts { format!("{WITH_MOUNTS}{program}") } else { program }
    }
}

impl Manifest {
    /// The stored form.
    pub fn encode(&self) -> Vec<u8> {
        ENVELOPE.wrap(self)
    }

    /// Checks and reads the stored form, which errors call `what`.
    pub fn decode(bytes: &[u8], what: &dyn Display) -> Result<Self, Error> {
        let manifest: Self = ENVELOPE.unwrap(bytes, what)?;
        let pages = manifest.size.memory / PAGE as u64;
        if manifest.working_sets.iter().any(|set| set.read.end().max(set.written.end()) > pages) {
            return Err(Error::damaged(what, "its working set lies outside its memory"));
        }
        Ok(manifest)
    }

    /// The working set that best suits a start with this workload.
    pub fn working_set_for(&self, wanted: &Workload) -> Option<&WorkingSet> {
        let suits = |recorded: &Workload| {
            wanted.program.starts_with(&recorded.program) && (wanted.with_mounts || !recorded.with_mounts)
        };
        let suitable = self.working_sets.iter().filter(|set| suits(&set.workload));
        suitable.max_by_key(|set| (set.workload.with_mounts, set.workload.program.len()))
    }

    /// Whether it has only a disk, so that a start from it is a boot.
    pub fn is_disk_only(&self) -> bool {
        self.vm_state.is_empty()
    }

    /// A VM of `size` that has never run, and so has an empty disk.
    pub fn of_image(size: VmSize, image: Digest, agent_version: u16) -> Self {
        let (memory, disk, vm_state, working_sets) = Default::default();
        Self { size, image, memory, disk, vm_state, agent_version, working_sets }
    }

    /// The image and every layer.
    pub fn files(&self) -> impl Iterator<Item = &Digest> {
        [&self.image].into_iter().chain(&self.memory).chain(&self.disk)
    }
}
