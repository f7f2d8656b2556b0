//! Checkpoints: snapshots that last as long as this process.
//!
//! They are named `mcp-OWNER-NUMBER`, and their process locks the file `mcp/OWNER` in the home folder. A file
//! that nobody locks stands for checkpoints that a killed process has left.

use std::fs::{self, File};
use std::io;
use std::path::{Path, PathBuf};

use thawbox_sandbox::{Error as SandboxError, Host, Sandbox};

use crate::Error;

const MAX_CHECKPOINTS: usize = 100;

#[derive(Clone)]
pub struct Checkpoint {
    /// What the client calls it.
    pub name: String,
    pub snapshot: String,
}

#[derive(Default)]
pub struct Checkpoints {
    claim: Option<Claim>,
    /// Oldest first.
    saved: Vec<Checkpoint>,
    last_number: u64,
}

/// The right to the snapshots of one owner.
struct Claim {
    owner: String,
    _lock: File,
}

impl Checkpoints {
    /// Replaces the checkpoint that has this name, once the new one is whole. Returns the name.
    pub async fn save(
        &mut self,
        host: &Host,
        sandbox: &Sandbox,
        name: Option<String>,
    ) -> Result<String, Error> {
        let position = |name: &str| self.saved.iter().position(|checkpoint| checkpoint.name == name);
        let replaced = name.as_deref().and_then(position);
        if replaced.is_none() && self.saved.len() >= MAX_CHECKPOINTS {
            return Err(Error::TooManyCheckpoints(MAX_CHECKPOINTS));
        }
        let mut numbered = (self.last_number + 1..).map(|number| format!("checkpoint-{number}"));
        let name = name.or_else(|| numbered.find(|name| position(name).is_none())).unwrap_or_default();
        let claim = self.claim.take().map_or_else(|| Claim::new(host, sandbox.id()), Ok)?;
        let snapshot = format!("{}{}", self.claim.insert(claim).prefix(), self.last_number + 1);
        host.save(sandbox, &snapshot, true).await?;
        self.last_number += 1;
        self.saved.push(Checkpoint { name: name.clone(), snapshot });
        if let Some(index) = replaced {
            // What cannot be removed now goes with the rest at the end.
            let _ = host.remove_snapshot(&self.saved.remove(index).snapshot).await;
        }
        Ok(name)
    }

    /// The checkpoint with this name, or else the one that was saved last.
    pub fn find(&self, name: Option<&str>) -> Result<Checkpoint, Error> {
        let latest = self.saved.last().ok_or(Error::NoCheckpoints)?;
        let Some(name) = name else { return Ok(latest.clone()) };
        self.saved.iter().find(|checkpoint| checkpoint.name == name).cloned().ok_or_else(|| {
            let names = self.saved.iter().map(|checkpoint| checkpoint.name.clone());
            Error::NoSuchCheckpoint(name.into(), names.collect())
        })
    }

    pub async fn clear(&mut self, host: &Host) -> Result<(), Error> {
        self.saved.clear();
        match self.claim.take() {
            Some(claim) => claim.clear(host).await,
            None => Ok(()),
        }
    }
}

/// Removes the checkpoints of processes that have died.
pub async fn clear_abandoned(host: &Host) -> Result<(), Error> {
    let folder = folder(host);
    let claims = match Claim::abandoned(&folder) {
        Err(cause) if cause.kind() == io::ErrorKind::NotFound => return Ok(()),
        claims => claims.map_err(|cause| Error::Claim(folder, cause))?,
    };
    for claim in claims {
        claim.clear(host).await?;
    }
    Ok(())
}

impl Claim {
    fn new(host: &Host, owner: &str) -> Result<Self, Error> {
        let folder = folder(host);
        let create = || {
            fs::create_dir_all(&folder)?;
            let _turn = take_turn(&folder)?;
            let lock = File::create_new(folder.join(owner))?;
            lock.lock().map(|()| Self { owner: owner.into(), _lock: lock })
        };
        create().map_err(|cause| Error::Claim(folder.join(owner), cause))
    }

    fn abandoned(folder: &Path) -> io::Result<Vec<Self>> {
        let _turn = take_turn(folder)?;
        let adopt = |entry: fs::DirEntry| {
            let lock = File::open(entry.path()).ok().filter(|file| file.try_lock().is_ok())?;
            Some(Self { owner: entry.file_name().into_string().ok()?, _lock: lock })
        };
        Ok(fs::read_dir(folder)?.flatten().filter_map(adopt).collect())
    }

    fn prefix(&self) -> String {
        format!("mcp-{}-", self.owner)
    }

    /// The file goes last, so that another process finishes the work if this one cannot.
    async fn clear(self, host: &Host) -> Result<(), Error> {
        let prefix = self.prefix();
        for snapshot in host.snapshots().await?.iter().filter(|snapshot| snapshot.name.starts_with(&prefix)) {
            match host.remove_snapshot(&snapshot.name).await {
                Ok(()) | Err(SandboxError::NotFound(..)) => {}
                Err(error) => return Err(error.into()),
            }
        }
        let _ = fs::remove_file(folder(host).join(&self.owner));
        Ok(())
    }
}

fn folder(host: &Host) -> PathBuf {
    host.home().join("mcp")
}

/// Keeps a file that is not locked yet from being taken for one that is locked no more.
fn take_turn(folder: &Path) -> io::Result<File> {
    File::open(folder).and_then(|file| file.lock().map(|()| file))
}
