//! Firecracker, with thawbox's kernel, image, agent and size, and with the fastest settings that it has:
//! transparent huge pages for a boot, and a mapped file for a restore. Its disk is copied before the clock starts.

mod probe;
mod process;

use std::io;
use std::path::{Path, PathBuf};
use std::process::Stdio;
use std::time::{Duration, Instant, SystemTime};

use futures_util::future::try_join_all;
pub use probe::ProbePeer;
use process::{Process, ProcessDir};
use serde_json::{Value, json};
use thawbox_protocol::guest::agent::{self, Bytes, Exec, GuestInit, Op, Reply, Request};
use thawbox_protocol::message::asynchronous::{receive, send};
use thawbox_sandbox::Exit;
use thawbox_store::IoContext;
use thawbox_vmm_client::{BootSpec, MonitorLauncher, WARMUP_COMMANDS};
use tokio::io::{AsyncBufReadExt, AsyncWriteExt, BufReader};
use tokio::net::{UnixListener, UnixStream};
use tokio::time::timeout;

use crate::Error;
use crate::plan::{ECHO, owned};
use crate::report::Sample;

/// Lets the guest go idle. It has no free memory to report, since it has no balloon.
const SETTLING_TIME: Duration = Duration::from_secs(1);
const DISK: &str = "disk";
const VSOCK: &str = "vsock";

/// What Firecracker starts from.
pub struct Peer {
    program: PathBuf,
    parent: PathBuf,
    boot_spec: BootSpec,
    config: Value,
    /// Holds the snapshot, which is prepared as thawbox's base snapshot is.
    original: Option<ProcessDir>,
}

impl Peer {
    pub async fn prepare(
        program: &Path,
        launcher: &MonitorLauncher,
        boot_spec: BootSpec,
        parent: &Path,
    ) -> Result<Self, Error> {
        (launcher.progress)("preparing Firecracker's snapshot");
        let config = json!({
            "boot-source": {
                "kernel_image_path": boot_spec.kernel.path,
                "initrd_path": BootSpec::initramfs(&launcher.cache, &*launcher.progress)?.path,
                "boot_args": format!("console=ttyS0 reboot=k panic=-1 {}", boot_spec.all_arguments()),
            },
            "machine-config": {
                "vcpu_count": boot_spec.size.cpus,
                "mem_size_mib": boot_spec.size.memory >> 20,
                "huge_pages": "Transparent",
            },
            "drives": [{ "drive_id": DISK, "path_on_host": DISK, "is_root_device": false, "is_read_only": false }],
            "pmem": [{ "id": "image", "path_on_host": boot_spec.image.path, "read_only": true }],
            "vsock": { "guest_cid": 3, "uds_path": VSOCK },
        });
        let mut peer =
            Self { program: program.into(), parent: parent.into(), boot_spec, config, original: None };
        let (mut process, _) = peer.boot().await?;
        for (_, argv) in WARMUP_COMMANDS {
            // As for a base snapshot, the image need not have the program.
            let _ = run(&process, &owned(argv), 0).await;
        }
        process.explain(
            async { receive::<Reply>(&mut request(&process, Op::PrepareSnapshot, 0).await?).await }.await,
        )?;
        tokio::time::sleep(SETTLING_TIME).await;
        process.save("Full").await?;
        process.end().await?;
        peer.original = Some(process.dir);
        Ok(peer)
    }

    /// What a restore reads.
    pub fn files(&self) -> [PathBuf; 3] {
        [self.saved("state"), self.saved("memory"), self.boot_spec.image.path.clone()]
    }

    pub async fn time_boot(&self, argv: &[String]) -> Result<[Sample; 1], Error> {
        let (mut process, began) = self.boot().await?;
        let sample = time_command(&process, argv, began).await?;
        process.end().await.map(|()| [sample])
    }

    /// Starts `count` at once, and ends none until all have answered.
    pub async fn time_restores(&self, argv: &[String], count: usize) -> Result<Vec<Sample>, Error> {
        let dirs = (0..count).map(|_| self.dir_for_restore()).collect::<Result<Vec<_>, _>>()?;
        let began = Instant::now();
        let start = async |dir| {
            let process = self.restore(dir, false).await?;
            time_command(&process, argv, began).await.map(|sample| (process, sample))
        };
        let mut samples = Vec::new();
        for (mut process, sample) in try_join_all(dirs.into_iter().map(start)).await? {
            process.end().await?;
            samples.push(sample);
        }
        Ok(samples)
    }

