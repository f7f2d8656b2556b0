//! Tenants' volumes: named folders that outlast sandboxes.

pub mod files;
mod local;
mod place;
mod remote;
mod spool;
mod trash;

use std::collections::HashMap;
use std::path::PathBuf;
use std::sync::{Arc, Mutex};
use std::{fs, io};

use files::{FOLDER_MODE, Files};
use local::LocalFiles;
pub use place::{Place, VolumeMount};
use remote::RemoteFiles;
use serde::{Deserialize, Serialize};
pub use spool::Spool;
use thawbox_api::config::{S3, s3};
use thawbox_api::id::random_hex;
use thawbox_protocol::lock;
use thawbox_s3::{CredentialSource, Service};
use thawbox_state::Home;
use thawbox_store::{IoContext, create_private};
use thawbox_vmm_client::spawn_blocking;
use tokio::sync::Semaphore;
use trash::Trash;

use crate::error::ApiError;
use crate::records::{FolderRecords, NAME_DIGITS, Record, RecordStore, digits_of};

const KIND: &str = "volume";
/// An id is this, its record's digits, and a random part that tells it from an earlier volume of the same name.
const ID_PREFIX: &str = "vol_";
const NONCE_BYTES: usize = 6;
const MAX_NAME: usize = 128;
/// How many of one tenant's operations take a thread at once. The others wait.
const THREADS_PER_TENANT: usize = 16;
/// How many volumes that are not in use have their usage remembered.
const MAX_IDLE: usize = 64;

#[derive(Clone, Serialize, Deserialize)]
pub struct Volume {
    pub id: String,
    pub name: String,
    pub tenant: String,
    /// Once its files are being removed, it can only be removed again.
    is_condemned: bool,
}

pub struct Volumes {
    pub spool: Spool,
    records: Arc<dyn RecordStore>,
    place: Place,
    service: Arc<Service>,
    trash: Trash,
    /// By id.
    open: Mutex<HashMap<String, Arc<dyn Files>>>,
    /// By tenant.
    threads: Mutex<HashMap<String, Arc<Semaphore>>>,
    /// Held from counting a tenant's volumes until a new one is stored.
    creating: tokio::sync::Mutex<()>,
}

impl Volume {
    fn record(&self) -> Record {
        let content = serde_json::to_string(self).expect("it has no maps");
        Record { kind: KIND.into(), tenant: self.tenant.clone(), content }
    }
}

impl Volumes {
    /// It finishes the removals that an earlier server has left. `store` is where a cluster's bucket is.
    pub fn new(
        records: Arc<dyn RecordStore>,
        place: Place,
        home: &Home,
        store: &S3,
    ) -> Result<Self, thawbox_api::Error> {
        let folder = place::folder_in(home);
        create_private(&folder)?;
        let trash = Trash(folder.join(".trash"));
        for heap in trash.leftovers() {
            tokio::task::spawn_blocking(move || {
                trash::clear(&heap).map_err(|error| ApiError::logged(&error))
            });
        }
        Ok(Self {
            spool: Spool::new(folder.join(".uploads")),
            service: s3::service(store, CredentialSource::from_env())?,
            records,
            place,
            trash,
            open: Mutex::default(),
            threads: Mutex::default(),
            creating: Default::default(),
        })
    }

