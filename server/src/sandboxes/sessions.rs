//! Remembers which sandbox each session had, so that its client can be told once that is lost.
//!
//! The sandbox's folder goes with the sandbox, so this is a file of its own. The cause comes from the audit log.

use std::fs;
use std::io::Write;
use std::path::{Path, PathBuf};

use serde::{Deserialize, Serialize};
use thawbox_api::{Cause, EndReason, Error};
use thawbox_audit::END;
use thawbox_state::Home;
use thawbox_store::{AtomicFile, IoContext, create_private};

use super::record::LostSandbox;
use crate::error::CRASH_REASON;
use crate::optional_file;
use crate::time::{self, UnixMillis};

/// For how long a loss is remembered.
pub const MEMORY_MILLIS: u64 = 7 * 24 * 3_600_000;
/// The ends whose reasons a client may read.
const REMOVALS: [Cause; 6] = [
    Cause::Requested,
    Cause::Discarded,
    Cause::Expired,
    Cause::ExpiredWhilePaused,
    Cause::Terminated,
    Cause::ServerShutdown,
];

#[derive(Serialize, Deserialize)]
struct SessionFile {
    sandbox_id: String,
    /// Copied from the audit log, which may be kept for less long.
    lost: Option<LostSandbox>,
}

#[derive(Clone)]
pub struct SessionStore(pub Home);

impl SessionStore {
    /// Notes that the session has this sandbox now. It outlasts a power cut.
    pub fn bind(&self, tenant: &str, key: &str, sandbox_id: &str) -> Result<(), Error> {
        let path = self.path(tenant, key);
        if read(&path)?.is_some_and(|file| file.sandbox_id == sandbox_id) {
            return Ok(());
        }
        create_private(&self.folder())?;
        self.write(&path, &SessionFile { sandbox_id: sandbox_id.into(), lost: None })
    }

    /// What became of the sandbox of a session that has none now.
    pub fn loss(&self, tenant: &str, key: &str) -> Result<Option<LostSandbox>, Error> {
        Ok(read(&self.path(tenant, key))?
            .map(|file| file.lost.unwrap_or_else(|| self.explain(file.sandbox_id))))
    }

    /// Takes over what another server knows of a session that has no sandbox.
    pub fn set_loss(&self, tenant: &str, key: &str, lost: Option<LostSandbox>) -> Result<(), Error> {
        let Some(lost) = lost else { return self.forget(tenant, key).map(drop) };
        create_private(&self.folder())?;
        self.write(
            &self.path(tenant, key),
            &SessionFile { sandbox_id: lost.sandbox_id.clone(), lost: Some(lost) },
        )
    }

    /// Says whether the session was known.
    pub fn forget(&self, tenant: &str, key: &str) -> Result<bool, Error> {
        Ok(optional_file::remove(&self.path(tenant, key))?)
    }

    /// The files of all sessions.
    pub fn files(&self) -> Result<Vec<PathBuf>, Error> {
        let folder = self.folder();
        if !folder.exists() {
            return Ok(Vec::new());
        }
        let paths =
            fs::read_dir(&folder).and_then(|entries| entries.map(|entry| Ok(entry?.path())).collect());
        Ok(paths.io_context("list", &folder)?)
    }

    /// Unless the sandbox of this file still `exists`, stores its loss, or forgets one that is old.
    pub fn prune(&self, path: &Path, exists: impl Fn(&str) -> bool, now: UnixMillis) -> Result<(), Error> {
        let Some(SessionFile { sandbox_id, lost }) = read(path)? else { return Ok(()) };
        match lost {
            None if exists(&sandbox_id) => Ok(()),
            None => {
                self.write(path, &SessionFile { lost: Some(self.explain(sandbox_id.clone())), sandbox_id })
            }
            Some(lost) if time::parse(&lost.time).is_some_and(|time| now < time + MEMORY_MILLIS) => Ok(()),
            Some(_) => Ok(optional_file::remove(path).map(drop)?),
        }
    }

