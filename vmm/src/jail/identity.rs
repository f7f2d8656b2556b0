//! Gives up root, capabilities, and what was inherited.

use std::io;

use rustix::event::{EventfdFlags, eventfd};
use rustix::process::{Gid, Resource, Rlimit, Uid, geteuid, getuid, setrlimit};
use rustix::thread::{self, CapabilitySet, CapabilitySets};
use thawbox_protocol::monitor::jail::Account;

use super::landlock::Folder;
use crate::error::{Error, HostContext};

/// A monitor that root starts has this id plus its process id, which no account and no other monitor has.
const FIRST_ID: u32 = 0x7000_0000;
/// For a container that has only 65,536 ids.
const NOBODY: u32 = 65534;

pub(super) fn close_inherited() {
    #[expect(unsafe_code, reason = "close_range has no safe binding")]
    // SAFETY: nothing in this process has opened a descriptor yet.
    unsafe {
        libc::syscall(libc::SYS_close_range, 3, u32::MAX, 0)
    };
}

/// No program that it ran would gain privileges, and no crash leaves the guest's memory in a file.
pub(super) fn forbid_new_privileges() -> io::Result<()> {
    thread::set_no_new_privs(true)?;
    setrlimit(Resource::Core, Rlimit { current: Some(0), maximum: Some(0) })?;
    // Stderr may be a terminal, or a file on a writable mount. Failures go to the supervisor.
    Ok(rustix::stdio::dup2_stderr(eventfd(0, EventfdFlags::NONBLOCK)?)?)
}

/// With volumes, root then has the file permissions of `account`, or else of whoever owns the first that is
/// writable, or else the first. Returns that owner's id.
pub(super) fn drop_privileges(folders: &[Folder], account: Option<&Account>) -> Result<Option<u32>, Error> {
    let is_root = geteuid().is_root();
    let first = folders.iter().find(|folder| folder.volume.writable).or(folders.first()).filter(|_| is_root);
    let owner = first.map(Folder::owner).transpose().host("inspect a volume")?;
    let owner = owner.map(|(uid, gid)| Account { uid, gid, groups: Vec::new() });
    let kept = owner.as_ref().map(|owner| account.unwrap_or(owner));
    if thread::capabilities(None).is_ok_and(|own| own.effective.contains(CapabilitySet::SETPCAP)) {
        // It fails past the last that this kernel knows.
        let _ = (0..u64::BITS).try_for_each(|number| {
            thread::remove_capability_from_bounding_set(CapabilitySet::from_bits_retain(1 << number))
        });
    }
    if is_root {
        // `check` tells whether it has worked.
        let _ = switch_to(FIRST_ID + std::process::id(), kept).or_else(|_| switch_to(NOBODY, kept));
    }
    let none = CapabilitySet::empty();
    let sets = CapabilitySets { effective: none, permitted: none, inheritable: none };
    thread::set_capabilities(None, sets).host("drop capabilities")?;
    Ok(owner.filter(|_| account.is_none()).map(|owner| owner.uid))
}

fn switch_to(id: u32, account: Option<&Account>) -> io::Result<()> {
    let uid = Uid::from_raw(id);
    let gid = Gid::from_raw(id);
    let groups = account.iter().flat_map(|account| &account.groups).map(|group| Gid::from_raw(*group));
    thread::set_thread_groups(&groups.collect::<Vec<_>>())?;
    thread::set_thread_res_gid(gid, gid, gid)?;
    thread::set_keep_capabilities(account.is_some())?;
    thread::set_thread_res_uid(uid, uid, uid)?;
    if let Some(&Account { uid, gid, .. }) = account {
        let kept = thread::capabilities(None)?;
        thread::set_capabilities(None, CapabilitySets { effective: kept.permitted, ..kept })?;
        #[expect(unsafe_code, reason = "these have no safe binding")]
        // SAFETY: they have no preconditions.
        unsafe {
            libc::setfsgid(gid);
            libc::setfsuid(uid);
        }
    }
    Ok(())
}

pub(super) fn check() -> io::Result<()> {
    if getuid().is_root() || geteuid().is_root() {
        return Err(io::Error::other("cannot leave root for another id; start thawbox as another user"));
    }
    Ok(())
}