    /// The tenant may have `most`.
    pub async fn create(&self, tenant: &str, name: &str, most: usize) -> Result<Volume, ApiError> {
        let is_plain = name.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"_-".contains(&byte));
        if !is_plain || !(1..=MAX_NAME).contains(&name.len()) {
            return Err(ApiError::invalid(format!(
                "{name:?} cannot name a volume: use up to {MAX_NAME} ASCII letters, digits, _ and -"
            )));
        }
        let record_name = self.records.name_of(KIND, tenant, name);
        let id = format!("{ID_PREFIX}{}{}", digits_of(&record_name), random_hex(NONCE_BYTES)?);
        let volume = Volume { id, name: name.into(), tenant: tenant.into(), is_condemned: false };
        let taken = || ApiError::conflict(format!("there is already a volume named {name:?}"));
        let _creating = self.creating.lock().await;
        if self.records.get(&record_name).is_some() {
            return Err(taken());
        }
        if self.list(tenant).len() >= most {
            return Err(ApiError::forbidden(format!(
                "you may have at most {most} volumes: delete one first"
            )));
        }
        if let Place::Folder(folder) = self.place.clone() {
            let root = folder.join(&volume.id);
            let create = move || {
                let created = fs::create_dir(&root).and_then(|()| {
                    fs::set_permissions(&root, std::os::unix::fs::PermissionsExt::from_mode(FOLDER_MODE))?;
                    fs::File::open(folder)?.sync_all()
                });
                created.io_context("create", &root).map_err(thawbox_api::Error::from)
            };
            spawn_blocking(create).await?;
        }
        if self.records.replace(&record_name, None, Some(volume.record())).await? {
            Ok(volume)
        } else {
            Err(taken())
        }
    }

    pub fn list(&self, tenant: &str) -> Vec<Volume> {
        self.records.list(KIND, tenant).iter().filter_map(|(_, record)| decode(record)).collect()
    }

    /// Does not check ownership: the caller must.
    pub fn with_id(&self, id: &str) -> Option<Volume> {
        decode(&self.records.get(&record_name(id)?)?).filter(|volume| volume.id == id)
    }

    /// What a sandbox's request needs to mount the tenant's volume `name` on `path`.
    pub fn mount(&self, tenant: &str, name: String, path: String) -> Result<VolumeMount, ApiError> {
        let volume = self.records.get(&self.records.name_of(KIND, tenant, &name)).as_ref().and_then(decode);
        let volume =
            volume.filter(|volume| !volume.is_condemned).ok_or_else(|| ApiError::missing(KIND, &name))?;
        if !path.starts_with('/')
            || path.split('/').any(|part| part == "..")
            || path.split('/').all(|part| ["", "."].contains(&part))
        {
            return Err(ApiError::invalid(format!(
                "cannot mount {name:?} on {path:?}: give an absolute path below /, with no `..`"
            )));
        }
        Ok(VolumeMount { id: volume.id, name, path })
    }

    /// Fails if one of them has been deleted, or is being deleted.
    pub fn check_mounts(&self, mounts: &[VolumeMount]) -> Result<(), ApiError> {
        let gone =
            mounts.iter().find(|mount| self.with_id(&mount.id).is_none_or(|volume| volume.is_condemned));
        gone.map_or(Ok(()), |mount| Err(ApiError::missing(KIND, &mount.name)))
    }

    /// `check_unused` fails if a sandbox has the volume. If anything else fails, the volume stays in listings, and a
    /// second attempt goes on with it.
    pub async fn remove<F: Future<Output = Result<(), ApiError>>>(
        &self,
        volume: &Volume,
        check_unused: impl Fn() -> F,
    ) -> Result<(), ApiError> {
        check_unused().await?;
        let name = record_name(&volume.id).ok_or_else(ApiError::failed)?;
        let condemned = Volume { is_condemned: true, ..volume.clone() }.record();
        if !self.records.replace(&name, Some(&volume.record()), Some(condemned.clone())).await? {
            return Err(ApiError::conflict("the volume is being deleted by another request"));
        }
        // A sandbox that is starting meanwhile either is found now, or finds the volume condemned.
        if let Err(error) = check_unused().await {
            self.records.replace(&name, Some(&condemned), Some(volume.record())).await?;
            return Err(error);
        }
        let files = self.new_files(volume, 0);
        self.run(&volume.tenant, move || files.remove("")).await.map_err(|error| ApiError::logged(&error))?;
        self.forget_usage(volume);
        self.records.replace(&name, Some(&condemned), None).await.map(drop)
    }

    /// The files of a volume that may hold `quota` bytes.
    pub fn files(&self, volume: &Volume, quota: u64) -> Result<Arc<dyn Files>, ApiError> {
        if volume.is_condemned {
            return Err(ApiError::conflict("the volume is being deleted"));
        }
        let mut open = lock(&self.open);
        if open.len() >= MAX_IDLE {
            open.retain(|_, files| Arc::strong_count(files) > 1);
        }
        Ok(open.entry(volume.id.clone()).or_insert_with(|| self.new_files(volume, quota)).clone())
    }

    /// Has the next write measure the volume again.
    pub fn forget_usage(&self, volume: &Volume) {
        lock(&self.open).remove(&volume.id);
    }

    /// Runs `work` on one of the tenant's threads.
    pub async fn run<T: Send + 'static>(
        &self,
        tenant: &str,
        work: impl FnOnce() -> io::Result<T> + Send + 'static,
    ) -> io::Result<T> {
        let threads = lock(&self.threads)
            .entry(tenant.into())
            .or_insert_with(|| Semaphore::new(THREADS_PER_TENANT).into())
            .clone();
        let permit = threads.acquire_owned().await.expect("it is never closed");
        spawn_blocking(move || {
            let _permit = permit;
            work()
        })
        .await
    }

    fn new_files(&self, Volume { id, tenant, .. }: &Volume, quota: u64) -> Arc<dyn Files> {
        match &self.place {
            Place::Folder(folder) => Arc::new(LocalFiles::new(folder.join(id), quota, self.trash.clone())),
            Place::Bucket { bucket, folder } => {
                Arc::new(RemoteFiles::new(&self.service, bucket, place::prefix_of(folder, tenant, id), quota))
            }
        }
    }
}

/// The tenants' volumes in a home folder: each as `TENANT/NAME`, with its folder.
pub fn stored_volumes(home: &Home) -> Result<Vec<(String, PathBuf)>, thawbox_api::Error> {
    let records = FolderRecords::read_all(home)?;
    let volumes = records.values().filter(|record| record.kind == KIND).filter_map(decode);
    Ok(volumes
        .map(|Volume { id, name, tenant, .. }| (format!("{tenant}/{name}"), place::folder_in(home).join(id)))
        .collect())
}

fn record_name(id: &str) -> Option<String> {
    Some(format!("{KIND}-{}", id.strip_prefix(ID_PREFIX)?.get(..NAME_DIGITS)?))
}

fn decode(record: &Record) -> Option<Volume> {
    serde_json::from_str(&record.content).ok()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_fixture_is_read_and_written_again() {
        let record: Record = serde_json::from_str(include_str!("../../fixtures/volume-1.json")).unwrap();
        let volume = decode(&record).unwrap();
        assert_eq!(record_name(&volume.id).unwrap(), "volume-00112233445566778899aabbccddeeff");
        assert_eq!(volume.record(), record);
    }
}
