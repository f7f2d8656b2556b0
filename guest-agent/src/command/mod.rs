//! Commands. They belong to the agent, and connections come and go as their clients.

mod client;
mod environment;
mod input;
mod launch;
mod output;
mod pump;
mod registry;
mod ring;
mod service;
mod stdio;

use std::os::fd::OwnedFd;
use std::sync::{Arc, Mutex, OnceLock, Weak};
use std::time::Instant;
use std::{io, mem};

use client::Client;
use pump::Pump;
use rustix::process::{self, Pid, Signal};
pub use service::{CommandService, Outcome};
use thawbox_guest_protocol::agent::{Bytes, Exit, ProcessInfo, Reply, Scope, TerminalSize};
use thawbox_protocol::lock;

use crate::cgroup::Cgroup;
use crate::failure::{Context, invalid};
use crate::sys::signals;

/// What any thread may know about a command, or do to it. Its [`Pump`] owns the rest.
pub struct Command {
    pid: u32,
    argv: Vec<Bytes>,
    user: String,
    /// Whether its timeout kills only its first process.
    spares_descendants: bool,
    began: Instant,
    ended: OnceLock<(Exit, Instant)>,
    /// Gone once the command's last process is.
    cgroup: Weak<Cgroup>,
    /// The master side of its terminal, gone once that is closed.
    terminal: Option<Weak<OwnedFd>>,
    pump_state: Mutex<PumpState>,
}

/// Where a command's pump is.
enum PumpState {
    /// No thread runs it: the command is brand new, or it is over and has no clients.
    Parked(Box<Pump>),
    /// A thread runs it, and will take these clients when the eventfd `wakeup` is written.
    Running { new_clients: Vec<Client>, wakeup: Arc<OwnedFd> },
    /// The thread that ran it has panicked.
    Panicked,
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

    /// Call it only while the first process runs.
    fn time_out(&self) {
        match Pid::from_raw(self.pid as i32).filter(|_| self.spares_descendants) {
            // It may have ended just now.
            Some(first) => _ = process::kill_process(first, Signal::KILL),
            None => self.kill(),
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
        let Some(master) = terminal.upgrade() else { return Ok(()) };
        stdio::resize(&master, size).cannot("resize the terminal")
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
    fn idle_bytes(&self) -> Option<usize> {
        match &*lock(&self.pump_state) {
            PumpState::Parked(pump) => self.ended.get().map(|_| pump.held_bytes()),
            PumpState::Running { .. } => None,
            PumpState::Panicked => Some(0),
        }
    }

    /// Adds `client`. If no thread runs the pump, this one does until there is nothing left to do, and
    /// returns true.
    fn follow(&self, client: Option<Client>) -> bool {
        let mut pump_state = lock(&self.pump_state);
        let mut pump = match mem::replace(&mut *pump_state, PumpState::Panicked) {
            PumpState::Parked(pump) => pump,
            PumpState::Running { mut new_clients, wakeup } => {
                new_clients.extend(client);
                pump::wake(&wakeup);
                *pump_state = PumpState::Running { new_clients, wakeup };
                return false;
            }
            PumpState::Panicked => return false,
        };
        *pump_state = PumpState::Running { new_clients: Vec::new(), wakeup: pump.wakeup() };
        drop(pump_state);

        let _guard = KillOnPanic(self);
        pump.add_clients(client);
        loop {
            pump.run(self);
            let mut pump_state = lock(&self.pump_state);
            if !matches!(&*pump_state, PumpState::Running { new_clients, .. } if !new_clients.is_empty()) {
                *pump_state = PumpState::Parked(pump);
                return true;
            }
            drop(pump_state);
            pump.add_clients(self.take_new_clients());
        }
    }

    fn take_new_clients(&self) -> Vec<Client> {
        match &mut *lock(&self.pump_state) {
            PumpState::Running { new_clients, .. } => mem::take(new_clients),
            PumpState::Parked(_) | PumpState::Panicked => Vec::new(),
        }
    }
}

/// Ends a command whose pump has panicked, since nothing would enforce its timeout or read its output.
struct KillOnPanic<'a>(&'a Command);

impl Drop for KillOnPanic<'_> {
    fn drop(&mut self) {
        if std::thread::panicking() {
            self.0.kill();
            *lock(&self.0.pump_state) = PumpState::Panicked;
        }
    }
}
