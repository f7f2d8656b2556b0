//! One monitor process, and the mux to it.

use std::io;

use std::time::Duration;

use thawbox_chain::Chain;
use thawbox_protocol::message::asynchronous::{receive, send};
use thawbox_protocol::monitor::{
    ACTIVITY_PORT, Answer, CONTROL_PORT, Command, Counters, Failure, Job, Usage, VERSION,
};
use thawbox_protocol::mux::{Channel, Mux, Side};
use tokio::sync::{Mutex, mpsc, watch};
use tokio::time::timeout;
use tracing::Instrument;

use crate::control::Control;
use crate::driver::{EXIT_TIMEOUT, EventSinks, GuestConnection, MonitorStatus, drive_monitor, vanished};
use crate::page_server::PageClient;
use crate::{Console, Error, Holds, MonitorLauncher, VolumeEvents};

/// How many of the guest's connections may wait to be accepted.
const BACKLOG: usize = 1024;
/// How long a monitor gets for its job, up to the guest's first instruction.
const START_TIMEOUT: Duration = Duration::from_secs(300);
/// The same for a restore, which may have to download and verify all of a guest's memory.
const RESTORE_TIMEOUT: Duration = Duration::from_secs(3600);

/// A monitor process. Dropping this ends it.
///
/// Every request is cancel-safe, and fails with [`Error::MonitorUnresponsive`] if the monitor stalls.
pub struct Monitor {
    pub(crate) mux: Mux,
    pub(crate) control: Control,
    /// What the guest does on its volumes.
    pub volume_events: VolumeEvents,
    /// Whether the guest is waiting for the host.
    pub holds: Holds,
    console: Console,
    status: watch::Receiver<MonitorStatus>,
    connections: Mutex<mpsc::Receiver<GuestConnection>>,
}

impl Monitor {
    /// Starts a monitor with `job`, and returns it with its first answer.
    pub async fn start(
        launcher: &MonitorLauncher,
        job: &Job,
        console: &Console,
    ) -> Result<(Self, Answer), Error> {
        Self::start_with(launcher, job, console, None, None).await
    }

    /// As [`Self::start`], for a job that asks for `pages`, or for the blocks of a `lazy_disk`.
    pub(crate) async fn start_with(
        launcher: &MonitorLauncher,
        job: &Job,
        console: &Console,
        pages: Option<PageClient>,
        lazy_disk: Option<Chain>,
    ) -> Result<(Self, Answer), Error> {
        let (stream, child) = launcher.spawn(job).await?;
        let mux = Mux::asynchronous(Side::Parent);
        let open = |port| mux.open(port).map_err(Error::system("reach the monitor"));
        let mut channel = open(CONTROL_PORT)?;
        let volume_events = VolumeEvents::new(open(ACTIVITY_PORT)?);
        let (status_sender, status) = watch::channel(MonitorStatus::default());
        let (connection_sender, connections) = mpsc::channel(BACKLOG);
        let console = console.for_another_guest();
        let mut holds = Holds::default();
        if let Some(PageClient::Guest(server) | PageClient::Filler(server)) = &pages {
            holds.memory = server.hold.clone();
        }
        let sinks = EventSinks {
            console: console.clone(),
            status: status_sender,
            connections: connection_sender,
            holds: holds.clone(),
            lazy_disk,
        };
        let driving = drive_monitor(mux.clone(), stream, child, sinks, pages, launcher.fence.clone());
        tokio::spawn(driving.in_current_span());
        let control = Control::new(channel.clone(), holds.clone());
        let monitor =
            Self { mux, control, volume_events, holds, console, status, connections: connections.into() };

        let exchange = async {
            send(&mut channel, &VERSION).await?;
            send(&mut channel, job).await?;
            receive(&mut channel).await
        };
        let limit = if matches!(job, Job::Restore(_)) { RESTORE_TIMEOUT } else { START_TIMEOUT };
        // Until there is a guest, there is nothing to lose by giving up.
        let answer = tokio::select! {
            answer = timeout(limit, exchange) => answer.map_err(|_| Error::MonitorUnresponsive(limit))?,
            cause = monitor.holds.memory.begun() => return Err(Error::Held(cause)),
        };
        let answer = monitor.with_stop_reason(answer).await?;
        Ok((monitor, answer))
    }

