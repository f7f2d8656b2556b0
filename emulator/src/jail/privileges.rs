//! The capabilities that the broker needs to build the jail, and the few that QEMU keeps.
#![allow(unsafe_code, reason = "these steps must run between fork and exec")]

use std::ffi::CStr;
use std::io;
use std::os::unix::process::CommandExt;
use std::process::Command;

use rustix::fs::{Mode, OFlags};
use rustix::process::{Resource, Rlimit, getegid, geteuid, setrlimit};
use rustix::thread::{self, CapabilitySet, CapabilitySets, UnshareFlags};

use super::mounts::unshare;

/// For making mounts, and for entering a mount namespace.
const BROKER: CapabilitySet = CapabilitySet::SYS_ADMIN.union(CapabilitySet::SYS_CHROOT);
/// When root runs thawbox, QEMU serves volumes whoever owns them, and gives new files to that owner.
const QEMU_OF_ROOT: CapabilitySet =
    CapabilitySet::CHOWN.union(CapabilitySet::DAC_OVERRIDE).union(CapabilitySet::FOWNER);

/// Lets the broker that `command` starts make mounts. Unless this is root with that right, the broker gets a
/// user namespace in which it has the same ids. If spawning then fails, see [`namespace_error`].
pub(crate) fn allow_mounts(command: &mut Command) {
    if geteuid().is_root() && thread::capabilities(None).is_ok_and(|own| own.effective.contains(BROKER)) {
        return;
    }
    let [users, groups] = [geteuid().as_raw(), getegid().as_raw()].map(|id| format!("{id} {id} 1"));
    // Only a number comes back from the child, so its sign tells these steps from the exec.
    let negated =
        |error: io::Error| io::Error::from_raw_os_error(-error.raw_os_error().unwrap_or(libc::EINVAL));
    // SAFETY: the steps only make system calls; they neither allocate nor take a lock.
    unsafe { command.pre_exec(move || enter_user_namespace(&users, &groups).map_err(negated)) };
}

/// The cause, if spawning has failed with `error` for want of a user namespace.
pub(crate) fn namespace_error(error: &io::Error) -> Option<io::Error> {
    error.raw_os_error().filter(|number| *number < 0).map(|number| io::Error::from_raw_os_error(-number))
}

fn enter_user_namespace(users: &str, groups: &str) -> io::Result<()> {
    let write = |path: &CStr, text: &str| {
        rustix::io::write(
            rustix::fs::open(path, OFlags::WRONLY | OFlags::CLOEXEC, Mode::empty())?,
            text.as_bytes(),
        )
    };
    unshare(UnshareFlags::NEWUSER)?;
    write(c"/proc/self/setgroups", "deny")?;
    write(c"/proc/self/uid_map", users)?;
    write(c"/proc/self/gid_map", groups)?;
    // Only ambient capabilities outlast an ordinary user's exec.
    thread::set_capabilities(None, CapabilitySets { inheritable: BROKER, ..thread::capabilities(None)? })?;
    Ok(BROKER
        .iter()
        .try_for_each(|capability| thread::configure_capability_in_ambient_set(capability, true))?)
}

/// Gives up all but [`QEMU_OF_ROOT`] for good, and core dumps, which would hold guests' memory.
pub(super) fn drop_privileges() -> io::Result<()> {
    setrlimit(Resource::Core, Rlimit { current: Some(0), maximum: Some(0) })?;
    thread::set_no_new_privs(true)?;
    let kept = thread::capabilities(None)?.permitted & QEMU_OF_ROOT;
    let sets = CapabilitySets { effective: kept, permitted: kept, inheritable: CapabilitySet::empty() };
    Ok(thread::set_capabilities(None, sets)?)
}
