//! One monitor process, and the link to it.

use std::io;
use std::os::unix::process::ExitStatusExt;
use std::process::ExitStatus;
use std::sync::Arc;
use std::time::Duration;

use thawbox_protocol::agent::READY_PORT;
use thawbox_protocol::link::{Channel, Link, Side};
use thawbox_protocol::message::asynchronous::{receive, send};
use thawbox_protocol::monitor::{
    ACTIVITY_PORT, Answer, CONSOLE_PORT, CONTROL_PORT, Command, Counters, FAILURE_PORT, Failure, FailureKind,
    Job, SUPPLY_PORT, Usage, VERSION,
};
use thawbox_protocol::text::printable;
use thawbox_snapshot::Partial;
use tokio::io::AsyncWriteExt;
use tokio::net::UnixStream;
use tokio::process::Child;
use tokio::sync::{Mutex, OwnedMutexGuard, mpsc, watch};
use tokio::time::timeout;

use crate::supply::supply;
use crate::{Console, Error, Platform, Reports};

/// How long a monitor whose stream has ended gets to exit, and how long news of that is waited for.
const EXIT_PATIENCE: Duration = Duration::from_secs(5);
/// How many of the guest's connections may wait to be accepted.
const BACKLOG: usize = 1024;

/// A connection that the guest has opened, and the port that it is to.
type Caller = (u32, Channel);

/// A monitor process. Dropping this ends it.
pub struct Monitor {
    link: Link,
    control: Arc<Mutex<Channel>>,
    /// What the guest does on its shares.
    pub reports: Reports,
    console: Console,
    news: watch::Receiver<News>,
    callers: Mutex<mpsc::Receiver<Caller>>,
}

#[derive(Default)]
struct News {
    /// The guest's agent has called.
    booted: bool,
    /// The guest has written to its console.
    has_spoken: bool,
    /// The process is gone, for this reason.
    end: Option<Failure>,
}

impl Monitor {
    /// Starts a monitor with `job`, and returns it with its first answer.
    pub async fn start(platform: &Platform, job: &Job, console: &Console) -> Result<(Self, Answer), Error> {
        Self::start_supplied(platform, job, console, Vec::new()).await
    }

    /// As [`Self::start`], for a job that has these `layers` supplied.
    pub(crate) async fn start_supplied(
        platform: &Platform,
        job: &Job,
        console: &Console,
        layers: Vec<Arc<Partial>>,
    ) -> Result<(Self, Answer), Error> {
        let (stream, child) = platform.spawn().await?;
        let link = Link::asynchronous(Side::Parent);
        let open = |port| link.open(port).map_err(Error::system("reach the monitor"));
        let (control, reports) = (open(CONTROL_PORT)?, Reports::new(open(ACTIVITY_PORT)?));
        let (publish, news) = watch::channel(News::default());
        let console = console.successor();
        let (admit, callers) = mpsc::channel(BACKLOG);
        tokio::spawn(attend(link.clone(), stream, child, console.clone(), publish, admit, layers));
        let (control, callers) = (Arc::new(Mutex::new(control)), Mutex::new(callers));
        let monitor = Self { link, control, reports, console, news, callers };

        let mut control = monitor.control().await;
        let exchange = async {
            send(&mut *control, &VERSION).await?;
            send(&mut *control, job).await?;
            receive(&mut *control).await
        };
        let answer = monitor.explain(exchange.await).await?;
        Ok((monitor, answer))
    }

    /// Runs a job that starts no guest, and returns its answer.
    pub async fn errand(platform: &Platform, job: &Job) -> Result<Answer, Error> {
        Ok(Self::start(platform, job, &Console::default()).await?.1)
    }

    /// Connects to a vsock port in the guest.
    pub async fn connect(&self, port: u32) -> Result<Channel, Error> {
        self.explain(self.link.open(port)).await
    }

    /// The next connection that the guest has opened, and its port. There is none once the monitor has gone.
    pub async fn accept(&self) -> Option<(u32, Channel)> {
        self.callers.lock().await.recv().await
    }

