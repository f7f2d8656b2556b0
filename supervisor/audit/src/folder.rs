//! The folder of logs, and how long they are kept.

use std::fs::{self, File};
use std::os::unix::fs::OpenOptionsExt;
use std::path::{Path, PathBuf};
use std::time::{Duration, SystemTime};

use serde::Serialize;
use serde_json::{Value, json};
use thawbox_store::{IoContext, create_private};

use crate::{END, Error, Log, PAUSE, Reader, Record, Source};

const EXTENSION: &str = "jsonl";
/// A file whose modification time is that of the last pruning.
const STAMP: &str = ".pruned";
const PRUNING_INTERVAL: Duration = Duration::from_secs(24 * 3600);

/// A folder with a log for each sandbox, by its id.
#[derive(Clone, Debug)]
pub struct Logs(PathBuf);

/// What a log's first and last records say.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct Summary {
    /// The sandbox's id.
    pub id: String,
    /// Its name.
    pub name: Option<String>,
    /// Its tenant.
    pub tenant: Option<String>,
    /// The key of the server's session that it was for.
    pub session: Option<String>,
    /// Whose S3 prefixes it had.
    pub user: Option<String>,
    /// The snapshot that it started from, or the template that a server's client named.
    pub template: Option<String>,
    /// The name of its image.
    pub image: Option<String>,
    /// `running`, `paused` or `ended`.
    pub state: &'static str,
    /// When it was paused or ended, as RFC 3339 writes it.
    pub stopped: Option<String>,
    /// Why, for a person.
    pub reason: Option<String>,
    /// When it was created, in the same form.
    pub created: String,
    /// The log's bytes.
    pub size: u64,
    /// How long the log is kept after its last record, unless that is for ever.
    pub retention_seconds: Option<u64>,
}

impl Logs {
    /// The logs in `folder`, which is made when the first is.
    pub fn new(folder: PathBuf) -> Self {
        Self(folder)
    }

    /// Opens a sandbox's log for writing, and creates it if there is none. The caller must hold the sandbox's lock.
    /// If the log does not end with a whole `pause` record, as after a crash, a `gap` is added first.
    pub fn append(&self, id: &str, max_size: u64) -> Result<Log, Error> {
        create_private(&self.0)?;
        self.open(id, max_size, true)
    }

    fn open(&self, id: &str, max_size: u64, is_for_append: bool) -> Result<Log, Error> {
        let path = self.path(id);
        let file = File::options().read(true).append(true).create(is_for_append).mode(0o600).open(&path);
        Log::open(file.io_context("open", &path)?, path, id, max_size, is_for_append)
    }

    /// Ends a sandbox's log for this `reason`, if there is one and it has not ended.
    pub fn end(&self, id: &str, reason: &str) {
        match self.open(id, u64::MAX, false) {
            Ok(mut log) => {
                log.write(Source::Supervisor, END, json!({ "reason": reason }));
            }
            Err(Error::File(error)) if error.is_not_found() => {}
            Err(error) => tracing::warn!(%error, sandbox = id, "cannot end the audit log"),
        }
    }

    /// Opens a log for reading.
    pub fn read(&self, id: &str) -> Result<Reader, Error> {
        Reader::open(id, self.path(id))
    }

    /// All logs, oldest first.
    pub fn list(&self) -> Result<Vec<Summary>, Error> {
        let entries = match fs::read_dir(&self.0).io_context("list", &self.0) {
            Err(error) if error.is_not_found() => return Ok(Vec::new()),
            entries => entries?,
        };
        let mut logs: Vec<_> = entries.flatten().filter_map(|entry| self.summarize(&entry.path())).collect();
        logs.sort_by(|left, right| (&left.created, &left.id).cmp(&(&right.created, &right.id)));
        Ok(logs)
    }

    /// Once a day, removes the logs that have outlived their retention and whose sandbox is not `in_use`.
    pub fn prune(&self, in_use: impl Fn(&str) -> bool) {
        let stamp = self.0.join(STAMP);
        if age(&stamp).is_some_and(|age| age < PRUNING_INTERVAL) {
            return;
        }
        match self.remove_expired(&stamp, in_use) {
            // No log has been written yet.
            Err(Error::File(error)) if error.is_not_found() => {}
            Err(error) => tracing::debug!(%error, "cannot prune the audit logs"),
            Ok(()) => {}
        }
    }

    fn remove_expired(&self, stamp: &Path, in_use: impl Fn(&str) -> bool) -> Result<(), Error> {
        fs::write(stamp, "\n").io_context("write", stamp)?;
        for Summary { id, retention_seconds, .. } in self.list()? {
            let ages = age(&self.path(&id)).zip(retention_seconds.map(Duration::from_secs));
            if ages.is_some_and(|(age, retention)| age > retention)
                && !in_use(&id)
                && let Err(error) = fs::remove_file(self.path(&id))
            {
                tracing::debug!(%error, sandbox = id, "cannot remove an expired audit log");
            }
        }
        Ok(())
    }

    /// A log whose first line is damaged is listed all the same, and kept for ever.
    fn summarize(&self, path: &Path) -> Option<Summary> {
        let id =
            path.file_stem()?.to_str().filter(|_| path.extension().is_some_and(|end| end == EXTENSION))?;
        let parse = |line: Option<Vec<u8>>| serde_json::from_slice::<Record>(&line?).ok();
        let mut reader = self.read(id).ok()?;
        let first = parse(reader.next_line().ok()?);
        reader.seek_to_last(1).ok()?;
        let last = parse(reader.next_line().ok()?).filter(|last| [PAUSE, END].contains(&&*last.event));
        let detail = |key| first.as_ref()?.details.get(key);
        let text = |value: Option<&Value>| Some(value?.as_str()?.to_owned());
        let setting = |pointer| text(detail("settings")?.pointer(pointer));
        Some(Summary {
            id: id.into(),
            name: text(detail("name")),
            tenant: setting("/tenant"),
            session: text(detail("session")),
            user: text(detail("user")).or_else(|| setting("/s3/user")),
            template: text(detail("template")).or_else(|| setting("/from")),
            image: text(detail("image")),
            state: last.as_ref().map_or("running", |last| if last.event == END { "ended" } else { "paused" }),
            reason: last.as_ref().and_then(|last| text(last.details.get("reason"))),
            stopped: last.map(|last| last.time),
            created: first.as_ref().map(|first| first.time.clone()).unwrap_or_default(),
            size: path.metadata().ok()?.len(),
            retention_seconds: detail("retention_seconds").and_then(|seconds| seconds.as_u64()),
        })
    }

    /// Where the log of the sandbox `id` belongs.
    pub fn path(&self, id: &str) -> PathBuf {
        self.0.join(format!("{id}.{EXTENSION}"))
    }
}

fn age(path: &Path) -> Option<Duration> {
    SystemTime::now().duration_since(path.metadata().ok()?.modified().ok()?).ok()
}
