//! The archives that clients upload for a build's `COPY` steps, to addresses that carry their own authority.

use std::io::Write;

use axum::body::Body;
use axum::http::StatusCode;
use base64::prelude::{BASE64_URL_SAFE_NO_PAD, Engine};
use futures_util::TryStreamExt;
use thawbox_api::config::Size;
use thawbox_api::error::system_error;
use thawbox_state::{BuildCache, CachedFile};
use tokio::task::block_in_place;

use crate::error::ApiError;
use crate::http::upload::{PendingUploads, broken, paced};
use crate::time::{self, UnixMillis};

/// How the path of an upload begins.
pub const UPLOADS: &str = "/uploads/";
const VALID_MILLIS: u64 = 3_600_000;

pub struct Uploads {
    /// It signs the addresses.
    key: [u8; 32],
    pending: PendingUploads,
}

impl Uploads {
    pub fn new(signing_key: &[u8; 32]) -> Self {
        Self { key: blake3::keyed_hash(signing_key, b"uploads").into(), pending: PendingUploads::default() }
    }

    /// The path to which anybody can upload the tenant's archive `name` for the next hour.
    pub fn path_for(&self, tenant: &str, name: &str) -> String {
        let grant = serde_json::json!([tenant, name, time::now() + VALID_MILLIS]).to_string();
        let signature = blake3::keyed_hash(&self.key, grant.as_bytes());
        format!("{UPLOADS}{}.{signature}", BASE64_URL_SAFE_NO_PAD.encode(grant))
    }

    /// The tenant and the name that the rest of such a path stands for.
    pub fn check(&self, token: &str) -> Result<(String, String), ApiError> {
        let read = || {
            let (grant, signature) = token.split_once('.')?;
            let grant = BASE64_URL_SAFE_NO_PAD.decode(grant).ok()?;
            // Hashes are compared in constant time.
            (blake3::keyed_hash(&self.key, &grant) == signature.parse::<blake3::Hash>().ok()?)
                .then_some(())?;
            let (tenant, name, until): (String, String, UnixMillis) = serde_json::from_slice(&grant).ok()?;
            (time::now() <= until).then_some((tenant, name))
        };
        read().ok_or_else(|| ApiError::unauthorized("the upload's address is not valid, or has expired"))
    }

    /// All of a tenant's uploads that are under way may have `limit` bytes, and so may its cache afterwards.
    pub async fn receive(
        &self,
        cache: &BuildCache,
        (tenant, name): (&str, &str),
        body: Body,
        limit: u64,
    ) -> Result<(), ApiError> {
        let mut file = cache.new_file(CachedFile::Upload)?;
        let mut pending = self.pending.begin(tenant);
        let mut chunks = paced(body);
        while let Some(chunk) = chunks.try_next().await.map_err(broken)? {
            if pending.grow(chunk.len() as u64) > limit {
                let message = format!("your uploads are larger than your build cache of {}", Size(limit));
                return Err(ApiError::new(StatusCode::PAYLOAD_TOO_LARGE, message));
            }
            block_in_place(|| file.write_all(&chunk)).map_err(system_error("store an upload"))?;
        }
        Ok(block_in_place(|| cache.store(CachedFile::Upload, name, file).and_then(|()| cache.prune(limit)))?)
    }
}
