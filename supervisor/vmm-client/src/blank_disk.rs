//! An empty file system, as the bottom layer of a disk.

use std::fs::File;
use std::os::unix::fs::FileExt;
use std::path::Path;

use rustix::fs::{SeekFrom, seek};
use rustix::io::Errno;
use thawbox_chain::LayerWriter;
use thawbox_snapshot::{Layer, PAGE, is_zero};
use thawbox_store::{Blob, Cache, Digest, Durability, IoContext, Progress};

use crate::Error;

const KIND: &str = "disk";
/// Changes whenever disks are formatted in a new way.
const FORMAT_VERSION: &[u8] = b"1";

/// The layer for an empty disk of `bytes`, which is built if it is not in the cache.
pub(crate) fn blank_disk(cache: &Cache, bytes: u64, progress: Progress) -> Result<Blob, Error> {
    let key = Digest::of_parts(&[FORMAT_VERSION, &bytes.to_le_bytes()]);
    let cached = || {
        let layer = Layer::open_verified(&cache.blobs(), &cache.product(KIND, &key)?);
        layer.inspect_err(|error| tracing::warn!(%error, "cannot use the cached empty disk")).ok()
    };
    if let Some(layer) = cached() {
        return Ok(layer);
    }
    let lock = cache.lock(KIND, &key, progress)?;
    if let Some(layer) = cached() {
        return Ok(layer);
    }
    let path = lock.work_folder()?.join("disk");
    thawbox_rootfs::format_disk(&path, bytes)?;
    let layer = layer_of(&path, LayerWriter::new(&cache.blobs(), bytes, Durability::Synced)?)?;
    cache.set(KIND, &key, &layer.digest)?;
    Ok(layer)
}

/// Stores the pages of a sparse file that are not zero.
fn layer_of(path: &Path, mut layer: LayerWriter) -> Result<Blob, Error> {
    let file = File::open(path).io_context("open", path)?;
    let mut next = 0;
    let mut page = [0; PAGE];
    loop {
        let number = match seek(&file, SeekFrom::Data(next * PAGE as u64)) {
            Err(Errno::NXIO) => break,
            offset => offset.io_context("read", path)? / PAGE as u64,
        };
        file.read_exact_at(&mut page, number * PAGE as u64).io_context("read", path)?;
        if !is_zero(&page) {
            layer.change(number, &page)?;
        }
        next = number + 1;
    }
    layer.finish()?.ok_or(Error::Protocol("disk formatter"))
}
