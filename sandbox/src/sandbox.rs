//! A running sandbox.

use std::io::Write;
use std::path::Path;

use thawbox_api::Cause;
use thawbox_client::{Client, LocalSandbox, removal};
use thawbox_guest_protocol::agent::AttachMode;

use crate::files::Files;
use crate::{
    Command, Config, Controls, Copied, DiffOptions, Egress, Error, FetchOptions, Fetched, Patched, Port,
    Process, ProcessInfo, Stats, diff, fetch, transfer,
};

/// A running sandbox. If this process started it with [`Host::start`](crate::Host::start) or
/// [`Host::run`](crate::Host::run), dropping this removes it at once, and the audit log can lack the last things
/// that its guest did on a volume. With a writable S3 mount, the drop acts as [`Self::remove`], and blocks until that ends.
pub struct Sandbox {
    client: Client,
    /// For a read-only copy of a paused sandbox, that sandbox's id.
    original: Option<String>,
    _owner: Option<LocalSandbox>,
}

impl AsRef<Client> for Sandbox {
    fn as_ref(&self) -> &Client {
        &self.client
    }
}

impl Sandbox {
    pub(crate) fn new(client: Client, owner: Option<LocalSandbox>) -> Self {
        Self { client, original: None, _owner: owner }
    }

    pub(crate) fn copy_of(original: String, client: Client, owner: LocalSandbox) -> Self {
        Self { client, original: Some(original), _owner: Some(owner) }
    }

    /// Its id, which is also its hostname.
    pub fn id(&self) -> &str {
        self.client.id()
    }

    /// Waits until it has been removed or paused, or has crashed. Returns a message that says which.
    pub async fn ended(&self) -> String {
        self.client.ended().await.to_string()
    }

    /// Whether [`Self::ended`] would return at once.
    pub fn has_ended(&self) -> bool {
        self.client.has_ended()
    }

    /// Whether it has ended because its VM or its supervisor has failed.
    pub fn has_crashed(&self) -> bool {
        self.client.has_crashed()
    }

    /// Starts a command, and attaches to it.
    pub async fn exec(&self, command: &Command) -> Result<Process, Error> {
        self.client.exec(command).await
    }

    /// Starts a command in the background, and returns its id.
    pub async fn spawn(&self, command: &Command) -> Result<u32, Error> {
        Ok(self.client.agent().exec(command, AttachMode::Detached).await?.pid())
    }

    /// Attaches to a command that is running or has recently ended, from the oldest output that is kept.
    pub async fn attach(&self, pid: u32) -> Result<Process, Error> {
        self.client.attach(pid, [0; 2]).await
    }

    /// Returns a handle that signals a command without attaching to it.
    pub fn controls(&self, pid: u32) -> Controls {
        self.client.controls(pid)
    }

    /// The commands that are running or have recently ended, oldest first.
    pub async fn processes(&self) -> Result<Vec<ProcessInfo>, Error> {
        self.client.processes().await
    }

    /// Returns a handle that works on single files and folders in the guest. Whole trees are copied by [`Self::upload`].
    pub fn files(&self) -> Files {
        self.client.files()
    }

    /// Copies a file or a folder into the guest, as `cp -r` would. It belongs to `user`, whose permissions
    /// apply, and whose home a relative `destination` starts from. Each file arrives whole or not at all.
    pub async fn upload(
        &self,
        source: &Path,
        destination: &Path,
        user: Option<&str>,
    ) -> Result<Copied, Error> {
        transfer::upload(&self.client.agent(), source, destination, user).await
    }

    /// Copies a file or a folder out of the guest. Whatever the guest sends, nothing is written outside
    /// `destination`. Otherwise it is as [`Self::upload`].
    pub async fn download(
        &self,
        source: &Path,
        destination: &Path,
        user: Option<&str>,
    ) -> Result<Copied, Error> {
        transfer::download(&self.client.agent(), source, destination, user).await
    }

