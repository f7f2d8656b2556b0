//! Signal masks, and signals by number.

use std::mem::MaybeUninit;
use std::ptr;

use rustix::process::Signal;

/// Linux's highest signal number.
const LAST: u8 = 64;

/// The signal with this number, to be sent to other processes only.
pub fn by_number(number: u8) -> Option<Signal> {
    // SAFETY: the number is valid. Those that the C library reserves matter only within this process.
    (1..=LAST).contains(&number).then(|| unsafe { Signal::from_raw_unchecked(number.into()) })
}

/// Keeps SIGCHLD pending until [`await_child_signal`] takes it. Every thread must have it blocked.
pub fn block_child_signal() {
    set_mask(&[libc::SIGCHLD]);
}

/// Waits for SIGCHLD. It may return early.
pub fn await_child_signal() {
    // SAFETY: the set is initialised, and the second argument may be null.
    unsafe { libc::sigwaitinfo(&set_of(&[libc::SIGCHLD]), ptr::null_mut()) };
}

/// Undoes, in a new process, what `execve` would pass on: the mask, and Rust's ignoring of SIGPIPE.
pub(super) fn restore_defaults() {
    // SAFETY: the default disposition runs no code of ours.
    unsafe { libc::signal(libc::SIGPIPE, libc::SIG_DFL) };
    set_mask(&[]);
}

fn set_mask(signals: &[libc::c_int]) {
    // SAFETY: the set is initialised, and the last argument may be null.
    unsafe { libc::pthread_sigmask(libc::SIG_SETMASK, &set_of(signals), ptr::null_mut()) };
}

fn set_of(signals: &[libc::c_int]) -> libc::sigset_t {
    let mut set = MaybeUninit::zeroed();
    // SAFETY: all zeros are a valid `sigset_t`, and both functions write only to it.
    unsafe {
        libc::sigemptyset(set.as_mut_ptr());
        for &signal in signals {
            libc::sigaddset(set.as_mut_ptr(), signal);
        }
        set.assume_init()
    }
}
