//! A sandbox's folder in the hands of its one owner, who alone moves it from state to state.
//!
//! | The folder | The sandbox |
//! |---|---|
//! | is locked | has a supervisor |
//! | is not locked, and has `paused` | is paused |
//! | is not locked, and has `last-pause` | has crashed after a resume, and goes back to that pause |
//! | is not locked, and has neither | has crashed, and is removed |
//!
//! Each change of state is one rename, so a crash at any moment leaves one of these.

use std::fs::{self, File, TryLockError};
use std::path::Path;

use serde_json::json;
use thawbox_api::{Error, Rollback};
use thawbox_audit::Source;
use thawbox_store::{AtomicFile, IoContext};
use tokio::net::UnixListener;

use crate::home::{FileLock, NAMES, SANDBOXES, lock_file, sync, unless_missing};
use crate::sandbox_dir::{BASE, LAST_PAUSE, META, PAUSED, ROLLBACK, SERVER_RECORD, SOCKET, socket_in};
use crate::{SandboxDir, SandboxMeta, SnapshotMeta, SnapshotRecord};

/// Whoever tries the folder's lock holds this file's, so that one process's look is not mistaken for a supervisor.
const PROBE_LOCK: &str = "probe.lock";

/// What a sandbox's folder says of it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Status {
    /// A process has locked it: the sandbox is starting, running or ending.
    Supervised,
    /// It is stored, and has no process.
    Paused,
    /// There is no such sandbox.
    Gone,
}

/// A locked folder. Dropping it is the same as the death of its owner.
pub struct LockedSandboxDir {
    /// The folder.
    pub dir: SandboxDir,
    lock: FileLock,
}

impl LockedSandboxDir {
    /// Makes the folder of a new sandbox.
    pub(crate) fn create(
        dir: SandboxDir,
        meta: &SandboxMeta,
        server_record: Option<&[u8]>,
    ) -> Result<Self, Error> {
        Self::create_with(dir, |folder| {
            fs::write(folder.join(META), serde_json::to_vec(meta)?)?;
            server_record.map_or(Ok(()), |record| fs::write(folder.join(SERVER_RECORD), record))
        })
    }

    /// Makes a folder that appears with all that `write_files` puts in it.
    pub(crate) fn create_with(
        dir: SandboxDir,
        write_files: impl FnOnce(&Path) -> std::io::Result<()>,
    ) -> Result<Self, Error> {
        let hidden = dir.hidden_path();
        fs::create_dir(&hidden).io_context("create", &hidden)?;
        let lock = lock_file(File::open(&hidden), &hidden)?;
        let fill = || {
            write_files(&hidden)?;
            File::create(hidden.join(PROBE_LOCK))?;
            fs::rename(&hidden, &dir.path)
        };
        fill()
            .inspect_err(|_| log_failure(&hidden, fs::remove_dir_all(&hidden)))
            .io_context("create", &dir.path)?;
        Ok(Self { dir, lock })
    }

    /// Says what state `dir` is in, after it has dealt with a supervisor that has died. If the sandbox is paused,
    /// `take` gets the locked folder.
    pub(crate) fn probe(dir: &SandboxDir, take: impl FnOnce(Self)) -> Result<Status, Error> {
        let path = dir.path.join(PROBE_LOCK);
        let probe = File::open(&path).or_else(|_| File::create(&path));
        let Some(_probe) = unless_missing(lock_file(probe, &path))? else { return Ok(Status::Gone) };
        let Some(file) = unless_missing(File::open(&dir.path).io_context("open", &dir.path))? else {
            return Ok(Status::Gone);
        };
        match file.try_lock() {
            Ok(()) if dir.path.exists() => {}
            // Its owner has removed it just now.
            Ok(()) => return Ok(Status::Gone),
            Err(TryLockError::WouldBlock) => return Ok(Status::Supervised),
            Err(TryLockError::Error(cause)) => Err(cause).io_context("lock", &dir.path)?,
        }
        let locked = Self { dir: dir.clone(), lock: FileLock(file) };
        if !dir.is_paused() {
            const REASON: &str = "its supervisor died";
            let Some(rollback) = locked.roll_back(REASON)? else {
                return locked.remove(REASON).map(|()| Status::Gone);
            };
            locked.audit_rollback(&rollback);
            locked.clear_running_files();
        }
        take(locked);
        Ok(Status::Paused)
    }

    /// Opens the control socket.
    pub fn listen(&self) -> Result<UnixListener, Error> {
        let path = self.dir.path.join(SOCKET);
        // A supervisor that was killed just as it paused has left its socket.
        unless_missing(fs::remove_file(&path).io_context("remove", &path))?;
        Ok(UnixListener::bind(socket_in(&self.lock.0)).io_context("listen on", &path)?)
    }

    /// Keeps the files of `record` from being collected. Hold a [`crate::GcGuard`].
    pub fn set_base(&self, record: &SnapshotRecord) -> Result<(), Error> {
        let path = self.dir.path.join(BASE);
        Ok(fs::write(&path, record.encode()?).io_context("write", &path)?)
    }

