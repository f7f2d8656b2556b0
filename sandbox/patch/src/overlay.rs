//! Receives the changes of an agent that mounts volumes with overlayfs, as stored sandboxes may still have.
//!
//! It sends all its files at once, and knows no originals. The volume's files stand in for those.

use std::collections::BTreeMap;
use std::io::Read;
use std::ops::Bound::{Excluded, Unbounded};
use std::path::{Path, PathBuf};

use thawbox_guest_protocol::agent::Change;
use thawbox_protocol::message;
use thawbox_protocol::text::printable;

use crate::blob::Blob;
use crate::compare::{Edit, Edits, Original};
use crate::folder::{Node, VolumeRoot};
use crate::spool::{Budget, MAX_CHANGES, Spool, check_path, invalid};
use crate::{Error, PatchContext};

/// The sum of the lengths of all paths, which stay in memory.
const MAX_PATH_BYTES: u64 = 64 << 20;

/// `None` marks a path that was only cleared. Nothing lies under a file or link. Paths compare part by part, so
/// whatever is under one comes directly after it.
type Entries = BTreeMap<PathBuf, Option<Blob>>;

/// `first` has been read from the stream already.
pub fn receive(first: Change, stream: &mut impl Read, context: &mut PatchContext) -> Result<Edits, Error> {
    let entries = read_entries(first, stream, &mut context.spool)?;
    let mut edits = Edits::new();
    // The last tree of the volume that was marked as deleted. All the changes under it follow in one run.
    let mut deleted: Option<&Path> = None;
    for (path, current) in &entries {
        if context.policy.is_in_volume(path) {
            let (found_at, _) = context.folder.find(path)?;
            if (current.is_some() || found_at == path)
                && !deleted.is_some_and(|root| found_at.starts_with(root))
            {
                delete_tree(&context.folder, found_at, &mut edits)?;
                deleted = Some(found_at);
            }
        }
        if current.is_some() {
            edits.insert(path.clone(), Edit { original: Original::Unrecorded, current: *current });
        }
    }
    let wanted = context.select(edits.keys().cloned().collect(), &edits)?;
    edits.retain(|path, _| wanted.contains(path));
    Ok(edits)
}

fn read_entries(mut change: Change, stream: &mut impl Read, spool: &mut Spool) -> Result<Entries, Error> {
    let mut entries = Entries::new();
    let mut count = Budget::new(MAX_CHANGES, "files");
    let mut path_bytes = Budget::new(MAX_PATH_BYTES, "bytes of paths");
    loop {
        let path = match &change {
            Change::Cleared(path) | Change::File { path, .. } | Change::Link { path, .. } => path,
            Change::Failed(reason) => return Err(Error::Guest(printable(reason))),
            Change::Listing => return Err(Error::Order),
            Change::End => return Ok(entries),
        };
        count.spend(1)?;
        path_bytes.spend(path.len() as u64)?;
        let path = check_path(path)?;
        check_order(&entries, path, !matches!(change, Change::Cleared(_)))
            .map_err(|reason| invalid(path, reason))?;
        let current = match &change {
            Change::File { executable, size, .. } => Some(spool.receive_file(stream, *executable, *size)?),
            Change::Link { target, .. } => Some(spool.receive_link(path, target)?),
            _ => None,
        };
        entries.insert(path.to_owned(), current);
        change = message::receive(stream).map_err(Error::Stream)?;
    }
}

fn check_order(entries: &Entries, path: &Path, is_put: bool) -> Result<(), &'static str> {
    if entries.get(path).is_some_and(|earlier| earlier.is_some() || !is_put) {
        return Err("it is repeated");
    }
    let before = entries.range::<Path, _>((Unbounded, Excluded(path))).next_back();
    if before.is_some_and(|(other, put)| put.is_some() && path.starts_with(other)) {
        return Err("it lies under a file or link");
    }
    let after = entries.range::<Path, _>((Excluded(path), Unbounded)).next();
    if after.is_some_and(|(other, _)| other.starts_with(path)) {
        return Err("it comes after what it holds");
    }
    Ok(())
}

/// Marks everything at and under `path` as deleted, except for folders.
fn delete_tree(folder: &VolumeRoot, path: &Path, edits: &mut Edits) -> Result<(), Error> {
    match folder.find(path)? {
        (found_at, _) if found_at != path => {}
        (_, Node::Absent) => {}
        (_, Node::Folder) => {
            for name in folder.list(path)? {
                delete_tree(folder, &path.join(name), edits)?;
            }
        }
        _ => drop(edits.insert(path.to_owned(), Edit { original: Original::Unrecorded, current: None })),
    }
    Ok(())
}
