//! Importing, listing and removing images.

use std::ffi::OsStr;

use serde::Serialize;
use thawbox_machine::{Template, unblock};
use thawbox_rootfs::{Imported, Settings};
use thawbox_store::{Blob, Blobs, Digest, Progress};

use super::Host;
use crate::Error;
use crate::config::DEFAULT_IMAGE;
use crate::state::{self, ImageNotes, ImageRecord, Images};

/// A line of [`Host::images`].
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

impl Host {
    /// Stores an image under `name`, for [`Config::image`](crate::Config::image). `source` is a path, or if
    /// there is no such path, a registry reference.
    pub async fn import_image(&self, name: &str, source: &OsStr, replace: bool) -> Result<(), Error> {
        if self.image_records().exists(name)? && !replace {
            return Err(Error::NameTaken("stored image", name.into()));
        }
        let (replaced, path) = (self.image_records().load(name).ok().flatten(), source.to_owned());
        let import = move |blobs: &Blobs, progress: Progress| thawbox_rootfs::import(&path, blobs, progress);
        let new = self.store_image(name, &source.to_string_lossy(), import).await?;
        match replaced.filter(|old| old.digest != new.digest) {
            Some(old) => self.release_image(old.digest).await,
            None => Ok(()),
        }
    }

    async fn store_image(
        &self,
        name: &str,
        source: &str,
        import: impl FnOnce(&Blobs, Progress) -> Result<Imported, thawbox_rootfs::Error> + Send + 'static,
    ) -> Result<ImageRecord, Error> {
        self.registry().list()?;
        let (_pin, blobs, progress) =
            (self.library().pin().await?, self.library().blobs(), self.progress.clone());
        let Imported { image, settings } = unblock(move || import(&blobs, &*progress)).await?;
        let notes = ImageNotes { source: source.into(), created: state::now(), settings };
        let record = ImageRecord { digest: image.digest, notes };
        self.image_records().store(name, &record).map(|()| record)
    }

    /// The imported images, by name.
    pub fn images(&self) -> Result<Vec<ImageInfo>, Error> {
        let describe = |name: String| {
            let open = |record: ImageRecord| {
                let size =
                    self.library().blobs().open(&record.digest)?.file.metadata().map_or(0, |file| file.len());
                let ImageNotes { source, created, .. } = record.notes;
                Ok(ImageInfo {
                    name: name.clone(),
                    source,
                    created,
                    size,
                    digest: record.digest.to_string(),
                    damage: None,
                })
            };
            let info = self.image_records().load(&name).transpose()?.and_then(open);
            Some(info.unwrap_or_else(|error| ImageInfo {
                name,
                damage: Some(error.to_string()),
                ..ImageInfo::default()
            }))
        };
        Ok(self.image_records().names()?.into_iter().filter_map(describe).collect())
    }

    /// Removes an image, and its templates. Snapshots and sandboxes that started from it stay whole.
    pub async fn remove_image(&self, name: &str) -> Result<(), Error> {
        self.registry().list()?;
        let record = self.image_records().load(name);
        self.image_records().remove(name)?;
        match record {
            Ok(Some(record)) => self.release_image(record.digest).await,
            _ => Ok(()),
        }
    }

    async fn release_image(&self, digest: Digest) -> Result<(), Error> {
        self.collect().await?;
        if !self.library().blobs().path(&digest).exists() {
            Template::forget_image(&self.cache, &digest);
        }
        Ok(())
    }

    /// Gives this host an image that `other` has.
    #[doc(hidden)]
    pub fn copy_image(&self, other: &Self, name: Option<&str>) -> Result<(), Error> {
        let Some(name) = name.filter(|name| *name != DEFAULT_IMAGE) else { return Ok(()) };
        let record =
            other.image_records().load(name)?.ok_or_else(|| Error::NotFound("image", name.into()))?;
        self.library().blobs().adopt(&other.library().blobs().open(&record.digest)?)?;
        self.image_records().store(name, &record)
    }

    /// Finds an image, and builds or pulls it if need be.
    pub(super) async fn image(&self, name: Option<&str>) -> Result<(Blob, Settings), Error> {
        let Some(name) = name.filter(|name| *name != DEFAULT_IMAGE) else {
            return Ok((self.default_image().await?, Settings::default()));
        };
        let _pin = self.library().pin().await?;
        let ImageRecord { digest, notes: ImageNotes { settings, .. } } =
            match self.image_records().load(name)? {
                Some(record) => record,
                None => self.pull(name).await?,
            };
        let blobs = self.library().blobs();
        let image = unblock(move || blobs.open_for_mapping(&digest)).await?;
        // As in Docker, whatever accounts the image has.
        Ok((image, Settings { user: settings.user.clone().or(Some("0".into())), ..settings }))
    }

    /// Of several processes that need one image at once, one pulls it.
    async fn pull(&self, name: &str) -> Result<ImageRecord, Error> {
        if !thawbox_rootfs::is_reference(name) {
            return Err(Error::NotFound("image", name.into()));
        }
        let (Self { cache, progress, .. }, key) = (self.clone(), Digest::of(name.as_bytes()));
        let _lock = unblock(move || cache.lock("image", &key, &*progress)).await?;
        if let Some(record) = self.image_records().load(name)? {
            return Ok(record);
        }
        (self.progress)(&format!("there is no image {name:?} here, so it is pulled from its registry"));
        let reference = name.to_owned();
        self.store_image(name, name, move |blobs, progress| thawbox_rootfs::pull(&reference, blobs, progress))
            .await
    }

    async fn default_image(&self) -> Result<Blob, Error> {
        let (cache, progress) = (self.seeded_cache(), self.progress.clone());
        let cached = thawbox_rootfs::cached_default_image(&cache);
        if let Some(image) = cached.and_then(|image| self.cache.blobs().open_for_mapping(&image.digest).ok())
        {
            return Ok(image);
        }
        Ok(unblock(move || thawbox_rootfs::default_image(&cache, &*progress)).await?)
    }

    fn image_records(&self) -> Images {
        Images::new(&self.home)
    }
}
