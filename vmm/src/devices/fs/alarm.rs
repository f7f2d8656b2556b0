//! Wakes the device a moment later, so that it tries again the locks that are waited for.

use std::sync::mpsc::{self, SyncSender};
use std::task::Waker;
use std::time::Duration;
use std::{io, thread};

use crate::jail::{Role, Seal};

const RETRY: Duration = Duration::from_millis(10);

/// Its thread ends with it.
pub struct Alarm(SyncSender<Waker>);

impl Alarm {
    pub fn start() -> io::Result<Self> {
        let ((sender, wakers), seal) = (mpsc::sync_channel::<Waker>(1), Seal::new(Role::Alarm));
        let ring = move || {
            seal.apply();
            for waker in wakers {
                thread::sleep(RETRY);
                waker.wake();
            }
        };
        thread::Builder::new().name("alarm".into()).spawn(ring).map(|_| Self(sender))
    }

    /// Keeps its thread for good. A sealed one could not end without killing the monitor.
    pub fn lasting(self) -> Self {
        std::mem::forget(self.0.clone());
        self
    }

    pub fn set(&self, waker: &Waker) {
        // If there is no room, it is set already.
        let _ = self.0.try_send(waker.clone());
    }
}
