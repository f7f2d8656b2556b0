//! The commands that the agent knows: all that run, and the latest that have finished.

use std::sync::{Arc, Condvar, Mutex, PoisonError};
use std::time::Duration;

use thawbox_guest_protocol::agent::{FailureKind, ProcessInfo};
use thawbox_protocol::lock;

use super::{Client, Command};
use crate::failure::RequestError;

const MAX_FINISHED: usize = 128;
/// How long a finished command's clients get to hang up, before a base snapshot is saved regardless.
const DETACH_TIMEOUT: Duration = Duration::from_secs(2);

/// Commands, oldest first.
pub struct Registry {
    commands: Mutex<Vec<Arc<Command>>>,
    idle: Condvar,
    max_bytes: usize,
}

impl Registry {
    /// Finished commands may hold `max_bytes` of output between them.
    pub fn new(max_bytes: usize) -> Self {
        Self { commands: Mutex::default(), idle: Condvar::new(), max_bytes }
    }

    pub fn add(&self, command: Arc<Command>) {
        let mut commands = lock(&self.commands);
        commands.retain(|earlier| earlier.pid != command.pid);
        commands.push(command);
    }

    pub fn find(&self, pid: u32) -> Result<Arc<Command>, RequestError> {
        let found = lock(&self.commands).iter().find(|command| command.pid == pid).cloned();
        found.ok_or_else(|| {
            RequestError::new(FailureKind::NoSuchProcess, format!("no command has the id {pid}"))
        })
    }

    pub fn list(&self) -> Vec<ProcessInfo> {
        lock(&self.commands).iter().map(|command| command.describe()).collect()
    }

    /// Serves `command` and `client`, unless another thread serves the command already. Returns whether this
    /// one did.
    pub fn follow(&self, command: &Command, client: Option<Client>) -> bool {
        let served = command.follow(client);
        if served {
            self.forget_excess();
            self.idle.notify_all();
        }
        served
    }

    /// Forgets the commands that ended longest ago. One with clients or surviving processes is kept.
    fn forget_excess(&self) {
        let mut commands = lock(&self.commands);
        let mut idle: Vec<_> = commands
            .iter()
            .filter_map(|command| {
                Some((command.ended.get().map(|(_, when)| *when), command.pid, command.idle_bytes()?))
            })
            .collect();
        idle.sort_unstable();
        let mut bytes: usize = idle.iter().map(|(.., bytes)| bytes).sum();
        for (index, (_, pid, held)) in idle.iter().enumerate() {
            if idle.len() - index <= MAX_FINISHED && bytes <= self.max_bytes {
                break;
            }
            commands.retain(|command| command.pid != *pid);
            bytes -= held;
        }
    }

    /// Forgets all finished commands, once they have been cleaned up after.
    pub fn forget_finished(&self) {
        let is_finishing = |commands: &mut Vec<Arc<Command>>| {
            commands.iter().any(|command| command.ended.get().is_some() && command.idle_bytes().is_none())
        };
        let waited = self.idle.wait_timeout_while(lock(&self.commands), DETACH_TIMEOUT, is_finishing);
        let (mut commands, _) = waited.unwrap_or_else(PoisonError::into_inner);
        commands.retain(|command| command.ended.get().is_none());
    }
}
