//! The flags that describe how a command runs.

use std::env;
use std::ffi::{OsStr, OsString};
use std::os::unix::ffi::OsStrExt;
use std::path::PathBuf;

use anyhow::{Context, ensure};
use clap::Args;
use thawbox_sandbox::{Command, TerminalSize, Time};

use crate::terminal;

#[derive(Args)]
#[command(next_help_heading = "Exec options")]
pub struct ExecOptions {
    /// Pass stdin on to the command
    #[arg(short, long)]
    pub interactive: bool,
    /// Run the command on a terminal
    #[arg(short, long)]
    pub tty: bool,
    /// Leave the command in the background, and print its id (for run, the sandbox's)
    #[arg(short, long, conflicts_with = "report")]
    pub detach: bool,
    /// Pass CMD to the image's ENTRYPOINT as its arguments
    #[arg(long)]
    pub args: bool,
    /// Set a variable; a bare K takes its value from this environment
    #[arg(short, long, value_name = "K=V")]
    env: Vec<OsString>,
    /// The working folder [default: the user's home]
    #[arg(short, long, value_name = "DIR")]
    workdir: Option<OsString>,
    /// NAME or UID, with or without :GROUP [default: user]
    #[arg(short, long)]
    user: Option<String>,
    /// Kill the command and all its descendants after this long
    #[arg(long, value_name = "TIME")]
    timeout: Option<Time>,
    /// Write how the command ended, and how long it took, to this file as JSON
    #[arg(long, value_name = "FILE")]
    pub report: Option<PathBuf>,
}

impl ExecOptions {
    pub fn command(&self, argv: &[OsString]) -> anyhow::Result<Command> {
        let mut command = if self.args { Command::entrypoint(argv) } else { Command::new(argv) };
        if self.interactive {
            command = command.stdin();
        }
        if self.tty {
            command = command.terminal(terminal::size().unwrap_or(TerminalSize { rows: 24, columns: 80 }));
        }
        for setting in &self.env {
            let (name, value) = variable(setting)?;
            command = command.env(name, value);
        }
        if let Some(folder) = &self.workdir {
            command = command.dir(folder);
        }
        if let Some(user) = &self.user {
            command = command.user(user);
        }
        // As for timeout(1), zero is no limit.
        if let Some(Time(limit)) = self.timeout.filter(|limit| !limit.0.is_zero()) {
            command = command.timeout(limit);
        }
        Ok(command)
    }
}

/// Reads `-e` for a whole sandbox, whose variables are text.
pub fn text_variable(setting: &OsStr) -> anyhow::Result<(String, String)> {
    let (name, value) = variable(setting)?;
    let texts = name.to_str().zip(value.to_str()).with_context(|| format!("-e {name:?} is not UTF-8"))?;
    Ok((texts.0.into(), texts.1.into()))
}

fn variable(setting: &OsStr) -> anyhow::Result<(&OsStr, OsString)> {
    let mut parts = setting.as_bytes().splitn(2, |byte| *byte == b'=').map(OsStr::from_bytes);
    let name = parts.next().unwrap_or_default();
    ensure!(!name.is_empty(), "-e {setting:?} has no name: write NAME=VALUE");
    let value = parts.next().map(OsStr::to_owned).or_else(|| env::var_os(name));
    Ok((name, value.with_context(|| format!("-e {name:?} has no value, and is not set here either"))?))
}
