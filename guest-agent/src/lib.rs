//! The guest agent: the first process of a sandbox. Another init can use it as a library, to run commands.
//!
//! Each connection is served by one thread, from start to end, and the thread that starts a command also
//! moves its input and output. So a start-up costs no hand-over between threads, and whatever blocks holds up
//! only its own operation.

mod accounts;
mod agent;
mod boot;
mod boot_id;
mod build_tool;
mod cgroup;
mod command;
mod connection;
mod copy;
mod devices;
mod etc_files;
mod failure;
mod files;
mod fuse;
mod guest_init;
mod helpers;
mod limits;
mod listener;
mod mounts;
mod network;
mod procfs;
mod reaper;
mod s3fs;
mod sys;
pub mod system;
pub mod threads;
mod volumes;

use std::process::ExitCode;

pub use accounts::Credentials;
pub use command::CommandService;
pub use failure::Context;
pub use guest_init::GuestInitializer;
pub use reaper::Child;
pub use sys::spawn::SpawnPlan;

const HELPERS: [helpers::Helper; 2] =
    [(network::capture::NAME, network::capture::run), (s3fs::server::NAME, s3fs::server::run)];

/// The agent's program: a sandbox's init, one of the helpers that it starts, or the tool of a build.
pub fn run() -> ExitCode {
    if let Some(status) = build_tool::run_if_called() {
        return status;
    }
    match helpers::run_if_called(&HELPERS) {
        None => system::run_as_init("thawbox-agent", boot::run),
        Some(Ok(())) => ExitCode::SUCCESS,
        Some(Err(error)) => {
            eprintln!("thawbox-agent: a helper has failed: {error}");
            ExitCode::FAILURE
        }
    }
}
