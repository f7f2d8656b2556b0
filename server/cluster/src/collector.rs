//! Deletes the layers, images and records that nothing needs.
//!
//! A collection lists the store, then the objects in Kubernetes, and then asks every server what it has used since it
//! was last asked. An upload counts from before its first byte, so one that was listed is either finished with or
//! reported. A server may still act on an object that was deleted just before the listing, so an object in the store
//! is deleted only if two collections in a row have found it unneeded.

use std::collections::HashSet;
use std::sync::Arc;

use thawbox_store::in_parallel;
use thawbox_vmm_client::spawn_blocking;

use crate::files::FOLDER;
use crate::{EncryptedStore, Error};

/// One server's series of collections.
#[derive(Default)]
pub struct Collector {
    /// What the last one found unneeded.
    suspects: HashSet<String>,
}

impl Collector {
    /// Returns how many objects it has deleted. `needed` is not polled before the store has been listed.
    pub async fn collect<E: From<Error>>(
        &mut self,
        store: &Arc<EncryptedStore>,
        needed: impl Future<Output = Result<HashSet<String>, E>>,
    ) -> Result<usize, E> {
        // A collection that fails has used up the servers' reports, so the series starts again.
        let suspects = std::mem::take(&mut self.suspects);
        let lister = store.clone();
        let listed = spawn_blocking(move || lister.list(FOLDER)).await?;
        let needed = needed.await?;
        let unneeded = listed.into_iter().map(|object| object.name).filter(|name| !needed.contains(name));
        let (garbage, new): (Vec<_>, Vec<_>) = unneeded.partition(|name| suspects.contains(name));
        self.suspects = new.into_iter().collect();
        let store = store.clone();
        let deleted =
            spawn_blocking(move || in_parallel(&garbage, |name| store.delete(&format!("{FOLDER}{name}"))));
        Ok(deleted.await?.len())
    }
}
