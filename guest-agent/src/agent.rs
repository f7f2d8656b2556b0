//! Reads a connection's request and passes it to the module that serves it.

use std::io;
use std::os::fd::OwnedFd;
use std::panic::{self, AssertUnwindSafe};
use std::sync::Arc;

use thawbox_protocol::agent::{FailureKind, Op, Reply, Request, Tie, VERSION, Wake};
use thawbox_protocol::message;

use crate::accounts::Accounts;
use crate::cgroup::Cgroups;
use crate::command::{Client, Command, Launcher, Registry};
use crate::connection::Connection;
use crate::failure::Refusal;
use crate::limits::{self, Budget};
use crate::names::NameFiles;
use crate::objects::Prefixes;
use crate::shares::Shares;
use crate::wake::Waker;
use crate::{copy, files, network, reaper, splice};

/// An offset that no output reaches.
const NO_LIMIT: u64 = u64::MAX;

/// The kind of machine whose init the agent is.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Role {
    /// A sandbox.
    Sandbox,
    /// The emulated host: root is the default user, commands have no limits, and `Op::Splice` is allowed.
    Host,
}

/// The state that all connections share.
pub struct Agent {
    role: Role,
    accounts: Accounts,
    cgroups: Arc<Cgroups>,
    waker: Waker,
    launcher: Launcher,
    registry: Registry,
    shares: Option<Shares>,
    prefixes: Option<Prefixes>,
}

impl Agent {
    /// Call it once, after `system::mount_kernel_filesystems`. From then on the agent reaps every child.
    pub fn start(role: Role, mounts: Option<(Shares, Prefixes)>) -> io::Result<Arc<Self>> {
        let (shares, prefixes) = mounts.unzip();
        let sandbox = role == Role::Sandbox;
        limits::set_rlimits()?;
        reaper::start()?;
        let budget = Budget::measure();
        let cgroups = Arc::new(Cgroups::open(sandbox.then_some(budget))?);
        Ok(Arc::new(Self {
            role,
            accounts: Accounts::new(if sandbox { "user" } else { "root" }),
            waker: Waker::new(sandbox.then(NameFiles::mount).transpose()?)?,
            launcher: Launcher::new(cgroups.clone())?,
            registry: Registry::new(budget.history),
            cgroups,
            shares,
            prefixes,
        }))
    }

    /// Serves a blocking stream socket on this thread, and then the command that it started, for as long as
    /// that lives. The peer's shutdown, even of its sending half alone, ends the connection.
    pub fn serve_here(&self, socket: OwnedFd) {
        // A panic has been printed, and has closed the connection.
        let _ = panic::catch_unwind(AssertUnwindSafe(|| {
            let mut connection = Connection::new(socket);
            match self.receive(&mut connection).and_then(|request| self.perform(request, &mut connection)) {
                Ok(Outcome::Reply(reply)) => drop(connection.send(&reply)),
                Ok(Outcome::Answered) => {}
                Ok(Outcome::Attach { command, offsets, limit, owner }) => {
                    let client = Client::new(connection, &command, offsets, limit, owner);
                    self.follow(&command, Some(client));
                }
                Ok(Outcome::Detach(command)) => {
                    // The command runs whether or not the host is still there.
                    let _ = connection.send(&command.started());
                    drop(connection);
                    self.follow(&command, None);
                }
                Err(refusal) => connection.refuse(refusal),
            }
        }));
    }

    fn receive(&self, connection: &mut Connection) -> Result<Request, Refusal> {
        let body = match self.role {
            Role::Sandbox => connection.receive()?,
            // What follows the request may be for a spliced program, so it must stay in the socket.
            Role::Host => message::receive_body(connection)?,
        };
        decode(&body)
    }

