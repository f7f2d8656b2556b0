//! Tenants' secrets, which are encrypted wherever they are stored.
//!
//! A tenant stores a secret under a name. A sandbox's [`Credentials`] say where that goes, or hold a value of their own.

mod credentials;
mod key;
#[cfg(test)]
mod tests;

use std::collections::BTreeMap;
use std::sync::Arc;

pub use credentials::{Credentials, SealedCredentials};
pub use key::load_key;
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use thawbox_api::id::random_hex;
use thawbox_cluster::MasterKey;
use tokio::sync::watch;

use crate::error::ApiError;
use crate::records::{NAME_DIGITS, Record, RecordStore, digits_of};
use crate::time::{self, UnixMillis};

const KIND: &str = "secret";
const ID_PREFIX: &str = "sec_";
/// In a reference, what comes before a record's digits and its secret's `nonce`.
const RANDOM_PREFIX: &str = "v2.";
const NONCE_BYTES: usize = 16;
const MAX_NAME: usize = 128;
const MAX_VALUE: usize = 16 << 10;
const MAX_METADATA: usize = 8 << 10;

/// Every method takes a tenant, and reaches only that one's secrets.
pub struct Vault {
    records: Arc<dyn RecordStore>,
    key: MasterKey,
    /// Held from counting a tenant's secrets until a new one is stored.
    creating: tokio::sync::Mutex<()>,
}

#[derive(Serialize, Deserialize)]
pub struct Secret {
    pub id: String,
    pub name: String,
    value: String,
    /// From 1. Only the latest value is kept.
    pub version: u64,
    pub metadata: BTreeMap<String, String>,
    pub created: UnixMillis,
    pub updated: UnixMillis,
    /// With one, a reference must have it, and the name is not enough.
    nonce: Option<String>,
}

/// A secret's next value. Without `metadata`, that stays as it is.
pub struct SecretUpdate {
    pub value: String,
    pub metadata: Option<BTreeMap<String, String>>,
}

impl Secret {
    pub fn is_randomized(&self) -> bool {
        self.nonce.is_some()
    }

    /// What stands for it in a sandbox's credentials.
    pub fn placeholder(&self) -> String {
        format!("{}{}}}", credentials::REFERENCE, self.reference())
    }

    fn reference(&self) -> String {
        let random = |nonce| format!("{RANDOM_PREFIX}{}{nonce}", self.id.trim_start_matches(ID_PREFIX));
        self.nonce.as_ref().map_or_else(|| self.name.clone(), random)
    }
}

impl Vault {
    pub fn new(records: Arc<dyn RecordStore>, key: MasterKey) -> Self {
        Self { records, key, creating: Default::default() }
    }

    /// The tenant may have `most`.
    pub async fn create(
        &self,
        tenant: &str,
        name: &str,
        first: SecretUpdate,
        is_randomized: bool,
        most: usize,
    ) -> Result<Secret, ApiError> {
        let name = check_name(name)?;
        let record_name = self.record_name(tenant, &name);
        let secret = Secret {
            id: format!("{ID_PREFIX}{}", digits_of(&record_name)),
            value: check_value(&first.value)?,
            version: 1,
            metadata: check_metadata(first.metadata.unwrap_or_default())?,
            created: time::now(),
            updated: time::now(),
            nonce: is_randomized.then(|| random_hex(NONCE_BYTES)).transpose()?,
            name,
        };
        let _creating = self.creating.lock().await;
        let taken = || ApiError::conflict(format!("there is already a secret named {:?}", secret.name));
        // One that an earlier key has encrypted is replaced.
        let old = self.records.get(&record_name);
        if self.load(tenant, &record_name).is_some() {
            return Err(taken());
        }
        if old.is_none() && self.records.list(KIND, tenant).len() >= most {
            return Err(ApiError::forbidden(format!(
                "you may have at most {most} secrets: delete one first"
            )));
        }
        let new = self.record_of(tenant, &record_name, &secret)?;
        if self.records.replace(&record_name, old.as_ref(), Some(new)).await? {
            Ok(secret)
        } else {
            Err(taken())
        }
    }

    pub fn get(&self, tenant: &str, id_or_name: &str) -> Result<Secret, ApiError> {
        Ok(self.find(tenant, id_or_name)?.2)
    }

    pub fn list(&self, tenant: &str) -> Vec<Secret> {
        let records = self.records.list(KIND, tenant);
        records.iter().filter_map(|(name, record)| self.open(name, &record.content)).collect()
    }