    /// Waits for a freshly booted guest's agent.
    pub(crate) async fn wait_for_boot(&self, patience: Duration) -> Result<(), Error> {
        self.wait_for(|news| news.booted, patience).await
    }

    /// Waits for the guest's first line on its console.
    pub async fn wait_for_console(&self, patience: Duration) -> Result<(), Error> {
        self.wait_for(|news| news.has_spoken, patience).await
    }

    async fn wait_for(&self, event: fn(&News) -> bool, patience: Duration) -> Result<(), Error> {
        let mut news = self.news.clone();
        match timeout(patience, async { news.wait_for(event).await.is_ok() }).await {
            Ok(true) => Ok(()),
            Ok(false) => Err(self.stopped().await),
            Err(_) => Err(Error::BootTimeout { waited: patience, console: self.console.epilogue() }),
        }
    }

    /// What the guest has cost so far. It is paused for a moment.
    pub async fn counters(&self) -> Result<Counters, Error> {
        match self.ask_paused(Command::Counters).await? {
            Answer::Counters(counters) => Ok(counters),
            _ => Err(Error::Nonsense("monitor")),
        }
    }

    /// What it has taken of the host. It must not be cancelled.
    pub async fn usage(&self) -> Result<Usage, Error> {
        self.measure(Command::Usage).await
    }

    /// Stops the guest ahead of its end, and returns its final usage. By then, all its activity has arrived.
    pub async fn halt(&self) -> Result<Usage, Error> {
        self.measure(Command::Halt).await
    }

    async fn measure(&self, command: Command) -> Result<Usage, Error> {
        match self.ask(&[command]).await? {
            Answer::Usage(usage) => Ok(usage),
            _ => Err(Error::Nonsense("monitor")),
        }
    }

    pub(crate) async fn ask_paused(&self, question: Command) -> Result<Answer, Error> {
        self.ask(&[Command::Pause, question, Command::Resume]).await
    }

    /// Sends `commands`, of which one has an answer.
    async fn ask(&self, commands: &[Command]) -> Result<Answer, Error> {
        let mut control = self.control().await;
        let exchange = async {
            for command in commands {
                send(&mut *control, command).await?;
            }
            receive(&mut *control).await
        };
        self.explain(exchange.await).await
    }

    /// Lets a guest that stayed paused after a save run again.
    pub async fn resume(&self) -> Result<(), Error> {
        self.order(&[Command::Resume]).await
    }

    /// Sends commands that have no answer.
    pub(crate) async fn order(&self, commands: &[Command]) -> Result<(), Error> {
        let mut control = self.control().await;
        for command in commands {
            self.explain(send(&mut *control, command).await).await?;
        }
        Ok(())
    }

    /// The sole use of the control channel.
    pub(crate) async fn control(&self) -> OwnedMutexGuard<Channel> {
        Arc::clone(&self.control).lock_owned().await
    }

    /// Tells the monitor to exit, and does not wait for that.
    pub fn kill(&self) {
        self.link.close();
    }

    /// Whether the monitor has yet to be seen to go.
    pub fn is_running(&self) -> bool {
        self.news.borrow().end.is_none()
    }

    /// Waits until the monitor is gone, and says why it is.
    pub async fn stopped(&self) -> Error {
        let mut news = self.news.clone();
        let end = news.wait_for(|news| news.end.is_some()).await.ok().and_then(|news| news.end.clone());
        let Failure { kind, message } = end.unwrap_or_else(|| vanished(None));
        Error::Stopped { kind, message }
    }

    /// Replaces a broken connection's error with the reason why the monitor stopped, if it has.
    pub(crate) async fn explain<T>(&self, result: io::Result<T>) -> Result<T, Error> {
        let cause = match result {
            Ok(value) => return Ok(value),
            Err(cause) => cause,
        };
        Err(timeout(2 * EXIT_PATIENCE, self.stopped())
            .await
            .unwrap_or(Error::System("talk to the VM", cause)))
    }
}

impl Drop for Monitor {
    fn drop(&mut self) {
        self.kill();
    }
}

