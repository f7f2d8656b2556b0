//! Joins a client to the guest's agent.

use std::future::pending;
use std::io;
use std::sync::Arc;

use thawbox_protocol::agent::Reply;
use thawbox_protocol::link::Channel;
use thawbox_protocol::message::asynchronous::{receive_body, send};
use thawbox_protocol::message::{self, CHUNK};
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt, BufReader, BufWriter};
use tokio::net::UnixStream;

use super::Supervisor;
use super::transfers::{Tally, Transfer};
use crate::control::Answer;

/// What a connection is about, as far as the supervisor follows it.
pub(super) enum Topic {
    /// A command that it starts, with the key of its trail.
    NewCommand(u64),
    Command(u32),
    Transfer(Transfer),
    Other,
}

/// Which end stopped a copy.
enum Stop {
    Reader(io::Result<()>),
    Writer,
}

impl Supervisor {
    /// Returns when either side leaves.
    pub(super) async fn relay(self: &Arc<Self>, mut client: UnixStream, guest: Channel, topic: Topic) {
        let (mut sent, mut received) = (Tally::default(), Tally::default());
        // A client that has left is noticed below.
        let _ = send(&mut client, &Answer::Done).await;
        let (from_client, to_client) = client.split();
        let (from_guest, to_guest) = tokio::io::split(guest);
        let inward = async {
            if let Stop::Writer = copy(from_client, to_guest, &mut sent).await {
                // The agent has stopped reading, but what it said last is still on its way.
                pending::<()>().await;
            }
        };
        let outward = async {
            let stop = match topic {
                Topic::NewCommand(key) => self.follow(from_guest, to_client, Some(key), None).await,
                Topic::Command(pid) => self.follow(from_guest, to_client, None, Some(pid)).await,
                _ => copy(from_guest, to_client, &mut received).await,
            };
            if matches!(stop, Stop::Reader(Err(error)) if error.kind() == io::ErrorKind::ConnectionAborted) {
                // The VM is gone. The client will ask why as soon as its connection ends.
                self.ended().await;
            }
        };
        tokio::select! {
            () = inward => {}
            () = outward => {}
        }
        match topic {
            Topic::NewCommand(key) => self.observe(key),
            Topic::Transfer(transfer) => self.finish_transfer(&transfer, &sent, &received),
            Topic::Command(_) | Topic::Other => {}
        }
    }

    /// Passes on the replies about a command, and notes its start and its end.
    async fn follow(
        &self,
        guest: impl AsyncRead + Unpin,
        client: impl AsyncWrite + Unpin,
        trail: Option<u64>,
        mut pid: Option<u32>,
    ) -> Stop {
        let (mut guest, mut client) = (BufReader::new(guest), BufWriter::new(client));
        loop {
            let body = match receive_body(&mut guest).await {
                Ok(body) => body,
                Err(error) => {
                    return client.flush().await.map_or(Stop::Writer, |()| Stop::Reader(Err(error)));
                }
            };
            // The client finds out for itself that a reply is malformed.
            if let Ok(reply) = message::decode(&body) {
                trail.into_iter().for_each(|key| self.extend_trail(key, &reply));
                match (pid, reply) {
                    (None, Reply::Started { pid: new, .. }) => _ = self.commands().insert(*pid.insert(new)),
                    (Some(pid), Reply::Exited(_)) => {
                        self.commands().remove(&pid);
                        self.await_trail(pid).await;
                    }
                    _ => {}
                }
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

async fn copy(
    mut reader: impl AsyncRead + Unpin,
    mut writer: impl AsyncWrite + Unpin,
    tally: &mut Tally,
) -> Stop {
    let mut buffer = Vec::with_capacity(2 * CHUNK);
    loop {
        buffer.clear();
        match reader.read_buf(&mut buffer).await {
            Ok(1..) => {
                tally.add(&buffer);
                if writer.write_all(&buffer).await.is_err() {
                    return Stop::Writer;
                }
            }
            end => return Stop::Reader(end.map(drop)),
        }
    }
}