    /// Makes the sandbox a paused one, which outlasts a power cut. Hold a [`crate::GcGuard`].
    ///
    /// If its guest `is_hung`, this pause may never resume, so the last one is kept too.
    pub fn set_paused(&self, record: &SnapshotRecord, is_hung: bool) -> Result<(), Error> {
        let SandboxDir { home, path, .. } = &self.dir;
        let home_path = home.path().to_owned();
        for file in
            [path.join(SERVER_RECORD), path.join(META), home.join(NAMES), home.join(SANDBOXES), home_path]
        {
            unless_missing(sync(&file))?;
        }
        // If it fails after its rename, the sandbox runs on, and must not seem to be paused.
        AtomicFile::write_whole(&path.join(PAUSED), &record.encode()?)
            .inspect_err(|_| self.remove_file(PAUSED))?;
        if !is_hung {
            self.remove_file(LAST_PAUSE);
        }
        self.remove_file(ROLLBACK);
        Ok(())
    }

    /// Makes a paused sandbox a running one. Its record stays, as its last pause.
    pub fn set_resumed(&self) -> Result<(), Error> {
        self.rename(PAUSED, LAST_PAUSE)?;
        // Without this, a power cut could undo the resume in silence.
        Ok(sync(&self.dir.path)
            .inspect_err(|_| log_failure(&self.dir.path, self.rename(LAST_PAUSE, PAUSED)))?)
    }

    /// Makes `record` the last pause of a sandbox that runs on. Hold a [`crate::GcGuard`].
    pub fn set_checkpoint(&self, record: &SnapshotRecord) -> Result<(), Error> {
        Ok(AtomicFile::write_whole(&self.dir.path.join(LAST_PAUSE), &record.encode()?)?)
    }

    /// Changes the last pause, if there is one, so that going back to it does not undo a restriction.
    pub fn amend_last_pause(&self, change: impl FnOnce(&mut SnapshotMeta)) -> Result<(), Error> {
        let path = self.dir.path.join(LAST_PAUSE);
        let Some(mut record) = SnapshotRecord::read(&path)? else { return Ok(()) };
        change(&mut record.meta);
        Ok(AtomicFile::write_whole(&path, &record.encode()?)?)
    }

    /// After a crash, makes the sandbox paused as it was at its last pause, if it has one.
    pub fn roll_back(&self, reason: &str) -> Result<Option<Rollback>, Error> {
        if !self.dir.has_last_pause() {
            return Ok(None);
        }
        let rollback = self.dir.describe_rollback(reason);
        let path = self.dir.path.join(ROLLBACK);
        log_failure(&path, fs::write(&path, json!(rollback).to_string()));
        log_failure(&path, sync(&path));
        self.rename(LAST_PAUSE, PAUSED)?;
        Ok(Some(rollback))
    }

    /// Records a rollback in the log of a supervisor that has died.
    pub(crate) fn audit_rollback(&self, rollback: &Rollback) {
        let SandboxDir { id, home, path } = &self.dir;
        let written = home.audit_logs().append(id, u64::MAX).map(|mut log| {
            log.write(Source::Supervisor, thawbox_audit::ROLLBACK, json!(rollback));
            log.write(Source::Supervisor, thawbox_audit::PAUSE, json!({}));
        });
        log_failure(path, written);
    }

    /// Gives up the folder of a sandbox that is paused.
    pub fn release(self) {
        self.clear_running_files();
    }

    fn clear_running_files(&self) {
        self.remove_file(SOCKET);
        self.remove_file(BASE);
        self.dir.home.mark_garbage();
    }

    /// The first step of a removal: from now on, no crash brings the sandbox back.
    pub fn forget_pauses(&self) -> Result<(), Error> {
        for path in [LAST_PAUSE, PAUSED].map(|name| self.dir.path.join(name)) {
            if unless_missing(fs::remove_file(&path).io_context("remove", &path))?.is_some() {
                self.dir.home.mark_garbage();
                sync(&self.dir.path)?;
            }
        }
        Ok(())
    }

    /// Removes the sandbox. If its audit log has no end yet, it gets one with this `reason`.
    pub fn remove(self, reason: &str) -> Result<(), Error> {
        let SandboxDir { id, home, path: _ } = &self.dir;
        self.forget_pauses()?;
        home.audit_logs().end(id, reason);
        // Nobody takes the name over while the folder exists.
        if let Some(link) = self.dir.meta().name.map(|name| home.join(NAMES).join(name))
            && fs::read_link(&link).is_ok_and(|target| target == Path::new(id))
        {
            log_failure(&link, fs::remove_file(&link));
        }
        self.delete_folder()
    }

    /// Takes the sandbox out of this home folder, and leaves its audit log as it is.
    pub fn delete_folder(self) -> Result<(), Error> {
        let SandboxDir { id: _, home, path } = &self.dir;
        let has_base = [BASE, PAUSED].iter().any(|name| path.join(name).exists());
        let hidden = self.dir.hidden_path();
        fs::rename(path, &hidden).or_else(|_| fs::remove_dir_all(path)).io_context("remove", path)?;
        log_failure(&hidden, unless_missing(fs::remove_dir_all(&hidden).io_context("remove", &hidden)));
        if has_base {
            home.mark_garbage();
        }
        Ok(())
    }

    fn rename(&self, from: &str, to: &str) -> Result<(), thawbox_store::Error> {
        let from = self.dir.path.join(from);
        fs::rename(&from, self.dir.path.join(to)).io_context("rename", &from)
    }

    fn remove_file(&self, name: &str) {
        let path = self.dir.path.join(name);
        log_failure(&path, unless_missing(fs::remove_file(&path).io_context("remove", &path)));
    }
}

/// For a step whose failure leaves something untidy, but loses nothing.
pub(crate) fn log_failure<T>(path: &Path, result: Result<T, impl std::fmt::Display>) {
    if let Err(error) = result {
        tracing::warn!(path = %path.display(), %error, "cannot tidy up");
    }
}
