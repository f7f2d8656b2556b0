//! The way to a guest's agent, which notices when the guest hangs.
//!
//! While anybody waits for the guest, it is pinged. An operation can then take as long as it needs, and still ends in
//! a known time if the guest stops answering. An idle guest is not pinged.

use std::convert::Infallible;
use std::ops::Range;
use std::sync::Mutex;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::{Duration, Instant};

use thawbox_api::Error;
use thawbox_guest_protocol::agent::{Op, Reply};
use thawbox_protocol::lock;
use thawbox_protocol::message::asynchronous::receive;
use thawbox_vmm_client::Vm;
use tokio::sync::{Notify, watch};
use tokio::time::sleep;

/// The silence after which a signal fails, and a pause or a removal goes on without the guest.
pub const SHORT_SILENCE: Duration = Duration::from_secs(20);
/// The silence after which any other request fails. A guest that is short of memory can be slow for a while.
pub const LONG_SILENCE: Duration = Duration::from_secs(90);
const PING_INTERVAL: Duration = Duration::from_secs(5);
/// Silence is counted in steps, so that a time in which this process did not run is not held against the guest.
const TICK: Duration = Duration::from_secs(1);

pub struct Agent {
    pub vm: Vm,
    /// For how long the latest ping has gone unanswered. Whoever waits for the guest holds a receiver.
    silence: watch::Sender<Duration>,
    has_waiter: Notify,
    /// Whether the host has stopped the vCPUs, so that the guest cannot answer.
    pub is_stopped: AtomicBool,
    /// Whether the guest has missed a thaw, which it gets once it answers again.
    owes_thaw: AtomicBool,
    is_frozen: AtomicBool,
    /// From asking for the latest freeze until it was thawed.
    frozen: Mutex<Range<Instant>>,
}

impl Agent {
    pub fn new(vm: Vm) -> Self {
        let now = Instant::now();
        Self {
            vm,
            silence: watch::Sender::default(),
            has_waiter: Notify::new(),
            is_stopped: AtomicBool::new(false),
            owes_thaw: AtomicBool::new(false),
            is_frozen: AtomicBool::new(false),
            frozen: Mutex::new(now..now),
        }
    }

    /// Asks for an operation that is quick and has one reply. It fails after this much `silence`.
    pub async fn ask(&self, op: Op, silence: Duration) -> Result<Reply, Error> {
        self.unless_silent(silence, self.vm.ask(op)).await?.map_err(Error::from)
    }

    /// Stops the guest's commands.
    pub async fn freeze(&self) -> Result<(), Error> {
        self.owes_thaw.store(false, Ordering::SeqCst);
        lock(&self.frozen).start = Instant::now();
        self.is_frozen.store(false, Ordering::SeqCst);
        self.ask(Op::Freeze, SHORT_SILENCE).await?;
        self.is_frozen.store(true, Ordering::SeqCst);
        Ok(())
    }

    /// Whether the latest [`Self::freeze`] has succeeded.
    pub fn is_frozen(&self) -> bool {
        self.is_frozen.load(Ordering::SeqCst)
    }

    /// Lets them run again.
    pub async fn thaw(&self) -> Result<(), Error> {
        let thawed = self.ask(Op::Thaw, SHORT_SILENCE).await;
        self.owes_thaw.store(thawed.is_err(), Ordering::SeqCst);
        lock(&self.frozen).end = Instant::now();
        thawed.map(drop)
    }

    /// How long the commands were last frozen.
    pub fn last_freeze(&self) -> Duration {
        let Range { start, end } = *lock(&self.frozen);
        end.saturating_duration_since(start)
    }

    /// Runs `work`, unless the guest is silent for this long first.
    pub async fn unless_silent<T>(&self, limit: Duration, work: impl Future<Output = T>) -> Result<T, Error> {
        let mut silence = self.silence.subscribe();
        self.has_waiter.notify_one();
        // A guest that was silent before gets a moment to show that it is back.
        let gives_up = async {
            sleep(TICK).await;
            silence.wait_for(|silence| *silence >= limit).await.map_or(limit, |silence| *silence)
        };
        tokio::select! {
            biased;
            done = work => Ok(done),
            silence = gives_up => Err(Error::GuestUnresponsive(silence.as_secs())),
        }
    }

    /// Fails if the guest has been silent for long enough to end a wait.
    pub fn check_responsive(&self) -> Result<(), Error> {
        let silence = *self.silence.borrow();
        if silence >= SHORT_SILENCE { Err(Error::GuestUnresponsive(silence.as_secs())) } else { Ok(()) }
    }

    /// Notes that the agent has sent something.
    pub fn note_reply(&self) {
        self.silence.send_if_modified(|silence| !std::mem::take(silence).is_zero());
    }

    pub async fn ping_while_awaited(&self) -> Infallible {
        loop {
            while self.silence.receiver_count() == 0 {
                self.has_waiter.notified().await;
            }
            sleep(PING_INTERVAL).await;
            if self.silence.receiver_count() > 0 {
                tokio::select! {
                    () = self.ping() => self.note_reply(),
                    never = self.count_silence() => match never {},
                }
            }
        }
    }

    /// A connection that is refused is no silence: a healthy guest may have as many as it can.
    async fn ping(&self) {
        let answer = async { receive::<Reply>(&mut self.vm.request(Op::Ping).await.ok()?).await.ok() };
        if answer.await.is_some()
            && self.owes_thaw.load(Ordering::SeqCst)
            && self.vm.ask(Op::Thaw).await.is_ok()
        {
            self.owes_thaw.store(false, Ordering::SeqCst);
        }
    }

    async fn count_silence(&self) -> Infallible {
        loop {
            sleep(TICK).await;
            if self.is_stopped.load(Ordering::Relaxed) || self.vm.monitor.holds.cause().is_some() {
                self.note_reply();
                continue;
            }
            self.silence.send_modify(|silence| *silence += TICK);
            if *self.silence.borrow() == SHORT_SILENCE {
                tracing::warn!("the guest has not answered for {} s", SHORT_SILENCE.as_secs());
            }
        }
    }
}
