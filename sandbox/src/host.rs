//! This machine, as a place to run sandboxes.

use std::ffi::OsStr;
use std::path::Path;

use thawbox_api::config::forbid_writes;
use thawbox_api::exec_limits::check_exec;
use thawbox_api::id::new_id;
use thawbox_api::{Cause, SandboxSpec};
use thawbox_builder::BuiltIn;
use thawbox_client::FirstCommand;
use thawbox_client::fork::ForkPoint;
use thawbox_client::snapshots::{self, Contents, HeldSnapshot, Visibility};
use thawbox_client::{Client, LocalSandbox, removal, spawn};
use thawbox_guest_protocol::agent::{Exec, Op};
use thawbox_state::{ServerNetwork, SnapshotMeta};
use thawbox_supervisor::{Node, StartOptions, StartSource, images};
use thawbox_vmm_client::spawn_blocking;
use tokio::task::JoinSet;

use crate::{
    AuditInfo, AuditReader, AuditVerdict, BuildOptions, Command, Config, Error, ImageInfo, Moved, Process,
    S3, Sandbox, SandboxInfo, SaveOptions, SnapshotInfo, template,
};

/// This machine, with one user's state and cache folders.
#[derive(Clone)]
pub struct Host(Node);

impl From<Node> for Host {
    fn from(node: Node) -> Self {
        Self(node)
    }
}

impl AsRef<Node> for Host {
    fn as_ref(&self) -> &Node {
        &self.0
    }
}

impl Host {
    /// Uses `THAWBOX_HOME` or the XDG data folder, the XDG cache folder, and the `thawbox` and `thawbox-vmm`
    /// that lie beside this program or else in `PATH`. They must be of the same release as this library.
    pub fn new() -> Result<Self, Error> {
        Node::find().map(Self)
    }

    /// As [`Self::new`], with the `thawbox` and `thawbox-vmm` in this folder.
    pub fn with_programs_in(folder: &Path) -> Result<Self, Error> {
        Node::with_programs_in(folder).map(Self)
    }

    /// Keeps sandboxes and snapshots in this folder instead.
    pub fn with_home(self, folder: &Path) -> Result<Self, Error> {
        self.0.with_home(folder).map(Self)
    }

    /// The folder for sandboxes, snapshots and images.
    pub fn home(&self) -> &Path {
        self.0.home.path()
    }

    /// Calls `report` with a one-line message about each slow or unexpected step.
    pub fn with_progress(self, report: impl Fn(&str) + Send + Sync + 'static) -> Self {
        Self(self.0.with_progress(report))
    }

    /// If `config` names a built-in template that is missing, builds that first.
    async fn resolve(&self, config: &Config) -> Result<SandboxSpec, Error> {
        if let Some(template) = config.from.as_deref().and_then(BuiltIn::named) {
            template.provide(&self.0, config).await?;
        }
        self.0.resolve(config)
    }

    /// Starts a sandbox that this process supervises. It ends with the process, or when it is dropped.
    pub async fn start(&self, config: &Config) -> Result<Sandbox, Error> {
        let (client, owner) =
            LocalSandbox::start(&self.0, self.resolve(config).await?, FirstCommand::default()).await?;
        client.agent().ask(Op::Ping).await?;
        Ok(Sandbox::new(client, Some(owner)))
    }

    /// As [`Self::start`] followed by [`Sandbox::exec`], but faster.
    pub async fn run(&self, config: &Config, command: &Command) -> Result<(Sandbox, Process), Error> {
        let exec: &Exec = command.as_ref();
        check_exec(exec)?;
        let (client, owner) =
            LocalSandbox::start(&self.0, self.resolve(config).await?, FirstCommand::of(&exec.argv)).await?;
        let process = client.exec(command).await?;
        Ok((Sandbox::new(client, Some(owner)), process))
    }

    /// Starts a sandbox with a supervisor process of its own. It lives until it is removed or its lease ends.
    pub async fn create(&self, config: &Config) -> Result<Sandbox, Error> {
        spawn_sandbox(self.0.clone(), new_id()?, StartSource::New(self.resolve(config).await?.into())).await
    }

    /// Starts a paused sandbox again, with a supervisor process of its own and a new lease. Its pause is kept, and
    /// it goes back to that if it crashes.
    pub async fn resume(&self, id_or_name: &str) -> Result<Sandbox, Error> {
        spawn_sandbox(self.0.clone(), self.0.sandboxes().find(id_or_name)?.0.id, StartSource::Resume(None))
            .await
    }

    /// Connects to a running sandbox, whichever process supervises it.
    pub async fn open(&self, id_or_name: &str) -> Result<Sandbox, Error> {
        Ok(Sandbox::new(Client::open(&self.0, id_or_name).await?, None))
    }

