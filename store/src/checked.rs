//! Which files have been read through since the host booted, and have not changed since.
//!
//! A note in shared memory holds the state of each such inode. Without a note, a check is only repeated.

use std::fs::{self, File};
use std::path::PathBuf;

use crate::{Digest, Draft, shared_memory_folder};

/// One file can have copies in several folders. This many are remembered.
const MAX_COPIES: usize = 16;

pub(crate) fn is_checked(digest: &Digest, file: &File) -> bool {
    let states = note(digest).and_then(|note| fs::read(note).ok()).unwrap_or_default();
    state(file).is_some_and(|state| states.as_chunks().0.contains(&state.0))
}

pub(crate) fn set_checked(digest: &Digest, file: &File) {
    if let Some((note, state)) = note(digest).zip(state(file)) {
        let mut states = [&state.0[..], &fs::read(&note).unwrap_or_default()].concat();
        states.truncate(MAX_COPIES * state.0.len());
        let _ = Draft::write_whole(&note, &states);
    }
}

/// Runs `change`, which adds or removes a name of `file`. That changes its inode, but is no reason to doubt it.
pub(crate) fn rename<T>(digest: &Digest, file: &File, change: impl FnOnce() -> T) -> T {
    let was_checked = is_checked(digest, file);
    let result = change();
    if was_checked {
        set_checked(digest, file);
    }
    result
}

fn note(digest: &Digest) -> Option<PathBuf> {
    Some(shared_memory_folder().ok()?.join("checked").join(digest.to_string()))
}

fn state(file: &File) -> Option<Digest> {
    file.metadata().ok().as_ref().map(Digest::of_inode)
}
