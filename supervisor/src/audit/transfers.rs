//! Records each copy into or out of a sandbox, and each change that a client makes to its files.

use std::time::Instant;

use serde_json::json;
use thawbox_api::Error;
use thawbox_api::config::volume::{Volume, volume_name};
use thawbox_audit::Source;
use thawbox_guest_protocol::agent::{Location, Op, Reply};
use thawbox_guest_protocol::files::{Action, MAX_MESSAGE, Message, Request};
use thawbox_protocol::message;
use thawbox_protocol::text::printable;

use super::AuditSink;

/// Enough for the agent's verdict, and for a path.
const MAX_KEPT: usize = 8 << 10;
const PREFIX: usize = size_of::<u32>();
const BROKEN_OFF: &str = "it was broken off";

/// A transfer that is under way.
pub struct Transfer {
    number: u64,
    is_inward: bool,
    /// Whether it is of one file, and not in the format of a tree.
    is_single: bool,
    began: Instant,
}

/// What has gone one way on a connection.
#[derive(Default)]
pub struct TransferCounter {
    bytes: u64,
    beginning: Vec<u8>,
    single: SingleFile,
}

impl TransferCounter {
    pub fn add(&mut self, bytes: &[u8]) {
        self.bytes += bytes.len() as u64;
        self.beginning.extend(&bytes[..bytes.len().min(MAX_KEPT - self.beginning.len())]);
        self.single.add(bytes);
    }
}

/// Follows the messages that carry one file. It gives up at anything else, so other streams cost nothing.
#[derive(Default)]
struct SingleFile {
    /// How much of the file has passed.
    bytes: u64,
    /// How much more of it comes before the next message.
    announced: usize,
    /// The part of that message that has passed.
    partial: Vec<u8>,
    /// The latest message, except for those that announce data.
    last: Option<Message>,
    has_given_up: bool,
}

impl SingleFile {
    fn add(&mut self, mut bytes: &[u8]) {
        while !bytes.is_empty() && !self.has_given_up {
            let wanted = if self.announced > 0 { self.announced } else { self.missing() };
            let (piece, rest) = bytes.split_at(wanted.min(bytes.len()));
            bytes = rest;
            if self.announced > 0 {
                self.announced -= piece.len();
                self.bytes += piece.len() as u64;
                continue;
            }
            self.partial.extend(piece);
            match self.missing() {
                0 => match message::decode(&std::mem::take(&mut self.partial)[PREFIX..]) {
                    Ok(Message::Data(length)) => self.announced = length as usize,
                    Ok(message) => self.last = Some(message),
                    Err(_) => self.has_given_up = true,
                },
                missing => self.has_given_up = missing > MAX_MESSAGE,
            }
        }
    }

    /// How many more bytes the next message needs, as far as is known.
    fn missing(&self) -> usize {
        let body = self.partial.first_chunk().map_or(0, |prefix| u32::from_le_bytes(*prefix) as usize);
        PREFIX + body - self.partial.len()
    }

    /// Why the transfer failed, if these are the agent's messages.
    fn error(&self, is_inward: bool) -> Option<String> {
        match &self.last {
            Some(Message::Info(_)) if is_inward => None,
            Some(Message::End) if !is_inward => None,
            Some(Message::Failed(fault)) => Some(printable(&fault.message)),
            Some(Message::Refused(failure)) => Some(printable(&failure.message)),
            _ => Some(BROKEN_OFF.into()),
        }
    }
}

