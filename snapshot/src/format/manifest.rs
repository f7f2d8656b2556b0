//! The small file that ties a snapshot together.

use std::fmt::Display;

use serde::{Deserialize, Serialize};
use thawbox_store::Digest;

use super::envelope::Kind;
use crate::{Error, PAGE, Pages};

const KIND: Kind = Kind { name: "snapshot", magic: *b"THAWSNAP", version: 1 };

/// A stopped machine.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Manifest {
    /// Its size.
    pub shape: Shape,
    /// Its read-only image.
    pub image: Digest,
    /// The layers of its memory, oldest first.
    pub memory: Vec<Digest>,
    /// The layers of its disk, oldest first.
    pub disk: Vec<Digest>,
    /// The state of its vCPUs and devices, which only the monitor reads.
    #[serde(with = "serde_bytes")]
    pub machine: Vec<u8>,
    /// The version of the protocol that its guest agent speaks.
    pub agent_version: u16,
    /// What a start is expected to touch. The first is the general one.
    pub working_sets: Vec<WorkingSet>,
}

/// The size of a machine.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Shape {
    /// The number of vCPUs.
    pub cpus: u8,
    /// Bytes of memory.
    pub memory: u64,
    /// Bytes of writable disk.
    pub disk: u64,
}

/// The pages that a restored guest touched on its way to running one program.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct WorkingSet {
    /// How the names of the programs that it suits begin. It is empty for the general set.
    pub program: String,
    /// Memory that the guest only read, which clones share.
    pub read: Pages,
    /// Memory that it changed, of which each clone needs a copy.
    pub written: Pages,
    /// Pages of the image.
    pub image: Pages,
}

impl Manifest {
    /// The stored form.
    pub fn encode(&self) -> Vec<u8> {
        KIND.wrap(self)
    }

    /// Checks and reads the stored form, which errors call `what`.
    pub fn decode(bytes: &[u8], what: &dyn Display) -> Result<Self, Error> {
        let manifest: Self = KIND.unwrap(bytes, what)?;
        let pages = manifest.shape.memory / PAGE as u64;
        if manifest.working_sets.iter().any(|set| set.read.end().max(set.written.end()) > pages) {
            return Err(Error::damaged(what, "its working set lies outside its memory"));
        }
        Ok(manifest)
    }

    /// The working set that best suits a start that will run `program`.
    pub fn working_set_for(&self, program: &str) -> Option<&WorkingSet> {
        let suitable = self.working_sets.iter().filter(|set| program.starts_with(&set.program));
        suitable.max_by_key(|set| set.program.len())
    }

    /// The image and every layer.
    pub fn files(&self) -> impl Iterator<Item = &Digest> {
        [&self.image].into_iter().chain(&self.memory).chain(&self.disk)
    }
}
