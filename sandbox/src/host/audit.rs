//! Reading audit logs, whether or not their sandboxes still exist.

use std::time::Duration;

use thawbox_audit::{END, Head, PAUSE, Reader, Record, Verified, defuse};
use thawbox_machine::unblock;

use super::Host;
use crate::state::{Registry, is_id};
use crate::{AuditInfo, Error};

const POLL: Duration = Duration::from_millis(100);
/// Every so many polls, a follower looks whether the supervisor has died.
const POLLS_PER_LOOK: u32 = 20;

/// An audit log that is open for reading.
pub struct AuditReader {
    id: String,
    reader: Reader,
    registry: Registry,
    has_ended: bool,
}

/// An audit log whose chain is whole.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct AuditVerdict {
    /// How many records it has.
    pub records: u64,
    /// The hash of the last. Whoever keeps it elsewhere can later prove that the log was not rewritten up to there.
    pub hash: String,
}

impl Host {
    /// All audit logs, oldest first.
    pub fn audit_logs(&self) -> Result<Vec<AuditInfo>, Error> {
        Ok(self.registry().logs().list()?)
    }

    /// Opens a sandbox's audit log. A name that several have had stands for the latest.
    pub fn audit(&self, id_or_name: &str) -> Result<AuditReader, Error> {
        let registry = self.registry();
        let missing = || Error::NotFound("audit log of a sandbox", id_or_name.into());
        // Looking a sandbox up also ends the logs of those whose supervisor has died.
        let id = match registry.find(id_or_name) {
            Ok(folder) => folder.id,
            Err(_) if is_id(id_or_name) => id_or_name.into(),
            Err(_) => {
                let named =
                    self.audit_logs()?.into_iter().rfind(|log| log.name.as_deref() == Some(id_or_name));
                named.ok_or_else(missing)?.id
            }
        };
        match registry.logs().read(&id) {
            Err(thawbox_audit::Error::File(error)) if error.is_not_found() => Err(missing()),
            reader => Ok(AuditReader { reader: reader?, id, registry, has_ended: false }),
        }
    }

    /// Fails if a record of the log has been edited, removed or moved.
    pub async fn verify_audit(&self, id_or_name: &str) -> Result<AuditVerdict, Error> {
        let AuditReader { id, reader, .. } = self.audit(id_or_name)?;
        // The sandbox may move on meanwhile, so its state only says what the log must have reached.
        let (known, last_events): (_, &[_]) = match self.open(&id).await {
            Ok(sandbox) => (sandbox.audit_head().await.ok().flatten(), &[]),
            Err(Error::Paused(_)) => (None, &[PAUSE, END]),
            Err(Error::NotFound(..)) => (None, &[END]),
            Err(_) => (None, &[]),
        };
        let Verified { head: Head { seq, hash }, last_event, is_torn } =
            unblock(move || reader.verify(known.as_ref())).await?;
        let is_at_rest =
            last_events == [END] || self.registry().find(&id).is_ok_and(|folder| folder.is_paused());
        if is_at_rest && !last_events.is_empty() && (is_torn || !last_events.contains(&last_event.as_str())) {
            let problem =
                "is missing or cut short: records were removed from the end, or could not be written".into();
            return Err(thawbox_audit::Error::Broken { line: seq + 1, problem }.into());
        }
        Ok(AuditVerdict { records: seq, hash })
    }
}

impl AuditReader {
    /// The next record as a line of JSON that is safe to print, if there is one. A log that has been tampered
    /// with can have lines of any kind.
    pub fn next_line(&mut self) -> Result<Option<String>, Error> {
        let line = self.reader.next_line()?.map(|line| defuse(&String::from_utf8_lossy(&line)));
        let is_end = |line: &str| serde_json::from_str(line).is_ok_and(|record: Record| record.event == END);
        self.has_ended |= line.as_deref().is_some_and(is_end);
        Ok(line)
    }

    /// As [`Self::next_line`], but it waits for one until the sandbox is gone.
    pub async fn follow(&mut self) -> Result<Option<String>, Error> {
        for polls in 1.. {
            let is_gone = polls % POLLS_PER_LOOK == 0
                && matches!(self.registry.find(&self.id), Err(Error::NotFound(..)));
            match self.next_line()? {
                None if !is_gone && !self.has_ended => tokio::time::sleep(POLL).await,
                line => return Ok(line),
            }
        }
        Ok(None)
    }
}
