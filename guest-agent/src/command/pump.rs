//! The loop that moves one command's input and output, and watches for its end. Only its `poll` blocks, so
//! neither a stalled reader nor a full stdin delays a timeout.

use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::sync::Arc;
use std::time::{Duration, Instant};

use rustix::event::{self, PollFd, PollFlags, Timespec};
use thawbox_protocol::agent::{Exit, Status};

use super::input::Stdin;
use super::output::Output;
use super::stdio::Streams;
use super::{Client, Command};
use crate::cgroup::{Cgroup, Occupancy};
use crate::reaper::Child;

/// A command's descriptors, buffers and clients.
pub struct Pump {
    phase: Phase,
    cgroup: Option<Arc<Cgroup>>,
    stdin: Stdin,
    outputs: [Output; 2],
    clients: Vec<Client>,
    bell: Arc<OwnedFd>,
    deadline: Option<Instant>,
    overdue: bool,
}

enum Phase {
    /// The first process runs. The agent's copy of the terminal keeps that from ending before it does.
    Running { child: Child, _terminal: Option<OwnedFd> },
    /// It has ended. The answer comes first, so its cgroup has not been looked at yet.
    Exited,
    /// Processes that it left behind still run.
    Survivors(Occupancy),
    /// No process is left.
    Over,
}

/// What a poll found.
struct Events {
    bell: bool,
    phase: bool,
    stdin: bool,
    outputs: [bool; 2],
    clients: Vec<PollFlags>,
}

impl Pump {
    pub fn new(
        child: Child,
        cgroup: Arc<Cgroup>,
        streams: Streams,
        bell: OwnedFd,
        deadline: Option<Instant>,
    ) -> Self {
        let Streams { stdin, outputs, slave, .. } = streams;
        Self {
            phase: Phase::Running { child, _terminal: slave },
            cgroup: Some(cgroup),
            stdin,
            outputs,
            clients: Vec::new(),
            bell: Arc::new(bell),
            deadline,
            overdue: false,
        }
    }

    /// An eventfd. Ringing it makes the pump take its command's newly arrived clients.
    pub fn bell(&self) -> Arc<OwnedFd> {
        self.bell.clone()
    }

    pub fn held_bytes(&self) -> usize {
        self.outputs.iter().map(|output| output.ring.allocated()).sum()
    }

    pub fn admit(&mut self, clients: impl IntoIterator<Item = Client>) {
        for mut client in clients {
            client.clamp_offsets(&self.outputs);
            self.clients.push(client);
        }
    }

    /// Runs until the command has no process, no open stream and no client.
    pub fn run(&mut self, command: &Command) {
        loop {
            if self.clients.is_empty() {
                if matches!(self.phase, Phase::Exited) {
                    self.look_for_survivors();
                }
                if matches!(self.phase, Phase::Over) && !self.outputs.iter().any(Output::is_open) {
                    return;
                }
            }
            let events = self.wait();
            self.watch_processes(command, events.phase);
            if events.stdin {
                self.stdin.flush();
            }
            for (stream, ready) in events.outputs.into_iter().enumerate() {
                let slowest = self.slowest_reader(stream);
                let output = &mut self.outputs[stream];
                if ready || output.is_due(slowest) {
                    output.pull(slowest);
                }
            }
            self.serve_clients(command, events.clients);
            if events.bell {
                let _ = rustix::io::read(&self.bell, &mut [0; 8]);
                self.admit(command.take_arrivals());
            }
        }
    }

    fn slowest_reader(&self, stream: usize) -> Option<u64> {
        self.clients.iter().filter_map(|client| client.offset(stream)).min()
    }