    /// Writes a patch of the guest's changes to the copy-on-write volume at `target`, which `git apply` takes in the
    /// volume's source. `target` may be left out if there is only one such volume.
    pub async fn diff(
        &self,
        target: Option<&Path>,
        output: impl Write + Send + 'static,
    ) -> Result<Patched, Error> {
        self.diff_with(&DiffOptions { target: target.map(Path::to_owned), ..DiffOptions::default() }, output)
            .await
    }

    /// As [`Self::diff`], for a part of the changes or for ignored files too.
    pub async fn diff_with(
        &self,
        options: &DiffOptions,
        output: impl Write + Send + 'static,
    ) -> Result<Patched, Error> {
        diff::diff(&self.client, self.original.as_deref().unwrap_or(self.id()), options, output).await
    }

    /// Makes a new branch of the guest's commits in the repository that holds a copy-on-write volume's source. The
    /// commits are checked first. No other branch, and nothing in the work tree, is changed. It needs git on both sides.
    pub async fn fetch(&self, options: &FetchOptions) -> Result<Fetched, Error> {
        fetch::fetch(&self.client, options).await
    }

    /// Its settings as they are now, with its latest rules and the ports that the system has chosen.
    pub async fn config(&self) -> Result<Config, Error> {
        self.client.config().await
    }

    /// Replaces its rules, and resets the connections that they do not allow. Its secrets' destinations stay
    /// allowed, unless they are denied. Its [`Egress::narrow`] stays, unless `egress` has one.
    pub async fn set_egress(&self, egress: &Egress) -> Result<(), Error> {
        self.client.set_egress(egress).await
    }

    /// Forwards one more port of the host to it, and returns that with any port that the system has chosen.
    pub async fn open_port(&self, port: Port) -> Result<Port, Error> {
        self.client.open_port(port).await
    }

    /// Stops forwarding the host's port with this `number`. The connections to it carry on.
    pub async fn close_port(&self, number: u16) -> Result<(), Error> {
        self.client.close_port(number).await
    }

    /// Measures it, which takes half a second. It does not extend the lease.
    pub async fn stats(&self) -> Result<Stats, Error> {
        self.client.stats().await
    }

    /// Uploads the unsent writes to S3 mounts: those to open files, and those whose upload has failed.
    pub async fn flush(&self) -> Result<(), Error> {
        self.client.flush().await
    }

    /// Stores the sandbox and stops its VM, until [`Host::resume`](crate::Host::resume). If that fails, it carries on.
    pub async fn pause(&self) -> Result<(), Error> {
        self.client.pause(Cause::Requested).await
    }

    /// As [`Self::pause`], without the memory: the resume boots from the disk, with no processes.
    pub async fn pause_disk(&self) -> Result<(), Error> {
        self.client.pause_disk().await
    }

    /// Uploads the unsent writes to S3 mounts, removes the sandbox even if it has been paused meanwhile, and waits
    /// until its VM is gone. If an upload fails, the sandbox is paused instead, and the error is [`Error::Unsent`].
    pub async fn remove(&self) -> Result<(), Error> {
        self.remove_because(Cause::Requested).await
    }

    /// As [`Self::remove`], but what has not reached S3 is lost.
    pub async fn discard(&self) -> Result<(), Error> {
        self.remove_because(Cause::Discarded).await
    }

    async fn remove_because(&self, cause: Cause) -> Result<(), Error> {
        match self.client.remove_running(cause).await {
            Ok(()) => return Ok(()),
            // A crash has lost writes or work, of which the caller must hear.
            Err(error) if cause != Cause::Discarded && self.has_crashed() => return Err(error),
            Err(Error::Stopped(..)) => return Ok(()),
            Err(Error::Paused(_) | Error::RolledBack(..)) => {}
            Err(Error::Unsent(_)) if cause == Cause::Discarded => {}
            Err(error) => return Err(error),
        }
        match removal::remove(self.client.node(), self.id(), cause).await {
            Err(Error::NotFound(..)) => Ok(()),
            removed => removed,
        }
    }
}
