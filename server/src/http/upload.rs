//! A body that is too large to be held, and whose client must keep sending.

use std::collections::HashMap;
use std::io;
use std::sync::Mutex;
use std::time::Duration;

use axum::body::{Body, Bytes};
use futures_util::stream::{self, BoxStream};
use futures_util::{StreamExt, TryStreamExt};
use thawbox_protocol::lock;
use tokio::time::{Instant, timeout};

use super::body::too_slow;
use crate::error::ApiError;

/// How long a client may keep the server waiting for each `LEAST_BYTES` of an upload.
const SILENCE_TIMEOUT: Duration = Duration::from_secs(30);
const LEAST_BYTES: usize = 1024;

/// By tenant, the bytes of the uploads that are under way.
#[derive(Default)]
pub struct PendingUploads(Mutex<HashMap<String, u64>>);

/// Counts the bytes of one upload until it is dropped.
pub struct PendingUpload<'a> {
    all: &'a PendingUploads,
    tenant: &'a str,
    bytes: u64,
}

impl PendingUploads {
    pub fn begin<'a>(&'a self, tenant: &'a str) -> PendingUpload<'a> {
        PendingUpload { all: self, tenant, bytes: 0 }
    }
}

impl PendingUpload<'_> {
    pub fn bytes(&self) -> u64 {
        self.bytes
    }

    /// Returns the tenant's total.
    pub fn grow(&mut self, bytes: u64) -> u64 {
        self.bytes += bytes;
        *lock(&self.all.0).entry(self.tenant.into()).and_modify(|total| *total += bytes).or_insert(bytes)
    }
}

impl Drop for PendingUpload<'_> {
    fn drop(&mut self) {
        lock(&self.all.0).entry(self.tenant.into()).and_modify(|total| *total -= self.bytes);
    }
}

/// Fails once the client is too slow. The time that the guest takes does not count.
pub fn paced(body: Body) -> BoxStream<'static, io::Result<Bytes>> {
    let next = |(mut body, time_left, bytes): (axum::body::BodyDataStream, Duration, usize)| async move {
        let began = Instant::now();
        let Some(chunk) = timeout(time_left, body.try_next()).await?.map_err(io::Error::other)? else {
            return Ok(None);
        };
        let (time_left, bytes) = match bytes + chunk.len() {
            LEAST_BYTES.. => (SILENCE_TIMEOUT, 0),
            bytes => (time_left.saturating_sub(began.elapsed()), bytes),
        };
        Ok(Some((chunk, (body, time_left, bytes))))
    };
    stream::try_unfold((body.into_data_stream(), SILENCE_TIMEOUT, 0), next).boxed()
}

pub fn broken(cause: io::Error) -> ApiError {
    match cause.downcast::<ApiError>() {
        Ok(error) => error,
        Err(cause) if cause.kind() == io::ErrorKind::TimedOut => too_slow(),
        Err(cause) => ApiError::invalid(format!("the upload cannot be read: {cause}")),
    }
}
