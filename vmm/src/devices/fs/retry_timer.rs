//! Wakes the device a moment later, so that it tries again the locks that are waited for.

use std::sync::mpsc::{self, SyncSender};
use std::task::Waker;
use std::time::Duration;
use std::{io, thread};

use crate::jail::{Role, SeccompGuard};

const RETRY: Duration = Duration::from_millis(10);

/// Its thread ends with it.
pub struct RetryTimer(SyncSender<Waker>);

impl RetryTimer {
    pub fn start() -> io::Result<Self> {
        let (sender, wakers) = mpsc::sync_channel::<Waker>(1);
        let seccomp = SeccompGuard::new(Role::RetryTimer);
        let ring = move || {
            seccomp.apply();
            for waker in wakers {
                thread::sleep(RETRY);
                waker.wake();
            }
        };
        thread::Builder::new().name("retry-timer".into()).spawn(ring).map(|_| Self(sender))
    }

    /// Keeps its thread for good: with its seccomp filter, it could not end without killing the monitor.
    pub fn keep_thread(self) -> Self {
        std::mem::forget(self.0.clone());
        self
    }

    pub fn set(&self, waker: &Waker) {
        // If there is no room, it is set already.
        let _ = self.0.try_send(waker.clone());
    }
}
