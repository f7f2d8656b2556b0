//! Writes that have not reached the store. They are tried again until they do, and are listed in reports.

use std::collections::HashSet;
use std::path::PathBuf;
use std::sync::PoisonError;
use std::thread;
use std::time::{Duration, Instant};

use fuser::{INodeNo, Notifier};
use rustix::io::Errno;
use thawbox_protocol::lock;

use super::Server;
use super::failures::Failure;
use super::node::{Node, Unsent};
use crate::procfs;
use crate::s3fs::control::UploadReport;

const TICK: Duration = Duration::from_secs(1);
/// No retry begins this soon after a flush. A snapshot may follow, and a restored guest would repeat the upload.
const QUIET_AFTER_FLUSH: Duration = Duration::from_secs(10);
/// After so many uploads have ended in EIO, a flush takes the store to be down, and tries no more files.
const MAX_OUTAGES: usize = 3;
/// How long the release of a closed file may take to arrive, and how often a check looks for it.
const RELEASE_TIMEOUT: Duration = Duration::from_secs(5);
const RELEASE_POLL: Duration = Duration::from_millis(5);

/// Whether the file has only been emptied so far, and someone may still write its new content.
fn is_open_truncation(node: &Node) -> bool {
    node.unsent == Unsent::Truncation && node.writers > 0
}

impl Server {
    /// Repeats failed uploads, until the mount is dropped. It sleeps while there are none.
    pub fn retry(&self) {
        loop {
            let idle = self
                .retry_signal
                .wait_while(self.table(), |table| table.failures.is_empty() && !table.is_dropped);
            if idle.unwrap_or_else(PoisonError::into_inner).is_dropped {
                return;
            }
            thread::sleep(TICK);
            let failed = Vec::from_iter(self.table().failures.keys().copied());
            for id in failed {
                let quiet_until = lock(&self.quiet_until);
                if *quiet_until <= Instant::now() {
                    self.upload_if(id, |_, last| last.is_some_and(|last| last.time.elapsed() >= last.delay));
                }
            }
        }
    }

    /// Uploads every file that has unsent writes, and names those that still have.
    pub fn flush(&self, kernel: &Notifier) -> UploadReport {
        let mut quiet_until = lock(&self.quiet_until);
        // A move that is under way must neither be cut short, nor be made again by a restored copy.
        drop(self.paths.write());
        let table = self.table();
        let mut written = table.select(Node::is_pinned);
        // No file that always fails can keep the others from being tried.
        written.sort_by_key(|id| table.failures.get(id).map(|last| last.time));
        drop(table);
        for id in &written {
            // Unlike a sync, this waits until the pages that were changed through a mapping have arrived.
            let _ = kernel.inval_inode(INodeNo(*id), 0, 0);
        }
        let is_truncated = |node: &Node| node.is_dirty() && node.unsent == Unsent::Truncation;
        let truncated = self.table().select(is_truncated);
        let open = if truncated.is_empty() { HashSet::new() } else { self.files_open_for_writing() };
        let mut report = UploadReport::default();
        let mut outages = 0;
        for id in written {
            // Its replacement has yet to be written, so the old object stays.
            let is_wanted = |node: &Node| node.is_dirty() && !(is_truncated(node) && open.contains(&id));
            let errno = if outages < MAX_OUTAGES {
                self.upload_if(id, |node, _| is_wanted(node))
            } else {
                self.table().node(id).is_ok_and(|node| is_wanted(node)).then_some(Errno::IO)
            };
            if let Some(errno) = errno {
                outages += usize::from(errno == Errno::IO);
                report.add_unsent(self.table().path(id).unwrap_or_default(), errno.raw_os_error());
            }
        }
        *quiet_until = Instant::now() + QUIET_AFTER_FLUSH;
        report
    }

    /// Names the files that were written since `began` and could not be stored, and the conflicts.
    ///
    /// Linux does not wait for the release of a file, at which a truncation or the writes through a mapping are
    /// uploaded. This does. It leaves out the files that some other process still writes or is closing.
    pub fn check(&self, began: Instant) -> UploadReport {
        let is_recent = |node: &Node| node.is_dirty() && node.written >= began;
        let recent = self.table().select(is_recent);
        let open = if recent.is_empty() { HashSet::new() } else { self.files_open_for_writing() };
        let mut report = UploadReport::default();
        for id in recent {
            let mut table = self.table();
            let is_released = !open.contains(&id) && table.node(id).is_ok_and(|node| node.syncs == 0);
            let mut errno = table.failures.get(&id).map(|last| last.errno);
            drop(table);
            if is_released && errno.is_none() {
                self.await_release_of_truncation(id);
                errno = self.upload_if(id, |node, last| last.is_none() && !is_open_truncation(node));
            }
            if let Some(errno) = errno {
                report.add_unsent(self.table().path(id).unwrap_or_default(), errno.raw_os_error());
            }
        }
        for conflict in &mut self.table().conflicts {
            if !std::mem::replace(&mut conflict.is_reported, true) || conflict.time >= began {
                report.conflicts.push((conflict.path.clone(), conflict.copy.clone()));
            }
        }
        report
    }

    /// A scan of `/proc` misses a descriptor that is being opened or moved, so only the release shows that no bytes
    /// will follow a truncation. This waits for it, unless a later scan finds the descriptor.
    fn await_release_of_truncation(&self, id: u64) {
        let began = Instant::now();
        let is_pending = || self.table().node(id).is_ok_and(|node| is_open_truncation(node));
        while is_pending()
            && began.elapsed() < RELEASE_TIMEOUT
            && !self.files_open_for_writing().contains(&id)
        {
            thread::sleep(RELEASE_POLL);
        }
    }

    /// Once no other upload of the file is under way, makes one if `is_due`. Returns why the last has failed.
    fn upload_if(&self, id: u64, is_due: impl Fn(&Node, Option<Failure>) -> bool) -> Option<Errno> {
        let _paths = self.lock_paths();
        let staging = self.table().node(id).ok()?.staging.clone();
        let mut staging = lock(&staging);
        let mut table = self.table();
        let last = table.failures.get(&id).copied();
        let is_due = is_due(table.node(id).ok()?, last);
        drop(table);
        if is_due {
            let _ = self.upload(id, &mut staging);
            self.drop_staging_if_idle(id, &mut staging);
        }
        self.table().failures.get(&id).map(|last| last.errno)
    }

    /// The files of this mount for which some process has a descriptor that can write. No lock may be held that a
    /// request needs, since a look into `/proc` can wait for a process that waits for this server.
    fn files_open_for_writing(&self) -> HashSet<u64> {
        let written_file = |link: PathBuf| {
            let file = procfs::stat_on(self.device_number, &link)?;
            // The mode of the link is the descriptor's access.
            (!link.symlink_metadata().ok()?.permissions().readonly()).then_some(file.stx_ino)
        };
        procfs::descriptors().filter_map(written_file).collect()
    }
}
