//! Lets signals end a wait for a lock on a volume, which Linux's virtio-fs cannot do by itself.
//!
//! A thread sleeps interruptibly on its request until a signal comes, and uninterruptibly from then on. So one
//! that is found in the second state is named to the host, which answers its request with EINTR.

use std::os::fd::OwnedFd;
use std::sync::Arc;
use std::time::Duration;
use std::{fs, io, thread};

use rustix::fs::{AtFlags, readlinkat, statat};
use thawbox_protocol::virtiofs::{INTERRUPT_PREFIX, WAITING};

use crate::threads;

const INTERVAL: Duration = Duration::from_millis(100);

/// Starts a thread that sleeps for as long as nobody waits.
pub fn start(device: Arc<OwnedFd>) -> io::Result<()> {
    threads::start(move || {
        loop {
            let waiting = readlinkat(&device, WAITING, Vec::new()).unwrap_or_default();
            for (request, thread) in
                waiting.to_string_lossy().split(' ').filter_map(|pair| pair.split_once(':'))
            {
                if is_signalled(thread) {
                    // There is no such file. Looking for it is the message.
                    let _ = statat(&device, format!("{INTERRUPT_PREFIX}{request}"), AtFlags::empty());
                }
            }
            thread::sleep(INTERVAL);
        }
    })
}

fn is_signalled(thread: &str) -> bool {
    let stat = fs::read(format!("/proc/{thread}/stat")).unwrap_or_default();
    // The state follows the name, which may hold anything.
    stat.rsplit(|byte| *byte == b')').next().is_some_and(|rest| rest.starts_with(b" D"))
}
