//! The processes that thawbox leaves behind: `thawbox supervise`, and `thawbox collect-garbage`.
//!
//! A supervisor gets [`SpawnRequest`]s and sends [`SpawnReply`]s on a socket that is its stdin. Until it has replied
//! that its sandbox runs, it gives up when its caller goes. From then on it outlives the caller.

use std::fs::File;
use std::io;
use std::os::fd::AsFd;
use std::os::unix::net::UnixStream as BlockingStream;
use std::pin::pin;
use std::time::Duration;

use serde::{Deserialize, Serialize};
use thawbox_api::config::OnExpiry;
use thawbox_api::error::{WireError, system_error};
use thawbox_api::{Cause, Error, SandboxSpec};
use thawbox_protocol::message::asynchronous::{receive, send};
use thawbox_vmm_client::FirstCommand;
use tokio::io::AsyncReadExt;
use tokio::net::UnixStream;
use tokio::sync::mpsc;

pub use crate::node::COLLECT_GARBAGE;
use crate::start::IdleVm;
use crate::{Node, OwnedSupervisor, StartRequest, StartSource, diagnostics};

/// The subcommand of a supervisor.
pub const SUPERVISE: &str = "supervise";
/// How long a collector waits, so that one collection serves all the removals in that time.
const COLLECTOR_DELAY: Duration = Duration::from_secs(30);

/// What a supervisor's caller sends. Both are of one release, so it may change freely.
#[derive(Serialize, Deserialize)]
pub enum SpawnRequest {
    /// Restores a VM for the sandbox `id`, and waits for `Start`.
    Pool {
        /// The id that the sandbox will have.
        id: String,
        /// Only its machine counts, and the snapshot that it starts from.
        spec: Box<SandboxSpec>,
    },
    /// Starts the sandbox, on the VM from `Pool` if there is one that still fits.
    Start(Box<StartRequest>),
}

/// What a supervisor replies: any number of `Progress`, and then one of the others.
#[derive(Serialize, Deserialize)]
pub enum SpawnReply {
    /// A line for a person.
    Progress(String),
    /// The request has succeeded.
    Done,
    /// It has failed, and the process ends.
    Failed(WireError),
}

/// Leaves the caller's session and closes the descriptors that it has leaked. Call it before anything is opened.
#[expect(unsafe_code, reason = "no crate in use wraps close_range")]
pub fn detach() {
    // SAFETY: it takes no pointers, and nothing in this process owns a descriptor yet.
    unsafe { libc::syscall(libc::SYS_close_range, 3, u32::MAX, 0) };
    // It fails only for the leader of a process group, which thawbox never makes it.
    let _ = rustix::process::setsid();
    let _ = rustix::thread::set_name(c"thawbox");
    diagnostics::install();
    std::panic::set_hook(Box::new(|panic| tracing::error!(%panic)));
}

/// The life of a supervisor's process. Once `terminated` is ready, the sandbox is paused or removed.
pub async fn supervise(node: Node, terminated: impl Future) -> Result<(), Error> {
    let by_hand = |_| {
        Error::Invalid("`thawbox supervise` is started by thawbox, and is not for running by hand".into())
    };
    let stream = stdin_socket().map_err(by_hand)?;
    let (progress, lines) = mpsc::unbounded_channel();
    let node = node.with_progress(move |line| {
        tracing::info!("{line}");
        // Once the sandbox runs, its clients get these as notices instead.
        let _ = progress.send(line.to_owned());
    });
    let mut caller = Caller { stream, lines };
    let mut terminated = pin!(terminated);
    let (supervisor, on_terminate) = tokio::select! {
        started = start(&node, &mut caller) => match started {
            Ok(Some(started)) => started,
            Ok(None) => return Ok(()),
            Err(error) => {
                caller.reply(&SpawnReply::Failed((&error).into())).await;
                return Err(error);
            }
        },
        _ = &mut terminated => return Ok(()),
    };
    // Whether or not the caller hears this, the sandbox runs on.
    caller.reply(&SpawnReply::Done).await;
    drop(caller);
    let outcome = tokio::select! {
        _ = supervisor.ended() => Ok(()),
        _ = terminated => supervisor.shut_down(on_terminate, Cause::Terminated).await,
    };
    supervisor.finished().await;
    outcome
}