    /// Runs a job that starts no guest, and returns its answer.
    pub async fn run_oneshot(launcher: &MonitorLauncher, job: &Job) -> Result<Answer, Error> {
        Ok(Self::start(launcher, job, &Console::default()).await?.1)
    }

    /// Connects to a vsock port in the guest.
    pub async fn connect(&self, port: u32) -> Result<Channel, Error> {
        self.with_stop_reason(self.mux.open(port)).await
    }

    /// The next connection that the guest has opened, and its port. There is none once the monitor has gone.
    pub async fn accept(&self) -> Option<(u32, Channel)> {
        self.connections.lock().await.recv().await
    }

    /// Waits for a freshly booted guest's agent.
    pub(crate) async fn wait_for_boot(&self, limit: Duration) -> Result<(), Error> {
        self.wait_for(|status| status.booted, limit).await
    }

    /// Waits for the guest's first line on its console.
    pub async fn wait_for_console(&self, limit: Duration) -> Result<(), Error> {
        self.wait_for(|status| status.has_console_output, limit).await
    }

    async fn wait_for(&self, event: fn(&MonitorStatus) -> bool, limit: Duration) -> Result<(), Error> {
        let mut status = self.status.clone();
        match timeout(limit, async { status.wait_for(event).await.is_ok() }).await {
            Ok(true) => Ok(()),
            Ok(false) => Err(self.stopped().await),
            Err(_) => Err(self
                .holds
                .cause()
                .unwrap_or_else(|| Error::BootTimeout { waited: limit, console: self.console.tail() })),
        }
    }

    /// What the guest has cost so far. It is paused for a moment.
    pub async fn counters(&self) -> Result<Counters, Error> {
        match self.ask(Command::Counters).await? {
            Answer::Counters(counters) => Ok(counters),
            _ => Err(Error::Protocol("monitor")),
        }
    }

    /// Its use of the host's CPU, memory and disk.
    pub async fn usage(&self) -> Result<Usage, Error> {
        self.measure(Command::Usage).await
    }

    /// Pauses the guest until [`Self::resume`], and returns its usage. By then, all its activity has arrived.
    pub async fn halt(&self) -> Result<Usage, Error> {
        self.measure(Command::Halt).await
    }

    async fn measure(&self, command: Command) -> Result<Usage, Error> {
        match self.ask(command).await? {
            Answer::Usage(usage) => Ok(usage),
            _ => Err(Error::Protocol("monitor")),
        }
    }

    /// Sends a command that has an answer.
    pub(crate) async fn ask(&self, command: Command) -> Result<Answer, Error> {
        self.with_stop_reason(self.control.ask(command).await?).await
    }

    /// Lets a guest run again after a pause or [`Self::halt`].
    pub async fn resume(&self) -> Result<(), Error> {
        self.send(vec![Command::Resume]).await
    }

    /// Sends commands that have no answer.
    pub(crate) async fn send(&self, commands: Vec<Command>) -> Result<(), Error> {
        self.with_stop_reason(self.control.send(commands).await?).await
    }

    /// Tells the monitor to exit, and does not wait for that.
    pub fn kill(&self) {
        self.mux.close();
    }

    /// False once the monitor is known to have exited.
    pub fn is_running(&self) -> bool {
        self.status.borrow().end.is_none()
    }

    /// Waits until the monitor is gone, and says why it is.
    pub async fn stopped(&self) -> Error {
        let mut status = self.status.clone();
        let end =
            status.wait_for(|status| status.end.is_some()).await.ok().and_then(|status| status.end.clone());
        let Failure { kind, message } = end.unwrap_or_else(|| vanished(None));
        Error::Stopped { kind, message }
    }

    /// Replaces a broken connection's error with the reason why the monitor stopped, if it has.
    pub(crate) async fn with_stop_reason<T>(&self, result: io::Result<T>) -> Result<T, Error> {
        let cause = match result {
            Ok(value) => return Ok(value),
            Err(cause) => cause,
        };
        Err(timeout(2 * EXIT_TIMEOUT, self.stopped()).await.unwrap_or(Error::System("talk to the VM", cause)))
    }
}

impl Drop for Monitor {
    fn drop(&mut self) {
        self.kill();
    }
}
