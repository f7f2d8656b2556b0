//! A cgroup of the monitor's own, for limits on CPU, memory and threads.

use std::path::{Path, PathBuf};
use std::{fs, io, process};

use rustix::fs::{Access, AtFlags, CWD, accessat};
use thawbox_protocol::monitor::jail::Isolation;

use super::cannot;

const ROOT: &str = "/sys/fs/cgroup";
/// The rest of the name is the monitor's process id.
const PREFIX: &str = "thawbox-";
const PERIOD_MICROSECONDS: u64 = 100_000;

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
    write(own.join("cgroup.procs"), "0")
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

/// A jailed monitor cannot remove its cgroup, so the next one does. Only an empty one can be removed.
fn remove_stale(parent: &Path) {
    for entry in fs::read_dir(parent).into_iter().flatten().flatten() {
        let pid = entry.file_name().to_str().and_then(|name| name.strip_prefix(PREFIX)?.parse::<u32>().ok());
        if pid.is_some_and(|pid| pid == process::id() || !Path::new("/proc").join(pid.to_string()).exists()) {
            let _ = fs::remove_dir(entry.path());
        }
    }
}
