//! The folder in shared memory where clients find the brokers of one cache folder.
//!
//! `IDENTITY.sock` takes clients once its emulated host has booted. Each broker also has `PID.log`, and
//! `PID.stop`, on which one byte asks it to stop and the end of the connection means that QEMU is gone.
//! Files are created, and those of dead brokers removed, only under a lock on the folder.

use std::fs::{self, File, TryLockError};
use std::io::{self, Read, Write};
use std::os::unix::fs::MetadataExt;
use std::os::unix::net::UnixStream;
use std::path::{Path, PathBuf};

use thawbox_store::{Cache, Digest, IoContext, Progress, create_private, shared_memory_folder};

use crate::Error;

pub(crate) struct BrokerDir {
    folder: PathBuf,
}

/// Held while brokers are started or stopped.
pub(crate) struct BrokerDirLock<'a> {
    folder: &'a Path,
    lock: File,
}

impl BrokerDir {
    pub(crate) fn of(cache: &Cache) -> Result<Self, Error> {
        let folder: PathBuf = cache.folder().components().collect();
        let name = Digest::of(folder.as_os_str().as_encoded_bytes());
        Ok(Self { folder: shared_memory_folder()?.join(format!("emulator-{}", short(&name))) })
    }

    pub(crate) fn socket(&self, identity: &Digest) -> PathBuf {
        self.folder.join(format!("{}.sock", short(identity)))
    }

    /// This process's socket for requests to stop.
    pub(crate) fn stop_socket(&self) -> PathBuf {
        self.folder.join(format!("{}.stop", std::process::id()))
    }

    /// This process's log.
    pub(crate) fn log(&self) -> PathBuf {
        self.stop_socket().with_extension("log")
    }

    pub(crate) fn lock(&self, progress: Progress) -> Result<BrokerDirLock<'_>, Error> {
        // Whoever holds the lock removes the folder if it is empty, and then it has to be made anew.
        loop {
            create_private(&self.folder)?;
            let lock = match File::open(&self.folder) {
                Err(error) if error.kind() == io::ErrorKind::NotFound => continue,
                opened => opened.io_context("open", &self.folder)?,
            };
            if let Err(TryLockError::WouldBlock) = lock.try_lock() {
                progress("waiting for another process to start the emulated host");
            }
            lock.lock().io_context("lock", &self.folder)?;
            if let Some(locked) = self.if_current(lock) {
                return Ok(locked);
            }
        }
    }

    /// Removes the folder if it is empty, unless someone holds the lock, who will then do so.
    pub(crate) fn remove_if_empty(&self) {
        if let Ok(lock) = File::open(&self.folder)
            && lock.try_lock().is_ok()
        {
            drop(self.if_current(lock));
        }
    }

    fn if_current(&self, lock: File) -> Option<BrokerDirLock<'_>> {
        let removed = lock.metadata().is_ok_and(|metadata| metadata.nlink() == 0);
        (!removed).then(|| BrokerDirLock { folder: &self.folder, lock })
    }
}

impl BrokerDirLock<'_> {
    /// A descriptor that keeps the lock held if this process dies.
    pub(crate) fn duplicate(&self) -> Result<File, Error> {
        Ok(self.lock.try_clone().io_context("lock", self.folder)?)
    }

    /// Removes what dead brokers have left.
    pub(crate) fn remove_stale_files(&self) {
        for path in self.files() {
            let owner = if has_extension(&path, "log") { path.with_extension("stop") } else { path.clone() };
            if !is_listening(&owner) {
                remove_file(&path);
            }
        }
    }

    pub(crate) fn stop_all(&self) -> Result<(), Error> {
        for path in self.files().filter(|path| has_extension(path, "stop")) {
            let mut broker = match UnixStream::connect(&path) {
                Err(error) if means_absent(&error) => continue,
                connected => connected.io_context("connect to", &path)?,
            };
            // An error, too, means that the broker has gone.
            let _ = broker.write_all(&[0]).and_then(|()| broker.read_to_end(&mut Vec::new()));
        }
        self.remove_stale_files();
        Ok(())
    }

    fn files(&self) -> impl Iterator<Item = PathBuf> {
        fs::read_dir(self.folder).into_iter().flatten().flatten().map(|entry| entry.path())
    }
}

impl Drop for BrokerDirLock<'_> {
    fn drop(&mut self) {
        // It fails while any broker has files there.
        let _ = fs::remove_dir(self.folder);
        if let Err(error) = self.lock.unlock() {
            tracing::warn!(%error, folder = ?self.folder, "cannot unlock the brokers' folder");
        }
    }
}

/// Removes a broker's file, if it is there. One that stays is removed again before the next start.
pub(crate) fn remove_file(path: &Path) {
    if let Err(error) = fs::remove_file(path)
        && error.kind() != io::ErrorKind::NotFound
    {
        tracing::warn!(%error, ?path, "cannot remove a broker's file");
    }
}

pub(crate) fn is_listening(socket: &Path) -> bool {
    !UnixStream::connect(socket).is_err_and(|error| means_absent(&error))
}

/// Whether a failure to connect shows that no broker listens there.
pub(crate) fn means_absent(error: &io::Error) -> bool {
    matches!(error.kind(), io::ErrorKind::NotFound | io::ErrorKind::ConnectionRefused)
}

fn has_extension(path: &Path, extension: &str) -> bool {
    path.extension().is_some_and(|actual| actual == extension)
}

/// A socket's whole path must fit in 107 bytes.
fn short(digest: &Digest) -> String {
    digest.to_string()[..16].to_owned()
}
