//! A running guest, and the way to its agent.

use std::time::{Duration, SystemTime};

use rustix::rand::{GetRandomFlags, getrandom};
use thawbox_protocol::agent::{self, Mount, Op, Prefix, Reply, Request, Wake};
use thawbox_protocol::jail::{Isolation, Missing};
use thawbox_protocol::link::Channel;
use thawbox_protocol::message::asynchronous::{receive, send};
use thawbox_protocol::monitor::{Answer, Command, MemoryBackend, Share};
use thawbox_protocol::text::printable;
use thawbox_snapshot::WorkingSet;
use thawbox_store::Blobs;
use tokio::sync::Mutex;
use tokio::time::timeout;

use crate::{After, Error, Monitor, Snapshot, unblock};

/// How long the agent may take over an operation that is quick unless the guest is wedged.
const AGENT_PATIENCE: Duration = Duration::from_secs(120);

/// What sets one clone apart from the others.
#[derive(Clone, Debug, Default)]
pub struct Identity {
    /// The guest's hostname.
    pub hostname: String,
    /// Whether commands may gain privileges.
    pub sudo: bool,
    /// The host's folders that its monitor serves.
    pub shares: Vec<Share>,
    /// Where they appear in the guest.
    pub mounts: Vec<Mount>,
    /// The S3 prefixes that it mounts.
    pub prefixes: Vec<Prefix>,
    /// Who seems to own their files. The default is the agent's default user.
    pub owner: Option<String>,
    /// What keeps it from the others.
    pub isolation: Isolation,
}

/// A running guest. Dropping it stops the guest.
pub struct Machine {
    /// Its monitor.
    pub monitor: Monitor,
    /// How its memory arrives, if it was restored.
    pub backend: Option<MemoryBackend>,
    /// The layers that its jail needs and lacks, in the monitor's words.
    pub missing: Missing,
    wake: Wake,
    /// What the next save is a child of. It is locked for the length of a save.
    parent: Mutex<Snapshot>,
}

impl Machine {
    pub(crate) fn new(
        (monitor, answer): (Monitor, Answer),
        parent: Snapshot,
        identity: &Identity,
    ) -> Result<Self, Error> {
        let Answer::Started { backend, missing } = answer else { return Err(Error::Nonsense("monitor")) };
        let (mut id, mut entropy) = ([0; 8], [0; 32]);
        for bytes in [&mut id[..], &mut entropy] {
            getrandom(bytes, GetRandomFlags::empty()).map_err(Error::system("get random numbers"))?;
        }
        let Identity { hostname, sudo, shares: _, mounts, prefixes, owner, isolation: _ } = identity.clone();
        let wake = Wake {
            id: u64::from_ne_bytes(id),
            time: Duration::ZERO,
            entropy,
            hostname,
            sudo,
            mounts,
            prefixes,
            owner,
        };
        Ok(Self { monitor, backend, missing, wake, parent: Mutex::new(parent) })
    }

    /// Gives the guest other S3 prefixes, from its next request on.
    pub fn set_prefixes(&mut self, prefixes: Vec<Prefix>) {
        if prefixes != self.wake.prefixes {
            (self.wake.id, self.wake.prefixes) = (self.wake.id.wrapping_add(1), prefixes);
        }
    }

    /// Asks the agent for `op`. The guest is woken first, if it has not been.
    pub async fn request(&self, op: Op) -> Result<Channel, Error> {
        let time = SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default();
        let request = Request { version: agent::VERSION, wake: Some(Wake { time, ..self.wake.clone() }), op };
        let mut channel = self.monitor.connect(agent::PORT).await?;
        self.monitor.explain(send(&mut channel, &request).await).await?;
        Ok(channel)
    }

    /// Asks the agent for an operation that has one reply.
    pub async fn ask(&self, op: Op) -> Result<Reply, Error> {
        self.ask_within(op, AGENT_PATIENCE).await
    }

    /// As [`Self::ask`], for an operation that can be slow.
    pub async fn ask_within(&self, op: Op, patience: Duration) -> Result<Reply, Error> {
        let exchange = async { self.reply(&mut self.request(op).await?).await };
        timeout(patience, exchange).await.map_err(|_| Error::Unresponsive(patience))?
    }

    pub(crate) async fn reply(&self, channel: &mut Channel) -> Result<Reply, Error> {
        match self.monitor.explain(receive(channel).await).await? {
            Reply::Failed(failure) => Err(Error::Refused(printable(&failure.message))),
            reply => Ok(reply),
        }
    }

    /// The pages that a guest has touched since it was restored for recording, as the set for `program`.
    pub async fn working_set(&self, program: &str) -> Result<WorkingSet, Error> {
        match self.monitor.ask_paused(Command::WorkingSet).await? {
            Answer::WorkingSet { read, written, image } => Ok(WorkingSet {
                program: program.into(),
                read: read.into(),
                written: written.into(),
                image: image.into(),
            }),
            _ => Err(Error::Nonsense("monitor")),
        }
    }

    /// Fetches the memory that has not arrived, which a save needs. The guest runs meanwhile.
    pub async fn fetch_rest(&self) -> Result<(), Error> {
        for layer in self.parent.lock().await.partials() {
            unblock(move || layer.fetch_all()).await?;
        }
        Ok(())
    }

    /// Stores what has changed since the last save in `blobs`, which also gets whatever else the snapshot
    /// needs. It must not be cancelled. If it fails, the next save still has all the changes.
    pub async fn save(&self, blobs: &Blobs, after: After) -> Result<Snapshot, Error> {
        let mut parent = self.parent.lock().await;
        *parent = crate::save::save(&self.monitor, &parent, blobs, after).await?;
        Ok(parent.clone())
    }
}
