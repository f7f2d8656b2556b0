//! Joins a client to the guest's agent, and has the audit log follow what they do.

use std::future::pending;
use std::io;
use std::time::Duration;

use serde_json::json;
use thawbox_api::Error;
use thawbox_api::control::ControlResponse;
use thawbox_api::exec_limits::check_exec;
use thawbox_audit::Source;
use thawbox_guest_protocol::agent::{Bytes, Failure, FailureKind, Op, Reply, Stream};
use thawbox_protocol::message::asynchronous::send;
use thawbox_protocol::message::{self, CHUNK};
use thawbox_protocol::mux::Channel;
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt, BufReader, BufWriter};
use tokio::net::UnixStream;

use crate::agent::{LONG_SILENCE, SHORT_SILENCE};
use crate::audit::{Transfer, TransferCounter};
use crate::instance::Instance;
use crate::lifecycle::Lifecycle;
use crate::{defaults, login_shell};

/// The longest reply of an agent that is no list. A server holds one for each request, so it has to be small.
pub const MAX_REPLY: usize = 2 * CHUNK;
/// How long a question with one reply may take, even in a guest that answers its pings.
const QUESTION_TIMEOUT: Duration = Duration::from_secs(120);

/// A request that the agent has been sent.
pub struct Relay {
    guest: Channel,
    kind: RelayKind,
    max_silence: Duration,
}

/// What a connection is about, as far as the supervisor follows it.
enum RelayKind {
    /// A command that it starts, with its key in the audit.
    NewCommand(u64),
    Command(u32),
    Transfer(Transfer),
    Question,
    Port,
    Other,
}

/// Which end stopped a copy.
enum Stop {
    Reader(io::Result<()>),
    Writer,
}

/// Completes `op`, records it, and sends it to the agent.
pub async fn open(lifecycle: &Lifecycle<Instance>, mut op: Op) -> Result<Relay, Error> {
    let Instance { agent, audit, commands, image, network, spec, .. } = &lifecycle.guest;
    if let Op::ExecEntrypoint(exec) = op {
        op = Op::Exec(defaults::with_entrypoint(&image.settings, exec)?);
    }
    let is_new_work =
        matches!(op, Op::Exec(_) | Op::Upload(_) | Op::Download(_) | Op::Changes(_) | Op::File(_));
    if is_new_work {
        // A guest that is held, or is about to stop, would take the request and not answer it.
        agent.vm.monitor.holds.wait_out().await?;
        lifecycle.when_staying(|| ()).await?;
    }
    if is_new_work || matches!(op, Op::Ping) {
        network.install_ca(agent).await?;
    }
    let mut own_env = Vec::new();
    if let Op::Exec(exec) = &mut op {
        let shared =
            spec.config().env.iter().map(|(name, value)| (Bytes::from(&**name), Bytes::from(&**value)));
        exec.env.splice(..0, shared);
        own_env.clone_from(&exec.env);
        network.add_variables(exec, &image.settings);
    }
    let mut op = defaults::apply(&image.settings, op)?;
    let max_silence =
        if matches!(op, Op::Signal { .. } | Op::Resize { .. }) { SHORT_SILENCE } else { LONG_SILENCE };
    let kind = match &op {
        Op::Exec(exec) => {
            // The client has checked it without the variables of the sandbox and of the image.
            check_exec(exec)?;
            RelayKind::NewCommand(commands.begin(exec, &own_env, &image.name)?)
        }
        Op::Attach { pid, .. } => RelayKind::Command(*pid),
        // Stopping a command is no new work, so it needs no room in the log.
        Op::Signal { pid, signal, .. } => {
            audit.record(Source::Supervisor, "signal", json!({ "pid": pid, "signal": signal }));
            RelayKind::Question
        }
        Op::Ping | Op::List | Op::Resize { .. } => RelayKind::Question,
        Op::Connect(port) | Op::ConnectFramed(port) => {
            commands.note_visit(false);
            audit.record_inbound(json!({ "port": port })).map(|()| RelayKind::Port)?
        }
        other => Transfer::begin(other, &spec.machine.volumes, audit)?
            .map_or(RelayKind::Other, RelayKind::Transfer),
    };
    if let Op::Exec(exec) = &mut op {
        login_shell::keep_path(exec);
    }
    let guest = agent.unless_silent(max_silence, agent.vm.request(op)).await.and_then(|sent| Ok(sent?));
    match (&kind, &guest) {
        (RelayKind::NewCommand(key), Err(error)) => {
            commands.conclude(*key, Source::Supervisor, Err(&error.to_string()));
        }
        (RelayKind::Transfer(transfer), Err(error)) => transfer.fail(error, audit),
        _ => {}
    }
    Ok(Relay { guest: guest?, kind, max_silence })
}

