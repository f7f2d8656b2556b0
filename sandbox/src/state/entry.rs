//! One sandbox's folder.

use std::fs::{self, File, TryLockError};
use std::io;
use std::os::fd::AsRawFd;
use std::path::{Path, PathBuf};

use serde::{Deserialize, Serialize};
use thawbox_audit::Logs;
use thawbox_store::{Draft, IoContext};
use tokio::net::{UnixListener, UnixStream};

use super::Record;
use crate::Error;

const LABEL: &str = "label.json";
/// What a server keeps about one of its sandboxes.
const ANNOTATION: &str = "served.json";
const SOCKET: &str = "control";
/// The record of a paused sandbox. With it, the folder is kept although nobody locks it.
const PAUSED: &str = "paused";
/// The record of what a running sandbox last started from or saved, whose files its next save shares.
const BASE: &str = "base";

/// What listings say about a sandbox, whether or not it runs.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct Label {
    pub name: Option<String>,
    pub tenant: Option<String>,
    pub image: String,
    pub cpus: u8,
    pub memory: u64,
    pub disk: u64,
    pub created: String,
}

/// A sandbox's folder, as anyone may see it.
#[derive(Clone, Debug)]
pub struct Folder {
    pub id: String,
    pub(super) path: PathBuf,
    pub(super) logs: Logs,
}

/// A locked folder. Dropping it removes the folder, unless its sandbox is paused.
pub struct Entry {
    pub folder: Folder,
    /// What the audit log gives as the reason, if the folder is removed before the log has an end.
    pub epitaph: String,
    lock: File,
}

impl Folder {
    /// A label that is lost must not keep a sandbox from being listed, resumed or removed.
    pub fn label(&self) -> Label {
        fs::read(self.path.join(LABEL))
            .ok()
            .and_then(|json| serde_json::from_slice(&json).ok())
            .unwrap_or_default()
    }

    pub fn annotation(&self) -> Option<Vec<u8>> {
        fs::read(self.path.join(ANNOTATION)).ok()
    }

    /// It must outlast a power cut only once the sandbox does.
    pub fn annotate(&self, text: &[u8]) -> Result<(), Error> {
        let path = self.path.join(ANNOTATION);
        if self.is_paused() {
            return Ok(Draft::write_whole(&path, text)?);
        }
        let draft = path.with_extension("new");
        Ok(fs::write(&draft, text).and_then(|()| fs::rename(&draft, &path)).doing("write", &path)?)
    }

    pub fn is_paused(&self) -> bool {
        self.path.join(PAUSED).exists()
    }

    pub fn paused_record(&self) -> Result<Option<Record>, Error> {
        Record::read(&self.path.join(PAUSED))
    }

    /// A running sandbox has its files open, so it loses nothing if this is lost.
    pub fn base_record(&self) -> Option<Record> {
        Record::read(&self.path.join(BASE)).ok().flatten()
    }

    /// Connects to the supervisor.
    pub async fn connect(&self) -> io::Result<UnixStream> {
        let folder = File::open(&self.path)?;
        UnixStream::connect(socket_in(&folder)).await
    }

    /// Takes the folder, unless a supervisor has it or it is gone.
    pub(super) fn lock(&self) -> Result<Option<Entry>, Error> {
        let lock = match File::open(&self.path).doing("open", &self.path) {
            Err(error) if error.is_not_found() => return Ok(None),
            lock => lock?,
        };
        match lock.try_lock() {
            Ok(()) => Ok(Some(Entry { folder: self.clone(), epitaph: "its supervisor died".into(), lock })),
            Err(TryLockError::WouldBlock) => Ok(None),
            Err(TryLockError::Error(cause)) => Ok(Err(cause).doing("lock", &self.path)?),
        }
    }
}

impl Entry {
    pub(super) fn write_label(&self, label: &Label) -> Result<(), Error> {
        let path = self.folder.path.join(LABEL);
        Ok(serde_json::to_vec(label)
            .map_err(io::Error::from)
            .and_then(|json| fs::write(&path, json))
            .doing("write", &path)?)
    }

    pub fn listen(&self) -> Result<UnixListener, Error> {
        let path = self.folder.path.join(SOCKET);
        // A supervisor that was killed just as it paused has left its socket.
        let _ = fs::remove_file(&path);
        Ok(UnixListener::bind(socket_in(&self.lock)).doing("listen on", &path)?)
    }

    /// Keeps the files of `record` from being collected. The library must be pinned.
    pub fn set_base(&self, record: &Record) -> Result<(), Error> {
        let path = self.folder.path.join(BASE);
        Ok(fs::write(&path, record.encode()?).doing("write", &path)?)
    }

    /// Makes the folder outlive its supervisor, and a power cut. The library must be pinned.
    pub fn set_paused(&self, record: &Record) -> Result<(), Error> {
        let [label, annotation] = [LABEL, ANNOTATION].map(|name| self.folder.path.join(name));
        for path in Some(annotation.as_path())
            .filter(|path| path.exists())
            .into_iter()
            .chain(label.ancestors().take(4))
        {
            File::open(path).and_then(|file| file.sync_all()).doing("sync", path)?;
        }
        Ok(Draft::write_whole(&self.folder.path.join(PAUSED), &record.encode()?)?)
    }

    pub fn clear_paused(&self) -> Result<(), Error> {
        let path = self.folder.path.join(PAUSED);
        Ok(fs::remove_file(&path).doing("remove", &path)?)
    }

    /// Whether the sandbox has ever had files in the library.
    pub fn has_base(&self) -> bool {
        self.folder.path.join(BASE).exists()
    }
}

impl Drop for Entry {
    fn drop(&mut self) {
        // What cannot be removed now is tried again by the next command.
        if self.folder.is_paused() {
            [SOCKET, BASE].into_iter().for_each(|name| drop(fs::remove_file(self.folder.path.join(name))));
        } else {
            self.folder.logs.conclude(&self.folder.id, &self.epitaph);
            let _ = fs::remove_dir_all(&self.folder.path);
        }
        // A child that another thread is just spawning shares the descriptor, and would keep the lock.
        let _ = self.lock.unlock();
    }
}

/// A socket's path may have only 107 bytes, and a home folder's can be longer.
fn socket_in(folder: &File) -> PathBuf {
    Path::new("/proc/self/fd").join(folder.as_raw_fd().to_string()).join(SOCKET)
}
