//! A running sandbox, whichever process supervises it.

use std::sync::Arc;
use std::time::Duration;

use thawbox_api::config::{Egress, Narrow, Port, network};
use thawbox_api::control::{ControlRequest, ControlResponse, LeaseChange};
use thawbox_api::error::{protocol_error, system_error};
use thawbox_api::{
    Cause, ClientSecrets, Command, Config, EndReason, Error, ProcessInfo, Sample, Stats, Totals,
};
use thawbox_audit::Head;
use thawbox_egress::transport::{Framing, Tunnel};
use thawbox_guest_protocol::agent::{AttachMode, Failure, FailureKind, Op, Reply};
use thawbox_protocol::message::asynchronous::receive;
use thawbox_state::{SnapshotRecord, Status};
use thawbox_supervisor::{Node, Notices, Supervisor};
use tokio::net::UnixStream;
use tokio::time::{Instant, sleep, timeout_at};

use crate::files::Files;
use crate::transport::{POLL, Remote, Transport};
use crate::{Agent, Controls, Event, Process};

/// How long a supervisor may take to greet a client, and how long one that is starting is waited for.
pub(crate) const OPEN_TIMEOUT: Duration = Duration::from_secs(15);

/// A sandbox from a start or a resume to its next stop. Dropping it leaves the sandbox running.
#[derive(Clone)]
pub struct Client {
    node: Node,
    transport: Arc<Transport>,
}

/// Makes a request, and takes the value out of the response that it must get.
macro_rules! expect {
    ($call:expr, $variant:ident) => {
        match $call.await? {
            ControlResponse::$variant(value) => value,
            _ => return Err(protocol_error("supervisor")),
        }
    };
}

impl Client {
    /// Connects to a running sandbox. `node.progress` hears of its alerts.
    pub async fn open(node: &Node, id_or_name: &str) -> Result<Self, Error> {
        let deadline = Instant::now() + OPEN_TIMEOUT;
        let mut key = id_or_name.to_owned();
        loop {
            let (dir, status) = node.sandboxes().find(&key).inspect_err(|_| node.collect_garbage_soon())?;
            if status == Status::Paused {
                return Err(match dir.rollback() {
                    Some(rollback) => Error::RolledBack(dir.id, rollback),
                    None => Error::Paused(dir.id),
                });
            }
            let watched = timeout_at(
                deadline + POLL,
                Remote::watch(node, &dir, Some(Notices::new(node.progress.clone()))),
            );
            match watched.await.map_err(|_| Error::Unresponsive(dir.id.clone()))? {
                Ok(remote) => return Ok(Self::remote(node, remote)),
                // Its supervisor has yet to open the socket, or is giving up the folder.
                Err(_) if Instant::now() + POLL < deadline => sleep(POLL).await,
                Err(_) => return Err(Error::Starting(dir.id)),
            }
            key = dir.id;
        }
    }

    pub(crate) fn remote(node: &Node, remote: Remote) -> Self {
        Self { node: node.clone(), transport: Arc::new(Transport::Remote(remote)) }
    }

    pub(crate) fn local(node: &Node, supervisor: Arc<Supervisor>) -> Self {
        Self { node: node.clone(), transport: Arc::new(Transport::Local(supervisor)) }
    }

    /// The sandbox's id.
    pub fn id(&self) -> &str {
        self.transport.id()
    }

    /// The machine that it is on.
    pub fn node(&self) -> &Node {
        &self.node
    }

    /// Its supervisor, if that is in this process.
    pub fn supervisor(&self) -> Option<&Arc<Supervisor>> {
        if let Transport::Local(supervisor) = &*self.transport { Some(supervisor) } else { None }
    }

    /// The way to its guest's agent.
    pub fn agent(&self) -> Agent {
        Agent(self.transport.clone())
    }

    /// Why it has stopped running, if that is known.
    pub fn end_reason(&self) -> Option<EndReason> {
        self.transport.end_reason()
    }

    /// Whether it is known to have stopped running.
    pub fn has_ended(&self) -> bool {
        self.end_reason().is_some()
    }

    /// Whether it is known to have stopped because its VM or its supervisor has failed.
    pub fn has_crashed(&self) -> bool {
        self.end_reason().is_some_and(|reason| reason.is_crash())
    }

    /// Waits until it stops running.
    pub async fn ended(&self) -> EndReason {
        self.transport.ended().await
    }

    /// Starts a command, and attaches to it.
    pub async fn exec(&self, command: &Command) -> Result<Process, Error> {
        self.agent().exec(command, AttachMode::Attached).await
    }

    /// Attaches to a command, from these offsets in stdout and stderr. One past the end means from now on.
    pub async fn attach(&self, pid: u32, [stdout, stderr]: [u64; 2]) -> Result<Process, Error> {
        Process::open(self.agent(), Op::Attach { pid, stdout, stderr }, None).await
    }

