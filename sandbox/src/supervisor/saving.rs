//! Saves and pauses.

use std::sync::atomic::Ordering;

use serde_json::json;
use thawbox_audit::Source;
use thawbox_machine::{After, Snapshot};
use thawbox_protocol::agent::Op;

use super::Supervisor;
use crate::Error;
use crate::state::{self, Notes, Record};

impl Supervisor {
    /// Saves the sandbox, which carries on. Its files are kept until it ends or is saved again.
    pub(super) async fn save(&self) -> Result<Record, Error> {
        let _turn = self.saving.lock().await;
        self.machine.fetch_rest().await?;
        let _pin = self.library.pin().await?;
        // No command may run in a copy before that has been woken.
        let saved = async {
            self.machine.ask(Op::Freeze).await?;
            self.flush().await?;
            Ok::<_, Error>(self.machine.save(&self.library.blobs(), After::Resume).await?)
        };
        let saved = saved.await;
        let thawed = self.machine.ask(Op::Thaw).await;
        let record = self.record(saved?, None)?;
        self.journal.record(Source::Supervisor, "save", json!({ "bytes": record.notes.size }));
        thawed?;
        Ok(record)
    }

    /// Stores the sandbox and ends it. If that fails, it carries on.
    pub(super) async fn pause(&self) -> Result<(), Error> {
        let _departure = self.lease.start_departure();
        let _turn = self.saving.lock().await;
        self.machine.fetch_rest().await?;
        let pin = self.library.pin().await?;
        // A guest cannot refuse to be paused.
        let _ = self.machine.ask(Op::Freeze).await;
        // What cannot be uploaded now is in the snapshot, and is uploaded when its file is closed.
        let _ = self.flush().await;
        // It must not run again, or it could confirm an upload that the snapshot does not hold.
        let saved = self.machine.save(&self.library.blobs(), After::Stay).await.map_err(Error::from);
        let record = saved.and_then(|snapshot| self.record(snapshot, self.purpose.get().copied()));
        let stored = record.and_then(|record| self.with_entry(|entry| entry.set_paused(&record)));
        drop(pin);
        if stored.is_ok() {
            self.end("it was paused");
        } else if self.machine.monitor.resume().await.is_ok() {
            let _ = self.machine.ask(Op::Thaw).await;
        }
        stored
    }

    fn record(&self, snapshot: Snapshot, remove_after: Option<u32>) -> Result<Record, Error> {
        let notes = Notes {
            created: state::now(),
            image: self.image.name.clone(),
            settings: self.image.settings.clone(),
            size: snapshot.added_bytes,
            config: self.current_config(),
            network: self.wiring.gate.legacy(),
            has_own_rules: self.wiring.has_own_rules.load(Ordering::SeqCst),
            commands: self.commands().clone(),
            remove_after,
            sandbox: Some(self.id.clone()),
            tenant: self.config.tenant.clone(),
            is_published: false,
            s3_user: self.config.s3.user.clone(),
            s3_org: self.config.s3.org.clone(),
        };
        let record = Record { manifest: snapshot.manifest, notes };
        self.with_entry(|entry| entry.set_base(&record))?;
        Ok(record)
    }
}
