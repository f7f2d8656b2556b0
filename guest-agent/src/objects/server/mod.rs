//! The FUSE server of S3 mounts. Process 1 hands them over on its stdin.
//!
//! A file is read from the store in ranges. One that is being written is kept whole on the guest's disk, and is
//! uploaded when it is closed or synced. Locks are taken in this order: names, a file's staging, the table.

mod client;
mod content;
mod entries;
mod listing;
mod requests;
mod table;
mod upload;

use std::collections::HashMap;
use std::ffi::CStr;
use std::fs;
use std::io::{self, Read};
use std::net::Shutdown;
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::net::UnixStream;
use std::sync::atomic::AtomicU64;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError, RwLock, RwLockReadGuard};

use client::Client;
use fuser::{Config, INodeNo, Notifier, Session, SessionACL};
use listing::Listing;
use requests::Requests;
use rustix::event::{PollFd, PollFlags, poll};
use rustix::io::{Errno, retry_on_intr};
use table::Table;
use thawbox_protocol::{lock, message};

use super::handover;
use crate::sys::memory;
use crate::threads;

pub const NAME: &CStr = c"thawbox-s3";
/// More than a read takes, and less than the 16 MiB that fuser gives each thread, which must stay untouched.
const LARGE_ALLOCATION: i32 = 4 << 20;
/// How many of a mount's requests are served at once.
const THREADS: usize = 5;
const READ_AHEAD_KIB: &str = "4096";

/// The mount's name, the user and the group who own its files, and its minor device number.
pub type Orders = (String, u32, u32, u32);

type Result<T> = std::result::Result<T, Errno>;

struct Server {
    client: Client,
    owner: (u32, u32),
    /// Held alone while a folder is moved, so that no path changes while it is in use.
    names: RwLock<()>,
    table: Mutex<Table>,
    listings: Mutex<HashMap<u64, Arc<Mutex<Listing>>>>,
    next_listing: AtomicU64,
}

/// Serves each mount on threads of its own.
pub fn run() -> io::Result<()> {
    memory::tune_allocator(LARGE_ALLOCATION);
    loop {
        let Some((device, control)) = handover::receive(rustix::stdio::stdin())? else { continue };
        let report = |error| eprintln!("thawbox-agent: cannot serve an S3 mount: {error}");
        threads::start(move || serve(device, control.into()).unwrap_or_else(report)).unwrap_or_else(report);
    }
}

/// Returns once the mount is gone.
fn serve(device: OwnedFd, mut control: UnixStream) -> io::Result<()> {
    let (name, uid, gid, minor): Orders = message::receive(&mut control)?;
    let server = Arc::new(Server {
        client: Client::new(name),
        owner: (uid, gid),
        names: RwLock::default(),
        table: Mutex::new(Table::new()),
        listings: Mutex::default(),
        next_listing: AtomicU64::default(),
    });
    let mut config = Config::default();
    config.n_threads = Some(THREADS);
    let session = Session::from_fd(Requests(server.clone()), device, SessionACL::All, config)?;
    let kernel = session.notifier();
    let answer_flush = move |mut control: &UnixStream| {
        control.read_exact(&mut [0]).is_ok() && message::send(&mut control, &server.flush(&kernel)).is_ok()
    };
    // Many mounts are never used, so the other threads wait for a first request.
    while !await_request(&session, &control)? && answer_flush(&control) {}

    // The handshake lowers it, so this comes after. Without it, reads are only slower.
    let _ = fs::write(format!("/sys/class/bdi/0:{minor}/read_ahead_kb"), READ_AHEAD_KIB);
    let flushes = control.try_clone()?;
    threads::start(move || while answer_flush(&flushes) {})?;
    let outcome = session.run();
    // That ends the other thread, which holds the device too.
    let _ = control.shutdown(Shutdown::Both);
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

    fn hold_names(&self) -> RwLockReadGuard<'_, ()> {
        self.names.read().unwrap_or_else(PoisonError::into_inner)
    }

    /// Uploads the files that are open for writing. Returns the path and the error of one that failed.
    fn flush(&self, kernel: &Notifier) -> Option<(String, i32)> {
        // A move that is under way must neither be cut short, nor be made again by a restored copy.
        drop(self.names.write());
        let (written, mut failure) = (self.table().written(), None);
        for id in written {
            // Unlike a sync, this waits until the pages that were changed through a mapping have arrived.
            let _ = kernel.inval_inode(INodeNo(id), 0, 0);
            if let Err(errno) = self.sync(id)
                && self.table().node(id).is_ok_and(|node| node.is_dirty)
            {
                failure = Some((self.table().path(id).unwrap_or_default(), errno.raw_os_error()));
            }
        }
        failure
    }
}
