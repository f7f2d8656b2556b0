//! Layers, images and records in S3.
//!
//! Each is uploaded under a random name, and a record lists the names of the files that it needs. So a server can come
//! to rely on an object only by uploading it, or by reading a record that names it. It tells the collector of all that
//! it has relied on since it was last asked.

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::io::Seek;
use std::ops::Range;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};
use std::sync::{Arc, Mutex, OnceLock, Weak};

use serde::Serialize;
use serde::de::DeserializeOwned;
use thawbox_api::id::random_hex;
use thawbox_protocol::lock;
use thawbox_snapshot::{Envelope, Layer, Manifest};
use thawbox_store::{Blob, Blobs, Digest, IoContext, in_parallel};

use crate::placement::CACHED_PREFIX;
use crate::{EncryptedStore, Error};

pub(crate) const FOLDER: &str = "objects/";
/// Its body is what the record is about, its content, and the name and the length of each of its files.
const ENVELOPE: Envelope = Envelope { name: "record of a cluster", magic: *b"THAWCLUS", version: 1 };
/// How many files a server lists as cached.
const MAX_CACHED: usize = 64;

type Body<T> = (String, T, BTreeMap<Digest, (String, u64)>);

/// What one server knows of the files in the store. Every call that transfers something blocks.
pub struct Files {
    store: Arc<EncryptedStore>,
    slots: Mutex<HashMap<Digest, Arc<Slot>>>,
    /// The names that are in use, or have been since the last report.
    names: Mutex<Vec<(String, Weak<str>)>>,
}

/// One layer or image.
#[derive(Default)]
struct Slot {
    /// Its name and its length, once it is in the store.
    stored: OnceLock<(Arc<str>, u64)>,
    uploading: Mutex<()>,
    /// Whether the last report found it unused, and nothing has used it since.
    is_idle: AtomicBool,
    /// When this server last had or read its bytes.
    cached_at: AtomicU64,
}

/// Keeps files from being collected, and holds open those that the store lacks.
#[derive(Default)]
pub struct Pins(BTreeMap<Digest, (Arc<Slot>, Option<Blob>)>);

/// A record in the store. Neither it nor its files are collected while this is held.
pub struct Uploaded {
    /// Its name.
    pub name: Arc<str>,
    /// The names of its files.
    pub objects: Vec<String>,
    _pins: Pins,
}

impl Files {
    /// A server knows of none at first.
    pub fn new(store: &Arc<EncryptedStore>) -> Self {
        Self { store: store.clone(), slots: Mutex::default(), names: Mutex::default() }
    }

    /// Prepares an upload of the files of these `manifests`. Those that the store lacks must be in the `folders`.
    pub fn pin(&self, manifests: &[Manifest], folders: &[Blobs]) -> Result<Pins, Error> {
        let mut pins = Pins::default();
        for manifest in manifests {
            for digest in manifest.files() {
                let open = |blobs: &Blobs| -> Result<Blob, thawbox_api::Error> {
                    let is_image = *digest == manifest.image;
                    Ok(if is_image {
                        blobs.open_for_mapping(digest)?
                    } else {
                        Layer::open_verified(blobs, digest)?
                    })
                };
                let slot = self.slot(digest);
                let holder = folders.iter().find(|blobs| blobs.path(digest).exists());
                if holder.is_some() {
                    slot.cached_at.store(crate::now(), Ordering::Relaxed);
                }
                let blob =
                    slot.stored.get().is_none().then(|| open(holder.unwrap_or(&folders[0]))).transpose()?;
                pins.0.insert(*digest, (slot, blob));
            }
        }
        Ok(pins)
    }

    /// Uploads the files that the store lacks, and then a record of them with this `content`, about `subject`.
    pub fn upload(&self, subject: &str, content: &impl Serialize, mut pins: Pins) -> Result<Uploaded, Error> {
        let upload = |(digest, (slot, blob)): &(&Digest, &(Arc<Slot>, Option<Blob>))| {
            let _uploading = lock(&slot.uploading);
            if let Some(Blob { file, path, .. }) = blob.as_ref().filter(|_| slot.stored.get().is_none()) {
                let size = file.metadata().io_context("inspect", path)?.len();
                (&*file).rewind().io_context("read", path)?;
                let name = self.put(file, size)?;
                slot.stored.get_or_init(|| (name, size));
            }
            let (name, size) = slot.stored.get().expect("a file is open unless it is stored");
            Ok::<_, Error>((**digest, (name.to_string(), *size)))
        };
        let files = BTreeMap::from_iter(in_parallel(&Vec::from_iter(&pins.0), upload)?);
        for (_, blob) in pins.0.values_mut() {
            *blob = None;
        }
        let record = ENVELOPE.wrap(&(subject, content, &files));
        let name = self.put(&record[..], record.len() as u64)?;
        Ok(Uploaded { name, objects: files.into_values().map(|(name, _)| name).collect(), _pins: pins })
    }

    /// The content of the record `name`, which must be about `subject`. Its files can be read from then on, for as
    /// long as the pins are held or a record on this host names them.
    pub fn download<T: DeserializeOwned>(&self, name: &str, subject: &str) -> Result<(T, Pins), Error> {
        let record = self.store.get(&format!("{FOLDER}{name}"))?;
        let (about, content, files): Body<T> =
            ENVELOPE.unwrap(&record, &subject).map_err(thawbox_api::Error::from)?;
        if about != subject {
            return Err(Error::Damaged(subject.into()));
        }
        let learn = |(digest, (name, size))| {
            let slot = self.slot(&digest);
            slot.stored.get_or_init(|| (self.use_name(name), size));
            (digest, (slot, None))
        };
        Ok((content, Pins(files.into_iter().map(learn).collect())))
    }

