//! Lists sandboxes.

use serde::Serialize;
use thawbox_api::{Error, Rollback};
use thawbox_state::{SandboxDir, SandboxMeta, Status};
use thawbox_supervisor::Node;
use tokio::task::JoinSet;
use tokio::time::timeout;

use crate::client::OPEN_TIMEOUT;
use crate::transport::Remote;

/// A line of the listing of sandboxes.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct SandboxInfo {
    /// Its id.
    pub id: String,
    /// Its name.
    pub name: Option<String>,
    /// Its tenant.
    pub tenant: Option<String>,
    /// What it is doing.
    pub state: State,
    /// The name of its image.
    pub image: String,
    /// Its number of vCPUs.
    pub cpus: u8,
    /// Its bytes of memory.
    pub memory: u64,
    /// Its bytes of disk.
    pub disk: u64,
    /// When it was created, as RFC 3339 writes it.
    pub created: String,
    /// What is left of its lease, if it runs and has one. A command that is still running then extends it.
    pub lease_seconds: Option<u64>,
    /// The process id of its supervisor, if it runs.
    pub pid: Option<u32>,
    /// The crash after which it went back to its last pause, unless it has been paused again since.
    pub rollback: Option<Rollback>,
}

/// What a sandbox is doing.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "lowercase")]
#[non_exhaustive]
pub enum State {
    /// It cannot be used yet.
    Starting,
    /// It can be used.
    Running,
    /// It is stored, and has no process.
    Paused,
}

/// All sandboxes, oldest first.
pub async fn list(node: &Node) -> Result<Vec<SandboxInfo>, Error> {
    let dirs = node.sandboxes().list()?;
    node.collect_garbage_soon();
    let lookups: JoinSet<_> =
        dirs.into_iter().map(|(dir, status)| describe(node.clone(), dir, status)).collect();
    let mut sandboxes: Vec<_> = lookups.join_all().await.into_iter().flatten().collect();
    sandboxes.sort_by(|left, right| (&left.created, &left.id).cmp(&(&right.created, &right.id)));
    Ok(sandboxes)
}

/// `None` if the sandbox has gone meanwhile.
async fn describe(node: Node, dir: SandboxDir, status: Status) -> Option<SandboxInfo> {
    let SandboxMeta { name, tenant, image, cpus, memory, disk, created } = dir.meta();
    let (state, remote) = if status == Status::Paused {
        (State::Paused, None)
    } else {
        match timeout(OPEN_TIMEOUT, Remote::watch(&node, &dir, None)).await {
            Ok(Ok(remote)) => (State::Running, Some(remote)),
            Ok(Err(_)) if dir.is_paused() => (State::Paused, None),
            Ok(Err(_)) => node.sandboxes().get(&dir.id).ok().flatten().map(|_| (State::Starting, None))?,
            Err(_) => (State::Running, None),
        }
    };
    let lease_seconds = remote.as_ref().and_then(|remote| remote.lease).map(|lease| lease.as_secs());
    let pid = remote.map(|remote| remote.pid);
    let rollback = dir.rollback();
    Some(SandboxInfo {
        id: dir.id,
        name,
        tenant,
        state,
        image,
        cpus,
        memory,
        disk,
        created,
        lease_seconds,
        pid,
        rollback,
    })
}
