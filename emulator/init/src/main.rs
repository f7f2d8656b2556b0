//! The init of the emulated host. It mounts the real machine's files, and runs what the broker's clients ask for.

mod cpus;
mod filesystems;
mod monitor_user;
mod serve;
mod splice;

use std::fs::{self, File};
use std::os::fd::OwnedFd;
use std::process::ExitCode;
use std::sync::Arc;
use std::time::Duration;
use std::{io, thread};

use rustix::event::{PollFd, PollFlags, poll};
use rustix::fs::{Mode, OFlags};
use serve::Server;
use thawbox_agent::{Context, system, threads};
use thawbox_relay::layout::MODULE_PREFIX;
use thawbox_relay::{Relay, Side};

const NAME: &str = "thawbox-emulator-init";

fn main() -> ExitCode {
    system::run_as_init(NAME, run)
}

/// Boots the emulated host and serves it until it stops.
fn run() -> io::Result<()> {
    load_modules()?;
    filesystems::mount_all()?;
    system::bring_up_loopback()?;
    let server = Arc::new(Server::start()?);
    cpus::start_others()?;
    let log = |error| eprintln!("{NAME}: {error}");
    Relay::new(Side::Child, open_port()?, open_link_disk()?)?.run(|connection| {
        let server = server.clone();
        threads::start(move || server.serve(connection.into()).unwrap_or_else(log)).unwrap_or_else(log);
    })
}

fn load_modules() -> io::Result<()> {
    for path in (0_u32..).map(|index| format!("/{MODULE_PREFIX}{index}")) {
        let module = match File::open(&path) {
            Err(error) if error.kind() == io::ErrorKind::NotFound => break,
            opened => opened?,
        };
        rustix::system::finit_module(module, c"", 0).cannot(format_args!("load {path}"))?;
        fs::remove_file(path)?;
    }
    Ok(())
}

/// The second disk. The broker writes to it too, so nothing of it may be cached.
fn open_link_disk() -> io::Result<File> {
    let flags = OFlags::RDWR | OFlags::DIRECT | OFlags::CLOEXEC;
    rustix::fs::open("/dev/vdb", flags, Mode::empty()).map(File::from).cannot("open the link's disk")
}

/// The one virtio-serial port. The kernel adds and connects it in the background, and the broker limits the wait.
fn open_port() -> io::Result<OwnedFd> {
    let pause = || thread::sleep(Duration::from_millis(5));
    let path = loop {
        let mut devices = fs::read_dir("/dev")?.flatten();
        match devices.find(|device| device.file_name().as_encoded_bytes().starts_with(b"vport")) {
            Some(port) => break port.path(),
            None => pause(),
        }
    };
    let port = File::options().read(true).write(true).open(path).cannot("open the port to the broker")?;
    loop {
        let mut state = [PollFd::new(&port, PollFlags::OUT)];
        poll(&mut state, None)?;
        if !state[0].revents().contains(PollFlags::HUP) {
            return Ok(port.into());
        }
        pause();
    }
}