impl Relay {
    /// Returns when either side leaves, or the guest hangs. The client then asks why.
    pub async fn run(self, lifecycle: &Lifecycle<Instance>, mut client: UnixStream) -> io::Result<()> {
        let Self { guest, kind, max_silence } = self;
        let instance = &lifecycle.guest;
        let mut sent = TransferCounter::default();
        let mut received = TransferCounter::default();
        // If the client has left, the audit log must still hear how its request ends.
        let accepted = send(&mut client, &ControlResponse::Done).await;
        let (from_client, to_client) = client.split();
        let (from_guest, to_guest) = tokio::io::split(guest);
        let inward = async {
            if let Stop::Writer = copy(from_client, to_guest, |bytes| sent.add(bytes)).await {
                // The agent has stopped reading, but what it said last is still on its way.
                pending::<()>().await;
            }
        };
        let outward = async {
            let stop = match kind {
                RelayKind::NewCommand(key) => follow(instance, from_guest, to_client, Some(key), None).await,
                RelayKind::Command(pid) => follow(instance, from_guest, to_client, None, Some(pid)).await,
                _ => {
                    let note = |bytes: &[u8]| {
                        instance.agent.note_reply();
                        received.add(bytes);
                    };
                    copy(from_guest, to_client, note).await
                }
            };
            if matches!(stop, Stop::Reader(Err(error)) if error.kind() == io::ErrorKind::ConnectionAborted) {
                // The VM is gone. The client will ask why as soon as its connection ends.
                lifecycle.ended().await;
            }
        };
        tokio::select! {
            () = inward => {}
            _ = instance.agent.unless_silent(max_silence, outward) => {}
            () = tokio::time::sleep(QUESTION_TIMEOUT), if matches!(kind, RelayKind::Question) => {}
        }
        match kind {
            RelayKind::NewCommand(key) => instance.commands.observe(key),
            RelayKind::Transfer(transfer) => {
                instance.volumes.catch_up();
                transfer.finish(&sent, &received, &instance.audit);
            }
            RelayKind::Port => instance.commands.note_visit(true),
            RelayKind::Command(_) | RelayKind::Question | RelayKind::Other => {}
        }
        accepted
    }
}

/// Passes on the replies about a command, and notes its start and its end. If its writes to S3 mounts are not
/// stored at its end, its stderr gets a last line that says so.
async fn follow(
    Instance { agent, commands, s3, .. }: &Instance,
    guest: impl AsyncRead + Unpin,
    client: impl AsyncWrite + Unpin,
    audit_key: Option<u64>,
    mut pid: Option<u32>,
) -> Stop {
    let mut guest = BufReader::new(guest);
    let mut client = BufWriter::new(client);
    let mut errors = (Stream::Stderr, "\n");
    loop {
        let received = tokio::select! {
            biased;
            received = receive_within(&mut guest, MAX_REPLY) => received,
            // Only the client gives up. The command carries on.
            error = agent.vm.monitor.holds.timed_out() => {
                let reply = Reply::Failed(Failure { kind: FailureKind::Other, message: error.to_string() });
                // The relay ends whether or not the client is still there.
                let _ = send(&mut client, &reply).await.and(client.flush().await);
                return Stop::Writer;
            }
        };
        let body = match received {
            Ok(body) => body,
            Err(error) => return client.flush().await.map_or(Stop::Writer, |()| Stop::Reader(Err(error))),
        };
        agent.note_reply();
        let mut warning = None;
        // The client finds out for itself that a reply is malformed.
        if let Ok(reply) = message::decode(&body) {
            if let Some(key) = audit_key {
                commands.note_reply(key, &reply);
            }
            if let Reply::Started { terminal: true, .. } = reply {
                errors = (Stream::Stdout, "\r\n");
            }
            match (pid, reply) {
                (None, Reply::Started { pid: new, .. }) => commands.note_running(*pid.insert(new)),
                (Some(pid), Reply::Exited(_)) => {
                    commands.note_ended(pid);
                    commands.wait_for_record(pid).await;
                    warning = s3.check_writes(pid).await;
                }
                _ => {}
            }
        }
        let forward = async {
            if let Some(warning) = warning {
                let (stream, line_end) = errors;
                let line = format!("thawbox: {warning}{line_end}").into_bytes();
                send(&mut client, &Reply::Output(stream, line.into())).await?;
            }
            client.write_u32_le(body.len() as u32).await?;
            client.write_all(&body).await?;
            if message::is_whole(guest.buffer()) { Ok(()) } else { client.flush().await }
        };
        if forward.await.is_err() {
            return Stop::Writer;
        }
    }
}

/// Reads one message without decoding it. One of more than `limit` bytes is refused by its length.
pub async fn receive_within(stream: &mut (impl AsyncRead + Unpin), limit: usize) -> io::Result<Vec<u8>> {
    let length = stream.read_u32_le().await? as usize;
    if length > limit {
        let text = format!("a reply of {length} bytes exceeds the limit of {limit}");
        return Err(io::Error::new(io::ErrorKind::InvalidData, text));
    }
    let mut body = vec![0; length];
    stream.read_exact(&mut body).await.map(|_| body)
}

async fn copy(
    mut reader: impl AsyncRead + Unpin,
    mut writer: impl AsyncWrite + Unpin,
    mut note: impl FnMut(&[u8]),
) -> Stop {
    let mut buffer = Vec::with_capacity(2 * CHUNK);
    loop {
        buffer.clear();
        match reader.read_buf(&mut buffer).await {
            Ok(1..) => {
                note(&buffer);
                if writer.write_all(&buffer).await.is_err() {
                    return Stop::Writer;
                }
            }
            end => return Stop::Reader(end.map(drop)),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test]
    async fn a_reply_that_is_far_longer_than_a_chunk_is_refused_by_its_prefix() {
        let output =
            |length| message::encode(&Reply::Output(Stream::Stdout, vec![0; length].into())).unwrap();
        let usual = output(message::CHUNK);
        assert_eq!(receive_within(&mut &usual[..], MAX_REPLY).await.unwrap(), usual[4..]);
        let error = receive_within(&mut &output(1 << 20)[..4], MAX_REPLY).await.unwrap_err();
        assert_eq!(error.kind(), io::ErrorKind::InvalidData);
    }
}
