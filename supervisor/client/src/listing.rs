//! Lists sandboxes.

use std::collections::BTreeMap;

use serde::Serialize;
use thawbox_api::config::Port;
use thawbox_api::{Config, Error, Rollback};
use thawbox_state::{Labels, SandboxDir, SandboxMeta, Status};
use thawbox_supervisor::Node;
use tokio::task::JoinSet;
use tokio::time::timeout;

use crate::Client;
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
    /// The key of the server's session that it is for.
    pub session: Option<String>,
    /// The user whose S3 prefixes it has, or whom a server's client has named.
    pub user: Option<String>,
    /// The same for an organization.
    pub org: Option<String>,
    /// The snapshot that it started from, or the template that a server's client named.
    pub template: Option<String>,
    /// Its labels.
    pub metadata: BTreeMap<String, String>,
    /// The host's ports that lead to it, or will once it is resumed.
    pub ports: Vec<Port>,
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
    let mut sandboxes: Vec<_> =
        lookups.join_all().await.into_iter().flatten().map(|(info, _)| info).collect();
    sandboxes.sort_by(|left, right| (&left.created, &left.id).cmp(&(&right.created, &right.id)));
    Ok(sandboxes)
}

/// One sandbox, with its settings unless it is still starting.
pub async fn inspect(node: &Node, id_or_name: &str) -> Result<(SandboxInfo, Option<Config>), Error> {
    let (dir, status) = node.sandboxes().find(id_or_name)?;
    describe(node.clone(), dir, status).await.ok_or_else(|| Error::NotFound("sandbox", id_or_name.into()))
}

/// `None` if the sandbox has gone meanwhile.
async fn describe(node: Node, dir: SandboxDir, status: Status) -> Option<(SandboxInfo, Option<Config>)> {
    let SandboxMeta { name, tenant, image, cpus, memory, disk, created, labels: _ } = dir.meta();
    let Labels { template, session, user, org, metadata } = dir.labels();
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
    let pid = remote.as_ref().map(|remote| remote.pid);
    let config = match remote {
        Some(remote) => {
            timeout(OPEN_TIMEOUT, Client::remote(&node, remote).config()).await.ok().and_then(Result::ok)
        }
        None => dir.paused_record().ok().flatten().map(|record| record.meta.config),
    };
    let rollback = dir.rollback();
    let info = SandboxInfo {
        id: dir.id,
        name,
        tenant,
        session,
        user,
        org,
        template,
        metadata,
        ports: config.as_ref().map(|config| config.network.ports.clone()).unwrap_or_default(),
        state,
        image,
        cpus,
        memory,
        disk,
        created,
        lease_seconds,
        pid,
        rollback,
    };
    Some((info, config))
}
