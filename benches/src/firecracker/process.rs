//! One Firecracker process, with no jailer, no seccomp filter and no log.

use std::fs::{self, File};
use std::io;
use std::os::fd::AsRawFd;
use std::path::{Path, PathBuf};
use std::process::Stdio;
use std::time::{Duration, Instant};

use rustix::fs::inotify;
use serde_json::{Value, json};
use tempfile::TempDir;
use thawbox_store::IoContext;
use tokio::io::{AsyncBufReadExt, AsyncReadExt, AsyncWriteExt, BufReader};
use tokio::net::UnixStream;
use tokio::net::unix::pipe::Receiver;
use tokio::process::{Child, Command};
use tokio::time::timeout;

use super::HUGE_PAGE;
use super::pager::{self, Pager};
use crate::Error;
use crate::report::{Counts, Sample};

pub const STATE: &str = "state";
pub const MEMORY: &str = "memory";
const API: &str = "api";
const CONFIG: &str = "config.json";
const STDERR: &str = "stderr";
/// Has a folder for each VM, whose name begins with the id of its process.
const KVM_STATISTICS: &str = "/sys/kernel/debug/kvm";
const START_TIMEOUT: Duration = Duration::from_secs(60);

/// A folder for one process, in which everything is ready so that none of it is timed.
pub struct ProcessDir {
    folder: TempDir,
    handle: File,
    /// An inotify descriptor, which reads as a pipe does.
    watch: Receiver,
    pub stderr: File,
    /// With one, a restore has huge pages.
    pub pager: Option<Pager>,
}

pub struct Process {
    pub child: Child,
    pub dir: ProcessDir,
    api: Option<BufReader<UnixStream>>,
}

impl ProcessDir {
    pub fn new(parent: &Path) -> Result<Self, Error> {
        let prepare = || {
            let folder = TempDir::new_in(parent)?;
            let handle = File::open(folder.path())?;
            let stderr = File::create(folder.path().join(STDERR))?;
            let watch = inotify::init(inotify::CreateFlags::CLOEXEC | inotify::CreateFlags::NONBLOCK)?;
            inotify::add_watch(&watch, folder.path(), inotify::WatchFlags::CREATE)?;
            let watch = Receiver::from_owned_fd_unchecked(watch)?;
            io::Result::Ok(Self { folder, handle, watch, stderr, pager: None })
        };
        Ok(prepare().io_context("create a folder in", parent)?)
    }

    pub fn path(&self, name: &str) -> PathBuf {
        self.folder.path().join(name)
    }

    /// A path that is short enough for a socket.
    pub fn socket(&self, name: &str) -> PathBuf {
        format!("/proc/self/fd/{}/{name}", self.handle.as_raw_fd()).into()
    }

    /// Has the process boot at once with this configuration.
    pub fn configure(&self, config: &Value) -> Result<(), Error> {
        Ok(fs::write(self.path(CONFIG), config.to_string()).io_context("write", self.path(CONFIG))?)
    }

    /// `serial` gets the guest's console.
    pub fn spawn(self, program: &Path, serial: Stdio) -> Result<Process, Error> {
        let mut command = Command::new(program);
        command.args(["--no-seccomp", "--level", "off", "--api-sock", API]);
        if self.path(CONFIG).exists() {
            command.args(["--config-file", CONFIG]);
        }
        let stderr = self.stderr.try_clone().io_context("open", self.path(STDERR))?;
        command.current_dir(self.folder.path()).stdin(Stdio::null()).stdout(serial).stderr(stderr);
        let child = command.env_clear().kill_on_drop(true).spawn().io_context("run", program)?;
        Ok(Process { child, dir: self, api: None })
    }

    /// Waits on the folder rather than polling, which would take the processor from Firecracker.
    async fn connect(&mut self) -> io::Result<UnixStream> {
        loop {
            match UnixStream::connect(self.socket(API)).await {
                Err(error) if error.kind() == io::ErrorKind::NotFound => {
                    self.watch.read_buf(&mut Vec::with_capacity(1024)).await?;
                }
                // It has bound the socket, and is about to listen.
                Err(error) if error.kind() == io::ErrorKind::ConnectionRefused => {
                    std::thread::yield_now();
                    tokio::task::yield_now().await;
                }
                connected => return connected,
            }
        }
    }
}

