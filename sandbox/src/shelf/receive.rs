//! Brings a snapshot's files to this host: all of them, or enough for a start. The library must be pinned.

use std::path::PathBuf;
use std::sync::Arc;

use thawbox_machine::{MemoryLayer, Snapshot, prune_cache};
use thawbox_snapshot::{Layer, Manifest, Partial};
use thawbox_store::{Blob, Blobs, Digest, IoContext, in_parallel};

use super::{Moved, Shelf};
use crate::Error;

/// The cache's entries for the images and disk layers that starts have downloaded.
const DOWNLOADS: &str = "download";

/// What a file of a snapshot is.
#[derive(Clone, Copy)]
enum Part {
    Image,
    /// Of a memory or disk of this many bytes.
    Layer(u64),
}

impl Shelf {
    /// Makes sure that the library has every file of `manifest`.
    pub fn pull(&self, manifest: &Manifest) -> Result<Moved, Error> {
        Partial::trim(&self.partials());
        let (library, mut moved) = (self.host.library().blobs(), Moved::default());
        let memory = manifest.memory.iter().map(|digest| (digest, Part::Layer(manifest.shape.memory)));
        let disk = manifest.disk.iter().map(|digest| (digest, Part::Layer(manifest.shape.disk)));
        for (digest, part) in memory.chain(disk).chain([(&manifest.image, Part::Image)]) {
            if let Some(blob) = self.find(digest, part) {
                library.adopt(&blob)?;
                moved.skipped += 1;
            } else {
                let blob = self.download(digest, part, &library)?;
                moved.bytes += blob.file.metadata().doing("inspect", &blob.path)?.len();
                moved.files += 1;
            }
        }
        Ok(moved)
    }

    /// A snapshot that can start. Of the memory layers that this host lacks, it has only the indexes.
    pub fn open(&self, manifest: &Manifest) -> Result<Snapshot, Error> {
        // First, so that neither takes a file that is found below.
        prune_cache(&self.host.cache);
        Partial::trim(&self.partials());
        let (memory, disk) = (manifest.shape.memory, manifest.shape.disk);
        let memory = in_parallel(&manifest.memory, |digest| match self.find(digest, Part::Layer(memory)) {
            Some(blob) => Ok(MemoryLayer::Whole(Arc::new(blob))),
            None => self.partial(digest, memory).map(|layer| MemoryLayer::Partial(Arc::new(layer))),
        })?;
        let disk = manifest.disk.iter().map(|digest| self.cached(digest, Part::Layer(disk)));
        let disk = disk.collect::<Result<_, _>>()?;
        Ok(Snapshot::of(manifest.clone(), self.cached(&manifest.image, Part::Image)?, memory, disk)?)
    }

    /// A file that this host has, or else downloads into its cache.
    fn cached(&self, digest: &Digest, part: Part) -> Result<Arc<Blob>, Error> {
        let cache = &self.host.cache;
        let blob = match self.find(digest, part) {
            Some(blob) if cache.product(DOWNLOADS, digest).is_none() => return Ok(Arc::new(blob)),
            Some(blob) => blob,
            None => self.download(digest, part, &cache.blobs())?,
        };
        // Each use renews the entry, since the oldest are evicted.
        cache.set(DOWNLOADS, digest, digest)?;
        Ok(Arc::new(blob))
    }

    /// A sound copy in the library or the cache.
    fn find(&self, digest: &Digest, part: Part) -> Option<Blob> {
        [self.host.library().blobs(), self.host.cache.blobs()].iter().find_map(|blobs| match part {
            Part::Image => blobs.open_for_mapping(digest).ok(),
            Part::Layer(_) => Layer::open_checked(blobs, digest).ok(),
        })
    }

    fn download(&self, digest: &Digest, part: Part, blobs: &Blobs) -> Result<Blob, Error> {
        let Part::Layer(bytes) = part else {
            (self.host.progress)(&format!("downloading the image of {}", self.address));
            return Ok(self.object(digest).download(blobs)?);
        };
        let layer = self.partial(digest, bytes)?;
        layer.fetch_all()?;
        Ok(layer.finish(blobs)?)
    }

    fn partial(&self, digest: &Digest, bytes: u64) -> Result<Partial, Error> {
        Ok(Partial::open(&self.partials(), *digest, bytes, Box::new(self.object(digest)))?)
    }

    fn partials(&self) -> PathBuf {
        self.host.cache.folder().join("partial")
    }
}
