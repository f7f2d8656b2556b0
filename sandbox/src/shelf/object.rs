//! One layer or image in a store.

use std::fmt;
use std::fs::File;
use std::io::Seek;
use std::ops::Range;
use std::os::unix::fs::FileExt;
use std::sync::Arc;

use thawbox_s3::{Bucket, Expect};
use thawbox_snapshot::{Error, Original, pieces};
use thawbox_store::{Blob, Blobs, Digest, IoContext, in_parallel};

use super::address::{Address, SCHEME};

/// How much of an image one request fetches.
const PART: u64 = 8 << 20;
/// Nothing larger can be pushed.
const MAX_IMAGE: u64 = 300 << 30;

/// It displays as its URL.
pub struct Object {
    bucket: Arc<Bucket>,
    digest: Digest,
    key: String,
    url: String,
}

impl Object {
    pub fn new(bucket: Arc<Bucket>, address: &Address, digest: Digest) -> Self {
        let key = address.blob_key(&digest);
        Self { bucket, digest, url: format!("{SCHEME}{}/{key}", address.bucket), key }
    }

    /// Its length, if it exists.
    pub fn find(&self) -> Result<Option<u64>, Error> {
        Ok(self.bucket.head(&self.key).map_err(self.failed("look for"))?.map(|(_, size)| size))
    }

    pub fn upload(&self, blob: &Blob, size: u64) -> Result<(), Error> {
        let mut file: &File = &blob.file;
        file.rewind().doing("read", &blob.path)?;
        self.bucket
            .upload(&self.key, &mut file, size, Expect::Anything)
            .map(drop)
            .map_err(self.failed("upload"))
    }

    /// Stores an image, which is named by the digest of its content.
    pub fn download(&self, blobs: &Blobs) -> Result<Blob, Error> {
        let damaged = |how| Error::Damaged { what: self.url.clone(), how };
        let size = self.size()?;
        if size > MAX_IMAGE {
            return Err(damaged("it is larger than any image"));
        }
        let draft = blobs.draft()?;
        let (file, path) = (draft.file(), draft.path());
        in_parallel(&pieces(0..size, PART).collect::<Vec<_>>(), |part| {
            Ok::<_, Error>(file.write_all_at(&self.read(part.clone())?, part.start).doing("write", path)?)
        })?;
        if Digest::of_reader(file).doing("read", path)? != self.digest {
            return Err(damaged("its content does not match its checksum"));
        }
        Ok(blobs.add_as(draft, self.digest)?)
    }

    fn failed(&self, action: &'static str) -> impl FnOnce(thawbox_s3::Error) -> Error {
        move |cause| Error::Transfer { action, what: self.url.clone(), cause: cause.into() }
    }
}

impl Original for Object {
    fn size(&self) -> Result<u64, Error> {
        self.find()?
            .ok_or_else(|| Error::Damaged { what: self.url.clone(), how: "it is missing from the store" })
    }

    fn read(&self, range: Range<u64>) -> Result<Vec<u8>, Error> {
        self.bucket.read(&self.key, range, Expect::Anything).map_err(self.failed("download"))
    }
}

impl fmt::Display for Object {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        formatter.write_str(&self.url)
    }
}
