//! A running guest, and requests to its agent.

use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, Mutex};
use std::time::{Duration, SystemTime};

use rustix::rand::{GetRandomFlags, getrandom};
use thawbox_guest_protocol::agent::{self, GuestInit, Mount, Op, Reply, Request, S3Mount};
use thawbox_protocol::lock;
use thawbox_protocol::message::asynchronous::{receive, send};
use thawbox_protocol::monitor::jail::{Isolation, Missing};
use thawbox_protocol::monitor::{Answer, Command, MemoryBackend, PageSets, VolumeSpec};
use thawbox_protocol::mux::Channel;
use thawbox_protocol::text::printable;
use thawbox_snapshot::{WorkingSet, Workload};
use thawbox_store::Blobs;
use tokio::sync::oneshot;
use tokio::time::timeout;

use crate::save::Save;
use crate::working_sets::Lesson;
use crate::{Error, Monitor, SaveKind, Snapshot, spawn_blocking};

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
    /// It shares pages and working sets only with clones that have the same.
    pub tenant: Option<String>,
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
    /// Whether its monitor could be killed for the memory that a save takes.
    has_memory_limit: bool,
    /// The working sets that wait for what it touches.
    lesson: tokio::sync::Mutex<Option<Lesson>>,
    bytes_copied: Arc<AtomicU64>,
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
        let InstanceConfig { hostname, sudo, volumes: _, mounts, s3_mounts, owner, isolation, tenant: _ } =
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
            has_memory_limit: isolation.memory.is_some(),
            lesson: None.into(),
            bytes_copied: Arc::default(),
        })
    }

    pub(crate) fn restored(self, lesson: Option<Lesson>, bytes_copied: Arc<AtomicU64>) -> Self {
        Self { lesson: lesson.into(), bytes_copied, ..self }
    }

    /// The bytes that its start has copied ahead, that its monitor and fillers have been sent, and that it has saved.
    pub fn bytes_copied(&self) -> u64 {
        self.bytes_copied.load(Ordering::Relaxed)
    }

    /// Adds what the guest has touched so far to the working sets that are being learned from it, once.
    pub async fn learn(&self) -> Result<(), Error> {
        // A second caller waits, so that it does not end the VM meanwhile.
        let mut pending = self.lesson.lock().await;
        let Some(lesson) = pending.take() else { return Ok(()) };
        let touched = self.working_set("").await?;
        let bytes = lock(&self.parent).manifest.size.memory;
        Ok(spawn_blocking(move || lesson.learn(&touched, bytes)).await?)
    }

    /// Gives the guest other S3 prefixes, from its next request on.
    pub fn set_s3_mounts(&mut self, s3_mounts: Vec<S3Mount>) {
        if s3_mounts != self.guest_init.s3_mounts {
            self.initialise_again();
            self.guest_init.s3_mounts = s3_mounts;
        }
    }

    /// Has the next request set the guest's clock, hostname and mounts again.
    pub(crate) fn initialise_again(&mut self) {
        self.guest_init.id = self.guest_init.id.wrapping_add(1);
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

    /// The pages that a guest has touched since it was restored, as the set for `program`.
    pub async fn working_set(&self, program: &str) -> Result<WorkingSet, Error> {
        match self.monitor.ask(Command::WorkingSet).await? {
            Answer::WorkingSet(PageSets { read, written, image }) => Ok(WorkingSet {
                workload: Workload { program: program.into(), with_mounts: false },
                read: read.into(),
                written: written.into(),
                image: image.into(),
            }),
            _ => Err(Error::Protocol("monitor")),
        }
    }

    /// Fetches the memory that has not arrived, unless its store keeps it for later saves. The guest runs meanwhile.
    pub async fn fetch_remote_layers(&self) -> Result<(), Error> {
        let layers = lock(&self.parent).partial_layers();
        for layer in layers.into_iter().filter(|layer| !layer.is_kept()) {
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
    pub async fn save(&self, blobs: &Blobs, kind: SaveKind) -> Result<Snapshot, Error> {
        self.save_and_tell(blobs, kind, oneshot::channel().0).await
    }

    /// As [`Self::save`], and drops `captured` as soon as nothing that the guest does can change the save.
    pub async fn save_and_tell(
        &self,
        blobs: &Blobs,
        kind: SaveKind,
        captured: oneshot::Sender<()>,
    ) -> Result<Snapshot, Error> {
        let save = Save {
            blobs: blobs.clone(),
            kind,
            has_memory_limit: self.has_memory_limit,
            captured: Some(captured),
            bytes_copied: Arc::clone(&self.bytes_copied),
        };
        save.run(&self.monitor, Arc::clone(&self.parent)).await
    }
}
