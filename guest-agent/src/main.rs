//! The guest agent: the first process of a sandbox, or of the emulated host.
//!
//! Each connection is served by one thread, from start to end, and the thread that starts a command also
//! moves its input and output. So a start-up costs no hand-over between threads, and whatever blocks holds up
//! only its own operation.

mod accounts;
mod agent;
mod boot;
mod cgroup;
mod command;
mod connection;
mod copy;
mod devices;
mod failure;
mod files;
mod helpers;
mod host;
mod limits;
mod listener;
mod mounts;
mod names;
mod network;
mod objects;
mod reaper;
mod shares;
mod splice;
mod sys;
mod system;
mod threads;
mod wake;

use std::process::ExitCode;
use std::{env, io};

use rustix::thread::{CapabilitySet, remove_capability_from_bounding_set};

use crate::failure::Context;

fn main() -> ExitCode {
    if std::process::id() != 1 {
        if let Some(outcome) = helpers::run() {
            let report = |error| eprintln!("thawbox-agent: a helper has failed: {error}");
            return outcome.map_err(report).map_or(ExitCode::FAILURE, |()| ExitCode::SUCCESS);
        }
        eprintln!("thawbox-agent: this program is a guest's init, and runs only as process 1");
        return ExitCode::FAILURE;
    }
    if let Err(error) = run() {
        eprintln!("thawbox-agent: {error}");
    }
    // The kernel panics as soon as its first process exits, without waiting for the console.
    let _ = rustix::termios::tcdrain(io::stderr());
    ExitCode::FAILURE
}

fn run() -> io::Result<()> {
    // Threads inherit these settings, so they come before the first one.
    sys::memory::tune_allocator(sys::memory::LARGE);
    sys::signals::block_child_signal();
    remove_capability_from_bounding_set(CapabilitySet::SYS_BOOT).cannot("keep commands from rebooting")?;

    if env::var_os("THAWBOX_HOST").is_some_and(|value| value == "1") { host::run() } else { boot::run() }
}
