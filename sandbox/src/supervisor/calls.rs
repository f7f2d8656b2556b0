//! Serves the connections of the control socket.

use std::io;
use std::sync::Arc;

use serde_json::json;
use thawbox_audit::Source;
use thawbox_protocol::agent::{Bytes, Op};
use thawbox_protocol::link::Channel;
use thawbox_protocol::message;
use thawbox_protocol::message::asynchronous::{receive_body, send};
use tokio::io::AsyncReadExt;
use tokio::net::UnixStream;

use super::relay::Topic;
use super::{Supervisor, defaults};
use crate::control::{Answer, Call, VERSION};
use crate::{Error, Narrow};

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
        let _use = Call::is_use(&call).then(|| self.lease.start_use());
        let outcome = match call {
            Call::Watch => return self.watch(client).await,
            Call::Agent(op) => match self.request(op).await {
                Ok((guest, topic)) => {
                    self.relay(client, guest, topic).await;
                    return Ok(());
                }
                Err(error) => Err(error),
            },
            Call::Stats => self.stats().await.map(|stats| Answer::Stats(json!(stats).to_string())),
            Call::AuditHead => Ok(Answer::AuditHead(self.journal.log().head())),
            Call::Lease(term) => self.change_lease(term).await.map(Answer::Lease),
            Call::Samples => self.samples().await.map(Answer::Samples),
            Call::Config => self.current_config().to_json().map(Answer::Config),
            Call::SetEgress(json) => match serde_json::from_str(&json) {
                Ok(egress) => self.set_egress(egress).await.map(|()| Answer::Done),
                Err(cause) => Err(Error::System("read the rules", cause.into())),
            },
            Call::SetNarrow { deny, except } => {
                self.set_narrow(Narrow { deny, except }).await.map(|()| Answer::Done)
            }
            Call::Remove => {
                let flushed = self.close_and_wait("it was removed").await;
                let failure = |error| Answer::Failed(format!("sandbox {} is removed, but {error}", self.id));
                Ok(flushed.map_or_else(failure, |()| Answer::Done))
            }
            Call::RemoveAfter(pid) => {
                self.remove_after(pid);
                Ok(Answer::Done)
            }
            Call::Save => self.save().await.and_then(|record| Ok(Answer::Saved(record.encode()?.into()))),
            Call::Pause => self.pause_and_wait().await,
            Call::Counters => {
                let _turn = self.saving.lock().await;
                self.machine.monitor.counters().await.map(Answer::Counters).map_err(Error::from)
            }
        };
        send(&mut client, &outcome.unwrap_or_else(|error| Answer::Failed(self.blame(error).to_string())))
            .await
    }

    async fn request(&self, mut op: Op) -> Result<(Channel, Topic), Error> {
        self.establish_trust().await?;
        let mut own_env = Vec::new();
        if let Op::Exec(exec) = &mut op {
            let shared =
                self.config.env.iter().map(|(name, value)| (Bytes::from(&**name), Bytes::from(&**value)));
            exec.env.splice(..0, shared);
            own_env.clone_from(&exec.env);
            self.add_network_variables(exec);
        }
        let op = defaults::apply(&self.image.settings, op)?;
        let topic = match &op {
            Op::Exec(exec) => Topic::NewCommand(self.begin_trail(exec, &own_env)?),
            Op::Attach { pid, .. } => Topic::Command(*pid),
            // Stopping a command is no new work.
            Op::Signal { pid, signal, .. } => {
                self.journal.record(Source::Supervisor, "signal", json!({ "pid": pid, "signal": signal }));
                Topic::Other
            }
            Op::Connect(port) => {
                self.journal.announce("visitor", json!({ "port": port })).map(|_| Topic::Other)?
            }
            other => self.begin_transfer(other)?.map_or(Topic::Other, Topic::Transfer),
        };
        let guest = self.machine.request(op).await;
        if let (Topic::NewCommand(key), Err(error)) = (&topic, &guest) {
            self.conclude(*key, Source::Supervisor, Err(&error.to_string()));
        }
        Ok((guest?, topic))
    }

    /// Once a sandbox has been ended, whatever else fails does so for that reason.
    fn blame(&self, error: Error) -> Error {
        self.check_running().err().unwrap_or(error)
    }

    async fn pause_and_wait(&self) -> Result<Answer, Error> {
        self.pause().await?;
        self.machine.monitor.stopped().await;
        Ok(Answer::Done)
    }

    async fn watch(&self, mut client: UnixStream) -> io::Result<()> {
        let mut notices = self.journal.notices.subscribe();
        send(&mut client, &Answer::Status { pid: std::process::id(), lease: self.lease.remaining() }).await?;
        loop {
            tokio::select! {
                biased;
                notice = notices.recv() => {
                    // A client that is slow to read misses some.
                    if let Ok(notice) = notice {
                        send(&mut client, &Answer::Notice(notice)).await?;
                    }
                }
                reason = self.ended() => return send(&mut client, &Answer::Ended(reason)).await,
                _ = client.read_u8() => return Ok(()),
            }
        }
    }
}
