//! Snapshots on their way to and from S3.

use thawbox_machine::unblock;

use super::Host;
use crate::shelf::{Moved, Shelf};
use crate::{Error, S3};

impl Host {
    /// Uploads a saved snapshot to `s3://BUCKET/[FOLDER/]NAME`, with those of its parents' layers and its image
    /// that the folder lacks. It replaces a snapshot at that URL. The URL then serves as [`crate::Config::from`].
    ///
    /// A URL under `users/`, `orgs/`, `public/`, `tenants/` or a mount of `store` is refused.
    pub async fn push_snapshot(&self, name: &str, url: &str, store: &S3) -> Result<Moved, Error> {
        let shelf = Shelf::for_pushing(self, url, store)?;
        let pin = self.library().pin().await?;
        let record = self.library().load(name)?;
        unblock(move || {
            let _pin = pin;
            shelf.push(&record)
        })
        .await
    }

    /// Saves the snapshot at `url` under `name`. It downloads the files that this host lacks, and verifies them.
    pub async fn pull_snapshot(
        &self,
        url: &str,
        name: &str,
        store: &S3,
        replace: bool,
    ) -> Result<Moved, Error> {
        let (shelf, library, name) = (Shelf::new(self, url, store)?, self.library(), name.to_owned());
        library.check_vacancy(&name, replace)?;
        let replaced = library.load(&name).ok();
        let pin = library.pin().await?;
        let moved = unblock(move || {
            let _pin = pin;
            let record = shelf.record()?;
            let moved = shelf.pull(&record.manifest)?;
            library.store(&name, &record, replace).map(|()| moved)
        });
        let moved = moved.await?;
        self.release(replaced).await;
        Ok(moved)
    }
}
