//! How the broker and QEMU relate to the processes that start them.

#![allow(unsafe_code, reason = "these steps must run between fork and exec")]

use std::io;
use std::os::unix::process::CommandExt;
use std::process::Command;

use rustix::process::{Signal, getpid, getppid, set_parent_process_death_signal, setsid};

/// Makes the command an orphan in a session of its own, with no descriptors but its standard three.
/// The child that `spawn` returns exits at once.
pub(crate) fn detach(command: &mut Command) {
    let steps = || {
        setsid()?;
        // SAFETY: this takes no pointers, and closes nothing before exec.
        let marked = unsafe { libc::syscall(libc::SYS_close_range, 3, u32::MAX, libc::CLOSE_RANGE_CLOEXEC) };
        if marked != 0 {
            return Err(io::Error::last_os_error());
        }
        // SAFETY: this process has one thread, and both copies go straight on to exit or exec.
        match unsafe { libc::fork() } {
            -1 => Err(io::Error::last_os_error()),
            0 => Ok(()),
            // SAFETY: `_exit` runs none of the caller's code.
            _ => unsafe { libc::_exit(0) },
        }
    };
    // SAFETY: the steps only make system calls; they neither allocate nor take a lock.
    unsafe { command.current_dir("/").pre_exec(steps) };
}

/// Has the kernel kill the command when the thread that spawns it ends.
pub(crate) fn die_with_parent(command: &mut Command) {
    let parent = getpid();
    let steps = move || {
        set_parent_process_death_signal(Some(Signal::KILL))?;
        if getppid() == Some(parent) { Ok(()) } else { Err(io::ErrorKind::BrokenPipe.into()) }
    };
    // SAFETY: the steps only make system calls; they neither allocate nor take a lock.
    unsafe { command.pre_exec(steps) };
}