    /// As [`Self::open`], for reading its files and its output. For a paused sandbox it starts a copy, which ends when it
    /// is dropped. The copy's commands are frozen, and it has no network.
    pub async fn open_for_reading(&self, id_or_name: &str) -> Result<Sandbox, Error> {
        loop {
            match self.open(id_or_name).await {
                Err(Error::Paused(id) | Error::RolledBack(id, _)) => {
                    if let Some((client, owner)) = LocalSandbox::copy_of_pause(&self.0, &id).await? {
                        return Ok(Sandbox::copy_of(id, client, owner));
                    }
                }
                opened => return opened,
            }
        }
    }

    /// One sandbox, with its settings unless it is still starting.
    pub async fn inspect(&self, id_or_name: &str) -> Result<(SandboxInfo, Option<Config>), Error> {
        thawbox_client::inspect(&self.0, id_or_name).await
    }

    /// All sandboxes, oldest first.
    pub async fn list(&self) -> Result<Vec<SandboxInfo>, Error> {
        thawbox_client::list(&self.0).await
    }

    /// Removes a sandbox, whether it runs or is paused, once all that it has written to S3 mounts is uploaded.
    /// A paused one is resumed if that is needed. If an upload fails, the sandbox is paused and kept.
    pub async fn remove(&self, id_or_name: &str) -> Result<(), Error> {
        removal::remove(&self.0, id_or_name, Cause::Requested).await
    }

    /// As [`Self::remove`], but what has not reached S3 is lost.
    pub async fn discard(&self, id_or_name: &str) -> Result<(), Error> {
        removal::remove(&self.0, id_or_name, Cause::Discarded).await
    }

    /// Starts `count` copies of a sandbox as it is now, each as [`Self::create`] would, with the original's
    /// settings, but no name and no ports. The original carries on. If one of them fails, none is left.
    ///
    /// Unless they are to `share_writes`, the copies can only read the volumes and S3 mounts that the original can change.
    pub async fn fork(
        &self,
        sandbox: &Sandbox,
        count: usize,
        share_writes: bool,
    ) -> Result<Vec<Sandbox>, Error> {
        let settings = self.fork_settings(sandbox.id(), share_writes)?;
        self.start_forks(ForkPoint::new(sandbox.as_ref(), settings).await?, count).await
    }

    /// As [`Self::fork`], for a sandbox that runs or is paused. A paused one stays so, and nothing of it changes.
    ///
    /// It fails for a pause that holds writes which have not reached S3, and for one that a crash has gone back to.
    pub async fn fork_by_id(
        &self,
        id_or_name: &str,
        count: usize,
        share_writes: bool,
    ) -> Result<Vec<Sandbox>, Error> {
        let id = self.0.sandboxes().find(id_or_name)?.0.id;
        let point = loop {
            let settings = self.fork_settings(&id, share_writes)?;
            let point = match Client::open(&self.0, &id).await {
                Ok(client) => ForkPoint::new(&client, settings).await.map(Some),
                Err(Error::Paused(_)) => ForkPoint::of_pause(&self.0, &id, settings).await,
                Err(error) => Err(error),
            };
            match point {
                // Somebody has resumed, removed or paused it just now.
                Ok(None) | Err(Error::Paused(_)) => {}
                Ok(Some(point)) => break point,
                Err(error) => return Err(error),
            }
        };
        self.start_forks(point, count).await
    }

    /// Call it before the sandbox's state is taken: a removal in between would take its server's rules away.
    fn fork_settings(
        &self,
        id: &str,
        share_writes: bool,
    ) -> Result<impl FnOnce(&SnapshotMeta) -> Config + use<>, Error> {
        let dir = self.0.sandboxes().get(id)?;
        let network = dir.map(|(dir, _)| ServerNetwork::load(&dir)).transpose()?.flatten();
        Ok(move |meta: &SnapshotMeta| {
            let mut config = network.map_or_else(|| meta.config.clone(), |network| network.apply(meta));
            if !share_writes {
                forbid_writes(&mut config);
            }
            config
        })
    }

    async fn start_forks(&self, point: ForkPoint, count: usize) -> Result<Vec<Sandbox>, Error> {
        let starts = (0..count).map(|_| Ok(spawn_sandbox(self.0.clone(), new_id()?, point.source())));
        let starts: JoinSet<_> = starts.collect::<Result<_, Error>>()?;
        let mut forks = Vec::new();
        let mut failure = None;
        for started in starts.join_all().await {
            match started {
                Ok(fork) => forks.push(fork),
                Err(error) => failure = Some(error),
            }
        }
        drop(point);
        let Some(failure) = failure else { return Ok(forks) };
        for fork in forks {
            if let Err(error) = fork.remove().await {
                (self.0.progress)(&error.to_string());
            }
        }
        Err(failure)
    }

