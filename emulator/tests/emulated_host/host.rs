//! An emulated host with a cache folder of its own, and blocking ways to talk to it.

use std::ffi::OsString;
use std::fs;
use std::os::fd::OwnedFd;
use std::os::unix::net::UnixStream;
use std::path::{Path, PathBuf};
use std::time::Duration;

use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::process::{Pid, PidfdFlags, Signal, pidfd_open, pidfd_send_signal};
use tempfile::TempDir;
use thawbox_emulator::{Emulator, Error, KERNEL_CACHE_KIND};
use thawbox_guest_protocol::agent::{AttachMode, Bytes, Exec, Op, Reply, Request, Status, Stream, VERSION};
use thawbox_protocol::message::{receive, send};
use thawbox_store::{Cache, Digest, Progress, cache_folder, shared_memory_folder};

pub const BROKER_FLAG: &str = "--broker";
const TIMEOUT: Duration = Duration::from_secs(120);

pub struct Host {
    pub emulator: Emulator,
    cache: TempDir,
}

#[derive(Debug, PartialEq)]
pub struct Outcome {
    pub status: Status,
    pub stdout: Vec<u8>,
    pub stderr: Vec<u8>,
}

impl Host {
    /// A confined one that is not running yet. Its kernel is a copy of the one in the user's cache.
    pub fn new() -> Self {
        Self::with_broker(&[])
    }

    pub fn unconfined() -> Self {
        let mut host = Self::new();
        host.emulator = host.emulator.clone().unconfined();
        host
    }

    /// As [`Self::new`], with `wrapper` in front of the broker's command line.
    pub fn with_broker(wrapper: &[&str]) -> Self {
        let shared = Cache::new(cache_folder().unwrap());
        Emulator::new(shared.clone(), Vec::new()).prepare(&|line| eprintln!("{line}")).unwrap();
        let folder = TempDir::with_prefix_in("a cache,with=odd text", env!("CARGO_TARGET_TMPDIR")).unwrap();
        let cache = Cache::new(folder.path().to_owned());
        for entry in fs::read_dir(shared.folder().join(KERNEL_CACHE_KIND)).unwrap() {
            if let Some(key) = Digest::parse(entry.unwrap().file_name().to_str().unwrap())
                && let Some(kernel) = shared.get(KERNEL_CACHE_KIND, &key)
            {
                let copy = cache.blobs().add_copy(&kernel.path).unwrap();
                cache.set(KERNEL_CACHE_KIND, &key, &copy.digest).unwrap();
            }
        }
        let mut broker: Vec<OsString> = wrapper.iter().map(Into::into).collect();
        broker.extend([std::env::current_exe().unwrap().into(), BROKER_FLAG.into(), folder.path().into()]);
        let emulator = Emulator::new(cache, broker);
        assert!(emulator.is_prepared());
        Self { emulator, cache: folder }
    }

    pub fn cache(&self) -> Cache {
        Cache::new(self.cache.path().to_owned())
    }

    pub fn connect(&self, progress: Progress) -> Result<UnixStream, Error> {
        let stream =
            block_on(async { self.emulator.connect(progress).await.map(|stream| stream.into_std()) });
        let stream = stream?.unwrap();
        stream.set_nonblocking(false).unwrap();
        stream.set_read_timeout(Some(TIMEOUT)).unwrap();
        stream.set_write_timeout(Some(TIMEOUT)).unwrap();
        Ok(stream)
    }

    /// Sends a request, and returns the connection with the first reply.
    pub fn request(&self, op: Op) -> (UnixStream, Reply) {
        let mut stream = self.connect(&|_| {}).unwrap();
        send(&mut stream, &Request { version: VERSION, init: None, op }).unwrap();
        let reply = receive(&mut stream).unwrap();
        (stream, reply)
    }

    /// Starts a shell script with `path` as `$1`. It is killed when the connection ends.
    pub fn start(&self, script: &str, path: &Path) -> UnixStream {
        let words = [b"/bin/sh", &b"-ec"[..], script.as_bytes(), b"sh", path.as_os_str().as_encoded_bytes()];
        let exec = Exec {
            argv: words.map(Bytes::from).into(),
            stdin: true,
            attach: AttachMode::Owned,
            ..Exec::default()
        };
        let (stream, reply) = self.request(Op::Exec(exec));
        assert!(matches!(reply, Reply::Started { .. }), "{reply:?}");
        stream
    }

    /// The stdout of a script that must succeed.
    pub fn sh(&self, script: &str, path: &Path) -> String {
        let Outcome { status, stdout, stderr } = finish(self.start(script, path));
        assert_eq!(status, Status::Code(0), "{}", String::from_utf8_lossy(&stderr));
        String::from_utf8(stdout).unwrap()
    }

    /// The broker and QEMU.
    pub fn processes(&self) -> (Process, Process) {
        (Process::open(self.broker_pid()), Process::open(self.qemu_pid()))
    }

    pub fn qemu_pid(&self) -> Pid {
        let parent = format!("\nPPid:\t{}\n", self.broker_pid().as_raw_nonzero());
        let mut children = fs::read_dir("/proc").unwrap().flatten().filter(|entry| {
            fs::read_to_string(entry.path().join("status")).is_ok_and(|status| status.contains(&parent))
        });
        let qemu = children.next().unwrap().file_name().to_str().unwrap().parse().unwrap();
        Pid::from_raw(qemu).unwrap()
    }

    pub fn broker_pid(&self) -> Pid {
        rustix::net::sockopt::socket_peercred(self.connect(&|_| {}).unwrap()).unwrap().pid
    }

    /// The folder of its sockets and logs.
    pub fn broker_dir(&self) -> PathBuf {
        let address = self.connect(&|_| {}).unwrap().peer_addr().unwrap();
        let folder = address.as_pathname().unwrap().parent().unwrap();
        assert_eq!(folder.parent().unwrap(), shared_memory_folder().unwrap());
        folder.to_owned()
    }

    pub fn stop(&self) {
        block_on(self.emulator.stop()).unwrap();
    }
}

impl Drop for Host {
    fn drop(&mut self) {
        self.stop();
    }
}

/// Reads a command's output to its end.
pub fn finish(mut stream: UnixStream) -> Outcome {
    let mut stdout = Vec::new();
    let mut stderr = Vec::new();
    loop {
        match receive(&mut stream).unwrap() {
            Reply::Output(Stream::Stdout, bytes) => stdout.extend_from_slice(&bytes),
            Reply::Output(Stream::Stderr, bytes) => stderr.extend_from_slice(&bytes),
            Reply::Exited(exit) => return Outcome { status: exit.status, stdout, stderr },
            other => panic!("unexpected {other:?}"),
        }
    }
}

pub struct Process(OwnedFd);

impl Process {
    fn open(pid: Pid) -> Self {
        Self(pidfd_open(pid, PidfdFlags::empty()).unwrap())
    }

    pub fn kill(&self) {
        pidfd_send_signal(&self.0, Signal::KILL).unwrap();
    }

    pub fn has_ended(&self) -> bool {
        self.ends_within(Duration::ZERO)
    }

    pub fn wait(&self) {
        assert!(self.ends_within(TIMEOUT));
    }

    fn ends_within(&self, limit: Duration) -> bool {
        poll(&mut [PollFd::new(&self.0, PollFlags::IN)], Some(&Timespec::try_from(limit).unwrap())) == Ok(1)
    }
}

pub fn block_on<T>(future: impl Future<Output = T>) -> T {
    tokio::runtime::Builder::new_current_thread().enable_all().build().unwrap().block_on(future)
}
