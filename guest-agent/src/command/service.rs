//! Serves the operations that start, follow, list and signal commands.

use std::io;
use std::os::fd::OwnedFd;
use std::sync::Arc;
use std::time::Instant;

use thawbox_guest_protocol::agent::{AttachMode, Op, Reply};

use super::launch::Launcher;
use super::registry::Registry;
use super::{Client, Command, environment};
use crate::accounts::Accounts;
use crate::cgroup::Cgroups;
use crate::connection::Connection;
use crate::failure::{RequestError, unsupported};
use crate::limits::{self, Budget};
use crate::reaper;

/// An offset that no output reaches.
const NO_LIMIT: u64 = u64::MAX;

/// All of an init's commands. Make one, after [`crate::system::mount_kernel_filesystems`]: it reaps every child.
pub struct CommandService {
    pub(crate) accounts: Accounts,
    pub(crate) cgroups: Arc<Cgroups>,
    launcher: Launcher,
    registry: Registry,
}

/// What remains to be done with a connection whose operation has succeeded.
pub enum Outcome {
    Reply(Reply),
    Answered,
    Attach { command: Arc<Command>, offsets: [u64; 2], limit: u64, owner: bool },
    Replay(Arc<Command>),
    Detach(Arc<Command>),
}

impl CommandService {
    /// Commands run as root by default, and may use all the machine's memory and processes.
    pub fn without_limits() -> io::Result<Self> {
        Self::start("root", false)
    }

    pub(crate) fn start(default_user: &'static str, has_limits: bool) -> io::Result<Self> {
        limits::set_rlimits()?;
        reaper::start()?;
        let budget = Budget::measure();
        let cgroups = Arc::new(Cgroups::open(has_limits.then_some(budget))?);
        Ok(Self {
            accounts: Accounts::new(default_user),
            launcher: Launcher::new(cgroups.clone())?,
            registry: Registry::new(budget.history),
            cgroups,
        })
    }

    /// Serves `op`, which came on a blocking stream socket, and then the command that it started, for as long as
    /// that lives. An operation that is not about commands is refused.
    pub fn serve(&self, socket: OwnedFd, op: Op) {
        self.finish(Connection::new(socket), self.perform(op, true));
    }

    pub(crate) fn perform(&self, op: Op, allows_sudo: bool) -> Result<Outcome, RequestError> {
        let attach = |pid, offsets, limit| {
            Ok(Outcome::Attach { command: self.registry.find(pid)?, offsets, limit, owner: false })
        };
        match op {
            Op::Exec(exec) => {
                let user = self.accounts.resolve(exec.user.as_deref())?;
                let command = self.launcher.launch(&exec, &user, allows_sudo)?;
                self.registry.add(command.clone());
                if exec.attach == AttachMode::Detached {
                    return Ok(Outcome::Detach(command));
                }
                let owner = exec.attach == AttachMode::Owned;
                return Ok(Outcome::Attach { command, offsets: [0, 0], limit: NO_LIMIT, owner });
            }
            Op::Attach { pid, stdout, stderr } => return attach(pid, [stdout, stderr], NO_LIMIT),
            Op::Observe { pid, offsets, limit } => return attach(pid, offsets, limit),
            Op::Replay(pid) => return Ok(Outcome::Replay(self.registry.find(pid)?)),
            Op::List => return Ok(Outcome::Reply(Reply::Processes(self.registry.list()))),
            Op::Signal { pid, signal, scope } => self.registry.find(pid)?.signal(signal, scope)?,
            Op::Resize { pid, size } => self.registry.find(pid)?.resize(size)?,
            Op::Ping => {}
            _ => return Err(unsupported("this init does not serve that operation")),
        }
        Ok(Outcome::Reply(Reply::Done))
    }

    /// Replies, or follows the command.
    pub(crate) fn finish(&self, mut connection: Connection, outcome: Result<Outcome, RequestError>) {
        match outcome {
            Ok(Outcome::Reply(reply)) => drop(connection.send(&reply)),
            Ok(Outcome::Answered) => {}
            Ok(Outcome::Attach { command, offsets, limit, owner }) => {
                let client = Client::new(connection, &command, offsets, limit, owner);
                self.follow(&command, Some(client));
            }
            Ok(Outcome::Replay(command)) => {
                let client = Client::new(connection, &command, [0, 0], NO_LIMIT, false).only_so_far();
                self.follow(&command, Some(client));
            }
            Ok(Outcome::Detach(command)) => {
                // The command runs whether or not the host is still there.
                let _ = connection.send(&command.started());
                drop(connection);
                self.follow(&command, None);
            }
            Err(error) => connection.fail(error),
        }
    }

    fn follow(&self, command: &Command, client: Option<Client>) {
        if self.registry.follow(command, client) {
            // If this fails, the next command tries again and reports why.
            let _ = self.launcher.prepare();
        }
    }

    pub(crate) fn start_time(&self, pid: u32) -> Option<Instant> {
        self.registry.find(pid).ok().map(|command| command.began)
    }

    /// Forgets finished commands, and readies what the next one needs.
    pub(crate) fn prepare_snapshot(&self) -> io::Result<()> {
        self.registry.forget_finished();
        self.accounts.cache_tables();
        environment::cache_common_searches(&self.accounts.resolve(None)?);
        self.launcher.prepare()
    }
}