    /// Saves a sandbox's memory, processes and disk under `name`, for [`Config::from`]. The sandbox carries on.
    ///
    /// If the sandbox has an S3 user or organization, only the same can start from the snapshot.
    pub async fn save(&self, sandbox: &Sandbox, name: &str, replace: bool) -> Result<(), Error> {
        snapshots::save(sandbox.as_ref(), name, replace, Visibility::Private, Contents::Whole).await
    }

    /// As [`Self::save`], but any S3 user can start from the snapshot, and read all that the guest had in it.
    pub async fn publish(&self, sandbox: &Sandbox, name: &str, replace: bool) -> Result<(), Error> {
        snapshots::save(sandbox.as_ref(), name, replace, Visibility::Published, Contents::Whole).await
    }

    /// As [`Self::save`], as a template with a user, a folder, variables or a start command, or without the memory.
    pub async fn save_with(&self, sandbox: &Sandbox, name: &str, options: &SaveOptions) -> Result<(), Error> {
        template::save(sandbox, name, options).await
    }

    /// Publishes the saved snapshot `source` under `name`, which may be the same.
    pub async fn publish_snapshot(&self, source: &str, name: &str, replace: bool) -> Result<(), Error> {
        let snapshot = HeldSnapshot::load(&self.0, source).await?;
        snapshot.store(&self.0, &[name.into()], replace || source == name, Visibility::Published).await
    }

    /// Builds a template from a Dockerfile, and saves it under `name`, in the place of an earlier one. `config` gives
    /// its size, and the network of its steps. Its log goes to [`Self::with_progress`].
    pub async fn build(&self, name: &str, config: &Config, options: &BuildOptions) -> Result<(), Error> {
        template::build(&self.0, name, config, options).await
    }

    /// All saved snapshots, oldest first.
    pub async fn snapshots(&self) -> Result<Vec<SnapshotInfo>, Error> {
        snapshots::list(&self.0).await
    }

    /// Removes a snapshot, and the files that only it needed. Its children and its running sandboxes stay whole.
    pub async fn remove_snapshot(&self, name: &str) -> Result<(), Error> {
        snapshots::remove(&self.0, name).await?;
        let gc = self.0.gc();
        // A save that was under way has kept the files from being collected.
        if gc.is_due() && gc.is_quick() { spawn_blocking(move || gc.collect(|| {})).await } else { Ok(()) }
    }

    /// Uploads a saved snapshot to `s3://BUCKET/[FOLDER/]NAME`, with those of its parents' layers and its image
    /// that the folder lacks or has damaged. It replaces a snapshot at that URL. The URL then serves as [`Config::from`].
    ///
    /// A URL under `users/`, `orgs/`, `public/`, `tenants/` or a mount of `store` is refused.
    pub async fn push_snapshot(&self, name: &str, url: &str, store: &S3) -> Result<Moved, Error> {
        snapshots::push(&self.0, name, url, store).await
    }

    /// Saves the snapshot at `url` under `name`. It downloads the files that this host lacks, and verifies them.
    pub async fn pull_snapshot(
        &self,
        url: &str,
        name: &str,
        store: &S3,
        replace: bool,
    ) -> Result<Moved, Error> {
        snapshots::pull(&self.0, url, name, store, replace).await
    }

    /// Stores an image under `name`, for [`Config::image`]. `source` is a path, or if there is no such path, a
    /// registry reference.
    pub async fn import_image(&self, name: &str, source: &OsStr, replace: bool) -> Result<(), Error> {
        images::import(&self.0, name, source, replace).await
    }

    /// The imported images, by name.
    pub fn images(&self) -> Result<Vec<ImageInfo>, Error> {
        images::list(&self.0)
    }

    /// Removes an image. Snapshots and sandboxes that started from it stay whole.
    pub async fn remove_image(&self, name: &str) -> Result<(), Error> {
        images::remove(&self.0, name).await
    }

    /// All audit logs, oldest first.
    pub fn audit_logs(&self) -> Result<Vec<AuditInfo>, Error> {
        // That ends the logs whose supervisors have died.
        self.0.sandboxes().list()?;
        Ok(self.0.home.audit_logs().list()?)
    }

    /// Opens a sandbox's audit log. A name that several have had stands for the latest.
    pub fn audit(&self, id_or_name: &str) -> Result<AuditReader, Error> {
        AuditReader::open(&self.0, id_or_name)
    }

    /// Fails if a record of the log has been edited, removed or moved.
    pub async fn verify_audit(&self, id_or_name: &str) -> Result<AuditVerdict, Error> {
        self.audit(id_or_name)?.verify().await
    }
}

async fn spawn_sandbox(node: Node, id: String, source: StartSource) -> Result<Sandbox, Error> {
    Ok(Sandbox::new(spawn::start(&node, id, source, StartOptions::default()).await?, None))
}
