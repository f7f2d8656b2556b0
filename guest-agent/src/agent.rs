//! Serves the host's requests.

use std::io;
use std::os::fd::OwnedFd;
use std::sync::Arc;

/// The kind of machine whose init the agent is.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Role {
    /// A sandbox.
    Sandbox,
    /// The emulated host: root is the default user, commands have no limits, and `Op::Splice` is allowed.
    Host,
}

/// The state that all connections share.
pub struct Agent;

impl Agent {
    /// Call it once, after `system::mount_kernel_filesystems`. From then on the agent reaps every child.
    pub fn start(_role: Role) -> io::Result<Arc<Self>> {
        Ok(Arc::new(Self))
    }

    /// Serves a blocking stream socket on a thread of its own. The peer's shutdown, even of its sending
    /// half alone, ends the connection.
    pub fn serve(self: &Arc<Self>, _connection: OwnedFd) {}
}
