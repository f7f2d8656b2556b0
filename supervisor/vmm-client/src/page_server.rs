//! Sends a monitor the verified pages of its guest's memory, and has a filler put the shared ones in shared memory.

use std::collections::VecDeque;
use std::io;
use std::pin::Pin;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::Duration;

use thawbox_chain::BlockSource;
use thawbox_protocol::message::asynchronous::{receive, send};
use thawbox_protocol::monitor::{BlockPart, Command, Failure, FailureKind, Job, PageRequest, PageResponse};
use thawbox_protocol::mux::Channel;
use thawbox_snapshot::Error;
use tokio::io::AsyncWriteExt;
use tokio::time::sleep;
use tracing::{debug, warn};

use crate::{Console, Hold, Monitor, MonitorLauncher, Snapshot, join, spawn_blocking};

/// How soon a download that has failed is tried again.
pub(crate) const RETRY: Duration = Duration::from_secs(1);
/// How many blocks are read and verified at once, each on a thread.
const READ_AHEAD: usize = 4;
/// How many blocks a filler is given at once, so that it answers in good time.
const FILL_BATCH: usize = 32;
/// How long a filler is kept after its last block.
const FILLER_IDLE: Duration = Duration::from_secs(2);

/// Work that starts a monitor. It is boxed because the task that drives that monitor can do such work in turn.
type Task = Pin<Box<dyn Future<Output = ()> + Send>>;

/// Serves the memory of one guest.
pub(crate) struct PageServer {
    pub source: BlockSource,
    pub snapshot: Snapshot,
    pub launcher: MonitorLauncher,
    /// It lasts while a page cannot be downloaded.
    pub hold: Hold,
    /// The guest's count, to which each page that is sent adds.
    pub bytes_copied: Arc<AtomicU64>,
}

/// Who asks for pages.
#[derive(Clone)]
pub(crate) enum PageClient {
    Guest(Arc<PageServer>),
    Filler(Arc<PageServer>),
}

impl PageClient {
    /// Serves `channel` until the monitor has gone.
    pub fn serve(self, channel: Channel) -> Task {
        Box::pin(async move {
            let Err(error) = self.answer_all(channel).await;
            debug!(%error, "stopped serving memory");
        })
    }

    async fn answer_all(&self, mut channel: Channel) -> io::Result<std::convert::Infallible> {
        let mut filler = None;
        loop {
            let request = tokio::select! {
                request = receive(&mut channel) => request?,
                never = async {
                    if filler.is_some() {
                        sleep(FILLER_IDLE).await;
                        filler = None;
                    }
                    std::future::pending().await
                } => never,
            };
            let (Self::Guest(server) | Self::Filler(server)) = self;
            let count = match &request {
                PageRequest::Send(parts) => parts.len(),
                PageRequest::Share(blocks) => blocks.len(),
            };
            if count > server.source.plan().blocks.len() {
                return Err(io::ErrorKind::InvalidData.into());
            }
            match (self, request) {
                (_, PageRequest::Send(parts)) => {
                    server.send_parts(parts, &mut channel).await?;
                }
                (Self::Guest(_), PageRequest::Share(blocks)) => {
                    // The monitor then asks for the pages themselves, and hears of any damage.
                    if let Err(error) = server.share(&blocks, &mut filler).await {
                        warn!(%error, "cannot share pages of memory, so the guest gets copies of its own");
                        filler = None;
                    }
                    send(&mut channel, &()).await?;
                }
                (Self::Filler(_), PageRequest::Share(_)) => return Err(io::ErrorKind::InvalidData.into()),
            }
        }
    }
}

impl PageServer {
    async fn share(
        self: &Arc<Self>,
        blocks: &[u64],
        filler: &mut Option<Monitor>,
    ) -> Result<(), crate::Error> {
        for batch in blocks.chunks(FILL_BATCH) {
            self.prefetch(batch.iter().map(|block| (*block, BlockPart::Base)).collect()).await;
            let filler = match filler {
                Some(filler) => filler,
                None => {
                    let job = Job::Fill(self.source.plan().clone());
                    let client = Some(PageClient::Filler(Arc::clone(self)));
                    filler.insert(
                        Monitor::start_with(&self.launcher, &job, &Console::default(), client, None).await?.0,
                    )
                }
            };
            filler.ask(Command::Fill(batch.into())).await?;
        }
        Ok(())
    }

    async fn send_parts(
        self: &Arc<Self>,
        parts: Vec<(u64, BlockPart)>,
        channel: &mut Channel,
    ) -> io::Result<()> {
        let start_reading = |(block, part)| {
            let server = Arc::clone(self);
            ((block, part), tokio::task::spawn_blocking(move || server.source.read(block, part)))
        };
        self.prefetch(parts.clone()).await;
        let mut parts = parts.into_iter();
        let mut reads = VecDeque::new();
        loop {
            reads.extend(parts.by_ref().take(READ_AHEAD - reads.len()).map(start_reading));
            let Some((part, read)) = reads.pop_front() else { return Ok(()) };
            let mut outcome = join(read).await;
            while self.waits_for_download(&outcome).await {
                outcome = join(start_reading(part).1).await;
            }
            match outcome {
                Ok((changes, content)) => {
                    self.bytes_copied.fetch_add(content.len() as u64, Ordering::Relaxed);
                    send(channel, &PageResponse::Ok(changes)).await?;
                    channel.write_all(&content).await?;
                }
                Err(error) => {
                    let kind =
                        if error.is_bad_snapshot() { FailureKind::BadSnapshot } else { FailureKind::Other };
                    return send(channel, &PageResponse::Err(Failure { kind, message: error.to_string() }))
                        .await;
                }
            }
        }
    }

    /// Any error but a failed download is left for the read to meet.
    async fn prefetch(self: &Arc<Self>, parts: Vec<(u64, BlockPart)>) {
        if self.snapshot.partial_layers().is_empty() {
            return;
        }
        loop {
            let server = Arc::clone(self);
            let parts = parts.clone();
            if !self.waits_for_download(&spawn_blocking(move || server.source.prefetch(&parts)).await).await {
                return;
            }
        }
    }

    /// Holds the guest for a moment if `outcome` is a failed download, and says whether it is. An error would end
    /// the guest, and with it all that it has done since its start.
    async fn waits_for_download<T>(&self, outcome: &Result<T, Error>) -> bool {
        let Err(error @ Error::Transfer { .. }) = outcome else {
            self.hold.end();
            return false;
        };
        self.hold.begin(format!("the sandbox needs more of its memory from the store: {error}"));
        sleep(RETRY).await;
        true
    }

    /// For when the guest has ended. The last of a sandbox's forks frees what only they have shared.
    pub fn finish(self: Arc<Self>, end: &Failure) -> Task {
        if end.kind == FailureKind::BadSnapshot {
            self.snapshot.break_seals();
        }
        Box::pin(async move {
            let prefixes = self.source.copies_above(self.snapshot.origin.memory);
            // A host that has vanished has taken its copies along, and is not started again for this.
            if prefixes.is_empty() || !self.launcher.host.is_running() {
                return;
            }
            let job = Job::Evict { prefixes, spares_used: true };
            if let Err(error) = Monitor::run_oneshot(&self.launcher, &job).await {
                warn!(%error, "a fork's pages stay in shared memory until the room is needed");
            }
        })
    }
}
