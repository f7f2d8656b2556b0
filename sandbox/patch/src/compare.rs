//! Decides what the patch adds, alters, deletes and leaves out, and whether it can be made at all.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use thawbox_guest_protocol::volumes::Stamp;
use thawbox_protocol::text::printable_path;

use crate::blob::Blob;
use crate::folder::{Leaf, Node, VolumeRoot};
use crate::spool::invalid;
use crate::{Error, MAX_EXAMPLES, PatchContext};

/// What the guest's change to a path started from.
#[derive(Clone, Copy)]
pub enum Original {
    Absent,
    Kept(Blob),
    /// The volume's file, if it still has this stamp.
    Stamp(Stamp),
    /// A version that the volume no longer has.
    Unknown,
    /// The volume's file, unless the host has changed that since the sandbox was created.
    Unrecorded,
}

pub struct Edit {
    pub original: Original,
    pub current: Option<Blob>,
}

pub type Edits = BTreeMap<PathBuf, Edit>;

/// For each file in the patch, the version before and the one after.
pub type Plan<'a> = BTreeMap<&'a Path, [Option<Blob>; 2]>;

enum Verdict {
    Unchanged,
    LeftOut,
    Conflict,
    From(Option<Blob>),
}

pub fn plan<'a>(edits: &'a Edits, context: &mut PatchContext) -> Result<Plan<'a>, Error> {
    let mut plan = Plan::new();
    let mut conflicts = Vec::new();
    let mut last_file: Option<&Path> = None;
    for (path, edit) in edits {
        if edit.current.is_some() && last_file.replace(path).is_some_and(|file| path.starts_with(file)) {
            return Err(invalid(path, "it lies under a file or link"));
        }
        match classify(path, edit, context)? {
            Verdict::Unchanged => {}
            Verdict::LeftOut => context.summary.leave_out(path),
            Verdict::Conflict => conflicts.push(path.as_path()),
            Verdict::From(original) => drop(plan.insert(path, [original, edit.current])),
        }
    }
    if !conflicts.is_empty() {
        return Err(Error::Conflict(list(&conflicts)));
    }
    let mut blocked = Vec::new();
    for (path, _) in plan.iter().filter(|(_, [original, _])| original.is_none()) {
        let (found_at, node) = context.folder.find(path)?;
        // git finds out by itself that the file exists, before it changes anything.
        let exists = found_at == *path && matches!(node, Node::Leaf(_));
        if !exists && !is_cleared(&context.folder, &plan, found_at, &node, true)? {
            blocked.push(*path);
        }
    }
    if blocked.is_empty() { Ok(plan) } else { Err(Error::Blocked(list(&blocked))) }
}

fn classify(
    path: &Path,
    &Edit { original, current }: &Edit,
    context: &mut PatchContext,
) -> Result<Verdict, Error> {
    if !context.policy.is_in_volume(path) {
        return Ok(Verdict::LeftOut);
    }
    let leaf = match context.folder.find(path)? {
        (found_at, Node::Leaf(leaf)) if found_at == path => Some(leaf),
        (found_at, Node::Unremovable) if found_at == path && current.is_none() => {
            return Ok(Verdict::LeftOut);
        }
        _ => None,
    };
    let kept = if let Original::Kept(blob) = original { Some(blob) } else { None };
    let is_untouched = if kept.is_some() {
        kept == current
    } else {
        matches!(original, Original::Absent) && current.is_none()
    };
    if is_untouched || host_has(path, leaf.as_ref(), current, context)? {
        return Ok(Verdict::Unchanged);
    }
    let modes = [kept, current].map(|blob| blob.map(|blob| blob.mode));
    if !modes
        .into_iter()
        .flatten()
        .chain(leaf.as_ref().map(|leaf| leaf.mode))
        .all(|mode| context.policy.allows(path, mode))
    {
        return Ok(Verdict::LeftOut);
    }
    let leaf = match (original, leaf) {
        (Original::Absent | Original::Kept(_), _) | (Original::Unrecorded, None) => {
            return Ok(Verdict::From(kept));
        }
        (Original::Stamp(stamp), Some(leaf)) if leaf.stamp == stamp => leaf,
        (Original::Unrecorded, Some(leaf))
            if context.created.is_none_or(|created| leaf.stamp.modified < created) =>
        {
            leaf
        }
        _ => return Ok(Verdict::Conflict),
    };
    Ok(Verdict::From(Some(leaf.read(path, &mut context.spool, true)?)))
}

/// Whether the volume has this version already, as it does once an earlier patch has been applied.
fn host_has(
    path: &Path,
    leaf: Option<&Leaf>,
    version: Option<Blob>,
    context: &mut PatchContext,
) -> Result<bool, Error> {
    match (leaf, version) {
        (Some(leaf), Some(blob)) if (leaf.mode, leaf.stamp.size) == (blob.mode, blob.size) => {
            Ok(leaf.read(path, &mut context.spool, false)? == blob)
        }
        (leaf, version) => Ok(leaf.is_none() && version.is_none()),
    }
}

/// Whether the patch's deletions clear `path`. If they do not, git fails with the patch half applied. git removes
/// the folders that it empties, but one that was already empty only if it is the `top` of the tree in the way.
fn is_cleared(folder: &VolumeRoot, plan: &Plan, path: &Path, node: &Node, top: bool) -> Result<bool, Error> {
    match node {
        Node::Absent => Ok(true),
        Node::Unremovable => Ok(false),
        Node::Leaf(_) => Ok(plan.get(path).is_some_and(|[_, after]| after.is_none())),
        Node::Folder => {
            let names = folder.list(path)?;
            for child in names.iter().map(|name| path.join(name)) {
                if !is_cleared(folder, plan, &child, &folder.find(&child)?.1, false)? {
                    return Ok(false);
                }
            }
            Ok(top || !names.is_empty())
        }
    }
}

/// The first few paths, and how many more there are.
pub fn list(paths: &[&Path]) -> String {
    let names = Vec::from_iter(paths.iter().take(MAX_EXAMPLES).map(|path| printable_path(path))).join(", ");
    match paths.len().saturating_sub(MAX_EXAMPLES) {
        0 => names,
        more => format!("{names} and {more} more"),
    }
}