impl Transfer {
    /// Records `op` before it begins, if it is a transfer or changes a file.
    pub fn begin(op: &Op, volumes: &[Volume], audit: &AuditSink) -> Result<Option<Self>, Error> {
        let (direction, (path, user)) = match op {
            Op::Upload(location) => ("in", located(location)),
            Op::Download(location) => ("out", located(location)),
            Op::Changes(name) => {
                let volume = volumes.iter().find(|volume| volume_name(volume) == *name);
                ("diff", (volume.map(|volume| volume.target.display().to_string()).unwrap_or_default(), None))
            }
            Op::File(Request { location, action: Action::Write(_), .. }) => ("in", located(location)),
            Op::File(Request { location, action: Action::Read, .. }) => ("out", located(location)),
            Op::File(request) => return record_change(request, audit).map(|()| None),
            _ => return Ok(None),
        };
        let privileged = matches!(op, Op::File(request) if request.privileged).then_some(true);
        let details = json!({ "direction": direction, "path": path, "user": user, "privileged": privileged });
        let number = audit.record_before("transfer", details)?;
        let is_single = matches!(op, Op::File(_));
        let transfer = Self { number, is_inward: direction == "in", is_single, began: Instant::now() };
        // If the record has not reached the file, the transfer must not happen.
        audit.ensure_writable().inspect_err(|error| transfer.fail(error, audit))?;
        Ok(Some(transfer))
    }

    /// Records that its request has not reached the agent.
    pub fn fail(&self, error: &Error, audit: &AuditSink) {
        let details = json!({ "transfer": self.number, "error": error.to_string() });
        audit.record(Source::Supervisor, "transferred", details);
    }

    /// Records how it has ended.
    pub fn finish(self, inward: &TransferCounter, outward: &TransferCounter, audit: &AuditSink) {
        let carrier = if self.is_inward { inward } else { outward };
        let (bytes, error) = if self.is_single {
            (carrier.single.bytes, outward.single.error(self.is_inward))
        } else {
            (carrier.bytes, tree_error(&outward.beginning, self.is_inward))
        };
        let details = json!({
            "transfer": self.number,
            "bytes": bytes,
            "duration_ms": self.began.elapsed().as_millis() as u64,
            "error": error,
        });
        audit.record(Source::Supervisor, "transferred", details);
    }
}

fn record_change(request: &Request, audit: &AuditSink) -> Result<(), Error> {
    let (op, to) = match &request.action {
        Action::CreateDir => ("mkdir", None),
        Action::Rename(to) => ("rename", Some(text(to))),
        Action::Remove => ("delete", None),
        Action::Stat | Action::List(_) | Action::Watch(_) | Action::Read | Action::Write(_) => return Ok(()),
    };
    let (path, user) = located(&request.location);
    let privileged = request.privileged.then_some(true);
    audit.record_before(
        "change",
        json!({ "op": op, "path": path, "to": to, "user": user, "privileged": privileged }),
    )?;
    // If the record has not reached the file, the change must not happen.
    audit.ensure_writable()
}

/// The agent answers first whether it agrees, and for an upload also how that went.
fn tree_error(mut replies: &[u8], is_inward: bool) -> Option<String> {
    (0..=usize::from(is_inward)).find_map(|_| match message::receive(&mut replies) {
        Ok(Reply::Failed(failure)) => Some(printable(&failure.message)),
        Ok(_) => None,
        Err(_) => Some(BROKEN_OFF.into()),
    })
}

fn located(Location { path, user }: &Location) -> (String, Option<String>) {
    (text(path), user.as_ref().map(|user| text(user.as_bytes())))
}

fn text(bytes: &[u8]) -> String {
    String::from_utf8_lossy(&bytes[..bytes.len().min(MAX_KEPT)]).into_owned()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_file_is_counted_without_its_framing_however_the_stream_is_cut() {
        let piece = [message::encode(&Message::Data(300)).unwrap(), vec![0xff; 300]].concat();
        let stream = [&piece[..], &piece, &message::encode(&Message::End).unwrap()].concat();
        for step in [1, 7, stream.len()] {
            let mut file = SingleFile::default();
            for bytes in stream.chunks(step) {
                file.add(bytes);
            }
            assert_eq!((file.bytes, file.error(false)), (600, None));
        }
    }

    #[test]
    fn other_streams_are_not_followed() {
        for byte in [0, 0xff] {
            let mut file = SingleFile::default();
            file.add(&[byte; 64]);
            assert!(file.has_given_up && file.partial.len() <= PREFIX);
            assert_eq!(file.error(false).unwrap(), BROKEN_OFF);
        }
    }
}
