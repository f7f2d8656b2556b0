//! A cgroup of the monitor's own, for limits on CPU, memory and threads.

use std::fs::{self, File};
use std::os::fd::AsRawFd;
use std::path::{Path, PathBuf};
use std::sync::OnceLock;
use std::{io, process};

use rustix::fs::{Access, AtFlags, CWD, accessat};
use rustix::process::{Pid, Signal, getpid, getppid, kill_process, set_parent_process_death_signal};
use thawbox_protocol::monitor::jail::Isolation;

use super::{cannot, wait_for};
use crate::error::{Error, HostContext};
use crate::failure::exit;

const ROOT: &str = "/sys/fs/cgroup";
/// The rest of the name is the id of the process that made it.
const PREFIX: &str = "thawbox-";
const PERIOD_MICROSECONDS: u64 = 100_000;
const CLONE_INTO_CGROUP: u64 = 1 << 33;

/// The process that was started, if the monitor has become its child.
static WAITER: OnceLock<Pid> = OnceLock::new();

/// Does nothing if there are no limits.
pub(super) fn join(&Isolation { millicpus, memory, tasks, .. }: &Isolation) -> io::Result<()> {
    let quota =
        |millicpus| format!("{} {PERIOD_MICROSECONDS}", u64::from(millicpus) * PERIOD_MICROSECONDS / 1000);
    let limits = [
        millicpus.map(|millicpus| ("cpu", quota(millicpus))),
        memory.map(|bytes| ("memory", bytes.to_string())),
        tasks.map(|count| ("pids", count.to_string())),
    ];
    let limits: Vec<_> = limits.into_iter().flatten().collect();
    if limits.is_empty() {
        return Ok(());
    }
    let parent = parent(limits.iter().map(|(controller, _)| *controller))?;
    remove_stale(&parent);
    let own = parent.join(format!("{PREFIX}{}", process::id()));
    fs::create_dir(&own).map_err(cannot(format!("create {}", own.display())))?;
    let write = |path: PathBuf, text: &str| {
        fs::write(&path, text).map_err(cannot(format!("write {}", path.display())))
    };
    for (controller, limit) in &limits {
        write(parent.join("cgroup.subtree_control"), &format!("+{controller}"))?;
        write(own.join(format!("{controller}.max")), limit)?;
    }
    if memory.is_some() {
        // It is missing where swap is not accounted.
        let _ = fs::write(own.join("memory.swap.max"), "0");
    }
    // A container's seccomp filter may refuse clone3.
    continue_in(&own).or_else(|_| write(own.join("cgroup.procs"), "0"))
}

/// Moving a process to a cgroup waits for an RCU grace period, and creating one there does not. So this returns in a new
/// process, for which the old one only waits, and then ends in the same way. There must be one thread.
#[expect(unsafe_code, reason = "clone3 has no safe binding")]
fn continue_in(cgroup: &Path) -> io::Result<()> {
    let folder = File::open(cgroup)?;
    let waiter = getpid();
    // SAFETY: it holds only numbers.
    let blank = unsafe { std::mem::zeroed() };
    let arguments = libc::clone_args {
        flags: CLONE_INTO_CGROUP,
        exit_signal: libc::SIGCHLD as u64,
        cgroup: folder.as_raw_fd() as u64,
        ..blank
    };
    // SAFETY: the kernel only reads the arguments, and the child gets a copy of a process with one thread.
    let result = unsafe { libc::syscall(libc::SYS_clone3, &arguments, size_of_val(&arguments)) };
    if result < 0 {
        return Err(io::Error::last_os_error());
    }
    let Some(child) = Pid::from_raw(result as i32) else {
        WAITER.get_or_init(|| waiter);
        return Ok(());
    };
    let status = wait_for(child).ok();
    let _ = fs::remove_dir(cgroup);
    if let Some(signal) = status.and_then(|status| Signal::from_named_raw(status.terminating_signal()?)) {
        let _ = super::identity::forbid_new_privileges().and_then(|()| Ok(kill_process(waiter, signal)?));
    }
    exit(status.and_then(|status| status.exit_status()).unwrap_or(1))
}

/// The supervisor kills the process that it started. A change of ids would undo this.
pub(super) fn die_with_waiter() -> Result<(), Error> {
    let Some(waiter) = WAITER.get() else { return Ok(()) };
    set_parent_process_death_signal(Some(Signal::KILL)).host("follow the parent process")?;
    if getppid() == Some(*waiter) { Ok(()) } else { Err(Error::NoSupervisor) }
}

/// Fails unless every kind of limit could be set. It changes nothing.
pub(super) fn check() -> io::Result<()> {
    parent(["cpu", "memory", "pids"].into_iter()).map(drop)
}

/// A cgroup that holds processes cannot hand controllers on, so the new one goes beside the caller's.
fn parent<'a>(mut controllers: impl Iterator<Item = &'a str>) -> io::Result<PathBuf> {
    let memberships = fs::read_to_string("/proc/self/cgroup").map_err(cannot("read /proc/self/cgroup"))?;
    let own = memberships.lines().find_map(|line| line.strip_prefix("0::/")).unwrap_or_default();
    let parent = Path::new(ROOT).join(Path::new(own).parent().unwrap_or(Path::new("")));
    let offered = fs::read_to_string(parent.join("cgroup.controllers"));
    let offered = offered.map_err(cannot(format!("find cgroup v2 in {ROOT}")))?;
    if let Some(lacking) = controllers.find(|wanted| offered.split_whitespace().all(|name| name != *wanted)) {
        return Err(io::Error::other(format!("{} is not given the {lacking} controller", parent.display())));
    }
    let is_ours = accessat(CWD, parent.join("cgroup.procs"), Access::WRITE_OK, AtFlags::EACCESS);
    is_ours.map_err(cannot(format!("use {}, which is not delegated to this user", parent.display())))?;
    Ok(parent)
}

/// A monitor that is killed leaves its cgroup to the next one. Only an empty one can be removed.
fn remove_stale(parent: &Path) {
    for entry in fs::read_dir(parent).into_iter().flatten().flatten() {
        let pid = entry.file_name().to_str().and_then(|name| name.strip_prefix(PREFIX)?.parse::<u32>().ok());
        if pid.is_some_and(|pid| pid == process::id() || !Path::new("/proc").join(pid.to_string()).exists()) {
            let _ = fs::remove_dir(entry.path());
        }
    }
}
