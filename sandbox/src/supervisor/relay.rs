//! Joins a client to the guest's agent.

use std::future::pending;
use std::io;

use thawbox_protocol::agent::{Op, Reply};
use thawbox_protocol::link::Channel;
use thawbox_protocol::message::asynchronous::{receive_body, send};
use thawbox_protocol::message::{self, CHUNK};
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt, BufReader, BufWriter};
use tokio::net::UnixStream;

use super::Supervisor;
use crate::control::Answer;

/// Any longer reply is output, which need not be decoded.
const MAX_NOTICE: usize = 64;

/// What a connection is about, as far as the supervisor follows it.
#[derive(Clone, Copy)]
pub(super) enum Topic {
    NewCommand,
    Command(u32),
    Other,
}

/// Which end stopped a copy.
enum Stop {
    Reader(io::Result<()>),
    Writer,
}

impl Topic {
    pub(super) fn of(op: &Op) -> Self {
        match op {
            Op::Exec(_) => Self::NewCommand,
            Op::Attach { pid, .. } => Self::Command(*pid),
            _ => Self::Other,
        }
    }
}

impl Supervisor {
    /// Returns when either side leaves.
    pub(super) async fn relay(&self, mut client: UnixStream, guest: Channel, topic: Topic) -> io::Result<()> {
        send(&mut client, &Answer::Done).await?;
        let (from_client, to_client) = client.split();
        let (from_guest, to_guest) = tokio::io::split(guest);
        let inward = async {
            if let Stop::Writer = copy(from_client, to_guest).await {
                // The agent has stopped reading, but what it said last is still on its way.
                pending::<()>().await;
            }
        };
        let outward = async {
            let stop = match topic {
                Topic::Other => copy(from_guest, to_client).await,
                _ => self.follow(from_guest, to_client, topic).await,
            };
            if matches!(stop, Stop::Reader(Err(error)) if error.kind() == io::ErrorKind::ConnectionAborted) {
                // The VM is gone. The client will ask why as soon as its connection ends.
                self.ended().await;
            }
        };
        tokio::select! {
            () = inward => Ok(()),
            () = outward => Ok(()),
        }
    }

    /// Passes on the replies about a command, and notes its start and its end.
    async fn follow(
        &self,
        guest: impl AsyncRead + Unpin,
        client: impl AsyncWrite + Unpin,
        mut topic: Topic,
    ) -> Stop {
        let (mut guest, mut client) = (BufReader::new(guest), BufWriter::new(client));
        loop {
            let body = match receive_body(&mut guest).await {
                Ok(body) => body,
                Err(error) => {
                    return client.flush().await.map_or(Stop::Writer, |()| Stop::Reader(Err(error)));
                }
            };
            match (topic, (body.len() <= MAX_NOTICE).then(|| message::decode(&body))) {
                (Topic::NewCommand, Some(Ok(Reply::Started { pid, .. }))) => {
                    self.commands().insert(pid);
                    topic = Topic::Command(pid);
                }
                (Topic::Command(pid), Some(Ok(Reply::Exited(_)))) => drop(self.commands().remove(&pid)),
                _ => {}
            }
            let forward = async {
                client.write_u32_le(body.len() as u32).await?;
                client.write_all(&body).await?;
                if message::is_whole(guest.buffer()) { Ok(()) } else { client.flush().await }
            };
            if forward.await.is_err() {
                return Stop::Writer;
            }
        }
    }
}

async fn copy(mut reader: impl AsyncRead + Unpin, mut writer: impl AsyncWrite + Unpin) -> Stop {
    let mut buffer = Vec::with_capacity(2 * CHUNK);
    loop {
        buffer.clear();
        match reader.read_buf(&mut buffer).await {
            Ok(1..) if writer.write_all(&buffer).await.is_ok() => {}
            Ok(1..) => return Stop::Writer,
            end => return Stop::Reader(end.map(drop)),
        }
    }
}
