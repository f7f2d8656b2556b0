//! Serves the connections of the control socket.

use std::future::pending;
use std::io;
use std::sync::Arc;

use thawbox_protocol::agent::{Op, Reply};
use thawbox_protocol::link::Channel;
use thawbox_protocol::message::asynchronous::{receive, receive_body, send};
use thawbox_protocol::message::{self, CHUNK};
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt};
use tokio::net::UnixStream;

use super::Supervisor;
use crate::Error;
use crate::control::{Answer, Call, VERSION};

impl Supervisor {
    /// Serves a connection in a task of its own, which a client that leaves does not cancel.
    pub fn admit(self: &Arc<Self>, connection: UnixStream) {
        let (supervisor, presence) = (Arc::clone(self), self.ending.subscribe());
        tokio::spawn(async move {
            // An error only means that the client has gone.
            let _ = supervisor.serve(connection).await;
            drop(presence);
        });
    }

    async fn serve(self: &Arc<Self>, mut client: UnixStream) -> io::Result<()> {
        let call = match message::decode(&receive_body(&mut client).await?) {
            Ok((VERSION, call)) => call,
            _ => {
                let refusal = "the sandbox was started by an older thawbox, which cannot do that";
                return send(&mut client, &Answer::Failed(refusal.into())).await;
            }
        };
        let _use = (!matches!(call, Call::Watch)).then(|| self.lease.start_use());
        let outcome = match call {
            Call::Watch => return self.watch(client).await,
            Call::Agent(op) => match self.machine.request(op).await {
                Ok(guest) => return self.relay(client, guest).await,
                Err(error) => Err(error.into()),
            },
            Call::Remove => {
                self.end("it was removed");
                self.machine.monitor.stopped().await;
                Ok(Answer::Done)
            }
            Call::RemoveAfter(pid) => {
                tokio::spawn(Arc::clone(self).remove_after(pid));
                Ok(Answer::Done)
            }
            Call::Save => self.save().await.and_then(|record| Ok(Answer::Saved(record.encode()?.into()))),
            Call::Pause => self.pause_and_wait().await,
            Call::Counters => {
                self.machine.monitor.counters().await.map(Answer::Counters).map_err(Error::from)
            }
        };
        send(&mut client, &outcome.unwrap_or_else(|error| Answer::Failed(self.blame(error).to_string())))
            .await
    }

    /// Once a sandbox has been ended, whatever else fails does so for that reason.
    fn blame(&self, error: Error) -> Error {
        self.ending.borrow().clone().map_or(error, |reason| Error::Stopped(self.id.clone(), reason))
    }

    async fn pause_and_wait(&self) -> Result<Answer, Error> {
        self.pause().await?;
        self.machine.monitor.stopped().await;
        Ok(Answer::Done)
    }

    async fn watch(&self, mut client: UnixStream) -> io::Result<()> {
        send(&mut client, &Answer::Status { pid: std::process::id(), lease: self.lease.remaining() }).await?;
        tokio::select! {
            reason = self.ended() => send(&mut client, &Answer::Ended(reason)).await,
            _ = client.read_u8() => Ok(()),
        }
    }

    /// Joins a client to the agent, until either leaves.
    async fn relay(&self, mut client: UnixStream, guest: Channel) -> io::Result<()> {
        send(&mut client, &Answer::Done).await?;
        let (from_client, to_client) = client.split();
        let (from_guest, to_guest) = tokio::io::split(guest);
        let inward = async {
            if let Stop::Writer = pump(from_client, to_guest).await {
                // The agent has stopped reading, but what it said last is still on its way.
                pending::<()>().await;
            }
        };
        let outward = async {
            if let Stop::Reader(Err(_)) = pump(from_guest, to_client).await {
                // The VM is gone. The client will ask why as soon as its connection ends.
                self.ended().await;
            }
        };
        tokio::select! {
            () = inward => Ok(()),
            () = outward => Ok(()),
        }
    }

    async fn remove_after(self: Arc<Self>, pid: u32) {
        if let Ok(mut guest) =
            self.machine.request(Op::Attach { pid, stdout: u64::MAX, stderr: u64::MAX }).await
        {
            while let Ok(Reply::Started { .. } | Reply::Output(..) | Reply::Dropped(..)) =
                receive(&mut guest).await
            {}
        }
        self.lease.idle().await;
        self.end("its command has ended");
    }
}

/// Which end stopped a [`pump`].
enum Stop {
    Reader(io::Result<()>),
    Writer,
}

async fn pump(mut reader: impl AsyncRead + Unpin, mut writer: impl AsyncWrite + Unpin) -> Stop {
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
