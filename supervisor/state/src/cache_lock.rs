//! Keeps `thawbox prune` from removing what a start or a build is about to open.

use thawbox_api::Error;
use thawbox_store::{Cache, IoContext};

use crate::home::{FileLock, lock_shared, open_private};

/// A lock on the user's caches, until it is dropped.
pub struct CacheLock(#[expect(dead_code, reason = "it is only dropped")] FileLock);

impl CacheLock {
    /// For using the caches. It waits while they are being pruned.
    pub async fn shared(cache: &Cache) -> Result<Self, Error> {
        lock_shared(cache.folder()).await.map(Self)
    }

    /// For pruning them. If they are in use, it calls `on_wait` and blocks.
    pub fn exclusive(cache: &Cache, on_wait: impl FnOnce()) -> Result<Self, Error> {
        let file = open_private(cache.folder())?;
        if file.try_lock().is_err() {
            on_wait();
            file.lock().io_context("lock", cache.folder())?;
        }
        Ok(Self(FileLock(file)))
    }
}
