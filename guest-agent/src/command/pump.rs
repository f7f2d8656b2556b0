//! The loop that moves one command's input and output, and watches for its end. Only its `poll` blocks, so
//! neither a stalled reader nor a full stdin delays a timeout.

use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::sync::Arc;
use std::time::{Duration, Instant};

use rustix::event::{self, PollFd, PollFlags, Timespec};
use thawbox_guest_protocol::agent::{Exit, Status};

use super::input::Stdin;
use super::output::Output;
use super::stdio::Streams;
use super::{Client, Command};
use crate::cgroup::{Cgroup, PopulatedWatch};
use crate::reaper::Child;

/// A command's descriptors, buffers and clients.
pub struct Pump {
    phase: Phase,
    cgroup: Option<Arc<Cgroup>>,
    stdin: Stdin,
    outputs: [Output; 2],
    clients: Vec<Client>,
    wakeup: Arc<OwnedFd>,
    deadline: Option<Instant>,
    timed_out: bool,
}

enum Phase {
    /// The first process runs. The agent's copy of the terminal keeps that from ending before it does.
    Running { child: Child, _terminal: Option<OwnedFd> },
    /// It has ended. The answer comes first, so its cgroup has not been looked at yet.
    Exited,
    /// Processes that it left behind still run.
    Survivors(PopulatedWatch),
    /// No process is left.
    Over,
}

/// What a poll found.
struct Events {
    wakeup: bool,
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
        wakeup: OwnedFd,
        deadline: Option<Instant>,
    ) -> Self {
        let Streams { stdin, outputs, slave, .. } = streams;
        Self {
            phase: Phase::Running { child, _terminal: slave },
            cgroup: Some(cgroup),
            stdin,
            outputs,
            clients: Vec::new(),
            wakeup: Arc::new(wakeup),
            deadline,
            timed_out: false,
        }
    }

    /// An eventfd. Writing to it makes the pump take its command's newly arrived clients.
    pub fn wakeup(&self) -> Arc<OwnedFd> {
        self.wakeup.clone()
    }

    pub fn held_bytes(&self) -> usize {
        self.outputs.iter().map(|output| output.ring.allocated()).sum()
    }

    pub fn add_clients(&mut self, clients: impl IntoIterator<Item = Client>) {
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
            if events.wakeup {
                let _ = rustix::io::read(&self.wakeup, &mut [0; 8]);
                self.add_clients(command.take_new_clients());
            }
        }
    }

    fn slowest_reader(&self, stream: usize) -> Option<u64> {
        self.clients.iter().filter_map(|client| client.offset(stream)).min()
    }

    fn wait(&self) -> Events {
        let phase = match &self.phase {
            Phase::Running { child, .. } => Some((child.as_fd(), PollFlags::IN)),
            Phase::Survivors(watch) => Some((watch.as_fd(), PollFlags::PRI)),
            Phase::Exited | Phase::Over => None,
        };
        let output =
            |stream: usize| Some((self.outputs[stream].wanted(self.slowest_reader(stream))?, PollFlags::IN));
        let stdin = self.stdin.blocked().map(|sink| (sink, PollFlags::OUT));
        let mut watched =
            vec![Some((self.wakeup.as_fd(), PollFlags::IN)), phase, stdin, output(0), output(1)];
        let first_client = watched.len();
        let exited = !matches!(self.phase, Phase::Running { .. });
        let interest = |client: &Client| client.interest(&self.stdin, &self.outputs, exited);
        watched.extend(self.clients.iter().map(|client| Some((client.as_fd(), interest(client)))));

        let mut found = poll(&watched, self.timeout());
        let clients = found.split_off(first_client);
        let [wakeup, phase, stdin, stdout, stderr] = std::array::from_fn(|index| !found[index].is_empty());
        Events { wakeup, phase, stdin, outputs: [stdout, stderr], clients }
    }

    /// How long the next poll may wait.
    fn timeout(&self) -> Option<Duration> {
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
            self.timed_out = true;
            command.time_out();
        }
    }

    fn record_exit(&mut self, command: &Command, status: Status) {
        let exit = Exit {
            status,
            timed_out: self.timed_out && status == Status::Signal(libc::SIGKILL as u8),
            oom_kills: self.cgroup.as_ref().map_or(0, |cgroup| cgroup.oom_kills()),
        };
        command.ended.get_or_init(|| (exit, Instant::now()));
        for output in &mut self.outputs {
            output.mark_exited(command.terminal.is_some());
        }
        self.phase = Phase::Exited;
        self.stdin = Stdin::default();
        self.deadline = None;
    }

    fn look_for_survivors(&mut self) {
        match self.cgroup.as_ref().and_then(|cgroup| cgroup.watch_populated()) {
            Some(watch) => self.phase = Phase::Survivors(watch),
            None => {
                self.phase = Phase::Over;
                self.cgroup = None;
            }
        }
    }

    fn serve_clients(&mut self, command: &Command, events: Vec<PollFlags>) {
        let exit = command.ended.get().map(|(exit, _)| *exit);
        let mut events = events.into_iter();
        self.clients.retain_mut(|client| {
            let events = events.next().unwrap_or(PollFlags::empty());
            let stays = client
                .receive_input(events, &mut self.stdin)
                .and_then(|()| client.send_output(&self.outputs, exit))
                .is_ok();
            if !stays && client.is_owner() && exit.is_none() {
                command.kill();
            }
            stays
        });
    }
}

/// Interrupts a pump's poll.
pub fn wake(wakeup: &OwnedFd) {
    // It fails only if the counter is full, and so is readable already.
    let _ = rustix::io::write(wakeup, &1_u64.to_ne_bytes());
}

/// The events of each entry. A poll that fails finds none, and is simply made again.
fn poll(watched: &[Option<(BorrowedFd, PollFlags)>], timeout: Option<Duration>) -> Vec<PollFlags> {
    let mut fds: Vec<_> = watched.iter().flatten().map(|(fd, events)| PollFd::new(fd, *events)).collect();
    let _ = event::poll(&mut fds, timeout.and_then(|timeout| Timespec::try_from(timeout).ok()).as_ref());
    let mut found = fds.iter().map(PollFd::revents);
    watched.iter().map(|entry| entry.and_then(|_| found.next()).unwrap_or(PollFlags::empty())).collect()
}
