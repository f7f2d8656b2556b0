//! A supervisor in a process of its own, which outlives its caller.
//!
//! The process gets one [`Order`] and sends [`Report`]s, on a socket that is its stdin. Until it has reported
//! that the sandbox runs, it gives up when its caller goes.

use std::io;
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::net::UnixStream as BlockingStream;
use std::os::unix::process::CommandExt;
use std::process::{Command, Stdio};
use std::sync::Arc;

use serde::{Deserialize, Serialize};
use serde_bytes::ByteBuf;
use thawbox_protocol::message::asynchronous::{receive, send};
use thawbox_protocol::monitor::HostPath;
use thawbox_store::IoContext;
use tokio::io::AsyncReadExt;
use tokio::net::UnixStream;
use tokio::sync::mpsc;

use super::Origin;
use crate::state::Record;
use crate::{Config, Error, Host, Sandbox};

#[derive(Serialize, Deserialize)]
struct Order {
    home: HostPath,
    cache: HostPath,
    task: Task,
}

/// An [`Origin`] that can be sent.
#[derive(Clone, Serialize, Deserialize)]
pub enum Task {
    /// With these settings, as JSON.
    Create(String),
    /// From this stored record.
    Fork(ByteBuf),
    Resume(String),
}

#[derive(Serialize, Deserialize)]
enum Report {
    Progress(String),
    Running { id: String },
    Failed(String),
}

/// Starts a supervisor, and returns its sandbox's id once that is awake.
pub async fn launch(host: &Host, task: Task) -> Result<String, Error> {
    let order = Order { home: host.home.as_path().into(), cache: host.cache.folder().into(), task };
    let (ours, theirs) = BlockingStream::pair().map_err(Error::system("create a socket pair"))?;
    let mut command = Command::new(&host.program);
    command.arg0("thawbox").arg("supervise");
    command.stdin(OwnedFd::from(theirs)).stdout(Stdio::null()).stderr(Stdio::null());
    thawbox_emulator::detach(&mut command);
    command.status().doing("run", &host.program)?;
    drop(command);

    let exchange = async {
        let mut stream = adopt(ours)?;
        send(&mut stream, &order).await?;
        loop {
            match receive(&mut stream).await? {
                Report::Progress(line) => (host.progress)(&line),
                Report::Running { id } => return io::Result::Ok(Ok(id)),
                Report::Failed(message) => return Ok(Err(Error::Supervisor(message))),
            }
        }
    };
    exchange
        .await
        .map_err(|_| Error::Supervisor("the supervisor died while it was starting the sandbox".into()))?
}

/// The life of the process that [`launch`] starts. Once `stop` is ready, the sandbox is removed.
pub async fn supervise(mut host: Host, stop: impl Future) -> Result<(), Error> {
    let by_hand = |_| {
        Error::Invalid("`thawbox supervise` is started by thawbox, and is not for running by hand".into())
    };
    let mut caller =
        io::stdin().as_fd().try_clone_to_owned().and_then(|stdin| adopt(stdin.into())).map_err(by_hand)?;
    let Order { home, cache, task } = receive(&mut caller).await.map_err(by_hand)?;
    let (progress, mut lines) = mpsc::unbounded_channel();
    (host.home, host.cache) = (home.as_ref().into(), thawbox_store::Cache::new(cache.as_ref().into()));
    host.progress = Arc::new(move |line| drop(progress.send(line.to_owned())));

    let (mut starting, mut stop) = (Box::pin(start(&host, task)), Box::pin(stop));
    let started = loop {
        tokio::select! {
            biased;
            Some(line) = lines.recv() => drop(send(&mut caller, &Report::Progress(line)).await),
            started = &mut starting => break started,
            _ = caller.read_u8() => return Ok(()),
            _ = &mut stop => return Ok(()),
        }
    };
    while let Ok(line) = lines.try_recv() {
        let _ = send(&mut caller, &Report::Progress(line)).await;
    }
    let report = match &started {
        Ok(sandbox) => Report::Running { id: sandbox.id().into() },
        Err(error) => Report::Failed(error.to_string()),
    };
    // Whether or not the caller hears this, the sandbox may by now be the only copy of one that was paused.
    let _ = send(&mut caller, &report).await;
    if let Some(supervisor) = started?.supervisor() {
        tokio::select! {
            () = supervisor.finished() => {}
            _ = stop => supervisor.close("its supervisor was told to end").await?,
        }
    }
    Ok(())
}

async fn start(host: &Host, task: Task) -> Result<Sandbox, Error> {
    let origin = match task {
        Task::Create(config) => Origin::Settings(Box::new(Config::from_json(&config)?)),
        Task::Fork(record) => Origin::Fork(Box::new(Record::decode(&record, &"the fork")?)),
        Task::Resume(key) => Origin::Paused(key, None),
    };
    host.start_from(origin).await
}

fn adopt(socket: BlockingStream) -> io::Result<UnixStream> {
    socket.peer_addr()?;
    socket.set_nonblocking(true)?;
    UnixStream::from_std(socket)
}
