//! Which files have been read through since the host booted, and have not changed since.
//!
//! A marker in shared memory holds the state of each such inode. Without a marker, a check is only repeated.

use std::fs::{self, File};
use std::os::unix::fs::MetadataExt;
use std::path::PathBuf;

use crate::{AtomicFile, Digest, shared_memory_folder};

/// One file can have copies in several folders. This many are remembered.
const MAX_COPIES: usize = 16;

pub(crate) fn is_verified(digest: &Digest, file: &File) -> bool {
    let states = marker(digest).and_then(|marker| fs::read(marker).ok()).unwrap_or_default();
    state(file).is_some_and(|state| states.as_chunks().0.contains(&state.0))
}

pub(crate) fn set_verified(digest: &Digest, file: &File) {
    if let Some((marker, state)) = marker(digest).zip(state(file)) {
        let mut states = [&state.0[..], &fs::read(&marker).unwrap_or_default()].concat();
        states.truncate(MAX_COPIES * state.0.len());
        let _ = AtomicFile::write_whole(&marker, &states);
    }
}

/// Runs `change`, which adds or removes a name of `file`. That changes its inode, but not its content.
pub(crate) fn keep_verified<T>(digest: &Digest, file: &File, change: impl FnOnce() -> T) -> T {
    let was_verified = is_verified(digest, file);
    let result = change();
    if file.metadata().is_ok_and(|metadata| metadata.nlink() == 0) {
        // Each marker takes a page of memory. Any other copies of the file are read through again.
        let _ = marker(digest).map(fs::remove_file);
    } else if was_verified {
        set_verified(digest, file);
    }
    result
}

fn marker(digest: &Digest) -> Option<PathBuf> {
    Some(shared_memory_folder().ok()?.join("checked").join(digest.to_string()))
}

fn state(file: &File) -> Option<Digest> {
    file.metadata().ok().as_ref().map(Digest::of_inode)
}
