//! A snapshot whose files are open.

use std::sync::Arc;

use serde::{Deserialize, Serialize};
use thawbox_chain::{Chain, PartialLayer, StoredLayer};
use thawbox_guest_protocol::agent;
use thawbox_snapshot::{Layer, Manifest};
use thawbox_store::{Blob, Blobs, Digest};

use crate::Error;

/// A snapshot whose files are open, so that a VM that it started can be saved even if they are removed.
#[derive(Clone)]
pub struct Snapshot {
    /// What it consists of.
    pub manifest: Manifest,
    /// The size of the layers that it added to its parent's, if it has just been saved.
    pub added_bytes: u64,
    /// What it has grown from. For a base snapshot or a named one, that is the snapshot itself.
    pub origin: Origin,
    pub(crate) kind: SnapshotKind,
    pub(crate) image: Arc<Blob>,
    pub(crate) memory: Vec<StoredLayer>,
    pub(crate) disk: Vec<StoredLayer>,
}

/// How many of the oldest layers of a pause or a fork are those of the snapshot that its sandbox, or that
/// sandbox's ancestor, was started from. Other sandboxes share these, and the rest are its own.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Origin {
    /// Of its memory.
    pub memory: usize,
    /// Of its disk.
    pub disk: usize,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum SnapshotKind {
    /// It was made on this kind of host, and has exact working sets.
    Base,
    /// It is durable.
    Stored,
    /// Its own layers may not be.
    Fork,
}

impl Origin {
    pub(crate) fn whole(manifest: &Manifest) -> Self {
        Self { memory: manifest.memory.len(), disk: manifest.disk.len() }
    }
}

impl Snapshot {
    /// Opens the files of `manifest`, and reads through those that have been touched since they were checked.
    pub fn open(manifest: Manifest, blobs: &Blobs) -> Result<Self, Error> {
        let open = |layers: &[Digest]| -> Result<Vec<_>, Error> {
            layers
                .iter()
                .map(|digest| Ok(StoredLayer::Whole(Layer::open_checked(blobs, digest)?.into())))
                .collect()
        };
        let image = blobs.open_for_mapping(&manifest.image).map_err(thawbox_snapshot::Error::Store)?;
        let memory = open(&manifest.memory)?;
        let disk = open(&manifest.disk)?;
        Self::of(manifest, Arc::new(image), memory, disk)
    }

    /// The snapshot of `manifest`, whose files the caller has opened and checked.
    pub fn of(
        manifest: Manifest,
        image: Arc<Blob>,
        memory: Vec<StoredLayer>,
        disk: Vec<StoredLayer>,
    ) -> Result<Self, Error> {
        check_agent(&manifest)?;
        let origin = Origin::whole(&manifest);
        Ok(Self { manifest, added_bytes: 0, origin, kind: SnapshotKind::Stored, image, memory, disk })
    }

    /// Marks it as a base snapshot: one that was saved on this host, and whose manifest has its working sets.
    pub fn into_base(self) -> Self {
        Self { origin: Origin::whole(&self.manifest), kind: SnapshotKind::Base, ..self }
    }

    /// Marks it as a pause, or else as a fork, that has grown from `origin`.
    pub fn grown_from(self, origin: Origin, is_pause: bool) -> Self {
        let origin =
            Origin { memory: origin.memory.min(self.memory.len()), disk: origin.disk.min(self.disk.len()) };
        Self { origin, kind: if is_pause { SnapshotKind::Stored } else { SnapshotKind::Fork }, ..self }
    }

    /// Its read-only image.
    pub fn image(&self) -> Arc<Blob> {
        Arc::clone(&self.image)
    }

    /// The memory layers that have not arrived whole.
    pub(crate) fn partial_layers(&self) -> Vec<Arc<PartialLayer>> {
        let partial = |layer: &StoredLayer| match layer {
            StoredLayer::Whole(_) => None,
            StoredLayer::Partial(partial) => Some(Arc::clone(partial)),
        };
        self.memory.iter().filter_map(partial).collect()
    }

    /// Has each layer read through before it is next used or built on, since one of them has proved damaged.
    pub(crate) fn break_seals(&self) {
        for layer in self.memory.iter().chain(&self.disk) {
            if let StoredLayer::Whole(blob) = layer {
                blob.break_seal();
            }
        }
    }

    /// The layers of its disk, if some have yet to arrive.
    pub(crate) fn lazy_disk(&self) -> Result<Option<Chain>, Error> {
        let is_lazy = self.disk.iter().any(StoredLayer::is_partial);
        Ok(is_lazy.then(|| Chain::open(&self.disk, self.manifest.size.disk)).transpose()?)
    }
}

pub(crate) fn check_agent(manifest: &Manifest) -> Result<(), Error> {
    if manifest.agent_version > agent::VERSION {
        let found = manifest.agent_version.into();
        let known = agent::VERSION.into();
        let what = "the snapshot's agent".into();
        return Err(thawbox_snapshot::Error::Version { what, found, known }.into());
    }
    Ok(())
}
