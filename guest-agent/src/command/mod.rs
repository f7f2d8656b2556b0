//! Commands. They belong to the agent, and connections come and go as their clients.

mod client;
mod environment;
mod input;
mod launch;
mod output;
mod pump;
mod registry;
mod ring;
mod stdio;

use std::os::fd::OwnedFd;
use std::sync::{Arc, Mutex, OnceLock, Weak};
use std::time::Instant;
use std::{io, mem};

pub use client::Client;
pub use launch::Launcher;
use pump::Pump;
pub use registry::Registry;
use rustix::process::{self, Pid, Signal};
use thawbox_protocol::agent::{Bytes, Exit, ProcessInfo, Reply, Scope, TerminalSize};
use thawbox_protocol::lock;

use crate::cgroup::Cgroup;
use crate::failure::{Context, invalid};
use crate::sys::signals;

/// What any thread may know about a command, or do to it. Its [`Pump`] owns the rest.
pub struct Command {
    pid: u32,
    argv: Vec<Bytes>,
    user: String,
    began: Instant,
    ended: OnceLock<(Exit, Instant)>,
    /// Gone once the command's last process is.
    cgroup: Weak<Cgroup>,
    /// The master side of its terminal, gone once that is closed.
    terminal: Option<Weak<OwnedFd>>,
    seat: Mutex<Seat>,
}

/// Where a command's pump is.
enum Seat {
    /// No thread runs it: the command is brand new, or it is over and has no clients.
    Parked(Box<Pump>),
    /// A thread runs it, and will take these clients when the eventfd `bell` rings.
    Running { arrivals: Vec<Client>, bell: Arc<OwnedFd> },
    /// The thread that ran it failed.
    Lost,
}

impl Command {
    /// The first reply to each client.
    pub fn started(&self) -> Reply {
        Reply::Started { pid: self.pid, terminal: self.terminal.is_some() }
    }

    /// Once the first process has ended its id may be reused, so any signal then goes to the whole tree.
    pub fn signal(&self, number: u8, scope: Scope) -> io::Result<()> {
        let signal =
            signals::by_number(number).ok_or_else(|| invalid(format!("there is no signal {number}")))?;
        let group = Pid::from_raw(self.pid as i32).filter(|_| self.ended.get().is_none());
        // Root can leave its cgroup, so SIGKILL goes both ways.
        if let Some(group) = group
            && (scope == Scope::Group || signal == Signal::KILL)
        {
            // It may have ended just now.
            let _ = process::kill_process_group(group, signal);
        }
        match self.cgroup.upgrade() {
            Some(cgroup) if scope == Scope::Tree || signal == Signal::KILL || group.is_none() => {
                cgroup.signal(signal)
            }
            _ => Ok(()),
        }
    }

    fn kill(&self) {
        if let Err(error) = self.signal(libc::SIGKILL as u8, Scope::Tree) {
            eprintln!("thawbox-agent: {error}");
        }
    }

    pub fn resize(&self, size: TerminalSize) -> io::Result<()> {
        let terminal =
            self.terminal.as_ref().ok_or_else(|| invalid(format!("command {} has no terminal", self.pid)))?;
        terminal.upgrade().map_or(Ok(()), |master| stdio::resize(&master, size)).cannot("resize the terminal")
    }

    fn describe(&self) -> ProcessInfo {
        ProcessInfo {
            pid: self.pid,
            argv: self.argv.clone(),
            user: self.user.clone(),
            age: self.began.elapsed(),
            ended: self.ended.get().map(|(exit, when)| (*exit, when.elapsed())),
        }
    }

    /// The bytes of output that it holds, if it is over and nobody reads it.
    fn retired_bytes(&self) -> Option<usize> {
        match &*lock(&self.seat) {
            Seat::Parked(pump) => self.ended.get().map(|_| pump.held_bytes()),
            Seat::Running { .. } => None,
            Seat::Lost => Some(0),
        }
    }

    /// Adds `client`. If no thread runs the pump, this one does until there is nothing left to do, and
    /// returns true.
    fn follow(&self, client: Option<Client>) -> bool {
        let mut seat = lock(&self.seat);
        let mut pump = match mem::replace(&mut *seat, Seat::Lost) {
            Seat::Parked(pump) => pump,
            Seat::Running { mut arrivals, bell } => {
                arrivals.extend(client);
                pump::ring(&bell);
                *seat = Seat::Running { arrivals, bell };
                return false;
            }
            Seat::Lost => return false,
        };
        *seat = Seat::Running { arrivals: Vec::new(), bell: pump.bell() };
        drop(seat);

        let _watch = KillOnPanic(self);
        pump.admit(client);
        loop {
            pump.run(self);
            let mut seat = lock(&self.seat);
            if !matches!(&*seat, Seat::Running { arrivals, .. } if !arrivals.is_empty()) {
                *seat = Seat::Parked(pump);
                return true;
            }
            drop(seat);
            pump.admit(self.take_arrivals());
        }
    }

    fn take_arrivals(&self) -> Vec<Client> {
        match &mut *lock(&self.seat) {
            Seat::Running { arrivals, .. } => mem::take(arrivals),
            Seat::Parked(_) | Seat::Lost => Vec::new(),
        }
    }
}

/// Ends a command whose pump has panicked, since nothing would enforce its timeout or read its output.
struct KillOnPanic<'a>(&'a Command);

impl Drop for KillOnPanic<'_> {
    fn drop(&mut self) {
        if std::thread::panicking() {
            self.0.kill();
            *lock(&self.0.seat) = Seat::Lost;
        }
    }
}
