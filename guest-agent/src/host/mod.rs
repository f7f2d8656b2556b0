//! The init of the emulated host.

mod filesystems;
#[allow(dead_code, reason = "the broker uses the rest")]
#[path = "../../../emulator/relay/src/lib.rs"]
mod relay;
mod view;

use std::fs::{self, File};
use std::os::fd::OwnedFd;
use std::time::Duration;
use std::{io, thread};

use relay::layout::MODULE_PREFIX;
use relay::{Relay, Side};
use rustix::event::{PollFd, PollFlags, poll};

use crate::agent::{Agent, Role};
use crate::failure::Context;
use crate::system;

/// Boots the emulated host and serves it until it stops.
pub fn run() -> io::Result<()> {
    load_modules()?;
    filesystems::mount_all()?;
    system::bring_up_loopback()?;
    let agent = Agent::start(Role::Host, None)?;
    Relay::new(Side::Child, open_port()?)?.run(|connection| view::serve(&agent, connection))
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
