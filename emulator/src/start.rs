//! Starts a broker, once, however many processes need one.
//!
//! The broker's stdin is the lock, so that it stays held through the boot even if the caller is killed.
//! On its stdout the broker writes [`READY`] or why it failed, and then lets go of all three streams.

use std::env;
use std::os::unix::net::UnixStream;
use std::path::{self, Path};
use std::process::{Command, Stdio};

use thawbox_store::{IoContext, Progress};

use crate::broker_dir::{BrokerDir, BrokerDirLock, means_absent};
use crate::qemu::HostKind;
use crate::{Emulator, Error, PROFILE_VARIABLE, jail, process, programs};

/// Tells the broker where its caller expects it to listen.
pub(crate) const SOCKET_VARIABLE: &str = "THAWBOX_BROKER_SOCKET";
pub(crate) const READY: &str = "ready";

pub(crate) fn connect(emulator: &Emulator, progress: Progress) -> Result<UnixStream, Error> {
    // Before the download, which would be in vain.
    programs::QEMU.find()?;
    emulator.prepare(progress)?;
    let socket = emulator.socket()?;
    let broker_dir = BrokerDir::of(&emulator.cache)?;
    let locked = broker_dir.lock(progress)?;
    match UnixStream::connect(&socket) {
        Err(error) if means_absent(&error) => {}
        connected => return Ok(connected.io_context("connect to", &socket)?),
    }
    progress("starting the emulated host");
    locked.remove_stale_files();
    start_broker(emulator, &socket, &locked)?;
    Ok(UnixStream::connect(&socket).io_context("connect to", &socket)?)
}

fn start_broker(emulator: &Emulator, socket: &Path, locked: &BrokerDirLock) -> Result<(), Error> {
    let program = Path::new(emulator.broker.first().map_or("".as_ref(), |program| program.as_os_str()));
    // The broker starts in another folder. A bare name is left for the search of `PATH`.
    let has_folder = program.components().count() > 1;
    let program =
        if has_folder { path::absolute(program).io_context("locate", program)? } else { program.into() };

    let mut command = Command::new(&program);
    // The broker outlives its caller, and must keep none of the caller's credentials.
    let is_needed = |name: &str| {
        ["HOME", "PATH", PROFILE_VARIABLE, "THAWBOX_LOG", "TMPDIR"].contains(&name)
            || name.starts_with("XDG_")
    };
    command.env_clear().envs(env::vars_os().filter(|(name, _)| name.to_str().is_some_and(is_needed)));
    command.args(emulator.broker.iter().skip(1)).env(SOCKET_VARIABLE, socket);
    if emulator.kind == HostKind::Confined {
        jail::allow_mounts(&mut command);
    }
    process::detach(command.stdin(locked.duplicate()?).stdout(Stdio::piped()).stderr(Stdio::piped()));
    let output = command.output();
    if let Some(cause) = output.as_ref().err().and_then(jail::namespace_error) {
        return Err(Error::Jail(cause));
    }
    let output = output.io_context("run the emulated host's broker", &program)?;
    match &*String::from_utf8_lossy(&output.stdout) {
        READY => Ok(()),
        "" => {
            let stderr = String::from_utf8_lossy(&output.stderr);
            Err(Error::Broker(
                format!("the emulated host's broker died while starting\n{stderr}").trim().into(),
            ))
        }
        cause => Err(Error::Broker(cause.to_owned())),
    }
}
