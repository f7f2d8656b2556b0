//! A file's bytes, on their way out of the guest or into it.

use std::io;

use thawbox_api::Error;
use thawbox_guest_protocol::files::Message;
use thawbox_protocol::message::{self, CHUNK};
use tokio::io::AsyncWriteExt;

use super::Info;
use super::exchange::{Exchange, bad_reply};

/// A file of the guest that is being read.
pub struct Reader {
    exchange: Exchange,
    info: Info,
    /// The length of a piece that has been announced, and not returned yet.
    announced: Option<usize>,
    received: u64,
    has_ended: bool,
}

impl Reader {
    pub(super) async fn open(mut exchange: Exchange) -> Result<Self, Error> {
        let info = exchange.answers.info().await?;
        Ok(Self { exchange, info, announced: None, received: 0, has_ended: false })
    }

    /// The file when it was opened; `size` is the file's even if the path is a link. No more than that is
    /// read unless it is 0, as in `/proc`. There is less if the file shrinks, and in `/sys`.
    pub fn info(&self) -> &Info {
        &self.info
    }

    /// The next piece, which is never empty, or `None` at the end. It is safe to cancel.
    pub async fn next(&mut self) -> Result<Option<Vec<u8>>, Error> {
        while !self.has_ended {
            if let Some(length) = self.announced {
                let piece = self.exchange.answers.data(length).await?;
                self.announced = None;
                self.received = self.received.saturating_add(length as u64);
                let is_excess = self.info.size > 0 && self.received > self.info.size;
                return if is_excess { Err(bad_reply()) } else { Ok(Some(piece)) };
            }
            match self.exchange.answers.next().await? {
                Message::Data(length) => self.announced = Some(length as usize),
                Message::End => self.has_ended = true,
                _ => return Err(bad_reply()),
            }
        }
        Ok(None)
    }
}

/// A file of the guest that is being written. If this is dropped before [`Self::finish`], a new file is
/// removed again, and an existing one keeps its content.
pub struct Writer {
    exchange: Exchange,
    /// What has not been sent yet, so that a small file travels in one piece.
    outbox: Vec<u8>,
    /// Whether a write has failed or been cancelled, which leaves a gap.
    is_broken: bool,
}

impl Writer {
    pub(super) fn new(exchange: Exchange) -> Self {
        Self { exchange, outbox: Vec::new(), is_broken: false }
    }

    /// Appends `bytes`. It does not wait for the guest, so a failure may only come out of a later call.
    pub async fn write(&mut self, bytes: &[u8]) -> Result<(), Error> {
        self.check()?;
        self.is_broken = true;
        for piece in bytes.chunks(CHUNK) {
            self.queue(&Message::Data(piece.len() as u32))?;
            self.outbox.extend_from_slice(piece);
            if self.outbox.len() >= CHUNK {
                self.send().await?;
            }
        }
        self.is_broken = false;
        Ok(())
    }

    /// Waits until the file has been written and closed, which on an S3 mount uploads it.
    pub async fn finish(mut self) -> Result<Info, Error> {
        self.check()?;
        self.queue(&Message::End)?;
        self.send().await?;
        self.exchange.answers.info().await
    }

    fn check(&self) -> Result<(), Error> {
        if self.is_broken {
            let reason = "cannot go on writing a file after a write has failed or been cancelled";
            return Err(Error::File(io::ErrorKind::Other, reason.into()));
        }
        Ok(())
    }

    fn queue(&mut self, message: &Message) -> Result<(), Error> {
        message::send(&mut self.outbox, message).map_err(thawbox_api::error::system_error("encode a message"))
    }

    async fn send(&mut self) -> Result<(), Error> {
        let Exchange { answers, sender } = &mut self.exchange;
        tokio::select! {
            biased;
            Ok(()) = sender.write_all(&self.outbox) => {}
            failure = answers.failure() => return Err(failure),
        }
        self.outbox.clear();
        Ok(())
    }
}
