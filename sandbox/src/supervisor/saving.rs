//! Saves and pauses.

use thawbox_protocol::agent::Op;

use super::Supervisor;
use crate::Error;
use crate::state::{self, Notes, Record};

impl Supervisor {
    /// Saves the sandbox, which carries on. Its files are kept until it ends or is saved again.
    pub(super) async fn save(&self) -> Result<Record, Error> {
        let _turn = self.saving.lock().await;
        let _pin = self.library.pin().await?;
        let saved = self.freeze_and_save().await;
        let thawed = self.machine.ask(Op::Thaw).await;
        let record = saved?;
        thawed?;
        Ok(record)
    }

    /// Stores the sandbox and ends it. If that fails, it carries on.
    pub(super) async fn pause(&self) -> Result<(), Error> {
        let _turn = self.saving.lock().await;
        let pin = self.library.pin().await?;
        let stored = self
            .freeze_and_save()
            .await
            .and_then(|record| self.with_entry(|entry| entry.set_paused(&record)));
        drop(pin);
        match stored {
            Ok(()) => self.end("it was paused"),
            Err(_) => drop(self.machine.ask(Op::Thaw).await),
        }
        stored
    }

    async fn freeze_and_save(&self) -> Result<Record, Error> {
        let snapshot = self.machine.freeze_and_save(&self.library.blobs()).await?;
        let (image, config) = (self.image.clone(), self.config.clone());
        let notes = Notes { created: state::now(), image, size: snapshot.added_bytes, config };
        let record = Record { manifest: snapshot.manifest, notes };
        self.with_entry(|entry| entry.set_base(&record))?;
        Ok(record)
    }
}
