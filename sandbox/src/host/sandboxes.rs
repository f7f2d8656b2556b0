//! Starting, finding, listing and removing sandboxes.

use std::time::Duration;

use serde::Serialize;
use tokio::task::JoinSet;
use tokio::time::timeout;

use super::Host;
use crate::client::Remote;
use crate::state::{Folder, Label};
use crate::supervisor::detached::{self, Task};
use crate::supervisor::{self, Origin};
use crate::{Command, Config, Error, Process, Sandbox};

/// How long a supervisor may take to greet a client.
const STATUS_PATIENCE: Duration = Duration::from_secs(15);

/// A line of [`Host::list`].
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

impl Host {
    /// Starts a sandbox that this process supervises. It ends with the process, or when it is dropped.
    pub async fn start(&self, config: &Config) -> Result<Sandbox, Error> {
        self.start_from(Origin::Settings(Box::new(config.clone()))).await
    }

    /// Returns once the guest is awake.
    pub(crate) async fn start_from(&self, origin: Origin) -> Result<Sandbox, Error> {
        // One that is resumed has been woken already, and from here on must not be given up.
        let is_resumed = matches!(origin, Origin::Paused(..));
        let sandbox = Sandbox::own(supervisor::start(self, origin, "").await?);
        if !is_resumed {
            sandbox.ping().await?;
        }
        Ok(sandbox)
    }

    /// As [`Self::start`] followed by [`Sandbox::exec`], but faster.
    pub async fn run(&self, config: &Config, command: &Command) -> Result<(Sandbox, Process), Error> {
        let origin = Origin::Settings(Box::new(config.clone()));
        let sandbox = Sandbox::own(supervisor::start(self, origin, &command.program_name()).await?);
        let process = sandbox.exec(command).await?;
        Ok((sandbox, process))
    }

    /// Starts a sandbox with a supervisor process of its own. It lives until it is removed or its lease ends.
    pub async fn create(&self, config: &Config) -> Result<Sandbox, Error> {
        let config = self.admit(config)?;
        if config.from.is_none() {
            // A build takes minutes, and belongs in the process that the user can interrupt.
            self.blueprint(&config).await?;
        }
        self.open(&detached::launch(self, Task::Create(config.to_json()?)).await?).await
    }

    /// Starts a paused sandbox again, with a supervisor process of its own and a new lease.
    pub async fn resume(&self, id_or_name: &str) -> Result<Sandbox, Error> {
        let folder = self.registry().find(id_or_name)?;
        if !folder.is_paused() {
            return Err(Error::NotPaused(folder.id));
        }
        self.open(&detached::launch(self, Task::Resume(folder.id)).await?).await
    }

    /// Connects to a running sandbox, whichever process supervises it.
    pub async fn open(&self, id_or_name: &str) -> Result<Sandbox, Error> {
        let folder = self.registry().find(id_or_name)?;
        let watched =
            timeout(STATUS_PATIENCE, Remote::watch(folder.clone(), Some(self.progress.clone()))).await;
        match watched.map_err(|_| Error::Unresponsive(folder.id.clone()))? {
            Ok(remote) => Ok(Sandbox::remote(folder.id, remote)),
            Err(_) if folder.is_paused() => Err(Error::Paused(folder.id)),
            // It may have ended just now.
            Err(_) => Err(Error::Starting(self.registry().find(id_or_name)?.id)),
        }
    }

    /// Removes a sandbox, whether it runs or is paused.
    pub async fn remove(&self, id_or_name: &str) -> Result<(), Error> {
        let id = match self.open(id_or_name).await {
            Err(Error::Paused(id)) => id,
            sandbox => return sandbox?.remove().await,
        };
        let mut entry = self.registry().reclaim(&self.registry().find(&id)?)?.ok_or(Error::Starting(id))?;
        entry.epitaph = "it was removed".into();
        entry.clear_paused()?;
        drop(entry);
        self.collect().await
    }

    /// All sandboxes, oldest first.
    pub async fn list(&self) -> Result<Vec<SandboxInfo>, Error> {
        let lookups: JoinSet<_> = self.registry().list()?.into_iter().map(describe).collect();
        let mut sandboxes: Vec<_> = lookups.join_all().await.into_iter().flatten().collect();
        sandboxes.sort_by(|left, right| (&left.created, &left.id).cmp(&(&right.created, &right.id)));
        Ok(sandboxes)
    }
}

/// `None` if the sandbox has gone meanwhile.
async fn describe(folder: Folder) -> Option<SandboxInfo> {
    let Label { name, tenant, image, cpus, memory, disk, created } = folder.label();
    let (state, remote) = match timeout(STATUS_PATIENCE, Remote::watch(folder.clone(), None)).await {
        Ok(Ok(remote)) => (State::Running, Some(remote)),
        Ok(Err(_)) if folder.is_paused() => (State::Paused, None),
        Ok(Err(_)) if folder.label().created.is_empty() => return None,
        Ok(Err(_)) => (State::Starting, None),
        Err(_) => (State::Running, None),
    };
    let lease_seconds = remote.as_ref().and_then(|remote| remote.lease).map(|lease| lease.as_secs());
    let pid = remote.map(|remote| remote.pid);
    Some(SandboxInfo {
        id: folder.id,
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
    })
}
