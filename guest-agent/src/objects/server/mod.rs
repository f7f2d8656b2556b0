//! The FUSE server of one S3 mount. Its stdin is the FUSE device, and its stdout a socket to process 1.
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
use std::os::fd::AsFd;
use std::os::unix::net::UnixStream;
use std::sync::atomic::AtomicU64;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError, RwLock, RwLockReadGuard};

use client::Client;
use fuser::{Config, INodeNo, Notifier, Session, SessionACL};
use listing::Listing;
use requests::Requests;
use rustix::io::Errno;
use table::Table;
use thawbox_protocol::message;

use crate::threads::{self, lock};

pub const NAME: &CStr = c"thawbox-s3";
/// How many requests are served at once.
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

/// Returns once the mount is gone.
pub fn run() -> io::Result<()> {
    let mut control = UnixStream::from(io::stdout().as_fd().try_clone_to_owned()?);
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
    let device = io::stdin().as_fd().try_clone_to_owned()?;
    let session = Session::from_fd(Requests(server.clone()), device, SessionACL::All, config)?;
    // The handshake lowers it, so this comes after. Without it, reads are only slower.
    let _ = fs::write(format!("/sys/class/bdi/0:{minor}/read_ahead_kb"), READ_AHEAD_KIB);
    let kernel = session.notifier();
    threads::start(move || {
        while control.read_exact(&mut [0]).is_ok()
            && message::send(&mut control, &server.flush(&kernel)).is_ok()
        {}
    })?;
    session.run()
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
