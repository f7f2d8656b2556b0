//! Sees to it that every thread has its seccomp filter before the guest runs.

use std::io;
use std::sync::{Condvar, Mutex, OnceLock};

use thawbox_protocol::lock;

use super::calls::{self, Role, Sharing};
use super::cannot;
use crate::error::HostContext;
use crate::failure::fail;

/// Unset if there is no jail.
static SHARING: OnceLock<Sharing> = OnceLock::new();
/// How many threads have yet to be sealed.
static UNSEALED: Mutex<usize> = Mutex::new(0);
static SEALED: Condvar = Condvar::new();

/// The duty of one thread to confine itself. Make it before the thread, and before any vCPU is started.
pub struct Seal(Role);

impl Seal {
    /// For a thread with this role.
    pub fn new(role: Role) -> Self {
        *lock(&UNSEALED) += 1;
        Self(role)
    }

    /// Confines the calling thread. From then on it can start no other.
    pub fn apply(self) {
        if let Some(sharing) = SHARING.get() {
            calls::restrict(self.0, *sharing).host("filter system calls").unwrap_or_else(|error| fail(error));
        }
    }
}

impl Drop for Seal {
    fn drop(&mut self) {
        let mut unsealed = lock(&UNSEALED);
        *unsealed -= 1;
        if *unsealed == 0 {
            SEALED.notify_all();
        }
    }
}

/// Returns once every [`Seal`] has been applied or dropped.
pub fn wait_until_sealed() {
    drop(SEALED.wait_while(lock(&UNSEALED), |unsealed| *unsealed > 0));
}

pub(super) fn check_support() -> io::Result<()> {
    #[expect(unsafe_code, reason = "seccomp has no safe query")]
    // SAFETY: the kernel reads one `u32`.
    let result = unsafe {
        libc::syscall(libc::SYS_seccomp, libc::SECCOMP_GET_ACTION_AVAIL, 0, &libc::SECCOMP_RET_KILL_PROCESS)
    };
    if result == 0 { Ok(()) } else { Err(cannot("use seccomp filters")(io::Error::last_os_error())) }
}

pub(super) fn require_seals(sharing: Sharing) {
    SHARING.get_or_init(|| sharing);
}
