//! A snapshot whose files are open.

use std::sync::Arc;

use thawbox_protocol::guest::agent;
use thawbox_snapshot::{Layer, Manifest, PartialLayer};
use thawbox_store::{Blob, Blobs, Digest};

use crate::Error;

/// A snapshot whose files are open, so that a VM that it started can be saved even if they are removed.
#[derive(Clone)]
pub struct Snapshot {
    /// What it consists of.
    pub manifest: Manifest,
    /// The size of the layers that it added to its parent's, if it has just been saved.
    pub added_bytes: u64,
    pub(crate) image: Arc<Blob>,
    pub(crate) memory: Vec<MemoryLayer>,
    pub(crate) disk: Vec<Arc<Blob>>,
}

/// A layer of a snapshot's memory.
#[derive(Clone)]
pub enum MemoryLayer {
    /// A file, which the monitor reads.
    Whole(Arc<Blob>),
    /// It arrives as the monitor asks for it.
    Partial(Arc<PartialLayer>),
}

impl MemoryLayer {
    /// Its file, which is made in `blobs` if there is none.
    pub(crate) fn whole(&self, blobs: &Blobs) -> Result<Arc<Blob>, Error> {
        match self {
            Self::Whole(blob) => Ok(Arc::clone(blob)),
            Self::Partial(partial) => Ok(Arc::new(partial.finish(blobs)?)),
        }
    }
}

impl Snapshot {
    /// Opens the files of `manifest`, and reads through those that have been touched since they were checked.
    pub fn open(manifest: Manifest, blobs: &Blobs) -> Result<Self, Error> {
        let open = |layers: &[Digest]| -> Result<Vec<_>, Error> {
            layers.iter().map(|digest| Ok(Arc::new(Layer::open_checked(blobs, digest)?))).collect()
        };
        let image = blobs.open_for_mapping(&manifest.image).map_err(thawbox_snapshot::Error::Store)?;
        let memory = open(&manifest.memory)?.into_iter().map(MemoryLayer::Whole).collect();
        let disk = open(&manifest.disk)?;
        Self::of(manifest, Arc::new(image), memory, disk)
    }

    /// The snapshot of `manifest`, whose files the caller has opened and checked.
    pub fn of(
        manifest: Manifest,
        image: Arc<Blob>,
        memory: Vec<MemoryLayer>,
        disk: Vec<Arc<Blob>>,
    ) -> Result<Self, Error> {
        check_agent(&manifest)?;
        Ok(Self { manifest, added_bytes: 0, image, memory, disk })
    }

    /// The memory layers that have not arrived whole.
    pub(crate) fn partial_layers(&self) -> Vec<Arc<PartialLayer>> {
        let partial = |layer: &MemoryLayer| match layer {
            MemoryLayer::Whole(_) => None,
            MemoryLayer::Partial(partial) => Some(Arc::clone(partial)),
        };
        self.memory.iter().filter_map(partial).collect()
    }

    /// Has each layer read through before it is next used or built on, since one of them has proved damaged.
    pub(crate) fn break_seals(&self) {
        for layer in &self.memory {
            if let MemoryLayer::Whole(blob) = layer {
                blob.break_seal();
            }
        }
        for blob in &self.disk {
            blob.break_seal();
        }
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
