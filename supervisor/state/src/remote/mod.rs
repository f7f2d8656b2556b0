//! A snapshot's place in an S3 store, and how the snapshot gets there and back. Every call blocks.
//!
//! | Key | Holds |
//! |---|---|
//! | `FOLDER/.thawbox-snapshots/records/NAME` | its [`SnapshotRecord`], which is written last |
//! | `FOLDER/.thawbox-snapshots/blobs/DIGEST` | the layers and images of all the folder's snapshots |

mod address;
mod cluster;
mod object;
mod receive;

use std::sync::Arc;

use address::Address;
pub use cluster::{ClusterStore, StoreFailure, StoreRequest, StoreResponse};
use object::Object;
use thawbox_api::Error;
use thawbox_api::config::{S3, check_vm_size, s3};
use thawbox_api::id::is_id;
use thawbox_protocol::text::printable;
use thawbox_s3::{Bucket, CredentialSource, Precondition, Uploader};
use thawbox_snapshot::Layer;
use thawbox_store::{Blob, Cache, Digest, IoContext, ProgressBar};
use thawbox_vmm_client::{MAX_LAYERS, Reporter};

use crate::{Home, SnapshotMeta, SnapshotRecord};

const MAX_RECORD: u64 = 4 << 20;

/// What a push or a pull has moved.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Moved {
    /// How many layers and images were transferred.
    pub files: usize,
    /// Their size.
    pub bytes: u64,
    /// How many were there already.
    pub skipped: usize,
}

/// A snapshot's place in S3. It uses the operator's own credentials.
#[derive(Clone)]
pub struct RemoteSnapshot {
    home: Home,
    cache: Cache,
    progress: Reporter,
    address: Address,
    bucket: Arc<Bucket>,
}

impl RemoteSnapshot {
    /// The one at `url` in `store`. It makes no request.
    pub fn new(
        url: &str,
        store: &S3,
        credentials: CredentialSource,
        home: &Home,
        cache: &Cache,
        progress: Reporter,
    ) -> Result<Self, Error> {
        let address = Address::parse(url)?;
        let bucket = Arc::new(Bucket::new(s3::service(store, credentials)?, &address.bucket));
        Ok(Self { home: home.clone(), cache: cache.clone(), progress, address, bucket })
    }

    /// Fails if sandboxes can mount the place that `url` names, which must then take no snapshot.
    pub fn check_unmountable(url: &str, store: &S3) -> Result<(), Error> {
        Address::parse(url)?.check_unmountable(store)
    }

    /// The bucket of `url`, which is `s3://BUCKET` or a folder in it, and the prefix of thawbox's own keys there.
    pub fn parse_folder(url: &str, store: &S3) -> Result<(String, String), Error> {
        let folder = url.trim_end_matches('/');
        let address = Address::parse(&format!("{folder}/name"))
            .map_err(|_| Error::Invalid(format!("{url:?} is neither s3://BUCKET nor s3://BUCKET/FOLDER")))?;
        if let Some(prefix) = address.mountable_prefix(store) {
            return Err(Error::Invalid(format!(
                "{url:?} lies in the prefix {prefix:?}, which sandboxes can mount"
            )));
        }
        Ok((address.bucket.clone(), address.prefix()))
    }