    /// Running sandboxes get the value afterwards.
    pub async fn update(
        &self,
        tenant: &str,
        id_or_name: &str,
        next: SecretUpdate,
    ) -> Result<Secret, ApiError> {
        let value = check_value(&next.value)?;
        let metadata = next.metadata.map(check_metadata).transpose()?;
        loop {
            let (name, old, secret) = self.find(tenant, id_or_name)?;
            let secret = Secret {
                value: value.clone(),
                version: secret.version + 1,
                metadata: metadata.clone().unwrap_or(secret.metadata),
                updated: time::now(),
                ..secret
            };
            if self.records.replace(&name, Some(&old), Some(self.record_of(tenant, &name, &secret)?)).await? {
                return Ok(secret);
            }
        }
    }

    pub async fn remove(&self, tenant: &str, id_or_name: &str) -> Result<(), ApiError> {
        loop {
            let (name, old, _) = self.find(tenant, id_or_name)?;
            if self.records.replace(&name, Some(&old), None).await? {
                return Ok(());
            }
        }
    }

    /// Tells of each change to any secret.
    pub fn changes(&self) -> watch::Receiver<()> {
        self.records.subscribe()
    }

    /// The secret that the inside of a placeholder refers to.
    fn referred_to(&self, tenant: &str, reference: &str) -> Option<Secret> {
        let reference = reference.to_lowercase();
        let name = match reference.strip_prefix(RANDOM_PREFIX) {
            Some(random) => format!("{KIND}-{}", random.get(..NAME_DIGITS)?),
            None => self.record_name(tenant, &reference),
        };
        self.load(tenant, &name).map(|(_, secret)| secret).filter(|secret| secret.reference() == reference)
    }

    fn find(&self, tenant: &str, id_or_name: &str) -> Result<(String, Record, Secret), ApiError> {
        let name = self.record_name(tenant, id_or_name);
        let (record, secret) = self.load(tenant, &name).ok_or_else(|| ApiError::missing(KIND, id_or_name))?;
        Ok((name, record, secret))
    }

    fn record_name(&self, tenant: &str, id_or_name: &str) -> String {
        match id_or_name.strip_prefix(ID_PREFIX) {
            Some(digits) => format!("{KIND}-{digits}"),
            None => self.records.name_of(KIND, tenant, &id_or_name.to_lowercase()),
        }
    }

    fn load(&self, tenant: &str, name: &str) -> Option<(Record, Secret)> {
        let record = self.records.get(name).filter(|record| record.tenant == tenant)?;
        self.open(name, &record.content).map(|secret| (record, secret))
    }

    fn record_of(&self, tenant: &str, name: &str, secret: &Secret) -> Result<Record, ApiError> {
        Ok(Record { kind: KIND.into(), tenant: tenant.into(), content: self.seal(name, secret)? })
    }

    fn seal(&self, subject: &str, content: &impl Serialize) -> Result<String, ApiError> {
        Ok(self.key.seal(subject, &serde_json::to_vec(content).expect("all keys of its maps are strings"))?)
    }

    fn open<T: DeserializeOwned>(&self, subject: &str, sealed: &str) -> Option<T> {
        serde_json::from_slice(&self.key.open(subject, sealed)?).ok()
    }
}

/// No error quotes the name, which may be the value by mistake.
fn check_name(name: &str) -> Result<String, ApiError> {
    let name = name.to_lowercase();
    let is_plain = name.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"_-.".contains(&byte));
    let is_reserved = [ID_PREFIX, RANDOM_PREFIX, "."].iter().any(|prefix| name.starts_with(prefix));
    if is_plain && !is_reserved && (1..=MAX_NAME).contains(&name.len()) {
        return Ok(name);
    }
    Err(ApiError::invalid(format!(
        "a secret's name is up to {MAX_NAME} ASCII letters, digits, _, - and ., and does not begin with a dot, \
         {ID_PREFIX} or {RANDOM_PREFIX}"
    )))
}

/// A value that was read from a file loses the byte-order mark and the white space around it.
fn check_value(value: &str) -> Result<String, ApiError> {
    let value = value.trim_start_matches('\u{feff}').trim();
    if !(1..=MAX_VALUE).contains(&value.len()) {
        return Err(ApiError::invalid(format!("a secret's value has from 1 to {MAX_VALUE} bytes")));
    }
    if value.contains(char::is_control) {
        return Err(ApiError::invalid(
            "a secret goes in a header, so it can have no line break or control character",
        ));
    }
    Ok(value.into())
}

fn check_metadata(metadata: BTreeMap<String, String>) -> Result<BTreeMap<String, String>, ApiError> {
    if metadata.iter().map(|(key, value)| key.len() + value.len()).sum::<usize>() > MAX_METADATA {
        return Err(ApiError::invalid(format!("a secret's metadata can have at most {MAX_METADATA} bytes")));
    }
    Ok(metadata)
}
