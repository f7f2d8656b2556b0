//! The task that lasts as long as a monitor: it carries the mux, and reports why the process has ended.

use std::io::ErrorKind;
use std::os::unix::process::ExitStatusExt;
use std::process::ExitStatus;
use std::time::Duration;

use rustix::process::{Pid, Signal, kill_process};
use thawbox_chain::Chain;
use thawbox_guest_protocol::agent::READY_PORT;
use thawbox_protocol::message::asynchronous::receive;
use thawbox_protocol::monitor::{
    CONSOLE_PORT, DISK_HOLD_PORT, FAILURE_PORT, Failure, FailureKind, LOG_PORT, PAGE_PORT,
};
use thawbox_protocol::mux::{Channel, Mux};
use thawbox_protocol::text::printable;
use tokio::io::AsyncWriteExt;
use tokio::net::UnixStream;
use tokio::process::Child;
use tokio::sync::{mpsc, oneshot, watch};
use tokio::task::JoinSet;
use tokio::time::timeout;
use tracing::{Instrument, debug, error, warn};

use crate::disk_holds::follow_disk;
use crate::fence::FencedReader;
use crate::log::{self, forward_log};
use crate::page_server::PageClient;
use crate::{Console, Fence, Holds};

/// How long a monitor whose stream has ended gets to exit.
pub(crate) const EXIT_TIMEOUT: Duration = Duration::from_secs(5);
/// How long a killed one gets. The kernel has to free its memory, and cannot end it at all while its I/O hangs.
const KILL_TIMEOUT: Duration = Duration::from_secs(30);
/// How long a monitor that has begun to report a failure gets to finish.
const FAILURE_TIMEOUT: Duration = Duration::from_secs(30);

/// The port that the guest has connected to, and the connection.
pub(crate) type GuestConnection = (u32, Channel);

#[derive(Default)]
pub(crate) struct MonitorStatus {
    /// The guest's agent is ready.
    pub booted: bool,
    /// The guest has written to its console.
    pub has_console_output: bool,
    /// The process is gone, for this reason.
    pub end: Option<Failure>,
}

/// Where to put what a monitor and its guest send unasked.
pub(crate) struct EventSinks {
    pub console: Console,
    pub status: watch::Sender<MonitorStatus>,
    pub connections: mpsc::Sender<GuestConnection>,
    pub holds: Holds,
    /// Where the blocks of its disk come from, if some have yet to arrive.
    pub lazy_disk: Option<Chain>,
}

/// Carries the mux until it ends, and then waits for the process to exit.
pub(crate) async fn drive_monitor(
    mux: Mux,
    mut stream: UnixStream,
    child: Option<Child>,
    sinks: EventSinks,
    pages: Option<PageClient>,
    fence: Option<Fence>,
) {
    let (reader, writer) = stream.split();
    let reader = FencedReader::new(reader, fence.clone());
    // Once the mux has ended, its last output is not waited for: a monitor could stay alive by not reading it.
    let carry = async {
        if let Err(error) = mux.drive(reader, writer).await {
            // A monitor that exits with input unread resets its stream.
            if error.kind() != ErrorKind::ConnectionReset {
                warn!(%error, "the monitor's stream has failed");
            }
        }
        std::future::pending().await
    };
    let EventSinks { console, status, connections, holds, lazy_disk } = sinks;
    let failure = tokio::select! {
        failure = accept(&mux, &console, &status, connections, &holds, pages.clone(), lazy_disk) => failure,
        never = carry => never,
        Some(never) = async { Some(fence.as_ref()?.report(&holds.fence).await) } => match never {},
    };
    holds.fence.end();
    // It fails only if the monitor has gone already.
    let _ = stream.shutdown().await;
    let exit = match child {
        Some(child) => reap(child).await,
        None => {
            if timeout(EXIT_TIMEOUT, tokio::io::copy(&mut stream, &mut tokio::io::sink())).await.is_err() {
                warn!("the monitor has not exited at the end of its stream");
            }
            None
        }
    };
    let end = match failure {
        Some(Failure { kind, message }) => {
            let message = printable(&message);
            error!(target: log::TARGET, "{message}");
            let tail = if kind == FailureKind::GuestStopped { console.tail() } else { String::new() };
            Failure { kind, message: message + &tail }
        }
        None => {
            let end = vanished(exit);
            if exit.is_some_and(|exit| !exit.success()) {
                error!("{}", end.message);
            }
            end
        }
    };
    if let Some(PageClient::Guest(server)) = pages {
        server.finish(&end).await;
    }
    status.send_modify(|status| status.end = Some(end));
}

