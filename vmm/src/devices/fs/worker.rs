//! The thread that does the device's slow work, and then wakes it: syncs, and the pause before a lock is tried again.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::mpsc::{self, RecvTimeoutError, Sender};
use std::task::Waker;
use std::thread::JoinHandle;
use std::time::Duration;
use std::{io, thread};

use thawbox_virtiofs::SyncJob;

use crate::jail::{Role, SeccompGuard};

const RETRY: Duration = Duration::from_millis(10);

/// Dropping it waits for its syncs, and ends its thread.
pub struct Worker {
    /// A task without a sync sets the timer.
    tasks: Sender<(Option<SyncJob>, Waker)>,
    /// So that such tasks do not pile up behind a slow sync.
    is_timer_queued: Arc<AtomicBool>,
    /// It is dropped after `tasks`.
    thread: Joined,
}

struct Joined(Option<JoinHandle<()>>);

impl Drop for Joined {
    fn drop(&mut self) {
        let _ = self.0.take().map(JoinHandle::join);
    }
}

impl Worker {
    pub fn start() -> io::Result<Self> {
        let (tasks, queue) = mpsc::channel::<(Option<SyncJob>, Waker)>();
        let is_timer_queued = Arc::<AtomicBool>::default();
        let is_queued = Arc::clone(&is_timer_queued);
        let seccomp = SeccompGuard::new(Role::VolumeWorker);
        let work = move || {
            seccomp.apply();
            let mut timer = None::<Waker>;
            loop {
                match queue.recv_timeout(if timer.is_some() { RETRY } else { Duration::MAX }) {
                    Ok((Some(sync), waker)) => {
                        sync.run();
                        waker.wake();
                    }
                    Ok((None, waker)) => {
                        is_queued.store(false, Ordering::SeqCst);
                        timer = Some(waker);
                    }
                    Err(RecvTimeoutError::Timeout) => timer.take().map_or((), Waker::wake),
                    Err(RecvTimeoutError::Disconnected) => return,
                }
            }
        };
        let thread = Joined(Some(thread::Builder::new().name("volumes".into()).spawn(work)?));
        Ok(Self { tasks, is_timer_queued, thread })
    }

    /// Keeps its thread for good: with its seccomp filter, it could not end without killing the monitor.
    pub fn keep_thread(mut self) -> Self {
        self.thread.0 = None;
        std::mem::forget(self.tasks.clone());
        self
    }

    /// Wakes `waker` after each of `syncs`, and with `sets_timer` also a moment later.
    pub fn submit(&self, syncs: Vec<SyncJob>, sets_timer: bool, waker: &Waker) {
        let timer = (sets_timer && !self.is_timer_queued.swap(true, Ordering::SeqCst)).then_some(None);
        for task in syncs.into_iter().map(Some).chain(timer) {
            // The thread outlives its sender.
            let _ = self.tasks.send((task, waker.clone()));
        }
    }
}
