//! Keeps the confined host's files in step with the grants of its clients, and with the real machine.

use std::collections::{BTreeMap, BTreeSet};
use std::ffi::{OsStr, OsString};
use std::mem::MaybeUninit;
use std::os::fd::OwnedFd;
use std::os::unix::ffi::OsStrExt;
use std::path::PathBuf;
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};
use std::{io, mem, thread};

use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::fs::inotify::{self, CreateFlags, WatchFlags};
use thawbox_protocol::lock;
use thawbox_protocol::message::asynchronous::{receive, send};
use tokio::net::UnixStream;
use tokio::runtime::Handle;
use tokio::task::spawn_blocking;

use crate::Grant;
use crate::jail::Exports;

/// How soon a change that inotify does not report is noticed, such as one on a network file system.
const RESCAN_INTERVAL: Duration = Duration::from_secs(1);

pub(super) struct Grants {
    state: Mutex<State>,
    inotify: OwnedFd,
}

struct State {
    exports: Exports,
    by_client: BTreeMap<u64, Vec<Grant>>,
    last_client: u64,
    /// Those of the folders that hold the [watched](Grant::watched) paths.
    watches: BTreeSet<i32>,
    /// The last component of each such path.
    names: BTreeSet<OsString>,
}

/// Withdraws one client's grants when it is dropped.
pub(super) struct GrantGuard {
    grants: Arc<Grants>,
    client: u64,
    runtime: Handle,
}

impl Grants {
    pub(super) fn start(mut exports: Exports) -> io::Result<Arc<Self>> {
        if let Some((_, cause)) = exports.show([].iter())?.pop() {
            return Err(cause);
        }
        let grants = Arc::new(Self {
            state: Mutex::new(State {
                exports,
                by_client: BTreeMap::new(),
                last_client: 0,
                watches: BTreeSet::new(),
                names: BTreeSet::new(),
            }),
            inotify: inotify::init(CreateFlags::CLOEXEC | CreateFlags::NONBLOCK)?,
        });
        let watcher = grants.clone();
        thread::Builder::new().spawn(move || watcher.watch())?;
        Ok(grants)
    }

    /// Reads the grants with which a connection starts, and answers once they are in force or have failed.
    pub(super) async fn accept(self: Arc<Self>, client: &mut UnixStream) -> io::Result<GrantGuard> {
        let grants = receive(client).await?;
        let guard = spawn_blocking(move || self.add(grants)).await?;
        send(client, &guard.as_ref().map(drop).map_err(ToString::to_string)).await?;
        guard
    }

    fn add(self: Arc<Self>, grants: Vec<Grant>) -> io::Result<GrantGuard> {
        let mut state = lock(&self.state);
        state.last_client += 1;
        let guard =
            GrantGuard { grants: self.clone(), client: state.last_client, runtime: Handle::current() };
        state.by_client.insert(guard.client, grants);
        for (path, cause) in self.apply(&mut state)? {
            if state.by_client[&guard.client].iter().any(|grant| grant.path().starts_with(&path)) {
                return Err(io::Error::other(format!("cannot mount {path:?}: {cause}")));
            }
        }
        Ok(guard)
    }

    /// Returns the paths at which it has failed. The next call tries those again.
    fn apply(&self, state: &mut State) -> io::Result<Vec<(PathBuf, io::Error)>> {
        // The watches come first, so that no change falls between them and the mounts.
        let paths: BTreeSet<_> = state.by_client.values().flatten().flat_map(Grant::watched).collect();
        let folders: BTreeSet<_> = paths.iter().filter_map(|path| path.parent()).collect();
        let events = WatchFlags::CREATE | WatchFlags::DELETE | WatchFlags::MOVE | WatchFlags::ONLYDIR;
        let watches =
            folders.into_iter().flat_map(|folder| inotify::add_watch(&self.inotify, folder, events));
        for unused in mem::replace(&mut state.watches, watches.collect()).difference(&state.watches) {
            // The kernel has already dropped the watch on a folder that is gone.
            let _ = inotify::remove_watch(&self.inotify, *unused);
        }
        state.names = paths.iter().filter_map(|path| path.file_name()).map(OsString::from).collect();
        state.exports.show(state.by_client.values().flatten())
    }

    /// As [`Self::apply`], when no client waits for the result. Describes each failure.
    fn refresh(&self, state: &mut State) -> Vec<String> {
        match self.apply(state) {
            Ok(failures) => failures
                .iter()
                .map(|(path, cause)| format!("cannot update the mounts at {path:?}: {cause}"))
                .collect(),
            Err(error) => vec![format!("cannot update the emulated host's mounts: {error}")],
        }
    }

    /// A mount stays with a file when its name goes to another, so the new one has to be mounted too.
    fn watch(&self) {
        let timeout = Timespec::try_from(RESCAN_INTERVAL).expect("it is short");
        let mut buffer = [MaybeUninit::uninit(); 4096];
        let mut scanned = Instant::now();
        loop {
            // An interrupted wait only brings the next check forward.
            let _ = poll(&mut [PollFd::new(&self.inotify, PollFlags::IN)], Some(&timeout));
            let mut state = lock(&self.state);
            let mut is_due = scanned.elapsed() >= RESCAN_INTERVAL;
            let mut events = inotify::Reader::new(&self.inotify, &mut buffer);
            while let Ok(event) = events.next() {
                let name = event.file_name().map(|name| OsStr::from_bytes(name.to_bytes()));
                is_due |= name.is_some_and(|name| state.names.contains(name));
                // A busy folder must not keep the lock held.
                if events.is_buffer_empty() {
                    break;
                }
            }
            if is_due {
                scanned = Instant::now();
                // A lasting failure repeats at each rescan, and the log is in memory.
                for error in self.refresh(&mut state) {
                    tracing::debug!("{error}");
                }
            }
        }
    }
}

impl Drop for GrantGuard {
    fn drop(&mut self) {
        // This runs on the relay's thread, which must not wait.
        let grants = self.grants.clone();
        let client = self.client;
        self.runtime.spawn_blocking(move || {
            let mut state = lock(&grants.state);
            state.by_client.remove(&client);
            for error in grants.refresh(&mut state) {
                tracing::warn!("{error}");
            }
        });
    }
}
