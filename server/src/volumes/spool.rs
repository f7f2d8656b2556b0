//! Holds an upload in a file until all of it has arrived, so that one that breaks off changes nothing.

use std::collections::HashMap;
use std::io::Write;
use std::path::PathBuf;
use std::sync::Mutex;

use axum::body::Body;
use axum::http::StatusCode;
use futures_util::TryStreamExt;
use thawbox_api::config::Size;
use thawbox_protocol::lock;
use thawbox_store::AtomicFile;
use tokio::task::block_in_place;

use crate::error::ApiError;
use crate::http::upload::{broken, paced};

pub struct Spool {
    folder: PathBuf,
    /// How many bytes each tenant has waiting.
    held: Mutex<HashMap<String, u64>>,
}

/// Counts an upload's bytes until it is dropped.
pub struct SpoolPermit<'a> {
    spool: &'a Spool,
    tenant: &'a str,
    bytes: u64,
}

impl Spool {
    pub fn new(folder: PathBuf) -> Self {
        AtomicFile::sweep(&folder);
        Self { folder, held: Mutex::default() }
    }

    /// One upload may have `quota` bytes, and so may all of the tenant's together.
    pub async fn receive<'a>(
        &'a self,
        tenant: &'a str,
        body: Body,
        quota: u64,
    ) -> Result<(AtomicFile, SpoolPermit<'a>), ApiError> {
        let too_large = || {
            ApiError::new(
                StatusCode::INSUFFICIENT_STORAGE,
                format!("the file is larger than the volume's quota of {}", Size(quota)),
            )
        };
        if axum::body::HttpBody::size_hint(&body).lower() > quota {
            return Err(too_large());
        }
        let mut file =
            block_in_place(|| AtomicFile::new(&self.folder)).map_err(|error| ApiError::logged(&error))?;
        let mut permit = SpoolPermit { spool: self, tenant, bytes: 0 };
        let mut chunks = paced(body);
        while let Some(chunk) = chunks.try_next().await.map_err(broken)? {
            let held = permit.grow(chunk.len() as u64);
            if permit.bytes > quota {
                return Err(too_large());
            }
            if held > quota {
                return Err(ApiError::full(format!(
                    "you may have at most {} of uploads under way",
                    Size(quota)
                )));
            }
            block_in_place(|| file.write_all(&chunk)).map_err(|error| ApiError::logged(&error))?;
        }
        Ok((file, permit))
    }
}

impl SpoolPermit<'_> {
    /// Returns what the tenant then holds.
    fn grow(&mut self, bytes: u64) -> u64 {
        self.bytes += bytes;
        *lock(&self.spool.held).entry(self.tenant.into()).and_modify(|held| *held += bytes).or_insert(bytes)
    }
}

impl Drop for SpoolPermit<'_> {
    fn drop(&mut self) {
        lock(&self.spool.held).entry(self.tenant.into()).and_modify(|held| *held -= self.bytes);
    }
}
