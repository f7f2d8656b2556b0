//! A running guest, and requests to its agent.

use std::sync::{Arc, Mutex};
use std::time::{Duration, SystemTime};

use rustix::rand::{GetRandomFlags, getrandom};
use thawbox_protocol::guest::agent::{self, GuestInit, Mount, Op, Reply, Request, S3Mount};
use thawbox_protocol::lock;
use thawbox_protocol::message::asynchronous::{receive, send};
use thawbox_protocol::monitor::jail::{Isolation, Missing};
use thawbox_protocol::monitor::{Answer, Command, MemoryBackend, VolumeSpec};
use thawbox_protocol::mux::Channel;
use thawbox_protocol::text::printable;
use thawbox_snapshot::{WorkingSet, Workload};
use thawbox_store::Blobs;

use tokio::time::timeout;

use crate::{AfterSave, Error, Monitor, Snapshot, spawn_blocking};

/// How long the agent may take over an operation that is quick unless the guest is wedged.
const AGENT_TIMEOUT: Duration = Duration::from_secs(120);

/// What sets one clone apart from the others.
#[derive(Clone, Debug, Default)]
pub struct InstanceConfig {
    /// The guest's hostname.
    pub hostname: String,
    /// Whether commands may gain privileges.
    pub sudo: bool,
    /// The host's folders that its monitor serves.
    pub volumes: Vec<VolumeSpec>,
    /// Where they appear in the guest.
    pub mounts: Vec<Mount>,
    /// The S3 prefixes that it mounts.
    pub s3_mounts: Vec<S3Mount>,
    /// Who owns their files in the guest. The default is the agent's default user.
    pub owner: Option<String>,
    /// Its limits, and what it does not share with other clones.
    pub isolation: Isolation,
}

/// A running guest. Dropping it stops the guest.
pub struct Vm {
    /// Its monitor.
    pub monitor: Monitor,
    /// How its memory arrives, if it was restored.
    pub backend: Option<MemoryBackend>,
    /// The layers that its jail needs and lacks, in the monitor's words.
    pub missing_jail_features: Missing,
    guest_init: GuestInit,
    /// What the next save is a child of.
    parent: Arc<Mutex<Snapshot>>,
}

impl Vm {
    pub(crate) fn new(
        monitor: Monitor,
        answer: Answer,
        parent: Snapshot,
        instance: &InstanceConfig,
    ) -> Result<Self, Error> {
        let Answer::Started { backend, missing } = answer else { return Err(Error::Protocol("monitor")) };
        let mut id = [0; 8];
        let mut entropy = [0; 32];
        for bytes in [&mut id[..], &mut entropy] {
            getrandom(bytes, GetRandomFlags::empty()).map_err(Error::system("get random numbers"))?;
        }
        let InstanceConfig { hostname, sudo, volumes: _, mounts, s3_mounts, owner, isolation: _ } =
            instance.clone();
        let guest_init = GuestInit {
            id: u64::from_ne_bytes(id),
            time: Duration::ZERO,
            entropy,
            hostname,
            sudo,
            mounts,
            s3_mounts,
            owner,
        };
        Ok(Self {
            monitor,
            backend,
            missing_jail_features: missing,
            guest_init,
            parent: Arc::new(parent.into()),
        })
    }

    /// Gives the guest other S3 prefixes, from its next request on.
    pub fn set_s3_mounts(&mut self, s3_mounts: Vec<S3Mount>) {
        if s3_mounts != self.guest_init.s3_mounts {
            self.guest_init.id = self.guest_init.id.wrapping_add(1);
            self.guest_init.s3_mounts = s3_mounts;
        }
    }

    /// Asks the agent for `op`. The first request also sets the guest's clock, entropy, hostname and mounts.
    pub async fn request(&self, op: Op) -> Result<Channel, Error> {
        let time = SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default();
        let request = Request {
            version: agent::VERSION,
            init: Some(GuestInit { time, ..self.guest_init.clone() }),
            op,
        };
        let mut channel = self.monitor.connect(agent::PORT).await?;
        self.monitor.with_stop_reason(send(&mut channel, &request).await).await?;
        Ok(channel)
    }

    /// Asks the agent for an operation that has one reply.
    pub async fn ask(&self, op: Op) -> Result<Reply, Error> {
        self.ask_within(op, AGENT_TIMEOUT).await
    }

    /// As [`Self::ask`], for an operation that can be slow.
    pub async fn ask_within(&self, op: Op, limit: Duration) -> Result<Reply, Error> {
        let exchange = async { self.reply(&mut self.request(op).await?).await };
        let cause = |_| self.monitor.holds.cause().unwrap_or(Error::Unresponsive(limit));
        timeout(limit, exchange).await.map_err(cause)?
    }

    pub(crate) async fn reply(&self, channel: &mut Channel) -> Result<Reply, Error> {
        match self.monitor.with_stop_reason(receive(channel).await).await? {
            Reply::Failed(failure) => Err(Error::Refused(printable(&failure.message))),
            reply => Ok(reply),
        }
    }

    /// The pages that a guest has touched since it was restored for recording, as the set for `program`.
    pub async fn working_set(&self, program: &str) -> Result<WorkingSet, Error> {
        match self.monitor.ask(Command::WorkingSet).await? {
            Answer::WorkingSet { read, written, image } => Ok(WorkingSet {
                workload: Workload { program: program.into(), with_mounts: false },
                read: read.into(),
                written: written.into(),
                image: image.into(),
            }),
            _ => Err(Error::Protocol("monitor")),
        }
    }

    /// Fetches the memory that has not arrived, which a save needs. The guest runs meanwhile.
    pub async fn fetch_remote_layers(&self) -> Result<(), Error> {
        let layers = lock(&self.parent).partial_layers();
        for layer in layers {
            spawn_blocking(move || layer.fetch_all()).await?;
        }
        Ok(())
    }

    /// Verifies the files that the next save builds on, and puts them in `blobs`. The guest runs meanwhile.
    pub async fn adopt_parent(&self, blobs: &Blobs) -> Result<(), Error> {
        let parent = lock(&self.parent).clone();
        let blobs = blobs.clone();
        spawn_blocking(move || crate::save::adopt_parent(&parent, &blobs)).await
    }

    /// Stores what has changed since the last save in `blobs`, which also gets whatever else the snapshot
    /// needs. If it fails or is cancelled, the next save still has all the changes.
    pub async fn save(&self, blobs: &Blobs, after: AfterSave) -> Result<Snapshot, Error> {
        crate::save::save(&self.monitor, Arc::clone(&self.parent), blobs.clone(), after).await
    }
}
