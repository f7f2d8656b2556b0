//! The records of imported images.

use std::fs;
use std::path::PathBuf;

use serde::{Deserialize, Serialize};
use thawbox_api::config::{DEFAULT_IMAGE, check_name};
use thawbox_api::error::{Error, system_error};
use thawbox_rootfs::ImageConfig;
use thawbox_snapshot::Envelope;
use thawbox_store::{AtomicFile, Digest, IoContext};

use crate::Home;
use crate::home::{file_names, sync, unless_missing};

/// Its body is the image's digest, and its [`ImageMeta`] as JSON, to which a later release can add.
const ENVELOPE: Envelope = Envelope { name: "image", magic: *b"THAWIMAG", version: 1 };
/// A file's name has `+` where the image's has `/`.
const SLASH: &str = "+";
const FOLDER: &str = "images";
const MAX_NAME: usize = 255;

/// The imported images of a home folder.
pub struct ImageStore(Home);

/// One imported image.
pub struct ImageRecord {
    /// The blob with its file system.
    pub digest: Digest,
    /// What else is known of it.
    pub meta: ImageMeta,
}

/// Where an image is from, and how it runs commands.
#[derive(Serialize, Deserialize)]
pub struct ImageMeta {
    /// What it was imported from.
    pub source: String,
    /// When, as RFC 3339 writes it.
    pub created: String,
    /// Its user, variables, folder and command.
    pub settings: ImageConfig,
}

impl ImageRecord {
    /// Checks and reads the stored form, which errors call `what`.
    pub fn decode(bytes: &[u8], what: &dyn std::fmt::Display) -> Result<Self, Error> {
        let (digest, meta): (Digest, String) = ENVELOPE.unwrap(bytes, what)?;
        let meta = serde_json::from_str(&meta).map_err(system_error("read an image's settings"))?;
        Ok(Self { digest, meta })
    }
}

impl ImageStore {
    /// Those in `home`.
    pub fn new(home: &Home) -> Self {
        Self(home.clone())
    }

    /// The image with this name, if there is one.
    pub fn load(&self, name: &str) -> Result<Option<ImageRecord>, Error> {
        let path = self.path(name)?;
        let Some(bytes) = unless_missing(fs::read(&path).io_context("read", &path))? else { return Ok(None) };
        ImageRecord::decode(&bytes, &path.display()).map(Some)
    }

    /// Whether an image has this name.
    pub fn exists(&self, name: &str) -> Result<bool, Error> {
        Ok(self.path(name)?.exists())
    }

    /// Stores `record`, in the place of any with that name. Hold a [`crate::GcGuard`].
    pub fn store(&self, name: &str, record: &ImageRecord) -> Result<(), Error> {
        let meta = serde_json::to_string(&record.meta).map_err(system_error("store an image's settings"))?;
        AtomicFile::write_whole(&self.path(name)?, &ENVELOPE.wrap(&(record.digest, meta)))?;
        Ok(sync(self.0.path())?)
    }

    /// Removes an image's record, and leaves its blob to the garbage collector.
    pub fn remove(&self, name: &str) -> Result<(), Error> {
        self.0.remove_record(&self.path(name)?, "image", name)
    }

    /// The names of all images.
    pub fn names(&self) -> Result<Vec<String>, Error> {
        let names = file_names(&self.0.join(FOLDER))?.into_iter().map(|name| name.replace(SLASH, "/"));
        Ok(names.filter(|name| self.path(name).is_ok()).collect())
    }

    /// Where the record of the image `name` belongs.
    pub fn path(&self, name: &str) -> Result<PathBuf, Error> {
        if name == DEFAULT_IMAGE {
            return Err(Error::Invalid(format!(
                "{name:?} is thawbox's own image, which cannot be replaced or removed"
            )));
        }
        let is_reference = thawbox_rootfs::is_reference(name) && name.starts_with(char::is_alphanumeric);
        if !is_reference || name.len() > MAX_NAME {
            check_name("stored image", name)
                .map_err(|error| Error::Invalid(format!("{error}; or a registry reference")))?;
        }
        Ok(self.0.join(FOLDER).join(name.replace('/', SLASH)))
    }
}
