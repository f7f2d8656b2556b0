//! A restored guest's monotonic clock has stood still, so nothing that was cached has expired by itself.

use std::ffi::OsStr;
use std::sync::atomic::Ordering;
use std::sync::mpsc;
use std::time::{Duration, Instant};

use fuser::{INodeNo, Notifier};

use super::Server;
use super::node::Unsent;
use crate::threads;

/// The kernel starts to count a validity a little later than this server does.
const SLACK: Duration = Duration::from_secs(5);
/// A request that the snapshot cut short holds kernel locks until the host answers it, and the host may be waiting
/// for the restore. If one step takes this long, the rest are done in the background.
const STEP_TIMEOUT: Duration = Duration::from_secs(5);
/// As an offset, it invalidates attributes and no pages.
const NO_PAGES: i64 = -1;

impl Server {
    /// Has every name, attribute and page checked against the store before it is used again.
    pub fn after_restore(&self, kernel: &Notifier, is_writable: bool, is_clone: bool) {
        self.is_writable.store(is_writable, Ordering::Relaxed);
        let mut table = self.table();
        let now = Instant::now();
        table.restored_at = now;
        for last in table.failures.values_mut() {
            last.delay = Duration::ZERO;
        }
        if is_clone {
            table.failures.clear();
            table.conflicts.clear();
        }
        let mut names = Vec::new();
        let mut open = Vec::new();
        for id in table.select(|_| true) {
            let Ok(node) = table.node(id) else { continue };
            node.expires = node.expires.min(now);
            if node.kernel_expires + SLACK > now {
                node.kernel_expires = node.expires;
                names.push((id, node.dentry.clone()));
            }
            // The pages of a closed file are checked when it is next opened.
            if node.handles > 0 && !node.is_pinned() {
                open.push(id);
            }
            if is_clone && node.is_dirty() {
                node.unsent = Unsent::Inherited;
                if node.writers == 0 {
                    table.make_stale(id);
                }
            }
        }
        drop(table);
        invalidate(kernel.clone(), names, open);
    }
}

fn invalidate(kernel: Notifier, names: Vec<(u64, Option<(u64, String)>)>, open: Vec<u64>) {
    let (progress, steps) = mpsc::channel();
    // A notification fails only if the kernel no longer has what it is about.
    let started = threads::start(move || {
        for (id, _) in &names {
            let _ = progress.send(kernel.inval_inode(INodeNo(*id), NO_PAGES, 0));
        }
        for (parent, name) in names.iter().filter_map(|(_, dentry)| dentry.as_ref()) {
            let _ = progress.send(kernel.expire_entry(INodeNo(*parent), OsStr::new(name)));
        }
        for id in open {
            let _ = progress.send(kernel.inval_inode(INodeNo(id), 0, 0));
        }
    });
    started.unwrap_or_else(super::log_error);
    while steps.recv_timeout(STEP_TIMEOUT).is_ok() {}
}