/// Carries the link until it ends, and sees the process out.
async fn attend(
    link: Link,
    mut stream: UnixStream,
    child: Option<Child>,
    console: Console,
    news: watch::Sender<News>,
    callers: mpsc::Sender<Caller>,
    layers: Vec<Arc<Partial>>,
) {
    let (reader, writer) = stream.split();
    // Once the link has ended, its last output is not waited for: a monitor could stay alive by not reading it.
    let carry = async {
        let _ = link.drive(reader, writer).await;
        std::future::pending().await
    };
    let failure = tokio::select! {
        failure = accept(&link, &console, &news, callers, layers) => failure,
        never = carry => never,
    };
    let _ = stream.shutdown().await;
    let status = match child {
        Some(child) => reap(child).await,
        None => {
            let _ = timeout(EXIT_PATIENCE, tokio::io::copy(&mut stream, &mut tokio::io::sink())).await;
            None
        }
    };
    let end = failure.map_or_else(
        || vanished(status),
        |Failure { kind, message }| {
            let epilogue = if kind == FailureKind::GuestStopped { console.epilogue() } else { String::new() };
            Failure { kind, message: printable(&message) + &epilogue }
        },
    );
    news.send_modify(|news| news.end = Some(end));
}

/// Takes the channels that the monitor and the guest open.
async fn accept(
    link: &Link,
    console: &Console,
    news: &watch::Sender<News>,
    callers: mpsc::Sender<Caller>,
    mut layers: Vec<Arc<Partial>>,
) -> Option<Failure> {
    let (mut recording, mut failure) = (None, None);
    while let Some((port, mut channel)) = link.accept().await {
        match port {
            CONSOLE_PORT if recording.is_none() => {
                recording = Some(tokio::spawn(console.clone().record(channel)));
                news.send_modify(|news| news.has_spoken = true);
            }
            FAILURE_PORT if failure.is_none() => {
                failure = receive(&mut channel).await.ok();
                link.close();
            }
            SUPPLY_PORT if !layers.is_empty() => supply(channel, std::mem::take(&mut layers)),
            READY_PORT => news.send_modify(|news| news.booted = true),
            _ => drop(callers.try_send((port, channel))),
        }
    }
    if let Some(recording) = recording {
        let _ = timeout(EXIT_PATIENCE, recording).await;
    }
    failure
}

async fn reap(mut child: Child) -> Option<ExitStatus> {
    if timeout(EXIT_PATIENCE, child.wait()).await.is_err() {
        let _ = child.start_kill();
    }
    child.wait().await.ok()
}

fn vanished(status: Option<ExitStatus>) -> Failure {
    let message = match status {
        Some(status) if status.signal() == Some(rustix::process::Signal::SYS.as_raw()) => {
            let message = "the monitor made a system call that its jail forbids; the kernel's log names it";
            return Failure { kind: FailureKind::Other, message: message.into() };
        }
        Some(status) => format!("the monitor ended unexpectedly ({status})"),
        None => "the monitor, or the emulated host that ran it, ended unexpectedly".to_owned(),
    };
    Failure { kind: FailureKind::Vanished, message }
}

#[cfg(test)]
mod tests {
    use thawbox_protocol::link::WINDOW;

    use super::*;

    #[tokio::test]
    async fn a_monitor_that_has_stopped_reading_is_still_seen_out() {
        let ((ours, mut theirs), link) = (UnixStream::pair().unwrap(), Link::asynchronous(Side::Parent));
        rustix::net::sockopt::set_socket_send_buffer_size(&ours, 1).unwrap();
        let child = tokio::process::Command::new("true").spawn().unwrap();
        link.open(CONTROL_PORT).unwrap().write_all(&[0; WINDOW]).await.unwrap();
        link.close();
        let ((publish, news), (admit, _callers)) = (watch::channel(News::default()), mpsc::channel(1));
        let attending = attend(link, ours, Some(child), Console::default(), publish, admit, Vec::new());
        timeout(6 * EXIT_PATIENCE, attending).await.expect("it waits for the monitor to read");
        assert!(news.borrow().end.is_some());
        assert!(tokio::io::copy(&mut theirs, &mut tokio::io::sink()).await.unwrap() < WINDOW as u64);
    }
}
