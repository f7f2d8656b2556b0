//! The records of a single server: one file of JSON for each.

use std::collections::HashMap;
use std::fs::{self, File};
use std::path::PathBuf;
use std::sync::Mutex;

use futures_util::future::BoxFuture;
use thawbox_api::Error;
use thawbox_protocol::lock;
use thawbox_state::Home;
use thawbox_store::{AtomicFile, IoContext, create_private};
use tokio::sync::watch;
use tokio::task::block_in_place;

use super::{NAME_DIGITS, Record, RecordStore};
use crate::error::ApiError;

const FOLDER: &str = "records";

pub struct FolderRecords {
    folder: PathBuf,
    records: Mutex<HashMap<String, Record>>,
    /// Held from a comparison until its write is stored, while reads go on.
    writing: tokio::sync::Mutex<()>,
    changed: watch::Sender<()>,
}

impl FolderRecords {
    /// A file that cannot be read is an error: its name would otherwise seem free.
    pub fn open(home: &Home) -> Result<Self, Error> {
        let folder = home.path().join(FOLDER);
        create_private(&folder)?;
        Ok(Self {
            folder,
            records: Mutex::new(Self::read_all(home)?),
            writing: Default::default(),
            changed: Default::default(),
        })
    }

    /// By name. It changes nothing, so it needs no server.
    pub fn read_all(home: &Home) -> Result<HashMap<String, Record>, Error> {
        let folder = home.path().join(FOLDER);
        let mut records = HashMap::new();
        if !folder.exists() {
            return Ok(records);
        }
        for entry in fs::read_dir(&folder).io_context("list", &folder)? {
            let name = entry.io_context("list", &folder)?.file_name().to_string_lossy().into_owned();
            let path = folder.join(&name);
            if !name.starts_with('.') {
                let record = fs::read(&path).and_then(|json| Ok(serde_json::from_slice(&json)?));
                records.insert(name, record.io_context("read", &path)?);
            }
        }
        Ok(records)
    }

    fn store(&self, name: &str, record: Option<&Record>) -> Result<(), Error> {
        let path = self.folder.join(name);
        match record {
            Some(record) => {
                AtomicFile::write_whole(&path, &serde_json::to_vec(record).expect("it has no maps"))?
            }
            None => {
                let removed = fs::remove_file(&path).and_then(|()| File::open(&self.folder)?.sync_all());
                removed.io_context("remove", &path)?;
            }
        }
        Ok(())
    }
}

impl RecordStore for FolderRecords {
    fn name_of(&self, kind: &str, tenant: &str, name: &str) -> String {
        let hash = blake3::hash(format!("{kind}/{tenant}/{name}").as_bytes());
        format!("{kind}-{}", &hash.to_hex()[..NAME_DIGITS])
    }

    fn get(&self, name: &str) -> Option<Record> {
        lock(&self.records).get(name).cloned()
    }

    fn list(&self, kind: &str, tenant: &str) -> Vec<(String, Record)> {
        let records = lock(&self.records);
        let own = records.iter().filter(|(_, record)| record.kind == kind && record.tenant == tenant);
        own.map(|(name, record)| (name.clone(), record.clone())).collect()
    }

    fn replace<'a>(
        &'a self,
        name: &'a str,
        old: Option<&'a Record>,
        new: Option<Record>,
    ) -> BoxFuture<'a, Result<bool, ApiError>> {
        Box::pin(async move {
            let _writing = self.writing.lock().await;
            if self.get(name).as_ref() != old {
                return Ok(false);
            }
            block_in_place(|| self.store(name, new.as_ref()))?;
            match new {
                Some(record) => lock(&self.records).insert(name.into(), record),
                None => lock(&self.records).remove(name),
            };
            self.changed.send_replace(());
            Ok(true)
        })
    }

    fn subscribe(&self) -> watch::Receiver<()> {
        self.changed.subscribe()
    }
}