/// Takes the channels that the monitor and the guest open. Returns the monitor's failure, if it reports one.
async fn accept(
    mux: &Mux,
    console: &Console,
    status: &watch::Sender<MonitorStatus>,
    connections: mpsc::Sender<GuestConnection>,
    holds: &Holds,
    mut pages: Option<PageClient>,
    mut lazy_disk: Option<Chain>,
) -> Option<Failure> {
    // They end with the monitor, even while they wait for a download.
    let mut page_tasks = JoinSet::new();
    let mut console_task = None;
    let mut log_task = None;
    let (report_damage, mut damage) = oneshot::channel();
    let mut report_damage = Some(report_damage);
    let mut failure = None;
    while let Some((port, mut channel)) = mux.accept().await {
        match port {
            CONSOLE_PORT if console_task.is_none() => {
                console_task = Some(tokio::spawn(console.clone().record(channel).in_current_span()));
                status.send_modify(|status| status.has_console_output = true);
            }
            LOG_PORT if log_task.is_none() => {
                log_task = Some(tokio::spawn(forward_log(channel).in_current_span()))
            }
            FAILURE_PORT if failure.is_none() => {
                match timeout(FAILURE_TIMEOUT, receive(&mut channel))
                    .await
                    .unwrap_or_else(|late| Err(late.into()))
                {
                    Ok(reported) => failure = Some(reported),
                    Err(error) => warn!(%error, "cannot read why the monitor has failed"),
                }
                mux.close();
            }
            PAGE_PORT => {
                if let Some(client) = pages.take() {
                    page_tasks.spawn(client.serve(channel).in_current_span());
                }
            }
            DISK_HOLD_PORT => {
                if let Some(report) = report_damage.take() {
                    let following = follow_disk(holds.clone(), channel, lazy_disk.take());
                    let mux = mux.clone();
                    page_tasks.spawn(async move {
                        if following.await.is_some_and(|failure| report.send(failure).is_ok()) {
                            mux.close();
                        }
                    });
                }
            }
            READY_PORT => status.send_modify(|status| status.booted = true),
            _ => {
                if let Err(error) = connections.try_send((port, channel)) {
                    debug!(port, %error, "refused a connection from the guest");
                }
            }
        }
    }
    for task in [console_task, log_task].into_iter().flatten() {
        if timeout(EXIT_TIMEOUT, task).await.is_err() {
            warn!("the end of the guest's console, or of the monitor's log, has not been written yet");
        }
    }
    holds.disk.end();
    failure.or(damage.try_recv().ok())
}

/// Waits for the process to exit, and kills it if it does not.
async fn reap(mut child: Child) -> Option<ExitStatus> {
    let exit = match timeout(EXIT_TIMEOUT, child.wait()).await {
        Ok(exit) => exit,
        Err(_) => {
            warn!("killing the monitor, which has not exited at the end of its stream");
            let kill = async {
                match process_behind(&child) {
                    Some(monitor) => kill_process(monitor, Signal::KILL)?,
                    None => child.start_kill()?,
                }
                child.wait().await
            };
            timeout(KILL_TIMEOUT, kill).await.unwrap_or_else(|late| Err(late.into()))
        }
    };
    exit.inspect_err(|error| warn!(%error, "cannot wait for the monitor to exit")).ok()
}

/// A monitor with limits goes on in a child, and the first process ends only once that has let go of everything.
fn process_behind(first: &Child) -> Option<Pid> {
    let children = std::fs::read_to_string(format!("/proc/{0}/task/{0}/children", first.id()?)).ok()?;
    Pid::from_raw(children.trim().parse().ok()?)
}

pub(crate) fn vanished(status: Option<ExitStatus>) -> Failure {
    let message = match status {
        Some(status) if status.signal() == Some(Signal::SYS.as_raw()) => {
            let message = "the monitor made a system call that its jail forbids; the kernel's log names it";
            return Failure { kind: FailureKind::Other, message: message.into() };
        }
        Some(status) => format!("the monitor ended unexpectedly ({status})"),
        None => "the monitor, or the emulated host that ran it, ended unexpectedly; that host also ends \
             if the disk with the cache folder is full"
            .to_owned(),
    };
    Failure { kind: FailureKind::Vanished, message }
}

#[cfg(test)]
mod tests {
    use thawbox_protocol::monitor::CONTROL_PORT;
    use thawbox_protocol::mux::{Side, WINDOW};

    use super::*;

    #[tokio::test]
    async fn a_monitor_that_has_stopped_reading_is_still_reaped() {
        let (ours, mut theirs) = UnixStream::pair().unwrap();
        let mux = Mux::asynchronous(Side::Parent);
        rustix::net::sockopt::set_socket_send_buffer_size(&ours, 1).unwrap();
        let child = tokio::process::Command::new("true").spawn().unwrap();
        mux.open(CONTROL_PORT).unwrap().write_all(&[0; WINDOW]).await.unwrap();
        mux.close();
        let (publish, status) = watch::channel(MonitorStatus::default());
        let (admit, _callers) = mpsc::channel(1);
        let listeners = EventSinks {
            console: Console::default(),
            status: publish,
            connections: admit,
            holds: Holds::default(),
            lazy_disk: None,
        };
        let driving = drive_monitor(mux, ours, Some(child), listeners, None, None);
        timeout(6 * EXIT_TIMEOUT, driving).await.expect("it waits for the monitor to read");
        assert!(status.borrow().end.is_some());
        assert!(tokio::io::copy(&mut theirs, &mut tokio::io::sink()).await.unwrap() < WINDOW as u64);
    }
}