    fn perform(&self, request: Request, connection: &mut Connection) -> Result<Outcome, Refusal> {
        if let Some(wake) = &request.wake {
            self.waker.apply(wake, &self.cgroups, || self.mount(wake))?;
        }
        match request.op {
            Op::Exec(exec) => {
                let user = self.accounts.resolve(exec.user.as_deref())?;
                let command = self.launcher.launch(&exec, &user, self.waker.allows_sudo())?;
                self.registry.add(command.clone());
                return Ok(match exec.tie {
                    Tie::Detached => Outcome::Detach(command),
                    tie => Outcome::Attach {
                        command,
                        offsets: [0, 0],
                        limit: NO_LIMIT,
                        owner: tie == Tie::Owned,
                    },
                });
            }
            Op::Attach { pid, stdout, stderr } => {
                let command = self.registry.find(pid)?;
                return Ok(Outcome::Attach {
                    command,
                    offsets: [stdout, stderr],
                    limit: NO_LIMIT,
                    owner: false,
                });
            }
            Op::Observe { pid, offsets, limit } => {
                let command = self.registry.find(pid)?;
                return Ok(Outcome::Attach { command, offsets, limit, owner: false });
            }
            Op::List => return Ok(Outcome::Reply(Reply::Processes(self.registry.list()))),
            Op::Download(location) => {
                copy::download(
                    connection,
                    &location.path,
                    &self.accounts.resolve(location.user.as_deref())?,
                )?;
                return Ok(Outcome::Answered);
            }
            Op::Changes(share) => {
                let shares = self.shares.as_ref().ok_or_else(|| unsupported("only a sandbox has shares"))?;
                shares.send_changes(&share, connection, |connection| connection.send(&Reply::Done))?;
                return Ok(Outcome::Answered);
            }
            Op::Splice { program } if self.role == Role::Host => {
                splice::splice(connection, &program)?;
                return Ok(Outcome::Answered);
            }
            Op::Splice { .. } => return Err(unsupported("only the emulated host splices programs")),
            Op::Connect(port) => {
                network::admit(connection, port)?;
                return Ok(Outcome::Answered);
            }
            Op::File(request) => {
                files::serve(connection, &request, &self.accounts, self.waker.allows_sudo());
                return Ok(Outcome::Answered);
            }
            Op::Trust(certificate) => network::trust::install(&certificate)?,
            Op::Upload(location) => {
                copy::upload(connection, &location.path, &self.accounts.resolve(location.user.as_deref())?)?;
            }
            Op::Signal { pid, signal, scope } => self.registry.find(pid)?.signal(signal, scope)?,
            Op::Resize { pid, size } => self.registry.find(pid)?.resize(size)?,
            Op::Freeze => self.cgroups.set_frozen(true)?,
            Op::Thaw => self.cgroups.set_frozen(false)?,
            Op::Settle => self.settle()?,
            Op::Flush => self.prefixes.as_ref().map_or(Ok(()), Prefixes::flush)?,
            Op::Ping => {}
        }
        Ok(Outcome::Reply(Reply::Done))
    }

    fn mount(&self, wake: &Wake) -> io::Result<()> {
        let Some((shares, prefixes)) = self.shares.as_ref().zip(self.prefixes.as_ref()) else {
            return Ok(());
        };
        let owner = || Ok(self.accounts.resolve(wake.owner.as_deref())?.credentials);
        // Either kind of mount may take the place of the other.
        prefixes.retain(&wake.prefixes);
        shares.apply(&wake.mounts, owner)?;
        prefixes.apply(&wake.prefixes, owner)
    }

    fn follow(&self, command: &Arc<Command>, client: Option<Client>) {
        if self.registry.follow(command, client) {
            // If this fails, the next command tries again and reports why.
            let _ = self.launcher.prepare();
        }
    }

    fn settle(&self) -> io::Result<()> {
        self.registry.forget_finished();
        self.accounts.remember();
        // A kernel that lacks a kind of mount is at fault only once such a mount is asked for.
        let _ = self.shares.as_ref().map(Shares::prepare);
        let _ = self.prefixes.as_ref().map(Prefixes::prepare);
        network::trust::prepare();
        rustix::fs::sync();
        self.launcher.prepare()
    }
}

/// What remains to be done with a connection whose operation has succeeded.
enum Outcome {
    Reply(Reply),
    Answered,
    Attach { command: Arc<Command>, offsets: [u64; 2], limit: u64, owner: bool },
    Detach(Arc<Command>),
}

fn decode(body: &[u8]) -> Result<Request, Refusal> {
    match message::decode::<u16>(body)? {
        VERSION => message::decode(body).map_err(|error| unsupported(format!("unknown request: {error}"))),
        other => {
            Err(unsupported(format!("the guest's agent speaks protocol version {VERSION}, not {other}")))
        }
    }
}

fn unsupported(message: impl Into<String>) -> Refusal {
    Refusal::new(FailureKind::Unsupported, message)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn other_versions_and_unknown_operations_are_unsupported() {
        assert_eq!(decode(&[1, 0, 0]).unwrap(), Request { version: VERSION, wake: None, op: Op::Ping });
        for (body, cause) in [([9, 0, 0], "version 1, not 9"), ([1, 0, 99], "unknown request")] {
            let Refusal(failure) = decode(&body).unwrap_err();
            assert_eq!(failure.kind, FailureKind::Unsupported);
            assert!(failure.message.contains(cause), "{}", failure.message);
        }
    }
}
