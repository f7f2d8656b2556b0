//! The calling thread's namespaces, which new threads and processes inherit.

use std::io;

use super::checked;

/// From now on, this thread sees its cgroup as the root of the hierarchy.
pub fn unshare_cgroups() -> io::Result<()> {
    // SAFETY: it takes no pointers, and this flag leaves the descriptors shared.
    checked(unsafe { libc::unshare(libc::CLONE_NEWCGROUP) }).map(drop)
}
