//! A command to run in a guest.

use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;
use std::time::Duration;

use thawbox_guest_protocol::agent::{AttachMode, Bytes, Exec, Op, TerminalSize};

/// Starts bash, or sh in an image that has no bash.
pub const SHELL: [&str; 3] = ["sh", "-c", "command -v bash >/dev/null && exec bash; exec sh"];

/// A command to run in a guest. No shell is involved.
#[derive(Clone, Debug)]
pub struct Command {
    exec: Exec,
    is_for_entrypoint: bool,
}

impl Command {
    /// The program, which is looked up in the guest's `PATH`, and its arguments. With neither, it is the
    /// image's ENTRYPOINT and CMD.
    pub fn new(argv: impl IntoIterator<Item = impl AsRef<OsStr>>) -> Self {
        let exec = Exec { argv: argv.into_iter().map(bytes).collect(), ..Exec::default() };
        Self { exec, is_for_entrypoint: false }
    }

    /// The image's ENTRYPOINT, with these arguments in the place of its CMD.
    pub fn entrypoint(arguments: impl IntoIterator<Item = impl AsRef<OsStr>>) -> Self {
        Self { is_for_entrypoint: true, ..Self::new(arguments) }
    }

    /// Sets a variable. Nothing is inherited from this process.
    pub fn env(mut self, name: impl AsRef<OsStr>, value: impl AsRef<OsStr>) -> Self {
        self.exec.env.push((bytes(name), bytes(value)));
        self
    }

    /// Sets the working folder. The default is the user's home, which is also what a relative one starts from.
    pub fn dir(mut self, folder: impl AsRef<OsStr>) -> Self {
        self.exec.dir = Some(bytes(folder));
        self
    }

    /// Sets who runs it: `NAME` or `UID`, with or without `:GROUP` or `:GID`. The default is `user`.
    pub fn user(mut self, user: impl Into<String>) -> Self {
        self.exec.user = Some(user.into());
        self
    }

    /// Keeps stdin open for `Process::take_stdin`. Otherwise it is empty.
    pub fn stdin(mut self) -> Self {
        self.exec.stdin = true;
        self
    }

    /// Runs it on a terminal. All of its output then counts as stdout.
    pub fn terminal(mut self, size: TerminalSize) -> Self {
        self.exec.terminal = Some(size);
        self
    }

    /// Kills it, with all its descendants, if it is still running after this long.
    pub fn timeout(mut self, time: Duration) -> Self {
        self.exec.timeout = Some(time);
        self
    }
}

impl AsRef<Exec> for Command {
    fn as_ref(&self) -> &Exec {
        &self.exec
    }
}

/// The request that starts `command`.
pub fn start_request(command: &Command, attach: AttachMode) -> Op {
    let exec = Exec { attach, ..command.exec.clone() };
    if command.is_for_entrypoint { Op::ExecEntrypoint(exec) } else { Op::Exec(exec) }
}

fn bytes(text: impl AsRef<OsStr>) -> Bytes {
    Bytes::from(text.as_ref().as_bytes())
}
