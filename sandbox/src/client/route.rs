//! The ways to a guest's agent.

use std::io;
use std::sync::Arc;
use std::time::Duration;

use thawbox_emulator::Emulator;
use thawbox_machine::Reporter;
use thawbox_protocol::agent::{self, Op, Reply, Request};
use thawbox_protocol::message::asynchronous::{receive, send};
use tokio::io::AsyncRead;
use tokio::net::UnixStream;
use tokio::sync::watch;
use tokio::task::AbortHandle;
use tokio::time::timeout;

use crate::Error;
use crate::control::{Answer, Call, VERSION};
use crate::state::Folder;
use crate::supervisor::{Notices, Supervisor};

/// How long to wait for news of a sandbox's end, after a connection to it has broken.
const NEWS_PATIENCE: Duration = Duration::from_secs(3);

#[derive(Clone)]
pub enum Route {
    /// Through a supervisor in this process.
    Local(Arc<Supervisor>),
    /// Through a control socket.
    Remote(Arc<Remote>),
    /// Straight to the emulated host's init.
    Emulator(Emulator, Reporter),
}

/// A supervisor that is being watched, so that the reason for its end is not lost with it.
pub struct Remote {
    folder: Folder,
    pub pid: u32,
    /// What was left of the lease when the watch began.
    pub lease: Option<Duration>,
    ending: watch::Receiver<Option<String>>,
    watcher: AbortHandle,
}

impl Remote {
    /// `report` hears of the sandbox's alerts.
    pub async fn watch(folder: Folder, report: Option<Reporter>) -> io::Result<Self> {
        let mut stream = folder.connect().await?;
        send(&mut stream, &(VERSION, Call::Watch)).await?;
        let Answer::Status { pid, lease } = receive(&mut stream).await? else {
            return Err(io::ErrorKind::InvalidData.into());
        };
        let (publish, ending) = watch::channel(None);
        let watcher = tokio::spawn(async move {
            let notices = report.map(Notices::new);
            let reason = loop {
                match receive(&mut stream).await {
                    Ok(Answer::Notice(notice)) => notices.iter().for_each(|notices| notices.show(&notice)),
                    Ok(Answer::Ended(reason)) => break reason,
                    _ => break "its supervisor has ended".to_owned(),
                }
            };
            publish.send_replace(Some(reason));
        });
        Ok(Self { folder, pid, lease, ending, watcher: watcher.abort_handle() })
    }

    async fn ended(&self) -> String {
        let mut ending = self.ending.clone();
        ending.wait_for(Option::is_some).await.ok().and_then(|reason| reason.clone()).unwrap_or_default()
    }
}

impl Drop for Remote {
    fn drop(&mut self) {
        self.watcher.abort();
    }
}

impl Route {
    /// Makes a call to the supervisor. Returns its answer, and the connection.
    pub async fn call(&self, call: Call) -> Result<(Answer, UnixStream), Error> {
        let mut stream = self.connect().await?;
        let exchange = async {
            send(&mut stream, &(VERSION, call)).await?;
            receive(&mut stream).await
        };
        match self.explain(exchange.await).await? {
            Answer::Failed(message) => Err(Error::Supervisor(message)),
            answer => Ok((answer, stream)),
        }
    }

    /// Asks the agent for `op`, and returns the connection on which it replies.
    pub async fn request(&self, op: Op) -> Result<UnixStream, Error> {
        if let Self::Emulator(..) = self {
            let mut stream = self.connect().await?;
            self.explain(send(&mut stream, &Request { version: agent::VERSION, wake: None, op }).await)
                .await?;
            return Ok(stream);
        }
        Ok(self.call(Call::Agent(op)).await?.1)
    }

    /// Asks the agent for an operation that has one reply.
    pub async fn ask(&self, op: Op) -> Result<Reply, Error> {
        self.reply(&mut self.request(op).await?).await
    }

    pub async fn reply(&self, stream: &mut (impl AsyncRead + Unpin)) -> Result<Reply, Error> {
        match self.explain(receive(stream).await).await? {
            Reply::Failed(failure) => Err(failure.into()),
            reply => Ok(reply),
        }
    }

    async fn connect(&self) -> Result<UnixStream, Error> {
        match self {
            Self::Local(supervisor) => {
                let (ours, theirs) = UnixStream::pair().map_err(Error::system("create a socket pair"))?;
                supervisor.admit(theirs);
                Ok(ours)
            }
            Self::Remote(remote) => self.explain(remote.folder.connect().await).await,
            Self::Emulator(emulator, progress) => Ok(emulator.connect(&**progress).await?),
        }
    }

    /// Waits for the sandbox's end, and says why it has come. Nothing waits for the emulated host's.
    pub async fn ended(&self) -> String {
        match self {
            Self::Local(supervisor) => supervisor.ended().await,
            Self::Remote(remote) => remote.ended().await,
            Self::Emulator(..) => "the emulated host has stopped".into(),
        }
    }

    pub fn has_ended(&self) -> bool {
        match self {
            Self::Local(supervisor) => supervisor.has_ended(),
            Self::Remote(remote) => remote.ending.borrow().is_some(),
            Self::Emulator(..) => true,
        }
    }

    /// Replaces a broken connection's error with the reason why the sandbox has ended, if it has.
    pub async fn explain<T>(&self, result: io::Result<T>) -> Result<T, Error> {
        let cause = match result {
            Ok(value) => return Ok(value),
            // The request was too long, or the reply malformed.
            Err(cause) if cause.kind() == io::ErrorKind::InvalidData => {
                return Err(Error::System("talk to the guest", cause));
            }
            Err(cause) => cause,
        };
        let stopped = async {
            match self {
                Self::Local(supervisor) => Error::Stopped(supervisor.id.clone(), self.ended().await),
                Self::Remote(remote) => Error::Stopped(remote.folder.id.clone(), self.ended().await),
                Self::Emulator(..) => Error::Supervisor(self.ended().await),
            }
        };
        Err(timeout(NEWS_PATIENCE, stopped).await.unwrap_or(Error::System("talk to the guest", cause)))
    }
}
