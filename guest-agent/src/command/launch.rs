//! Starts commands.

use std::io;
use std::os::fd::{AsFd, OwnedFd};
use std::sync::{Arc, Mutex, OnceLock};
use std::time::Instant;

use rustix::event::{self, EventfdFlags};
use rustix::io::Errno;
use thawbox_guest_protocol::agent::{Bytes, Exec, FailureKind, SPARE_DESCENDANTS};
use thawbox_protocol::lock;

use super::environment::Invocation;
use super::pump::Pump;
use super::stdio::{self, Pipe};
use super::{Command, PumpState};
use crate::accounts::User;
use crate::cgroup::{Cgroup, Cgroups};
use crate::devices::Devices;
use crate::failure::{Context, RequestError};
use crate::reaper::Child;
use crate::sys::spawn::{SpawnError, SpawnPlan, Step};

/// How much of a command line is remembered for listings.
const LISTED_BYTES: usize = 512;

/// What commands are started from.
pub struct Launcher {
    cgroups: Arc<Cgroups>,
    devices: Devices,
    prepared: Mutex<Option<PreparedSpawn>>,
}

/// The parts of a command that can be made before it is asked for.
struct PreparedSpawn {
    cgroup: Cgroup,
    outputs: [Pipe; 2],
    wakeup: OwnedFd,
}

impl PreparedSpawn {
    fn new(cgroups: &Cgroups) -> io::Result<Self> {
        let pipe = || Pipe::from_command().cannot("create a pipe");
        let wakeup =
            event::eventfd(0, EventfdFlags::CLOEXEC | EventfdFlags::NONBLOCK).cannot("create an eventfd")?;
        Ok(Self { cgroup: cgroups.create()?, outputs: [pipe()?, pipe()?], wakeup })
    }
}

impl Launcher {
    pub fn new(cgroups: Arc<Cgroups>) -> io::Result<Self> {
        Ok(Self { cgroups, devices: Devices::open()?, prepared: Mutex::default() })
    }

    /// Makes what the next command needs, so that it starts sooner.
    pub fn prepare(&self) -> io::Result<()> {
        let mut prepared = lock(&self.prepared);
        if prepared.is_none() {
            *prepared = Some(PreparedSpawn::new(&self.cgroups)?);
        }
        Ok(())
    }

    /// Starts a command, which the caller must then follow. Without `sudo`, it cannot gain privileges.
    pub fn launch(&self, exec: &Exec, user: &User, sudo: bool) -> Result<Arc<Command>, RequestError> {
        let invocation = Invocation::new(exec, user)?;
        let prepared = lock(&self.prepared).take();
        let PreparedSpawn { cgroup, outputs, wakeup } =
            prepared.map_or_else(|| PreparedSpawn::new(&self.cgroups), Ok)?;
        let uid = user.credentials.uid;
        let null = self.devices.null();
        let (streams, ends) = match exec.terminal {
            Some(size) => stdio::terminal(&self.devices, size, exec.stdin, uid).cannot("open a terminal")?,
            None => stdio::piped(outputs, exec.stdin, null).cannot("create a pipe")?,
        };
        let spawn = |cgroup: &Cgroup| {
            Child::spawn(&SpawnPlan {
                programs: &invocation.programs,
                argv: &invocation.argv,
                env: &invocation.env,
                folders: &invocation.folders,
                stdio: ends.each_ref().map(AsFd::as_fd),
                terminal: exec.terminal.is_some(),
                credentials: Some(&user.credentials),
                no_new_privileges: !sudo && !uid.is_root(),
                cgroup: Some(cgroup.as_fd()),
            })
        };
        let began = Instant::now();
        let (child, cgroup) = match spawn(&cgroup) {
            // Root has removed the spare cgroup.
            Err((Step::Clone, _)) if !cgroup.exists() => {
                let cgroup = self.cgroups.create()?;
                (spawn(&cgroup), cgroup)
            }
            child => (child, cgroup),
        };
        let child = child.map_err(|error| describe_spawn_error(error, &invocation))?;

        let cgroup = Arc::new(cgroup);
        let deadline = exec.timeout.and_then(|timeout| began.checked_add(timeout));
        Ok(Arc::new(Command {
            pid: child.pid(),
            argv: truncate_argv(&exec.argv),
            user: user.name.clone(),
            spares_descendants: exec.env.iter().any(|(name, _)| name == SPARE_DESCENDANTS.as_bytes()),
            began,
            ended: OnceLock::new(),
            cgroup: Arc::downgrade(&cgroup),
            terminal: streams.master.clone(),
            pump_state: Mutex::new(PumpState::Parked(Box::new(Pump::new(
                child, cgroup, streams, wakeup, deadline,
            )))),
        }))
    }
}

fn describe_spawn_error((step, errno): SpawnError, invocation: &Invocation) -> RequestError {
    use FailureKind::{NotExecutable, Other, ProgramNotFound};

    let program = invocation.argv[0].to_string_lossy();
    let (kind, cause) = match (step, errno) {
        (Step::Folder, _) => {
            let folder = invocation.folders[0].to_string_lossy();
            (Other, format!("cannot enter the working folder {folder:?}: {errno}"))
        }
        (Step::Clone, Errno::AGAIN) => (Other, "the sandbox has reached its limit of processes".into()),
        (Step::Clone | Step::Prepare, _) | (Step::Run, Errno::NOMEM) => (Other, errno.to_string()),
        (Step::Find, _) if !program.contains('/') => (ProgramNotFound, "not found in PATH".into()),
        (Step::Find, Errno::NOENT | Errno::NOTDIR) => (ProgramNotFound, "not found".into()),
        (Step::Run, Errno::NOENT) => (NotExecutable, "its interpreter or loader was not found".into()),
        (Step::Run, Errno::NOEXEC) => {
            (NotExecutable, "it is neither an x86-64 program nor a script with #!".into())
        }
        (Step::Find | Step::Run, _) => (NotExecutable, errno.to_string()),
    };
    RequestError::new(kind, format!("cannot run {program:?}: {cause}"))
}

fn truncate_argv(argv: &[Bytes]) -> Vec<Bytes> {
    let mut room = LISTED_BYTES;
    let shorten = |argument: &Bytes| {
        room = room.checked_sub(1)?;
        let kept = argument.len().min(room);
        room -= kept;
        Some(Bytes::from(&argument[..kept]))
    };
    argv.iter().map_while(shorten).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn long_command_lines_are_cut_short_for_listings() {
        let lengths =
            |argv: &[Bytes]| truncate_argv(argv).iter().map(|argument| argument.len()).collect::<Vec<_>>();
        assert_eq!(lengths(&[Bytes::from("sh"), Bytes::from([b'x'; 9000]), Bytes::from("more")]), [2, 508]);
        assert_eq!(lengths(&vec![Bytes::new(); 9000]).len(), LISTED_BYTES);
    }
}