    /// What its audit log says of the end of a sandbox.
    pub fn explain(&self, sandbox_id: String) -> LostSandbox {
        let last_line = self.0.audit_logs().read(&sandbox_id).and_then(|mut log| {
            log.seek_to_last(1)?;
            log.next_line()
        });
        let last = last_line.inspect_err(|error| tracing::debug!(%error, "no_audit_log")).ok().flatten();
        let last = last.and_then(|line| serde_json::from_slice::<serde_json::Value>(&line).ok());
        let Some(end) = last.filter(|record| record["event"] == END) else {
            let reason = "it has ended, and its audit log does not say why".into();
            return LostSandbox { sandbox_id, time: thawbox_state::now(), reason };
        };
        // The reason for a crash can name the host's paths.
        let mut public = REMOVALS.into_iter().map(|cause| EndReason::Removed(cause).to_string());
        let reason = public.find(|reason| end["reason"] == *reason).unwrap_or(CRASH_REASON.into());
        LostSandbox { sandbox_id, time: end["time"].as_str().unwrap_or_default().into(), reason }
    }

    fn write(&self, path: &Path, file: &SessionFile) -> Result<(), Error> {
        // It lists the folder that it is created in, which in `sessions` would take longer with every session.
        let mut pending = AtomicFile::new(self.0.path())?;
        pending.write_all(&serde_json::to_vec(file).expect("it has no maps")).io_context("write", path)?;
        Ok(pending.publish(path).map(drop)?)
    }

    fn folder(&self) -> PathBuf {
        self.0.path().join("sessions")
    }

    pub fn path(&self, tenant: &str, key: &str) -> PathBuf {
        self.folder().join(blake3::hash(format!("{tenant}/{key}").as_bytes()).to_hex().as_str())
    }
}

fn read(path: &Path) -> Result<Option<SessionFile>, Error> {
    let Some(json) = optional_file::read(path)? else { return Ok(None) };
    Ok(serde_json::from_slice(&json).io_context("read", path)?)
}

#[cfg(test)]
mod tests {
    use serde_json::json;
    use thawbox_audit::Source;

    use super::*;

    #[test]
    fn the_fixture_is_remembered_for_a_week() {
        let home = tempfile::tempdir().unwrap();
        let store = SessionStore(Home::new(home.path()));
        let path = store.path("red", "chat");
        fs::create_dir(store.folder()).unwrap();
        fs::write(&path, include_str!("../../fixtures/session-1.json")).unwrap();
        store.prune(&path, |_| false, MEMORY_MILLIS).unwrap();
        assert_eq!(store.loss("red", "chat").unwrap().unwrap().reason, "its lease ran out");
        assert_eq!(store.loss("blue", "chat").unwrap(), None);
        store.prune(&path, |_| false, MEMORY_MILLIS + 1000).unwrap();
        assert!(store.files().unwrap().is_empty());
    }

    #[test]
    fn a_loss_outlives_its_audit_log_and_names_no_path_of_the_host() {
        let home = tempfile::tempdir().unwrap();
        let store = SessionStore(Home::new(home.path()));
        for (id, reason, shown) in [
            ("00000000000a", "its lease ran out", "its lease ran out"),
            ("00000000000b", "cannot read /srv/private", CRASH_REASON),
        ] {
            store.bind("red", "chat", id).unwrap();
            let mut log = store.0.audit_logs().append(id, u64::MAX).unwrap();
            log.write(Source::Supervisor, END, json!({ "reason": reason }));
            store.prune(&store.path("red", "chat"), |_| false, time::now()).unwrap();
            fs::remove_dir_all(home.path().join("audit")).unwrap();
            let lost = store.loss("red", "chat").unwrap().unwrap();
            assert_eq!((lost.sandbox_id.as_str(), lost.reason.as_str()), (id, shown));
        }
    }
}
