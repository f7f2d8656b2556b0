//! Using a sandbox, whichever process supervises it.

mod command;
mod diff;
mod exit;
mod files;
mod network;
mod process;
mod route;
mod stats;

use std::sync::Arc;

pub use command::Command;
pub use exit::{Exit, ProcessInfo, Reason};
pub use process::{Controls, Event, Output, Process, Stdin};
pub(crate) use route::{Remote, Route};
pub use stats::{QuotaUse, Stats};
use thawbox_protocol::agent::{Op, Reply, Tie};

use crate::control::{Answer, Call};
use crate::state::Record;
use crate::supervisor::Supervisor;
use crate::{Counters, Error, Start};

const DONE: &str = "the process that started it is done with it";

/// A running sandbox. If this process started it with [`Host::start`](crate::Host::start) or
/// [`Host::run`](crate::Host::run), dropping this removes it at once, with no [`Self::flush`], and the audit
/// log can lack the last things that its guest did on a volume.
pub struct Sandbox {
    id: String,
    pub(crate) route: Route,
}

impl Sandbox {
    pub(crate) fn own(supervisor: Arc<Supervisor>) -> Self {
        Self { id: supervisor.id.clone(), route: Route::Local(supervisor) }
    }

    pub(crate) fn remote(id: String, remote: Remote) -> Self {
        Self { id, route: Route::Remote(Arc::new(remote)) }
    }

    pub(crate) fn supervisor(&self) -> Option<&Arc<Supervisor>> {
        if let Route::Local(supervisor) = &self.route { Some(supervisor) } else { None }
    }

    /// Its id, which is also its hostname.
    pub fn id(&self) -> &str {
        &self.id
    }

    /// How it was started, if this process supervises it.
    #[doc(hidden)]
    pub fn start(&self) -> Option<&Start> {
        self.supervisor().map(|supervisor| &supervisor.start)
    }

    /// Waits until it has been removed or paused, or has crashed, and says which for a person.
    pub async fn ended(&self) -> String {
        self.route.ended().await
    }

    /// Whether [`Self::ended`] would return at once.
    pub fn has_ended(&self) -> bool {
        self.route.has_ended()
    }

    /// Whether it has ended without anybody or its lease ending it. Only the process that supervises it knows.
    pub fn has_crashed(&self) -> bool {
        self.supervisor().is_some_and(|supervisor| supervisor.has_crashed())
    }

    /// Waits until it has ended, its VM is gone, and its clients have had their answers.
    #[doc(hidden)]
    pub async fn finished(&self) {
        match self.supervisor() {
            Some(supervisor) => supervisor.finished().await,
            None => drop(self.ended().await),
        }
    }

    pub(crate) async fn ping(&self) -> Result<(), Error> {
        self.route.ask(Op::Ping).await.map(drop)
    }

    /// Starts a command, and attaches to it.
    pub async fn exec(&self, command: &Command) -> Result<Process, Error> {
        Process::open(&self.route, command.op(Tie::Attached), command.time_limit()).await
    }

    /// Starts a command in the background, and returns its id.
    pub async fn spawn(&self, command: &Command) -> Result<u32, Error> {
        Ok(Process::open(&self.route, command.op(Tie::Detached), command.time_limit()).await?.pid())
    }

    /// Attaches to a command that is running or has lately ended, from the oldest output that is kept.
    pub async fn attach(&self, pid: u32) -> Result<Process, Error> {
        self.attach_from(pid, [0; 2]).await
    }

    /// The way to signal a command without attaching to it.
    pub fn controls(&self, pid: u32) -> Controls {
        Controls { route: self.route.clone(), pid }
    }

    /// The commands that are running or have lately ended, oldest first.
    pub async fn processes(&self) -> Result<Vec<ProcessInfo>, Error> {
        match self.route.ask(Op::List).await? {
            Reply::Processes(commands) => Ok(commands.into_iter().map(ProcessInfo::from).collect()),
            _ => Err(Error::nonsense("guest")),
        }
    }

    /// What the guest has cost so far.
    #[doc(hidden)]
    pub async fn counters(&self) -> Result<Counters, Error> {
        match self.route.call(Call::Counters).await?.0 {
            Answer::Counters(counters) => Ok(counters),
            _ => Err(Error::nonsense("supervisor")),
        }
    }

    pub(crate) async fn save(&self) -> Result<Record, Error> {
        match self.route.call(Call::Save).await?.0 {
            Answer::Saved(record) => Record::decode(&record, &"the new snapshot"),
            _ => Err(Error::nonsense("supervisor")),
        }
    }

    /// Uploads what has been written to files that are still open on S3 mounts.
    pub async fn flush(&self) -> Result<(), Error> {
        match self.supervisor() {
            Some(supervisor) => supervisor.flush().await,
            None => self.route.ask(Op::Flush).await.map(drop),
        }
    }

    /// For the benchmark: how many requests its S3 mounts have made, if this process supervises it.
    #[doc(hidden)]
    pub fn s3_requests(&self) -> u64 {
        self.supervisor()
            .and_then(|supervisor| supervisor.gateway.as_ref())
            .map_or(0, |gateway| gateway.requests())
    }

    /// Stores the sandbox and stops its VM, until [`Host::resume`](crate::Host::resume). If that fails, it carries on.
    pub async fn pause(&self) -> Result<(), Error> {
        self.route.call(Call::Pause).await.map(drop)
    }

    /// Removes the sandbox once the command `pid` has ended and no client is attached. It returns at once.
    #[doc(hidden)]
    pub async fn remove_after(&self, pid: u32) -> Result<(), Error> {
        self.route.call(Call::RemoveAfter(pid)).await.map(drop)
    }

    /// Uploads the files that are still open on S3 mounts, removes the sandbox, and waits until its VM is gone.
    pub async fn remove(&self) -> Result<(), Error> {
        self.route.call(Call::Remove).await.map(drop)
    }

    /// As [`Self::remove`], but if this process supervises it, its VM is not waited for.
    #[doc(hidden)]
    pub async fn dismiss(self) -> Result<(), Error> {
        match self.supervisor() {
            Some(supervisor) => supervisor.close(DONE).await,
            None => self.remove().await,
        }
    }
}

impl Drop for Sandbox {
    fn drop(&mut self) {
        if let Some(supervisor) = self.supervisor() {
            supervisor.end(DONE);
        }
    }
}
