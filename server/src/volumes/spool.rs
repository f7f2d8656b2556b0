//! Holds an upload in a file until all of it has arrived, so that one that breaks off changes nothing.

use std::io::Write;
use std::path::PathBuf;

use axum::body::Body;
use axum::http::StatusCode;
use futures_util::TryStreamExt;
use thawbox_api::config::Size;
use thawbox_store::AtomicFile;
use tokio::task::block_in_place;

use crate::error::ApiError;
use crate::http::upload::{PendingUpload, PendingUploads, broken, paced};

pub struct Spool {
    folder: PathBuf,
    pending: PendingUploads,
}

impl Spool {
    pub fn new(folder: PathBuf) -> Self {
        AtomicFile::sweep(&folder);
        Self { folder, pending: PendingUploads::default() }
    }

    /// One upload may have `quota` bytes, and so may all of the tenant's together.
    pub async fn receive<'a>(
        &'a self,
        tenant: &'a str,
        body: Body,
        quota: u64,
    ) -> Result<(AtomicFile, PendingUpload<'a>), ApiError> {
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
        let mut permit = self.pending.begin(tenant);
        let mut chunks = paced(body);
        while let Some(chunk) = chunks.try_next().await.map_err(broken)? {
            let held = permit.grow(chunk.len() as u64);
            if permit.bytes() > quota {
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
