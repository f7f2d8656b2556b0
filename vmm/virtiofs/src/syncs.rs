//! Syncs, which can take seconds and so run on another thread. Meanwhile their requests wait.
//!
//! A saved VM holds only the request, which starts its sync again in a restored one.

use std::collections::BTreeMap;
use std::os::fd::{AsFd, OwnedFd};
use std::sync::{Arc, OnceLock};

use rustix::fs;
use rustix::io::{Errno, fcntl_dupfd_cloexec};
use zerocopy::IntoBytes;

use crate::abi::{Body, FsyncIn, InHeader, SYNC_DATA_ONLY, TransferIn, opcode};
use crate::volume::Volume;
use crate::{MAX_PENDING, Outcome, Result, Server, host, put};

/// A flag of thawbox's own, for an `FSYNC` that stands for a synchronous write. Its padding holds that write's length.
const ENDS_WRITE: u32 = 1 << 31;

type SyncResult = Arc<OnceLock<Result<()>>>;

/// A sync that has yet to run. Jobs must run in order.
pub struct SyncJob {
    files: Vec<Result<OwnedFd>>,
    call: fn(OwnedFd) -> Result<()>,
    result: SyncResult,
}

#[derive(Default)]
pub struct Syncs {
    /// By request.
    started: BTreeMap<u64, SyncResult>,
    pub jobs: Vec<SyncJob>,
}

impl SyncJob {
    /// It blocks. A file that fails does not keep the others from being synced.
    pub fn run(self) {
        let results = self.files.into_iter().map(|file| file.and_then(self.call));
        let _ = self.result.set(results.fold(Ok(()), Result::and));
    }
}

impl Syncs {
    /// Forgets the results that no request may come back for.
    pub fn forget_finished(&mut self) {
        self.started.retain(|_, result| result.get().is_none());
    }
}

impl Server {
    /// Answers a write, or for a synchronous one, has an `FSYNC` wait in its place. Linux leaves those to the server when
    /// a write bypasses its cache, as all do here.
    pub(crate) fn finish_write(
        &mut self,
        header: &InHeader,
        write: &TransferIn,
        written: u32,
        output: &mut Vec<u8>,
    ) -> Result<Outcome> {
        let flags = match write.flags as i32 & libc::O_SYNC {
            0 => {
                put(output, [written, 0]);
                return Ok(Outcome::Reply);
            }
            libc::O_DSYNC => ENDS_WRITE | SYNC_DATA_ONLY,
            _ => ENDS_WRITE,
        };
        let header = InHeader { opcode: opcode::FSYNC, ..*header };
        let sync = FsyncIn { handle: write.handle, flags, padding: written };
        self.start_sync(&header, &sync)?;
        Ok(Outcome::wait(&header, sync.as_bytes()))
    }

    /// Serves `FSYNC`, `FSYNCDIR` and `SYNCFS`.
    pub(crate) fn sync(
        &mut self,
        header: &InHeader,
        mut body: Body,
        output: &mut Vec<u8>,
    ) -> Result<Outcome> {
        let request: FsyncIn = if header.opcode == opcode::FSYNC { body.take()? } else { FsyncIn::default() };
        if !self.syncs.started.contains_key(&header.unique) {
            self.start_sync(header, &request)?;
        }
        let Some(&result) = self.syncs.started[&header.unique].get() else {
            return Ok(Outcome::wait(header, request.as_bytes()));
        };
        self.syncs.started.remove(&header.unique);
        for volume in self.volumes.iter_mut().filter(|_| header.opcode == opcode::SYNCFS && result.is_err()) {
            volume.mark_dirty();
        }
        if request.flags & ENDS_WRITE != 0 {
            put(output, [request.padding, 0]);
        }
        result.map(|()| Outcome::Reply)
    }

    fn start_sync(&mut self, header: &InHeader, request: &FsyncIn) -> Result<()> {
        if self.syncs.started.len() >= MAX_PENDING {
            return Err(Errno::IO);
        }
        let files = match header.opcode {
            opcode::FSYNC => vec![fcntl_dupfd_cloexec(self.file(request.handle)?, 0)],
            opcode::FSYNCDIR => vec![host::open_folder(self.locate_folder(header.node)?.file.as_fd())],
            _ => self.volumes.iter_mut().filter_map(Volume::open_to_sync).collect(),
        };
        let call = match header.opcode {
            opcode::SYNCFS => fs::syncfs,
            _ if request.flags & SYNC_DATA_ONLY != 0 => fs::fdatasync,
            _ => fs::fsync,
        };
        let result = Arc::clone(self.syncs.started.entry(header.unique).or_default());
        self.syncs.jobs.push(SyncJob { files, call, result });
        Ok(())
    }
}