/// Also returns what SIGTERM is to do. `None` means that the caller has gone.
async fn start(node: &Node, caller: &mut Caller) -> Result<Option<(OwnedSupervisor, OnExpiry)>, Error> {
    let mut idle: Option<IdleVm> = None;
    let request = loop {
        let request = tokio::select! {
            request = receive(&mut caller.stream) => request.ok(),
            Some(cause) = async { Some(idle.as_ref()?.vm().monitor.stopped().await) } => return Err(cause.into()),
        };
        match request {
            Some(SpawnRequest::Start(request)) => break *request,
            Some(SpawnRequest::Pool { id, spec }) => {
                diagnostics::attach(&node.home, &id);
                let Some(started) = caller.attend(Box::pin(IdleVm::start(node, *spec, &id))).await else {
                    return Ok(None);
                };
                idle = Some(started?);
                caller.reply(&SpawnReply::Done).await;
            }
            None => {
                if let Some(idle) = idle {
                    idle.vm().monitor.kill();
                    idle.vm().monitor.stopped().await;
                }
                return Ok(None);
            }
        }
    };
    let on_terminate = request.options.on_terminate;
    let timeout = request.options.timeout;
    let is_resume = matches!(request.source, StartSource::Resume(_));
    // A resumed guest has been woken by its start. So has a pooled one of an image, but for its S3 mounts.
    let is_awake = matches!((&request.source, &idle), (StartSource::New(spec), Some(idle))
        if idle.is_awake_for(spec) && spec.config().s3.mounts.is_empty());
    let must_wake = !is_resume && !is_awake;
    let starting = async {
        let supervisor = OwnedSupervisor::start_with(node, request, idle, &FirstCommand::default()).await?;
        if must_wake {
            supervisor.wake().await?;
        }
        // It counts from when the sandbox can be used, so that a short one does not end the start.
        if let Some(timeout) = timeout {
            supervisor.set_timeout(timeout);
        }
        let on_terminate = on_terminate.unwrap_or(supervisor.default_on_terminate(is_resume));
        Ok((supervisor, on_terminate))
    };
    caller.attend(Box::pin(starting)).await.transpose()
}

struct Caller {
    stream: UnixStream,
    /// The lines of progress that it has yet to be sent.
    lines: mpsc::UnboundedReceiver<String>,
}

impl Caller {
    /// Passes on the progress of `work`. If the caller goes, `work` is dropped.
    async fn attend<T>(&mut self, mut work: impl Future<Output = T> + Unpin) -> Option<T> {
        loop {
            tokio::select! {
                biased;
                Some(line) = self.lines.recv() => self.send(&SpawnReply::Progress(line)).await,
                done = &mut work => return Some(done),
                _ = self.stream.read_u8() => return None,
            }
        }
    }

    async fn reply(&mut self, reply: &SpawnReply) {
        while let Ok(line) = self.lines.try_recv() {
            self.send(&SpawnReply::Progress(line)).await;
        }
        self.send(reply).await;
    }

    async fn send(&mut self, reply: &SpawnReply) {
        if let Err(error) = send(&mut self.stream, reply).await {
            tracing::debug!(%error, "the caller has gone");
        }
    }
}

fn stdin_socket() -> io::Result<UnixStream> {
    let socket = BlockingStream::from(io::stdin().as_fd().try_clone_to_owned()?);
    socket.peer_addr()?;
    socket.set_nonblocking(true)?;
    UnixStream::from_std(socket)
}

/// The life of a garbage collector's process. Its stdin is the lock that [`Node::collect_garbage_soon`] has taken.
pub fn collect_garbage(node: &Node) -> Result<(), Error> {
    let lock = File::from(io::stdin().as_fd().try_clone_to_owned().map_err(system_error("use stdin"))?);
    std::thread::sleep(COLLECTOR_DELAY);
    if !node.home.path().exists() {
        return Ok(());
    }
    // If it cannot be unlocked, the end of this process does that.
    node.gc().collect(|| drop(lock.unlock()))
}
