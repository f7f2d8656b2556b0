//! The calling thread's scheduling policy, which new threads and processes inherit.

use std::io;

use super::checked;
use crate::failure::Context;

/// From now on, waking this thread does not interrupt the running one. Its share of the CPU stays the same.
pub fn stop_preempting() -> io::Result<()> {
    set_policy(libc::SCHED_BATCH).cannot("set the scheduling policy")
}

pub(super) fn set_policy(policy: libc::c_int) -> io::Result<()> {
    // SAFETY: the call reads one `sched_param`.
    checked(unsafe { libc::sched_setscheduler(0, policy, &libc::sched_param { sched_priority: 0 }) })
        .map(drop)
}
