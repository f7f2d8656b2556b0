//! Reads a connection's request and passes it to the module that serves it.

use std::io;
use std::os::fd::OwnedFd;
use std::panic::{self, AssertUnwindSafe};
use std::time::{Instant, UNIX_EPOCH};

use thawbox_guest_protocol::agent::{GuestInit, Op, Reply, Request, VERSION};
use thawbox_protocol::message;

use crate::boot_id::BootId;
use crate::command::{CommandService, Outcome};
use crate::connection::Connection;
use crate::etc_files::HostnameFile;
use crate::failure::{Context, RequestError, unsupported};
use crate::guest_init::GuestInitializer;
use crate::s3fs::S3Mounts;
use crate::volumes::Volumes;
use crate::{copy, files, network, sys};

/// The state that all connections share.
pub struct Agent {
    commands: CommandService,
    initializer: GuestInitializer,
    hostname_file: HostnameFile,
    boot_id: BootId,
    volumes: Volumes,
    s3_mounts: S3Mounts,
}

impl Agent {
    pub fn start(volumes: Volumes, s3_mounts: S3Mounts) -> io::Result<Self> {
        Ok(Self {
            commands: CommandService::start("user", true)?,
            initializer: GuestInitializer::new()?,
            hostname_file: HostnameFile::mount().cannot("set up /etc/hostname")?,
            boot_id: BootId::mount().cannot("set up the boot id")?,
            volumes,
            s3_mounts,
        })
    }

    /// Serves a blocking stream socket on this thread, and then the command that it started, for as long as
    /// that lives. The peer's shutdown, even of its sending half alone, ends the connection.
    pub fn serve(&self, socket: OwnedFd) {
        // A panic has been printed, and has closed the connection.
        let _ = panic::catch_unwind(AssertUnwindSafe(|| {
            let mut connection = Connection::new(socket);
            let outcome = self.dispatch(&mut connection);
            self.commands.finish(connection, outcome);
        }));
    }

    fn dispatch(&self, connection: &mut Connection) -> Result<Outcome, RequestError> {
        let request = decode(&connection.receive()?)?;
        if let Some(init) = &request.init {
            self.initializer.apply(init, || self.set_up_sandbox(init))?;
        }
        let CommandService { accounts, cgroups, .. } = &self.commands;
        match request.op {
            Op::Download(location) => {
                copy::download(connection, &location.path, &accounts.resolve(location.user.as_deref())?)?;
                return Ok(Outcome::Answered);
            }
            Op::Changes(volume) => {
                self.volumes.send_changes(&volume, connection, |connection| connection.send(&Reply::Done))?;
                return Ok(Outcome::Answered);
            }
            Op::ConnectFramed(port) => {
                network::connect_inbound(connection, port)?;
                return Ok(Outcome::Answered);
            }
            Op::File(request) => {
                files::serve(connection, &request, accounts, self.initializer.allows_sudo());
                return Ok(Outcome::Answered);
            }
            Op::InstallCa(certificate) => network::ca::install(&certificate)?,
            Op::Upload(location) => {
                copy::upload(connection, &location.path, &accounts.resolve(location.user.as_deref())?)?;
            }
            Op::Freeze => {
                cgroups.set_frozen(true)?;
                self.volumes.write_back();
            }
            Op::Thaw => cgroups.set_frozen(false)?,
            Op::PrepareSnapshot => self.prepare_snapshot()?,
            Op::Sync => rustix::fs::sync(),
            Op::ReadClock => {
                return Ok(Outcome::Reply(Reply::Time(UNIX_EPOCH.elapsed().unwrap_or_default())));
            }
            Op::AdjustClock(microseconds) => sys::clock::adjust(microseconds).cannot("adjust the clock")?,
            Op::Flush => self.s3_mounts.flush()?,
            Op::CheckWrites(pid) => {
                self.s3_mounts.check(self.commands.start_time(pid).unwrap_or_else(Instant::now))?;
            }
            op => return self.commands.perform(op, self.initializer.allows_sudo()),
        }
        Ok(Outcome::Reply(Reply::Done))
    }

    /// Gives the guest its name, its boot id and its mounts, and only then lets frozen commands run again.
    fn set_up_sandbox(&self, init: &GuestInit) -> io::Result<()> {
        // What root has done to these files must not keep a snapshot from being restored.
        let _ = self.hostname_file.write(&init.hostname);
        let _ = self.boot_id.assign(&init.hostname);
        let owner = || Ok(self.commands.accounts.resolve(init.owner.as_deref())?.credentials);
        // Either kind of mount may take the place of the other.
        self.s3_mounts.retain(&init.s3_mounts);
        self.volumes.apply(&init.mounts, owner)?;
        self.s3_mounts.apply(&init.s3_mounts, owner)?;
        self.commands.cgroups.set_frozen(false)
    }

    fn prepare_snapshot(&self) -> io::Result<()> {
        self.commands.prepare_snapshot()?;
        // A kernel that lacks a kind of mount is at fault only once such a mount is asked for.
        let _ = self.volumes.prepare();
        let _ = self.s3_mounts.prepare();
        network::ca::prepare();
        rustix::fs::sync();
        Ok(())
    }
}

fn decode(body: &[u8]) -> Result<Request, RequestError> {
    match message::decode::<u16>(body)? {
        VERSION => message::decode(body).map_err(|error| unsupported(format!("unknown request: {error}"))),
        other => {
            Err(unsupported(format!("the guest's agent speaks protocol version {VERSION}, not {other}")))
        }
    }
}

#[cfg(test)]
mod tests {
    use thawbox_guest_protocol::agent::FailureKind;

    use super::*;

    #[test]
    fn other_versions_and_unknown_operations_are_unsupported() {
        assert_eq!(decode(&[1, 0, 0]).unwrap(), Request { version: VERSION, init: None, op: Op::Ping });
        for (body, cause) in [([9, 0, 0], "version 1, not 9"), ([1, 0, 99], "unknown request")] {
            let RequestError(failure) = decode(&body).unwrap_err();
            assert_eq!(failure.kind, FailureKind::Unsupported);
            assert!(failure.message.contains(cause), "{}", failure.message);
        }
    }
}
