//! What one sandbox's operations cost in a home folder that holds little, and in one that holds much.

use std::fs::{self, File};
use std::io;
use std::path::Path;
use std::time::{Duration, Instant};

use serde_json::json;
use tempfile::TempDir;
use thawbox_api::id::new_id;
use thawbox_audit::Source;
use thawbox_sandbox::{Config, Host};
use thawbox_store::IoContext;

use super::{remove_all, scratch_host, with_lease};
use crate::report::{Sample, Subject, Unit};
use crate::rounds::Rounds;
use crate::{Error, Plan, Row, Scenario};

/// How many paused sandboxes, and as many snapshots, the smaller home folder has.
const FEW: usize = 5;
/// A home folder's long audit log has this many records for each of its paused sandboxes.
const RECORDS_PER_SANDBOX: usize = 100;
const TAIL_RECORDS: u64 = 100;
const SNAPSHOT: &str = "original";
/// The sandboxes that are timed have a name, since that is more work to reserve and to find than an id.
const NAME: &str = "timed";

#[derive(Clone, Copy)]
enum Operation {
    Create,
    Open,
    Remove,
    Resume,
    RemovePaused,
    RemoveResumed,
}

const OPERATIONS: [(Operation, &str); 6] = [
    (Operation::Create, "create"),
    (Operation::Open, "open"),
    (Operation::Remove, "remove"),
    (Operation::Resume, "resume"),
    (Operation::RemovePaused, "remove paused"),
    (Operation::RemoveResumed, "remove resumed"),
];

/// A home folder with `count` paused sandboxes and as many snapshots.
struct FilledHome {
    host: Host,
    config: Config,
    count: usize,
    /// The paused sandbox that the others are copies of. It has the long audit log.
    original: String,
    _folder: TempDir,
}

/// The supervisors run on this machine even under emulation, as they do for users.
pub async fn measure(host: &Host, plan: &Plan) -> Result<Vec<Row>, Error> {
    let progress = &*host.as_ref().progress;
    progress(&format!("storing {} paused sandboxes and snapshots", plan.stored));
    let homes = [FilledHome::new(host, plan, FEW).await?, FilledHome::new(host, plan, plan.stored).await?];

    let mut rounds = Rounds::default();
    for (operation, name) in OPERATIONS {
        for home in &homes {
            let case = format!("{name}, {} stored", home.count);
            rounds.add((Scenario::Stored, Subject::Thawbox, &case), Unit::Milliseconds, move || {
                home.time(operation)
            });
        }
    }
    for home in &homes {
        let case = format!("audit tail, {} records", home.count * RECORDS_PER_SANDBOX);
        rounds.add((Scenario::Stored, Subject::Thawbox, &case), Unit::Milliseconds, move || async move {
            home.time_tail()
        });
    }
    rounds.run(plan.runs, progress).await
}

impl FilledHome {
    async fn new(users: &Host, plan: &Plan, count: usize) -> Result<Self, Error> {
        let mut config = with_lease(&plan.local_config());
        let (folder, host) = scratch_host(users, &config).await?;
        let sandbox = host.create(&config).await?;
        let stored = async {
            host.save(&sandbox, SNAPSHOT, false).await?;
            sandbox.pause().await
        };
        if let Err(error) = stored.await {
            remove_all(&host).await?;
            return Err(error.into());
        }
        config.name = Some(NAME.into());
        let home = Self { host, config, count, original: sandbox.id().into(), _folder: folder };
        for index in 1..count {
            home.copy_records(&new_id()?, index).io_context("copy the records in", home.host.home())?;
        }
        home.extend_audit_log()?;
        // Otherwise the first samples that sync a file would pay for the copies.
        let synced = File::open(home.host.home()).and_then(|folder| Ok(rustix::fs::syncfs(folder)?));
        synced.io_context("sync", home.host.home())?;
        Ok(home)
    }

    /// Adds a paused sandbox with its audit log, and a snapshot. They share the originals' blobs.
    fn copy_records(&self, id: &str, index: usize) -> io::Result<()> {
        let home = self.host.home();
        let sandboxes = home.join("sandboxes");
        copy_files(&sandboxes.join(&self.original), &sandboxes.join(id))?;
        let audit_log = |id: &str| home.join("audit").join(id).with_extension("jsonl");
        fs::copy(audit_log(&self.original), audit_log(id))?;
        let snapshots = home.join("snapshots");
        fs::copy(snapshots.join(SNAPSHOT), snapshots.join(format!("copy-{index}")))?;
        Ok(())
    }

    fn extend_audit_log(&self) -> Result<(), thawbox_sandbox::Error> {
        let mut log = self.host.as_ref().home.audit_logs().append(&self.original, u64::MAX)?;
        for index in 0..self.count * RECORDS_PER_SANDBOX {
            log.write(Source::Supervisor, "command", json!({ "argv": ["echo", index.to_string()] }));
        }
        Ok(log.check()?)
    }

    /// Times one operation on a sandbox of its own, which it then removes.
    async fn time(&self, operation: Operation) -> Result<[Sample; 1], Error> {
        let time = self.prepare_and_time(operation).await;
        match self.host.remove(NAME).await {
            Ok(()) | Err(thawbox_sandbox::Error::NotFound(..)) => {}
            Err(error) => return Err(error.into()),
        }
        Ok([Sample::time(time?, &[])])
    }

    async fn prepare_and_time(&self, operation: Operation) -> Result<Duration, Error> {
        let host = &self.host;
        let began = Instant::now();
        let sandbox = host.create(&self.config).await?;
        let time_to_create = began.elapsed();
        if matches!(operation, Operation::Resume | Operation::RemovePaused | Operation::RemoveResumed) {
            sandbox.pause().await?;
        }
        if matches!(operation, Operation::RemoveResumed) {
            host.resume(NAME).await?;
        }

        let began = Instant::now();
        match operation {
            Operation::Create => return Ok(time_to_create),
            Operation::Open => drop(host.open(NAME).await?),
            Operation::Resume => drop(host.resume(NAME).await?),
            Operation::Remove | Operation::RemovePaused | Operation::RemoveResumed => {
                host.remove(NAME).await?
            }
        }
        Ok(began.elapsed())
    }

    fn time_tail(&self) -> Result<[Sample; 1], Error> {
        let began = Instant::now();
        let mut reader = self.host.audit(&self.original)?;
        reader.seek_to_last(TAIL_RECORDS)?;
        while reader.next_line()?.is_some() {}
        Ok([Sample::time(began.elapsed(), &[])])
    }
}

fn copy_files(source: &Path, destination: &Path) -> io::Result<()> {
    fs::create_dir(destination)?;
    for entry in fs::read_dir(source)? {
        let entry = entry?;
        fs::copy(entry.path(), destination.join(entry.file_name()))?;
    }
    Ok(())
}