    /// Shows `take` the output that is kept of a running command, up to now.
    /// Returns false if the guest's agent is too old to do that.
    pub async fn replay(
        &self,
        pid: u32,
        mut take: impl FnMut(Event) -> std::io::Result<()>,
    ) -> Result<bool, Error> {
        let agent = self.agent();
        let mut stream = agent.request(Op::Replay(pid)).await?;
        loop {
            let event = match agent.explain(receive(&mut stream).await).await? {
                Reply::Started { .. } => continue,
                Reply::Output(stream, bytes) => Event::Output(stream, bytes.into_vec()),
                Reply::Dropped(stream, count) => Event::Dropped(stream, count),
                Reply::Done => return Ok(true),
                Reply::Failed(Failure { kind: FailureKind::Unsupported, .. }) => return Ok(false),
                Reply::Failed(failure) => return Err(failure.into()),
                _ => return Err(protocol_error("guest")),
            };
            take(event).map_err(system_error("write the command's output"))?;
        }
    }

    /// Attaches to a command only to feed it, and to hear of its end.
    pub async fn attach_stdin(&self, pid: u32) -> Result<Process, Error> {
        Process::open(self.agent(), Op::Observe { pid, offsets: [0; 2], limit: 0 }, None).await
    }

    /// The way to signal a command without attaching to it.
    pub fn controls(&self, pid: u32) -> Controls {
        Controls { agent: self.agent(), pid }
    }

    /// The commands that are running or have lately ended, oldest first.
    pub async fn processes(&self) -> Result<Vec<ProcessInfo>, Error> {
        match self.agent().ask(Op::List).await? {
            Reply::Processes(commands) => Ok(commands.into_iter().map(ProcessInfo::from).collect()),
            _ => Err(protocol_error("guest")),
        }
    }

    /// The way to single files and folders in the guest.
    pub fn files(&self) -> Files {
        Files::new(self.agent())
    }

    /// Connects to a port on the guest's loopback.
    pub async fn connect_port(&self, port: u16) -> Result<Tunnel<UnixStream>, Error> {
        let agent = self.agent();
        let mut stream = agent.request(Op::ConnectFramed(port)).await?;
        match agent.explain(receive(&mut stream).await).await? {
            Reply::Failed(Failure { kind: FailureKind::Unsupported, .. }) => {
                let mut stream = agent.request(Op::Connect(port)).await?;
                agent.reply(&mut stream).await.map(|_| Tunnel::new(stream, Framing::Raw))
            }
            Reply::Failed(failure) => Err(failure.into()),
            _ => Ok(Tunnel::new(stream, Framing::Framed)),
        }
    }

    /// Uploads the unsent writes to S3 mounts.
    pub async fn flush(&self) -> Result<(), Error> {
        self.agent().ask(Op::Flush).await.map(drop)
    }

    /// Gets the credentials of its S3 mounts ahead of their first use.
    pub async fn fetch_credentials(&self) -> Result<(), Error> {
        self.call(ControlRequest::FetchCredentials).await.map(drop)
    }

    /// Its settings as they are now, with its latest rules and the ports that the system has chosen.
    pub async fn config(&self) -> Result<Config, Error> {
        let json = expect!(self.call(ControlRequest::Config), Config);
        serde_json::from_str(&json).map_err(system_error("read the sandbox's settings"))
    }

    /// Replaces its rules. Their narrowing stays, unless `egress` has one.
    pub async fn set_egress(&self, egress: &Egress) -> Result<(), Error> {
        let json = serde_json::to_string(egress).map_err(system_error("pass on the rules"))?;
        self.call(ControlRequest::SetEgress(json)).await.map(drop)
    }

    /// Replaces its rules with ones that allow nothing, not even its secrets' destinations.
    pub async fn deny_all(&self) -> Result<(), Error> {
        self.set_egress(&network::deny_all(&self.config().await?.secrets)).await
    }

    /// Replaces the narrowing of its rules, and nothing else of them.
    pub async fn set_narrow(&self, Narrow { deny, except, .. }: Narrow) -> Result<(), Error> {
        self.call(ControlRequest::SetNarrow { deny, except }).await.map(drop)
    }

    /// Replaces what a server's client has added to its requests. Does not extend the lease.
    pub async fn set_client_secrets(&self, secrets: ClientSecrets) -> Result<(), Error> {
        self.call(ControlRequest::SetClientSecrets(secrets)).await.map(drop)
    }

    /// Forwards one more port of the host, and returns it with any that the system has chosen.
    pub async fn open_port(&self, port: Port) -> Result<Port, Error> {
        Ok(expect!(self.call(ControlRequest::OpenPort(port)), Port))
    }

    /// Stops forwarding this port of the host.
    pub async fn close_port(&self, number: u16) -> Result<(), Error> {
        self.call(ControlRequest::ClosePort(number)).await.map(drop)
    }