    /// The length of a layer or an image.
    pub fn size(&self, digest: &Digest) -> Result<u64, Error> {
        Ok(self.find(digest)?.1)
    }

    /// The part of `range` that it has.
    pub fn read(&self, digest: &Digest, range: Range<u64>) -> Result<Vec<u8>, Error> {
        let (name, size) = self.find(digest)?;
        let range = range.start..range.end.min(size);
        if range.is_empty() {
            return Ok(Vec::new());
        }
        self.slot(digest).cached_at.store(crate::now(), Ordering::Relaxed);
        self.store.read(&format!("{FOLDER}{name}"), range, size)
    }

    /// For the collector: every name that has been in use since the last report. `referenced` are the files that the
    /// records on this host name, if that is known.
    pub fn report(&self, referenced: Option<&BTreeSet<Digest>>) -> Vec<String> {
        // A record may have been written just after `referenced` was read, so it takes two reports to forget a file.
        lock(&self.slots).retain(|digest, slot| {
            let is_idle = Arc::strong_count(slot) == 1 && referenced.is_some_and(|all| !all.contains(digest));
            !(slot.is_idle.swap(is_idle, Ordering::Relaxed) && is_idle)
        });
        let mut names = lock(&self.names);
        let report = names.iter().map(|(name, _)| name.clone()).collect();
        names.retain(|(_, users)| users.strong_count() > 0);
        report
    }

    /// How the names begin of the files that this server has had most recently.
    pub fn cached(&self) -> Vec<String> {
        let describe = |slot: &Arc<Slot>| {
            let time = Some(slot.cached_at.load(Ordering::Relaxed)).filter(|time| *time > 0)?;
            Some((time, slot.stored.get()?.0.get(..CACHED_PREFIX)?.to_owned()))
        };
        let mut files = Vec::from_iter(lock(&self.slots).values().filter_map(describe));
        files.sort();
        files.into_iter().rev().take(MAX_CACHED).map(|(_, name)| name).collect()
    }

    fn put(&self, source: impl std::io::Read + Send, size: u64) -> Result<Arc<str>, Error> {
        let name = self.use_name(random_hex(16)?);
        self.store.put(&format!("{FOLDER}{name}"), source, size).map(|()| name)
    }

    fn use_name(&self, name: String) -> Arc<str> {
        let used = Arc::from(name.as_str());
        lock(&self.names).push((name, Arc::downgrade(&used)));
        used
    }

    fn slot(&self, digest: &Digest) -> Arc<Slot> {
        let mut slots = lock(&self.slots);
        let slot = slots.entry(*digest).or_default();
        slot.is_idle.store(false, Ordering::Relaxed);
        slot.clone()
    }

    fn find(&self, digest: &Digest) -> Result<(Arc<str>, u64), Error> {
        let stored = lock(&self.slots).get(digest).and_then(|slot| slot.stored.get().cloned());
        stored.ok_or_else(|| Error::Damaged(format!("the file {digest}")))
    }
}

#[cfg(test)]
mod tests {
    use thawbox_s3::{Bucket, CredentialSource, Service, StoreSettings};
    use thawbox_state::SandboxBundle;

    use super::*;
    use crate::MasterKey;
    use crate::cipher::Cipher;

    #[test]
    fn the_fixture_of_a_record_opens() {
        let key = MasterKey::new(&"0123456789abcdef".repeat(2), "a").unwrap();
        let cipher = Cipher::new(key.derive(&["object", "objects/record"]));
        let record = cipher.decrypt_whole(include_bytes!("../fixtures/record-1").into()).unwrap();
        let (subject, bundle, files): Body<SandboxBundle> = ENVELOPE.unwrap(&record, &"it").unwrap();
        assert_eq!(subject, "the bundle of sandbox 5f1c0e9a7b42");
        assert!(bundle.is_paused());
        assert_eq!(files, [(Digest([7; 32]), ("layer".into(), 100))].into());
    }

    #[test]
    fn a_name_is_reported_until_one_report_after_its_last_use() {
        let service = Arc::new(Service::new(StoreSettings::default(), CredentialSource::from_env()));
        let key = MasterKey::new(&"a".repeat(32), "a").unwrap();
        let files =
            Files::new(&Arc::new(EncryptedStore::new(Bucket::new(service, "unused"), String::new(), &key)));
        let digest = Digest::of(b"layer");
        let nothing = BTreeSet::new();
        let pin = files.slot(&digest);
        pin.stored.get_or_init(|| (files.use_name("layer".into()), 1));
        drop(files.use_name("record".into()));
        assert_eq!(files.report(Some(&nothing)), ["layer", "record"]);
        assert_eq!(files.report(Some(&nothing)), ["layer"]);

        drop(pin);
        for referenced in [None, None, Some(&nothing), Some(&[digest].into()), Some(&nothing)] {
            assert_eq!(files.report(referenced), ["layer"]);
            assert_eq!(files.size(&digest).unwrap(), 1);
        }
        assert_eq!(files.report(Some(&nothing)), ["layer"]);
        assert!(files.size(&digest).is_err() && files.report(Some(&nothing)).is_empty());
    }
}
