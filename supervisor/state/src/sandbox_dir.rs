//! One sandbox's folder, as any process may see it.

use std::fs::{self, File};
use std::io;
use std::os::fd::AsRawFd;
use std::path::{Path, PathBuf};

use serde::{Deserialize, Serialize};
use thawbox_api::{Error, Rollback};
use thawbox_store::{AtomicFile, IoContext};
use tokio::net::UnixStream;

use crate::home::{SANDBOXES, lock_file};
use crate::{Home, Labels, SnapshotRecord};

pub(crate) const META: &str = "label.json";
/// What a server keeps about one of its sandboxes.
pub(crate) const SERVER_RECORD: &str = "served.json";
pub(crate) const COMMANDS: &str = "commands";
pub(crate) const SOCKET: &str = "control";
/// The record of a paused sandbox.
pub(crate) const PAUSED: &str = "paused";
/// The same record once the sandbox has been resumed. After a crash it becomes [`PAUSED`] again.
pub(crate) const LAST_PAUSE: &str = "last-pause";
/// Says that this has happened, until the next pause.
pub(crate) const ROLLBACK: &str = "rollback.json";
/// The record of what a running sandbox last started from or saved, whose files its next save shares.
pub(crate) const BASE: &str = "base";

/// What listings say about a sandbox, whether or not it runs.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default)]
#[expect(missing_docs, reason = "each field is described in `SandboxInfo`")]
pub struct SandboxMeta {
    pub name: Option<String>,
    pub tenant: Option<String>,
    pub image: String,
    pub cpus: u8,
    pub memory: u64,
    pub disk: u64,
    pub created: String,
    #[serde(skip_serializing_if = "Labels::is_empty")]
    pub labels: Labels,
}

/// A sandbox's folder, which may be gone at any time.
#[derive(Clone, Debug)]
pub struct SandboxDir {
    /// The sandbox's id.
    pub id: String,
    pub(crate) home: Home,
    pub(crate) path: PathBuf,
}

impl SandboxDir {
    pub(crate) fn new(home: &Home, id: &str) -> Self {
        Self { id: id.into(), home: home.clone(), path: home.join(SANDBOXES).join(id) }
    }

    /// Where the folder is while it is being created or deleted, so that nobody sees half of either.
    pub(crate) fn hidden_path(&self) -> PathBuf {
        self.path.with_file_name(format!(".{}", self.id))
    }

    /// Defaults stand in for a lost file, which must not keep the sandbox from being listed, resumed or removed.
    pub fn meta(&self) -> SandboxMeta {
        let json = fs::read(self.path.join(META)).unwrap_or_default();
        serde_json::from_slice(&json).unwrap_or_default()
    }

    /// Its server's, or else those that it was created with.
    pub fn labels(&self) -> Labels {
        self.server_record()
            .and_then(|json| Labels::of_server_record(&json))
            .unwrap_or_else(|| self.meta().labels)
    }

    /// What its server has stored, if it has one.
    pub fn server_record(&self) -> Option<Vec<u8>> {
        fs::read(self.path.join(SERVER_RECORD)).ok()
    }

    /// Replaces that. It is synced only if the sandbox itself would outlast a power cut.
    pub fn write_server_record(&self, text: &[u8]) -> Result<(), Error> {
        let path = self.path.join(SERVER_RECORD);
        if self.has_last_pause() || self.is_paused() {
            return Ok(AtomicFile::write_whole(&path, text)?);
        }
        let temporary = path.with_extension("new");
        Ok(fs::write(&temporary, text)
            .and_then(|()| fs::rename(&temporary, &path))
            .io_context("write", &path)?)
    }

    /// The folder in which its server keeps the commands that it has started. It need not exist.
    pub fn server_commands(&self) -> PathBuf {
        self.path.join(COMMANDS)
    }

    /// Waits until nobody else is changing the sandbox's network rules. Dropping the result lets them again.
    pub fn lock_rules(&self) -> Result<impl Send + use<>, Error> {
        let path = self.path.join("rules.lock");
        Ok(lock_file(File::create(&path), &path)?)
    }

    /// Whether it is paused, or is still being resumed.
    pub fn is_paused(&self) -> bool {
        self.path.join(PAUSED).exists()
    }

    /// Whether it has been resumed, and would go back to that pause after a crash.
    pub fn has_last_pause(&self) -> bool {
        self.path.join(LAST_PAUSE).exists()
    }

    /// Its record, if it is paused.
    pub fn paused_record(&self) -> Result<Option<SnapshotRecord>, Error> {
        SnapshotRecord::read(&self.path.join(PAUSED))
    }

    /// Whether it is paused, and may hold writes that have not reached S3.
    pub fn has_unsent(&self) -> bool {
        // A record that cannot be read cannot be resumed either.
        matches!(self.paused_record(), Ok(Some(record)) if record.meta.may_have_unsent())
    }

    /// The crash after which it went back to its last pause, unless it has been paused again since.
    pub fn rollback(&self) -> Option<Rollback> {
        let path = self.path.join(ROLLBACK);
        serde_json::from_slice(&fs::read(&path).ok()?).ok().or_else(|| {
            // On a full disk the file is empty.
            let mut rollback = self.describe_rollback("it has crashed");
            rollback.noticed_at =
                humantime::format_rfc3339_millis(path.metadata().ok()?.modified().ok()?).to_string();
            Some(rollback)
        })
    }

    /// What going back to its last pause now, for this `reason`, would be.
    pub fn describe_rollback(&self, reason: &str) -> Rollback {
        let read = |name| SnapshotRecord::read(&self.path.join(name)).ok().flatten();
        let paused_at = read(PAUSED).or_else(|| read(LAST_PAUSE)).map(|record| record.meta.created);
        Rollback::new(paused_at.unwrap_or("an unknown time".into()), crate::now(), reason.into())
    }

    /// Connects to the supervisor.
    pub async fn connect(&self) -> io::Result<UnixStream> {
        let folder = File::open(&self.path)?;
        UnixStream::connect(socket_in(&folder)).await
    }
}

/// A socket's path may have only 107 bytes, and a home folder's can be longer.
pub(crate) fn socket_in(folder: &File) -> PathBuf {
    Path::new("/proc/self/fd").join(folder.as_raw_fd().to_string()).join(SOCKET)
}
