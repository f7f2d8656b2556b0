//! The cluster's folder in S3. Each object has a key of its own, derived from its name, so no name is written twice.

use std::io::Read;
use std::ops::Range;
use std::sync::Arc;
use std::time::Duration;

use thawbox_s3::{Bucket, Precondition, Uploader};

use crate::cipher::{Cipher, encrypted_range, encrypted_size, plain_size};
use crate::{Error, MasterKey};

const MARK: &str = "mark";
/// The most that is read whole.
const MAX_WHOLE: u64 = 256 << 20;

/// Objects that are encrypted and authenticated. Every call blocks.
pub struct EncryptedStore {
    bucket: Arc<Bucket>,
    prefix: String,
    key: MasterKey,
    uploader: Uploader,
}

/// A line of a listing.
pub struct Listed {
    /// The rest of its name, after the folder that was listed.
    pub name: String,
    /// The length of its content.
    pub size: u64,
    /// When it was stored, since the Unix epoch.
    pub stored: Duration,
}

impl EncryptedStore {
    /// The objects under `prefix`. It makes no request.
    pub fn new(bucket: Bucket, prefix: String, key: &MasterKey) -> Self {
        let bucket = Arc::new(bucket);
        Self { uploader: Uploader::new(bucket.clone(), None), bucket, prefix, key: key.clone() }
    }

    /// Marks a new folder as a cluster's.
    pub fn mark(&self) -> Result<(), Error> {
        self.put(MARK, &[][..], 0)
    }

    /// Fails unless the store answers, and has that mark.
    pub fn check(&self) -> Result<(), Error> {
        self.get(MARK).map(drop)
    }

    /// Aborts the uploads that were given up a day ago.
    pub fn abort_orphans(&self) {
        self.uploader.abort_orphans(&self.prefix);
    }

    /// Stores the next `size` bytes of `source`.
    pub(crate) fn put(&self, name: &str, source: impl Read + Send, size: u64) -> Result<(), Error> {
        let cipher = self.cipher(name);
        let mut encrypted = cipher.encrypting(source, size);
        self.uploader.upload(
            &self.key_of(name),
            &mut encrypted,
            encrypted_size(size),
            Precondition::Anything,
        )?;
        Ok(())
    }

    pub(crate) fn get(&self, name: &str) -> Result<Vec<u8>, Error> {
        let (encrypted, _) =
            self.bucket.get(&self.key_of(name), MAX_WHOLE).map_err(|error| self.failed(name, error))?;
        self.cipher(name).decrypt_whole(encrypted).ok_or_else(|| Error::Damaged(self.key_of(name)))
    }

    /// A `range` within an object whose content has `size` bytes.
    pub(crate) fn read(&self, name: &str, range: Range<u64>, size: u64) -> Result<Vec<u8>, Error> {
        let encrypted =
            self.bucket.read(&self.key_of(name), encrypted_range(&range, size), Precondition::Anything);
        let encrypted = encrypted.map_err(|error| self.failed(name, error))?;
        self.cipher(name).decrypt(encrypted, range, size).ok_or_else(|| Error::Damaged(self.key_of(name)))
    }

    pub(crate) fn list(&self, folder: &str) -> Result<Vec<Listed>, Error> {
        let objects = self.bucket.list(&self.key_of(folder))?.into_iter();
        Ok(objects
            .map(|(name, object)| Listed { name, size: plain_size(object.size), stored: object.stored })
            .collect())
    }

    pub(crate) fn delete(&self, name: &str) -> Result<(), Error> {
        Ok(self.bucket.delete(&self.key_of(name))?)
    }

    fn key_of(&self, name: &str) -> String {
        format!("{}{name}", self.prefix)
    }

    fn cipher(&self, name: &str) -> Cipher {
        Cipher::new(self.key.derive(&["object", name]))
    }

    fn failed(&self, name: &str, error: thawbox_s3::Error) -> Error {
        if error.is_missing() { Error::Damaged(self.key_of(name)) } else { error.into() }
    }
}
