//! One layer or image in a store.

use std::fmt;
use std::fs::File;
use std::io::Seek;
use std::ops::Range;
use std::os::unix::fs::FileExt;
use std::sync::Arc;

use thawbox_api::config::SNAPSHOT_SCHEME;
use thawbox_chain::RemoteBlob;
use thawbox_s3::{Bucket, Precondition, Uploader};
use thawbox_snapshot::{Error, pieces};
use thawbox_store::{Blob, Blobs, Cache, Digest, IoContext, Progress, ProgressBar, in_parallel};

use super::address::Address;

/// How much of an image one request fetches.
const PART: u64 = 8 << 20;
/// Nothing larger can be pushed.
const MAX_IMAGE: u64 = 300 << 30;
/// The cache's entries for the versions of objects that this host has uploaded or read back.
const VERIFIED: &str = "verified-object";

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
        Self { bucket, digest, url: format!("{SNAPSHOT_SCHEME}{}/{key}", address.bucket), key }
    }

    /// Its version and length, if it exists.
    fn find(&self) -> Result<Option<(String, u64)>, Error> {
        self.bucket.head(&self.key).map_err(self.failed("look for"))
    }

    /// Whether it has the `size` bytes of `blob`. It is read back, unless `cache` knows this version to be right.
    pub fn matches(&self, blob: &Blob, size: u64, cache: &Cache) -> Result<bool, Error> {
        let Some((version, _)) = self.find()?.filter(|(_, stored)| *stored == size) else { return Ok(false) };
        if cache.product(VERIFIED, &self.cache_key(&version)).is_some() {
            return Ok(true);
        }
        // What cannot be read back is as bad as what differs, and the upload will report a lasting failure.
        let compare = |part: &Range<u64>| {
            let stored =
                self.bucket.read(&self.key, part.clone(), Precondition::Version(&version)).map_err(drop)?;
            let mut own = vec![0; (part.end - part.start) as usize];
            blob.file.read_exact_at(&mut own, part.start).map_err(drop)?;
            if stored == own { Ok(()) } else { Err(()) }
        };
        let is_same = in_parallel(&pieces(0..size, PART).collect::<Vec<_>>(), compare).is_ok();
        if is_same {
            self.remember(&version, size, cache);
        }
        Ok(is_same)
    }

    pub fn upload(
        &self,
        uploader: &Uploader,
        blob: &Blob,
        size: u64,
        cache: &Cache,
        bar: &ProgressBar,
    ) -> Result<(), Error> {
        let mut file: &File = &blob.file;
        file.rewind().io_context("read", &blob.path)?;
        let stored = uploader.upload(&self.key, &mut bar.reading(file), size, Precondition::Anything);
        self.remember(&stored.map_err(self.failed("upload"))?, size, cache);
        Ok(())
    }

    /// The cache has few entries, so none goes to an object that one request reads back.
    fn remember(&self, version: &str, size: u64, cache: &Cache) {
        if size > PART {
            // Without the entry, the object is only read back again.
            let _ = cache.set(VERIFIED, &self.cache_key(version), &self.digest);
        }
    }

    fn cache_key(&self, version: &str) -> Digest {
        Digest::of_parts(&[self.url.as_bytes(), version.as_bytes()])
    }

    fn failed(&self, action: &'static str) -> impl FnOnce(thawbox_s3::Error) -> Error {
        move |cause| Error::Transfer { action, what: self.url.clone(), cause: cause.into() }
    }
}

/// Stores an image, which is named by the `digest` of its content.
pub fn download_image(
    remote: &dyn RemoteBlob,
    digest: &Digest,
    blobs: &Blobs,
    progress: Progress,
) -> Result<Blob, Error> {
    let size = remote.size()?;
    if size > MAX_IMAGE {
        return Err(Error::damaged(remote, "it is larger than any image"));
    }
    let draft = blobs.new_file()?;
    let file = draft.file();
    let path = draft.path();
    let bar = ProgressBar::new("downloading the image", size, progress);
    in_parallel(&pieces(0..size, PART).collect::<Vec<_>>(), |part| {
        file.write_all_at(&remote.read(part.clone())?, part.start).io_context("write", path)?;
        bar.advance(part.end - part.start);
        Ok::<_, Error>(())
    })?;
    if Digest::of_reader(file).io_context("read", path)? != *digest {
        return Err(Error::damaged(remote, "its content does not match its checksum"));
    }
    Ok(blobs.add_as(draft, *digest)?)
}

impl RemoteBlob for Object {
    fn size(&self) -> Result<u64, Error> {
        self.find()?
            .map(|(_, size)| size)
            .ok_or_else(|| Error::Damaged { what: self.url.clone(), how: "it is missing from the store" })
    }

    fn read(&self, range: Range<u64>) -> Result<Vec<u8>, Error> {
        self.bucket.read(&self.key, range, Precondition::Anything).map_err(self.failed("download"))
    }
}

impl fmt::Display for Object {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        formatter.write_str(&self.url)
    }
}
