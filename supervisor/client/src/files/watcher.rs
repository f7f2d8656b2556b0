//! Follows what happens in a folder of the guest.

use std::io;
use std::path::PathBuf;

use thawbox_api::Error;
use thawbox_guest_protocol::files::{ChangeKind, MAX_CHANGES, Message};
use thawbox_protocol::message::asynchronous::send;

use super::exchange::{Exchange, bad_reply};
use super::info::{leads_down, path_from};
use super::{Info, MAX_HELD};

/// Something that has happened in a watched folder.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Change {
    /// The path, relative to that folder, or `.` for the folder itself.
    pub name: PathBuf,
    /// What has happened to it.
    pub kind: ChangeKind,
    /// What is there when the change is fetched, if [`Watch::with_info`](super::Watch::with_info) is set.
    pub info: Option<Info>,
}

/// A watch on a folder. It ends when this is dropped, when the sandbox is paused, and with any error.
pub struct Watcher {
    exchange: Exchange,
    /// How many polls the agent has not finished answering.
    unanswered: usize,
    changes: Vec<Change>,
    weight: usize,
}

impl Watcher {
    pub(super) async fn open(mut exchange: Exchange) -> Result<Self, Error> {
        exchange.answers.end().await?;
        Ok(Self { exchange, unanswered: 0, changes: Vec::new(), weight: 0 })
    }

    /// Everything that has happened since the last call, oldest first. With `wait`, it waits until there is
    /// something. It is safe to cancel: the next call returns what this one would have.
    pub async fn changes(&mut self, wait: bool) -> Result<Vec<Change>, Error> {
        self.changes_within(wait, |_| Ok(())).await
    }

    /// As [`Self::changes`], but it asks `reserve` for the bytes of memory that each change takes. If that
    /// fails, no change is lost.
    pub async fn changes_within<E: From<Error>>(
        &mut self,
        wait: bool,
        reserve: impl Fn(usize) -> Result<(), E>,
    ) -> Result<Vec<Change>, E> {
        if !wait {
            self.poll(false).await;
        }
        while self.unanswered > 0 || (wait && self.changes.is_empty()) {
            if self.unanswered == 0 {
                self.poll(true).await;
            }
            let before = self.held_bytes();
            self.receive().await?;
            reserve(self.held_bytes() - before)?;
        }
        self.weight = 0;
        Ok(std::mem::take(&mut self.changes))
    }

    fn held_bytes(&self) -> usize {
        self.changes.capacity() * size_of::<Change>() + self.weight
    }

    async fn poll(&mut self, wait: bool) {
        // If the watch has ended, the answer says why.
        let _ = send(&mut self.exchange.sender, &Message::Poll { wait }).await;
        self.unanswered += 1;
    }

    async fn receive(&mut self) -> Result<(), Error> {
        match self.exchange.answers.next().await? {
            Message::End => self.unanswered -= 1,
            Message::Change { name, kind, info } if *name == b"." || leads_down(&name) => {
                let info = info.map(|info| Info::checked(*info)).transpose()?;
                self.weight = self.weight.saturating_add(name.len() + info.as_ref().map_or(0, Info::weight));
                // A cancelled call may have left a whole answer behind.
                if self.changes.len() >= 2 * MAX_CHANGES || self.weight > MAX_HELD {
                    let reason = "cannot go on watching: the guest has sent too many changes at once";
                    return Err(Error::File(io::ErrorKind::Other, reason.into()));
                }
                self.changes.push(Change { name: path_from(name.into_vec()), kind, info });
            }
            _ => return Err(bad_reply()),
        }
        Ok(())
    }
}
