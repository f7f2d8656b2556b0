//! The way to a supervisor: a socket pair to one in this process, or the control socket of another.

use std::io;
use std::pin::Pin;
use std::sync::Arc;
use std::time::Duration;

use thawbox_api::control::{ControlRequest, ControlResponse, LeaseChange, VERSION};
use thawbox_api::error::{ended_error, system_error};
use thawbox_api::{Cause, EndReason, Error};
use thawbox_guest_protocol::agent::Op;
use thawbox_protocol::message::asynchronous::{receive, send};
use thawbox_state::{SandboxDir, Status};
use thawbox_supervisor::{Node, Notices, Supervisor};
use tokio::net::UnixStream;
use tokio::sync::watch;
use tokio::task::AbortHandle;
use tokio::time::{Instant, sleep, timeout};

use crate::Endpoint;

/// How long to wait for news of a sandbox's end, after a connection to it has broken.
const NEWS_TIMEOUT: Duration = Duration::from_secs(3);
/// While a request is under way, how often its supervisor is asked for a sign of life, and how long that may take.
const PROBE_INTERVAL: Duration = Duration::from_secs(15);
const PROBE_TIMEOUT: Duration = Duration::from_secs(45);
/// How often a folder is looked at while its supervisor comes or goes.
pub const POLL: Duration = Duration::from_millis(10);

pub enum Transport {
    Local(Arc<Supervisor>),
    Remote(Remote),
}

/// A supervisor that is being watched, so that the reason for its end is not lost with it.
pub struct Remote {
    dir: SandboxDir,
    pub pid: u32,
    /// What was left of the lease when the watch began.
    pub lease: Option<Duration>,
    end: watch::Receiver<Option<EndReason>>,
    watcher: AbortHandle,
}

impl Remote {
    /// `notices` shows the sandbox's alerts.
    pub async fn watch(node: &Node, dir: &SandboxDir, notices: Option<Notices>) -> io::Result<Self> {
        let mut stream = dir.connect().await?;
        send(&mut stream, &(VERSION, ControlRequest::Watch)).await?;
        let ControlResponse::Status { pid, lease } = receive(&mut stream).await? else {
            return Err(io::ErrorKind::InvalidData.into());
        };
        let (publish, end) = watch::channel(None);
        let watcher = {
            let node = node.clone();
            let dir = dir.clone();
            tokio::spawn(
                async move { publish.send_replace(Some(follow(stream, &node, &dir, notices).await)) },
            )
        };
        Ok(Self { dir: dir.clone(), pid, lease, end, watcher: watcher.abort_handle() })
    }
}

impl Drop for Remote {
    fn drop(&mut self) {
        self.watcher.abort();
    }
}

async fn follow(
    mut stream: UnixStream,
    node: &Node,
    dir: &SandboxDir,
    notices: Option<Notices>,
) -> EndReason {
    loop {
        match (receive(&mut stream).await, &notices) {
            (Ok(ControlResponse::Notice(notice)), Some(notices)) => notices.show(&notice),
            (Ok(ControlResponse::Notice(_)), None) => {}
            (Ok(ControlResponse::EndedBecause(reason)), _) => return reason,
            (Ok(ControlResponse::Ended(_)), _) if dir.is_paused() => {
                return EndReason::Paused(Cause::Requested);
            }
            (Ok(ControlResponse::Ended(text)), _) => {
                let causes = [
                    Cause::Requested,
                    Cause::Expired,
                    Cause::CommandEnded,
                    Cause::Dropped,
                    Cause::Terminated,
                    Cause::ServerShutdown,
                ];
                let removal =
                    causes.map(EndReason::Removed).into_iter().find(|reason| reason.to_string() == text);
                return removal.unwrap_or(EndReason::Crashed(text));
            }
            _ => return after_death(node, dir).await,
        }
    }
}

