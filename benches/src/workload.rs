//! The snapshot that stands for a user's environment: the built-in server in `workload.py`, or the user's own.

use std::cell::Cell;

use thawbox_api::config::for_snapshot;
use thawbox_sandbox::{Command, Config, Event, Host, Sandbox, Size, Stream};
use thawbox_snapshot::Layer;
use thawbox_store::Blob;

use crate::plan::{ECHO, UNREHEARSED, owned};
use crate::scenarios::run_in;
use crate::{Error, Plan};

/// The built-in server's clients.
pub const REQUEST: &[&str] = &["/tmp/workload/request"];
pub const READ_HEAP: &[&str] = &["/tmp/workload/read-heap"];
/// Replaces 1 MiB of the server's memory.
pub const CHANGE: &[&str] = &["/tmp/workload/change"];

pub const REQUEST_CASE: &str = "request";
pub const READ_HEAP_CASE: &str = "read the heap";
const SNAPSHOT: &str = "workload";
/// Working sets and shared pages are kept for each tenant, so a copy with this one leaves the original's alone.
pub const TENANT: &str = "thawbox-bench";

/// A snapshot in a scratch home folder, and what is run in it.
pub struct Workload {
    /// Starts from the snapshot.
    pub config: Config,
    /// Commands that need nothing of what runs in the snapshot. The first is `echo`.
    pub commands: Vec<Case>,
    /// Commands that do, in the order of how much they touch.
    pub requests: Vec<Case>,
}

/// A command, and the name of its rows.
pub struct Case {
    pub name: String,
    argv: Vec<String>,
    /// If each use gets a further argument that no other has had, how many there have been.
    uses: Option<Cell<usize>>,
}

impl Case {
    fn plain(argv: Vec<String>) -> Self {
        Self::named(&argv.join(" "), argv)
    }

    fn named(name: &str, argv: Vec<String>) -> Self {
        Self { name: name.into(), argv, uses: None }
    }

    /// A snapshot learns a working set for each command line, and never sees this one twice.
    fn unrehearsed() -> Self {
        Self { uses: Some(Cell::new(0)), ..Self::plain(owned(UNREHEARSED)) }
    }

    /// The arguments for its next use.
    pub fn argv(&self) -> Vec<String> {
        let number = self.uses.as_ref().map(|uses| uses.replace(uses.get() + 1).to_string());
        self.argv.iter().cloned().chain(number).collect()
    }
}

impl Workload {
    /// Saves the built-in server in `scratch`.
    pub async fn build(scratch: &Host, config: &Config, plan: &Plan) -> Result<Self, Error> {
        (scratch.as_ref().progress)("saving the workload");
        let sandbox = start_server(scratch, config, plan.heap).await?;
        scratch.save(&sandbox, SNAPSHOT, false).await?;
        sandbox.remove().await?;
        let other =
            if plan.command.is_empty() { Case::unrehearsed() } else { Case::plain(plan.command.clone()) };
        Ok(Self {
            config: for_snapshot(config.clone(), SNAPSHOT),
            commands: vec![Case::plain(owned(ECHO)), other],
            requests: vec![
                Case::named(REQUEST_CASE, owned(REQUEST)),
                Case::named(READ_HEAP_CASE, owned(READ_HEAP)),
            ],
        })
    }

    /// Copies the user's snapshot `name` into `scratch`, so that nothing is done to the original. The copy belongs to
    /// [`TENANT`], which `config` must name.
    pub async fn copy(
        users: &Host,
        name: &str,
        scratch: &Host,
        config: &Config,
        plan: &Plan,
    ) -> Result<Self, Error> {
        copy_snapshot(users, name, scratch, &plan.config).await?;
        let request = (!plan.command.is_empty()).then(|| Case::named(REQUEST_CASE, plan.command.clone()));
        Ok(Self {
            config: for_snapshot(config.clone(), SNAPSHOT),
            commands: vec![Case::plain(owned(ECHO))],
            requests: Vec::from_iter(request),
        })
    }

    /// The commands, and then the requests.
    pub fn cases(&self) -> impl Iterator<Item = &Case> {
        self.commands.iter().chain(&self.requests)
    }

    /// The first request, or `echo` if there is none.
    pub fn lightest_request(&self) -> &Case {
        self.requests.first().unwrap_or(&self.commands[0])
    }

    /// The last request, or `echo` if there is none.
    pub fn heaviest_request(&self) -> &Case {
        self.requests.last().unwrap_or(&self.commands[0])
    }
}

/// Runs the built-in server, which prints a line when it is ready.
pub fn server_command(heap: Size) -> Vec<String> {
    owned(&["python3", "-c", include_str!("workload.py"), &heap.0.div_ceil(1 << 20).to_string()])
}

/// Starts a sandbox in which the built-in server has answered one request.
pub async fn start_server(host: &Host, config: &Config, heap: Size) -> Result<Sandbox, Error> {
    let sandbox = host.start(config).await?;
    let mut server = sandbox.exec(&Command::new(server_command(heap))).await?;
    loop {
        match server.next().await? {
            Event::Output(Stream::Stdout, _) => break,
            Event::Exited(exit) => return Err(Error::Workload(heap, exit.code)),
            _ => {}
        }
    }
    drop(server);
    run_in(&sandbox, &owned(REQUEST)).await?;
    Ok(sandbox)
}

async fn copy_snapshot(from: &Host, name: &str, to: &Host, caller: &Config) -> Result<(), Error> {
    let _guard = from.as_ref().gc().guard().await?;
    let mut record = from.as_ref().snapshots().load(name)?;
    if !record.meta.may_be_started_by(caller) {
        return Err(thawbox_sandbox::Error::OtherUser(name.into()).into());
    }
    // The benchmark's sandboxes have no S3 mounts, and so no S3 user.
    record.meta.s3_user = None;
    record.meta.s3_org = None;
    record.meta.tenant = Some(TENANT.into());
    let source = from.as_ref().home.blobs();
    let destination = to.as_ref().home.blobs();
    let manifest = &record.manifest;
    destination.adopt(&source.open(&manifest.image)?, Blob::check_content)?;
    for digest in manifest.memory.iter().chain(&manifest.disk) {
        destination.adopt(&source.open(digest)?, Layer::verify).map_err(thawbox_vmm_client::Error::from)?;
    }
    to.as_ref().snapshots().store(SNAPSHOT, &record, false)?;
    Ok(())
}