impl Process {
    /// Sends a request, and does not wait for its answer.
    pub async fn send(&mut self, method: &str, path: &str, body: &Value) -> Result<(), Error> {
        let body = body.to_string();
        let request = format!("{method} {path} HTTP/1.1\r\nContent-Length: {}\r\n\r\n{body}", body.len());
        let sent = async { self.api().await?.write_all(request.as_bytes()).await }.await;
        self.explain(sent)
    }

    /// Waits for the answer to a request.
    pub async fn confirm(&mut self) -> Result<(), Error> {
        let answer = async {
            let api = self.api().await?;
            let mut head = String::new();
            while !head.ends_with("\r\n\r\n") && api.read_line(&mut head).await? > 0 {}
            if head.starts_with("HTTP/1.1 204") {
                return Ok(());
            }
            let length = head.lines().find_map(|line| line.strip_prefix("Content-Length: ")?.parse().ok());
            let mut body = String::new();
            api.take(length.unwrap_or(0)).read_to_string(&mut body).await?;
            Err(io::Error::other(body))
        };
        let answer = answer.await;
        self.explain(answer)
    }

    pub async fn call(&mut self, method: &str, path: &str, body: &Value) -> Result<(), Error> {
        self.send(method, path, body).await?;
        self.confirm().await
    }

    /// Asks it to load the snapshot in `folder` and resume it.
    pub async fn send_load(&mut self, folder: &Path, track_dirty_pages: bool) -> Result<(), Error> {
        let (backend, path, huge_pages) = match self.dir.pager {
            Some(_) => ("Uffd", pager::SOCKET.into(), "2M"),
            None => ("File", folder.join(MEMORY), "None"),
        };
        let body = json!({
            "snapshot_path": folder.join(STATE),
            "mem_backend": { "backend_type": backend, "backend_path": path },
            "track_dirty_pages": track_dirty_pages,
            "huge_pages": huge_pages,
            "resume_vm": true,
        });
        self.send("PUT", "/snapshot/load", &body).await
    }

    /// Pauses it, and saves a `Full` or a `Diff` snapshot in its folder. Firecracker syncs both files.
    pub async fn save(&mut self, kind: &str) -> Result<(), Error> {
        self.call("PATCH", "/vm", &json!({ "state": "Paused" })).await?;
        let body = json!({ "snapshot_type": kind, "snapshot_path": STATE, "mem_file_path": MEMORY });
        self.call("PUT", "/snapshot/create", &body).await
    }

    pub async fn resume(&mut self) -> Result<(), Error> {
        self.call("PATCH", "/vm", &json!({ "state": "Resumed" })).await
    }

    /// What its guest has cost so far, if this process may read debugfs.
    pub fn counts(&self) -> Option<Counts> {
        let prefix = format!("{}-", self.child.id()?);
        let mut folders = fs::read_dir(KVM_STATISTICS).ok()?.flatten();
        let folder = folders.find(|entry| entry.file_name().to_string_lossy().starts_with(&prefix))?.path();
        let count = |name| fs::read_to_string(folder.join(name)).ok()?.trim().parse().ok();
        let pager_faults = self.dir.pager.as_ref().map_or(0, Pager::faults);
        Some(Counts {
            exits: count("exits")?,
            page_faults: count("pf_taken")?,
            pager_faults,
            bytes_copied: pager_faults * HUGE_PAGE,
        })
    }

    /// Times a diff snapshot, until the guest runs again. It does not cover the disk.
    pub async fn time_diff(&mut self) -> Result<Sample, Error> {
        let began = Instant::now();
        self.save("Diff").await?;
        self.resume().await?;
        Ok(Sample::time(began.elapsed(), &[]))
    }

    /// Kills it, and waits until it is gone.
    pub async fn end(&mut self) -> Result<(), Error> {
        self.child.kill().await.map_err(Error::system("end Firecracker"))
    }

    /// Adds what Firecracker has said to an error.
    pub fn explain<T>(&self, result: io::Result<T>) -> Result<T, Error> {
        let said = || fs::read_to_string(self.dir.path(STDERR)).unwrap_or_default();
        result.map_err(|cause| Error::Firecracker(format!("{cause}\n{}", said()).trim().to_owned()))
    }

    async fn api(&mut self) -> io::Result<&mut BufReader<UnixStream>> {
        let api = match self.api.take() {
            Some(api) => api,
            None => tokio::select! {
                biased;
                stream = timeout(START_TIMEOUT, self.dir.connect()) => BufReader::new(stream??),
                status = self.child.wait() => return Err(io::Error::other(status?.to_string())),
            },
        };
        Ok(self.api.insert(api))
    }
}
