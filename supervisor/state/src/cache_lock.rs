//! Keeps `thawbox prune` from removing what a start or a build is about to open.

use std::fs::File;

use thawbox_api::Error;
use thawbox_store::{Cache, IoContext, create_private};
use thawbox_vmm_client::spawn_blocking;

use crate::home::FileLock;

/// A lock on the user's caches, until it is dropped.
pub struct CacheLock(#[expect(dead_code, reason = "it is only dropped")] FileLock);

impl CacheLock {
    /// For using the caches. It waits while they are being pruned.
    pub async fn shared(cache: &Cache) -> Result<Self, Error> {
        let file = open(cache)?;
        if file.try_lock_shared().is_ok() {
            return Ok(Self(FileLock(file)));
        }
        let locked = spawn_blocking(move || file.lock_shared().map(|()| Self(FileLock(file)))).await;
        Ok(locked.io_context("lock", cache.folder())?)
    }

    /// For pruning them. If they are in use, it calls `on_wait` and blocks.
    pub fn exclusive(cache: &Cache, on_wait: impl FnOnce()) -> Result<Self, Error> {
        let file = open(cache)?;
        if file.try_lock().is_err() {
            on_wait();
            file.lock().io_context("lock", cache.folder())?;
        }
        Ok(Self(FileLock(file)))
    }
}

fn open(cache: &Cache) -> Result<File, Error> {
    create_private(cache.folder())?;
    Ok(File::open(cache.folder()).io_context("open", cache.folder())?)
}
