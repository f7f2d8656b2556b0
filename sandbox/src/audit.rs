//! Reading audit logs, whether or not their sandboxes still exist.

use std::time::{Duration, SystemTime};

use thawbox_api::id::{complete_id, is_id, is_id_prefix};
use thawbox_audit::{END, Head, PAUSE, Reader, Record, Verified, json};
use thawbox_client::Client;
use thawbox_state::Status;
use thawbox_supervisor::Node;
use thawbox_vmm_client::spawn_blocking;

use crate::Error;

const POLL: Duration = Duration::from_millis(100);
/// Every so many polls, a follower looks whether the supervisor has died.
const POLLS_PER_LOOK: u32 = 20;

/// An audit log that is open for reading.
pub struct AuditReader {
    id: String,
    reader: Reader,
    node: Node,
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

impl AuditReader {
    pub(crate) fn open(node: &Node, id_or_name: &str) -> Result<Self, Error> {
        let logs = node.home.audit_logs();
        let missing = || Error::NotFound("audit log of a sandbox", id_or_name.into());
        // Looking a sandbox up also ends its log, if its supervisor has died.
        let id = match node.sandboxes().find(id_or_name) {
            Ok((dir, _)) => dir.id,
            Err(_) if is_id(id_or_name) => {
                if let Some(store) = node.cluster_store() {
                    store.fetch_audit_log(id_or_name)?;
                }
                id_or_name.into()
            }
            Err(ambiguous @ Error::Invalid(_)) => return Err(ambiguous),
            Err(_) => {
                let all = logs.list()?;
                match all.iter().rfind(|log| log.name.as_deref() == Some(id_or_name)) {
                    Some(log) => log.id.clone(),
                    None if is_id_prefix(id_or_name) => {
                        complete_id(id_or_name, all.into_iter().map(|log| log.id))?.ok_or_else(missing)?
                    }
                    None => return Err(missing()),
                }
            }
        };
        match logs.read(&id) {
            Err(thawbox_audit::Error::File(error)) if error.is_not_found() => Err(missing()),
            reader => Ok(Self { reader: reader?, id, node: node.clone(), has_ended: false }),
        }
    }

    pub(crate) async fn verify(self) -> Result<AuditVerdict, Error> {
        let Self { id, reader, node, .. } = self;
        // The sandbox may move on meanwhile, so its state only says what the log must have reached.
        let (known, last_events): (_, &[_]) = match Client::open(&node, &id).await {
            Ok(sandbox) => (sandbox.audit_head().await.ok().flatten(), &[]),
            Err(Error::Paused(_) | Error::RolledBack(..)) => (None, &[PAUSE, END]),
            Err(Error::NotFound(..)) => (None, &[END]),
            Err(_) => (None, &[]),
        };
        let Verified { head: Head { seq, hash }, last_event, is_torn } =
            spawn_blocking(move || reader.verify(known.as_ref())).await?;
        let is_at_rest =
            last_events == [END] || matches!(node.sandboxes().get(&id), Ok(Some((_, Status::Paused))));
        if is_at_rest && !last_events.is_empty() && (is_torn || !last_events.contains(&last_event.as_str())) {
            let problem =
                "is missing or cut short: records were removed from the end, or could not be written".into();
            return Err(thawbox_audit::Error::Broken { line: seq + 1, problem }.into());
        }
        Ok(AuditVerdict { records: seq, hash })
    }

    /// The next record as a line of JSON that is safe to print, if there is one. A log that has been tampered
    /// with can have lines of any kind.
    pub fn next_line(&mut self) -> Result<Option<String>, Error> {
        let line = self.reader.next_line()?.map(escape_line);
        let is_end = |line: &str| serde_json::from_str(line).is_ok_and(|record: Record| record.event == END);
        self.has_ended |= line.as_deref().is_some_and(is_end);
        Ok(line)
    }

    /// As [`Self::next_line`], but it moves backwards: it returns the line before the position.
    pub fn previous_line(&mut self) -> Result<Option<String>, Error> {
        Ok(self.reader.previous_line()?.map(escape_line))
    }

    /// Moves to where `count` lines are left. The cost does not depend on the log's length.
    pub fn seek_to_last(&mut self, count: u64) -> Result<(), Error> {
        Ok(self.reader.seek_to_last(count)?)
    }

    /// Moves past the records from before `time`, by binary search.
    pub fn seek_to_time(&mut self, time: SystemTime) -> Result<(), Error> {
        Ok(self.reader.seek_to_time(time)?)
    }

    /// As [`Self::next_line`], but it waits for one until the sandbox is gone.
    pub async fn follow(&mut self) -> Result<Option<String>, Error> {
        for polls in 1.. {
            let is_gone = polls % POLLS_PER_LOOK == 0
                && matches!(self.node.sandboxes().find(&self.id), Err(Error::NotFound(..)));
            match self.next_line()? {
                None if !is_gone && !self.has_ended => tokio::time::sleep(POLL).await,
                line => return Ok(line),
            }
        }
        Ok(None)
    }
}

fn escape_line(line: Vec<u8>) -> String {
    json::escape(&String::from_utf8_lossy(&line))
}
