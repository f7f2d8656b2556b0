//! Ensures that every thread has its seccomp filter before the guest runs.

use std::io;
use std::sync::{Condvar, Mutex, OnceLock};

use thawbox_protocol::lock;

use super::cannot;
use super::seccomp::{self, Role, VolumeAccess};
use crate::error::HostContext;
use crate::failure::fail;

/// Unset if there is no jail.
static VOLUME_ACCESS: OnceLock<VolumeAccess> = OnceLock::new();
/// How many threads have yet to apply their filter.
static UNFILTERED: Mutex<usize> = Mutex::new(0);
static ALL_FILTERED: Condvar = Condvar::new();

/// Keeps the vCPUs from running until one thread has applied its filter. Make it
/// before the thread, and before any vCPU is started.
pub struct SeccompGuard(Role);

impl SeccompGuard {
    /// For a thread with this role.
    pub fn new(role: Role) -> Self {
        *lock(&UNFILTERED) += 1;
        Self(role)
    }

    /// Confines the calling thread. From then on it can start no other.
    pub fn apply(self) {
        if let Some(access) = VOLUME_ACCESS.get() {
            seccomp::restrict(self.0, *access)
                .host("filter system calls")
                .unwrap_or_else(|error| fail(error));
        }
    }
}

impl Drop for SeccompGuard {
    fn drop(&mut self) {
        let mut unfiltered = lock(&UNFILTERED);
        *unfiltered -= 1;
        if *unfiltered == 0 {
            ALL_FILTERED.notify_all();
        }
    }
}

/// Returns once every [`SeccompGuard`] has been applied or dropped.
pub fn wait_until_filtered() {
    drop(ALL_FILTERED.wait_while(lock(&UNFILTERED), |unfiltered| *unfiltered > 0));
}

pub(super) fn check_support() -> io::Result<()> {
    #[expect(unsafe_code, reason = "seccomp has no safe query")]
    // SAFETY: the kernel reads one `u32`.
    let result = unsafe {
        libc::syscall(libc::SYS_seccomp, libc::SECCOMP_GET_ACTION_AVAIL, 0, &libc::SECCOMP_RET_KILL_PROCESS)
    };
    if result == 0 { Ok(()) } else { Err(cannot("use seccomp filters")(io::Error::last_os_error())) }
}

pub(super) fn require_filters(access: VolumeAccess) {
    VOLUME_ACCESS.get_or_init(|| access);
}
