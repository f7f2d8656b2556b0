//! Answers a fork or a save that is sent again under one `Idempotency-Key` as it was answered the first time.

use std::collections::{BTreeMap, VecDeque};
use std::sync::{Arc, Mutex};

use axum::http::HeaderMap;
use serde_json::Value;
use thawbox_protocol::lock;
use tokio::sync::OnceCell;

use crate::error::ApiError;

const MAX_KEY: usize = 255;
/// How many of each tenant's latest keys are remembered.
const MAX_KEYS: usize = 256;

/// By tenant.
#[derive(Default)]
pub struct Replays(Mutex<BTreeMap<String, VecDeque<Arc<Entry>>>>);

struct Entry {
    key: String,
    /// A hash of the request.
    request: String,
    answer: OnceCell<Value>,
}

/// The request's `Idempotency-Key`, if it has one.
pub fn key_in(headers: &HeaderMap) -> Result<Option<&str>, ApiError> {
    let Some(key) = headers.get("idempotency-key") else { return Ok(None) };
    let key = key.to_str().ok().filter(|key| (1..=MAX_KEY).contains(&key.len()));
    key.map(Some).ok_or_else(|| ApiError::invalid("an Idempotency-Key is 1 to 255 characters of ASCII"))
}

impl Replays {
    /// Does `work`, unless it has succeeded under the key in `headers` before.
    pub async fn once(
        &self,
        tenant: &str,
        headers: &HeaderMap,
        request: String,
        work: impl Future<Output = Result<Value, ApiError>>,
    ) -> Result<Value, ApiError> {
        let Some(key) = key_in(headers)? else { return work.await };
        let entry = {
            let mut all = lock(&self.0);
            let own = all.entry(tenant.into()).or_default();
            own.iter().find(|entry| entry.key == key).cloned().unwrap_or_else(|| {
                let entry =
                    Arc::new(Entry { key: key.into(), request: request.clone(), answer: OnceCell::new() });
                own.truncate(MAX_KEYS - 1);
                own.push_front(entry.clone());
                entry
            })
        };
        if entry.request != request {
            return Err(ApiError::conflict("that Idempotency-Key has been used for a different request"));
        }
        entry.answer.get_or_try_init(|| work).await.cloned()
    }
}
