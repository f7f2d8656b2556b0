//! Imports, pulls, lists and removes images.

use std::ffi::OsStr;

use serde::Serialize;
use thawbox_api::Error;
use thawbox_api::config::DEFAULT_IMAGE;
use thawbox_rootfs::{ImageConfig, Imported, Login};
use thawbox_state::{ImageMeta, ImageRecord};
use thawbox_store::{Blob, Blobs, Digest, Progress};
use thawbox_vmm_client::{BaseSnapshot, spawn_blocking};

use crate::Node;

/// A line of the listing of images.
#[derive(Clone, Debug, Default, Serialize)]
#[non_exhaustive]
pub struct ImageInfo {
    /// Its name.
    pub name: String,
    /// What it was imported from.
    pub source: String,
    /// When that was, as RFC 3339 writes it.
    pub created: String,
    /// Its bytes on disk.
    pub size: u64,
    /// The BLAKE3 digest of its file system.
    pub digest: String,
    /// What is known to be wrong with it.
    pub damage: Option<String>,
}

/// Stores an image under `name`. `source` is a path, or if there is no such path, a registry reference.
pub async fn import(node: &Node, name: &str, source: &OsStr, replace: bool) -> Result<(), Error> {
    if node.images().exists(name)? && !replace {
        return Err(Error::NameTaken("stored image", name.into()));
    }
    let replaced = node.images().load(name).ok().flatten();
    let path = source.to_owned();
    let import = move |blobs: &Blobs, progress: Progress| thawbox_rootfs::import(&path, blobs, progress);
    let new = store(node, name, &source.to_string_lossy(), import).await?;
    match replaced.filter(|old| old.digest != new.digest) {
        Some(old) => release(node, old.digest).await,
        None => Ok(()),
    }
}

async fn store(
    node: &Node,
    name: &str,
    source: &str,
    import: impl FnOnce(&Blobs, Progress) -> Result<Imported, thawbox_rootfs::Error> + Send + 'static,
) -> Result<ImageRecord, Error> {
    let _guard = node.gc().guard().await?;
    let blobs = node.home.blobs();
    let progress = node.progress.clone();
    let Imported { image, settings } = spawn_blocking(move || import(&blobs, &*progress)).await?;
    let meta = ImageMeta { source: source.into(), created: thawbox_state::now(), settings };
    let record = ImageRecord { digest: image.digest, meta };
    node.images().store(name, &record).map(|()| record)
}

/// The imported images, by name.
pub fn list(node: &Node) -> Result<Vec<ImageInfo>, Error> {
    let describe = |name: String| {
        let open = |ImageRecord { digest, meta: ImageMeta { source, created, .. } }| {
            let size = match (node.home.blobs().open(&digest), node.cluster_store()) {
                (Err(_), Some(store)) => store.size(&digest)?,
                (image, _) => image?.file.metadata().map_or(0, |file| file.len()),
            };
            Ok(ImageInfo {
                name: name.clone(),
                source,
                created,
                size,
                digest: digest.to_string(),
                damage: None,
            })
        };
        let info = node.images().load(&name).transpose()?.and_then(open);
        Some(info.unwrap_or_else(|error| ImageInfo {
            name,
            damage: Some(error.to_string()),
            ..ImageInfo::default()
        }))
    };
    Ok(node.images().names()?.into_iter().filter_map(describe).collect())
}

/// Removes an image, and its base snapshots.
pub async fn remove(node: &Node, name: &str) -> Result<(), Error> {
    let record = node.images().load(name);
    node.images().remove(name)?;
    match record {
        Ok(Some(record)) => release(node, record.digest).await,
        _ => Ok(()),
    }
}

async fn release(node: &Node, digest: Digest) -> Result<(), Error> {
    let gc = node.gc();
    spawn_blocking(move || gc.collect(|| {})).await?;
    if !node.home.blobs().path(&digest).exists() {
        BaseSnapshot::forget_image(&node.cache, &digest);
    }
    Ok(())
}

/// Opens an image, and builds or pulls it if need be.
pub async fn open(node: &Node, name: &str) -> Result<(Blob, ImageConfig), Error> {
    if name == DEFAULT_IMAGE {
        return Ok((default_image(node).await?, ImageConfig::default()));
    }
    let _guard = node.gc().guard().await?;
    let ImageRecord { digest, meta: ImageMeta { settings, .. } } = match node.images().load(name)? {
        Some(record) => record,
        None => pull(node, name).await?,
    };
    let blobs = node.home.blobs();
    let image = match node.cluster_store() {
        Some(store) => spawn_blocking(move || store.image(&digest)).await?,
        None => spawn_blocking(move || blobs.open_for_mapping(&digest)).await?,
    };
    // As in Docker, whatever accounts the image has.
    Ok((image, ImageConfig { user: settings.user.clone().or(Some("0".into())), ..settings }))
}

/// Of several processes that need one image at once, one pulls it.
async fn pull(node: &Node, name: &str) -> Result<ImageRecord, Error> {
    if !thawbox_rootfs::is_reference(name) {
        return Err(Error::NotFound("image", name.into()));
    }
    let Node { cache, progress, .. } = node.clone();
    let key = Digest::of(name.as_bytes());
    let _lock = spawn_blocking(move || cache.lock("image", &key, &*progress)).await?;
    if let Some(record) = node.images().load(name)? {
        return Ok(record);
    }
    (node.progress)(&format!("there is no image {name:?} here, so it is pulled from its registry"));
    let reference = name.to_owned();
    store(node, name, name, move |blobs, progress| {
        thawbox_rootfs::pull(&reference, &Login::Stored, u64::MAX, &|| false, blobs, progress)
    })
    .await
}

async fn default_image(node: &Node) -> Result<Blob, Error> {
    let cache = node.seeded_cache();
    let cached = thawbox_rootfs::cached_default_image(&cache);
    if let Some(image) = cached.and_then(|image| node.cache.blobs().open_for_mapping(&image.digest).ok()) {
        return Ok(image);
    }
    let progress = node.progress.clone();
    Ok(spawn_blocking(move || thawbox_rootfs::default_image(&cache, &*progress)).await?)
}
