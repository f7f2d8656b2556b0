//! A server's client uploads a build's files before it starts the build, so `prune` leaves recent uploads.

use std::fs::File;
use std::path::PathBuf;
use std::time::Duration;

use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
use thawbox_state::Home;
use thawbox_store::{Error, IoContext};
use walkdir::{DirEntry, WalkDir};

/// As long as the URL of an upload is valid.
const RECENT: Duration = Duration::from_secs(3600);

/// The uploads of all tenants that were stored or used lately.
pub fn recent(home: &Home) -> Vec<PathBuf> {
    let is_upload =
        |entry: &DirEntry| entry.path().parent().is_some_and(|folder| folder.ends_with("uploads"));
    let is_recent = |entry: &DirEntry| {
        let modified = entry.metadata().ok().and_then(|file| file.modified().ok());
        modified.is_some_and(|time| time.elapsed().unwrap_or_default() < RECENT)
    };
    let entries = WalkDir::new(home.path().join("build-cache")).min_depth(3).into_iter().flatten();
    entries.filter(is_upload).filter(is_recent).map(DirEntry::into_path).collect()
}

/// Locks the recent uploads until the files are closed. A build cache never prunes an entry that is locked.
pub fn pin_recent(home: &Home) -> Result<Vec<File>, Error> {
    // Each takes a descriptor. If there are still too few, the error says so.
    let limit = getrlimit(Resource::Nofile);
    let _ = setrlimit(Resource::Nofile, Rlimit { current: limit.maximum, ..limit });
    let mut pinned = Vec::new();
    for path in recent(home) {
        match File::open(&path).and_then(|file| file.lock().map(|()| file)).io_context("lock", &path) {
            Err(error) if error.is_not_found() => {}
            file => pinned.push(file?),
        }
    }
    Ok(pinned)
}
