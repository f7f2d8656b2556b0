//! A command to run in a guest.

use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;
use std::time::Duration;

use thawbox_guest_protocol::agent::{Bytes, Exec, TerminalSize};

/// A command to run in a guest. No shell is involved.
#[derive(Clone, Debug)]
pub struct Command(Exec);

impl Command {
    /// The program, which is looked up in the guest's `PATH`, and its arguments. With neither, it is the
    /// image's ENTRYPOINT and CMD.
    pub fn new(argv: impl IntoIterator<Item = impl AsRef<OsStr>>) -> Self {
        Self(Exec { argv: argv.into_iter().map(bytes).collect(), ..Exec::default() })
    }

    /// Sets a variable. Nothing is inherited from this process.
    pub fn env(mut self, name: impl AsRef<OsStr>, value: impl AsRef<OsStr>) -> Self {
        self.0.env.push((bytes(name), bytes(value)));
        self
    }

    /// Sets the working folder. The default is the user's home, which is also what a relative one starts from.
    pub fn dir(self, folder: impl AsRef<OsStr>) -> Self {
        Self(Exec { dir: Some(bytes(folder)), ..self.0 })
    }

    /// Sets who runs it: `NAME` or `UID`, with or without `:GROUP` or `:GID`. The default is `user`.
    pub fn user(self, user: impl Into<String>) -> Self {
        Self(Exec { user: Some(user.into()), ..self.0 })
    }

    /// Keeps stdin open for `Process::take_stdin`. Otherwise it is empty.
    pub fn stdin(self) -> Self {
        Self(Exec { stdin: true, ..self.0 })
    }

    /// Runs it on a terminal. All of its output then counts as stdout.
    pub fn terminal(self, size: TerminalSize) -> Self {
        Self(Exec { terminal: Some(size), ..self.0 })
    }

    /// Kills it, with all its descendants, if it is still running after this long.
    pub fn timeout(self, time: Duration) -> Self {
        Self(Exec { timeout: Some(time), ..self.0 })
    }
}

impl AsRef<Exec> for Command {
    fn as_ref(&self) -> &Exec {
        &self.0
    }
}

fn bytes(text: impl AsRef<OsStr>) -> Bytes {
    Bytes::from(text.as_ref().as_bytes())
}
