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
use process::{Place, Process};
use serde_json::{Value, json};
use thawbox_machine::{Blueprint, Platform, REHEARSALS};
use thawbox_protocol::agent::{self, Bytes, Exec, Op, Reply, Request, Wake};
use thawbox_protocol::message::asynchronous::{receive, send};
use thawbox_sandbox::Exit;
use thawbox_store::IoContext;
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
    blueprint: Blueprint,
    config: Value,
    /// Holds the snapshot, which is prepared as a template is.
    original: Option<Place>,
}

impl Peer {
    pub async fn prepare(
        program: &Path,
        platform: &Platform,
        blueprint: Blueprint,
        parent: &Path,
    ) -> Result<Self, Error> {
        (platform.progress)("preparing Firecracker's snapshot");
        let config = json!({
            "boot-source": {
                "kernel_image_path": blueprint.kernel.path,
                "initrd_path": Blueprint::initramfs(&platform.cache, &*platform.progress)?.path,
                "boot_args": format!("console=ttyS0 reboot=k panic=-1 {}", blueprint.all_arguments()),
            },
            "machine-config": {
                "vcpu_count": blueprint.shape.cpus,
                "mem_size_mib": blueprint.shape.memory >> 20,
                "huge_pages": "Transparent",
            },
            "drives": [{ "drive_id": DISK, "path_on_host": DISK, "is_root_device": false, "is_read_only": false }],
            "pmem": [{ "id": "image", "path_on_host": blueprint.image.path, "read_only": true }],
            "vsock": { "guest_cid": 3, "uds_path": VSOCK },
        });
        let mut peer =
            Self { program: program.into(), parent: parent.into(), blueprint, config, original: None };
        let (mut process, _) = peer.boot().await?;
        for (_, argv) in REHEARSALS {
            // As for a template, the image need not have the program.
            let _ = run(&process, &owned(argv), 0).await;
        }
        process
            .explain(async { receive::<Reply>(&mut request(&process, Op::Settle, 0).await?).await }.await)?;
        tokio::time::sleep(SETTLING_TIME).await;
        process.save("Full").await?;
        process.end().await?;
        peer.original = Some(process.place);
        Ok(peer)
    }

    /// What a restore reads.
    pub fn files(&self) -> [PathBuf; 3] {
        [self.saved("state"), self.saved("memory"), self.blueprint.image.path.clone()]
    }

    pub async fn time_boot(&self, argv: &[String]) -> Result<[Sample; 1], Error> {
        let (mut process, began) = self.boot().await?;
        let sample = time_command(&process, argv, began).await?;
        process.end().await.map(|()| [sample])
    }

    /// Starts `count` at once, and ends none until all have answered.
    pub async fn time_restores(&self, argv: &[String], count: usize) -> Result<Vec<Sample>, Error> {
        let places = (0..count).map(|_| self.place_for_restore()).collect::<Result<Vec<_>, _>>()?;
        let began = Instant::now();
        let start = async |place| {
            let process = self.restore(place, false).await?;
            time_command(&process, argv, began).await.map(|sample| (process, sample))
        };
        let mut samples = Vec::new();
        for (mut process, sample) in try_join_all(places.into_iter().map(start)).await? {
            process.end().await?;
            samples.push(sample);
        }
        Ok(samples)
    }

    /// Times a diff snapshot after `argv` has run.
    pub async fn time_diff(&self, argv: &[String]) -> Result<[Sample; 1], Error> {
        let mut process = self.restore(self.place_for_restore()?, true).await?;
        run(&process, argv, 1).await?;
        let sample = process.time_diff().await?;
        process.end().await.map(|()| [sample])
    }

    pub async fn time_teardown(&self) -> Result<[Sample; 1], Error> {
        let mut process = self.restore(self.place_for_restore()?, false).await?;
        run(&process, &owned(ECHO), 1).await?;
        let began = Instant::now();
        process.end().await.map(|()| [Sample::time(began.elapsed(), &[])])
    }

    /// Returns once the agent has called, with the time of the spawn.
    async fn boot(&self) -> Result<(Process, Instant), Error> {
        let place = Place::new(&self.parent)?;
        thawbox_rootfs::format_disk(&place.path(DISK), self.blueprint.shape.disk)?;
        place.configure(&self.config)?;
        let ready = place.socket(&format!("{VSOCK}_{}", agent::READY_PORT));
        let ready = UnixListener::bind(&ready).doing("listen on", &ready)?;
        let began = Instant::now();
        let mut process = place.spawn(&self.program, Stdio::null())?;
        let called = tokio::select! {
            called = timeout(self.blueprint.patience, ready.accept()) => called.unwrap_or_else(|late| Err(late.into())),
            status = process.child.wait() => status.and_then(|status| Err(io::Error::other(status.to_string()))),
        };
        process.explain(called)?;
        Ok((process, began))
    }

    fn saved(&self, name: &str) -> PathBuf {
        self.original.as_ref().map(|place| place.path(name)).unwrap_or_default()
    }

    fn place_for_restore(&self) -> Result<Place, Error> {
        let place = Place::new(&self.parent)?;
        let mut copy = std::process::Command::new("cp");
        let status = copy.arg("--sparse=always").arg(self.saved(DISK)).arg(place.path(DISK)).status();
        let copied =
            status.and_then(|status| status.success().then_some(()).ok_or(io::Error::other("cp failed")));
        copied.doing("copy", self.saved(DISK))?;
        Ok(place)
    }

    async fn restore(&self, place: Place, track_dirty_pages: bool) -> Result<Process, Error> {
        let mut process = place.spawn(&self.program, Stdio::null())?;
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
async fn run(process: &Process, argv: &[String], wake: u64) -> Result<Instant, Error> {
    let exec = Exec {
        argv: argv.iter().map(|argument| Bytes::from(argument.as_str())).collect(),
        ..Exec::default()
    };
    let mut stream = process.explain(request(process, Op::Exec(exec), wake).await)?;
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
async fn request(process: &Process, op: Op, wake: u64) -> io::Result<BufReader<UnixStream>> {
    let mut stream = BufReader::new(UnixStream::connect(process.place.socket(VSOCK)).await?);
    stream.write_all(format!("CONNECT {}\n", agent::PORT).as_bytes()).await?;
    let time = SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default();
    let wake = Wake { id: wake, time, entropy: [0; 32], hostname: format!("peer{wake}"), ..Wake::default() };
    send(&mut stream, &Request { version: agent::VERSION, wake: Some(wake), op }).await?;
    stream.read_line(&mut String::new()).await?;
    Ok(stream)
}
