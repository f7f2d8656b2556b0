//! The guest agent: the first process of a sandbox, or of the emulated host.
#![allow(dead_code)]

mod agent;
mod failure;
mod host;
mod sys;
mod system;

use std::process::ExitCode;

fn main() -> ExitCode {
    if std::process::id() != 1 {
        eprintln!("thawbox-agent: this program is a guest's init, and runs only as process 1");
        return ExitCode::FAILURE;
    }
    if let Err(error) = host::run() {
        eprintln!("thawbox-agent: {error}");
    }
    ExitCode::FAILURE
}
