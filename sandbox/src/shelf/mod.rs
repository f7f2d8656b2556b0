//! A snapshot's place in an S3 store, and how the snapshot gets there and back. Every call blocks.
//!
//! | Key | Holds |
//! |---|---|
//! | `FOLDER/.thawbox-snapshots/records/NAME` | its [`Record`], which is written last |
//! | `FOLDER/.thawbox-snapshots/blobs/DIGEST` | the layers and images of all the folder's snapshots |

mod address;
mod object;
mod receive;

use std::sync::Arc;

use address::Address;
use object::Object;
use thawbox_machine::MAX_LAYERS;
use thawbox_protocol::text::printable;
use thawbox_s3::{Bucket, Expect};
use thawbox_snapshot::Layer;
use thawbox_store::{Digest, IoContext};

use crate::state::{Notes, Record};
use crate::{Config, Error, Host, S3};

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

/// It uses the operator's own credentials.
#[derive(Clone)]
pub struct Shelf {
    host: Host,
    address: Address,
    bucket: Arc<Bucket>,
}

impl Shelf {
    /// Whether `from` is meant as a URL, and not as the name of a saved snapshot.
    pub fn is_url(from: &str) -> bool {
        from.starts_with(address::SCHEME)
    }

    /// It makes no request.
    pub fn new(host: &Host, url: &str, store: &S3) -> Result<Self, Error> {
        let address = Address::parse(url)?;
        let bucket = Arc::new(Bucket::new(store.service()?, &address.bucket));
        thawbox_s3::check_credentials()?;
        Ok(Self { host: host.clone(), address, bucket })
    }

    /// As [`Self::new`], for a place that no sandbox mounts.
    pub fn for_pushing(host: &Host, url: &str, store: &S3) -> Result<Self, Error> {
        Address::parse(url)?.check_unmountable(store)?;
        Self::new(host, url, store)
    }

    /// Uploads the files that the store lacks, and then the record. The library must be pinned.
    pub fn push(&self, record: &Record) -> Result<Moved, Error> {
        let (blobs, manifest, mut moved) = (self.host.library().blobs(), &record.manifest, Moved::default());
        for digest in manifest.files() {
            let is_image = *digest == manifest.image;
            let blob =
                if is_image { blobs.open_for_mapping(digest)? } else { Layer::open_checked(&blobs, digest)? };
            let (object, size) =
                (self.object(digest), blob.file.metadata().doing("inspect", &blob.path)?.len());
            if object.find()? == Some(size) {
                moved.skipped += 1;
                continue;
            }
            if !is_image {
                // A damaged layer would be skipped by every later push, and spoil those snapshots too.
                Layer::verify(&blob)?;
            }
            object.upload(&blob, size)?;
            (moved.files, moved.bytes) = (moved.files + 1, moved.bytes + size);
        }
        let stored = self.bucket.put(&self.address.record_key(), &record.encode()?, Expect::Anything);
        stored.map(|_| moved).map_err(self.failed("upload"))
    }

    /// The snapshot's record, without anything that could grant a sandbox something of this host's.
    pub fn record(&self) -> Result<Record, Error> {
        let (bytes, _) = match self.bucket.get(&self.address.record_key(), MAX_RECORD) {
            Err(error) if error.is_missing() => {
                return Err(Error::NotFound("snapshot", self.address.to_string()));
            }
            found => found.map_err(self.failed("download"))?,
        };
        let url = self.address.to_string();
        // An error can quote the record.
        let record = Record::decode(&bytes, &url).and_then(|record| admit(record, &url));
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

/// Whoever can write to the store may have written `record`.
fn admit(Record { manifest, notes }: Record, url: &str) -> Result<Record, Error> {
    let refuse =
        |problem: &dyn std::fmt::Display| Error::Invalid(format!("{url} is not a valid snapshot: {problem}"));
    Config::of_shape(manifest.shape).checked().map_err(|error| refuse(&error))?;
    if manifest.memory.len().max(manifest.disk.len()) > MAX_LAYERS {
        return Err(refuse(&format!("it has more than {MAX_LAYERS} layers")));
    }
    // A new field does not pass until it is named here.
    let Notes {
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
    } = &notes;
    let (created, image) = (printable(created), printable(image));
    let sandbox = sandbox.clone().filter(|id| crate::state::is_id(id));
    Ok(Record { manifest, notes: Notes { created, image, sandbox, ..notes.for_snapshot() } })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_fixture_of_a_record_is_admitted_without_what_it_would_grant() {
        let stored = Record::decode(include_bytes!("../../fixtures/record-1"), &"it").unwrap();
        let Record { manifest, notes } = admit(stored.clone(), "it").unwrap();
        assert_eq!(manifest, stored.manifest);
        let config = Config { sudo: Some(false), env: stored.notes.config.env.clone(), ..Config::default() };
        assert_eq!(notes, Notes { config, remove_after: None, network: (0, None), ..stored.notes });
    }
}