/// What has become of a sandbox whose supervisor has died. Looking at its folder brings that about.
async fn after_death(node: &Node, dir: &SandboxDir) -> EndReason {
    let status = || node.sandboxes().get(&dir.id).map(|found| found.map(|(_, status)| status));
    // A dying process may close its sockets before its lock.
    let deadline = Instant::now() + NEWS_TIMEOUT / 2;
    while matches!(status(), Ok(Some(Status::Supervised))) && Instant::now() < deadline {
        sleep(POLL).await;
    }
    match dir.rollback() {
        Some(rollback) => EndReason::RolledBack(rollback),
        None if dir.is_paused() => EndReason::Paused(Cause::Requested),
        None => EndReason::Crashed("its supervisor has ended".into()),
    }
}

impl Transport {
    pub fn id(&self) -> &str {
        match self {
            Self::Local(supervisor) => supervisor.id(),
            Self::Remote(remote) => &remote.dir.id,
        }
    }

    /// Makes a request. Returns the response, and the connection.
    pub async fn call(&self, request: ControlRequest) -> Result<(ControlResponse, UnixStream), Error> {
        let exchanged = tokio::select! {
            biased;
            exchanged = self.exchange(request) => exchanged,
            () = self.stops_answering() => return Err(Error::Unresponsive(self.id().into())),
        };
        match exchanged {
            Ok((ControlResponse::Error(error), _)) => Err(error.into()),
            Ok((ControlResponse::Failed(message), _)) => Err(Error::Supervisor(message)),
            Ok(answered) => Ok(answered),
            Err(cause) if cause.kind() == io::ErrorKind::InvalidData => {
                Err(system_error("talk to the guest")(cause))
            }
            Err(cause) => Err(match timeout(NEWS_TIMEOUT, self.ended()).await {
                Ok(reason) => ended_error(self.id(), &reason),
                Err(_) => Error::System("talk to the supervisor", cause),
            }),
        }
    }

    /// A request may take long, but a supervisor that works on it still answers others at once.
    async fn stops_answering(&self) {
        loop {
            sleep(PROBE_INTERVAL).await;
            if timeout(PROBE_TIMEOUT, self.exchange(ControlRequest::Lease(LeaseChange::Keep))).await.is_err()
            {
                return;
            }
        }
    }

    async fn exchange(&self, request: ControlRequest) -> io::Result<(ControlResponse, UnixStream)> {
        let mut stream = match self {
            Self::Local(supervisor) => {
                let (ours, theirs) = UnixStream::pair()?;
                supervisor.serve_client(theirs);
                ours
            }
            // The socket may by now be that of a later supervisor of the same sandbox.
            Self::Remote(_) if self.end_reason().is_some() => return Err(io::ErrorKind::NotConnected.into()),
            Self::Remote(remote) => remote.dir.connect().await?,
        };
        send(&mut stream, &(VERSION, request)).await?;
        Ok((receive(&mut stream).await?, stream))
    }

    pub fn end_reason(&self) -> Option<EndReason> {
        match self {
            Self::Local(supervisor) => supervisor.end_reason(),
            Self::Remote(remote) => remote.end.borrow().clone(),
        }
    }

    pub async fn ended(&self) -> EndReason {
        match self {
            Self::Local(supervisor) => supervisor.ended().await,
            Self::Remote(remote) => {
                let known =
                    remote.end.clone().wait_for(Option::is_some).await.ok().and_then(|reason| reason.clone());
                known
                    .unwrap_or_else(|| EndReason::Crashed("the runtime that watched it has shut down".into()))
            }
        }
    }
}

impl Endpoint for Transport {
    fn request(&self, op: Op) -> Pin<Box<dyn Future<Output = Result<UnixStream, Error>> + Send + '_>> {
        Box::pin(async { Ok(self.call(ControlRequest::Agent(op)).await?.1) })
    }

    fn diagnose(&self) -> Pin<Box<dyn Future<Output = Option<Error>> + Send + '_>> {
        let asked = async {
            match self.exchange(ControlRequest::Diagnose).await {
                Ok((ControlResponse::Error(error), _)) => error.into(),
                // The connection may have been reset for a pause or a removal that is not over yet.
                _ => std::future::pending().await,
            }
        };
        let known = async {
            tokio::select! {
                biased;
                reason = self.ended() => ended_error(self.id(), &reason),
                error = asked => error,
            }
        };
        Box::pin(async { timeout(NEWS_TIMEOUT, known).await.ok() })
    }
}
