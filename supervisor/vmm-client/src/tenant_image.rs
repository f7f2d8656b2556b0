//! Each tenant's own copy of an image.
//!
//! Guests map their image from the host's page cache. If two tenants mapped one file, each could time its reads to
//! learn which programs the other runs. The page cache belongs to the file, so a copy is enough, even a reflink.

use std::fs::{self, File};
use std::io;
use std::os::fd::AsRawFd;
use std::path::PathBuf;
use std::time::{Duration, SystemTime};

use thawbox_store::{Blob, Blobs, Cache, Digest, Error, IoContext, Progress, create_private};

/// A copy that no sandbox has started from for this long is removed when another is made.
const MAX_IDLE: Duration = Duration::from_secs(7 * 24 * 3600);
/// So are the least recently used of those that have been idle for an hour, while all take more than this.
const MAX_BYTES: u64 = 32 << 30;
const MIN_IDLE: Duration = Duration::from_secs(3600);

/// The verified copy of `image` for `tenant`, which is made if need be. It blocks.
pub(crate) fn tenant_image(
    cache: &Cache,
    image: &Blob,
    tenant: &str,
    progress: Progress,
) -> Result<Blob, Error> {
    // Each has a folder of its own, whose time says when it was last used.
    let folder = root(cache).join(format!("{}.{}", image.digest, Digest::of(tenant.as_bytes())));
    create_private(&folder)?;
    let handle = File::open(&folder).io_context("open", &folder)?;
    handle.set_modified(SystemTime::now()).io_context("touch", &folder)?;
    let blobs = Blobs::new(folder.clone());
    if let Ok(copy) = blobs.open_for_mapping(&image.digest) {
        return Ok(copy);
    }
    handle.lock().io_context("lock", &folder)?;
    let copy = blobs.open_for_mapping(&image.digest).or_else(|_| {
        progress("copying the image, since tenants share no pages");
        prune(cache);
        let pending = blobs.new_file()?;
        // Other threads may share the offset of `image.file`.
        let source = File::open(format!("/proc/self/fd/{}", image.file.as_raw_fd()));
        source
            .and_then(|mut source| io::copy(&mut source, &mut pending.file()))
            .io_context("copy the image to", &folder)?;
        blobs.add_as(pending, image.digest)?;
        blobs.open_for_mapping(&image.digest)
    });
    // A child that another thread is just spawning shares the descriptor, so closing it is not enough.
    handle.unlock().io_context("unlock", &folder).and(copy)
}

/// Removes every tenant's copy of an image.
pub(crate) fn forget(cache: &Cache, image: &Digest) {
    for entry in fs::read_dir(root(cache)).into_iter().flatten().flatten() {
        if entry.file_name().to_string_lossy().starts_with(&image.to_string()) {
            remove(entry.path());
        }
    }
}

fn prune(cache: &Cache) {
    let describe = |folder: fs::DirEntry| {
        let idle = folder.metadata().ok()?.modified().ok()?.elapsed().unwrap_or_default();
        let files = fs::read_dir(folder.path()).ok()?.flatten();
        Some((idle, files.filter_map(|file| Some(file.metadata().ok()?.len())).sum::<u64>(), folder.path()))
    };
    let mut copies: Vec<_> =
        fs::read_dir(root(cache)).into_iter().flatten().flatten().filter_map(describe).collect();
    copies.sort();
    let mut total = 0;
    for (idle, bytes, folder) in copies {
        total += bytes;
        if idle > MAX_IDLE || (total > MAX_BYTES && idle > MIN_IDLE) {
            remove(folder);
        }
    }
}

fn remove(folder: PathBuf) {
    if let Err(error) = fs::remove_dir_all(&folder).io_context("remove", &folder) {
        tracing::warn!("{error}");
    }
}

/// The folder of all tenants' copies of images.
pub fn root(cache: &Cache) -> PathBuf {
    cache.folder().join("tenant-images")
}
