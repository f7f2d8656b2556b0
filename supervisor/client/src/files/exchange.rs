//! The connection of one operation.

use std::io;

use thawbox_api::Error;
use thawbox_guest_protocol::agent::Op;
use thawbox_guest_protocol::files::{MAX_MESSAGE, Message, Request};
use thawbox_protocol::message::{self, CHUNK};
use thawbox_protocol::text::printable;
use tokio::io::AsyncReadExt;
use tokio::net::unix::{OwnedReadHalf, OwnedWriteHalf};

use super::Info;
use crate::Agent;

const PREFIX: usize = size_of::<u32>();
/// The least that a read asks for: more than a usual answer.
const READ_BYTES: usize = 4096;

pub(super) struct Exchange {
    pub answers: Answers,
    /// Dropping it ends the operation.
    pub sender: OwnedWriteHalf,
}

impl Exchange {
    pub async fn open(agent: &Agent, request: Request) -> Result<Self, Error> {
        let (receiver, sender) = agent.request(Op::File(request)).await?.into_split();
        Ok(Self { answers: Answers { agent: agent.clone(), receiver, inbox: Vec::new(), used: 0 }, sender })
    }
}

/// What the agent sends. Nothing is lost if a wait for it is cancelled.
pub(super) struct Answers {
    agent: Agent,
    receiver: OwnedReadHalf,
    inbox: Vec<u8>,
    /// How much of `inbox` has been handed out.
    used: usize,
}

impl Answers {
    /// The next message, unless that reports a failure.
    pub async fn next(&mut self) -> Result<Message, Error> {
        let prefix = self.peek(PREFIX).await?.first_chunk().copied().unwrap_or_default();
        let length = u32::from_le_bytes(prefix) as usize;
        if length > MAX_MESSAGE {
            return Err(bad_reply());
        }
        let message =
            message::decode(&self.peek(PREFIX + length).await?[PREFIX..]).map_err(|_| bad_reply())?;
        self.used += PREFIX + length;
        match message {
            Message::Refused(failure) => Err(failure.into()),
            Message::Failed(fault) => Err(Error::File(fault.kind(), printable(&fault.message))),
            message => Ok(message),
        }
    }

    pub async fn info(&mut self) -> Result<Info, Error> {
        match self.next().await? {
            Message::Info(info) => Info::checked(*info),
            _ => Err(bad_reply()),
        }
    }

    pub async fn end(&mut self) -> Result<(), Error> {
        if self.next().await? == Message::End { Ok(()) } else { Err(bad_reply()) }
    }

    /// The bytes that a [`Message::Data`] has announced.
    pub async fn data(&mut self, length: usize) -> Result<Vec<u8>, Error> {
        if !(1..=CHUNK).contains(&length) {
            return Err(bad_reply());
        }
        let bytes = self.peek(length).await?.to_vec();
        self.used += length;
        Ok(bytes)
    }

    /// Why the agent has stopped listening, or has spoken out of turn.
    pub async fn failure(&mut self) -> Error {
        self.next().await.err().unwrap_or_else(bad_reply)
    }

    async fn peek(&mut self, length: usize) -> Result<&[u8], Error> {
        while self.inbox.len() - self.used < length {
            self.inbox.drain(..std::mem::take(&mut self.used));
            self.inbox.reserve(length.max(READ_BYTES));
            let read = match self.receiver.read_buf(&mut self.inbox).await {
                Ok(0) => Err(io::ErrorKind::UnexpectedEof.into()),
                read => read,
            };
            self.agent.explain(read).await?;
        }
        Ok(&self.inbox[self.used..][..length])
    }
}

pub(super) fn bad_reply() -> Error {
    thawbox_api::error::protocol_error("guest")
}
