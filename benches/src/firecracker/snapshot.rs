//! A snapshot of Firecracker's, and what is timed in its restores. Its disk is copied before the clock starts.

use std::fs;
use std::io;
use std::path::{Path, PathBuf};
use std::process::Stdio;
use std::sync::Arc;
use std::time::Instant;

use futures_util::future::try_join_all;
use thawbox_store::IoContext;

use super::pager::{MemoryFile, Pager};
use super::process::{MEMORY, Process, ProcessDir, STATE};
use super::{DISK, Pages, Peer, agent};
use crate::Error;
use crate::plan::{ECHO, owned};
use crate::report::Sample;

pub struct PeerSnapshot {
    peer: Peer,
    dir: ProcessDir,
    /// It stays mapped, so that no restore with huge pages pays for that.
    memory: Arc<MemoryFile>,
}

/// A restored guest. Dropping it kills Firecracker.
pub struct PeerGuest(Process);

impl PeerSnapshot {
    /// Saves a guest, which carries on.
    pub(super) async fn take(peer: &Peer, process: &mut Process) -> Result<Self, Error> {
        let dir = ProcessDir::new(&peer.parent)?;
        process.save("Full").await?;
        copy_disk(&process.dir, &dir)?;
        for name in [STATE, MEMORY] {
            fs::rename(process.dir.path(name), dir.path(name)).io_context("move", process.dir.path(name))?;
        }
        process.resume().await?;
        let memory = MemoryFile::map(&dir.path(MEMORY)).io_context("map", dir.path(MEMORY))?;
        Ok(Self { peer: peer.clone(), dir, memory: memory.into() })
    }

    /// What a restore reads. None of it is mapped afterwards, so it can be evicted from the page cache.
    pub fn release_files(&self) -> Result<[PathBuf; 3], Error> {
        self.memory.release().io_context("unmap", self.dir.path(MEMORY))?;
        Ok([self.dir.path(STATE), self.dir.path(MEMORY), self.peer.boot_spec.image.path.clone()])
    }

    /// Starts `count` at once, and ends none until all have answered.
    pub async fn time_restores(
        &self,
        pages: Pages,
        argv: &[String],
        count: usize,
    ) -> Result<Vec<Sample>, Error> {
        let dirs = (0..count).map(|_| self.dir_for_restore(pages)).collect::<Result<Vec<_>, _>>()?;
        let began = Instant::now();
        let start = async |dir| {
            let process = self.restore(dir, false).await?;
            agent::time_command(&process, argv, began).await.map(|sample| (process, sample))
        };
        let mut samples = Vec::new();
        for (mut process, sample) in try_join_all(dirs.into_iter().map(start)).await? {
            process.end().await?;
            samples.push(sample);
        }
        Ok(samples)
    }

    /// Times a diff snapshot after `argv` has run. Tracking dirty pages would undo what huge pages gain.
    pub async fn time_diff(&self, argv: &[String]) -> Result<[Sample; 1], Error> {
        let mut process = self.restore(self.dir_for_restore(Pages::Ordinary)?, true).await?;
        agent::run(&process, argv, agent::START_INIT).await?;
        let sample = process.time_diff().await?;
        process.end().await.map(|()| [sample])
    }

    pub async fn time_teardown(&self) -> Result<[Sample; 1], Error> {
        let guest = self.start(Pages::Ordinary).await?;
        let began = Instant::now();
        guest.end().await.map(|()| [Sample::time(began.elapsed(), &[])])
    }

    /// Returns once it has run `echo`.
    pub async fn start(&self, pages: Pages) -> Result<PeerGuest, Error> {
        let process = self.restore(self.dir_for_restore(pages)?, false).await?;
        agent::run(&process, &owned(ECHO), agent::START_INIT).await?;
        Ok(PeerGuest(process))
    }

    fn dir_for_restore(&self, pages: Pages) -> Result<ProcessDir, Error> {
        let mut dir = ProcessDir::new(&self.peer.parent)?;
        copy_disk(&self.dir, &dir)?;
        if pages == Pages::Huge {
            dir.pager =
                Some(Pager::start(&dir, self.memory.clone()).map_err(Error::system("start a pager"))?);
        }
        Ok(dir)
    }

    async fn restore(&self, dir: ProcessDir, track_dirty_pages: bool) -> Result<Process, Error> {
        let mut process = dir.spawn(&self.peer.program, Stdio::null())?;
        process.send_load(&self.dir.path(""), track_dirty_pages).await?;
        process.confirm().await.map(|()| process)
    }
}

impl PeerGuest {
    pub async fn upload(&self, source: &Path, destination: &str) -> Result<(), Error> {
        agent::upload(&self.0, source, destination).await
    }

    pub async fn download(&self, source: &str, destination: &Path) -> Result<(), Error> {
        agent::download(&self.0, source, destination).await
    }

    pub async fn end(mut self) -> Result<(), Error> {
        self.0.end().await
    }
}

fn copy_disk(from: &ProcessDir, to: &ProcessDir) -> Result<(), Error> {
    let mut copy = std::process::Command::new("cp");
    let status = copy.arg("--sparse=always").arg(from.path(DISK)).arg(to.path(DISK)).status();
    let copied =
        status.and_then(|status| status.success().then_some(()).ok_or(io::Error::other("cp failed")));
    Ok(copied.io_context("copy", from.path(DISK))?)
}
