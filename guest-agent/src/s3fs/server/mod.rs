//! The FUSE server of S3 mounts. Process 1 passes them on its stdin.
//!
//! A file is read from the store in ranges. One that is being written is kept whole on the guest's disk, and is
//! uploaded when it is closed or synced. It stays there until an upload succeeds.
//!
//! Locks are taken in this order: `quiet_until`, `paths`, a file's staging, the table.

mod client;
mod content;
mod entries;
mod failures;
mod listing;
mod metadata;
mod node;
mod requests;
mod restore;
mod retries;
mod table;
mod upload;

use std::collections::HashMap;
use std::ffi::CStr;
use std::io;
use std::net::Shutdown;
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::net::UnixStream;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};
use std::sync::{Arc, Condvar, Mutex, MutexGuard, PoisonError, RwLock, RwLockReadGuard};
use std::time::Instant;

use client::Client;
use fuser::Notifier;
use listing::Listing;
use requests::Requests;
use rustix::event::{PollFd, PollFlags, poll};
use rustix::io::{Errno, retry_on_intr};
use table::Table;
use thawbox_protocol::{lock, message};

use super::control::{ControlRequest, MountArgs, UploadReport};
use super::fd_passing;
use crate::fuse::{self, Result};
use crate::mounts::{self, Device};
use crate::sys::memory;
use crate::threads;

pub const NAME: &CStr = c"thawbox-s3";
/// More than a read takes, and less than the 16 MiB that fuser gives each thread, which must stay untouched.
const LARGE_ALLOCATION: i32 = 4 << 20;
/// How many of a mount's requests are served at once.
const THREADS: usize = 5;
const READ_AHEAD_KIB: u32 = 4096;

struct Server {
    client: Client,
    owner: (u32, u32),
    device_number: Device,
    is_writable: AtomicBool,
    /// Locked for writing while a folder is moved, so that no path changes while it is in use.
    paths: RwLock<()>,
    table: Mutex<Table>,
    /// Tells the thread that retries uploads of a failure, or that the mount is dropped.
    retry_signal: Condvar,
    /// When that thread may go on. A flush and each retry hold it.
    quiet_until: Mutex<Instant>,
    listings: Mutex<HashMap<u64, Arc<Mutex<Listing>>>>,
    next_listing: AtomicU64,
}

/// Serves each mount on threads of its own.
pub fn run() -> io::Result<()> {
    memory::tune_allocator(LARGE_ALLOCATION);
    loop {
        let Some([device, control]) = fd_passing::receive(rustix::stdio::stdin())? else { continue };
        threads::start(move || serve(device, control.into()).unwrap_or_else(log_error))
            .unwrap_or_else(log_error);
    }
}

fn log_error(error: io::Error) {
    eprintln!("thawbox-agent: cannot serve an S3 mount: {error}");
}

/// Returns once the mount is gone.
fn serve(device: OwnedFd, mut control: UnixStream) -> io::Result<()> {
    let MountArgs { name, owner, device_number, is_writable } = message::receive(&mut control)?;
    let server = Arc::new(Server {
        client: Client::new(name),
        owner,
        device_number,
        is_writable: is_writable.into(),
        paths: RwLock::default(),
        table: Mutex::new(Table::new()),
        retry_signal: Condvar::new(),
        quiet_until: Mutex::new(Instant::now()),
        listings: Mutex::default(),
        next_listing: AtomicU64::default(),
    });
    let session = fuse::handshake(Requests(server.clone()), device, THREADS)?;
    let kernel = session.notifier();
    // Many mounts are never used, so the other threads wait for a first request.
    while !await_request(&session, &control)? && server.accept_request(&control, &kernel).is_ok() {}

    // The handshake lowers it, so this comes after.
    mounts::set_read_ahead(device_number, READ_AHEAD_KIB);
    let requests = control.try_clone()?;
    let retrying = server.clone();
    let serving = server.clone();
    threads::start(move || retrying.retry())?;
    threads::start(move || {
        while serving.accept_request(&requests, &kernel).is_ok() {}
        serving.table().is_dropped = true;
        serving.retry_signal.notify_all();
    })?;
    let outcome = session.run();
    // That ends the other threads. They stay if root has removed a mount that has unsent writes.
    if server.table().select(node::Node::is_dirty).is_empty() {
        let _ = control.shutdown(Shutdown::Both);
    }
    outcome
}

/// Waits until either can be read, and says whether the device can.
fn await_request(device: &impl AsFd, control: &UnixStream) -> io::Result<bool> {
    let mut sources = [PollFd::new(device, PollFlags::IN), PollFd::new(control, PollFlags::IN)];
    retry_on_intr(|| poll(&mut sources, None))?;
    Ok(!sources[0].revents().is_empty())
}

impl Server {
    fn table(&self) -> MutexGuard<'_, Table> {
        lock(&self.table)
    }

    fn lock_paths(&self) -> RwLockReadGuard<'_, ()> {
        self.paths.read().unwrap_or_else(PoisonError::into_inner)
    }

    /// The host refuses an upload too, but by then the write has been acknowledged.
    fn check_writable(&self) -> Result<()> {
        if self.is_writable.load(Ordering::Relaxed) { Ok(()) } else { Err(Errno::ROFS) }
    }

    /// Waits for the next control request, and has a new thread carry it out. It fails once process 1 has dropped the mount.
    fn accept_request(self: &Arc<Self>, control: &UnixStream, kernel: &Notifier) -> io::Result<()> {
        if let Some([socket]) = fd_passing::receive(control)? {
            let server = self.clone();
            let kernel = kernel.clone();
            threads::start(move || server.handle_request(socket.into(), &kernel).unwrap_or_else(log_error))
                .unwrap_or_else(log_error);
        }
        Ok(())
    }

    fn handle_request(&self, mut socket: UnixStream, kernel: &Notifier) -> io::Result<()> {
        let report = match message::receive(&mut socket)? {
            ControlRequest::Flush => self.flush(kernel),
            ControlRequest::Check(began) => self.check(began.into()),
            ControlRequest::Restored { is_writable, is_clone } => {
                self.after_restore(kernel, is_writable, is_clone);
                UploadReport::default()
            }
        };
        message::send(&mut socket, &report)
    }
}
