//! Brings a snapshot's files to this host: all of them, or enough for a start. Hold a [`crate::GcGuard`].

use std::path::PathBuf;
use std::sync::Arc;

use thawbox_api::Error;
use thawbox_chain::{PartialLayer, StoredLayer};
use thawbox_snapshot::{Layer, Manifest, VmSize};
use thawbox_store::{Blob, Blobs, Digest, IoContext, in_parallel};
use thawbox_vmm_client::{Snapshot, prune_cache};

use super::object::download_image;
use super::{Moved, RemoteSnapshot};

/// The cache's entries for the images and disk layers that starts have downloaded.
const DOWNLOADS: &str = "download";

/// What a file of a snapshot is.
#[derive(Clone, Copy)]
enum Part {
    Image,
    /// Of a memory or disk of this many bytes.
    Layer(u64),
}

impl RemoteSnapshot {
    /// Makes sure that the home folder has every file of `manifest`.
    pub fn pull(&self, manifest: &Manifest) -> Result<Moved, Error> {
        PartialLayer::trim(&self.partials());
        let blobs = self.home.blobs();
        let mut moved = Moved::default();
        let memory = manifest.memory.iter().map(|digest| (digest, Part::Layer(manifest.size.memory)));
        let disk = manifest.disk.iter().map(|digest| (digest, Part::Layer(manifest.size.disk)));
        for (digest, part) in memory.chain(disk).chain([(&manifest.image, Part::Image)]) {
            if let Some(blob) = self.find_verified(digest, part) {
                match part {
                    Part::Image => blobs.adopt(&blob, Blob::check_content)?,
                    Part::Layer(_) => blobs.adopt(&blob, Layer::verify)?,
                };
                moved.skipped += 1;
            } else {
                let blob = self.download(digest, part, &blobs)?;
                moved.bytes += blob.file.metadata().io_context("inspect", &blob.path)?.len();
                moved.files += 1;
            }
        }
        Ok(moved)
    }

    /// A snapshot that can start. Of the memory layers that this host lacks, it has only the indexes.
    pub fn open(&self, manifest: &Manifest) -> Result<Snapshot, Error> {
        // First, so that neither takes a file that is found below.
        prune_cache(&self.cache);
        PartialLayer::trim(&self.partials());
        let VmSize { memory, disk, .. } = manifest.size;
        let memory = in_parallel(&manifest.memory, |digest| match self.find(digest, Part::Layer(memory)) {
            Some(blob) => Ok(StoredLayer::Whole(Arc::new(blob))),
            None => self.partial(digest, memory).map(|layer| StoredLayer::Partial(Arc::new(layer))),
        })?;
        let disk =
            manifest.disk.iter().map(|digest| self.cached(digest, Part::Layer(disk)).map(StoredLayer::Whole));
        let disk = disk.collect::<Result<_, _>>()?;
        Ok(Snapshot::of(manifest.clone(), self.cached(&manifest.image, Part::Image)?, memory, disk)?)
    }

    /// A file that this host has, or else downloads into its cache.
    fn cached(&self, digest: &Digest, part: Part) -> Result<Arc<Blob>, Error> {
        let cache = &self.cache;
        let blob = match self.find(digest, part) {
            Some(blob) if cache.product(DOWNLOADS, digest).is_none() => return Ok(Arc::new(blob)),
            Some(blob) => blob,
            None => self.download(digest, part, &cache.blobs())?,
        };
        // Each use renews the entry, since the oldest are evicted.
        cache.set(DOWNLOADS, digest, digest)?;
        Ok(Arc::new(blob))
    }

    /// As [`Self::find`], but a layer is read through, as a start has no time to.
    fn find_verified(&self, digest: &Digest, part: Part) -> Option<Blob> {
        [self.home.blobs(), self.cache.blobs()].iter().find_map(|blobs| match part {
            Part::Image => blobs.open_for_mapping(digest).ok(),
            Part::Layer(_) => Layer::open_verified(blobs, digest).ok(),
        })
    }

    /// A copy in the home folder or the cache that is not known to be damaged.
    fn find(&self, digest: &Digest, part: Part) -> Option<Blob> {
        [self.home.blobs(), self.cache.blobs()].iter().find_map(|blobs| match part {
            Part::Image => blobs.open_for_mapping(digest).ok(),
            Part::Layer(_) => Layer::open_checked(blobs, digest).ok(),
        })
    }

    fn download(&self, digest: &Digest, part: Part, blobs: &Blobs) -> Result<Blob, Error> {
        let Part::Layer(bytes) = part else {
            (self.progress)(&format!("downloading the image of {}", self.address));
            return Ok(download_image(&self.object(digest), digest, blobs, &*self.progress)?);
        };
        let layer = self.partial(digest, bytes)?;
        layer.fetch_all()?;
        Ok(layer.finish(blobs)?)
    }

    fn partial(&self, digest: &Digest, bytes: u64) -> Result<PartialLayer, Error> {
        Ok(PartialLayer::open(&self.partials(), *digest, bytes, Box::new(self.object(digest)))?)
    }

    fn partials(&self) -> PathBuf {
        self.cache.folder().join("partial")
    }
}
