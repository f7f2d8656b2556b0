//! The emulated host: a QEMU process whose kernel provides `/dev/kvm` on a machine that has none.
//!
//! A detached *broker* process owns QEMU and listens on a Unix socket. Each connection to it reaches the
//! emulated host's init, which serves the operations on commands of [`thawbox_guest_protocol::agent`]. The real
//! machine's files appear there at the same paths, except for `/dev`, `/proc` and `/sys`.
//!
//! There are two such hosts, each with a broker. Sandboxes run on the *confined* one, whose QEMU is jailed and has
//! only the files that its open connections have granted. The *unconfined* one has all the user's files.
//!
//! A supervisor knows it only as a [`thawbox_vmm_client::MonitorHost`].

mod broker;
mod broker_dir;
mod error;
mod grant;
mod jail;
mod kernel;
mod monitor_host;
mod process;
mod profile;
mod programs;
mod qemu;
mod scratch;
mod start;
mod tsc;

use std::ffi::OsString;
use std::path::{Path, PathBuf};
use std::thread;

pub use broker::run_broker;
use broker_dir::BrokerDir;
pub use error::Error;
pub use grant::Grant;
pub use kernel::KIND as KERNEL_CACHE_KIND;
pub use profile::PROFILE_VARIABLE;
use profile::Profile;
pub use programs::missing_packages;
pub use qemu::FIXED_ADDRESSES;
use qemu::{HostKind, QemuSpec};
use thawbox_protocol::message::asynchronous::{receive, send};
use thawbox_relay::layout::IMMUTABLE_FOLDER;
pub use thawbox_relay::layout::SCRATCH_FOLDER;
use thawbox_store::{Blob, Cache, Progress};
use tokio::net::UnixStream;
use tokio::sync::{mpsc, oneshot};

/// An emulated host that belongs to this user and one cache folder, whether or not it is running.
#[derive(Clone, Debug)]
pub struct Emulator {
    cache: Cache,
    broker: Vec<OsString>,
    kind: HostKind,
}

impl Emulator {
    /// The confined host.
    ///
    /// `broker` is the program and arguments of a process that calls [`run_broker`] with the same cache. It
    /// must be of the same build as the caller, which `/proc/self/exe` is even after a rebuild.
    pub fn new(cache: Cache, broker: Vec<OsString>) -> Self {
        Self { cache, broker, kind: HostKind::Confined }
    }

    /// The other host, which can read and write all the user's files. It is not for sandboxes.
    pub fn unconfined(self) -> Self {
        Self { kind: HostKind::Unconfined, ..self }
    }

    /// Fetches and caches what the emulated host boots. It blocks.
    pub fn prepare(&self, progress: Progress) -> Result<Blob, Error> {
        kernel::fetch(&self.cache, &Profile::from_env()?.linux, progress)
    }

    /// Whether [`Self::prepare`] has nothing to do.
    pub fn is_prepared(&self) -> bool {
        Profile::from_env().is_ok_and(|profile| kernel::cached(&self.cache, &profile.linux).is_some())
    }

    /// Opens a connection to the init, after preparing and starting the emulated host if need be.
    pub async fn connect(&self, progress: Progress<'_>) -> Result<UnixStream, Error> {
        self.connect_with(&[], progress).await
    }

    /// As [`Self::connect`]. The confined host has `grants` from its return until the connection ends.
    pub async fn connect_with(&self, grants: &[Grant], progress: Progress<'_>) -> Result<UnixStream, Error> {
        let mut stream = self.connect_to_broker(progress).await?;
        if self.kind == HostKind::Confined {
            let action = "talk to the emulated host's broker";
            send(&mut stream, &grants).await.map_err(Error::system(action))?;
            let answer: Result<(), String> = receive(&mut stream).await.map_err(Error::system(action))?;
            answer.map_err(Error::Grant)?;
        }
        Ok(stream)
    }

    async fn connect_to_broker(&self, progress: Progress<'_>) -> Result<UnixStream, Error> {
        if let Ok(socket) = self.socket()
            && let Ok(stream) = UnixStream::connect(socket).await
        {
            return Ok(stream);
        }
        let emulator = self.clone();
        let stream = on_a_thread(progress, move |progress| start::connect(&emulator, progress)).await?;
        let stream = stream.set_nonblocking(true).and_then(|()| UnixStream::from_std(stream));
        stream.map_err(Error::system("connect to the emulated host"))
    }

    /// Whether [`Self::connect`] would find it running.
    pub fn is_running(&self) -> bool {
        self.socket().is_ok_and(|socket| broker_dir::is_listening(&socket))
    }

    /// Stops both hosts, and any that other builds started for this cache folder. Returns once they are gone.
    pub async fn stop(&self) -> Result<(), Error> {
        let broker_dir = BrokerDir::of(&self.cache)?;
        on_a_thread(&|_| {}, move |progress| broker_dir.lock(progress)?.stop_all()).await
    }

    fn socket(&self) -> Result<PathBuf, Error> {
        Ok(BrokerDir::of(&self.cache)?.socket(&QemuSpec::find(&self.cache)?.identity(self.kind)))
    }
}

/// Where the emulated host reads the file at `real` through its page cache. The file must never change.
pub fn immutable_path(real: &Path) -> PathBuf {
    // An absolute link would lead out of the cached mount. A missing file is left for its reader to report.
    let real = real.canonicalize().or_else(|_| std::path::absolute(real)).unwrap_or_else(|_| real.to_owned());
    Path::new(IMMUTABLE_FOLDER).join(real.strip_prefix("/").unwrap_or(&real))
}

/// Runs a blocking job. Unlike one of tokio's, it does not hold up the runtime's end if it is abandoned.
async fn on_a_thread<T: Send + 'static>(
    progress: Progress<'_>,
    job: impl FnOnce(Progress) -> Result<T, Error> + Send + 'static,
) -> Result<T, Error> {
    let (report, mut reports) = mpsc::unbounded_channel();
    let (finish, finished) = oneshot::channel();
    let work = move || drop(finish.send(job(&|line| drop(report.send(line.to_owned())))));
    thread::Builder::new().spawn(work).map_err(Error::system("start a thread"))?;
    while let Some(line) = reports.recv().await {
        progress(&line);
    }
    finished.await.expect("the job does not panic")
}