    fn wait(&self) -> Events {
        let phase = match &self.phase {
            Phase::Running { child, .. } => Some((child.as_fd(), PollFlags::IN)),
            Phase::Survivors(occupancy) => Some((occupancy.as_fd(), PollFlags::PRI)),
            Phase::Exited | Phase::Over => None,
        };
        let output =
            |stream: usize| Some((self.outputs[stream].wanted(self.slowest_reader(stream))?, PollFlags::IN));
        let stdin = self.stdin.blocked().map(|sink| (sink, PollFlags::OUT));
        let mut watched = vec![Some((self.bell.as_fd(), PollFlags::IN)), phase, stdin, output(0), output(1)];
        let first_client = watched.len();
        let exited = !matches!(self.phase, Phase::Running { .. });
        let interest = |client: &Client| client.interest(&self.stdin, &self.outputs, exited);
        watched.extend(self.clients.iter().map(|client| Some((client.as_fd(), interest(client)))));

        let mut found = poll(&watched, self.patience());
        let clients = found.split_off(first_client);
        let [bell, phase, stdin, stdout, stderr] = std::array::from_fn(|index| !found[index].is_empty());
        Events { bell, phase, stdin, outputs: [stdout, stderr], clients }
    }

    /// How long the next poll may wait.
    fn patience(&self) -> Option<Duration> {
        let due = (0..2).any(|stream| self.outputs[stream].is_due(self.slowest_reader(stream)))
            || self.clients.iter().any(|client| client.is_due(&self.stdin));
        if due {
            return Some(Duration::ZERO);
        }
        self.deadline.map(|deadline| deadline.saturating_duration_since(Instant::now()))
    }

    fn watch_processes(&mut self, command: &Command, changed: bool) {
        match &self.phase {
            Phase::Running { child, .. } if changed => {
                if let Some(status) = child.status() {
                    self.record_exit(command, status);
                }
            }
            Phase::Survivors(_) if changed => self.look_for_survivors(),
            _ => {}
        }
        if self.deadline.take_if(|deadline| *deadline <= Instant::now()).is_some() {
            self.overdue = true;
            command.kill();
        }
    }

    fn record_exit(&mut self, command: &Command, status: Status) {
        let exit = Exit {
            status,
            timed_out: self.overdue && status == Status::Signal(libc::SIGKILL as u8),
            oom_kills: self.cgroup.as_ref().map_or(0, |cgroup| cgroup.oom_kills()),
        };
        command.ended.get_or_init(|| (exit, Instant::now()));
        self.outputs.iter_mut().for_each(|output| output.cut_off(command.terminal.is_some()));
        (self.phase, self.stdin, self.deadline) = (Phase::Exited, Stdin::default(), None);
    }

    fn look_for_survivors(&mut self) {
        match self.cgroup.as_ref().and_then(|cgroup| cgroup.occupancy()) {
            Some(occupancy) => self.phase = Phase::Survivors(occupancy),
            None => (self.phase, self.cgroup) = (Phase::Over, None),
        }
    }

    fn serve_clients(&mut self, command: &Command, events: Vec<PollFlags>) {
        let exit = command.ended.get().map(|(exit, _)| *exit);
        let mut events = events.into_iter();
        self.clients.retain_mut(|client| {
            let events = events.next().unwrap_or(PollFlags::empty());
            let stays = client
                .listen(events, &mut self.stdin)
                .and_then(|()| client.speak(&self.outputs, exit))
                .is_ok();
            if !stays && client.is_owner() && exit.is_none() {
                command.kill();
            }
            stays
        });
    }
}

/// Rings a pump's bell.
pub fn ring(bell: &OwnedFd) {
    // It fails only if the bell has been rung too often to count.
    let _ = rustix::io::write(bell, &1_u64.to_ne_bytes());
}

/// The events of each entry. A poll that fails finds none, and is simply made again.
fn poll(watched: &[Option<(BorrowedFd, PollFlags)>], patience: Option<Duration>) -> Vec<PollFlags> {
    let mut fds: Vec<_> = watched.iter().flatten().map(|(fd, events)| PollFd::new(fd, *events)).collect();
    let _ = event::poll(&mut fds, patience.and_then(|patience| Timespec::try_from(patience).ok()).as_ref());
    let mut found = fds.iter().map(PollFd::revents);
    watched.iter().map(|entry| entry.and_then(|_| found.next()).unwrap_or(PollFlags::empty())).collect()
}
