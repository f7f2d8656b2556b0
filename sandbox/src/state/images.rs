//! The records of imported images.

use std::fs;
use std::path::{Path, PathBuf};

use serde::{Deserialize, Serialize};
use thawbox_rootfs::Settings;
use thawbox_snapshot::Kind;
use thawbox_store::{Digest, Draft, IoContext};

use crate::Error;
use crate::config::{DEFAULT_IMAGE, check_name};

/// Its body is the image's digest, and the notes as JSON, to which a later release can add.
const KIND: Kind = Kind { name: "image", magic: *b"THAWIMAG", version: 1 };
/// A file's name has `+` where the image's has `/`.
const SLASH: &str = "+";
const MAX_NAME: usize = 255;

pub struct Images(PathBuf);

pub struct ImageRecord {
    pub digest: Digest,
    pub notes: ImageNotes,
}

#[derive(Serialize, Deserialize)]
pub struct ImageNotes {
    pub source: String,
    pub created: String,
    pub settings: Settings,
}

impl Images {
    pub fn new(home: &Path) -> Self {
        Self(home.join("images"))
    }

    pub fn load(&self, name: &str) -> Result<Option<ImageRecord>, Error> {
        let path = self.path(name)?;
        let bytes = match fs::read(&path).doing("read", &path) {
            Err(error) if error.is_not_found() => return Ok(None),
            bytes => bytes?,
        };
        let (digest, notes): (Digest, String) = KIND.unwrap(&bytes, &path.display())?;
        let notes = serde_json::from_str(&notes).map_err(Error::system("read an image's settings"))?;
        Ok(Some(ImageRecord { digest, notes }))
    }

    pub fn exists(&self, name: &str) -> Result<bool, Error> {
        Ok(self.path(name)?.exists())
    }

    /// The library must be pinned.
    pub fn store(&self, name: &str, record: &ImageRecord) -> Result<(), Error> {
        let notes =
            serde_json::to_string(&record.notes).map_err(Error::system("store an image's settings"))?;
        Draft::write_whole(&self.path(name)?, &KIND.wrap(&(record.digest, notes)))?;
        let home = self.0.parent().unwrap_or(&self.0);
        Ok(fs::File::open(home).and_then(|home| home.sync_all()).doing("sync", home)?)
    }

    pub fn remove(&self, name: &str) -> Result<(), Error> {
        super::remove_record(&self.path(name)?, "image", name)
    }

    pub fn names(&self) -> Result<Vec<String>, Error> {
        let names = super::file_names(&self.0)?.into_iter().map(|name| name.replace(SLASH, "/"));
        Ok(names.filter(|name| self.path(name).is_ok()).collect())
    }

    fn path(&self, name: &str) -> Result<PathBuf, Error> {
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
        Ok(self.0.join(name.replace('/', SLASH)))
    }
}