    /// Changes the lease, and says what is left of it.
    pub async fn change_lease(&self, change: LeaseChange) -> Result<Option<Duration>, Error> {
        Ok(expect!(self.call(ControlRequest::Lease(change)), Lease))
    }

    /// Measures it, which takes half a second.
    pub async fn stats(&self) -> Result<Stats, Error> {
        let json = expect!(self.call(ControlRequest::Stats), Stats);
        serde_json::from_str(&json).map_err(system_error("read the statistics"))
    }

    /// Its latest samples, oldest first. There is at least one.
    pub async fn samples(&self) -> Result<Vec<Sample>, Error> {
        Ok(expect!(self.call(ControlRequest::Samples), Samples))
    }

    /// Shows `take` its totals now, and again and again until it has ended. Does not extend the lease.
    pub async fn watch_totals(&self, mut take: impl FnMut(Totals)) -> Result<(), Error> {
        let (mut response, mut stream) = self.transport.call(ControlRequest::WatchTotals).await?;
        while let ControlResponse::Totals(json) = response {
            take(serde_json::from_str(&json).map_err(system_error("read the sandbox's totals"))?);
            let Ok(next) = receive(&mut stream).await else { return Ok(()) };
            response = next;
        }
        Err(protocol_error("supervisor"))
    }

    /// What it has cost since its latest start or resume.
    pub async fn costs(&self) -> Result<thawbox_api::Costs, Error> {
        Ok(expect!(self.call(ControlRequest::Costs), Costs))
    }

    /// The last record of its audit log, unless that has yet to be written.
    pub async fn audit_head(&self) -> Result<Option<Head>, Error> {
        Ok(expect!(self.call(ControlRequest::AuditHead), AuditHead))
    }

    /// Makes a `request` for one kind of save. The files are kept until the sandbox ends or is saved again.
    pub(crate) async fn save(&self, request: ControlRequest) -> Result<SnapshotRecord, Error> {
        SnapshotRecord::decode(&expect!(self.call(request), Saved), &"the new snapshot")
    }

    /// As [`Self::pause`], without the memory.
    pub async fn pause_disk(&self) -> Result<(), Error> {
        self.stop(ControlRequest::PauseDisk).await
    }

    /// The destinations that its network rules have blocked since `time`, as `HOST:PORT`, or `HOST` for a look-up.
    pub async fn blocked_since(&self, time: std::time::Instant) -> Result<Vec<String>, Error> {
        let blocked = expect!(self.call(ControlRequest::Blocked), Blocked).into_iter();
        Ok(blocked.filter(|(_, age)| *age <= time.elapsed()).map(|(destination, _)| destination).collect())
    }

    /// As [`Self::save`], but it waits for no sync.
    pub(crate) async fn save_for_fork(&self) -> Result<SnapshotRecord, Error> {
        match self.save(ControlRequest::SaveForFork).await {
            // A supervisor of the first release does not know the request.
            Err(Error::Supervisor(_)) => self.save(ControlRequest::Save).await,
            saved => saved,
        }
    }

    /// Saves it as its last pause, to which it goes back after a crash. That does not extend its lease.
    pub async fn checkpoint(&self) -> Result<(), Error> {
        self.call(ControlRequest::Checkpoint).await.map(drop)
    }

    /// Stores the sandbox, and waits until its VM is gone. If that fails, it carries on.
    pub async fn pause(&self, cause: Cause) -> Result<(), Error> {
        // A supervisor of the first release knows only `Pause`.
        self.stop(if cause == Cause::Requested {
            ControlRequest::Pause
        } else {
            ControlRequest::PauseBecause(cause)
        })
        .await
    }

    /// Removes it, and waits until its VM is gone. If a pause has come first, the error says so, and
    /// [`crate::removal::remove`] is the way on.
    pub async fn remove_running(&self, cause: Cause) -> Result<(), Error> {
        let request = match cause {
            Cause::Requested => ControlRequest::Remove,
            Cause::Discarded => ControlRequest::Discard,
            cause => ControlRequest::RemoveBecause(cause),
        };
        self.stop(request).await
    }

    /// Has it removed once the command `pid` has ended and no client is attached. It returns at once.
    pub async fn remove_after(&self, pid: u32) -> Result<(), Error> {
        self.call(ControlRequest::RemoveAfter(pid)).await.map(drop)
    }

    /// If the request ends the sandbox, [`Self::end_reason`] says so by the time this returns.
    async fn stop(&self, request: ControlRequest) -> Result<(), Error> {
        let stopped = self.call(request).await.map(drop);
        let has_ended = match &stopped {
            Ok(()) | Err(Error::Paused(_) | Error::RolledBack(..) | Error::Stopped(..)) => true,
            Err(Error::Unsent(unsent)) => unsent.pause_error.is_none(),
            Err(_) => false,
        };
        if has_ended {
            self.ended().await;
        }
        stopped
    }

    async fn call(&self, request: ControlRequest) -> Result<ControlResponse, Error> {
        Ok(self.transport.call(request).await?.0)
    }
}
