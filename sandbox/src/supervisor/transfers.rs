//! Records each copy into or out of a sandbox.

use std::time::Instant;

use serde_json::json;
use thawbox_audit::Source;
use thawbox_protocol::agent::{Location, Op, Reply};
use thawbox_protocol::message;

use super::Supervisor;
use crate::{Error, printable};

/// Enough for the agent's verdict, and for a path.
const MAX_KEPT: usize = 8 << 10;

/// A transfer that is under way.
pub struct Transfer {
    number: u64,
    is_inward: bool,
    began: Instant,
}

/// What has gone one way on a connection.
#[derive(Default)]
pub struct Tally {
    bytes: u64,
    beginning: Vec<u8>,
}

impl Tally {
    pub fn add(&mut self, bytes: &[u8]) {
        self.bytes += bytes.len() as u64;
        self.beginning.extend(&bytes[..bytes.len().min(MAX_KEPT - self.beginning.len())]);
    }
}

impl Supervisor {
    /// Records `op` if it is a transfer, before it begins.
    pub(super) fn begin_transfer(&self, op: &Op) -> Result<Option<Transfer>, Error> {
        let text = |bytes: &[u8]| String::from_utf8_lossy(&bytes[..bytes.len().min(MAX_KEPT)]).into_owned();
        let located = |Location { path, user }: &Location| {
            (text(path), user.as_ref().map(|user| text(user.as_bytes())))
        };
        let (direction, (path, user)) = match op {
            Op::Upload(location) => ("in", located(location)),
            Op::Download(location) => ("out", located(location)),
            Op::Changes(share) => {
                let volume = self.config.volumes.iter().find(|volume| volume.share_name() == *share);
                ("diff", (volume.map(|volume| volume.target.display().to_string()).unwrap_or_default(), None))
            }
            _ => return Ok(None),
        };
        let number = self
            .journal
            .announce("transfer", json!({ "direction": direction, "path": path, "user": user }))?;
        let transfer = Transfer { number, is_inward: direction == "in", began: Instant::now() };
        match self.journal.admit() {
            Ok(()) => Ok(Some(transfer)),
            // The record is only kept for later, so the transfer must not happen.
            Err(error) => {
                self.journal.record(
                    Source::Supervisor,
                    "transferred",
                    json!({ "transfer": number, "error": error.to_string() }),
                );
                Err(error)
            }
        }
    }

    pub(super) fn finish_transfer(&self, transfer: &Transfer, inward: &Tally, outward: &Tally) {
        // The agent answers first whether it agrees, and for an upload also how that went.
        let mut replies = &outward.beginning[..];
        let error =
            (0..=usize::from(transfer.is_inward)).find_map(|_| match message::receive(&mut replies) {
                Ok(Reply::Failed(failure)) => Some(printable(&failure.message)),
                Ok(_) => None,
                Err(_) => Some("it was broken off".into()),
            });
        let details = json!({
            "transfer": transfer.number,
            "bytes": if transfer.is_inward { inward.bytes } else { outward.bytes },
            "duration_ms": transfer.began.elapsed().as_millis() as u64,
            "error": error,
        });
        self.catch_up();
        self.journal.record(Source::Supervisor, "transferred", details);
    }
}
