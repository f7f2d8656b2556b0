//! An ordinary user for monitors, with what an operator would give one.

use std::fs::{self, Permissions};
use std::os::unix::fs::{PermissionsExt, chown};
use std::{env, io};

use rustix::process::{Gid, Uid};
use thawbox_agent::{Context, Credentials};
use thawbox_relay::layout::MONITOR_USER_VARIABLE;

/// KVM, and the cgroups. It gets userfaultfd through the sysctl alone.
const GRANTED: [&str; 4] =
    ["/dev/kvm", "/sys/fs/cgroup", "/sys/fs/cgroup/cgroup.procs", "/sys/fs/cgroup/cgroup.subtree_control"];

/// `None` if monitors start as root.
pub fn set_up() -> io::Result<Option<Credentials>> {
    let Ok(ids) = env::var(MONITOR_USER_VARIABLE) else { return Ok(None) };
    let parse = |(uid, gid): (&str, &str)| Some((uid.parse().ok()?, gid.parse().ok()?));
    let (uid, gid) = ids.split_once(':').and_then(parse).ok_or(io::ErrorKind::InvalidInput)?;
    for path in GRANTED {
        chown(path, Some(uid), Some(gid)).cannot(format_args!("give {path} to the monitors' user"))?;
    }
    fs::set_permissions("/sys/fs/cgroup", Permissions::from_mode(0o755)).cannot("open up the cgroups")?;
    Ok(Some(Credentials { uid: Uid::from_raw(uid), gid: Gid::from_raw(gid), groups: Vec::new() }))
}