    /// Uploads the files that the store lacks or has damaged, and then the record. Hold a [`crate::GcGuard`].
    pub fn push(&self, record: &SnapshotRecord) -> Result<Moved, Error> {
        let blobs = self.home.blobs();
        let manifest = &record.manifest;
        if let Some(cluster) = ClusterStore::of(&self.home, &self.cache) {
            cluster.download(manifest, &blobs)?;
        }
        let mut moved = Moved::default();
        let uploader = Uploader::new(Arc::clone(&self.bucket), Some(self.cache.folder().join("uploads")));
        uploader.abort_orphans(&self.address.blob_prefix());
        let mut missing = Vec::new();
        for digest in manifest.files() {
            let check = if *digest == manifest.image { check_image } else { Layer::verify };
            let blob = blobs.open_verified(digest, check)?;
            let object = self.object(digest);
            let size = blob.file.metadata().io_context("inspect", &blob.path)?.len();
            if object.matches(&blob, size, &self.cache)? {
                moved.skipped += 1;
                continue;
            }
            // It may be this copy that has rotted since it was verified, and it must not replace a sound one.
            blob.verify(check)?;
            moved.files += 1;
            moved.bytes += size;
            missing.push((object, blob, size));
        }
        let bar = ProgressBar::new("uploading", moved.bytes, &*self.progress);
        for (object, blob, size) in missing {
            object.upload(&uploader, &blob, size, &self.cache, &bar)?;
        }
        let stored = self.bucket.put(&self.address.record_key(), &record.encode()?, Precondition::Anything);
        stored.map(|_| moved).map_err(self.failed("upload"))
    }

    /// The snapshot's record, without anything that could grant a sandbox something of this host's.
    pub fn record(&self) -> Result<SnapshotRecord, Error> {
        let (bytes, _) = match self.bucket.get(&self.address.record_key(), MAX_RECORD) {
            Err(error) if error.is_missing() => {
                return Err(Error::NotFound("snapshot", self.address.to_string()));
            }
            found => found.map_err(self.failed("download"))?,
        };
        let url = self.address.to_string();
        // An error can quote the record.
        let record = SnapshotRecord::decode(&bytes, &url).and_then(|record| sanitize(record, &url));
        record.map_err(|error| Error::Invalid(printable(&error.to_string())))
    }

    fn object(&self, digest: &Digest) -> Object {
        Object::new(Arc::clone(&self.bucket), &self.address, *digest)
    }

    fn failed(&self, action: &'static str) -> impl FnOnce(thawbox_s3::Error) -> Error {
        let what = self.address.to_string();
        move |cause| thawbox_snapshot::Error::Transfer { action, what, cause: cause.into() }.into()
    }
}

/// [`Blob::check_content`], with the type of [`Layer::verify`].
fn check_image(image: &Blob) -> Result<(), thawbox_snapshot::Error> {
    Ok(image.check_content()?)
}

/// Whoever can write to the store may have written `record`.
fn sanitize(SnapshotRecord { manifest, meta }: SnapshotRecord, url: &str) -> Result<SnapshotRecord, Error> {
    let refuse =
        |problem: &dyn std::fmt::Display| Error::Invalid(format!("{url} is not a valid snapshot: {problem}"));
    check_vm_size(manifest.size).map_err(|error| refuse(&error))?;
    if manifest.memory.len().max(manifest.disk.len()) > MAX_LAYERS {
        return Err(refuse(&format!("it has more than {MAX_LAYERS} layers")));
    }
    // A new field does not pass until it is named here.
    let SnapshotMeta {
        created,
        image,
        sandbox,
        settings: _,
        size: _,
        commands: _,
        tenant: _,
        is_published: _,
        s3_user: _,
        s3_org: _,
        config: _,
        remove_after: _,
        network: _,
        has_own_rules: _,
        has_unsent: _,
        pause: _,
        origin: _,
        build: _,
    } = &meta;
    let created = printable(created);
    let image = printable(image);
    let sandbox = sandbox.clone().filter(|id| is_id(id));
    let meta = SnapshotMeta { build: None, ..meta };
    Ok(SnapshotRecord { manifest, meta: SnapshotMeta { created, image, sandbox, ..meta.for_snapshot() } })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_fixture_of_a_record_is_accepted_without_what_it_would_grant() {
        let stored = SnapshotRecord::decode(include_bytes!("../../fixtures/record-1"), &"it").unwrap();
        let SnapshotRecord { manifest, meta } = sanitize(stored.clone(), "it").unwrap();
        assert_eq!(manifest, stored.manifest);
        let mut config = thawbox_api::Config::default();
        config.sudo = Some(false);
        config.env = stored.meta.config.env.clone();
        assert_eq!(meta, SnapshotMeta { config, remove_after: None, network: (0, None), ..stored.meta });
    }
}
