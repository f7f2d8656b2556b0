//! What `thawbox serve` needs beyond the public interface. It may change with any release.

use std::sync::Arc;
use std::time::Duration;

use thawbox_machine::unblock;
use thawbox_protocol::agent::Op;
pub use thawbox_protocol::lock;
use tokio::net::UnixStream;

pub use crate::config::or_empty;
use crate::control::{Answer, Call};
pub use crate::control::{Sample, Term};
pub use crate::state::random_hex;
use crate::state::{Images, Record};
pub use crate::supervisor::Spare;
use crate::supervisor::{self, Origin};
use crate::{Config, Error, Host, Narrow, Process, Sandbox, State};

/// Whose a snapshot is, and its size.
#[derive(Clone, Debug)]
pub struct Saved {
    /// Its name.
    pub name: String,
    /// The tenant of the sandbox that was saved.
    pub tenant: Option<String>,
    /// Whether anybody may start from it.
    pub is_published: bool,
    /// The id of that sandbox.
    pub sandbox: Option<String>,
    /// Its vCPUs, and its bytes of memory and of disk.
    pub size: (u32, u64, u64),
}

#[doc(hidden)]
impl Host {
    /// One whose removals never wait for somebody else's save. A later removal then collects their files.
    pub fn shared(mut self) -> Self {
        self.is_thorough = false;
        self
    }

    /// As [`Self::start`], with a guest that [`Spare::fits`] and that runs already.
    pub async fn start_spare(&self, spare: Spare, config: &Config) -> Result<Sandbox, Error> {
        let origin = Origin::Spare(Box::new(spare), Box::new(config.clone()));
        let sandbox = Sandbox::own(supervisor::start(self, origin, "").await?);
        if !config.s3.mounts.is_empty() {
            sandbox.ping().await?;
        }
        Ok(sandbox)
    }

    /// As [`Self::resume`], but this process supervises it, and it gets these settings, but for rules
    /// that [`Sandbox::set_egress`] has given it.
    pub async fn resume_here(&self, id: &str, config: &Config) -> Result<Sandbox, Error> {
        self.start_from(Origin::Paused(id.into(), Some(Box::new(self.admit(config)?)))).await
    }

    /// As [`Self::fork`], but each of `hosts` starts one copy in this process, with these settings
    /// on the terms of [`Self::resume_here`].
    pub async fn fork_here(
        &self,
        sandbox: &Sandbox,
        config: &Config,
        hosts: Vec<Self>,
    ) -> Result<Vec<Result<Sandbox, Error>>, Error> {
        let config = self.admit(config)?;
        let start = async |host: Self, record: Record| host.start_from(Origin::Fork(record.into())).await;
        self.start_forks(sandbox, |notes| notes.revised(config), hosts, start).await
    }

    /// Fails if these settings are not valid, or need a secret or a credential that this process lacks.
    pub fn check_secrets(&self, config: &Config) -> Result<(), Error> {
        let Config { network, secrets, s3, .. } = self.admit(config)?;
        if !s3.mounts.is_empty() {
            thawbox_s3::check_credentials()?;
        }
        Ok(thawbox_egress::Gate::new(network.settings(&secrets, Arc::new(|_| {}))?).map(drop)?)
    }

    /// What a sandbox's folder says of it, if it has one. Its supervisor is not asked.
    pub fn state_of(&self, id: &str) -> Option<State> {
        let folder = self.registry().peek(id)?;
        Some(if folder.is_paused() { State::Paused } else { State::Running })
    }

    /// Keeps `text` with a sandbox for as long as that exists.
    pub fn annotate(&self, id: &str, text: &[u8]) -> Result<(), Error> {
        self.registry().peek(id).ok_or_else(|| Error::NotFound("sandbox", id.into()))?.annotate(text)
    }

    /// The ids and annotations of all sandboxes that have one.
    pub fn annotations(&self) -> Result<Vec<(String, Vec<u8>)>, Error> {
        let folders = self.registry().list()?.into_iter();
        Ok(folders.filter_map(|folder| Some((folder.id.clone(), folder.annotation()?))).collect())
    }

    /// Whether an image has been imported under this name.
    pub fn has_image(&self, name: &str) -> bool {
        Images::new(&self.home).exists(name).unwrap_or(false)
    }

    /// The snapshot with this name, if there is one that can be read.
    pub fn saved(&self, name: &str) -> Option<Saved> {
        let Record { manifest, notes } = self.library().load(name).ok()?;
        let size = (manifest.shape.cpus.into(), manifest.shape.memory, manifest.shape.disk);
        let (tenant, is_published, sandbox) = (notes.tenant, notes.is_published, notes.sandbox);
        Some(Saved { name: name.into(), tenant, is_published, sandbox, size })
    }

    /// The names of all snapshots, in order.
    pub fn snapshot_names(&self) -> Result<Vec<String>, Error> {
        self.library().names()
    }
}

#[doc(hidden)]
impl Sandbox {
    /// Changes the lease, and says what is left of it. If it has just run out, this waits for the outcome.
    pub async fn change_lease(&self, term: Term) -> Result<Option<Duration>, Error> {
        match self.route.call(Call::Lease(term)).await?.0 {
            Answer::Lease(left) => Ok(left),
            _ => Err(Error::nonsense("supervisor")),
        }
    }

    /// Replaces what is given up of its network rules, and nothing else of them.
    pub async fn set_narrow(&self, Narrow { deny, except }: Narrow) -> Result<(), Error> {
        self.route.call(Call::SetNarrow { deny, except }).await.map(drop)
    }

    /// Its latest samples, oldest first. There is at least one.
    pub async fn samples(&self) -> Result<Vec<Sample>, Error> {
        match self.route.call(Call::Samples).await?.0 {
            Answer::Samples(samples) => Ok(samples),
            _ => Err(Error::nonsense("supervisor")),
        }
    }

    /// Gets the credentials of its S3 mounts ahead of their first use, if this process supervises it.
    pub async fn fetch_credentials(&self) -> Result<(), Error> {
        match self.supervisor().and_then(|supervisor| supervisor.gateway.clone()) {
            Some(gateway) => Ok(unblock(move || gateway.fetch_credentials()).await?),
            None => Ok(()),
        }
    }

    /// Connects to a port on the guest's loopback. Shutting down one direction ends both.
    pub async fn visit(&self, port: u16) -> Result<UnixStream, Error> {
        let mut stream = self.route.request(Op::Connect(port)).await?;
        self.route.reply(&mut stream).await.map(|_| stream)
    }

    /// As [`Self::attach`], from these offsets in stdout and stderr. One past the end means from now on.
    pub async fn attach_from(&self, pid: u32, [stdout, stderr]: [u64; 2]) -> Result<Process, Error> {
        Process::open(&self.route, Op::Attach { pid, stdout, stderr }, None).await
    }

    /// Attaches to a command only to feed it, and to hear of its end.
    pub async fn feed(&self, pid: u32) -> Result<Process, Error> {
        Process::open(&self.route, Op::Observe { pid, offsets: [0; 2], limit: 0 }, None).await
    }

    /// As [`Self::remove`], for this reason, which its audit log gives if this process supervises it.
    pub async fn close(&self, reason: &str) -> Result<(), Error> {
        match self.supervisor() {
            Some(supervisor) => supervisor.close_and_wait(reason).await,
            None => self.route.call(Call::Remove).await.map(drop),
        }
    }
}
