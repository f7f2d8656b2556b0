//! Runs a supervisor's monitors on the emulated host.

use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use thawbox_guest_protocol::agent::{self, Op, Reply, Request};
use thawbox_protocol::message::asynchronous::{receive, send};
use thawbox_protocol::monitor::Job;
use thawbox_protocol::text::printable;
use thawbox_store::{Cache, Digest};
use thawbox_vmm_client::{
    Error, HostFuture, MonitorHost, MonitorLauncher, Reporter, SpawnedMonitor, spawn_blocking,
};

use crate::qemu::QemuSpec;
use crate::{Emulator, Grant, SCRATCH_FOLDER, immutable_path};

impl MonitorHost for Emulator {
    fn immutable_path(&self, path: &Path) -> PathBuf {
        immutable_path(path)
    }

    fn scratch_folder<'a>(&self, _: &'a Cache) -> &'a Path {
        Path::new(SCRATCH_FOLDER)
    }

    /// It changes with QEMU's binary, its CPU model and the host kernel, which is fetched if need be.
    fn cpu_identity<'a>(&'a self, progress: &'a Reporter) -> HostFuture<'a, Digest> {
        Box::pin(async {
            if !self.is_prepared() {
                let emulator = self.clone();
                let progress = progress.clone();
                spawn_blocking(move || emulator.prepare(&*progress)).await?;
            }
            Ok(QemuSpec::find(&self.cache)?.cpu_identity())
        })
    }

    fn is_running(&self) -> bool {
        Emulator::is_running(self)
    }

    /// The emulated host's init kills the monitor when the stream is closed.
    fn spawn<'a>(&'a self, launcher: &'a MonitorLauncher, job: &'a Job) -> HostFuture<'a, SpawnedMonitor> {
        Box::pin(async {
            // A copy that is named by its content can be cached there, and still never be stale.
            let program = immutable_path(&launcher.cache.copy_of(&launcher.monitor)?.path);
            let mut grants = grants_for(job);
            grants.push(Grant::immutable(&program));
            let mut stream = self.connect_with(&grants, &*launcher.progress).await?;
            let program = program.as_os_str().as_bytes().to_vec().into();
            let request = Request { version: agent::VERSION, init: None, op: Op::Splice { program } };
            let failed = |cause| Error::System("start a monitor on the emulated host", cause);
            send(&mut stream, &request).await.map_err(failed)?;
            match receive(&mut stream).await.map_err(failed)? {
                Reply::Done => Ok((stream, None)),
                Reply::Failed(failure) => Err(Error::Refused(printable(&failure.message))),
                _ => Err(Error::Protocol("emulated host")),
            }
        })
    }
}

impl From<crate::Error> for Error {
    fn from(error: crate::Error) -> Self {
        Self::Host(Box::new(error))
    }
}

/// The files that a monitor opens for `job`.
fn grants_for(job: &Job) -> Vec<Grant> {
    let (storage, mut files) = match job {
        Job::Boot(boot) => (&boot.storage, vec![&boot.kernel, &boot.initramfs]),
        Job::Restore(restore) => (&restore.storage, Vec::new()),
        Job::Probe | Job::Fill(_) | Job::Evict { .. } | Job::Check(_) => return Vec::new(),
    };
    files.push(&storage.image);
    files.extend(&storage.disk_layers);
    let files = files.into_iter().map(|path| Grant::immutable(path.as_ref()));
    files.chain(storage.volumes.iter().map(Grant::volume)).collect()
}