    /// Times a diff snapshot after `argv` has run.
    pub async fn time_diff(&self, argv: &[String]) -> Result<[Sample; 1], Error> {
        let mut process = self.restore(self.dir_for_restore()?, true).await?;
        run(&process, argv, 1).await?;
        let sample = process.time_diff().await?;
        process.end().await.map(|()| [sample])
    }

    pub async fn time_teardown(&self) -> Result<[Sample; 1], Error> {
        let mut process = self.restore(self.dir_for_restore()?, false).await?;
        run(&process, &owned(ECHO), 1).await?;
        let began = Instant::now();
        process.end().await.map(|()| [Sample::time(began.elapsed(), &[])])
    }

    /// Returns once the agent has called, with the time of the spawn.
    async fn boot(&self) -> Result<(Process, Instant), Error> {
        let dir = ProcessDir::new(&self.parent)?;
        thawbox_rootfs::format_disk(&dir.path(DISK), self.boot_spec.size.disk)?;
        dir.configure(&self.config)?;
        let ready = dir.socket(&format!("{VSOCK}_{}", agent::READY_PORT));
        let ready = UnixListener::bind(&ready).io_context("listen on", &ready)?;
        let began = Instant::now();
        let mut process = dir.spawn(&self.program, Stdio::null())?;
        let called = tokio::select! {
            called = timeout(self.boot_spec.boot_timeout, ready.accept()) => called.unwrap_or_else(|late| Err(late.into())),
            status = process.child.wait() => status.and_then(|status| Err(io::Error::other(status.to_string()))),
        };
        process.explain(called)?;
        Ok((process, began))
    }

    fn saved(&self, name: &str) -> PathBuf {
        self.original.as_ref().map(|dir| dir.path(name)).unwrap_or_default()
    }

    fn dir_for_restore(&self) -> Result<ProcessDir, Error> {
        let dir = ProcessDir::new(&self.parent)?;
        let mut copy = std::process::Command::new("cp");
        let status = copy.arg("--sparse=always").arg(self.saved(DISK)).arg(dir.path(DISK)).status();
        let copied =
            status.and_then(|status| status.success().then_some(()).ok_or(io::Error::other("cp failed")));
        copied.io_context("copy", self.saved(DISK))?;
        Ok(dir)
    }

    async fn restore(&self, dir: ProcessDir, track_dirty_pages: bool) -> Result<Process, Error> {
        let mut process = dir.spawn(&self.program, Stdio::null())?;
        process.send_load(&self.saved(""), track_dirty_pages).await?;
        process.confirm().await.map(|()| process)
    }
}

async fn time_command(process: &Process, argv: &[String], began: Instant) -> Result<Sample, Error> {
    let machine = began.elapsed();
    let total = run(process, argv, 1).await? - began;
    Ok(Sample::time(total, &[("machine", machine), ("guest", total - machine)]))
}

/// Runs a command to its end, and returns when its first output came.
async fn run(process: &Process, argv: &[String], init_id: u64) -> Result<Instant, Error> {
    let exec = Exec {
        argv: argv.iter().map(|argument| Bytes::from(argument.as_str())).collect(),
        ..Exec::default()
    };
    let mut stream = process.explain(request(process, Op::Exec(exec), init_id).await)?;
    let mut first = None;
    loop {
        match process.explain(receive(&mut stream).await)? {
            Reply::Started { .. } => {}
            Reply::Exited(exit) => match Exit::from(exit).code {
                0 => return Ok(first.unwrap_or_else(Instant::now)),
                code => return Err(Error::Command(argv.join(" "), code)),
            },
            Reply::Failed(failure) => return Err(thawbox_sandbox::Error::from(failure).into()),
            _ => first = first.or(Some(Instant::now())),
        }
    }
}

/// Connects to the agent, and wakes it as a supervisor would.
async fn request(process: &Process, op: Op, init_id: u64) -> io::Result<BufReader<UnixStream>> {
    let mut stream = BufReader::new(UnixStream::connect(process.dir.socket(VSOCK)).await?);
    stream.write_all(format!("CONNECT {}\n", agent::PORT).as_bytes()).await?;
    let time = SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default();
    let init = GuestInit {
        id: init_id,
        time,
        entropy: [0; 32],
        hostname: format!("peer{init_id}"),
        ..GuestInit::default()
    };
    send(&mut stream, &Request { version: agent::VERSION, init: Some(init), op }).await?;
    stream.read_line(&mut String::new()).await?;
    Ok(stream)
}
