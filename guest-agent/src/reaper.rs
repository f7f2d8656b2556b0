//! Collects every process that ends, orphans included, and keeps the status of those that are waited for.

use std::io;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::sync::atomic::{AtomicI32, Ordering};
use std::sync::{Arc, Mutex, OnceLock, Weak};

use rustix::process::{self, WaitOptions};
use thawbox_guest_protocol::agent::Status;
use thawbox_protocol::lock;

use crate::sys::signals;
use crate::sys::spawn::{self, SpawnError, SpawnPlan};
use crate::threads;

/// Process 1 has one set of children, so this is global. The lock is held from a wait until its status is
/// stored: whoever gets the lock after a child has ended finds the child or its status.
static WATCHED: Mutex<Vec<Weak<Record>>> = Mutex::new(Vec::new());

#[derive(Default)]
struct Record {
    pid: AtomicI32,
    status: OnceLock<Status>,
}

/// A process that the agent started. As a descriptor, it becomes readable when the process ends.
pub struct Child {
    pidfd: OwnedFd,
    record: Arc<Record>,
}

impl Child {
    /// Returns once the program runs.
    pub fn spawn(plan: &SpawnPlan) -> Result<Self, SpawnError> {
        // The child may end before this thread runs again, so it is watched before it exists.
        let record = Arc::<Record>::default();
        let mut watched = lock(&WATCHED);
        watched.retain(|record| record.upgrade().is_some_and(|record| record.status.get().is_none()));
        watched.push(Arc::downgrade(&record));
        drop(watched);
        Ok(Self { pidfd: spawn::spawn(plan, &record.pid)?, record })
    }

    pub(crate) fn pid(&self) -> u32 {
        self.record.pid.load(Ordering::Relaxed) as u32
    }

    /// How it ended, if it has. This does not wait for the reaper's thread to get its turn.
    pub(crate) fn status(&self) -> Option<Status> {
        if self.record.status.get().is_none() {
            reap();
        }
        self.record.status.get().copied()
    }
}

impl AsFd for Child {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.pidfd.as_fd()
    }
}

/// Starts the thread that collects orphans.
pub fn start() -> io::Result<()> {
    threads::start(|| {
        loop {
            reap();
            signals::await_child_signal();
        }
    })
}

fn reap() {
    let watched = lock(&WATCHED);
    while let Ok(Some((pid, status))) = process::wait(WaitOptions::NOHANG) {
        let status = match (status.exit_status(), status.terminating_signal()) {
            (Some(code), _) => Status::Code(code as u8),
            (_, Some(signal)) => Status::Signal(signal as u8),
            // A process that made its parent its tracer has stopped.
            _ => continue,
        };
        for record in watched.iter().filter_map(Weak::upgrade) {
            if record.pid.load(Ordering::Relaxed) == pid.as_raw_nonzero().get() {
                record.status.get_or_init(|| status);
            }
        }
    }
}
